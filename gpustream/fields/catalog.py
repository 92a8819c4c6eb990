"""Every field, one row each. A name, its unit and its type never change once released."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

Nature = Literal["gauge", "counter", "flag", "mask"]


class Unit(NamedTuple):
    """Another program's unit, and how many of gpustream's it holds."""

    name: str
    size: Fraction


@dataclass(frozen=True)
class Alias:
    """What DCGM or RDC calls a field. `unit` is None where it is the same as gpustream's."""

    program: Literal["DCGM", "RDC"]
    id: int
    names: tuple[str, ...]
    unit: Unit | None


@dataclass(frozen=True)
class Field:
    name: str
    type: type[int] | type[float] | type[str]
    nature: Nature
    set: Literal["always", "default", "errors", "all"]
    """The narrowest set that holds it."""
    description: str
    aliases: tuple[Alias, ...] = ()


def _dcgm(number: int, *names: str, unit: Unit | None = None) -> Alias:
    """The classic name first, then any later spelling."""
    return Alias("DCGM", number, tuple(f"DCGM_FI_DEV_{name}" for name in names), unit)


def _rdc(number: int, name: str, unit: Unit | None = None) -> Alias:
    return Alias("RDC", number, (f"RDC_{name}",), unit)


_MIB = Unit("MiB", Fraction(2**20))
_MILLIJOULES = Unit("mJ", Fraction(1, 1000))
_MILLIDEGREES = Unit("thousandths of a degree", Fraction(1, 1000))
_MICROWATTS = Unit("microwatts", Fraction(1, 10**6))
_HERTZ = Unit("Hz", Fraction(1, 10**6))

