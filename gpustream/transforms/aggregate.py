"""Implements the `aggregate` transform, which emits one sample for each series and window of time.

Windows are aligned to multiples of `every` since 1970, and a window's sample has the time of its
end. A window closes when its series has a sample in a later window, or when its host's time is a
few seconds past its end.
"""

import logging
from typing import Any

import msgspec

from gpustream.component import Check
from gpustream.events import CLOCK_STEP, clock_step_of
from gpustream.fields.lookup import FieldName, described
from gpustream.options import Span
from gpustream.records import Record, Series, Value
from gpustream.series import Deadlines, SeriesMap
from gpustream.transforms.base import TransformOptions
from gpustream.transforms.capabilities import StateByHost
from gpustream.units import microseconds

logger = logging.getLogger(__name__)

# If a series has gone quiet, its window closes once its host's time is this far past the end.
_GRACE_US = 5_000_000


class AggregateOptions(TransformOptions):
    """These are the options of the `aggregate` transform."""

    every: Span
    """The length of a window."""
    extremes: tuple[FieldName, ...] = ()
    """The fields that also get `<field>_min` and `<field>_max`."""


class _Summary(msgspec.Struct, array_like=True, gc=False):
    """This sums up one field in one window. It is saved as an array, so keep the order below."""

    time_us: int
    count: int
    value: Value
    least: Value
    most: Value


class _Window(msgspec.Struct, array_like=True):
    """This is the latest window of a series. It is saved as an array, so keep the order below."""

    end_us: int = 0
    tags: dict[str, str] = {}
    fields: dict[str, _Summary] = {}
    """This maps each field to its summary. It is empty once the window has been emitted."""


class Aggregate(StateByHost):
    """This replaces the samples of each window with one sample, and passes other records on."""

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
        # A window's sample has the time of its end, so a second `aggregate` would count it in the
        # next window.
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
                if record.tags.get("event") == CLOCK_STEP:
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
                if "parent" in window.tags:  # A part, such as a process, may never come back.
                    self._windows.remove(series)
        return output

    def finish(self) -> list[Record]:
        if self.left_out > 1:
            logger.warning("%s: %d late samples were left out", self.options.name, self.left_out)
        windows = [window for _, window in self._windows.items()]
        # The windows are forgotten, so that a later run does not drop the rest of their samples as
        # late.
        self._windows, self._deadlines = SeriesMap(_Window, _Window), Deadlines()
        return self._close_all(windows)

    def suspend(self, time_us: int) -> list[Record]:
        ended = [window for _, window in self._windows.items() if window.end_us <= time_us]
        return self._close_all(ended)

    def forget(self, host: str) -> None:
        self._windows.forget(host)
        self._deadlines.forget(host)

    def snapshot(self) -> Any:
        return self._windows.snapshot() | {"every_us": self._every_us}

    def snapshot_host(self, host: str) -> Any:
        snapshot = self._windows.snapshot_host(host)
        return snapshot and snapshot | {"every_us": self._every_us}

    def restore(self, snapshot: Any) -> None:
        saved: SeriesMap[_Window] = SeriesMap(_Window, _Window)
        saved.restore(snapshot)
        is_resized = snapshot.get("every_us", self._every_us) != self._every_us
        for series, window in saved.items():
            self._windows.setdefault(series, window)
            if is_resized and window.fields:
                window.end_us = self._end_of(
                    max(summary.time_us for summary in window.fields.values())
                )
            self._deadlines.add(series[0], window.end_us + _GRACE_US, series)

    def _end_of(self, time_us: int) -> int:
        """Return the end of the window that contains this time."""
        return (time_us // self._every_us + 1) * self._every_us

    def _follow_clock(self, step: Record) -> list[Record]:
        """Handle a `clock_step` event, and return the samples of the windows that it closes.

        A step shorter than a window closes none, since each would then be emitted twice.
        """
        host, step_us = step.tags["host"], clock_step_of(step)
        windows = self._windows.of(host)
        if step_us is not None and abs(step_us) < self._every_us:
            for window in windows:
                for summary in window.fields.values():
                    summary.time_us += step_us
            return []
        self._windows.forget(host)
        return self._close_all(windows)

    def _note_late(self, series: Series) -> None:
        """Count a sample that came after its window had closed, and log the first such sample."""
        self.left_out += 1
        if self.left_out == 1:
            message = "%s: leaving out samples whose window has closed, the first from %s"
            logger.warning(message, self.options.name, " ".join(series))

    def _add(self, window: _Window, sample: Record) -> None:
        """Add a sample's values to a window. A value no newer than its field's last is ignored."""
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
        """Close the windows in the order of their ends, and return their samples."""
        in_order = sorted(windows, key=lambda window: window.end_us)
        return [sample for window in in_order for sample in self._close(window)]

    def _close(self, window: _Window) -> list[Record]:
        """Empty a window, and return its sample in a list, which is empty if it had no values."""
        fields, window.fields = window.fields, {}
        values = {name: summary.value for name, summary in fields.items()}
        for name in self.options.extremes:
            if name in fields:
                values.setdefault(name + "_min", fields[name].least)
                values.setdefault(name + "_max", fields[name].most)
        return [Record("sample", window.end_us, window.tags, values)] if values else []


def open_windows(saved: dict[str, Any]) -> list[Record]:
    """Return a sample for each open window in the saved state of an `aggregate`, else none."""
    if saved["type"] != Aggregate.stored_as or "every_us" not in saved["state"]:
        return []
    aggregate = Aggregate(AggregateOptions(every=saved["state"]["every_us"] / 1e6))
    aggregate.restore(saved["state"])
    return aggregate.finish()


def _combine(name: str, so_far: float, value: float, count: int) -> float:
    """Return a field's summary after its `count`th value.

    A float gauge is averaged, and a mask's bits are joined. `up` keeps its lowest value, and a
    minimum or maximum stays one. Any other field, such as a counter, keeps its last value.
    """
    if name == "up" or name.endswith("_min"):
        return min(so_far, value)
    if name.endswith("_max"):
        return max(so_far, value)
    nature = field.nature if (field := described(name)) else "gauge"
    if nature == "mask":
        return int(so_far) | int(value)
    if nature == "gauge" and isinstance(value, float):
        # A running mean cannot overflow, and leaves a steady value exactly as it is.
        return so_far + (value / count - so_far / count)
    return value
