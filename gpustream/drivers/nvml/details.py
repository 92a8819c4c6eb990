"""Lists the routes to an NVIDIA GPU's details: its limits, modes, identifiers and rarer counters.

Values use DCGM's numbering where that differs from NVML's (see DcgmCacheManager.cpp in
https://github.com/NVIDIA/DCGM). Only three cheap calls are made at each poll. Counters are read
every few seconds and settings once a minute, and the polls in between repeat their answers.
"""

import ctypes
import re
from itertools import pairwise
from operator import attrgetter, itemgetter
from typing import Any

from gpustream.drivers.device_cache import SLOW_SECONDS, cached_call, in_background
from gpustream.drivers.nvml import fabric
from gpustream.drivers.nvml.device import Device, Entries, getter
from gpustream.drivers.protocol import Status
from gpustream.drivers.table import FieldCall, Pick, Table, above_zero, celsius, text

_ALL_LINKS = 0xFFFFFFFF
_GRAPHICS, _SM, _MEMORY, _VIDEO = range(4)
_SHUTDOWN, _SLOWDOWN, _MEMORY_MAX, _GPU_MAX = range(4)
_SHUTDOWN_MARGIN, _SLOWDOWN_MARGIN, _GPU_MAX_MARGIN = 193, 194, 196
_DCGM_COMPUTE_MODES = {0: 0, 2: 1, 3: 2}
_NUMA_NODE_SCOPE = 0
# These are the field ids of the corrected errors since the driver loaded, and over the GPU's
# lifetime. The id for uncorrectable errors is one higher in each case.
_ECC_IDS = {
    "l1": (7, 18),
    "l2": (9, 20),
    "dram": (11, 22),
    "register": (13, 24),
    "texture": (15, 26),
}
# These locations have no full set of field ids, so they are read by their nvmlMemoryLocation_t.
_ECC_LOCATIONS = {"shared": 5, "cbu": 6, "sram": 7}
# Each kind has NVML's flags for uncorrectable and for lifetime, and the end of its field's name.
_ECC_KINDS = [
    (0, 0, "correctable_errors"),
    (0, 1, "correctable_lifetime_errors"),
    (1, 0, "uncorrectable_errors"),
    (1, 1, "uncorrectable_lifetime_errors"),
]
_NVLINK5_IDS = {
    "nvlink_tx_packets": 201,
    "nvlink_rx_packets": 203,
    "nvlink_malformed_packets": 206,
    "nvlink_overrun_packets": 207,
    "nvlink_remote_errors": 209,
    "nvlink_header_errors": 210,
    "nvlink_integrity_errors": 211,
    "nvlink_tx_discards": 212,
    "nvlink_recoveries": 215,
    "nvlink_effective_errors": 219,
    "nvlink_effective_bit_error_code": 220,
    "nvlink_symbol_bit_error_code": 222,
}
_C2C_IDS = {
    "c2c_links": 170,
    "c2c_link_active": 171,
    "c2c_link_peak_bytes_per_second": 172,
    "c2c_crc_errors": 231,
    "c2c_replays": 232,
    "c2c_repeated_replays": 233,
    "c2c_link_low_power": 234,
}
_SLOWDOWNS = ("sw_thermal", "hw_thermal", "hw_power_brake")
_PLATFORM_CODES = ("chassis_slot", "tray_index", "tray_host_id", "nvlink_peer_type", "module_id")


def _setting(name: str, *arguments: int, to: Pick = int) -> tuple[FieldCall, ...]:
    """Return the route to a setting, which `nvmlDeviceGet<name>` reads once a minute."""
    return (FieldCall(cached_call(getter(name, *arguments)), to),)


def _counter(name: str, *arguments: int, to: Pick = int) -> tuple[FieldCall, ...]:
    """Return the route to a counter, which `nvmlDeviceGet<name>` reads every few seconds."""
    return (FieldCall(cached_call(getter(name, *arguments), SLOW_SECONDS), to),)


