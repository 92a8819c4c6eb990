"""Decides whether a value of a vendor's tool fits the readings that gpustream took around it.

The tool and gpustream never read at the same instant. So a number fits if it lies between the
lowest and the highest reading, give or take the field's tolerance. A value that only moves in
steps, such as a count of errors or a link's width, has no tolerance.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache, reduce
from operator import and_, or_
from typing import NamedTuple

from gpustream.doctor.tool import Bits
from gpustream.fields.catalog import CATALOG
from gpustream.records import Value

# A gauge that was seen to change may have gone this much further, as a fraction, between readings.
_SHARE_WHEN_MOVING = 0.25


class Tolerance(NamedTuple):
    """A value may differ from the readings by `amount`, plus the fraction `share` of the
    reading."""

    amount: float = 0
    share: float = 0
    moves: bool = False
    """This is true for a gauge that changes quickly. It gets more room if it was seen to change."""


# The first pattern that matches a field's name gives its tolerance. The tools round to these units.
_BY_NAME = {
    "*_total_bytes": Tolerance(2**20),
    "memory_reserved_bytes": Tolerance(2**20),
    "memory_*_bytes": Tolerance(8 * 2**20, 0.01, moves=True),
    "*_bytes": Tolerance(1024),
    "power_limit_*": Tolerance(1),
    "*_watts": Tolerance(2, 0.05, moves=True),
    "*down_temperature_celsius": Tolerance(),
    "*_operating_temperature_celsius": Tolerance(),
    "*_celsius": Tolerance(2),
    "*_percent": Tolerance(5, moves=True),
    "*_max_clock_mhz": Tolerance(),
    "*_application_clock_mhz": Tolerance(),
    "*_mhz": Tolerance(15, 0.03, moves=True),
    # amd-smi takes a tick of energy for 15.3 microjoules, which is 0.27% too much.
    "*_joules": Tolerance(1, 0.005),
    "*_seconds": Tolerance(0.001),
}


@cache
def tolerance_of(field: str) -> Tolerance:
    """Return a field's tolerance, which is zero unless a pattern matches the field's name."""
    for pattern, tolerance in _BY_NAME.items():
        if fnmatchcase(field, pattern):
            return tolerance
    return Tolerance()


def fits(field: str, value: Value | Bits, readings: Sequence[Value]) -> bool:
    """Return whether the tool's value is consistent with gpustream's readings of the field."""
    if isinstance(value, Bits):
        return any(int(reading) & value.known == value.value for reading in readings)
    numbers = [reading for reading in readings if not isinstance(reading, str)]
    if isinstance(value, str) or not numbers:
        return str(value).casefold() in (str(reading).casefold() for reading in readings)
    nature = CATALOG[field].nature
    if nature == "mask":
        # Each bit comes and goes by itself, so the tool can see a mix that no reading had.
        masks = [int(number) for number in numbers]
        always, ever = reduce(and_, masks), reduce(or_, masks)
        return int(value) & always == always and int(value) | ever == ever
    if nature == "fact" and field != "performance_state":
        return value in numbers
    low, high = min(numbers), max(numbers)
    amount, share, moves = tolerance_of(field)
    if moves and high - low > amount + share * abs(high):
        share = _SHARE_WHEN_MOVING
    return low - value <= amount + share * abs(low) and value - high <= amount + share * abs(high)
