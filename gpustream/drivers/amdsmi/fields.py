"""Lists the routes by which amdsmi gives each field of a GPU."""

import ctypes
from collections.abc import Iterable
from functools import cache
from operator import attrgetter, itemgetter
from typing import Any

from gpustream.drivers import pci
from gpustream.drivers.amdsmi.device import ALL_ONES, Device
from gpustream.drivers.amdsmi.rocm import library_version
from gpustream.drivers.device_cache import SLOW_SECONDS, cached_call, in_background
from gpustream.drivers.protocol import Status
from gpustream.drivers.table import (
    Call,
    FieldCall,
    Pick,
    Table,
    above_zero,
    celsius,
    in_64_bits,
    percent,
    text,
)

_WRONG_ON_APU = ("power_info", "energy_count")
_XGMI_BLOCK = 0x80
# The hardware blocks are listed in the order of their bits.
_ECC_BLOCKS = (
    *("umc", "sdma", "gfx", "mmhub", "athub", "pcie_bif", "hdp", "", "df", "smn", "sem"),
    *("mp0", "mp1", "fuse", "mca", "vcn", "jpeg", "ih", "mpio"),
)
_PAGE_IS_PENDING = 1
_LINK_DOWN, _LINK_UP = 0, 1
_CORRUPTED_EEPROM = 56
# This maps a link's speed in MT/s to its PCIe generation.
_GENERATIONS = {2500: 1, 5000: 2, 8000: 3, 16000: 4, 32000: 5, 64000: 6}


def _metric(member: str, to: Pick) -> FieldCall:
    """Return a route to one member of the metrics table, in which all ones means unsupported."""

    def pick(answer: tuple[Any, Device]) -> Any:
        table = answer[0]
        raw = getattr(table, member)
        all_ones = 256 ** getattr(type(table), member).size - 1
        return Status.UNSUPPORTED if raw == all_ones else to(raw)

    return FieldCall(Device.metrics, pick)


@cache
def _getter(name: str, *enum_members: str) -> Call:
    """Return a call of the wrapper's `amdsmi_get_<name>`. Equal arguments give the same call."""

    def call(device: Device) -> Any:
        if device.is_apu and name in _WRONG_ON_APU:
            return Status.UNSUPPORTED
        arguments = (attrgetter(member)(device.smi) for member in enum_members)
        return getattr(device.smi, "amdsmi_get_" + name)(device.handle, *arguments)

    return call


def _call(name: str, *enum_members: str, key: str = "", to: Pick = int) -> FieldCall:
    """Return a route that calls `amdsmi_get_<name>`. `key` is a dotted path into its answer."""

    def pick(answer: Any) -> Any:
        for step in filter(None, key.split(".")):
            answer = answer[step]
        return Status.UNSUPPORTED if answer == "N/A" or answer in ALL_ONES else to(answer)

    return FieldCall(_getter(name, *enum_members), pick)


def _sensor(place: str, metric: str = "CURRENT") -> FieldCall:
    """Return a route to a sensor's temperature, or to one of its limits, which is cached."""
    kinds = f"AmdSmiTemperatureType.{place}", f"AmdSmiTemperatureMetric.{metric}"
    return (_call if metric == "CURRENT" else _fact)("temp_metric", *kinds, to=celsius)


def _block(bit: int, key: str) -> tuple[FieldCall, ...]:
    """Return the route to one ECC count of the hardware block that has this bit."""
    return (FieldCall(Device.ecc, lambda blocks: blocks[bit][key]),)


def _ecc(key: str) -> tuple[FieldCall, ...]:
    """Return the route to one ECC count, summed over all the hardware blocks."""
    return (FieldCall(Device.ecc, lambda blocks: sum(counts[key] for counts in blocks.values())),)


def _fact(name: str, *enum_members: str, key: str = "", to: Pick = text) -> FieldCall:
    """Return a route like that of `_call`, for a value that is read only once a minute."""
    route = _call(name, *enum_members, key=key, to=to)
    return route._replace(call=cached_call(route.call))


def _of_the_device(pick: Pick) -> tuple[FieldCall, ...]:
    """Return the route to a value that the `Device` holds, which needs no call to the library."""
    return (FieldCall(_itself, pick),)


