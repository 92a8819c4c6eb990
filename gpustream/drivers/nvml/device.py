"""One NVML handle, and what its error codes mean."""

import ctypes
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from gpustream.drivers.memory import Remembering
from gpustream.drivers.protocol import GpuLost, Status, Tags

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

# nvmlFieldValue_t, skipping to valueType, nvmlReturn and the value's eight bytes.
_ENTRY = struct.Struct("=24xIIQ")
_UNSIGNED_64 = 3
_DECODERS: dict[int, Callable[[int], float]] = {
    0: lambda bits: struct.unpack("=d", struct.pack("=Q", bits))[0],
    1: lambda bits: bits & 0xFFFFFFFF,
    2: int,
    3: int,
    4: lambda bits: ctypes.c_int64(bits).value,
    5: lambda bits: ctypes.c_int32(bits).value,
    6: lambda bits: bits & 0xFFFF,
}

Key = tuple[int, int]
"""A field id and its scope."""
Entries = dict[Key, Any]
"""Numbers, and Statuses."""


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
        blank = _blank(keys)
        # A fresh copy: an entry that the library leaves alone reads as unsupported, not as old.
        entries = (ctypes.c_uint64 * (len(blank) // 8)).from_buffer_copy(blank)
        if code := self.nvml.nvmlLib.nvmlDeviceGetFieldValues(self.handle, len(keys), entries):
            raise self.nvml.NVMLError(code)
        return {
            key: bits
            if kind == _UNSIGNED_64 and not code and bits < 2**63
            else _value(kind, code, bits)
            for key, (kind, code, bits) in zip(keys, _ENTRY.iter_unpack(entries), strict=True)
        }


@lru_cache(maxsize=256)
def _blank(keys: tuple[Key, ...]) -> bytes:
    return b"".join(struct.pack("=II20xI8x", *key, 3) for key in keys)


def _value(kind: int, code: int, bits: int) -> Any:
    if code:
        return status_of(code)
    if kind not in _DECODERS:
        return Status.FAILED
    value = _DECODERS[kind](bits)
    return Status.UNSUPPORTED if value == (2**32 - 1 if kind == 1 else 2**64 - 1) else value


def total_of(entries: Entries, keys: tuple[Key, ...]) -> Any:
    """Their sum, or the Status of one that has no value."""
    values = [entries[key] for key in keys]
    return next((value for value in values if type(value) is Status), None) or sum(values)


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