# fmt: off
FIELDS = (
    Field("up", int, "flag", "always", "1, or 0 alone when the GPU is lost, hung or unreadable"),

    Field("gpu_util_percent", float, "gauge", "default", "Share of time that any kernel ran",
          (_dcgm(203, "GPU_UTIL", "GPU_UTIL_RATIO"), _rdc(500, "FI_GPU_UTIL"))),
    Field("memory_util_percent", float, "gauge", "default", "Share of time that memory was busy",
          (_dcgm(204, "MEM_COPY_UTIL"), _rdc(505, "FI_GPU_MEMORY_ACTIVITY"))),
    Field("memory_used_bytes", int, "gauge", "default", "Memory in use",
          (_dcgm(252, "FB_USED", unit=_MIB), _rdc(501, "FI_GPU_MEMORY_USAGE"))),
    Field("memory_free_bytes", int, "gauge", "default", "Memory that can still be allocated",
          (_dcgm(251, "FB_FREE", unit=_MIB),)),
    Field("memory_total_bytes", int, "gauge", "default", "Memory installed",
          (_dcgm(250, "FB_TOTAL", unit=_MIB), _rdc(502, "FI_GPU_MEMORY_TOTAL"))),
    Field("power_watts", float, "gauge", "default", "Power draw, often a mean over 1 s",
          (_dcgm(155, "POWER_USAGE", "BOARD_POWER_WATTS"),
           _rdc(300, "FI_POWER_USAGE", _MICROWATTS))),
    Field("power_limit_watts", float, "gauge", "default", "The power limit in force",
          (_dcgm(164, "ENFORCED_POWER_LIMIT", "BOARD_POWER_LIMIT_ENFORCED_WATTS"),)),
    Field("energy_joules", float, "counter", "default", "Energy used since the driver loaded",
          (_dcgm(156, "TOTAL_ENERGY_CONSUMPTION", unit=_MILLIJOULES),)),
    Field("temperature_celsius", float, "gauge", "default", "Core temperature",
          (_dcgm(150, "GPU_TEMP", "GPU_TEMP_CELSIUS"), _rdc(201, "FI_GPU_TEMP", _MILLIDEGREES))),
    Field("memory_temperature_celsius", float, "gauge", "default", "Memory temperature",
          (_dcgm(140, "MEMORY_TEMP", "MEMORY_TEMP_CELSIUS"),
           _rdc(200, "FI_MEMORY_TEMP", _MILLIDEGREES))),
    Field("sm_clock_mhz", int, "gauge", "default", "Clock of the compute units",
          (_dcgm(100, "SM_CLOCK"), _rdc(100, "FI_GPU_CLOCK", _HERTZ))),
    Field("memory_clock_mhz", int, "gauge", "default", "Memory clock",
          (_dcgm(101, "MEM_CLOCK"), _rdc(101, "FI_MEM_CLOCK", _HERTZ))),
    Field("clock_event_reasons", int, "mask", "default", "Why clocks are held down",
          (_dcgm(112, "CLOCK_THROTTLE_REASONS", "CLOCKS_EVENT_REASONS"),)),

    Field("ecc_correctable_errors", int, "counter", "errors",
          "Corrected ECC errors since the driver loaded",
          (_dcgm(310, "ECC_SBE_VOL_TOTAL"), _rdc(600, "FI_ECC_CORRECT_TOTAL"))),
    Field("ecc_uncorrectable_errors", int, "counter", "errors",
          "Uncorrectable ECC errors since the driver loaded",
          (_dcgm(311, "ECC_DBE_VOL_TOTAL"), _rdc(601, "FI_ECC_UNCORRECT_TOTAL"))),
    Field("pcie_replays", int, "counter", "errors", "PCIe packets sent again",
          (_dcgm(202, "PCIE_REPLAY_COUNTER", "PCIE_REPLAY_TOTAL"),
           _rdc(3001, "HEALTH_PCIE_REPLAY_COUNT"))),
    Field("pcie_link_width", int, "gauge", "errors", "PCIe lanes in use",
          (_dcgm(238, "PCIE_LINK_WIDTH"),)),
    Field("pcie_link_max_width", int, "gauge", "errors", "PCIe lanes that could be in use",
          (_dcgm(236, "PCIE_MAX_LINK_WIDTH"),)),
    Field("remapped_rows_correctable", int, "counter", "errors",
          "Memory rows replaced after corrected errors",
          (_dcgm(394, "CORRECTABLE_REMAPPED_ROWS", "ROW_REMAP_CORRECTABLE_TOTAL"),)),
    Field("remapped_rows_uncorrectable", int, "counter", "errors",
          "Memory rows replaced after uncorrectable errors",
          (_dcgm(393, "UNCORRECTABLE_REMAPPED_ROWS", "ROW_REMAP_UNCORRECTABLE_TOTAL"),)),
    Field("row_remap_pending", int, "flag", "errors", "A row replacement waits for a GPU reset",
          (_dcgm(396, "ROW_REMAP_PENDING"),)),
    Field("row_remap_failed", int, "flag", "errors", "A bad row could not be replaced",
          (_dcgm(395, "ROW_REMAP_FAILURE", "ROW_REMAP_FAILED"),)),
    Field("retired_pages", int, "counter", "errors", "Memory pages taken out of use",
          (_rdc(550, "FI_GPU_PAGE_RETRIED"), _rdc(3002, "HEALTH_RETIRED_PAGE_NUM"))),
    Field("nvlink_crc_flit_errors", int, "counter", "errors",
          "NVLink flow-control CRC errors, all links",
          (_dcgm(409, "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", "NVLINK_CRC_FLIT_ERROR_TOTAL"),)),
    Field("nvlink_crc_data_errors", int, "counter", "errors", "NVLink data CRC errors, all links",
          (_dcgm(419, "NVLINK_CRC_DATA_ERROR_COUNT_TOTAL", "NVLINK_CRC_DATA_ERROR_TOTAL"),)),
    Field("nvlink_replay_errors", int, "counter", "errors", "NVLink replays, all links",
          (_dcgm(429, "NVLINK_REPLAY_ERROR_COUNT_TOTAL", "NVLINK_REPLAY_ERROR_TOTAL"),)),
    Field("nvlink_recovery_errors", int, "counter", "errors", "NVLink recoveries, all links",
          (_dcgm(439, "NVLINK_RECOVERY_ERROR_COUNT_TOTAL", "NVLINK_RECOVERY_ERROR_TOTAL"),)),
    Field("nvlink_rx_errors", int, "counter", "errors",
          "NVLink5 packets received with errors, all links",
          (_dcgm(1206, "NVLINK_COUNT_RX_ERRORS", "NVLINK_RX_ERROR_TOTAL"),)),
    Field("nvlink_symbol_errors", int, "counter", "errors", "NVLink5 symbol errors, all links",
          (_dcgm(1214, "NVLINK_COUNT_RX_SYMBOL_ERRORS", "NVLINK_RX_SYMBOL_ERROR_TOTAL"),)),
    Field("nvlink_recoveries_successful", int, "counter", "errors",
          "Times that an NVLink5 link went down and came back",
          (_dcgm(1211, "NVLINK_COUNT_LINK_RECOVERY_SUCCESSFUL_EVENTS",
                 "NVLINK_RECOVERY_SUCCESSFUL_TOTAL"),)),
    Field("nvlink_recoveries_failed", int, "counter", "errors",
          "Times that an NVLink5 link went down and stayed down",
          (_dcgm(1212, "NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS",
                 "NVLINK_RECOVERY_FAILED_TOTAL"),)),
    Field("xgmi_correctable_errors", int, "counter", "errors", "Corrected XGMI link errors",
          (_rdc(614, "FI_ECC_XGMI_WAFL_CE"),)),
    Field("xgmi_uncorrectable_errors", int, "counter", "errors", "Uncorrectable XGMI link errors",
          (_rdc(615, "FI_ECC_XGMI_WAFL_UE"),)),

    Field("power_instant_watts", float, "gauge", "all", "Power draw, not averaged",
          (_dcgm(157, "POWER_USAGE_INSTANT", "BOARD_POWER_RAW_WATTS"),)),
    Field("retired_pages_correctable", int, "counter", "all",
          "Pages retired after repeated corrected errors",
          (_dcgm(390, "RETIRED_SBE", "PAGE_RETIRED_SBE_TOTAL"),)),
    Field("retired_pages_uncorrectable", int, "counter", "all",
          "Pages retired after an uncorrectable error",
          (_dcgm(391, "RETIRED_DBE", "PAGE_RETIRED_DBE_TOTAL"),)),
)
# fmt: on

CATALOG = {field.name: field for field in FIELDS}

SETS = {
    "default": tuple(field.name for field in FIELDS if field.set in ("default", "errors")),
    "errors": tuple(field.name for field in FIELDS if field.set == "errors"),
    "all": tuple(field.name for field in FIELDS if field.set != "always"),
}

# The bits of clock_event_reasons, under the names that dcgm-exporter gives them.
CLOCK_EVENT_BITS = {
    "gpu_idle": 0x1,
    "clocks_setting": 0x2,
    "power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal": 0x20,
    "hw_thermal": 0x40,
    "hw_power_brake": 0x80,
    "display_clocks": 0x100,
}