def _itself(device: Device) -> Device:
    """Return the device. This serves as the call of a route that needs no library call."""
    return device


def _of_the_table(pick: Pick) -> tuple[FieldCall, ...]:
    """Return the route to a value that `pick` computes from the whole metrics table."""
    return (FieldCall(Device.metrics, lambda answer: pick(answer[0])),)


def mean_percent(readings: Iterable[int]) -> float | Status:
    """Return the mean of the engines' percentages. An engine that does not exist gives over 100."""
    valid = [reading for reading in readings if reading <= 100]
    return sum(valid) / len(valid) if valid else Status.UNSUPPORTED


def _decoders(table: Any) -> float | Status:
    """Return the video decoders' mean utilisation, which newer tables give for each partition."""
    newer = (busy for partition in getattr(table, "xcp_stats", ()) for busy in partition.vcn_busy)
    found = mean_percent(table.vcn_activity)
    return mean_percent(newer) if found is Status.UNSUPPORTED else found


def _xgmi_bytes(*counters: Iterable[int]) -> int | Status:
    """Return the sum of these XGMI counters over all links, converted from KiB to bytes."""
    # A board with no links may fill the counters with 0.
    kib = sum(count for links in counters for count in links if count != 2**64 - 1)
    return in_64_bits(kib * 1024) or Status.UNSUPPORTED


def _xgmi_traffic(answer: tuple[Any, Device]) -> float | Status:
    """Return the bytes per second that all the XGMI links have read and written."""
    total = _xgmi_bytes(answer[0].xgmi_read_data_acc, answer[0].xgmi_write_data_acc)
    name = "interconnect_bytes_per_second"
    return total if isinstance(total, Status) else answer[1].per_second(name, 0, total)


def _memory_traffic(table: Any) -> float | Status:
    """Estimate the memory's bytes per second, from its peak bandwidth and its activity."""
    gigabytes, share = table.vram_max_bandwidth, table.average_umc_activity
    is_known = 0 < gigabytes < 2**64 - 1 and share <= 100
    return float(gigabytes * share * 10**7) if is_known else Status.UNSUPPORTED


def _generation(tenths: int) -> int | Status:
    """Return the PCIe generation for a speed in tenths of a GT/s.

    Older metrics tables give the generation itself, which is returned unchanged.
    """
    return tenths if 0 < tenths <= 6 else _GENERATIONS.get(100 * tenths, Status.UNSUPPORTED)


def _fan(device: Device) -> float | Status:
    """Return the fan's speed as a percentage of its maximum."""
    most = device.smi.amdsmi_get_gpu_fan_speed_max(device.handle, 0)
    speed = device.smi.amdsmi_get_gpu_fan_speed(device.handle, 0)
    return percent(100 * speed / most) if most else Status.UNSUPPORTED


def _eeprom(device: Device) -> int:
    """Return 1 if the EEPROM that records bad pages is valid, and 0 if it is corrupt."""
    code = device.smi.amdsmi_wrapper.amdsmi_gpu_validate_ras_eeprom(device.handle)
    if code not in (0, _CORRUPTED_EEPROM):
        raise device.smi.AmdSmiLibraryException(code)
    return int(not code)


def _page_limit(device: Device) -> int:
    """Return how many bad pages the driver tolerates, or 0 if that is unknown.

    The C function is called directly, because ROCm 6.4's wrapper has no Python function for it.
    """
    limit, raw = ctypes.c_uint32(), device.smi.amdsmi_wrapper
    if code := raw.amdsmi_get_gpu_bad_page_threshold(device.handle, ctypes.byref(limit)):
        raise device.smi.AmdSmiLibraryException(code)
    return 0 if limit.value in ALL_ONES else limit.value


def _bad_pages(pick: Pick) -> tuple[FieldCall, ...]:
    """Return the route to a value from the list of bad pages, which is read every few seconds."""
    return (FieldCall(cached_call(_getter("gpu_bad_page_info"), SLOW_SECONDS), pick),)


