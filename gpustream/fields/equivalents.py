"""Lists further DCGM fields that gpustream can supply from its own fields, with no host engine.

These names are not aliases in a pipeline, because a `dcgm` source passes them through with DCGM's
name and unit. They are used to read dcgm-exporter's counters files, and the recordings of DCGM's
tools.
"""

from collections.abc import Iterator

from gpustream.fields import nvidia_details
from gpustream.fields.catalog import CATALOG
from gpustream.fields.field import HERTZ, NANOSECONDS, RATIO, Alias, Field, dcgm

NO_ID = 0
"""This stands in for the id of a DCGM field that is only ever looked up by its name."""
_MOST_LINKS = 18

# DCGM 4.7 added fields in base units, and dcgm-exporter 4.9 serves those by default.
# fmt: off
_IN_BASE_UNITS = {
    "FB_CAPACITY_BYTES": "memory_total_bytes", "FB_USED_BYTES": "memory_used_bytes",
    "FB_FREE_BYTES": "memory_free_bytes", "FB_RESERVED_BYTES": "memory_reserved_bytes",
    "BAR1_CAPACITY_BYTES": "bar1_total_bytes", "BAR1_USED_BYTES": "bar1_used_bytes",
    "BAR1_FREE_BYTES": "bar1_free_bytes",
    "SM_CLOCK_HERTZ": "sm_clock_mhz", "MEMORY_CLOCK_HERTZ": "memory_clock_mhz",
    "VIDEO_CLOCK_HERTZ": "video_clock_mhz", "SM_APP_CLOCK_HERTZ": "sm_application_clock_mhz",
    "MEMORY_APP_CLOCK_HERTZ": "memory_application_clock_mhz",
    "SM_MAX_CLOCK_HERTZ": "sm_max_clock_mhz", "MEMORY_MAX_CLOCK_HERTZ": "memory_max_clock_mhz",
    "VIDEO_MAX_CLOCK_HERTZ": "video_max_clock_mhz",
    "GPU_ENERGY_JOULES_TOTAL": "energy_joules", "FAN_SPEED_RATIO": "fan_speed_percent",
    "MEMORY_UTIL_RATIO": "memory_util_percent", "ENC_UTIL_RATIO": "encoder_util_percent",
    "DEC_UTIL_RATIO": "decoder_util_percent",
    "NVLINK_THROUGHPUT_BYTES_PER_SECOND": "interconnect_bytes_per_second",
}
# fmt: on
HEALTH_FIELDS = {
    "persistence_mode": dcgm(66, "PERSISTENCE_MODE", "GPU_PERSISTENCE_MODE"),
    "inforom_valid": dcgm(84, "INFOROM_CONFIG_VALID", "INFOROM_VALID"),
    "pcie_link_max_generation": dcgm(235, "PCIE_MAX_LINK_GEN"),
    "sram_threshold_exceeded": dcgm(346, "THRESHOLD_SRM", "SRAM_EXCEEDED"),
    "memory_unrepairable": dcgm(1507, "MEMORY_UNREPAIRABLE_FLAG", "MEMORY_UNREPAIRABLE"),
}
"""The default rules need these fields, so a `dcgm` source also gives them gpustream's names."""
UTIL_RATIO = dcgm(NO_ID, "GPU_UTIL_RATIO", unit=RATIO)
"""In DCGM 4.7 this name means a ratio. In 4.6, and so in the catalog, it means a percentage."""


def _base_unit_aliases() -> Iterator[tuple[str, Alias]]:
    """Yield gpustream's name and DCGM's alias for each field that DCGM 4.7 added in base units."""
    for name, field_name in _IN_BASE_UNITS.items():
        unit = {"HERTZ": HERTZ, "RATIO": RATIO}.get(name.rpartition("_")[2])
        yield field_name, dcgm(NO_ID, name, unit=unit)


def _other_aliases() -> Iterator[tuple[str, Alias]]:
    """Yield gpustream's name and DCGM's alias for each of the remaining equivalents."""
    yield from ((row.name, row.aliases[0]) for row in nvidia_details.ROWS)
    yield from HEALTH_FIELDS.items()
    # NVML answers these from the counters that it has for the two older violation times.
    reason = "CLOCKS_EVENT_REASON"
    yield "power_throttle_seconds", dcgm(1420, f"{reason}_SW_POWER_CAP_NS", unit=NANOSECONDS)
    yield "sync_boost_throttle_seconds", dcgm(1421, f"{reason}_SYNC_BOOST_NS", unit=NANOSECONDS)
    yield "interconnect_tx_bytes", dcgm(1201, "NVLINK_COUNT_TX_BYTES", "NVLINK_TX_BYTES_TOTAL")
    yield "interconnect_rx_bytes", dcgm(1203, "NVLINK_COUNT_RX_BYTES", "NVLINK_RX_BYTES_TOTAL")
    for field_name, kind in (("crc", "CRC_FLIT"), ("replay", "REPLAY"), ("recovery", "RECOVERY")):
        for link in range(_MOST_LINKS):
            names = f"NVLINK_{kind}_ERROR_COUNT_L{link}", f"NVLINK_{kind}_ERROR_L{link}_TOTAL"
            yield f"link_{field_name}_errors", dcgm(NO_ID, *names, link=link)


def _by_name(aliases: Iterator[tuple[str, Alias]]) -> dict[str, tuple[Field, Alias]]:
    """Index fields with their aliases by each DCGM name, in lower case, and by DCGM id."""
    return {
        name.lower(): (CATALOG[field_name], alias)
        for field_name, alias in aliases
        for name in (*alias.names, *([str(alias.id)] if alias.id != NO_ID else []))
    }


BASE_UNITS = _by_name(_base_unit_aliases())
"""This holds the fields that DCGM 4.7 added, by their names in lower case."""
_ALL = BASE_UNITS | _by_name(_other_aliases())


def find(name: str | int) -> tuple[Field, Alias] | None:
    """Return the field that has the value of this DCGM name or id, with DCGM's alias for it."""
    return _ALL.get(str(name).strip().lower())


def of(field: Field) -> tuple[Alias, ...]:
    """Return the DCGM fields that this module lists as equivalent to one of gpustream's."""
    return tuple(dict.fromkeys(alias for match, alias in _ALL.values() if match is field))


def names() -> list[str]:
    """Return the names of all the DCGM fields that this module lists."""
    return [name.upper() for name in _ALL if not name.isdecimal()]
