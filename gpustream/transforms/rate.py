"""The `rate` and `derivative` transforms: change per second, from one value to the next."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import compress
from operator import itemgetter, ne
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
from msgspec.structs import astuple

from gpustream.compact import CompactValues, can_be_compact
from gpustream.component import Check
from gpustream.fields.catalog import CATALOG, SETS
from gpustream.fields.field import Nature
from gpustream.fields.lookup import FieldName
from gpustream.options import not_empty
from gpustream.records import Record, Value
from gpustream.series import SeriesMap
from gpustream.transforms.base import Transform, TransformOptions

_KEPT_US = 3_600_000_000

_Readings = dict[str, tuple[int, int | float]]
"""By field: a time and the value then."""


class _Plan(NamedTuple):
    """For samples with one set of fields."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    pick: Callable[[dict[str, Value]], tuple[Any, ...]]
    unchanged: dict[str, Value]
    """The sample's keys, and a change of 0 for each output."""
    places: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    """Picks the inputs from all its values."""
    struct: Any
    """Of its fields and then the outputs, if `CompactValues` can hold those."""


class _Last(msgspec.Struct, gc=False):
    """A series mostly repeats its fields, whose values then need no more than a tuple."""

    time_us: int = -1
    inputs: tuple[str, ...] = ()
    values: tuple[Any, ...] = ()
    others: _Readings | None = None

    def readings(self) -> _Readings:
        own = zip(self.inputs, self.values, strict=True)
        return (self.others or {}) | {name: (self.time_us, value) for name, value in own}

    def is_old(self, before_us: int) -> bool:
        others = (time_us for time_us, _ in (self.others or {}).values())
        return self.time_us < before_us and max(others, default=-1) < before_us


def _picker(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    return itemgetter(*keys) if len(keys) > 1 else lambda values: (values[keys[0]],)


class ChangeOptions(TransformOptions):
    fields: Annotated[tuple[FieldName, ...], not_empty] | None = None
    """Fields and sets. Default: every counter for `rate`, every gauge for `derivative`."""


class _Change(Transform):
    options: ChangeOptions
    takes_compact = True
    suffix: ClassVar[str]
    default_nature: ClassVar[Nature]
    signed: ClassVar[bool]

    def __init__(self, options: ChangeOptions) -> None:
        super().__init__(options)
        names = (name for given in options.fields or SETS for name in self._members(given))
        self._outputs = {name: name + self.suffix for name in names}
        self._last: SeriesMap[_Last] = SeriesMap(_Last, _Last)
        self._plan = lru_cache(maxsize=256)(self._make_plan)

    def _members(self, name: str) -> list[str]:
        if name not in SETS:
            return [name]
        return [member for member in SETS[name] if CATALOG[member].nature == self.default_nature]

    def check(self, check: Check) -> None:
        if check.is_aggregated:
            check.warn("put this before `aggregate`: a window that is cut short would bend it")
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
        return [self._extend(r) if r.kind == "sample" else self._note(r) for r in records]

    def _note(self, record: Record) -> Record:
        # A counter may have started again and passed itself, or the span is not what it seems.
        if record.tags.get("event") in ("boot", "clock_step", "resume"):
            self._last.forget(record.tags["host"])
        return record

    def _make_plan(self, names: tuple[str, ...]) -> _Plan | None:
        if not (inputs := tuple(name for name in names if name in self._outputs)):
            return None  # as for a process, which soon goes
        outputs = tuple(self._outputs[name] for name in inputs)
        unchanged: dict[str, Value] = dict.fromkeys((*names, *outputs), 0.0)
        is_plain = all(map(can_be_compact, unchanged))
        struct = None
        if is_plain and len(unchanged) == len(names) + len(outputs):  # else an agent has added some
            struct = msgspec.defstruct("Values", list(unchanged), gc=False)
        places = _picker([names.index(name) for name in inputs])
        return _Plan(inputs, outputs, _picker(inputs), unchanged, places, struct)

    def _extend(self, sample: Record) -> Record:
        now = sample.time_us
        values: Any = sample.values
        compact: Any = values.struct if type(values) is CompactValues else None
        if not (plan := self._plan(compact.__struct_fields__ if compact else tuple(values))):
            return sample
        if (last := self._last.get(series := sample.series)) is None:
            # A new series is often an old one's successor.
            self._last.prune(series[0], lambda own: own.is_old(now - _KEPT_US))
            last = self._last[series]
        if plan.struct and last.inputs is plan.inputs and now > last.time_us:
            numbers = astuple(compact) if compact else ()
            new = plan.places(numbers) if compact else plan.pick(values)
            if (changes := self._changes(last.values, new, now - last.time_us)) is not None:
                last.time_us, last.values = now, new
                if compact:
                    rates = [0.0] * len(new)
                    for at, change in changes:
                        rates[at] = change
                    values = CompactValues(plan.struct(*numbers, *rates))
                else:
                    values = plan.unchanged | values
                    values.update([(plan.outputs[at], change) for at, change in changes])
                return Record("sample", now, sample.tags, values, sample.extra)
        return self._extend_by_field(sample, plan, last)

    def _changes(
        self, old: tuple[Any, ...], new: tuple[Any, ...], span_us: int
    ) -> list[tuple[int, float]] | None:
        """Of those that have moved, which few counters do. None unless each has one to give."""
        changes = []
        for at in compress(range(len(new)), map(ne, new, old)):
            if (change := self._per_second(old[at], new[at], span_us)) is None:
                return None
            changes.append((at, change))
        return changes

    def _extend_by_field(self, sample: Record, plan: _Plan, last: _Last) -> Record:
        now, readings = sample.time_us, last.readings()
        added: dict[str, Value] = {}
        new = plan.pick(sample.values)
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
        if all(readings.get(name) == (now, sample.values[name]) for name in plan.inputs):
            last.time_us, last.inputs, last.values = now, plan.inputs, new
        last.others = {n: one for n, one in readings.items() if n not in last.inputs} or None
        return sample.with_values({**sample.values, **added}) if added else sample

    def _per_second(self, before: int | float, value: Value, span_us: int) -> float | None:
        if isinstance(value, str) or not (self.signed or value >= before):
            return None
        # Subtracting first keeps 64-bit counters exact, which floats would not.
        change = (value - before) * 1_000_000 / span_us
        return change if math.isfinite(change) else None

    def forget(self, host: str) -> None:
        self._last.forget(host)

    def snapshot(self) -> Any:
        return self._last.snapshot(_Last.readings)

    def restore(self, snapshot: Any) -> None:
        saved: SeriesMap[_Readings] = SeriesMap(_Readings, dict)
        saved.restore(snapshot)
        for series, readings in saved.items():
            self._last.setdefault(series, _Last(others=readings))


class Rate(_Change):
    stored_as = "Rate"
    suffix = "_rate"
    default_nature = "counter"
    signed = False  # a counter that falls has been reset


class Derivative(_Change):
    stored_as = "Derivative"
    suffix = "_derivative"
    default_nature = "gauge"
    signed = True
