"""The `cycle` transform: whether a workload repeats, and how often."""

from collections import deque
from typing import Annotated

from gpustream.component import Check
from gpustream.fields import lookup
from gpustream.fields.internal import CYCLE_FIELDS
from gpustream.fields.lookup import FieldName
from gpustream.options import Duration, between
from gpustream.profiling.cycles import Cycle as Finding
from gpustream.profiling.cycles import find_cycle
from gpustream.profiling.summary import cycle_values
from gpustream.records import Record
from gpustream.series import SeriesMap
from gpustream.transforms.base import Transform, TransformOptions
from gpustream.units import format_duration, microseconds

MOST_SAMPLES = 20_000
"""In one series' window. Any that come closer together than that allows are skipped."""
_FULL_ENOUGH = 0.8

_Length = Annotated[Duration, between(0.1, 30 * 86400, format_duration)]


class CycleOptions(TransformOptions):
    field: FieldName = "memory_util_percent"
    """The one to look at."""
    window: _Length = 120.0
    """How far back. It keeps up to 20,000 samples, and starts empty after a restart."""
    every: _Length = 30.0
    """Between verdicts."""


class Cycle(Transform):
    options: CycleOptions
    stored_as = "Cycle"

    def __init__(self, options: CycleOptions) -> None:
        super().__init__(options)
        self._window_us, self._every_us = microseconds(options.window), microseconds(options.every)
        self._windows: SeriesMap[deque[tuple[int, float]]] = SeriesMap(None, deque)
        self.memory_us = self._window_us

    def check(self, check: Check) -> None:
        check.require_field(self.options.field, "field")
        check.claim(
            "cycle", "an earlier `cycle` adds the same fields; give each sink its own", "type"
        )
        if lookup.value_type(self.options.field) is str:
            check.error("this field is text", "field")

    def fields(self, incoming: set[str]) -> set[str]:
        return incoming | CYCLE_FIELDS.keys()

    def intervals(self) -> dict[str, float]:
        return dict.fromkeys(CYCLE_FIELDS, self.options.every)

    def process(self, records: list[Record]) -> list[Record]:
        return [self._extend(r) if r.kind == "sample" else self._note(r) for r in records]

    def forget(self, host: str) -> None:
        self._windows.forget(host)

    def _note(self, record: Record) -> Record:
        if record.tags.get("event") in ("boot", "clock_step"):
            self._windows.forget(record.tags["host"])
        return record

    def _extend(self, sample: Record) -> Record:
        value, now = sample.values.get(self.options.field), sample.time_us
        if value is None or isinstance(value, str):
            return sample
        since_us = now - self._window_us
        if not self._windows.get(series := sample.series):
            self._windows.prune(series[0], lambda own: not own or own[-1][0] < since_us)
        window = self._windows[series]
        if window and now - window[-1][0] < max(self._window_us // MOST_SAMPLES, 1):
            return sample
        is_due = bool(window) and now // self._every_us > window[-1][0] // self._every_us
        window.append((now, value))
        while window[0][0] < since_us:
            window.popleft()
        if not is_due:
            return sample
        values = [value for _, value in window]
        found = find_cycle([(at - now) / 1e6 for at, _ in window], values)
        # A longer cycle may yet show.
        if found.verdict == "no_cycle" and now - window[0][0] < _FULL_ENOUGH * self._window_us:
            found = Finding("too_little_data")
        return sample.with_values(sample.values | cycle_values(found, max(values)))
