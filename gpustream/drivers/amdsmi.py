"""AMD GPUs, through the amdsmi wrapper.

"Not supported" comes as an exception, "N/A", all ones, a missing key or a plain 0, depending on
the wrapper's version and the board.
"""

import ctypes
import time
from functools import cache
from operator import attrgetter, itemgetter
from typing import Any

from gpustream.drivers.protocol import Driver, DriverEvent, GpuLost, Readout, Status, Tags, present
from gpustream.drivers.rocm import import_wrapper
from gpustream.drivers.table import Call, Pick, Route, Table, celsius, percent, read_fields
from gpustream.errors import DriverUnavailable

_NO_DATA = 40
_STATUSES = {
    2: Status.UNSUPPORTED,
    3: Status.UNSUPPORTED,
    10: Status.DENIED,
    _NO_DATA: Status.UNSUPPORTED,
    43: Status.UNSUPPORTED,  # a metrics table of a version that the library does not know
}
_ECC_IS_OFF = 7
_MEMORY_BLOCK = 0x1
_XGMI_BLOCK = 0x80
_LOST = {32: "amdsmi is no longer initialised", 34: "the amdgpu driver is not loaded"}
_ALL_ONES = (2**16 - 1, 2**32 - 1, 2**64 - 1)
# An integrated Radeon's metrics table has other units, and its power leaks through in those.
_APU_TABLE_FORMATS = (2, 3)
_WRONG_ON_APU = ("power_info", "energy_count")
_MI200_DEVICE_IDS = (0x7408, 0x740C, 0x740F, 0x7410)

# The kernel tells of a page fault only the process that caused it, so the log has to do for those.
_EVENTS = {
    "VMFAULT": ("page_fault", "memory"),
    "THERMAL_THROTTLE": ("throttle", "thermal"),
    "GPU_PRE_RESET": ("gpu_reset", "begun"),
    "GPU_POST_RESET": ("gpu_reset", "ended"),  # after one that failed too
}

# What sets which bit of clock_event_reasons: MI300's counters of throttled time, and MI200's
# bits (the kernel's SMU_THROTTLER_*).
_RESIDENCIES = {
    "ppt_residency_acc": 0x4,
    "prochot_residency_acc": 0x8,
    "socket_thm_residency_acc": 0x20,
    "vr_thm_residency_acc": 0x20,
    "hbm_thm_residency_acc": 0x20,
}
_THROTTLERS = {0x00FF00FF: 0x4, 0xF << 44: 0x8, 0xFFF << 32: 0x20}


class _Device:
    def __init__(self, smi: Any, handle: Any) -> None:
        self.smi = smi
        self.handle = handle
        self.partitioned = False
        self.tags = present(pci=lambda: smi.amdsmi_get_gpu_device_bdf(handle))
        self.is_apu = self._is_mi200 = False
        self._ecc_blocks: set[int] = set()
        self._residencies: tuple[int, list[int]] | None = None

    def attach(self) -> None:
        smi, handle = self.smi, self.handle
        named = present(
            id=lambda: smi.amdsmi_get_gpu_device_uuid(handle),
            model=lambda: smi.amdsmi_get_gpu_asic_info(handle)["market_name"],
            serial=lambda: _serial(smi.amdsmi_get_gpu_board_info(handle)["product_serial"]),
        )
        self.tags = named | self.tags
        facts = present(device=lambda: str(smi.amdsmi_get_gpu_asic_info(handle)["device_id"]))
        self._is_mi200 = int(facts.get("device", "0"), 0) in _MI200_DEVICE_IDS

    def is_partition_of(self, other: "_Device") -> bool:
        mine, theirs = self.tags.get("pci"), other.tags.get("pci")
        if not mine or not theirs or mine[:-1] != theirs[:-1]:
            return False
        # Some versions put the partition's number in the PCI function.
        layout = present(mode=lambda: self.smi.amdsmi_get_gpu_compute_partition(other.handle))
        return mine == theirs or layout.get("mode", "SPX") != "SPX"

    def metrics(self) -> tuple[Any, "_Device"] | Status:
        """The raw table: the wrapper's dict is slow to build and loses the throttle bits."""
        raw = self.smi.amdsmi_wrapper
        table = raw.amdsmi_gpu_metrics_t()
        if code := raw.amdsmi_get_gpu_metrics_info(self.handle, ctypes.byref(table)):
            raise self.smi.AmdSmiLibraryException(code)
        self.is_apu = table.common_header.format_revision in _APU_TABLE_FORMATS
        return Status.UNSUPPORTED if self.is_apu else (table, self)

    def memory(self) -> tuple[int, int] | Status:
        # Whether a partition's handle speaks for itself or for the GPU differs by version.
        if self.partitioned:
            return Status.UNSUPPORTED
        vram = self.smi.AmdSmiMemoryType.VRAM
        used = self.smi.amdsmi_get_gpu_memory_usage(self.handle, vram)
        total = self.smi.amdsmi_get_gpu_memory_total(self.handle, vram)
        return (used, total) if used <= total and 0 < total < 2**63 else Status.UNSUPPORTED

    def ecc(self) -> dict[int, dict[str, int]] | Status:
        """Counts by block. The library's own total passes over a block that fails, and so dips."""
        smi = self.smi
        try:
            enabled = smi.amdsmi_get_gpu_ecc_enabled(self.handle)
        except smi.AmdSmiLibraryException as error:
            return Status.UNSUPPORTED if error.err_code == _ECC_IS_OFF else _classify(error)
        counts = {}
        for block in smi.AmdSmiGpuBlock:
            if block & enabled:
                try:
                    counts[block] = smi.amdsmi_get_gpu_ecc_count(self.handle, block)
                except smi.AmdSmiLibraryException as error:
                    if (status := _classify(error)) is not Status.UNSUPPORTED:
                        return status
        # Some enabled blocks never have counts, but memory always has. A reset that ends during
        # the walk leaves it out, since it comes first; one that begins then fails a second walk.
        lacks_memory = counts and enabled & _MEMORY_BLOCK and _MEMORY_BLOCK not in counts
        if lacks_memory or self._ecc_blocks - counts.keys():
            return Status.FAILED
        if counts.keys() - self._ecc_blocks:
            self._ecc_blocks.update(counts)
            return self.ecc()
        return counts or Status.UNSUPPORTED

    def reasons(self, table: Any) -> int | Status:
        clock = getattr(table, "accumulation_counter", 0)
        if 0 < clock < 2**64 - 1:
            counts = [getattr(table, name) for name in _RESIDENCIES]
            before, self._residencies = self._residencies, (clock, counts)
            if before is None or clock <= before[0]:
                return Status.WAITING
            grown = zip(_RESIDENCIES.values(), before[1], counts, strict=True)
            return sum({bit for bit, old, new in grown if new > old})
        # Radeons set these bits while idle, and MI300 never sets them.
        bits = table.indep_throttle_status
        if not self._is_mi200 or bits == 2**64 - 1:
            return Status.UNSUPPORTED
        return sum(bit for mask, bit in _THROTTLERS.items() if bits & mask)


