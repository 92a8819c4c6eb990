"""Reads amounts that are written with a unit, such as `2GiB` or `85C`, for the limits of rules.

Every field's name ends in its unit, so the name says which amounts the field can be compared with.
"""

import re
from decimal import Decimal
from typing import Self

from gpustream.units import parse_duration, parse_size

_AMOUNT = re.compile(r"(-?[0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(\S.*)")
# This gives, for each ending of a field's name, the size of each unit in the field's own.
_UNITS: dict[str, dict[str, str]] = {
    "percent": {"%": "1"},
    "celsius": {"C": "1", "\N{DEGREE SIGN}C": "1"},
    "watts": {"W": "1", "kW": "1e3"},
    "joules": {"J": "1", "kJ": "1e3", "MJ": "1e6", "Wh": "3600", "kWh": "3.6e6"},
    "mhz": {"MHz": "1", "GHz": "1e3"},
    "gbps": {"Gb/s": "1"},
}
_EXAMPLES = {"bytes": "2GiB", "bytes_per_second": "10GB/s", "seconds": "30s"}
_RATES = {"bytes": "bytes_per_second", "joules": "watts"}


class Quantity(float):
    """This is an amount in gpustream's own unit, which remembers how it was written."""

    unit: str
    """This is the ending of the names of the fields that have this unit, such as `bytes`."""
    text: str

    def __new__(cls, amount: float, unit: str = "", text: str = "") -> Self:
        quantity = super().__new__(cls, amount)
        quantity.unit, quantity.text = unit, text
        return quantity


def parse_quantity(text: str) -> Quantity:
    """Return the amount in a text such as `2GiB`, `90%` or `1.5GHz`, or raise ValueError."""
    if found := _AMOUNT.fullmatch(text := text.strip()):
        for unit, sizes in _UNITS.items():
            if found[2] in sizes:
                return Quantity(float(Decimal(found[1]) * Decimal(sizes[found[2]])), unit, text)
        for unit, parse, amount in (
            ("bytes", parse_size, text),
            ("bytes_per_second", parse_size, text.removesuffix("/s")),
            ("seconds", parse_duration, text),
        ):
            try:
                return Quantity(parse(amount), unit, text)
            except ValueError:
                continue
    raise ValueError("expected a number, or an amount such as 2GiB, 90%, 85C, 300W or 1.5GHz")


def unit_of(field: str) -> str | None:
    """Return the unit that a field's name ends in, also for what the transforms make of it."""
    base, _, ending = field.rpartition("_")
    if ending in ("min", "max"):
        return unit_of(base)
    if ending in ("rate", "derivative"):
        return _RATES.get(unit_of(base) or "")
    return next((unit for unit in (*_EXAMPLES, *_UNITS) if field.endswith(f"_{unit}")), None)


def check_fits(quantity: Quantity, field: str) -> None:
    """Raise ValueError if the field is not measured in the quantity's unit."""
    if not (unit := unit_of(field)):
        raise ValueError(f"{field} has no unit that gpustream knows; write a plain number")
    if unit != quantity.unit:
        example = _EXAMPLES.get(unit) or f"80{next(iter(_UNITS[unit]))}"
        raise ValueError(f"this is not a unit of {field}; write an amount such as {example}")
