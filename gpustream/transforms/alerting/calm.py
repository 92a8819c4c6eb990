"""Checks all plain limits in one go, since nearly every sample is within them."""

from operator import attrgetter, ge, itemgetter, le
from typing import Any

from gpustream.records import CompactValues, Record, can_be_compact
from gpustream.transforms.alerting.judges import FieldJudge, LevelJudge
from gpustream.transforms.alerting.rules import Number
from gpustream.transforms.alerting.subjects import Subject, Track


class Calm:
    def __init__(self, judges: list[FieldJudge]) -> None:
        plain = [one for one in judges if _is_plain(one)]
        self._all, self._others = judges, [one for one in judges if one not in plain]
        self._names = [one.name for one in plain]
        self._checks: list[tuple[Any, Any, Any, list[Any]]] = []
        for compare, condition in ((le, "above"), (ge, "below")):
            if own := [one for one in plain if one.rule.condition == condition]:
                fields = [one.field for one in (*own, own[0])]  # one alone would give no tuple
                picks = itemgetter(*fields), attrgetter(*fields)
                self._checks.append((compare, *picks, [one.rule.limit for one in own]))

    def judges(self, subject: Subject, sample: Record) -> list[FieldJudge]:
        """Those that have to see this sample."""
        if self._holds(sample) and (subject.calm_us or self._settle(subject, sample.time_us)):
            subject.calm_us = max(subject.calm_us, sample.time_us)
            return self._others
        if subject.calm_us:
            subject.tracks |= {name: Track(subject.calm_us) for name in self._names}
            subject.calm_us = 0
        return self._all

    def _holds(self, sample: Record) -> bool:
        values: Any = sample.values
        try:
            for compare, by_key, by_name, limits in self._checks:
                own = by_name(values.struct) if type(values) is CompactValues else by_key(values)
                if not all(map(compare, own, limits)):
                    return False
        except (KeyError, AttributeError, TypeError):
            return False
        return bool(self._checks)

    def _settle(self, subject: Subject, time_us: int) -> bool:
        """Whether their tracks held nothing but earlier times, and so could go."""
        for name in self._names:
            track = subject.tracks.get(name) or Track()
            if name in subject.alerts or track.since_us is not None or track.time_us >= time_us:
                return False
        subject.tracks = {n: one for n, one in subject.tracks.items() if n not in self._names}
        return True


def _is_plain(judge: FieldJudge) -> bool:
    rule = judge.rule
    is_level = type(judge) is LevelJudge and isinstance(rule.limit, Number)
    has_more = rule.when or rule.entity or rule.share or rule.keep_for
    return is_level and can_be_compact(judge.field) and not has_more