def _batch(ids: dict[str, int], scope: int = 0) -> dict[str, tuple[FieldCall, ...]]:
    """Return routes to counters that are read together, in a call of their own."""
    keys = tuple((field_id, scope) for field_id in ids.values())
    call = cached_call(lambda device: device.field_values(keys), SLOW_SECONDS)
    return {name: (FieldCall(call, itemgetter(key)),) for name, key in zip(ids, keys, strict=True)}


def _converted(routes: tuple[FieldCall, ...], to: Pick) -> tuple[FieldCall, ...]:
    """Return the same single route, with `to` applied to its value."""
    [(call, pick, _)] = routes
    return (
        FieldCall(call, lambda answer: raw if type(raw := pick(answer)) is Status else to(raw)),
    )


def _seconds(nanoseconds: int) -> float:
    """Convert nanoseconds to seconds."""
    return nanoseconds / 1e9


def _bit_error_percent(code: int) -> float:
    """Decode NVML's bit error rate, a mantissa and a negative power of ten, as a percentage."""
    mantissa, exponent = code >> 8 & 0xF, code & 0xFF
    return float(f"{mantissa}e{2 - exponent}")


def _slowdown_times(device: Device) -> dict[str, Any] | Status:
    """Return the nanoseconds for which each cause in `_SLOWDOWNS` has slowed the GPU.

    Drivers have had these field ids since 575, and 580.82 renumbered them. Each set of numbers
    means something else in the other drivers, so the version decides which is asked for.
    """
    numbers = re.findall(r"[0-9]+", device.nvml.nvmlSystemGetDriverVersion())
    if (version := tuple(map(int, numbers[:2]))) < (575,):
        return Status.UNSUPPORTED
    first = 269 if version >= (580, 82) else 251
    entries: Entries = device.field_values(tuple((first + n, 0) for n in range(len(_SLOWDOWNS))))
    return dict(zip(_SLOWDOWNS, entries.values(), strict=True))


def _highest_working_temperature(device: Device) -> int:
    """Return the temperature that T.Limit counts down to.

    T.Limit is the margin of whichever sensor is nearest its limit. Under load that need not be the
    core's: one H100 gave 41 + 46 when idle, and 53 + 24 when busy. So the highest sum seen is kept.
    """
    margin = device.nvml.nvmlDeviceGetMarginTemperature(device.handle)
    total: int = device.nvml.nvmlDeviceGetTemperature(device.handle, 0) + margin
    return max(total, device.cached_answers.get(_highest_working_temperature, (0.0, total))[1])


def _temperature_limit(threshold: int, margin_id: int) -> tuple[FieldCall, ...]:
    """Return the routes to a temperature limit: NVML's threshold, or else one from a margin.

    nvml.h says that the call for thresholds will stop working on Ada and later, which give margins.
    """

    def from_margin(device: Device) -> int | Status:
        margin = device.field_values(((margin_id, 0),))[margin_id, 0]
        if isinstance(margin, Status):
            return margin
        return int(cached_call(_highest_working_temperature)(device) - margin)

    by_threshold = _setting("TemperatureThreshold", threshold, to=celsius)
    return (*by_threshold, FieldCall(cached_call(from_margin), celsius))


def _member_bytes(struct: ctypes.Structure, name: str) -> bytes:
    """Return the raw bytes of a struct's member. pynvml would give text, cut at the first zero."""
    member = getattr(type(struct), name)
    return bytes(struct)[member.offset : member.offset + member.size]


def _cluster_uuid(info: Any) -> str:
    # The uuid module would add half a MiB to the driver process.
    digits = _member_bytes(info, "clusterUuid").hex()
    return "-".join(digits[start:end] for start, end in pairwise((0, 8, 12, 16, 20, 32)))


@cached_call
def _platform(device: Device) -> dict[str, Any]:
    """Return the fields that say where the GPU sits in its rack, such as its slot and tray."""
    info = device.nvml.c_nvmlPlatformInfo_v2_t()
    device.nvml.nvmlDeviceGetPlatformInfo(device.handle, ctypes.byref(info))
    members = "slotNumber", "trayIndex", "hostId", "peerType", "moduleId"
    codes = (_member_bytes(info, member)[0] for member in members)
    guid = int.from_bytes(_member_bytes(info, "ibGuid")[:8], "little")
    # A value that the platform does not know is all ones. An unknown serial number is empty.
    serial = _member_bytes(info, "chassisSerialNumber").partition(b"\0")[0].strip(b"\xff")
    return {
        name: Status.UNSUPPORTED if code == 0xFF else code
        for name, code in zip(_PLATFORM_CODES, codes, strict=True)
    } | {
        "platform_guid": f"0x{guid:016x}" if 0 < guid < 2**64 - 1 else Status.UNSUPPORTED,
        "chassis_serial": text(serial.decode(errors="replace")),
    }


