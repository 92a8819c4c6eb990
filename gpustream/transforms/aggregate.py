"""The `aggregate` transform: one sample per series and window of time."""

import logging
from typing import Any

import msgspec

from gpustream.component import Check
from gpustream.fields.catalog import CATALOG
from gpustream.fields.lookup import FieldName
from gpustream.options import Span
from gpustream.records import Record, Series, Value
from gpustream.series import Deadlines, SeriesMap
from gpustream.transforms.base import Transform, TransformOptions
from gpustream.units import microseconds

logger = logging.getLogger(__name__)

# How far another series may run ahead before a window that has gone quiet is closed.
_GRACE_US = 5_000_000


class AggregateOptions(TransformOptions):
    every: Span
    """The length of a window."""
    extremes: tuple[FieldName, ...] = ()
    """Fields that also get `<field>_min` and `<field>_max`."""


class _Summary(msgspec.Struct, array_like=True, gc=False):
    time_us: int
    count: int
    value: Value
    least: Value
    most: Value


class _Window(msgspec.Struct, array_like=True):
    end_us: int = 0
    tags: dict[str, str] = {}
    fields: dict[str, _Summary] = {}
    """Empty once the window has been given out."""


class Aggregate(Transform):
    options: AggregateOptions
    stored_as = "Aggregate"
    lag_us = _GRACE_US

    def __init__(self, options: AggregateOptions) -> None:
        super().__init__(options)
        self.interval = options.every
        self._every_us = microseconds(options.every)
        self._windows: SeriesMap[_Window] = SeriesMap(_Window, _Window)
        self._deadlines: Deadlines[Series] = Deadlines()

    def check(self, check: Check) -> None:
        # A window is stamped at its end, which the second would count to the next window.
        if check.is_aggregated:
            check.error("these samples are aggregated already; give each sink its own")
        check.is_aggregated = True
        for number, name in enumerate(self.options.extremes):
            check.require_field(name, "extremes", number)

    def fields(self, incoming: set[str]) -> set[str]:
        extremes = incoming.intersection(self.options.extremes)
        return incoming | {name + suffix for name in extremes for suffix in ("_min", "_max")}

    def process(self, records: list[Record]) -> list[Record]:
        output = []
        for record in records:
            if record.kind != "sample":
                if record.tags.get("event") == "clock_step":
                    output += self._follow_clock(record)
                output.append(record)
                continue
            series = record.series
            output += self.advance(record.time_us, series[0])
            window = self._windows[series]
            end_us = self._end_of(record.time_us)
            if end_us > window.end_us:
                output += self._close(window)
                window.end_us = end_us
                self._deadlines.add(series[0], end_us + _GRACE_US, series)
            elif end_us < window.end_us or not window.fields:
                # A second source of the same GPU can be a little behind, as can a clock that was
                # set. A value that is newer than the open window's is added to that window.
                if window.fields and end_us == window.end_us - self._every_us:
                    self._add(window, record)
                else:
                    self._note_late(series)
                continue
            window.tags = record.tags
            self._add(window, record)
        return output

    def advance(self, time_us: int, host: str) -> list[Record]:
        output = []
        for deadline_us, series in self._deadlines.take(host, time_us):
            if (window := self._windows.get(series)) and window.end_us + _GRACE_US == deadline_us:
                output += self._close(window)
                if "parent" in window.tags:  # such as a process, which may never come back
                    self._windows.remove(series)
        return output

    def finish(self) -> list[Record]:
        if self.left_out > 1:
            logger.warning("%s: %d late samples were left out", self.options.name, self.left_out)
        windows = [window for _, window in self._windows.items()]
        # A later run opens them again rather than leave out the rest of their samples.
        self._windows, self._deadlines = SeriesMap(_Window, _Window), Deadlines()
        return self._close_all(windows)

    def suspend(self, time_us: int) -> list[Record]:
        return self._close_all([one for _, one in self._windows.items() if one.end_us <= time_us])

    def forget(self, host: str) -> None:
        self._windows.forget(host)
        self._deadlines.forget(host)

    def snapshot(self) -> Any:
        return self._windows.snapshot() | {"every_us": self._every_us}

    def restore(self, snapshot: Any) -> None:
        self._windows.restore(snapshot)
        is_resized = snapshot.get("every_us", self._every_us) != self._every_us
        for series, window in self._windows.items():
            if is_resized and window.fields:
                window.end_us = self._end_of(max(one.time_us for one in window.fields.values()))
            self._deadlines.add(series[0], window.end_us + _GRACE_US, series)

    def _end_of(self, time_us: int) -> int:
        return (time_us // self._every_us + 1) * self._every_us

    def _follow_clock(self, step: Record) -> list[Record]:
        """After a small step the windows stay open, or each would be given out twice."""
        host, step_us = step.tags["host"], step.values.get("step_us")
        windows = self._windows.of(host)
        if isinstance(step_us, int) and abs(step_us) < self._every_us:
            for summary in (one for window in windows for one in window.fields.values()):
                summary.time_us += step_us
            return []
        self._windows.forget(host)
        return self._close_all(windows)

    def _note_late(self, series: Series) -> None:
        self.left_out += 1
        if self.left_out == 1:
            message = "%s: leaving out samples whose window has closed, the first from %s"
            logger.warning(message, self.options.name, " ".join(series))

    def _add(self, window: _Window, sample: Record) -> None:
        now = sample.time_us
        for name, value in sample.values.items():
            summary = window.fields.get(name)
            if summary is None or isinstance(value, str) or isinstance(summary.value, str):
                if summary is None or now > summary.time_us:
                    window.fields[name] = _Summary(now, 1, value, value, value)
            elif now > summary.time_us:
                summary.time_us = now
                summary.count += 1
                summary.value = _combine(name, summary.value, value, summary.count)
                if name in self.options.extremes:
                    summary.least = min(summary.least, value)
                    summary.most = max(summary.most, value)

    def _close_all(self, windows: list[_Window]) -> list[Record]:
        return [
            r for window in sorted(windows, key=lambda w: w.end_us) for r in self._close(window)
        ]

    def _close(self, window: _Window) -> list[Record]:
        fields, window.fields = window.fields, {}
        values = {name: summary.value for name, summary in fields.items()}
        for name in self.options.extremes:
            if name in fields:
                values.setdefault(name + "_min", fields[name].least)
                values.setdefault(name + "_max", fields[name].most)
        return [Record("sample", window.end_us, window.tags, values)] if values else []


def open_windows(saved: dict[str, Any]) -> list[Record]:
    """Return the samples that a transform's saved state holds, if it is that of an `aggregate`."""
    if saved["type"] != Aggregate.stored_as or "every_us" not in saved["state"]:
        return []
    aggregate = Aggregate(AggregateOptions(every=saved["state"]["every_us"] / 1e6))
    aggregate.restore(saved["state"])
    return aggregate.finish()


def _combine(name: str, so_far: float, value: float, count: int) -> float:
    if name == "up" or name.endswith("_min"):
        return min(so_far, value)
    if name.endswith("_max"):
        return max(so_far, value)
    nature = CATALOG[name].nature if name in CATALOG else "gauge"
    if nature == "mask":
        return int(so_far) | int(value)
    if nature == "gauge" and isinstance(value, float):
        # A running mean cannot overflow, and leaves a steady value exactly as it is.
        return so_far + (value / count - so_far / count)
    return value
