"""Opens amdsmi, groups its handles into GPUs and partitions, and reports their events."""

import time
from collections.abc import Mapping

from gpustream.drivers import pci
from gpustream.drivers.amdsmi import parts
from gpustream.drivers.amdsmi.device import LOST, NO_DATA, STATUSES, Device, classify
from gpustream.drivers.amdsmi.fields import TABLE
from gpustream.drivers.amdsmi.rocm import import_wrapper, library_version
from gpustream.drivers.protocol import Driver, DriverEvent, Parts, Readout, Status, Tags, known_tags
from gpustream.drivers.reader import VITAL_FIELDS
from gpustream.drivers.table import fields_among, read_fields
from gpustream.errors import DriverAbsent, DriverUnavailable

_LAYOUT_SECONDS = 5.0
# Energy that grows more slowly than this is false, since an idle MI100 draws about 30 W.
_LEAST_WATTS = 5.0
# These fields depend on the partition layout.
_LAYOUT_FIELDS = (
    *("memory_total_bytes", "memory_used_bytes", "memory_free_bytes", "memory_used_percent"),
    *("compute_units", "partitions"),
)

# The kernel reports a page fault only to the process that caused it, so in practice those faults
# come from the kernel log.
_EVENTS = {
    "VMFAULT": ("page_fault", "memory"),
    "THERMAL_THROTTLE": ("throttle", "thermal"),
    "GPU_PRE_RESET": ("gpu_reset", "begun"),
    # This also comes after a reset that has failed.
    "GPU_POST_RESET": ("gpu_reset", "ended"),
}


class AmdSmi(Driver):
    """This driver reads AMD GPUs through amdsmi."""

    vendor = "amd"
    fields = (*TABLE, *parts.LINK_FIELDS, *parts.PROCESS_FIELDS)

    def open(self) -> str:
        smi = self._smi = import_wrapper()
        try:
            smi.amdsmi_init()
            handles = smi.amdsmi_get_processor_handles()
        except OSError as error:
            # Newer wrappers can be imported without their library, and only fail here.
            raise DriverAbsent(f"amdsmi cannot load libamd_smi.so: {error}") from None
        except (smi.AmdSmiException, AttributeError) as error:
            why = LOST.get(getattr(error, "err_code", -1), f"amdsmi did not start: {error}")
            raise DriverUnavailable(why) from None
        self._devices: list[Device] = []
        for device in (Device(smi, handle) for handle in handles):
            if whole := next(filter(device.is_partition_of, self._devices), None):
                whole.partitions = [*(whole.partitions or [Device(smi, whole.handle)]), device]
            else:
                self._devices.append(device)
        for device in self._devices:
            device.gpu_count = len(self._devices)
        self._layouts = [(time.monotonic(), device.layout()) for device in self._devices]
        self._repartitioned: set[int] = set()
        versions = known_tags(
            driver=lambda: smi.amdsmi_get_gpu_driver_info(handles[0])["driver_version"],
            library=lambda: ".".join(map(str, library_version())),
            wrapper=lambda: f"{smi.__version__} in {smi.__path__[0]}",
        )
        return ", ".join(f"{part} {version}" for part, version in versions.items())

    def entities(self) -> list[Tags]:
        return [device.tags for device in self._devices]

    def attach(self, position: int) -> None:
        self._devices[position].attach()

    def read(self, position: int, fields: tuple[str, ...]) -> Readout:
        device = self._devices[position]
        device.table = None
        self._check_layout(position)
        readout = read_fields(TABLE, fields, device, classify)
        if position in self._repartitioned:
            for name in fields_among(fields, _LAYOUT_FIELDS):
                readout.values.pop(name, None)
                readout.statuses[name] = Status.WAITING
        if device.is_mi100:
            _drop_stuck_energy(device, readout)
        is_unread = readout.statuses and readout.values.keys().isdisjoint(VITAL_FIELDS)
        if is_unread and pci.is_suspended(device.tags.get("pci", "")):
            _show_asleep(readout)
        return readout

    def parts(self, position: int, fields: tuple[str, ...]) -> Parts:
        gpu = self._devices[position]
        found = Parts([], {})
        if of_links := fields_among(fields, parts.LINK_FIELDS):
            found.add(parts.links(gpu, of_links))
        if position in self._repartitioned:
            return found
        if gpu.partitions and (of_partitions := fields_among(fields, parts.PARTITION_FIELDS)):
            found.add(parts.partitions(gpu, self._layouts[position][1], of_partitions))
        if of_processes := fields_among(fields, parts.PROCESS_FIELDS):
            found.add(parts.processes(gpu, of_processes))
        return found

    def plan(self, intervals: Mapping[int, Mapping[str, float]]) -> None:
        for position, device in enumerate(self._devices):
            for gpu_or_partition in (device, *device.partitions):
                gpu_or_partition.intervals = intervals.get(position, {})

    def is_stale(self) -> bool:
        return bool(self._repartitioned)

    def _check_layout(self, position: int) -> None:
        """Check every few seconds whether the GPU has been repartitioned.

        The library lists its handles only when it starts, so a change makes this process stale.
        """
        then, layout = self._layouts[position]
        if layout and time.monotonic() - then > _LAYOUT_SECONDS:
            self._layouts[position] = time.monotonic(), layout
            if layout | self._devices[position].layout() != layout:
                self._repartitioned.add(position)

    def listen(self, position: int) -> Status | None:
        smi = self._smi
        kinds = [smi.AmdSmiEvtNotificationType[name] for name in _EVENTS]
        try:
            self._event_reader = smi.AmdSmiEventReader(self._devices[position].handle, kinds)
        except smi.AmdSmiException as error:
            return STATUSES.get(getattr(error, "err_code", -1), Status.FAILED)
        return None

    def wait_events(self, seconds: float) -> list[DriverEvent]:
        try:
            # Any one reader returns the events of every GPU.
            items = self._event_reader.read(round(seconds * 1000))
        except self._smi.AmdSmiLibraryException as error:
            if error.err_code == NO_DATA:
                return []
            raise
        time_us = time.time_ns() // 1000
        positions = {device.handle.value: at for at, device in enumerate(self._devices)}
        events = []
        for item in items:
            handle = getattr(item["processor_handle"], "value", item["processor_handle"])
            if handle in positions and item["event"] in _EVENTS:
                detail = {"detail": text} if (text := item["message"].strip()) else {}
                events.append(
                    DriverEvent(positions[handle], time_us, *_EVENTS[item["event"]], detail)
                )
        return events

    def close(self) -> None:
        for device in self._devices:
            device.cancel_background_calls()
        self._smi.amdsmi_shut_down()


def _show_asleep(readout: Readout) -> None:
    """Change the readout of a suspended GPU so that it shows the GPU as up and idle.

    amdgpu suspends an unused Radeon, and refuses to wake it just to read a sensor.
    """
    readout.statuses.update(dict.fromkeys(readout.statuses, Status.WAITING))
    if readout.statuses.pop("gpu_util_percent", None):
        readout.values["gpu_util_percent"] = 0.0


def _drop_stuck_energy(device: Device, readout: Readout) -> None:
    """Drop an MI100's energy unless it has really grown. Its counter often sticks, or stays near 1
    J.
    """
    if isinstance(joules := readout.values.get("energy_joules"), float):
        watts = device.per_second("energy_joules", 0, round(joules))
        if isinstance(watts, Status) or watts < _LEAST_WATTS:
            del readout.values["energy_joules"]
            readout.statuses["energy_joules"] = Status.WAITING
