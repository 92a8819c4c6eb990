"""NVIDIA GPUs, through nvidia-ml-py."""

import contextlib
import ctypes
import struct
import threading
import time
from collections.abc import Callable
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import Any

from gpustream.drivers.protocol import (
    Driver,
    DriverEvent,
    GpuLost,
    Readout,
    Status,
    Tags,
    Values,
    present,
)
from gpustream.drivers.table import Call, Pick, Route, Table, celsius, percent, read_fields
from gpustream.errors import DriverAbsent, DriverUnavailable

_STATUSES = {
    2: Status.UNSUPPORTED,  # invalid argument: a field id or scope that this driver lacks
    3: Status.UNSUPPORTED,
    4: Status.DENIED,
    13: Status.UNSUPPORTED,  # no such function
    25: Status.UNSUPPORTED,  # no such struct version
}
_LOST = {
    1: "NVML is no longer initialised",
    9: "the NVIDIA driver is not loaded",
    15: "it has fallen off the bus",
    16: "it needs a reset",
    18: "the NVIDIA driver and its library differ in version",
    28: "the driver no longer finds it",
}
_NO_LIBRARY = 12
_WHY_NOT_OPEN = {
    4: "no permission to open /dev/nvidia*",
    9: _LOST[9],
    _NO_LIBRARY: "libnvidia-ml.so.1 was not found or would not load (it is in the NVIDIA driver)",
    18: _LOST[18] + "; reload the driver or reboot",
}

_XID, _UNAVAILABLE = 0x8, 0x4000
_EVENTS = {
    0x1: ("ecc", "correctable"),
    0x2: ("ecc", "uncorrectable"),
    _XID: ("xid", ""),
    _UNAVAILABLE: ("gpu_unavailable", "driver"),
}
_OFF_THE_BUS = 79
_NO_INSTANCE = 0xFFFFFFFF

_ALL_LINKS = 0xFFFFFFFF
# nvmlFieldValue_t, skipping to valueType, nvmlReturn and the value's eight bytes.
_ENTRY = struct.Struct("=24xIIQ")
_DECODERS: dict[int, Callable[[int], float]] = {
    0: lambda bits: struct.unpack("=d", struct.pack("=Q", bits))[0],
    1: lambda bits: bits & 0xFFFFFFFF,
    2: int,
    3: int,
    4: lambda bits: ctypes.c_int64(bits).value,
    5: lambda bits: ctypes.c_int32(bits).value,
    6: lambda bits: bits & 0xFFFF,
}


