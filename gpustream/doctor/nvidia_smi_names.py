"""Maps nvidia-smi's names to gpustream's fields, with a function that converts each value."""

import re
from collections.abc import Callable, Mapping
from functools import partial

from gpustream.doctor.tool import quantity
from gpustream.drivers.protocol import pci_address
from gpustream.records import Value

_Convert = Callable[[str], Value | None]


def _unit(name: str, size: float = 1) -> _Convert:
    """Return a converter that multiplies a number in this unit, or with no unit, by `size`."""
    return partial(quantity, units={name: size, "": size})


def _words(meanings: Mapping[str, int]) -> _Convert:
    """Return a converter that looks a word up in `meanings`, ignoring case."""
    return lambda text: meanings.get(text.lower())


def known_text(text: str) -> str | None:
    """Return the text, or None if it is one of the tool's ways of saying that there is no value.

    Errors such as `[Unknown Error]` have brackets in CSV, but not always in XML.
    """
    missing = r"|\[.*\]|N/A|Unknown.*|Not Supported|Insufficient .*|GPU is lost|GPU requires reset"
    return None if re.fullmatch(missing, text) else text


def _hexadecimal(text: str) -> int | None:
    return int(text, 16) if re.fullmatch(r"0x[0-9a-fA-F]+", text) else None


def address(text: str) -> str | None:
    """Return a PCI address in gpustream's form, or None if the text is not an address."""
    return pci_address(text) if re.fullmatch(r"[0-9a-fA-F]+:\w\w:\w\w\.\d", text) else None


def _device_id(text: str) -> int | None:
    """Return the device's half of a PCI id that also holds the vendor's."""
    return (_hexadecimal(text) or 0) >> 16 or None


def _positive(convert: _Convert) -> _Convert:
    """Wrap a converter so that 0 means no value, since the driver gives 0 for an absent sensor."""
    return lambda text: convert(text) or None


_COUNT, _PERCENT, _MHZ, _WATTS = _unit(""), _unit("%"), _unit("MHz"), _unit("W")
_BYTES, _SECONDS, _CELSIUS = _unit("MiB", 2**20), _unit("us", 1e-6), _positive(_unit("C"))
_FLAG = _words({"no": 0, "yes": 1, "disabled": 0, "enabled": 1, "0": 0, "1": 1})
_RECOVERY = _words({"none": 0, "reset": 1, "reboot": 2, "drain p2p": 3, "drain and reset": 4})

_ECC_LOCATIONS = {
    "l1_cache": "l1",
    "l2_cache": "l2",
    "register_file": "register",
    "texture_memory": "texture",
    "dram": "dram",
    "cbu": "cbu",
    "sram": "sram",
}

