"""One NVML handle, and what its error codes mean."""

import ctypes
import struct
from functools import lru_cache
from itertools import compress
from operator import and_, eq
from typing import Any

from gpustream.drivers.memory import Remembering
from gpustream.drivers.protocol import GpuLost, Status, Tags
from gpustream.drivers.table import in_64_bits

STATUSES = {
    2: Status.UNSUPPORTED,  # invalid argument: a field id or scope that this driver lacks
    3: Status.UNSUPPORTED,
    4: Status.DENIED,
    13: Status.UNSUPPORTED,  # no such function
    25: Status.UNSUPPORTED,  # no such struct version
}
LOST = {
    1: "NVML is no longer initialised",
    9: "the NVIDIA driver is not loaded",
    15: "it has fallen off the bus",
    16: "it needs a reset",
    18: "the NVIDIA driver and its library differ in version",
    28: "the driver no longer finds it",
}
NOT_FOUND = 6
ALL_ONES = (2**32 - 1, 2**64 - 1)

# By nvmlValueType_t.
_MASKS = {1: 2**32 - 1, 2: 2**64 - 1, 3: 2**64 - 1}
_OTHER_KINDS = {0: "=d", 4: "=q", 5: "=i", 6: "=H"}

Key = tuple[int, int]
"""A field id and its scope."""


class Entries(dict[Key, Any]):
    """Whole numbers, and Statuses."""

    __slots__ = ("device",)
    device: "Device"


class Device(Remembering):
    """A GPU or a MIG instance."""

    def __init__(self, nvml: Any) -> None:
        super().__init__()
        self.nvml = nvml
        self.handle: Any = None
        self.tags: Tags = {}
        self.fields: tuple[str, ...] = ()
        """Those of the poll in progress."""
        self.gpm: Any = None

    def field_values(self, keys: tuple[Key, ...]) -> Entries:
        """In one call. pynvml's own wrapper would rebuild the array."""
        blank, array, layout = _request(keys)
        # A fresh copy: an entry that the library leaves alone reads as unsupported, not as old.
        entries = array.from_buffer_copy(blank)
        if code := self.nvml.nvmlLib.nvmlDeviceGetFieldValues(self.handle, len(keys), entries):
            raise self.nvml.NVMLError(code)
        flat = layout.unpack(entries)
        kinds, codes, bits = flat[::3], flat[1::3], flat[2::3]
        masks = _masks(kinds, codes)
        values: list[Any] = list(map(and_, bits, masks))
        for at in compress(range(len(keys)), map(eq, values, masks)):  # all ones, or no mask
            values[at] = _value(kinds[at], codes[at], bits[at])
        found = Entries(zip(keys, values, strict=True))
        found.device = self
        return found


@lru_cache(maxsize=256)
def _request(keys: tuple[Key, ...]) -> tuple[bytes, Any, struct.Struct]:
    """An nvmlFieldValue_t for each, and where their valueType, nvmlReturn and value will be."""
    blank = b"".join(struct.pack("=II20xI8x", *key, 3) for key in keys)
    return blank, ctypes.c_uint64 * (len(blank) // 8), struct.Struct("=" + "24xIIQ" * len(keys))


@lru_cache(maxsize=256)
def _masks(kinds: tuple[int, ...], codes: tuple[int, ...]) -> list[int]:
    """For the usual entries, which are unsigned; 0 for the rest."""
    return [0 if code else _MASKS.get(kind, 0) for kind, code in zip(kinds, codes, strict=True)]


def _value(kind: int, code: int, bits: int) -> int | Status:
    if code:
        return status_of(code)
    if kind in _MASKS:
        return Status.UNSUPPORTED
    try:
        return int(struct.unpack_from(_OTHER_KINDS[kind], struct.pack("=Q", bits))[0])
    except (KeyError, ValueError, OverflowError):
        return Status.FAILED


def total_of(entries: Entries, keys: tuple[Key, ...]) -> Any:
    """Their sum, or the Status of one that has no value."""
    total = 0
    for key in keys:
        if type(value := entries[key]) is Status:
            return value
        total += value
    return in_64_bits(total)


def status_of(code: int) -> Status:
    if code in LOST:
        raise GpuLost(LOST[code])
    return STATUSES.get(code, Status.FAILED)


def classify(error: Exception) -> Status:
    if isinstance(error, GpuLost):
        raise error
    if isinstance(error, AttributeError):  # the binding or the library is older than the call
        return Status.UNSUPPORTED
    return status_of(getattr(error, "value", 999))
