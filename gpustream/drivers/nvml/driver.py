"""Opens NVML, reads its GPUs, and reports their events."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Mapping
from functools import lru_cache
from importlib import import_module
from typing import Any

from gpustream.drivers.nvml import links, processes
from gpustream.drivers.nvml.device import LOST, STATUSES, Device, classify
from gpustream.drivers.nvml.fields import MIG_TABLE, RECOVERY_ACTION, TABLE
from gpustream.drivers.nvml.gpm import ACTIVITIES, TRAFFIC
from gpustream.drivers.nvml.mig import Mig
from gpustream.drivers.protocol import (
    NEEDS_RESET,
    Driver,
    DriverEvent,
    GpuLost,
    Parts,
    Readout,
    Status,
    Tags,
    Values,
    known_tags,
    pci_address,
)
from gpustream.drivers.table import fields_among, read_fields
from gpustream.errors import DriverAbsent, DriverUnavailable, GpustreamError

_NO_LIBRARY = 12
_WHY_NOT_OPEN = {
    4: "no permission to open /dev/nvidia*",
    9: LOST[9],
    _NO_LIBRARY: "libnvidia-ml.so.1 was not found or would not load (it is in the NVIDIA driver)",
    18: LOST[18] + "; reload the driver or reboot",
}

_XID, _UNAVAILABLE = 0x8, 0x4000
_EVENTS = {
    0x1: ("ecc", "correctable"),
    0x2: ("ecc", "uncorrectable"),
    _XID: ("xid", ""),
    _UNAVAILABLE: ("gpu_unavailable", "driver"),
}
_RECOVERY_ACTION_XID = 154
# NVML can report one Xid by two types of event, which come within this time of each other.
_SAME_FAULT_US = 5_000_000
_NO_INSTANCE = 0xFFFFFFFF


class _Gpu(Device):
    """This is a whole GPU, with its MIG instances, its processes and its recent Xids."""

    def __init__(self, nvml: Any) -> None:
        super().__init__(nvml)
        self.mig = Mig(self)
        self.processes = processes.Processes(self)
        self.unpaired_xids: dict[int, tuple[int, int]] = {}
        """This maps an Xid to the type and time of its last event, until the other type comes
        too."""

    def is_second_notice(self, kind: int, xid: int, time_us: int) -> bool:
        """Return whether this Xid has just been reported by the other type of event."""
        first_kind, first_us = self.unpaired_xids.pop(xid, (kind, 0))
        if first_kind != kind and time_us - first_us < _SAME_FAULT_US:
            return True
        self.unpaired_xids[xid] = kind, time_us
        return False


class Nvml(Driver):
    """This driver reads NVIDIA GPUs through NVML."""

    vendor = "nvidia"
    fields = (*TABLE, *MIG_TABLE, *links.FIELDS, *processes.FIELDS)
    means = (*ACTIVITIES, *TRAFFIC)

    def open(self) -> str:
        nvml = self._nvml = import_module("pynvml")
        self._event_set, self._event_set_lock = None, threading.Lock()
        try:
            nvml.nvmlInit()
            self._devices = [_Gpu(nvml) for _ in range(nvml.nvmlDeviceGetCount())]
        except nvml.NVMLError as error:
            why = _WHY_NOT_OPEN.get(error.value, f"NVML did not start: {error}")
            raise (DriverAbsent if error.value == _NO_LIBRARY else DriverUnavailable)(why) from None
        versions = known_tags(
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
            needs_reset = STATUSES.get(error.value) is Status.NEEDS_RESET
            raise GpuLost(NEEDS_RESET if needs_reset else f"NVML cannot open it: {error}") from None

        device.tags = known_tags(
            model=lambda: nvml.nvmlDeviceGetName(handle),
            pci=lambda: pci_address(nvml.nvmlDeviceGetPciInfo(handle).busId),
            serial=lambda: nvml.nvmlDeviceGetSerial(handle),
        )
        try:
            device.tags = {"id": nvml.nvmlDeviceGetUUID(handle)} | device.tags
        except nvml.NVMLError as error:
            if (why := classify(error)) is Status.NEEDS_RESET:
                raise GpuLost(NEEDS_RESET) from None
            # Only a failure counts, because a GPU that merely has no UUID can still be read.
            if why is Status.FAILED:
                raise GpuLost(f"NVML cannot identify it: {error}") from None

    def read(self, position: int, fields: tuple[str, ...]) -> Readout:
        device = self._devices[position]
        device.fields = fields
        return read_fields(TABLE, fields, device, classify)

    def parts(self, position: int, fields: tuple[str, ...]) -> Parts:
        gpu = self._devices[position]
        found = Parts([], {})
        of_instances, of_processes, of_links = _part_fields(fields)
        if of_processes or of_instances:
            instances = gpu.mig.instances()
            if instances:
                found.add(gpu.mig.read(instances, of_instances))
            if of_processes:
                found.add(gpu.processes.read(instances, of_processes))
        if of_links:
            found.add(links.read(gpu, of_links))
        return found

    def plan(self, intervals: Mapping[int, Mapping[str, float]]) -> None:
        for position, device in enumerate(self._devices):
            device.intervals = intervals.get(position, {})

    def listen(self, position: int) -> Status | None:
        nvml, handle = self._nvml, self._devices[position].handle
        try:
            with self._event_set_lock:
                self._event_set = self._event_set or nvml.nvmlEventSetCreate()
            # Asking for one type of event that the GPU lacks would fail the whole registration.
            if not (mask := nvml.nvmlDeviceGetSupportedEventTypes(handle) & sum(_EVENTS)):
                return Status.UNSUPPORTED
            nvml.nvmlDeviceRegisterEvents(handle, mask, self._event_set)
        except nvml.NVMLError as error:
            return STATUSES.get(error.value, Status.FAILED)
        return None

    def wait_events(self, seconds: float) -> list[DriverEvent]:
        try:
            data = self._nvml.nvmlEventSetWait(self._event_set, round(seconds * 1000))
        except self._nvml.NVMLError_Timeout:
            return []
        time_us = time.time_ns() // 1000
        kind = data.eventType
        handles = [_address(device.handle) for device in self._devices]
        if not data.device or _address(data.device) not in handles or kind not in _EVENTS:
            return []
        position = handles.index(_address(data.device))
        device = self._devices[position]
        xid = data.eventData
        # If the driver knows which Xid made the GPU unavailable, that Xid is the event's data.
        if kind != _XID and not (kind == _UNAVAILABLE and xid):
            return [DriverEvent(position, time_us, *_EVENTS[kind], {})]
        if device.is_second_notice(kind, xid, time_us):
            return []
        instances = {"gpu_instance": data.gpuInstanceId, "compute_instance": data.computeInstanceId}
        values: Values = {name: id_ for name, id_ in instances.items() if id_ != _NO_INSTANCE}
        # The event does not say which action the driver now asks for, so that is read.
        if xid == _RECOVERY_ACTION_XID:
            values |= _recovery_action(device)
        is_fatal = kind == _UNAVAILABLE
        return [DriverEvent(position, time_us, "xid", str(xid), values, is_fatal)]

    def forget_events(self) -> None:
        """Free the event set. One lost GPU fails the wait for a whole set, but cannot join a new
        one.
        """
        with self._event_set_lock:
            old, self._event_set = self._event_set, None
        with contextlib.suppress(self._nvml.NVMLError):
            if old:
                self._nvml.nvmlEventSetFree(old)

    def close(self) -> None:
        for device in self._devices:
            device.cancel_background_calls()
        self._nvml.nvmlShutdown()


@lru_cache(maxsize=256)
def _part_fields(fields: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return which of these fields belong to MIG instances, to processes and to links."""
    return [
        fields_among(fields, group) for group in (tuple(MIG_TABLE), processes.FIELDS, links.FIELDS)
    ]


def _recovery_action(device: Device) -> Values:
    """Return the `recovery_action` that the driver now asks for, if it can be read."""
    with contextlib.suppress(GpustreamError, AttributeError):
        if isinstance(action := device.field_values((RECOVERY_ACTION,))[RECOVERY_ACTION], int):
            return {"recovery_action": action}
    return {}


def _address(handle: Any) -> int | None:
    """Return the pointer inside a handle, since two handle objects for one GPU compare unequal."""
    return ctypes.cast(handle, ctypes.c_void_p).value