# This maps each name of --query-gpu to the field that it is compared with.
COLUMNS: dict[str, tuple[str, _Convert]] = {
    "uuid": ("device_uuid", known_text),
    "pci.bus_id": ("pci_address", address),
    "name": ("device_name", known_text),
    "serial": ("board_serial", known_text),
    "count": ("node_gpus", _COUNT),
    "pci.device_id": ("pci_device_id", _device_id),
    "driver_version": ("driver_version", known_text),
    "vbios_version": ("vbios_version", known_text),
    "inforom.img": ("inforom_image_version", known_text),
    "inforom.oem": ("inforom_oem_version", known_text),
    "inforom.ecc": ("inforom_ecc_version", known_text),
    "inforom.pwr": ("inforom_power_version", known_text),
    "utilization.gpu": ("gpu_util_percent", _PERCENT),
    "utilization.memory": ("memory_util_percent", _PERCENT),
    "utilization.encoder": ("encoder_util_percent", _PERCENT),
    "utilization.decoder": ("decoder_util_percent", _PERCENT),
    "memory.total": ("memory_total_bytes", _BYTES),
    "memory.reserved": ("memory_reserved_bytes", _BYTES),
    "memory.used": ("memory_used_bytes", _BYTES),
    "memory.free": ("memory_free_bytes", _BYTES),
    "power.draw": ("power_watts", _WATTS),
    "power.draw.instant": ("power_instant_watts", _WATTS),
    "power.limit": ("power_limit_requested_watts", _positive(_WATTS)),
    "enforced.power.limit": ("power_limit_watts", _positive(_WATTS)),
    "temperature.gpu": ("temperature_celsius", _CELSIUS),
    "temperature.memory": ("memory_temperature_celsius", _CELSIUS),
    "fan.speed": ("fan_speed_percent", _PERCENT),
    "pstate": ("performance_state", _words({f"p{state}": state for state in range(16)})),
    "clocks.current.sm": ("sm_clock_mhz", _MHZ),
    "clocks.current.memory": ("memory_clock_mhz", _MHZ),
    "clocks_event_reasons.active": ("clock_event_reasons", _hexadecimal),
    "clocks_throttle_reasons.active": ("clock_event_reasons", _hexadecimal),
    "clocks_event_reasons_counters.sw_power_cap": ("power_throttle_seconds", _SECONDS),
    "clocks_event_reasons_counters.sync_boost": ("sync_boost_throttle_seconds", _SECONDS),
    "pcie.link.gen.current": ("pcie_link_generation", _positive(_COUNT)),
    "pcie.link.gen.max": ("pcie_link_max_generation", _positive(_COUNT)),
    "pcie.link.width.current": ("pcie_link_width", _positive(_COUNT)),
    "pcie.link.width.max": ("pcie_link_max_width", _positive(_COUNT)),
    "ecc.errors.corrected.volatile.total": ("ecc_correctable_errors", _COUNT),
    "ecc.errors.uncorrected.volatile.total": ("ecc_uncorrectable_errors", _COUNT),
    "ecc.errors.corrected.aggregate.total": ("ecc_correctable_lifetime_errors", _COUNT),
    "ecc.errors.uncorrected.aggregate.total": ("ecc_uncorrectable_lifetime_errors", _COUNT),
    "retired_pages.single_bit_ecc.count": ("retired_pages_correctable", _COUNT),
    "retired_pages.double_bit.count": ("retired_pages_uncorrectable", _COUNT),
    "retired_pages.pending": ("page_retirement_pending", _FLAG),
    "remapped_rows.correctable": ("remapped_rows_correctable", _COUNT),
    "remapped_rows.uncorrectable": ("remapped_rows_uncorrectable", _COUNT),
    "remapped_rows.pending": ("row_remap_pending", _FLAG),
    "remapped_rows.failure": ("row_remap_failed", _FLAG),
    "gpu_recovery_action": ("recovery_action", _RECOVERY),
    "ecc.errors.uncorrected.aggregate.sram.thresholdExceeded": ("sram_threshold_exceeded", _FLAG),
    "inforom.checksum_validation": ("inforom_valid", _words({"valid": 1, "corrupted": 0})),
    "persistence_mode": ("persistence_mode", _FLAG),
    "mig.mode.current": ("mig_enabled", _FLAG),
    "ecc.mode.current": ("ecc_enabled", _FLAG),
    "ecc.mode.pending": ("ecc_enabled_pending", _FLAG),
    "compute_mode": (
        "compute_mode",
        _words({"default": 0, "prohibited": 1, "exclusive_process": 2}),
    ),
    "pci.sub_device_id": ("pci_subsystem_id", _positive(_hexadecimal)),
    "temperature.gpu.tlimit": ("temperature_margin_celsius", _CELSIUS),
    "power.min_limit": ("power_limit_lowest_watts", _positive(_WATTS)),
    "power.max_limit": ("power_limit_highest_watts", _positive(_WATTS)),
    "power.default_limit": ("power_limit_default_watts", _positive(_WATTS)),
    "clocks.current.video": ("video_clock_mhz", _MHZ),
    "clocks.applications.graphics": ("sm_application_clock_mhz", _positive(_MHZ)),
    "clocks.applications.memory": ("memory_application_clock_mhz", _positive(_MHZ)),
    **{
        f"clocks.max.{clock}": (f"{clock}_max_clock_mhz", _positive(_MHZ))
        for clock in ("sm", "memory")
    },
    **{
        f"clocks_event_reasons_counters.{cause}_slowdown": (f"{cause}_throttle_seconds", _SECONDS)
        for cause in ("sw_thermal", "hw_thermal", "hw_power_brake")
    },
    **{
        f"remapped_rows.histogram.{level}": (f"remap_{level}_spare_banks", _COUNT)
        for level in ("max", "high", "partial", "low", "none")
    },
    **{
        f"ecc.errors.{un}corrected.{span}.{place}": (
            f"ecc_{location}_{un}correctable{lifetime}_errors",
            _COUNT,
        )
        for place, location in _ECC_LOCATIONS.items()
        for un in ("", "un")
        for span, lifetime in (("volatile", ""), ("aggregate", "_lifetime"))
    },
}
# These two columns are read together, so they have no converter of their own.
OTHER_COLUMNS = ("fabric.state", "fabric.status")