def _xgmi_links(state: int) -> tuple[FieldCall, ...]:
    """Return the route to the count of XGMI links in this state. Unused ports hold all ones."""

    def count(table: Any) -> int | Status:
        states = [link for link in table.xgmi_link_status if link in (_LINK_DOWN, _LINK_UP)]
        return states.count(state) if states else Status.UNSUPPORTED

    return _of_the_table(count)


@cached_call
def _slot_width(device: Device) -> int | Status:
    return pci.slot_width(device.tags["pci"]) or Status.UNSUPPORTED


@cached_call
def _best_generation(device: Device) -> int | Status:
    """Return the newest PCIe generation that both the GPU and its slot support.

    The library considers only the GPU, but the field has NVML's meaning, which includes the slot.
    """
    rate = device.smi.amdsmi_get_pcie_info(device.handle)["pcie_static"]["max_pcie_speed"]
    if (of_the_gpu := _GENERATIONS.get(rate)) is None:
        return Status.UNSUPPORTED
    return min(of_the_gpu, pci.slot_generation(device.tags["pci"]) or of_the_gpu)


def _pending(pages: list[dict[str, int]]) -> int:
    """Count the bad pages that are waiting to be retired."""
    return sum(page["status"] == _PAGE_IS_PENDING for page in pages)


def _library(device: Device) -> str:
    """Return the library's version as text."""
    return ".".join(map(str, library_version()))


def _hexadecimal(digits: str | int) -> int | Status:
    """Return an id that the wrapper may give as hexadecimal text. All ones means unsupported."""
    number = int(str(digits), 0)
    return Status.UNSUPPORTED if number in ALL_ONES else number


def _unless_blank(prefix: str) -> Pick:
    """Return a pick for a number in text form, in which 0 or all ones means unsupported."""
    return lambda raw: raw if raw.removeprefix(prefix).strip("0fF") else Status.UNSUPPORTED


def _compute_units(device: Device) -> int:
    """Return the sum of the compute units of the device's partitions, or 0 if that is unknown."""
    asics = (device.smi.amdsmi_get_gpu_asic_info(d.handle) for d in device.partitions or [device])
    counts = [asic["num_compute_units"] for asic in asics]
    return sum(counts) if all(type(n) is int and 0 < n < 2**16 - 1 for n in counts) else 0


# The kernel counts packets for a whole second. They are read from sysfs, because the library's call
# would hold the GPU's lock for that second, and block every other call of every process.
_PACKETS = in_background(
    lambda device: device.from_sysfs("pcie_bw"),
    1.25,
    *("pcie_rx_packets_per_second", "pcie_tx_packets_per_second"),
)
_WATTS = above_zero(float)
_MICROWATTS = above_zero(lambda raw: raw / 1_000_000)
# A tick is 2^-16 J. The resolution that the library states, 15.3 µJ, is 0.27% high.
_TICKS = above_zero(lambda raw: raw / 65536)
_LANES = above_zero(int)

