"""Lists the routes by which NVML gives each field of a GPU and of a MIG instance."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from operator import attrgetter, itemgetter
from typing import Any

from gpustream.drivers import pci
from gpustream.drivers.device_cache import cached_call, in_background
from gpustream.drivers.nvml import details, fabric, memory_health
from gpustream.drivers.nvml.device import Device, Entries, Key, getter, total_of
from gpustream.drivers.nvml.gpm import ACTIVITIES, TRAFFIC, Gpm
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

_ALL_LINKS = 0xFFFFFFFF
_BRANDS = (
    *("", "Quadro", "Tesla", "NVS", "Grid", "GeForce", "Titan", "NVIDIA Virtual Applications"),
    *("NVIDIA Virtual PC", "NVIDIA Virtual Compute Server", "NVIDIA RTX Virtual Workstation"),
    *("NVIDIA vGaming", "Quadro RTX", "NVIDIA RTX", "NVIDIA", "GeForce RTX", "Titan RTX"),
)
RECOVERY_ACTION = (230, 0)
_VGPU_FEATURE = 1


def _batch_of(is_member: Callable[[int], bool]) -> Call:
    """Return a call that asks for those of a poll's field ids that belong to one batch."""

    @lru_cache(maxsize=256)
    def keys(fields: tuple[str, ...]) -> tuple[Key, ...]:
        routes = (route for name in fields for route in TABLE.get(name, ()))
        return tuple(sorted({k for route in routes for k in route.batch_ids if is_member(k[0])}))

    return lambda device: device.field_values(keys(device.fields))


# On a GB200, a call that asks for corrected ECC errors beside NVLink5's counters is reported to
# give nothing at all (NVIDIA/DCGM#265), so NVLink's ids have a call of their own.
_NVLINK_IDS = frozenset({*range(138, 142), *range(201, 223)})
_main_batch = _batch_of(lambda field_id: field_id not in _NVLINK_IDS)
_nvlink_batch = _batch_of(_NVLINK_IDS.__contains__)


def _call(name: str, *arguments: int, to: Pick = int) -> FieldCall:
    """Return a route that calls `nvmlDeviceGet<name>` at each poll."""
    return FieldCall(getter(name, *arguments), to)


def _fact(name: str, *arguments: int, to: Pick = text) -> tuple[FieldCall, ...]:
    """Return the route to a value that seldom changes, which is read once a minute."""
    return (FieldCall(cached_call(getter(name, *arguments)), to),)


def _of_the_node(function: str, to: Pick = text) -> tuple[FieldCall, ...]:
    """Return the route to a value that is the same for every GPU, which is read once a minute."""
    return (FieldCall(cached_call(lambda device: getattr(device.nvml, function)()), to),)


def _tag(name: str) -> tuple[FieldCall, ...]:
    """Return the route to a field that repeats one of the device's tags."""
    return (FieldCall(_tags, lambda tags: tags.get(name, Status.UNSUPPORTED)),)


_tags: Call = attrgetter("tags")


def _batched(*field_ids: int, scope: int = 0, to: Pick | None = None) -> FieldCall:
    """Return a route to the sum of these NVML field ids, which are read in a batch with others."""
    keys = tuple((field_id, scope) for field_id in field_ids)
    get: Pick = partial(total_of, keys=keys) if len(keys) > 1 else itemgetter(*keys)
    batch = _nvlink_batch if field_ids[0] in _NVLINK_IDS else _main_batch
    if not to:
        return FieldCall(batch, get, keys)
    return FieldCall(
        batch, lambda entries: raw if type(raw := get(entries)) is Status else to(raw), keys
    )


def _interconnect(before_nvlink5: tuple[int, ...], since: tuple[int, ...]) -> tuple[FieldCall, ...]:
    """Return the routes to a total of NVLink bytes: the older ids in KiB, and then NVLink5's."""
    return (
        _batched(*before_nvlink5, scope=_ALL_LINKS, to=lambda kib: in_64_bits(kib * 1024)),
        _batched(*since, scope=_ALL_LINKS),
    )


def _per_second(name: str, counter: FieldCall) -> FieldCall:
    """Turn a route to a counter into a route to that counter's rate."""

    def pick(entries: Entries) -> Any:
        total = counter.pick(entries)
        return total if type(total) is Status else entries.device.per_second(name, 0, total)

    return counter._replace(pick=pick)


@cache
def _memory_call(*version: int) -> Call:
    """Return the call for NVML's memory struct, in this version or else in the first."""

    def call(device: Device) -> Any:
        memory = device.nvml.nvmlDeviceGetMemoryInfo(device.handle, *version)
        # A GPU that shares the host's memory may answer with zeros.
        return memory if 0 < memory.total < 2**63 else Status.UNSUPPORTED

    return call


