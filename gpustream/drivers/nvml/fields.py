"""Where NVML has each field of a GPU and of a MIG instance."""

import ctypes
from functools import cache, lru_cache, partial
from operator import attrgetter, itemgetter
from typing import Any

from gpustream.drivers.memory import in_background, rarely
from gpustream.drivers.nvml import details
from gpustream.drivers.nvml.device import ALL_ONES, Device, Entries, Key, total_of
from gpustream.drivers.nvml.gpm import ACTIVITIES, TRAFFIC, Gpm
from gpustream.drivers.protocol import Status
from gpustream.drivers.table import (
    Call,
    Pick,
    Route,
    Table,
    above_zero,
    celsius,
    in_64_bits,
    percent,
    text,
)

_ALL_LINKS = 0xFFFFFFFF
_BRANDS = (
    *("", "Quadro", "Tesla", "NVS", "Grid", "GeForce", "Titan", "NVIDIA Virtual Applications"),
    *("NVIDIA Virtual PC", "NVIDIA Virtual Compute Server", "NVIDIA RTX Virtual Workstation"),
    *("NVIDIA vGaming", "Quadro RTX", "NVIDIA RTX", "NVIDIA", "GeForce RTX", "Titan RTX"),
)
_FABRIC_COMPLETED = 3
# NVML's codes as DCGM's. Any other is its -8, "NVML error".
_DCGM_CODES = {0: 0, 2: -1, 3: -6, 4: -17, 6: -14, 10: -11, 15: -18, 16: -19, 23: -49}
_VGPU_FEATURE = 1


@lru_cache(maxsize=256)
def _keys(fields: tuple[str, ...]) -> tuple[Key, ...]:
    routes = (route for name in fields for route in TABLE.get(name, ()))
    return tuple(sorted({key for route in routes for key in route.batch_ids}))


def _batch(device: Device) -> Entries:
    return device.field_values(_keys(device.fields))


@cache
def _getter(name: str, *arguments: int) -> Call:
    function = "nvmlDeviceGet" + name

    def call(device: Device) -> Any:
        raw = getattr(device.nvml, function)(device.handle, *arguments)
        return Status.UNSUPPORTED if type(raw) is int and raw in ALL_ONES else raw

    return call


def _call(name: str, *arguments: int, to: Pick = int) -> Route:
    return Route(_getter(name, *arguments), to)


def _fact(name: str, *arguments: int, to: Pick = text) -> tuple[Route, ...]:
    return (Route(rarely(_getter(name, *arguments)), to),)


def _of_the_node(function: str, to: Pick = text) -> tuple[Route, ...]:
    return (Route(rarely(lambda device: getattr(device.nvml, function)()), to),)


def _tag(name: str) -> tuple[Route, ...]:
    return (Route(_tags, lambda tags: tags.get(name, Status.UNSUPPORTED)),)


_tags: Call = attrgetter("tags")


def _batched(*field_ids: int, scope: int = 0, to: Pick | None = None) -> Route:
    """The sum of these NVML field ids."""
    keys = tuple((field_id, scope) for field_id in field_ids)
    get: Pick = partial(total_of, keys=keys) if len(keys) > 1 else itemgetter(*keys)
    if not to:
        return Route(_batch, get, keys)
    return Route(_batch, lambda all_: raw if type(raw := get(all_)) is Status else to(raw), keys)


def _interconnect(before_nvlink5: tuple[int, ...], since: tuple[int, ...]) -> tuple[Route, ...]:
    return (
        _batched(*before_nvlink5, scope=_ALL_LINKS, to=lambda kib: in_64_bits(kib * 1024)),
        _batched(*since, scope=_ALL_LINKS),
    )


def _per_second(name: str, counter: Route) -> Route:
    def pick(entries: Entries) -> Any:
        total = counter.pick(entries)
        return total if type(total) is Status else entries.device.per_second(name, 0, total)

    return counter._replace(pick=pick)


@cache
def _memory_call(*version: int) -> Call:
    def call(device: Device) -> Any:
        memory = device.nvml.nvmlDeviceGetMemoryInfo(device.handle, *version)
        # A GPU that shares the host's memory may answer with zeros.
        return memory if 0 < memory.total < 2**63 else Status.UNSUPPORTED

    return call


def _memory(pick: Pick) -> tuple[Route, ...]:
    # Version 1, for drivers before 510, counts the driver's own reservation as used.
    return Route(_memory_call(0x02000028), pick), Route(_memory_call(), pick)


def _remapped(field_id: int, position: int) -> tuple[Route, ...]:
    return _batched(field_id), _call("RemappedRows", to=lambda rows: int(rows[position]))


