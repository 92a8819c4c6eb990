"""Wraps one NVML handle, reads batches of field ids from it, and interprets NVML's errors."""

import ctypes
import struct
from functools import cache, lru_cache
from itertools import compress
from operator import and_, eq
from typing import Any

from gpustream.drivers.device_cache import DeviceCache
from gpustream.drivers.nvml.locks import FIELD_VALUES_LOCK
from gpustream.drivers.protocol import GpuLost, Status, Tags
from gpustream.drivers.table import Call, in_64_bits

STATUSES = {
    # Code 2 is an invalid argument: a field id or scope that this driver lacks.
    2: Status.UNSUPPORTED,
    3: Status.UNSUPPORTED,
    4: Status.DENIED,
    # Code 13 means that the library lacks the function.
    13: Status.UNSUPPORTED,
    16: Status.NEEDS_RESET,
    # Code 25 means that the library lacks this version of a struct.
    25: Status.UNSUPPORTED,
}
LOST = {
    1: "NVML is no longer initialised",
    9: "the NVIDIA driver is not loaded",
    15: "it has fallen off the bus",
    18: "the NVIDIA driver and its library differ in version",
    28: "the driver no longer finds it",
}
NOT_FOUND = 6
_MEMORY_TEMPERATURE = 82
ALL_ONES = (2**32 - 1, 2**64 - 1)

# Both of these tables are keyed by nvmlValueType_t.
_MASKS = {1: 2**32 - 1, 2: 2**64 - 1, 3: 2**64 - 1}
_OTHER_KINDS = {0: "=d", 4: "=q", 5: "=i", 6: "=H"}

Key = tuple[int, int]
"""A key is an NVML field id and its scope, such as the number of a link."""


class Entries(dict[Key, Any]):
    """This maps each field id and scope of a batch to its whole number, or to a Status."""

    __slots__ = ("device",)
    device: "Device"


class Device(DeviceCache):
    """This is an NVIDIA GPU or one of its MIG instances."""

    def __init__(self, nvml: Any) -> None:
        super().__init__()
        self.nvml = nvml
        self.handle: Any = None
        self.tags: Tags = {}
        self.fields: tuple[str, ...] = ()
        """These are the fields of the poll in progress."""
        self.gpm: Any = None
        self.link_errors: dict[Key, int] = {}
        """This holds the last count that each NVLink gave for each kind of error."""

    def field_values(self, keys: tuple[Key, ...]) -> Entries:
        """Read these field ids in one call or, if NVML fails that as a whole, one by one."""
        if not isinstance(found := self._ask(keys), int):
            return found
        entries = Entries()
        entries.device = self
        for key in keys:
            single = self._ask((key,)) if len(keys) > 1 else found
            entries[key] = status_of(single) if isinstance(single, int) else single[key]
        return entries

    def _ask(self, keys: tuple[Key, ...]) -> Entries | int:
        """Return the entries, or an error code.

        The library is called directly, because pynvml's wrapper would rebuild the array.
        """
        blank, array, layout = _request(keys)
        # Each call gets a fresh copy, so an entry that the library leaves untouched reads as
        # unsupported, and not as an old value.
        entries = array.from_buffer_copy(blank)
        with FIELD_VALUES_LOCK:
            code: int = self.nvml.nvmlLib.nvmlDeviceGetFieldValues(self.handle, len(keys), entries)
        if code:
            return code
        flat = layout.unpack(entries)
        kinds, codes, bits = flat[::3], flat[1::3], flat[2::3]
        masks = _masks(kinds, codes)
        values: list[Any] = list(map(and_, bits, masks))
        # A value equals its mask only if it is all ones, or if the entry has no mask.
        for at in compress(range(len(keys)), map(eq, values, masks)):
            values[at] = _value(keys[at][0], kinds[at], codes[at], bits[at])
        found = Entries(zip(keys, values, strict=True))
        found.device = self
        return found


@lru_cache(maxsize=256)
def _request(keys: tuple[Key, ...]) -> tuple[bytes, Any, struct.Struct]:
    """Return what a batched call for these keys needs, built once and then cached.

    That is the bytes of one nvmlFieldValue_t for each key, the ctypes array that holds them, and a
    layout that unpacks the valueType, nvmlReturn and value of each.
    """
    blank = b"".join(struct.pack("=II20xI8x", *key, 3) for key in keys)
    return blank, ctypes.c_uint64 * (len(blank) // 8), struct.Struct("=" + "24xIIQ" * len(keys))


@lru_cache(maxsize=256)
def _masks(kinds: tuple[int, ...], codes: tuple[int, ...]) -> list[int]:
    """Return a bit mask for each entry that holds an unsigned integer, and 0 for any other."""
    return [0 if code else _MASKS.get(kind, 0) for kind, code in zip(kinds, codes, strict=True)]


def _value(field_id: int, kind: int, code: int, bits: int) -> int | Status:
    """Decode an unusual entry: an error, all ones, or a type other than an unsigned integer."""
    if code:
        return status_of(code)
    if kind in _MASKS:
        return Status.UNSUPPORTED
    # Driver 545 marks this integer as a double. A real double's low half is never this small.
    if field_id == _MEMORY_TEMPERATURE and 0 < (celsius := bits & 0xFFFFFFFF) <= 200:
        return celsius
    try:
        return int(struct.unpack_from(_OTHER_KINDS[kind], struct.pack("=Q", bits))[0])
    except (KeyError, ValueError, OverflowError):
        return Status.FAILED


@cache
def getter(name: str, *arguments: int) -> Call:
    """Return a call of pynvml's `nvmlDeviceGet<name>`. Equal arguments give the same call."""
    function = "nvmlDeviceGet" + name

    def call(device: Device) -> Any:
        raw = getattr(device.nvml, function)(device.handle, *arguments)
        return Status.UNSUPPORTED if type(raw) is int and raw in ALL_ONES else raw

    return call


def total_of(entries: Entries, keys: tuple[Key, ...]) -> Any:
    """Return the sum of these entries, or the Status of the first that has no value."""
    total = 0
    for key in keys:
        if type(value := entries[key]) is Status:
            return value
        total += value
    return in_64_bits(total)


def status_of(code: int) -> Status:
    """Return the Status for an NVML error code, or raise GpuLost if the whole GPU has failed."""
    if code in LOST:
        raise GpuLost(LOST[code])
    return STATUSES.get(code, Status.FAILED)


def classify(error: Exception) -> Status:
    """Return the Status for an exception from pynvml, or raise GpuLost if the GPU has failed."""
    if isinstance(error, GpuLost):
        raise error
    # The bindings or the library are too old to have the call.
    if isinstance(error, AttributeError):
        return Status.UNSUPPORTED
    return status_of(getattr(error, "value", 999))
