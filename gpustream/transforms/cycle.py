"""Implements the `cycle` transform, which finds whether a workload repeats, and how often."""

from collections import deque
from typing import Annotated, Any

from gpustream.component import Check
from gpustream.events import BOOT, CLOCK_STEP
from gpustream.fields import lookup
from gpustream.fields.internal import CYCLE_FIELDS
from gpustream.fields.lookup import FieldName
from gpustream.options import Duration, between
from gpustream.profiling.cycles import CycleFinding, find_cycle
from gpustream.profiling.summary import cycle_values
from gpustream.records import Record
from gpustream.series import SeriesMap
from gpustream.transforms.base import TransformOptions
from gpustream.transforms.capabilities import StateByHost
from gpustream.units import format_duration, microseconds

MOST_SAMPLES = 20_000
"""A series' window holds at most this many samples. If they come faster, some are skipped."""
# The verdict `no_cycle` is given only once the samples span this fraction of the window.
_FULL_ENOUGH = 0.8

_Length = Annotated[Duration, between(0.1, 30 * 86400, format_duration)]


class CycleOptions(TransformOptions):
    """These are the options of the `cycle` transform."""

    field: FieldName = "memory_util_percent"
    """The field in which to look for a cycle."""
    window: _Length = 120.0
    """The length of history to search. It holds up to 20,000 samples, and on a node it is
    empty after a restart."""
    every: _Length = 30.0
    """The time between two verdicts."""


class Cycle(StateByHost):
    """This keeps a window of one field for each series, and adds a verdict to a sample at
    intervals.
    """

    options: CycleOptions
    stored_as = "Cycle"

    def __init__(self, options: CycleOptions) -> None:
        super().__init__(options)
        self._window_us, self._every_us = microseconds(options.window), microseconds(options.every)
        self._windows: SeriesMap[deque[tuple[int, float]]] = SeriesMap(None, deque)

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
        return [
            self._on_sample(r) if r.kind == "sample" else self._on_other_record(r) for r in records
        ]

    def forget(self, host: str) -> None:
        self._windows.forget(host)

    def snapshot_host(self, host: str) -> Any:
        return self._windows.snapshot_host(host, list)

    def restore(self, snapshot: Any) -> None:
        saved: SeriesMap[list[tuple[int, float]]] = SeriesMap(list[tuple[int, float]], list)
        saved.restore(snapshot)
        for series, window in saved.items():
            self._windows.setdefault(series, deque(window))

    def _on_other_record(self, record: Record) -> Record:
        """Return a record that is not a sample, after emptying its host's windows if time has
        jumped.
        """
        if record.tags.get("event") in (BOOT, CLOCK_STEP):
            self._windows.forget(record.tags["host"])
        return record

    def _on_sample(self, sample: Record) -> Record:
        """Add a sample to its series' window, and return it with the cycle fields if a verdict is
        due.
        """
        value, now = sample.values.get(self.options.field), sample.time_us
        if value is None or isinstance(value, str):
            return sample
        since_us = now - self._window_us
        if not self._windows.get(series := sample.series):
            self._windows.prune(series[0], lambda kept: not kept or kept[-1][0] < since_us)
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
        # While the window is still filling, a longer cycle may yet appear.
        if found.verdict == "no_cycle" and now - window[0][0] < _FULL_ENOUGH * self._window_us:
            found = CycleFinding("too_little_data")
        return sample.with_values(sample.values | cycle_values(found, max(values)))