def _throttled(field_id: int) -> tuple[Route, ...]:
    return (_batched(field_id, to=lambda nanoseconds: nanoseconds / 1e9),)


def _thousandths(raw: int) -> float:
    return raw / 1000


def _profile(device: Device) -> Any:
    if not device.gpm:
        if not device.nvml.nvmlGpmQueryDeviceSupport(device.handle).isSupportedDevice:
            return Status.UNSUPPORTED
        take = partial(device.nvml.nvmlGpmSampleGet, device.handle)
        device.gpm = Gpm(device, take, ACTIVITIES | TRAFFIC)
    return device.gpm.read()


def _profiled(name: str) -> Route:
    return Route(_profile, itemgetter(name))


def _pcie(name: str, direction: int) -> tuple[Route, ...]:
    # That call sleeps for 20 ms. The byte counters, ids 197 and 198, wrap too often to be of use.
    window = in_background(_getter("PcieThroughput", direction), 0.25, name)
    return _profiled(name), Route(window, lambda kib: kib * 1024.0)


@cache
def _fabric_call(function: str, struct: str) -> Call:
    def call(device: Device) -> Any:
        info = getattr(device.nvml, struct)()
        getattr(device.nvml, function)(device.handle, ctypes.byref(info))
        return info if info.state else Status.UNSUPPORTED

    return call


def _fabric(pick: Pick) -> tuple[Route, ...]:
    return (
        Route(_fabric_call("nvmlDeviceGetGpuFabricInfoV", "c_nvmlGpuFabricInfo_v2_t"), pick),
        Route(_fabric_call("nvmlDeviceGetGpuFabricInfo", "c_nvmlGpuFabricInfo_t"), pick),
    )


def _fabric_state(info: Any) -> int:
    if info.state == _FABRIC_COMPLETED:
        return 4 if info.status else 3
    return int(info.state) if info.state < _FABRIC_COMPLETED else 5


def _fabric_error(info: Any) -> int | Status:
    return _DCGM_CODES.get(info.status, -8) if info.state == _FABRIC_COMPLETED else Status.WAITING


def _is_licensed(answer: Any) -> int:
    features = answer.gridLicensableFeatures[: answer.licensableFeaturesCount]
    held = any(one.featureCode == _VGPU_FEATURE and one.featureState for one in features)
    return int(bool(answer.isGridLicenseSupported) and held)


_MEMORY: Table = {
    "memory_used_bytes": _memory(attrgetter("used")),
    "memory_free_bytes": _memory(attrgetter("free")),
    "memory_total_bytes": _memory(attrgetter("total")),
    "memory_reserved_bytes": _memory(attrgetter("reserved")),
    "memory_used_percent": _memory(
        lambda memory: 100 * memory.used / (memory.total - getattr(memory, "reserved", 0))
    ),
}
_ACTIVITIES: Table = {name: (_profiled(name),) for name in ACTIVITIES}

MIG_TABLE: Table = {
    **_MEMORY,
    **_ACTIVITIES,
    "compute_units": _fact("Attributes", to=attrgetter("multiprocessorCount")),
    **details.MIG_TABLE,
}