def _serial(text: str) -> str | None:
    return text.strip() if text.strip(" 0") else None


def _classify(error: Exception) -> Status:
    if isinstance(error, AttributeError | KeyError):  # the wrapper is older than the call
        return Status.UNSUPPORTED
    code = getattr(error, "err_code", -1)
    if code in _LOST:
        raise GpuLost(_LOST[code])
    return _STATUSES.get(code, Status.FAILED)


def _metric(member: str, to: Pick) -> Route:
    def pick(answer: tuple[Any, _Device]) -> Any:
        table = answer[0]
        raw = getattr(table, member)
        all_ones = 256 ** getattr(type(table), member).size - 1
        return Status.UNSUPPORTED if raw == all_ones else to(raw)

    return Route(_Device.metrics, pick)


@cache
def _getter(name: str, *enum_members: str) -> Call:
    def call(device: _Device) -> Any:
        if device.is_apu and name in _WRONG_ON_APU:
            return Status.UNSUPPORTED
        arguments = (attrgetter(member)(device.smi) for member in enum_members)
        return getattr(device.smi, "amdsmi_get_" + name)(device.handle, *arguments)

    return call


def _call(name: str, *enum_members: str, key: str = "", to: Pick = int) -> Route:
    def pick(answer: Any) -> Any:
        for step in filter(None, key.split(".")):
            answer = answer[step]
        return Status.UNSUPPORTED if answer == "N/A" or answer in _ALL_ONES else to(answer)

    return Route(_getter(name, *enum_members), pick)


def _sensor(place: str) -> Route:
    kinds = f"AmdSmiTemperatureType.{place}", "AmdSmiTemperatureMetric.CURRENT"
    return _call("temp_metric", *kinds, to=celsius)


def _xgmi(key: str) -> tuple[Route, ...]:
    # Not xgmi_error_status: reading that clears it for every other tool.
    return (Route(_Device.ecc, lambda blocks: blocks[_XGMI_BLOCK][key]),)


def _ecc(key: str) -> tuple[Route, ...]:
    return (Route(_Device.ecc, lambda blocks: sum(counts[key] for counts in blocks.values())),)


def _above_zero(to: Pick) -> Pick:
    """For readings where 0 means unknown, as on an MI250's second die."""
    return lambda raw: to(raw) if raw else Status.UNSUPPORTED


_WATTS = _above_zero(float)
_MICROWATTS = _above_zero(lambda raw: raw / 1_000_000)
# A tick is 2^-16 J. The resolution that the library states, 15.3 µJ, is 0.27% high.
_TICKS = _above_zero(lambda raw: raw / 65536)
_LANES = _above_zero(int)