def _most_mig_instances(device: Device) -> int:
    """Return how many MIG instances the GPU can have, or 0 if MIG is off."""
    if not device.nvml.nvmlDeviceGetMigMode(device.handle)[0]:
        return 0
    return int(device.nvml.nvmlDeviceGetMaxMigDeviceCount(device.handle))


def _supports_profiling(device: Device) -> int:
    return int(bool(device.nvml.nvmlGpmQueryDeviceSupport(device.handle).isSupportedDevice))


def _confidential_computing(device: Device) -> int:
    return int(bool(device.nvml.nvmlSystemGetConfComputeState().ccFeature))


def _cuda_version(device: Device) -> int:
    return int(device.nvml.nvmlSystemGetCudaDriverVersion_v2())


def _signed_word(place: int) -> Pick:
    """Return a pick for one 64-bit word of an affinity mask, signed as DCGM reports it."""
    return lambda words: ctypes.c_int64(words[place]).value


def _bar1(member: str) -> tuple[FieldCall, ...]:
    """Return the route to one member of NVML's struct for BAR1 memory."""

    def pick(memory: Any) -> int | Status:
        return getattr(memory, member) if 0 < memory.bar1Total < 2**63 else Status.UNSUPPORTED

    return (FieldCall(getter("BAR1MemoryInfo"), pick),)


_MHZ = above_zero(int)
_WATTS = above_zero(lambda milliwatts: milliwatts / 1000)
_NVLINK5 = _batch(_NVLINK5_IDS, _ALL_LINKS)
_C2C = _batch(_C2C_IDS)
_VIOLATIONS = _batch({"application_clock": 80, "base_clock": 81})
# The checksum is computed from the flash chip, which is slow, so it is read in the background.
_checksum = cached_call(in_background(getter("InforomConfigurationChecksum"), 86400), 3600)

MIG_TABLE: Table = {
    "bar1_total_bytes": _bar1("bar1Total"),
    "bar1_used_bytes": _bar1("bar1Used"),
    "bar1_free_bytes": _bar1("bar1Free"),
}

