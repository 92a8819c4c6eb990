"""Gives repeated events distinct timestamps, and merges a burst of them into one event."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

from gpustream.records import Record

MOST_A_SECOND = 10
_MOST_KEYS = 10_000

_Key = tuple[str | None, ...]


def _key(event: Record) -> _Key:
    """Return the tags that make two events repeats of each other: the device, code and severity."""
    return tuple(map(event.tags.get, ("host", "entity", "id", "event", "code", "severity")))


class UniqueTimestamps:
    """This moves repeated events a microsecond apart, so that no two have the same tags and time.

    A database such as InfluxDB identifies a record by its tags and time, and would keep only one of
    them. Many logs have whole seconds, or no time at all.
    """

    def __init__(self) -> None:
        self._spans: dict[_Key, tuple[int, int]] = {}
        """This holds the first and last timestamp of each event's latest run of repeats."""

    def recent(self) -> list[Any]:
        """Return the newest timestamps for `restore`, since the next run's first lines may repeat
        them.
        """
        return list(islice(reversed(self._spans.items()), 32))

    def restore(self, recent: list[Any]) -> None:
        """Continue from the timestamps that `recent` returned in an earlier run."""
        self._spans = {tuple(key): (span[0], span[1]) for key, span in reversed(recent)}

    def make_unique(self, event: Record) -> Record:
        """Return the event, moved just past its earlier repeats if they have its timestamp."""
        key, time_us = _key(event), event.time_us
        first_us, last_us = self._spans.pop(key, (0, -1))
        if first_us <= time_us <= last_us:
            event = Record(event.kind, last_us + 1, event.tags, event.values)
        else:
            first_us = time_us
        self._spans[key] = first_us, event.time_us
        if len(self._spans) > _MOST_KEYS:
            del self._spans[next(iter(self._spans))]
        return event


@dataclass
class _Burst:
    """This counts the repeats of one event within one second."""

    begins_us: int
    due: float
    passed: int = 0
    """This many repeats were sent at once."""
    last: Record | None = None
    """This is the newest repeat that was held back."""
    count: int = 0
    """This is the sum of the counts of the repeats that were held back."""

    def merged(self) -> list[Record]:
        """Return one event that stands for the repeats that were held back, if there were any."""
        last = self.last
        return [last.with_values(last.values | {"count": self.count})] if last else []


class BurstMerger:
    """This limits each device and code to ten events a second, and merges the rest into one.

    The seconds are those of the events' timestamps, so a backlog that is read at once is not a
    burst. Each `now` is a monotonic time. It is needed to end a burst that no later event follows.
    """

    def __init__(self) -> None:
        self._bursts: dict[_Key, _Burst] = {}
        self.timestamps = UniqueTimestamps()

    def add(self, event: Record, now: float) -> list[Record]:
        """Return the events to send now: this one unless it is held back, and any ended burst's."""
        event = self.timestamps.make_unique(event)
        key = _key(event)
        output = []
        burst = self._bursts.get(key)
        if burst and abs(event.time_us - burst.begins_us) >= 1_000_000:
            output = self._bursts.pop(key).merged()
            burst = None
        if burst is None:
            burst = self._bursts[key] = _Burst(event.time_us, now + 1)
        if burst.passed < MOST_A_SECOND:
            burst.passed += 1
            return [*output, event]
        burst.last = event
        burst.count += int(event.values.get("count", 1))
        return output

    def due(self) -> float | None:
        """Return when `take` should next be called, or None if no burst is open."""
        return next((burst.due for burst in self._bursts.values()), None)

    def take(self, now: float) -> list[Record]:
        """End the bursts whose second is over, and return their merged events."""
        ended = [key for key, burst in self._bursts.items() if burst.due <= now]
        return [event for key in ended for event in self._bursts.pop(key).merged()]

    def held(self) -> list[Record]:
        """Return the merged events of the open bursts without ending them, so that they can be
        saved.
        """
        return [event for burst in self._bursts.values() for event in burst.merged()]
