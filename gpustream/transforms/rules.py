"""A threshold rule: how it is written, and what it says when it fires."""

import math
from fractions import Fraction
from typing import Annotated

from gpustream.fields import lookup
from gpustream.fields.catalog import CATALOG, CLOCK_EVENT_BITS
from gpustream.options import Duration, FromText, OptionError, Options, Span, not_empty
from gpustream.records import Action, Severity
from gpustream.units import format_duration
from gpustream.wording import hint

Number = int | float
_CONDITIONS = ("above", "below", "bits", "increase")


def _bits(text: str) -> int:
    if text.lower() in CLOCK_EVENT_BITS:
        return CLOCK_EVENT_BITS[text.lower()]
    try:
        bits = int(text, 10 if text.isdecimal() else 0)
    except ValueError:
        raise ValueError(f"not a number or a bit's name; {hint(text, CLOCK_EVENT_BITS)}") from None
    if not 0 < bits < 2**64:
        raise ValueError("a mask is from 1 to 2^64-1")
    return bits


class Rule(Options):
    name: str
    field: str
    above: Number | None = None
    below: Number | None = None
    clear: Number | None = None
    bits: Annotated[tuple[Annotated[int, FromText(_bits)], ...], not_empty] | None = None
    for_: Duration = 0.0
    increase: Number | None = None
    within: Span | None = None
    severity: Severity = "warning"
    action: Action | None = None
    message: str | None = None

    def __post_init__(self) -> None:
        given = [key for key in _CONDITIONS if getattr(self, key) is not None]
        if len(given) != 1:
            raise OptionError("a rule needs exactly one of above, below, bits and increase")
        self._check_unit(given[0])
        self._check_level()
        self._check_increase()
        if self.bits and lookup.value_type(self.own_field) in (float, str):
            raise OptionError("`bits` needs a field that holds a mask", "field")

    @property
    def own_field(self) -> str:
        return lookup.canonical(self.field)

    @property
    def mask(self) -> int:
        mask = 0
        for bits in self.bits or ():
            mask |= bits
        return mask

    def firing_message(self, value: Number, growth: Number, gap: float) -> str:
        """`gap` is the seconds since the value before, which is all that is known of when."""
        if self.message:
            return self.message
        if self.within:
            span = format_duration(self.within if gap <= self.within else math.ceil(gap))
            return f"{self.own_field} rose by {_show(growth)} within {span}"
        held = f" for {format_duration(self.for_)}" if self.for_ else ""
        if self.bits:
            return f"{self.own_field} has {self._name_bits(int(value) & self.mask)} set{held}"
        side, limit = ("below", self.below) if self.above is None else ("above", self.above)
        return f"{self.own_field} is {_show(value)}, {side} {_show(limit or 0)}{held}"

    def resolved_message(self, value: Number) -> str:
        if self.within:
            return f"{self.own_field} has not risen for {format_duration(self.within)}"
        return f"{self.own_field} is back at {hex(int(value)) if self.bits else _show(value)}"

    def _name_bits(self, bits: int) -> str:
        if self.own_field != "clock_event_reasons":
            return hex(bits)
        return ", ".join(name for name, bit in CLOCK_EVENT_BITS.items() if bits & bit) or hex(bits)

    def _check_unit(self, condition: str) -> None:
        found = lookup.find(self.field)
        if not found or not found[1] or not (unit := found[1].unit):
            return
        numbers = {key: getattr(self, key) for key in (condition, "clear") if key != "bits"}
        converted = "".join(
            f", {key}: {_show(Fraction(str(number)) * unit.size)}"
            for key, number in numbers.items()
            if number is not None
        )
        raise OptionError(
            f"{found[1].program} counts this in {unit.name}, but records hold gpustream's unit; "
            f"write field: {found[0].name}{converted}",
            "field",
        )

    def _check_level(self) -> None:
        if self.clear is None:
            return
        if self.above is None and self.below is None:
            raise OptionError("`clear` goes with `above` or `below`", "clear")
        if self.above is not None and self.clear > self.above:
            raise OptionError("must not be higher than `above`", "clear")
        if self.below is not None and self.clear < self.below:
            raise OptionError("must not be lower than `below`", "clear")

    def _check_increase(self) -> None:
        if self.increase is None:
            if self.within:
                raise OptionError("`within` goes with `increase`; did you mean `for`?", "within")
            return
        if self.increase <= 0:
            raise OptionError("must be more than 0", "increase")
        if not self.within:
            raise OptionError("`increase` needs `within`, such as 10m", "increase")
        if self.for_:
            raise OptionError("`for` does not go with `increase`", "for")
        if self.own_field in CATALOG and CATALOG[self.own_field].nature != "counter":
            raise OptionError("`increase` needs a counter, and this field is not one", "field")


def _show(number: Number | Fraction) -> str:
    whole = number == int(number) and abs(int(number)) < 2**64
    return str(int(number)) if whole else f"{float(number):.10g}"
