"""The `rate` and `derivative` transforms: change per second, from one value to the next."""

import math
from typing import Annotated, Any, ClassVar

from gpustream.component import Check
from gpustream.fields.catalog import CATALOG, SETS
from gpustream.fields.field import Nature
from gpustream.options import not_empty
from gpustream.records import Record, Value
from gpustream.transforms.base import AGGREGATED, FieldName, Transform, TransformOptions
from gpustream.transforms.state import SeriesStates

_Last = dict[str, tuple[int, int | float]]
_KEPT_US = 3_600_000_000


def _is_old(last: _Last, before_us: int) -> bool:
    return bool(last) and all(time_us < before_us for time_us, _ in last.values())


class ChangeOptions(TransformOptions):
    fields: Annotated[tuple[FieldName, ...], not_empty] | None = None


class _Change(Transform):
    options: ChangeOptions
    suffix: ClassVar[str]
    default_nature: ClassVar[Nature]
    signed: ClassVar[bool]

    def __init__(self, options: ChangeOptions) -> None:
        super().__init__(options)
        names = (name for given in options.fields or SETS for name in self._members(given))
        self._outputs = {name: name + self.suffix for name in names}
        self._last: SeriesStates[_Last] = SeriesStates(_Last, dict)

    def _members(self, name: str) -> list[str]:
        if name not in SETS:
            return [name]
        return [member for member in SETS[name] if CATALOG[member].nature == self.default_nature]

    def check(self, check: Check) -> None:
        if AGGREGATED in check.claimed:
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

    def _extend(self, sample: Record) -> Record:
        now, values = sample.time_us, sample.values
        if (last := self._last.get(series := sample.series)) is None:
            if self._outputs.keys().isdisjoint(values):  # as of a process, which soon goes
                return sample
            # A new series is often an old one's successor.
            self._last.prune(series[0], lambda own: _is_old(own, now - _KEPT_US))
            last = self._last[series]
        added: dict[str, Value] = {}
        outputs = self._outputs
        for name, value in values.items():
            if name not in outputs or isinstance(value, str):
                continue
            if name in last:
                then, before = last[name]
                if now <= then:
                    continue
                if self.signed or value >= before:
                    # Subtracting first keeps 64-bit counters exact, which floats would not.
                    per_second = (value - before) * 1_000_000 / (now - then)
                    if math.isfinite(per_second):
                        added[outputs[name]] = per_second
            last[name] = now, value
        return sample.with_values(values | added) if added else sample

    def forget(self, host: str) -> None:
        self._last.forget(host)

    def snapshot(self) -> Any:
        return self._last.snapshot()

    def restore(self, snapshot: Any) -> None:
        self._last.restore(snapshot)


class Rate(_Change):
    suffix = "_rate"
    default_nature = "counter"
    signed = False  # a counter that falls has been reset


class Derivative(_Change):
    suffix = "_derivative"
    default_nature = "gauge"
    signed = True