# This maps each path under a GPU's element in the XML report to its field.
ELEMENTS: dict[str, tuple[str, _Convert]] = {
    "product_brand": ("device_brand", known_text),
    "minor_number": ("minor_number", _COUNT),
    "bar1_memory_usage/total": ("bar1_total_bytes", _positive(_BYTES)),
    "temperature/gpu_temp_max_threshold": ("shutdown_temperature_celsius", _CELSIUS),
    "temperature/gpu_temp_max_gpu_threshold": ("max_operating_temperature_celsius", _CELSIUS),
    "temperature/gpu_temp_max_mem_threshold": (
        "memory_max_operating_temperature_celsius",
        _CELSIUS,
    ),
    "pci/replay_counter": ("pcie_replays", _COUNT),
    "temperature/gpu_temp_slow_threshold": ("slowdown_temperature_celsius", _CELSIUS),
    "ecc_errors/aggregate/sram_threshold_exceeded": ("sram_threshold_exceeded", _FLAG),
    "ecc_errors/channel_repair_pending": ("channel_repair_pending", _FLAG),
    "ecc_errors/tpc_repair_pending": ("tpc_repair_pending", _FLAG),
    "ecc_errors/unrepairable_memory": ("memory_unrepairable", _FLAG),
    "remapped_rows/remapped_row_corr": ("remapped_rows_correctable", _COUNT),
    "remapped_rows/remapped_row_unc": ("remapped_rows_uncorrectable", _COUNT),
    "remapped_rows/remapped_row_pending": ("row_remap_pending", _FLAG),
    "remapped_rows/remapped_row_failure": ("row_remap_failed", _FLAG),
}
# This does the same for the paths under a MIG device's element.
MIG_ELEMENTS: dict[str, tuple[str, _Convert]] = {
    "device_attributes/shared/multiprocessor_count": ("compute_units", _COUNT),
    "fb_memory_usage/total": ("memory_total_bytes", _BYTES),
    "fb_memory_usage/used": ("memory_used_bytes", _BYTES),
    "fb_memory_usage/free": ("memory_free_bytes", _BYTES),
}
# Each of these is two bits of fabric_health_mask, in this order.
FABRIC_HEALTH = (
    "bandwidth",
    "route_recovery_in_progress",
    "route_unhealthy",
    "access_timeout_recovery",
)
FABRIC_VERDICTS = {"true": 1, "degraded": 1, "false": 2, "full": 2}

# This maps each label of `nvlink` to the link's field, and to the GPU's field that sums its links.
LINK_COUNTERS: dict[str, tuple[str | None, str]] = {
    "replay errors": ("link_replay_errors", "nvlink_replay_errors"),
    "recovery errors": ("link_recovery_errors", "nvlink_recovery_errors"),
    "crc errors": ("link_crc_errors", "nvlink_crc_flit_errors"),
    "rx errors": ("link_rx_errors", "nvlink_rx_errors"),
    "symbol errors": ("link_symbol_errors", "nvlink_symbol_errors"),
    "link recovery successful events": (
        "link_recoveries_successful",
        "nvlink_recoveries_successful",
    ),
    "link recovery failed events": ("link_recoveries_failed", "nvlink_recoveries_failed"),
    "malformed packet errors": (None, "nvlink_malformed_packets"),
    "buffer overrun errors": (None, "nvlink_overrun_packets"),
    "rx remote errors": (None, "nvlink_remote_errors"),
    "rx general errors": (None, "nvlink_header_errors"),
    "local link integrity errors": (None, "nvlink_integrity_errors"),
    "tx discards": (None, "nvlink_tx_discards"),
    "total link recovery events": (None, "nvlink_recoveries"),
    "effective errors": (None, "nvlink_effective_errors"),
    "data tx": ("link_tx_bytes", "interconnect_tx_bytes"),
    "data rx": ("link_rx_bytes", "interconnect_rx_bytes"),
}
