"""A quick path for `health`: rules whose fields have not changed need not be judged again.

Most default rules are on error counters and states that stay the same for months. While all of a
GPU's are as they were, and none of those rules is waiting or firing, only their time moves on. Any
change, on any GPU, or any event, sends every GPU through the careful path once, because some rules
compare a GPU with its peers.
"""

from dataclasses import dataclass

from gpustream.fields.catalog import SETS
from gpustream.records import Record, Series
from gpustream.transforms.alerting.judges import FieldJudge
from gpustream.transforms.alerting.subjects import Subject, Track

_SLOW_FIELDS = ("up", *SETS["errors"])


@dataclass(slots=True)
class _Judged:
    """The last sample of a GPU that went through the careful path."""

    subject: Subject
    values: tuple[object, ...]
    time_us: int
    generation: int
    tracks: list[Track] | None = None
    """Those whose time moves on, once it is known that nothing else about them would."""


class SteadyFields:
    def __init__(self, judges: list[FieldJudge]) -> None:
        self._all = judges
        self._slow = [one for one in judges if {*one.rule.fields().values()} <= {*_SLOW_FIELDS}]
        self._others = [one for one in judges if one not in self._slow]
        self._judged: dict[Series, _Judged] = {}
        self._generation = 0

    def forget(self) -> None:
        """Something other than a sample may have changed the rules' state."""
        self._judged.clear()

    def judges(self, subject: Subject, sample: Record) -> list[FieldJudge]:
        """Return those that have to see this sample."""
        if sample.tags["entity"] != "gpu":
            return self._all
        values = (subject.restarted_us, subject.tags, *map(sample.values.get, _SLOW_FIELDS))
        last, now = self._judged.get(sample.series), sample.time_us
        if not last or last.subject is not subject or last.values != values:
            self._generation += 1
        elif last.generation == self._generation and not subject.alerts:
            last.tracks = last.tracks or self._resting_tracks(last, sample)
            if last.tracks and now > last.tracks[0].time_us:
                for track in last.tracks:
                    track.time_us = now
                return self._others
        self._judged[sample.series] = _Judged(subject, values, now, self._generation)
        return self._all

    def _resting_tracks(self, last: _Judged, sample: Record) -> list[Track] | None:
        tracks = []
        for judge in self._slow:
            is_read = sample.values.get(judge.field, judge.absent_value) is not None
            if not is_read or "gpu" not in (judge.entities or ("gpu",)):
                continue
            track = last.subject.tracks.get(judge.name)
            if not track or track.time_us != last.time_us or track.since_us is not None:
                return None
            if track.fall or track.window_us or track.were_links_starting:
                return None
            tracks.append(track)
        return tracks