def _memory(pick: Pick) -> tuple[FieldCall, ...]:
    """Return the routes to a value in NVML's memory struct, with the newer version first."""
    # Version 1, for drivers before 510, counts the driver's own reservation as used.
    return FieldCall(_memory_call(0x02000028), pick), FieldCall(_memory_call(), pick)


def _remapped(field_id: int, position: int) -> tuple[FieldCall, ...]:
    """Return the routes to a value about row remapping: a field id, and then the older call."""
    return _batched(field_id), _call("RemappedRows", to=lambda rows: int(rows[position]))


def _throttled(field_id: int) -> tuple[FieldCall, ...]:
    """Return the route to the seconds for which one cause has throttled the GPU."""
    return (_batched(field_id, to=lambda nanoseconds: nanoseconds / 1e9),)


def _thousandths(raw: int) -> float:
    return raw / 1000


def _profile(device: Device) -> Any:
    """Read the poll's profiling fields from the GPM counters, if the GPU has them."""
    if not device.gpm:
        if not device.nvml.nvmlGpmQueryDeviceSupport(device.handle).isSupportedDevice:
            return Status.UNSUPPORTED
        take = partial(device.nvml.nvmlGpmSampleGet, device.handle)
        device.gpm = Gpm(device, take, ACTIVITIES | TRAFFIC)
    return device.gpm.read()


def _profiled(name: str) -> FieldCall:
    """Return the route to a field that comes from the GPM counters."""
    return FieldCall(_profile, itemgetter(name))


def _pcie(name: str, direction: int) -> tuple[FieldCall, ...]:
    """Return the routes to a PCIe rate: the GPM counter, and then a call in the background."""
    # This call sleeps for 20 ms. The byte counters, ids 197 and 198, wrap too often to be used
    # instead.
    window = in_background(getter("PcieThroughput", direction), 0.25, name)
    return _profiled(name), FieldCall(window, lambda kib: kib * 1024.0)


@cached_call
def _slot_width(device: Device) -> int | Status:
    return pci.slot_width(device.tags.get("pci", "")) or Status.UNSUPPORTED


def _is_licensed(answer: Any) -> int:
    """Return 1 if NVML's list of licensable features shows an active vGPU licence, or else 0."""
    features = answer.gridLicensableFeatures[: answer.licensableFeaturesCount]
    held = any(
        feature.featureCode == _VGPU_FEATURE and feature.featureState for feature in features
    )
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
    "pcie_link_max_width": _fact("MaxPcieLinkWidth", to=above_zero(int)),
    "pcie_slot_width": (FieldCall(_slot_width, int),),
    "pcie_link_generation": (_call("CurrPcieLinkGeneration", to=above_zero(int)),),
    "pcie_link_max_generation": _fact("MaxPcieLinkGeneration", to=above_zero(int)),
    "remapped_rows_correctable": _remapped(142, 0),
    "remapped_rows_uncorrectable": _remapped(143, 1),
    "row_remap_pending": _remapped(144, 2),
    "row_remap_failed": _remapped(145, 3),
    "retired_pages": (_batched(29, 30),),
    "retired_pages_correctable": (_batched(29),),
    "retired_pages_uncorrectable": (_batched(30),),
    "page_retirement_pending": (_batched(31),),
    "recovery_action": (_batched(RECOVERY_ACTION[0]),),
    **memory_health.TABLE,
    **fabric.TABLE,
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
    "mig_enabled": (_call("MigMode", to=itemgetter(0)),),
    "persistence_mode": _fact("PersistenceMode", to=int),
    "vgpu_licensed": _fact("GridLicensableFeatures", to=_is_licensed),
    "node_gpus": _of_the_node("nvmlDeviceGetCount", int),
    "pci_device_id": _fact("PciInfo", to=lambda info: above_zero(int)(info.pciDeviceId >> 16)),
    "device_name": _tag("model"),
    "device_uuid": _tag("id"),
    "pci_address": _tag("pci"),
    "board_serial": _tag("serial"),
    "device_brand": _fact("Brand", to=lambda brand: text("".join(_BRANDS[brand : brand + 1]))),
    "driver_version": _of_the_node("nvmlSystemGetDriverVersion"),
    "library_version": _of_the_node("nvmlSystemGetNVMLVersion"),
    "board_part_number": _fact("BoardPartNumber"),
    "vbios_version": _fact("VbiosVersion"),
    "inforom_image_version": _fact("InforomImageVersion"),
    "inforom_oem_version": _fact("InforomVersion", 0),
    "inforom_ecc_version": _fact("InforomVersion", 1),
    "inforom_power_version": _fact("InforomVersion", 2),
    **details.TABLE,
}
