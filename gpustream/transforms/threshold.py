"""The `threshold` transform: alerts that fire once and resolve once."""

import hashlib
from typing import Annotated, Any

import msgspec

from gpustream.component import Check
from gpustream.options import not_empty
from gpustream.records import Record, Series, Value
from gpustream.transforms.base import Transform, TransformOptions
from gpustream.transforms.rules import Number, Rule
from gpustream.transforms.state import Deadlines, SeriesStates
from gpustream.units import microseconds

# Growth closer together than this share of `within` is stored as one entry.
_MOST_GROWTH_ENTRIES = 1000


class ThresholdOptions(TransformOptions):
    rules: Annotated[tuple[Rule, ...], not_empty]


class _Track(msgspec.Struct, omit_defaults=True, gc=False):
    """One rule on one series."""

    time_us: int = -1
    value: int | float = 0
    since_us: int | None = None
    """When the condition began to hold."""
    firing: dict[str, str] | None = None
    """The alert's tags, which its resolution repeats."""
    alerted_us: int = -1
    growth: list[tuple[int, int | float]] | None = None
    total: int | float = 0
    quiet_us: int = 0
    """When the alert on an increase resolves, unless the counter grows first."""


class _Judge:
    """Applies one rule to the values of any series."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.field = rule.own_field
        self._mask = rule.mask
        self._hold_us = microseconds(rule.for_)
        self._within_us = microseconds(rule.within or 0)

    def observe(self, track: _Track, sample: Record, value: Number) -> Record | None:
        then_us, before = track.time_us, track.value
        track.time_us, track.value = sample.time_us, value
        if not self._within_us:
            return self._observe_level(track, sample, value)
        if then_us < 0 or value == before:
            return None
        # A counter that fell was reset, and all that it holds is new.
        amount = value - before if value > before else value
        return self._observe_growth(track, sample, amount, sample.time_us - then_us)

    def _observe_level(self, track: _Track, sample: Record, value: Number) -> Record | None:
        if track.firing:
            if self._holds(value, self.rule.clear):
                return None
            return self.resolve(track, sample.time_us, "recovered")
        if not self._holds(value, None):
            track.since_us = None
            return None
        if track.since_us is None:
            track.since_us = sample.time_us
        # Only a sample can show that it held that long: one spike and then silence has not.
        held = sample.time_us - track.since_us >= self._hold_us
        return self._fire(track, sample) if held else None

    def _holds(self, value: Number, limit: Number | None) -> bool:
        rule = self.rule
        if rule.above is not None:
            return value > (rule.above if limit is None else limit)
        if rule.below is not None:
            return value < (rule.below if limit is None else limit)
        return bool(int(value) & self._mask)

    def _observe_growth(
        self, track: _Track, sample: Record, amount: Number, gap_us: int
    ) -> Record | None:
        if amount <= 0:
            return None
        now = sample.time_us
        track.quiet_us = now + self._within_us
        if track.firing:
            track.total += amount
            return None
        growth = [entry for entry in track.growth or () if entry[0] > now - self._within_us]
        if growth and now - growth[-1][0] < self._within_us // _MOST_GROWTH_ENTRIES:
            growth[-1] = growth[-1][0], growth[-1][1] + amount
        else:
            growth.append((now, amount))
        track.growth, track.total = growth, sum(amount for _, amount in growth)
        if track.total < (self.rule.increase or 0):
            return None
        track.since_us, track.growth = growth[0][0], None
        return self._fire(track, sample, gap_us)

    def _fire(self, track: _Track, sample: Record, gap_us: int = 0) -> Record:
        track.firing = sample.tags | {"rule": self.rule.name, "severity": self.rule.severity}
        message = self.rule.firing_message(track.value, track.total, gap_us / 1e6)
        return self._alert(track, sample.time_us, "firing", message, {})

    def resolve(self, track: _Track, time_us: int, reason: str) -> Record:
        message = self.rule.resolved_message(track.value)
        alert = self._alert(track, time_us, "resolved", message, {"reason": reason})
        track.firing = track.since_us = None
        return alert

    def _alert(
        self, track: _Track, time_us: int, state: str, message: str, more: dict[str, Value]
    ) -> Record:
        assert track.firing is not None and track.since_us is not None
        # Tags and time identify a record, and one alert may end as the next begins.
        track.alerted_us = max(time_us, track.alerted_us + 1)
        identity = [track.firing[tag] for tag in ("host", "entity", "id", "rule")]
        digest = hashlib.blake2b(msgspec.json.encode([*identity, track.since_us]), digest_size=8)
        values: dict[str, Value] = {
            "alert_id": digest.hexdigest(),
            "state": state,
            "since_us": track.since_us,
            "message": message,
            "field": self.field,
            "value": float(track.value),
        }
        if self._within_us:
            values["count"] = round(min(track.total, 2**63 - 1))
        if self.rule.action:
            values["action"] = self.rule.action
        return Record("alert", track.alerted_us, track.firing, values | more)


class Threshold(Transform):
    options: ThresholdOptions

    def __init__(self, options: ThresholdOptions) -> None:
        super().__init__(options)
        self._judges = {rule.name: _Judge(rule) for rule in options.rules}
        self._tracks: SeriesStates[dict[str, _Track]] = SeriesStates(dict[str, _Track], dict)
        self._deadlines: Deadlines[tuple[Series, str]] = Deadlines()

    def check(self, check: Check) -> None:
        for number, rule in enumerate(self.options.rules):
            check.claim(("rule", rule.name), "another rule has this name", "rules", number, "name")
            check.require_field(rule.own_field, "rules", number, "field")

    def process(self, records: list[Record]) -> list[Record]:
        output = []
        for record in records:
            if record.kind != "sample":
                output.append(record)
                continue
            series = record.series
            # Up to just before it: growth at the very deadline keeps its alert firing.
            output += self.advance(record.time_us - 1, series[0])
            output.append(record)
            tracks = self._tracks[series]
            for name, judge in self._judges.items():
                value = record.values.get(judge.field)
                if value is None or isinstance(value, str):
                    continue
                track = tracks.get(name) or tracks.setdefault(name, _Track())
                if record.time_us > track.time_us and (
                    alert := judge.observe(track, record, value)
                ):
                    output.append(alert)
                    self._await_quiet(series, name, track)
        return output

    def advance(self, time_us: int, host: str) -> list[Record]:
        alerts = []
        for deadline_us, (series, name) in self._deadlines.take(host, time_us):
            track = self._tracks[series][name]
            if track.quiet_us == deadline_us:
                alerts.append(self._judges[name].resolve(track, deadline_us, "quiet"))
            self._await_quiet(series, name, track)
        return alerts

    def snapshot(self) -> Any:
        return self._tracks.snapshot()

    def restore(self, snapshot: Any) -> None:
        self._tracks.restore(snapshot)
        for series, tracks in self._tracks.items():
            for name, track in tracks.items():
                self._await_quiet(series, name, track)

    def _await_quiet(self, series: Series, name: str, track: _Track) -> None:
        if track.firing and track.quiet_us:
            self._deadlines.add(series[0], track.quiet_us, (series, name))