# Field ids from 251 up were renumbered between driver versions: use none without a version check.
TABLE: Table = {
    "gpu_util_percent": (_call("UtilizationRates", to=lambda use: percent(use.gpu)),),
    "memory_util_percent": (_call("UtilizationRates", to=lambda use: percent(use.memory)),),
    **_MEMORY,
    "power_watts": (_call("PowerUsage", to=_thousandths),),
    "power_instant_watts": (_batched(186, to=_thousandths),),
    "power_limit_watts": (_call("EnforcedPowerLimit", to=above_zero(_thousandths)),),
    "power_limit_requested_watts": (_call("PowerManagementLimit", to=above_zero(_thousandths)),),
    "energy_joules": (
        _batched(83, to=_thousandths),
        _call("TotalEnergyConsumption", to=_thousandths),
    ),
    "temperature_celsius": (
        _call("TemperatureV", 0, to=celsius),
        _call("Temperature", 0, to=celsius),
    ),
    "memory_temperature_celsius": (_batched(82, to=celsius),),
    "slowdown_temperature_celsius": _fact("TemperatureThreshold", 1, to=celsius),
    "sm_clock_mhz": (_call("ClockInfo", 1),),
    "memory_clock_mhz": (_call("ClockInfo", 2),),
    "clock_event_reasons": (
        _call("CurrentClocksEventReasons"),
        _call("CurrentClocksThrottleReasons"),
    ),
    "power_throttle_seconds": _throttled(74),
    "thermal_throttle_seconds": _throttled(75),
    "sync_boost_throttle_seconds": _throttled(76),
    "board_limit_throttle_seconds": _throttled(77),
    "low_util_throttle_seconds": _throttled(78),
    "reliability_throttle_seconds": _throttled(79),
    "encoder_util_percent": (_call("EncoderUtilization", to=lambda use: percent(use[0])),),
    "decoder_util_percent": (_call("DecoderUtilization", to=lambda use: percent(use[0])),),
    "fan_speed_percent": (_call("FanSpeed", to=float),),
    "performance_state": (
        _call("PerformanceState", to=lambda state: state if state < 16 else Status.UNSUPPORTED),
    ),
    "ecc_correctable_errors": (_batched(3), _call("TotalEccErrors", 0, 0)),
    "ecc_uncorrectable_errors": (_batched(4), _call("TotalEccErrors", 1, 0)),
    "ecc_correctable_lifetime_errors": (_batched(5), _call("TotalEccErrors", 0, 1)),
    "ecc_uncorrectable_lifetime_errors": (_batched(6), _call("TotalEccErrors", 1, 1)),
    "pcie_replays": (_batched(94), _call("PcieReplayCounter")),
    "pcie_link_width": (_call("CurrPcieLinkWidth", to=above_zero(int)),),
    "pcie_link_max_width": (_call("MaxPcieLinkWidth", to=above_zero(int)),),
    "pcie_link_generation": (_call("CurrPcieLinkGeneration", to=above_zero(int)),),
    "remapped_rows_correctable": _remapped(142, 0),
    "remapped_rows_uncorrectable": _remapped(143, 1),
    "row_remap_pending": _remapped(144, 2),
    "row_remap_failed": _remapped(145, 3),
    "retired_pages": (_batched(29, 30),),
    "retired_pages_correctable": (_batched(29),),
    "retired_pages_uncorrectable": (_batched(30),),
    "page_retirement_pending": (_batched(31),),
    "recovery_action": (_batched(230),),
    "nvlink_crc_flit_errors": (_batched(38),),
    "nvlink_crc_data_errors": (_batched(45),),
    "nvlink_replay_errors": (_batched(52),),
    "nvlink_recovery_errors": (_batched(59),),
    "nvlink_rx_errors": (_batched(208, scope=_ALL_LINKS),),
    "nvlink_symbol_errors": (_batched(221, scope=_ALL_LINKS),),
    "nvlink_recoveries_successful": (_batched(213, scope=_ALL_LINKS),),
    "nvlink_recoveries_failed": (_batched(214, scope=_ALL_LINKS),),
    "interconnect_tx_bytes": _interconnect((138,), (202,)),
    "interconnect_rx_bytes": _interconnect((139,), (204,)),
    "interconnect_bytes_per_second": tuple(
        _per_second("interconnect_bytes_per_second", counter)
        for counter in _interconnect((138, 139), (202, 204))
    ),
    **_ACTIVITIES,
    "pcie_tx_bytes_per_second": _pcie("pcie_tx_bytes_per_second", 0),
    "pcie_rx_bytes_per_second": _pcie("pcie_rx_bytes_per_second", 1),
    "nvlink_tx_bytes_per_second": (_profiled("nvlink_tx_bytes_per_second"),),
    "nvlink_rx_bytes_per_second": (_profiled("nvlink_rx_bytes_per_second"),),
    "fabric_state": _fabric(_fabric_state),
    "fabric_error_code": _fabric(_fabric_error),
    "fabric_health_mask": _fabric(attrgetter("healthMask")),
    "mig_enabled": (_call("MigMode", to=itemgetter(0)),),
    "vgpu_licensed": _fact("GridLicensableFeatures", to=_is_licensed),
    "node_gpus": _of_the_node("nvmlDeviceGetCount", int),
    "pci_device_id": _fact("PciInfo", to=lambda pci: above_zero(int)(pci.pciDeviceId >> 16)),
    "device_name": _tag("model"),
    "device_uuid": _tag("id"),
    "pci_address": _tag("pci"),
    "board_serial": _tag("serial"),
    "device_brand": _fact("Brand", to=lambda brand: text("".join(_BRANDS[brand : brand + 1]))),
    "driver_version": _of_the_node("nvmlSystemGetDriverVersion"),
    "library_version": _of_the_node("nvmlSystemGetNVMLVersion"),
    "vbios_version": _fact("VbiosVersion"),
    "inforom_image_version": _fact("InforomImageVersion"),
    "inforom_oem_version": _fact("InforomVersion", 0),
    "inforom_ecc_version": _fact("InforomVersion", 1),
    "inforom_power_version": _fact("InforomVersion", 2),
    **details.TABLE,
}