TABLE: Table = {
    **MIG_TABLE,
    "video_clock_mhz": (FieldCall(getter("ClockInfo", _VIDEO), int),),
    "sm_application_clock_mhz": _setting("ApplicationsClock", _GRAPHICS, to=_MHZ),
    "memory_application_clock_mhz": _setting("ApplicationsClock", _MEMORY, to=_MHZ),
    "sm_max_clock_mhz": _setting("MaxClockInfo", _SM, to=_MHZ),
    "memory_max_clock_mhz": _setting("MaxClockInfo", _MEMORY, to=_MHZ),
    "video_max_clock_mhz": _setting("MaxClockInfo", _VIDEO, to=_MHZ),
    "auto_boost_enabled": _setting("AutoBoostedClocksEnabled", to=itemgetter(0)),
    # This limit cannot be derived from a margin, because the memory has no T.Limit of its own.
    "memory_max_operating_temperature_celsius": _setting(
        "TemperatureThreshold", _MEMORY_MAX, to=celsius
    ),
    "max_operating_temperature_celsius": _temperature_limit(_GPU_MAX, _GPU_MAX_MARGIN),
    "slowdown_temperature_celsius": _temperature_limit(_SLOWDOWN, _SLOWDOWN_MARGIN),
    "shutdown_temperature_celsius": _temperature_limit(_SHUTDOWN, _SHUTDOWN_MARGIN),
    "temperature_margin_celsius": (FieldCall(getter("MarginTemperature"), float),),
    "power_limit_lowest_watts": _setting(
        "PowerManagementLimitConstraints", to=lambda limits: _WATTS(limits[0])
    ),
    "power_limit_highest_watts": _setting(
        "PowerManagementLimitConstraints", to=lambda limits: _WATTS(limits[1])
    ),
    "power_limit_default_watts": _setting("PowerManagementDefaultLimit", to=_WATTS),
    **{
        f"{name}_throttle_seconds": _converted(routes, _seconds)
        for name, routes in _VIOLATIONS.items()
    },
    **{
        f"{name}_throttle_seconds": _converted(
            (FieldCall(cached_call(_slowdown_times, SLOW_SECONDS), itemgetter(name)),), _seconds
        )
        for name in _SLOWDOWNS
    },
    "ecc_enabled": _setting("EccMode", to=itemgetter(0)),
    "ecc_enabled_pending": _setting("EccMode", to=itemgetter(1)),
    **_batch(
        {
            f"ecc_{location}_{kind}": ids[lifetime] + uncorrectable
            for location, ids in _ECC_IDS.items()
            for uncorrectable, lifetime, kind in _ECC_KINDS
        }
    ),
    **{
        f"ecc_{location}_{kind}": _counter("MemoryErrorCounter", uncorrectable, lifetime, number)
        for location, number in _ECC_LOCATIONS.items()
        for uncorrectable, lifetime, kind in _ECC_KINDS
    },
    **{
        f"remap_{level}_spare_banks": _setting("RowRemapperHistogram", to=attrgetter(level))
        for level in ("max", "high", "partial", "low", "none")
    },
    **_batch({"pcie_correctable_errors": 173, "nvlink_ecc_errors": 160}),
    **_NVLINK5,
    **{
        f"nvlink_{kind}_bit_error_percent": _converted(
            _NVLINK5[f"nvlink_{kind}_bit_error_code"], _bit_error_percent
        )
        for kind in ("symbol", "effective")
    },
    **_batch({f"nvlink_fec_bin_{n}_blocks": 235 + n for n in range(16)}, _ALL_LINKS),
    **_C2C,
    "c2c_link_peak_bytes_per_second": _converted(
        _C2C["c2c_link_peak_bytes_per_second"], lambda megabytes: megabytes * 1e6
    ),
    "fabric_cluster_uuid": fabric.routes(_cluster_uuid),
    "fabric_clique_id": fabric.routes(attrgetter("cliqueId")),
    "fabric_health_verdict": (
        FieldCall(fabric.info_call(3), lambda info: info.healthSummary or Status.UNSUPPORTED),
    ),
    **{
        name: (FieldCall(_platform, itemgetter(name)),)
        for name in ("platform_guid", "chassis_serial", *_PLATFORM_CODES)
    },
    "compute_mode": _setting(
        "ComputeMode", to=lambda mode: _DCGM_COMPUTE_MODES.get(mode, Status.UNSUPPORTED)
    ),
    "virtualization_mode": _setting("VirtualizationMode"),
    "confidential_computing_enabled": (FieldCall(cached_call(_confidential_computing), int),),
    "profiling_supported": (FieldCall(cached_call(_supports_profiling), int),),
    "mig_max_instances": (FieldCall(cached_call(_most_mig_instances), int),),
    "nvml_index": _setting("Index"),
    "minor_number": _setting("MinorNumber"),
    "pci_combined_id": _setting("PciInfo", to=lambda pci: above_zero(int)(pci.pciDeviceId)),
    "pci_subsystem_id": _setting("PciInfo", to=lambda pci: above_zero(int)(pci.pciSubSystemId)),
    "cuda_driver_version": (FieldCall(cached_call(_cuda_version), int),),
    "cuda_compute_capability": _setting(
        "CudaComputeCapability", to=lambda version: version[0] << 16 | version[1]
    ),
    "inforom_checksum": (FieldCall(_checksum, int),),
    **{f"cpu_affinity_{n}": _setting("CpuAffinity", 4, to=_signed_word(n)) for n in range(4)},
    **{
        f"memory_affinity_{n}": _setting("MemoryAffinity", 4, _NUMA_NODE_SCOPE, to=_signed_word(n))
        for n in range(4)
    },
}