class _Device:
    def __init__(self, nvml: Any) -> None:
        self.nvml = nvml
        self.handle = None
        self.tags: Tags = {}
        self.fell_as = 0
        """The type of the last event that said it had fallen off the bus."""
        self.fields: tuple[str, ...] = ()
        self._batches: dict[tuple[str, ...], tuple[list[tuple[int, int]], Any]] = {}

    def batch(self) -> dict[tuple[int, int], tuple[int, int, int]]:
        """Every wanted field id in one call. pynvml's own wrapper would rebuild the array."""
        if self.fields not in self._batches:
            if len(self._batches) >= 64:
                self._batches.clear()
            routes = (route for name in self.fields for route in TABLE.get(name, ()))
            ids = sorted({key for route in routes for key in route.batch_ids})
            blank = b"".join(struct.pack("=II20xI8x", *key, 3) for key in ids)
            self._batches[self.fields] = ids, blank
        ids, blank = self._batches[self.fields]
        # A fresh copy: an entry that the library leaves alone reads as unsupported, not as old.
        entries = (ctypes.c_uint64 * (len(blank) // 8)).from_buffer_copy(blank)
        if code := self.nvml.nvmlLib.nvmlDeviceGetFieldValues(self.handle, len(ids), entries):
            raise self.nvml.NVMLError(code)
        return dict(zip(ids, _ENTRY.iter_unpack(entries), strict=True))


def _status(code: int) -> Status:
    if code in _LOST:
        raise GpuLost(_LOST[code])
    return _STATUSES.get(code, Status.FAILED)


def _classify(error: Exception) -> Status:
    if isinstance(error, GpuLost):
        raise error
    if isinstance(error, AttributeError):  # the binding or the library is older than the call
        return Status.UNSUPPORTED
    return _status(getattr(error, "value", 999))


@cache
def _getter(name: str, *arguments: int) -> Call:
    function = "nvmlDeviceGet" + name
    return lambda device: getattr(device.nvml, function)(device.handle, *arguments)


def _call(name: str, *arguments: int, to: Pick = int) -> Route:
    return Route(_getter(name, *arguments), to)


def _batched(*field_ids: int, scope: int = 0, to: Pick = int) -> Route:
    """The sum of these NVML field ids."""
    keys = tuple((field_id, scope) for field_id in field_ids)

    def pick(entries: dict[tuple[int, int], tuple[int, int, int]]) -> Any:
        total: float = 0
        for key in keys:
            value_type, code, bits = entries[key]
            if code:
                return _status(code)
            total += _DECODERS[value_type](bits)
        return to(total)

    return Route(_Device.batch, pick, keys)


def _memory(part: str) -> tuple[Route, ...]:
    get = attrgetter(part)

    def pick(memory: Any) -> Any:
        # A GPU that shares the host's memory may answer with zeros.
        return get(memory) if memory.total else Status.UNSUPPORTED

    # Version 1, for drivers before 510, counts the driver's own reservation as used.
    return _call("MemoryInfo", 0x02000028, to=pick), _call("MemoryInfo", to=pick)


def _remapped(field_id: int, position: int) -> tuple[Route, ...]:
    return _batched(field_id), _call("RemappedRows", to=lambda rows: int(rows[position]))


def _thousandths(raw: int) -> float:
    return raw / 1000


# Field ids from 251 up were renumbered between driver versions: use none without a version check.
TABLE: Table = {
    "gpu_util_percent": (_call("UtilizationRates", to=lambda use: percent(use.gpu)),),
    "memory_util_percent": (_call("UtilizationRates", to=lambda use: percent(use.memory)),),
    "memory_used_bytes": _memory("used"),
    "memory_free_bytes": _memory("free"),
    "memory_total_bytes": _memory("total"),
    "power_watts": (_call("PowerUsage", to=_thousandths),),
    "power_instant_watts": (_batched(186, to=_thousandths),),
    "power_limit_watts": (_call("EnforcedPowerLimit", to=_thousandths),),
    "energy_joules": (
        _batched(83, to=_thousandths),
        _call("TotalEnergyConsumption", to=_thousandths),
    ),
    "temperature_celsius": (
        _call("TemperatureV", 0, to=celsius),
        _call("Temperature", 0, to=celsius),
    ),
    "memory_temperature_celsius": (_batched(82, to=celsius),),
    "sm_clock_mhz": (_call("ClockInfo", 1),),
    "memory_clock_mhz": (_call("ClockInfo", 2),),
    "clock_event_reasons": (
        _call("CurrentClocksEventReasons"),
        _call("CurrentClocksThrottleReasons"),
    ),
    "ecc_correctable_errors": (_batched(3), _call("TotalEccErrors", 0, 0)),
    "ecc_uncorrectable_errors": (_batched(4), _call("TotalEccErrors", 1, 0)),
    "pcie_replays": (_batched(94), _call("PcieReplayCounter")),
    "pcie_link_width": (_call("CurrPcieLinkWidth"),),
    "pcie_link_max_width": (_call("MaxPcieLinkWidth"),),
    "remapped_rows_correctable": _remapped(142, 0),
    "remapped_rows_uncorrectable": _remapped(143, 1),
    "row_remap_pending": _remapped(144, 2),
    "row_remap_failed": _remapped(145, 3),
    "retired_pages": (_batched(29, 30),),
    "retired_pages_correctable": (_batched(29),),
    "retired_pages_uncorrectable": (_batched(30),),
    "nvlink_crc_flit_errors": (_batched(38),),
    "nvlink_crc_data_errors": (_batched(45),),
    "nvlink_replay_errors": (_batched(52),),
    "nvlink_recovery_errors": (_batched(59),),
    "nvlink_rx_errors": (_batched(208, scope=_ALL_LINKS),),
    "nvlink_symbol_errors": (_batched(221, scope=_ALL_LINKS),),
    "nvlink_recoveries_successful": (_batched(213, scope=_ALL_LINKS),),
    "nvlink_recoveries_failed": (_batched(214, scope=_ALL_LINKS),),
}


class Nvml(Driver):
    vendor = "nvidia"
    fields = TABLE.keys()

    def open(self) -> str:
        nvml = self._nvml = import_module("pynvml")
        self._event_set, self._event_set_lock = None, threading.Lock()
        try:
            nvml.nvmlInit()
            self._devices = [_Device(nvml) for _ in range(nvml.nvmlDeviceGetCount())]
        except nvml.NVMLError as error:
            why = _WHY_NOT_OPEN.get(error.value, f"NVML did not start: {error}")
            raise (DriverAbsent if error.value == _NO_LIBRARY else DriverUnavailable)(why) from None
        versions = present(
            driver=nvml.nvmlSystemGetDriverVersion, NVML=nvml.nvmlSystemGetNVMLVersion
        )
        return ", ".join(f"{part} {version}" for part, version in versions.items())

    def entities(self) -> list[Tags]:
        return [device.tags for device in self._devices]

    def attach(self, position: int) -> None:
        nvml, device = self._nvml, self._devices[position]
        try:
            handle = device.handle = nvml.nvmlDeviceGetHandleByIndex(position)
        except nvml.NVMLError as error:
            raise GpuLost(f"NVML cannot open it: {error}") from None

        def pci() -> str:
            domain, _, rest = nvml.nvmlDeviceGetPciInfo(handle).busId.lower().partition(":")
            return f"{int(domain, 16):04x}:{rest}"

        device.tags = present(
            model=lambda: nvml.nvmlDeviceGetName(handle),
            pci=pci,
            serial=lambda: nvml.nvmlDeviceGetSerial(handle),
        )
        try:
            device.tags = {"id": nvml.nvmlDeviceGetUUID(handle)} | device.tags
        except nvml.NVMLError as error:
            if _classify(error) is Status.FAILED:  # one that merely has none can still be read
                raise GpuLost(f"NVML cannot identify it: {error}") from None

    def read(self, position: int, fields: tuple[str, ...]) -> Readout:
        device = self._devices[position]
        device.fields = fields
        return read_fields(TABLE, fields, device, _classify)

    def listen(self, position: int) -> Status | None:
        nvml, handle = self._nvml, self._devices[position].handle
        try:
            with self._event_set_lock:
                self._event_set = self._event_set or nvml.nvmlEventSetCreate()
            # One type that the GPU lacks would fail the whole registration.
            if not (mask := nvml.nvmlDeviceGetSupportedEventTypes(handle) & sum(_EVENTS)):
                return Status.UNSUPPORTED
            nvml.nvmlDeviceRegisterEvents(handle, mask, self._event_set)
        except nvml.NVMLError as error:
            return _STATUSES.get(error.value, Status.FAILED)
        return None

    def wait_events(self, seconds: float) -> list[DriverEvent]:
        try:
            data = self._nvml.nvmlEventSetWait(self._event_set, round(seconds * 1000))
        except self._nvml.NVMLError_Timeout:
            return []
        time_us, kind = time.time_ns() // 1000, data.eventType
        handles = [_address(device.handle) for device in self._devices]
        if not data.device or _address(data.device) not in handles or kind not in _EVENTS:
            return []
        position = handles.index(_address(data.device))
        if kind in (_XID, _UNAVAILABLE) and data.eventData == _OFF_THE_BUS:
            device = self._devices[position]
            told_as, device.fell_as = device.fell_as, kind
            if told_as not in (0, kind):  # one fall, told in both ways
                return []
        elif kind != _XID:
            return [DriverEvent(position, time_us, *_EVENTS[kind], {})]
        instances = {"gpu_instance": data.gpuInstanceId, "compute_instance": data.computeInstanceId}
        values: Values = {name: id_ for name, id_ in instances.items() if id_ != _NO_INSTANCE}
        return [DriverEvent(position, time_us, "xid", str(data.eventData), values)]

    def forget_events(self) -> None:
        """One lost GPU fails the wait for its whole set, and is left out of a new one."""
        with self._event_set_lock:
            old, self._event_set = self._event_set, None
        with contextlib.suppress(self._nvml.NVMLError):
            if old:
                self._nvml.nvmlEventSetFree(old)

    def close(self) -> None:
        self._nvml.nvmlShutdown()


def _address(handle: Any) -> int | None:
    """Two handles for one GPU compare unequal."""
    return ctypes.cast(handle, ctypes.c_void_p).value
