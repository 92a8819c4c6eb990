"""Adds each field's change per second to a sample, as the `rate` and `derivative` transforms.

A change is measured between two successive values of one field in one series. There are two paths:

- The careful path, `_extend_by_field`, keeps a time and a value for each field. It handles fields
  that come and go, samples that are out of order, and counters that were reset.
- The quick path, in `_extend`, takes a sample that has the same input fields as the one before it,
  as nearly all do. It compares two tuples, and computes only the few values that have changed.

tests/transforms/test_quick_paths.py checks that the two give the same output.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import compress
from operator import itemgetter, ne
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec.structs import astuple

from gpustream import events
from gpustream.compact import CompactValues, SharedTags, can_be_compact
from gpustream.component import Check
from gpustream.fields.catalog import CATALOG, SETS
from gpustream.fields.field import Nature
from gpustream.fields.lookup import FieldName
from gpustream.options import not_empty
from gpustream.records import SERIES_TAGS, Record, Value
from gpustream.series import SeriesMap
from gpustream.transforms.base import TransformOptions
from gpustream.transforms.capabilities import StateByHost

# A series that has been silent for this long is forgotten when its host gets a new one.
_KEPT_US = 3_600_000_000
_series_of = itemgetter(*SERIES_TAGS)

_Readings = dict[str, tuple[int, int | float]]
"""This maps a field's name to the time and value of its latest reading."""


class _Plan(msgspec.Struct, frozen=True):
    """This holds what can be worked out once for all samples that have the same field names."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    pick_from_dict: Callable[[dict[str, Value]], tuple[Any, ...]]
    """This returns the inputs' values, given a sample's values by name."""
    pick_from_tuple: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    """This does the same, given a sample's values in order."""
    struct: Any
    """This struct holds a sample's fields and outputs. It is None if there is no quick path."""
    positions: tuple[int, ...]
    zeros: list[float]
    """These two have an index, and a change of 0, for each input."""


class _LastSample(msgspec.Struct, gc=False):
    """This holds the latest readings of one series.

    A series mostly repeats its fields, so those of its last sample share one time and one tuple.
    """

    time_us: int = -1
    inputs: tuple[str, ...] = ()
    values: tuple[Any, ...] = ()
    others: _Readings | None = None
    """These are the readings of any fields that are not in `inputs`."""

    def readings(self) -> _Readings:
        """Return the latest reading of every field. This is the form that is saved."""
        latest = zip(self.inputs, self.values, strict=True)
        return (self.others or {}) | {name: (self.time_us, value) for name, value in latest}

    def is_older_than(self, limit_us: int) -> bool:
        """Return whether every reading is from before this time."""
        other_times = (time_us for time_us, _ in (self.others or {}).values())
        return self.time_us < limit_us and max(other_times, default=-1) < limit_us