# The metrics table holds most fields in one read. The single calls are for what it lacks,
# though where the library cannot read the table at all, only its sensor calls still answer.
TABLE: Table = {
    "gpu_util_percent": (
        _metric("average_gfx_activity", percent),
        _call("gpu_activity", key="gfx_activity", to=percent),
    ),
    "memory_util_percent": (
        _metric("average_umc_activity", percent),
        _call("gpu_activity", key="umc_activity", to=percent),
    ),
    "memory_used_bytes": (Route(_Device.memory, itemgetter(0)),),
    "memory_free_bytes": (Route(_Device.memory, lambda memory: memory[1] - memory[0]),),
    "memory_total_bytes": (Route(_Device.memory, itemgetter(1)),),
    "power_watts": (
        _metric("average_socket_power", _WATTS),
        _metric("current_socket_power", _WATTS),
        _call("power_info", key="average_socket_power", to=_WATTS),
        _call("power_info", key="current_socket_power", to=_WATTS),
    ),
    "power_instant_watts": (_metric("current_socket_power", _WATTS),),
    "power_limit_watts": (_call("power_cap_info", key="power_cap", to=_MICROWATTS),),
    "energy_joules": (
        _metric("energy_accumulator", _TICKS),
        _call("energy_count", key="energy_accumulator", to=_TICKS),
    ),
    "temperature_celsius": (
        _metric("temperature_edge", celsius),
        _metric("temperature_hotspot", celsius),
        _sensor("EDGE"),
        _sensor("HOTSPOT"),
    ),
    "memory_temperature_celsius": (_metric("temperature_mem", celsius), _sensor("VRAM")),
    "sm_clock_mhz": (
        _metric("current_gfxclk", int),
        _call("clock_info", "AmdSmiClkType.GFX", key="clk"),
    ),
    "memory_clock_mhz": (
        _metric("current_uclk", int),
        _call("clock_info", "AmdSmiClkType.MEM", key="clk"),
    ),
    "clock_event_reasons": (Route(_Device.metrics, lambda answer: answer[1].reasons(answer[0])),),
    "ecc_correctable_errors": _ecc("correctable_count"),
    "ecc_uncorrectable_errors": _ecc("uncorrectable_count"),
    "pcie_replays": (
        _metric("pcie_replay_count_acc", int),
        _call("pcie_info", key="pcie_metric.pcie_replay_count"),
    ),
    "pcie_link_width": (
        _metric("pcie_link_width", _LANES),
        _call("pcie_info", key="pcie_metric.pcie_width", to=_LANES),
    ),
    "pcie_link_max_width": (_call("pcie_info", key="pcie_static.max_pcie_width", to=_LANES),),
    "retired_pages": (_call("gpu_bad_page_info", to=len),),
    "xgmi_correctable_errors": _xgmi("correctable_count"),
    "xgmi_uncorrectable_errors": _xgmi("uncorrectable_count"),
}


class AmdSmi(Driver):
    vendor = "amd"
    fields = TABLE.keys()

    def open(self) -> str:
        smi = self._smi = import_wrapper()
        try:
            smi.amdsmi_init()
            handles = smi.amdsmi_get_processor_handles()
        except smi.AmdSmiException as error:
            why = _LOST.get(getattr(error, "err_code", -1), f"amdsmi did not start: {error}")
            raise DriverUnavailable(why) from None
        self._devices: list[_Device] = []
        for device in (_Device(smi, handle) for handle in handles):
            if whole := next(filter(device.is_partition_of, self._devices), None):
                whole.partitioned = True
            else:
                self._devices.append(device)
        versions = present(
            driver=lambda: smi.amdsmi_get_gpu_driver_info(handles[0])["driver_version"],
            library=lambda: "{major}.{minor}.{release}".format(**smi.amdsmi_get_lib_version()),
            wrapper=lambda: f"{smi.__version__} in {smi.__path__[0]}",
        )
        return ", ".join(f"{part} {version}" for part, version in versions.items())

    def entities(self) -> list[Tags]:
        return [device.tags for device in self._devices]

    def attach(self, position: int) -> None:
        self._devices[position].attach()

    def read(self, position: int, fields: tuple[str, ...]) -> Readout:
        return read_fields(TABLE, fields, self._devices[position], _classify)

    def listen(self, position: int) -> Status | None:
        smi = self._smi
        kinds = [smi.AmdSmiEvtNotificationType[name] for name in _EVENTS]
        try:
            self._event_reader = smi.AmdSmiEventReader(self._devices[position].handle, kinds)
        except smi.AmdSmiException as error:
            return _STATUSES.get(getattr(error, "err_code", -1), Status.FAILED)
        return None

    def wait_events(self, seconds: float) -> list[DriverEvent]:
        try:
            items = self._event_reader.read(round(seconds * 1000))  # any reader drains every GPU
        except self._smi.AmdSmiLibraryException as error:
            if error.err_code == _NO_DATA:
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
        self._smi.amdsmi_shut_down()
