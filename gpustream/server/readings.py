"""Keeps the last hour of one GPU's readings, in 18 bytes for each heartbeat."""

import math
import struct
from collections.abc import Mapping
from typing import NamedTuple

from gpustream.records import Value

KEPT_SECONDS = 3600
# Quicker heartbeats replace the latest reading, so that they take no more memory than this allows.
_SLOT_SECONDS = 10
# The values are half-precision floats, whose three digits are enough for a chart.
_LAYOUT = struct.Struct("<I7e")
_TIME = struct.Struct("<I")
_LARGEST_HALF_FLOAT = 65504.0
_FIELDS_AND_UNITS = (
    ("up", 1),
    ("gpu_util_percent", 1),
    ("memory_util_percent", 1),
    ("memory_used_bytes", 2**30),
    ("power_watts", 1),
    ("sm_clock_mhz", 1),
    ("temperature_celsius", 1),
)


_NUMBERS = int, float


class Reading(NamedTuple):
    """This sums up one GPU over one heartbeat's interval. A value that is unknown is NaN."""

    seconds: int
    """The server had the reading at this time since 1970. The node's clock may be wrong."""
    up: float
    util_percent: float
    memory_util_percent: float
    memory_gib: float
    watts: float
    clock_mhz: float
    celsius: float

    def values(self) -> dict[str, Value]:
        """Return the known values under their fields' names, as a sample has them."""
        pairs = zip(_FIELDS_AND_UNITS, self[1:], strict=True)
        return {
            name: round(value * unit) if name in ("up", "memory_used_bytes") else round(value, 2)
            for (name, unit), value in pairs
            if not math.isnan(value)
        }


class Readings:
    """This holds one GPU's readings, the oldest first."""

    __slots__ = ("_data",)

    def __init__(self) -> None:
        self._data = bytearray()

    def add(self, seconds: int, values: Mapping[str, Value | None]) -> None:
        """Add a sample's values, and drop the readings that are now too old."""
        numbers = [
            value / unit
            if isinstance(value := values.get(name), _NUMBERS)
            and abs(value) <= _LARGEST_HALF_FLOAT * unit
            else math.nan
            for name, unit in _FIELDS_AND_UNITS
        ]
        data, size = self._data, _LAYOUT.size
        # A reading from the future is left over from before the clock was set back.
        while data and _TIME.unpack_from(data, -size)[0] >= seconds - seconds % _SLOT_SECONDS:
            del data[-size:]
        while data and _TIME.unpack_from(data, 0)[0] < seconds - KEPT_SECONDS:
            del data[:size]
        data += _LAYOUT.pack(seconds, *numbers)

    def latest(self) -> Reading | None:
        """Return the last reading, if there is one."""
        data = self._data
        return Reading._make(_LAYOUT.unpack_from(data, -_LAYOUT.size)) if data else None

    def since(self, seconds: float) -> list[Reading]:
        """Return the readings from this time on."""
        return [Reading(*each) for each in _LAYOUT.iter_unpack(self._data) if each[0] >= seconds]