# One read of the metrics table gives most fields, and the single calls are for those that it lacks.
# If the library cannot read the table at all, only its sensor calls still answer.
TABLE: Table = {
    "gpu_util_percent": (
        _metric("average_gfx_activity", percent),
        _call("gpu_activity", key="gfx_activity", to=percent),
    ),
    "memory_util_percent": (
        _metric("average_umc_activity", percent),
        _call("gpu_activity", key="umc_activity", to=percent),
    ),
    "memory_used_bytes": (FieldCall(Device.memory, itemgetter(0)),),
    "memory_free_bytes": (FieldCall(Device.memory, lambda memory: memory[1] - memory[0]),),
    "memory_total_bytes": (FieldCall(Device.memory, itemgetter(1)),),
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
    "clock_event_reasons": (
        FieldCall(Device.metrics, lambda answer: answer[1].reasons(answer[0])),
    ),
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
    "pcie_link_max_width": (_fact("pcie_info", key="pcie_static.max_pcie_width", to=_LANES),),
    "pcie_slot_width": (FieldCall(_slot_width, int),),
    "pcie_link_max_generation": (FieldCall(_best_generation, int),),
    "interconnect_links_up": _xgmi_links(_LINK_UP),
    "interconnect_links_down": _xgmi_links(_LINK_DOWN),
    "retired_pages": _bad_pages(len),
    "pending_pages": _bad_pages(_pending),
    "page_retirement_pending": _bad_pages(lambda pages: int(_pending(pages) > 0)),
    "retired_pages_limit": (FieldCall(cached_call(_page_limit), above_zero(int)),),
    # The EEPROM is on a slow bus, so it is read hourly and in the background.
    "ras_eeprom_valid": (FieldCall(cached_call(in_background(_eeprom, 86400), 3600), int),),
    # xgmi_error_status is not used, because reading it clears it for every other tool.
    "xgmi_correctable_errors": _block(_XGMI_BLOCK, "correctable_count"),
    "xgmi_uncorrectable_errors": _block(_XGMI_BLOCK, "uncorrectable_count"),
    **{
        f"ecc_{block}_{kind}_errors": _block(1 << bit, f"{kind}_count")
        for bit, block in enumerate(_ECC_BLOCKS)
        for kind in ("correctable", "uncorrectable")
        if block
    },
    "memory_used_percent": (FieldCall(Device.memory, lambda memory: 100 * memory[0] / memory[1]),),
    "memory_peak_bytes_per_second": (_metric("vram_max_bandwidth", above_zero(lambda n: n * 1e9)),),
    "memory_estimated_bytes_per_second": _of_the_table(_memory_traffic),
    "decoder_util_percent": _of_the_table(_decoders),
    "fan_speed_percent": (FieldCall(_fan, float),),
    "power_limit_requested_watts": (_call("power_cap_info", key="power_cap", to=_MICROWATTS),),
    "slowdown_temperature_celsius": (_sensor("EDGE", "CRITICAL"), _sensor("HOTSPOT", "CRITICAL")),
    # amdsmi_get_violation_status has the same counts, but it sleeps for 100 ms.
    "firmware_ticks": (_metric("accumulation_counter", int),),
    "power_throttle_ticks": (_metric("ppt_residency_acc", int),),
    "thermal_throttle_ticks": (_metric("socket_thm_residency_acc", int),),
    "pcie_link_generation": (
        _metric("pcie_link_speed", _generation),
        _call("pcie_info", key="pcie_metric.pcie_speed", to=lambda rate: _generation(rate // 100)),
    ),
    "pcie_bytes_per_second": (_metric("pcie_bandwidth_inst", lambda megabits: megabits * 125e3),),
    "pcie_rx_packets_per_second": (FieldCall(_PACKETS, lambda counts: float(counts[0])),),
    "pcie_tx_packets_per_second": (FieldCall(_PACKETS, lambda counts: float(counts[1])),),
    "interconnect_tx_bytes": _of_the_table(lambda table: _xgmi_bytes(table.xgmi_write_data_acc)),
    "interconnect_rx_bytes": _of_the_table(lambda table: _xgmi_bytes(table.xgmi_read_data_acc)),
    "interconnect_bytes_per_second": (FieldCall(Device.metrics, _xgmi_traffic),),
    "node_gpus": _of_the_device(attrgetter("gpu_count")),
    "partitions": _of_the_device(lambda device: len(device.partitions) or 1),
    "compute_units": (FieldCall(cached_call(_compute_units), above_zero(int)),),
    "oam_id": (_fact("gpu_asic_info", key="oam_id", to=int),),
    "pci_device_id": (_fact("gpu_asic_info", key="device_id", to=_hexadecimal),),
    "pci_revision": (_fact("gpu_asic_info", key="rev_id", to=_hexadecimal),),
    "asic_serial": (_fact("gpu_asic_info", key="asic_serial", to=_unless_blank("0x")),),
    "gfx_target": (_fact("gpu_asic_info", key="target_graphics_version", to=_unless_blank("gfx")),),
    "device_name": _of_the_device(lambda device: device.tags["model"]),
    "device_uuid": _of_the_device(lambda device: device.tags["id"]),
    "pci_address": _of_the_device(lambda device: device.tags["pci"]),
    "board_serial": _of_the_device(lambda device: device.tags["serial"]),
    "driver_version": (_fact("gpu_driver_info", key="driver_version"),),
    "library_version": (FieldCall(cached_call(_library), text),),
    "board_part_number": (_fact("gpu_board_info", key="model_number"),),
    "vbios_version": (_fact("gpu_vbios_info", key="version"),),
}
