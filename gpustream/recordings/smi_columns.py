"""Maps the column headings of nvidia-smi's logs to fields."""

import re
from fractions import Fraction

from gpustream.fields import lookup
from gpustream.recordings.columns import CLOCK, DATE, TIME, Column

_MIB = "mib", Fraction(2**20)
_US = "us", Fraction(1, 10**6)
# Each key lists all the spellings of a heading. Underscores and dots are treated alike.
# fmt: off
_QUERIES = {
    "timestamp time datetime": Column(TIME),
    "index gpu": Column("index"),
    "uuid gpu_uuid": Column("id"),
    "name gpu_name": Column("model"),
    "pci.bus_id gpu_bus_id": Column("pci"),
    "serial gpu_serial": Column("serial"),
    "hostname host": Column("host"),
    "count": Column("node_gpus"),
    "utilization.gpu": Column("gpu_util_percent", "%"),
    "utilization.memory": Column("memory_util_percent", "%"),
    "utilization.encoder": Column("encoder_util_percent", "%"),
    "utilization.decoder": Column("decoder_util_percent", "%"),
    "fan.speed": Column("fan_speed_percent", "%"),
    "memory.total": Column("memory_total_bytes", *_MIB),
    "memory.used": Column("memory_used_bytes", *_MIB),
    "memory.free": Column("memory_free_bytes", *_MIB),
    "memory.reserved": Column("memory_reserved_bytes", *_MIB),
    "power.draw power.draw.average": Column("power_watts", "w"),
    "power.draw.instant": Column("power_instant_watts", "w"),
    "power.limit": Column("power_limit_requested_watts", "w"),
    "enforced.power.limit": Column("power_limit_watts", "w"),
    "temperature.gpu": Column("temperature_celsius", "c"),
    "temperature.memory": Column("memory_temperature_celsius", "c"),
    "clocks.current.sm clocks.sm": Column("sm_clock_mhz", "mhz"),
    "clocks.current.memory clocks.mem": Column("memory_clock_mhz", "mhz"),
    "clocks_event_reasons.active clocks_throttle_reasons.active": Column("clock_event_reasons"),
    "clocks_event_reasons_counters.sw_power_cap clocks_throttle_reasons_counters.sw_power_cap":
        Column("power_throttle_seconds", *_US),
    "clocks_event_reasons_counters.sync_boost clocks_throttle_reasons_counters.sync_boost":
        Column("sync_boost_throttle_seconds", *_US),
    "clocks.current.video clocks.video": Column("video_clock_mhz", "mhz"),
    "clocks.max.sm": Column("sm_max_clock_mhz", "mhz"),
    "clocks.max.memory clocks.max.mem": Column("memory_max_clock_mhz", "mhz"),
    "power.default_limit": Column("power_limit_default_watts", "w"),
    "power.min_limit": Column("power_limit_lowest_watts", "w"),
    "power.max_limit": Column("power_limit_highest_watts", "w"),
    "temperature.gpu.tlimit": Column("temperature_margin_celsius", "c"),
    "ecc.mode.current": Column("ecc_enabled"),
    "pstate": Column("performance_state"),
    "pcie.link.gen.current pcie.link.gen.gpucurrent": Column("pcie_link_generation"),
    "pcie.link.width.current": Column("pcie_link_width"),
    "pcie.link.width.max": Column("pcie_link_max_width"),
    "ecc.errors.corrected.volatile.total": Column("ecc_correctable_errors"),
    "ecc.errors.uncorrected.volatile.total": Column("ecc_uncorrectable_errors"),
    "ecc.errors.corrected.aggregate.total": Column("ecc_correctable_lifetime_errors"),
    "ecc.errors.uncorrected.aggregate.total": Column("ecc_uncorrectable_lifetime_errors"),
    "retired_pages.single_bit_ecc.count retired_pages.sbe": Column("retired_pages_correctable"),
    "retired_pages.double_bit.count retired_pages.dbe": Column("retired_pages_uncorrectable"),
    "retired_pages.pending": Column("page_retirement_pending"),
    "remapped_rows.correctable": Column("remapped_rows_correctable"),
    "remapped_rows.uncorrectable": Column("remapped_rows_uncorrectable"),
    "remapped_rows.pending": Column("row_remap_pending"),
    "remapped_rows.failure": Column("row_remap_failed"),
    "mig.mode.current": Column("mig_enabled"),
    "driver_version": Column("driver_version"),
    "vbios_version": Column("vbios_version"),
    "inforom.img inforom.image": Column("inforom_image_version"),
}
DMON = {
    "date": Column(DATE), "time": Column(CLOCK), "gpu": Column("index"),
    "pwr": Column("power_watts"),
    "gtemp": Column("temperature_celsius"), "temp": Column("temperature_celsius"),
    "mtemp": Column("memory_temperature_celsius"),
    "sm": Column("gpu_util_percent"), "mem": Column("memory_util_percent"),
    "enc": Column("encoder_util_percent"), "dec": Column("decoder_util_percent"),
    "mclk": Column("memory_clock_mhz"), "pclk": Column("sm_clock_mhz"),
    "fb": Column("memory_used_bytes", *_MIB), "bar1": Column("bar1_used_bytes", *_MIB),
    "sbecc": Column("ecc_correctable_errors"), "dbecc": Column("ecc_uncorrectable_errors"),
    "pci": Column("pcie_replays"),
    "rxpci": Column("pcie_rx_bytes_per_second", "", Fraction(2**20)),
    "txpci": Column("pcie_tx_bytes_per_second", "", Fraction(2**20)),
    # These come with --gpm-metrics.
    "gract": Column("graphics_active_percent"), "smutil": Column("sm_active_percent"),
    "smocc": Column("sm_occupancy_percent"), "intutil": Column("integer_active_percent"),
    "mmaact": Column("tensor_active_percent"), "dram": Column("dram_active_percent"),
    "fp64": Column("fp64_active_percent"), "fp32": Column("fp32_active_percent"),
    "fp16": Column("fp16_active_percent"),
    "pcirx": Column("pcie_rx_bytes_per_second", "", Fraction(2**20)),
    "pcitx": Column("pcie_tx_bytes_per_second", "", Fraction(2**20)),
    "nvlrx": Column("nvlink_rx_bytes_per_second", "", Fraction(2**20)),
    "nvltx": Column("nvlink_tx_bytes_per_second", "", Fraction(2**20)),
}
# fmt: on
_LONGEST_HEADING = 200
_UNIT = re.compile(r"\s*[\[(]([^\])]*)[\])]$")


def _plain(name: str) -> str:
    """Return a heading in lower case, with a dot in place of each run of separators."""
    return re.sub(r"[\s._-]+", ".", name.strip().lower())


_BY_NAME = {_plain(name): column for names, column in _QUERIES.items() for name in names.split()}


def find(heading: str) -> Column | None:
    """Return the column that a heading names, or None if it is unknown or in another unit.

    The heading may be nvidia-smi's, with or without its unit, or the name of a gpustream field.
    """
    if len(heading) > _LONGEST_HEADING:  # The search for a unit takes quadratic time.
        return None
    stated, name = _UNIT.search(heading), _UNIT.sub("", heading)
    if column := _BY_NAME.get(_plain(name)):
        has_other_unit = (
            stated and column.unit and re.sub(r"[°\s]", "", stated[1].lower()) != column.unit
        )
        return None if has_other_unit else column
    field = name.strip().lower()
    is_dcgm_field = field.startswith("dcgm_fi_") and not lookup.find(field)
    return Column(field) if lookup.value_type(field) or is_dcgm_field else None