def _picker(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """Return an `itemgetter` that gives a tuple even for a single key."""
    return itemgetter(*keys) if len(keys) > 1 else lambda values: (values[keys[0]],)


class ChangeOptions(TransformOptions):
    """These are the options of `rate` and `derivative`."""

    fields: Annotated[tuple[FieldName, ...], not_empty] | None = None
    """The fields, or sets of fields, whose change is added. Default: every counter for `rate`, and
    every gauge for `derivative`."""


class _ChangePerSecond(StateByHost):
    """This does the work of both `Rate` and `Derivative`, which differ only in their settings."""

    options: ChangeOptions
    takes_compact = True
    suffix: ClassVar[str]
    default_nature: ClassVar[Nature]
    signed: ClassVar[bool]
    """If this is false, a value that has fallen gives no output."""
    uses_quick_path = True
    """Tests turn this off, to compare the quick path with the careful one."""

    def __init__(self, options: ChangeOptions) -> None:
        super().__init__(options)
        names = (name for given in options.fields or SETS for name in self._members(given))
        self._outputs = {name: name + self.suffix for name in names}
        self._last: SeriesMap[_LastSample] = SeriesMap(_LastSample, _LastSample)
        self._by_key: dict[str, _LastSample] = {}
        """This is a quicker index of `_last`. It is emptied whenever that loses a series."""
        self._plan = lru_cache(maxsize=256)(self._make_plan)
        # A struct's class is quicker to look up than the tuple of its fields' names.
        self._struct_plan: Callable[[type], _Plan | None]
        self._struct_plan = lru_cache(maxsize=256)(lambda cls: self._plan(cls.__struct_fields__))

    def _members(self, name: str) -> list[str]:
        """Return the fields that a name stands for. A set gives only those of the right nature."""
        if name not in SETS:
            return [name]
        return [member for member in SETS[name] if CATALOG[member].nature == self.default_nature]

    def check(self, check: Check) -> None:
        if check.is_aggregated:
            check.warn(
                "put this before `aggregate`: a window that is cut short would distort the result"
            )
        for number, name in enumerate(self.options.fields or ()):
            if not self.signed and name in CATALOG and CATALOG[name].nature != "counter":
                check.error("not a counter; use `derivative` for this field", "fields", number)
            elif name in CATALOG and CATALOG[name].nature == "fact":
                check.error("this field names something, and measures nothing", "fields", number)
            elif name not in SETS:
                check.require_field(name, "fields", number)

    def fields(self, incoming: set[str]) -> set[str]:
        return incoming | {output for name, output in self._outputs.items() if name in incoming}

    def process(self, records: list[Record]) -> list[Record]:
        return [self._extend(r) if r.kind == "sample" else self._note_event(r) for r in records]

    def _note_event(self, record: Record) -> Record:
        """Forget a host's readings after an event that makes them unsafe to compare with."""
        # A counter may have restarted and passed its old value, or the clock may have jumped.
        if record.tags.get("event") in (events.BOOT, events.CLOCK_STEP, events.RESUME):
            self.forget(record.tags["host"])
        return record

    def _make_plan(self, names: tuple[str, ...]) -> _Plan | None:
        """Return the plan for samples with these fields, or None if none of them is an input."""
        if not (inputs := tuple(name for name in names if name in self._outputs)):
            return None  # No state is then kept for short-lived series, such as processes.
        outputs = tuple(self._outputs[name] for name in inputs)
        all_names = [*names, *outputs]
        # An agent further upstream may have added some of the outputs already.
        are_outputs_new = set(names).isdisjoint(outputs)
        struct = None
        if self.uses_quick_path and are_outputs_new and all(map(can_be_compact, all_names)):
            struct = msgspec.defstruct("Values", all_names, gc=False)
        return _Plan(
            inputs=inputs,
            outputs=outputs,
            pick_from_dict=_picker(inputs),
            pick_from_tuple=_picker([names.index(name) for name in inputs]),
            struct=struct,
            positions=tuple(range(len(inputs))),
            zeros=[0.0] * len(inputs),
        )

    def _extend(self, sample: Record) -> Record:
        """Return the sample with its changes added, by the quick path if that can take it.

        This runs for every sample of a fleet, so it makes as few Python calls as it can.
        """
        now, tags = sample.time_us, sample.tags
        values: Any = sample.values
        is_compact = type(values) is CompactValues
        plan = self._struct_plan(type(values.struct)) if is_compact else self._plan(tuple(values))
        if plan is None:
            return sample
        last: _LastSample | None
        if type(tags) is not SharedTags:
            last = self._last_of(tags, now)
        elif (last := self._by_key.get(tags.series_key)) is None:
            last = self._by_key[tags.series_key] = self._last_of(tags, now)
        span_us, old = now - last.time_us, last.values
        if plan.struct is None or last.inputs is not plan.inputs or span_us <= 0:
            return self._extend_by_field(sample, plan, last)
        if is_compact:
            new = plan.pick_from_tuple(numbers := astuple(values.struct))
        else:
            new = plan.pick_from_dict(values)
        changes = plan.zeros.copy()
        # Most counters count errors and stand still, so only those that have moved are computed.
        for at in compress(plan.positions, map(ne, new, old)):
            try:
                difference = new[at] - old[at]
            except TypeError:  # The new value is text.
                return self._extend_by_field(sample, plan, last)
            change = difference * 1_000_000 / span_us
            if not (math.isfinite(change) and (difference >= 0 or self.signed)):
                return self._extend_by_field(sample, plan, last)
            changes[at] = change
        last.time_us, last.values = now, new
        if is_compact:
            values = CompactValues(plan.struct(*numbers, *changes))
        else:
            values = values.copy()
            values.update(zip(plan.outputs, changes, strict=False))
        return Record("sample", now, tags, values, sample.extra)

    def _last_of(self, tags: dict[str, str], now_us: int) -> _LastSample:
        """Return a series' state. A new series often replaces an old one, so drop the host's
        old."""
        series = _series_of(tags)
        if (last := self._last.get(series)) is None:
            count = len(self._last.of(series[0]))
            self._last.prune(series[0], lambda other: other.is_older_than(now_us - _KEPT_US))
            if len(self._last.of(series[0])) < count:
                self._by_key.clear()
            last = self._last[series]
        return last

    def _extend_by_field(self, sample: Record, plan: _Plan, last: _LastSample) -> Record:
        """Return the sample with its changes added, comparing each field with its own last time."""
        now, readings = sample.time_us, last.readings()
        added: dict[str, Value] = {}
        new = plan.pick_from_dict(sample.values)
        for name, output, value in zip(plan.inputs, plan.outputs, new, strict=True):
            then, before = readings.get(name, (-1, None))
            if isinstance(value, str) or now <= then:
                continue
            if (
                before is not None
                and (change := self._per_second(before, value, now - then)) is not None
            ):
                added[output] = change
            readings[name] = now, value
        last.inputs, last.values = (), ()
        # If every input was accepted, the next sample can take the quick path.
        if all(readings.get(name) == (now, sample.values[name]) for name in plan.inputs):
            last.time_us, last.inputs, last.values = now, plan.inputs, new
        last.others = {name: readings[name] for name in readings if name not in last.inputs} or None
        return sample.with_values({**sample.values, **added}) if added else sample

    def _per_second(self, before: int | float, value: Value, span_us: int) -> float | None:
        """Return the change per second, or None if the value is text or a counter has fallen."""
        if isinstance(value, str) or not (self.signed or value >= before):
            return None
        # Subtracting first keeps 64-bit counters exact, which floats would not.
        change = (value - before) * 1_000_000 / span_us
        return change if math.isfinite(change) else None

    def forget(self, host: str) -> None:
        self._last.forget(host)
        self._by_key.clear()

    def snapshot(self) -> Any:
        return self._last.snapshot(_LastSample.readings)

    def snapshot_host(self, host: str) -> Any:
        return self._last.snapshot_host(host, _LastSample.readings)

    def restore(self, snapshot: Any) -> None:
        saved: SeriesMap[_Readings] = SeriesMap(_Readings, dict)
        saved.restore(snapshot)
        for series, readings in saved.items():
            self._last.setdefault(series, _LastSample(others=readings))


class Rate(_ChangePerSecond):
    """This adds `<field>_rate` for counters. A counter that falls was reset, and gives no rate."""

    stored_as = "Rate"
    suffix = "_rate"
    default_nature = "counter"
    signed = False


class Derivative(_ChangePerSecond):
    """This adds `<field>_derivative` for gauges, which is negative while a gauge falls."""

    stored_as = "Derivative"
    suffix = "_derivative"
    default_nature = "gauge"
    signed = True
