"""Lists every field, one row each. A field's name, unit and type never change once released."""

from collections.abc import Iterator

from gpustream.fields import nvidia_details
from gpustream.fields.field import (
    GB_PER_SECOND,
    HERTZ,
    KIB,
    KIB_PER_SECOND,
    MEGABITS_PER_SECOND,
    MIB,
    MICROWATTS,
    MILLIDEGREES,
    MILLIJOULES,
    NANOSECONDS,
    RATIO,
    THOUSAND_KIB_PER_SECOND,
    Alias,
    Field,
    dcgm,
    rdc,
)
from gpustream.records import SLICES

# NVML's profiling (GPM) needs two samples more than 100 ms apart, even if the first was late.
LEAST_PROFILING_INTERVAL = 0.2

_LINK_TRAFFIC_IDS = (*range(440, 446), *range(475, 481), *range(446, 449), *range(494, 497))
# These are AMD's hardware blocks in the order of RDC's ids. The gap is XGMI, whose fields are in
# the set `errors`.
_ECC_BLOCKS = (
    *("sdma", "gfx", "mmhub", "athub", "pcie_bif", "hdp", "", "df", "smn", "sem"),
    *("mp0", "mp1", "fuse", "umc", "mca", "vcn", "jpeg", "ih", "mpio"),
)


def _ecc_by_block() -> Iterator[Field]:
    """Yield the two ECC counters of each of AMD's hardware blocks."""
    kinds = (("correctable", "CE"), ("uncorrectable", "UE"))
    for number, block in enumerate(_ECC_BLOCKS):
        for offset, (kind, short) in enumerate(kinds if block else ()):
            alias = rdc(602 + 2 * number + offset, f"FI_ECC_{block.upper()}_{short}")
            about = f"{kind.title()} errors in AMD's {block.upper()} block"
            yield Field(f"ecc_{block}_{kind}_errors", int, "counter", "all", about, (alias,))


def _activity(name: str, about: str, number: int, old: str, new: str, *more: Alias) -> Field:
    """Make a profiling percentage, from its DCGM id and the old and new forms of DCGM's name."""
    alias = dcgm(number, f"_PROF_{old}", f"_PROF_{new}_RATIO", unit=RATIO)
    return Field(f"{name}_percent", float, "gauge", "profiling", about, (alias, *more), ("mig",))


def _traffic(name: str, about: str, *aliases: Alias) -> Field:
    """Make a profiling field that is measured in bytes per second."""
    return Field(f"{name}_bytes_per_second", float, "gauge", "profiling", about, aliases)


def _throttled(name: str, cause: str, number: int) -> Field:
    """Make the counter of the time that clocks were held down by one cause."""
    alias = dcgm(number, f"{name.upper()}_VIOLATION", unit=NANOSECONDS)
    about = f"Time that clocks were held down by {cause}"
    return Field(f"{name}_throttle_seconds", float, "counter", "all", about, (alias,))


def _text(name: str, about: str, *aliases: Alias) -> Field:
    """Make a field whose value is text."""
    return Field(name, str, "fact", "all", about, aliases)


def _xgmi(first_id: int, way: str) -> tuple[Alias, ...]:
    """Return RDC's aliases for one direction of each of the eight XGMI links."""
    return tuple(rdc(first_id + n, f"FI_XGMI_{n}_{way}_KB", KIB, link=n) for n in range(8))


# fmt: off
FIELDS = (
    Field("up", int, "flag", "always",
          "1 while the GPU can be read; 0, with no other field, if it is lost, hung or unreadable"),

    Field("gpu_util_percent", float, "gauge", "default", "Share of time that any kernel ran",
          (dcgm(203, "GPU_UTIL", "GPU_UTIL_RATIO"), rdc(500, "FI_GPU_UTIL"),
           rdc(508, "FI_GPU_BUSY_PERCENT")), ("partition",)),
    Field("memory_util_percent", float, "gauge", "default", "Share of time that memory was busy",
          (dcgm(204, "MEM_COPY_UTIL"), rdc(505, "FI_GPU_MEMORY_ACTIVITY"))),
    Field("memory_used_bytes", int, "gauge", "default", "Memory in use",
          (dcgm(252, "FB_USED", unit=MIB), rdc(501, "FI_GPU_MEMORY_USAGE")), SLICES),
    Field("memory_free_bytes", int, "gauge", "default", "Memory that can still be allocated",
          (dcgm(251, "FB_FREE", unit=MIB),), SLICES),
    Field("memory_total_bytes", int, "gauge", "default", "Memory installed",
          (dcgm(250, "FB_TOTAL", unit=MIB), rdc(502, "FI_GPU_MEMORY_TOTAL")), SLICES),
    Field("power_watts", float, "gauge", "default", "Power draw, often a mean over 1 s",
          (dcgm(155, "POWER_USAGE", "BOARD_POWER_WATTS"),
           rdc(300, "FI_POWER_USAGE", MICROWATTS))),
    Field("power_limit_watts", float, "gauge", "default", "The power limit in force",
          (dcgm(164, "ENFORCED_POWER_LIMIT", "BOARD_POWER_LIMIT_ENFORCED_WATTS"),)),
    Field("energy_joules", float, "counter", "default", "Energy used since the driver loaded",
          (dcgm(156, "TOTAL_ENERGY_CONSUMPTION", unit=MILLIJOULES),)),
    Field("temperature_celsius", float, "gauge", "default", "Core temperature",
          (dcgm(150, "GPU_TEMP", "GPU_TEMP_CELSIUS"), rdc(201, "FI_GPU_TEMP", MILLIDEGREES))),
    Field("memory_temperature_celsius", float, "gauge", "default", "Memory temperature",
          (dcgm(140, "MEMORY_TEMP", "MEMORY_TEMP_CELSIUS"),
           rdc(200, "FI_MEMORY_TEMP", MILLIDEGREES))),
    Field("sm_clock_mhz", int, "gauge", "default", "Clock of the compute units",
          (dcgm(100, "SM_CLOCK"), rdc(100, "FI_GPU_CLOCK", HERTZ))),
    Field("memory_clock_mhz", int, "gauge", "default", "Memory clock",
          (dcgm(101, "MEM_CLOCK"), rdc(101, "FI_MEM_CLOCK", HERTZ))),
    Field("clock_event_reasons", int, "mask", "default", "Why clocks are held down",
          (dcgm(112, "CLOCK_THROTTLE_REASONS", "CLOCKS_EVENT_REASONS"),)),

    Field("ecc_correctable_errors", int, "counter", "errors",
          "Corrected ECC errors since the driver loaded",
          (dcgm(310, "ECC_SBE_VOL_TOTAL"), rdc(600, "FI_ECC_CORRECT_TOTAL"))),
    Field("ecc_uncorrectable_errors", int, "counter", "errors",
          "Uncorrectable ECC errors since the driver loaded",
          (dcgm(311, "ECC_DBE_VOL_TOTAL"), rdc(601, "FI_ECC_UNCORRECT_TOTAL"))),
    Field("pcie_replays", int, "counter", "errors", "PCIe packets sent again",
          (dcgm(202, "PCIE_REPLAY_COUNTER", "PCIE_REPLAY_TOTAL"),
           rdc(3001, "HEALTH_PCIE_REPLAY_COUNT"))),
    Field("pcie_link_width", int, "gauge", "errors", "PCIe lanes in use",
          (dcgm(238, "PCIE_LINK_WIDTH"),)),
    Field("pcie_link_max_width", int, "gauge", "errors", "PCIe lanes that could be in use",
          (dcgm(236, "PCIE_MAX_LINK_WIDTH"),)),
    Field("pcie_slot_width", int, "gauge", "errors", "PCIe lanes that the GPU's slot offers"),
    Field("pcie_link_generation", int, "gauge", "errors", "PCIe generation in use; lower when idle",
          (dcgm(237, "PCIE_LINK_GEN"),)),
    Field("pcie_link_max_generation", int, "gauge", "errors",
          "The newest PCIe generation that both the GPU and its slot have"),
    Field("remapped_rows_correctable", int, "counter", "errors",
          "Memory rows replaced after corrected errors",
          (dcgm(394, "CORRECTABLE_REMAPPED_ROWS", "ROW_REMAP_CORRECTABLE_TOTAL"),)),
    Field("remapped_rows_uncorrectable", int, "counter", "errors",
          "Memory rows replaced after uncorrectable errors",
          (dcgm(393, "UNCORRECTABLE_REMAPPED_ROWS", "ROW_REMAP_UNCORRECTABLE_TOTAL"),)),
    Field("row_remap_pending", int, "flag", "errors", "A row replacement waits for a GPU reset",
          (dcgm(396, "ROW_REMAP_PENDING"),)),
    Field("row_remap_failed", int, "flag", "errors", "A bad row could not be replaced",
          (dcgm(395, "ROW_REMAP_FAILURE", "ROW_REMAP_FAILED"),)),
    Field("retired_pages", int, "counter", "errors", "Memory pages taken out of use",
          (rdc(550, "FI_GPU_PAGE_RETRIED"), rdc(3002, "HEALTH_RETIRED_PAGE_NUM"))),
    Field("retired_pages_limit", int, "gauge", "errors", "Bad pages at which the driver gives up",
          (rdc(3004, "HEALTH_RETIRED_PAGE_LIMIT"),)),
    Field("page_retirement_pending", int, "flag", "errors", "A bad page waits to be retired",
          (dcgm(392, "RETIRED_PENDING", "PAGE_RETIRED_PENDING"),)),
    Field("channel_repair_pending", int, "flag", "errors",
          "A bad memory channel waits for a GPU reset to be replaced"),
    Field("tpc_repair_pending", int, "flag", "errors",
          "A bad texture processing cluster waits for a GPU reset to be replaced"),
    Field("sram_threshold_exceeded", int, "flag", "errors",
          "Uncorrectable SRAM errors have passed NVIDIA's limit for returning the GPU"),
    Field("memory_unrepairable", int, "flag", "errors",
          "The driver has found bad memory that it cannot repair"),
    Field("inforom_valid", int, "flag", "errors", "The InfoROM has good checksums"),
    Field("recovery_action", int, "fact", "errors",
          "What the driver asks for: 0 nothing, 1 reset, 2 reboot, 3 drain P2P, 4 drain and reset, "
          "5 recover the IMEX domain, 6 bus reset, 7 system reboot",
          (dcgm(1523, "GET_GPU_RECOVERY_ACTION", "GPU_RECOVERY_ACTION"),)),
    Field("mig_enabled", int, "flag", "errors", "MIG mode is on", (dcgm(67, "MIG_MODE"),)),
    Field("persistence_mode", int, "flag", "errors",
          "The driver keeps the GPU initialised while no program uses it"),
    Field("fabric_state", int, "fact", "errors",
          "Joining the NVLink fabric: 1 not started, 2 under way, 3 done, 4 failed, 5 unknown",
          (dcgm(170, "FABRIC_MANAGER_STATUS"),)),
    Field("fabric_health_mask", int, "fact", "errors", "NVML's fabric health, two bits a check",
          (dcgm(174, "FABRIC_HEALTH_MASK"),)),
    Field("interconnect_links_up", int, "gauge", "errors", "NVLink or XGMI links that are up"),
    Field("interconnect_links_down", int, "gauge", "errors",
          "Links that are down, on a GPU that is known to be wired to a fabric"),
    Field("nvlink_crc_flit_errors", int, "counter", "errors",
          "NVLink flow-control CRC errors, all links",
          (dcgm(409, "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", "NVLINK_CRC_FLIT_ERROR_TOTAL"),)),
    Field("nvlink_crc_data_errors", int, "counter", "errors", "NVLink data CRC errors, all links",
          (dcgm(419, "NVLINK_CRC_DATA_ERROR_COUNT_TOTAL", "NVLINK_CRC_DATA_ERROR_TOTAL"),)),
    Field("nvlink_replay_errors", int, "counter", "errors", "NVLink replays, all links",
          (dcgm(429, "NVLINK_REPLAY_ERROR_COUNT_TOTAL", "NVLINK_REPLAY_ERROR_TOTAL"),)),
    Field("nvlink_recovery_errors", int, "counter", "errors", "NVLink recoveries, all links",
          (dcgm(439, "NVLINK_RECOVERY_ERROR_COUNT_TOTAL", "NVLINK_RECOVERY_ERROR_TOTAL"),)),
    Field("nvlink_rx_errors", int, "counter", "errors",
          "NVLink5 packets received with errors, all links",
          (dcgm(1206, "NVLINK_COUNT_RX_ERRORS", "NVLINK_RX_ERROR_TOTAL"),)),
    Field("nvlink_symbol_errors", int, "counter", "errors", "NVLink5 symbol errors, all links",
          (dcgm(1214, "NVLINK_COUNT_RX_SYMBOL_ERRORS", "NVLINK_RX_SYMBOL_ERROR_TOTAL"),)),
    Field("nvlink_recoveries_successful", int, "counter", "errors",
          "Times that an NVLink5 link went down and came back",
          (dcgm(1211, "NVLINK_COUNT_LINK_RECOVERY_SUCCESSFUL_EVENTS",
                 "NVLINK_RECOVERY_SUCCESSFUL_TOTAL"),)),
    Field("nvlink_recoveries_failed", int, "counter", "errors",
          "Times that an NVLink5 link went down and stayed down",
          (dcgm(1212, "NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS",
                 "NVLINK_RECOVERY_FAILED_TOTAL"),)),
    Field("xgmi_correctable_errors", int, "counter", "errors", "Corrected XGMI link errors",
          (rdc(614, "FI_ECC_XGMI_WAFL_CE"),)),
    Field("xgmi_uncorrectable_errors", int, "counter", "errors", "Uncorrectable XGMI link errors",
          (rdc(615, "FI_ECC_XGMI_WAFL_UE"),)),

    _activity("graphics_active", "Share of time that the graphics or compute engine ran",
              1001, "GR_ENGINE_ACTIVE", "GR_ENGINE_UTIL", rdc(805, "FI_PROF_GPU_UTIL_PERCENT")),
    _activity("sm_active", "Share of cycles that an SM had a warp, over all SMs",
              1002, "SM_ACTIVE", "SM_UTIL", rdc(812, "FI_PROF_SM_ACTIVE")),
    _activity("sm_occupancy", "Resident warps, as a share of the most that there could be",
              1003, "SM_OCCUPANCY", "SM_OCCUPANCY", rdc(800, "FI_PROF_OCCUPANCY_PERCENT")),
    _activity("tensor_active", "Share of cycles that any tensor pipe ran",
              1004, "PIPE_TENSOR_ACTIVE", "TENSOR_UTIL", rdc(804, "FI_PROF_TENSOR_ACTIVE_PERCENT")),
    _activity("dram_active", "Share of the memory's bandwidth in use",
              1005, "DRAM_ACTIVE", "DRAM_UTIL"),
    _activity("fp64_active", "Share of cycles that the FP64 pipe ran",
              1006, "PIPE_FP64_ACTIVE", "FP64_UTIL"),
    _activity("fp32_active", "Share of cycles that the FP32 pipe ran",
              1007, "PIPE_FP32_ACTIVE", "FP32_UTIL"),
    _activity("fp16_active", "Share of cycles that the FP16 pipe ran",
              1008, "PIPE_FP16_ACTIVE", "FP16_UTIL"),
    _activity("integer_active", "Share of cycles that the integer pipe ran",
              1016, "PIPE_INT_ACTIVE", "INT_UTIL"),
    _activity("tensor_imma_active", "Share of cycles that the integer tensor pipe ran",
              1013, "PIPE_TENSOR_IMMA_ACTIVE", "IMMA_UTIL"),
    _activity("tensor_hmma_active", "Share of cycles that the half-precision tensor pipe ran",
              1014, "PIPE_TENSOR_HMMA_ACTIVE", "HMMA_UTIL"),
    _activity("tensor_dfma_active", "Share of cycles that the double-precision tensor pipe ran",
              1015, "PIPE_TENSOR_DFMA_ACTIVE", "DFMA_UTIL"),
    _traffic("pcie_tx", "PCIe traffic from the GPU", dcgm(1009, "_PROF_PCIE_TX_BYTES"),
             dcgm(200, "PCIE_TX_THROUGHPUT", unit=KIB_PER_SECOND)),
    _traffic("pcie_rx", "PCIe traffic to the GPU", dcgm(1010, "_PROF_PCIE_RX_BYTES"),
             dcgm(201, "PCIE_RX_THROUGHPUT", unit=KIB_PER_SECOND)),
    _traffic("nvlink_tx", "NVLink traffic from the GPU", dcgm(1011, "_PROF_NVLINK_TX_BYTES")),
    _traffic("nvlink_rx", "NVLink traffic to the GPU", dcgm(1012, "_PROF_NVLINK_RX_BYTES")),

    Field("power_instant_watts", float, "gauge", "all", "Power draw, not averaged",
          (dcgm(157, "POWER_USAGE_INSTANT", "BOARD_POWER_RAW_WATTS"),)),
    Field("retired_pages_correctable", int, "counter", "all",
          "Pages retired after repeated corrected errors",
          (dcgm(390, "RETIRED_SBE", "PAGE_RETIRED_SBE_TOTAL"),)),
    Field("retired_pages_uncorrectable", int, "counter", "all",
          "Pages retired after an uncorrectable error",
          (dcgm(391, "RETIRED_DBE", "PAGE_RETIRED_DBE_TOTAL"),)),
    Field("pending_pages", int, "gauge", "all", "Bad pages that wait to be retired",
          (rdc(3003, "HEALTH_PENDING_PAGE_NUM"),)),
    Field("ras_eeprom_valid", int, "flag", "all", "The table of bad pages has a good checksum",
          (rdc(3005, "HEALTH_EEPROM_CONFIG_VALID"),)),
    Field("ecc_correctable_lifetime_errors", int, "counter", "all", "Corrected ECC errors, ever",
          (dcgm(312, "ECC_SBE_AGG_TOTAL"),)),
    Field("ecc_uncorrectable_lifetime_errors", int, "counter", "all",
          "Uncorrectable ECC errors, ever", (dcgm(313, "ECC_DBE_AGG_TOTAL"),)),
    *_ecc_by_block(),

    Field("memory_reserved_bytes", int, "gauge", "all", "Memory that the driver keeps for itself",
          (dcgm(253, "FB_RESERVED", unit=MIB),), ("mig",)),
    Field("memory_used_percent", float, "gauge", "all", "Share of the unreserved memory in use",
          (dcgm(254, "FB_USED_PERCENT", "FB_USED_RATIO", unit=RATIO),), SLICES),
    Field("memory_peak_bytes_per_second", float, "gauge", "all", "The memory's greatest bandwidth",
          (rdc(506, "FI_GPU_MEMORY_MAX_BANDWIDTH", GB_PER_SECOND),)),
    Field("memory_estimated_bytes_per_second", float, "gauge", "all",
          "The memory's greatest bandwidth times memory_util_percent",
          (rdc(507, "FI_GPU_MEMORY_CUR_BANDWIDTH", GB_PER_SECOND),)),
    Field("encoder_util_percent", float, "gauge", "all", "Share of time that video was encoded",
          (dcgm(206, "ENC_UTIL"), rdc(503, "FI_GPU_MM_ENC_UTIL"))),
    Field("decoder_util_percent", float, "gauge", "all", "Share of time that video was decoded",
          (dcgm(207, "DEC_UTIL"), rdc(504, "FI_GPU_MM_DEC_UTIL"))),
    Field("fan_speed_percent", float, "gauge", "all", "The speed that the fan is set to",
          (dcgm(191, "FAN_SPEED"),)),
    Field("performance_state", int, "fact", "all", "The P-state, from 0 (fastest) to 15",
          (dcgm(190, "PSTATE", "GPU_PSTATE"),)),
    Field("power_limit_requested_watts", float, "gauge", "all", "The power limit that was set",
          (dcgm(160, "POWER_MGMT_LIMIT", "BOARD_POWER_LIMIT_REQUESTED_WATTS"),)),
    Field("slowdown_temperature_celsius", float, "gauge", "all",
          "The temperature_celsius at which the GPU slows down",
          (dcgm(158, "SLOWDOWN_TEMP", "GPU_TEMP_SLOWDOWN_CELSIUS"),)),

    _throttled("power", "the power limit", 240),
    _throttled("thermal", "heat", 241),
    _throttled("sync_boost", "another GPU of its sync boost group", 242),
    _throttled("board_limit", "the board's limit", 243),
    _throttled("low_util", "low utilisation", 244),
    _throttled("reliability", "the reliability limit", 245),
    Field("firmware_ticks", int, "counter", "all", "The clock by which an MI300 counts throttling"),
    Field("power_throttle_ticks", int, "counter", "all", "Firmware ticks at the power limit",
          (rdc(3006, "HEALTH_POWER_THROTTLE_TIME"),)),
    Field("thermal_throttle_ticks", int, "counter", "all", "Firmware ticks at the heat limit",
          (rdc(3007, "HEALTH_THERMAL_THROTTLE_TIME"),)),

    Field("pcie_bytes_per_second", float, "gauge", "all", "PCIe traffic, both ways",
          (rdc(402, "FI_PCIE_BANDWIDTH", MEGABITS_PER_SECOND),)),
    Field("pcie_tx_packets_per_second", float, "gauge", "all", "PCIe packets from the GPU",
          (rdc(400, "FI_PCIE_TX"),)),
    Field("pcie_rx_packets_per_second", float, "gauge", "all", "PCIe packets to the GPU",
          (rdc(401, "FI_PCIE_RX"),)),
    Field("interconnect_tx_bytes", int, "counter", "all", "Data sent over NVLink or XGMI",
          (rdc(717, "FI_XGMI_TOTAL_WRITE_KB", KIB),)),
    Field("interconnect_rx_bytes", int, "counter", "all", "Data received over NVLink or XGMI",
          (rdc(716, "FI_XGMI_TOTAL_READ_KB", KIB),)),
    Field("interconnect_bytes_per_second", float, "gauge", "all",
          "NVLink or XGMI traffic, both ways",
          (dcgm(449, "NVLINK_BANDWIDTH_TOTAL", "NVLINK_THROUGHPUT_TOTAL",
                unit=THOUSAND_KIB_PER_SECOND),)),
    Field("fabric_error_code", int, "fact", "all",
          "How joining the NVLink fabric ended, as a DCGM status; 0 is success",
          (dcgm(171, "FABRIC_MANAGER_ERROR_CODE", "FABRIC_MANAGER_ERROR"),)),

    Field("node_gpus", int, "gauge", "all", "This vendor's GPUs in the node",
          (dcgm(4, "COUNT", "_SYSTEM_GPU_QUANTITY"), rdc(1, "FI_GPU_COUNT"))),
    Field("compute_units", int, "gauge", "all", "AMD's compute units, or a MIG instance's SMs",
          (rdc(7, "FI_NUM_OF_COMPUTE_UNITS"),), SLICES),
    Field("partitions", int, "gauge", "all", "Compute partitions; 1 for a whole GPU",
          (rdc(9, "FI_GPU_PARTITION_COUNT"),)),
    Field("vgpu_licensed", int, "flag", "all", "A vGPU licence is held",
          (dcgm(526, "VGPU_LICENSE_STATUS"),)),
    Field("oam_id", int, "fact", "all", "The module's place on its baseboard",
          (rdc(3, "FI_OAM_ID"),)),
    Field("pci_device_id", int, "fact", "all", "PCI device id", (rdc(4, "FI_DEV_ID"),)),
    Field("pci_revision", int, "fact", "all", "PCI revision", (rdc(5, "FI_REV_ID"),)),
    _text("device_name", "The GPU's model",
          dcgm(50, "NAME", "GPU_NAME"), rdc(2, "FI_DEV_NAME")),
    _text("device_brand", "The brand, such as GeForce or Tesla", dcgm(51, "BRAND", "GPU_BRAND")),
    _text("device_uuid", "The GPU's UUID", dcgm(54, "UUID", "GPU_UUID")),
    _text("pci_address", "The PCI address, as the kernel writes it",
          dcgm(57, "PCI_BUSID", "PCI_BUS_ID")),
    _text("board_serial", "The board's serial number", dcgm(53, "SERIAL", "BOARD_SERIAL")),
    _text("asic_serial", "The chip's serial number", rdc(8, "FI_UUID")),
    _text("gfx_target", "The instruction set, such as gfx942",
          rdc(6, "FI_TARGET_GRAPHICS_VERSION")),
    _text("driver_version", "The kernel driver's version",
          dcgm(1, "_DRIVER_VERSION", "_SYSTEM_DRIVER_VERSION")),
    _text("library_version", "The version of NVML or amdsmi",
          dcgm(2, "_NVML_VERSION", "_SYSTEM_NVML_VERSION")),
    _text("board_part_number", "The board's part number, as a return asks for it"),
    _text("vbios_version", "The video BIOS's version", dcgm(85, "VBIOS_VERSION")),
    _text("inforom_image_version", "The version of the whole InfoROM",
          dcgm(82, "INFOROM_IMAGE_VER", "INFOROM_IMAGE_VERSION")),
    _text("inforom_oem_version", "The version of the InfoROM's OEM object",
          dcgm(56, "OEM_INFOROM_VER", "INFOROM_OEM_VERSION")),
    _text("inforom_ecc_version", "The version of the InfoROM's ECC object",
          dcgm(80, "ECC_INFOROM_VER", "INFOROM_ECC_VERSION")),
    _text("inforom_power_version", "The version of the InfoROM's power object",
          dcgm(81, "POWER_INFOROM_VER", "INFOROM_POWER_VERSION")),

    *nvidia_details.FIELDS,

    Field("switch_temperature_celsius", float, "gauge", "switches", "An NvSwitch's temperature",
          (dcgm(858, "NVSWITCH_TEMPERATURE_CURRENT", "NVSWITCH_TEMP_CELSIUS"),)),
    Field("switch_reset_required", int, "flag", "switches", "The NvSwitch needs a reset",
          (dcgm(864, "NVSWITCH_RESET_REQUIRED"),)),

    Field("link_active", int, "flag", "links", "An NVLink or XGMI link is up"),
    Field("link_tx_bytes", int, "counter", "links", "Data sent over the link", _xgmi(708, "WRITE")),
    Field("link_rx_bytes", int, "counter", "links", "Data received over the link",
          _xgmi(700, "READ")),
    Field("link_bytes_per_second", float, "gauge", "links", "The link's traffic, both ways",
          tuple(dcgm(number, f"NVLINK_BANDWIDTH_L{link}", f"NVLINK_THROUGHPUT_L{link}",
                     unit=THOUSAND_KIB_PER_SECOND, link=link)
                for link, number in enumerate(_LINK_TRAFFIC_IDS))),
    Field("link_crc_errors", int, "counter", "links", "The link's CRC errors",
          (dcgm(497, "NVLINK_ERROR_DL_CRC", "NVLINK_CRC_ERROR_TOTAL", link=0),
           dcgm(787, "NVSWITCH_LINK_CRC_ERRORS", "NVSWITCH_LINK_CRC_ERROR_TOTAL"))),
    Field("link_recovery_errors", int, "counter", "links", "The link's recoveries",
          (dcgm(498, "NVLINK_ERROR_DL_RECOVERY", "NVLINK_RECOVERY_TOTAL", link=0),
           dcgm(785, "NVSWITCH_LINK_RECOVERY_ERRORS", "NVSWITCH_LINK_RECOVERY_ERROR_TOTAL"))),
    Field("link_replay_errors", int, "counter", "links", "The link's replays",
          (dcgm(499, "NVLINK_ERROR_DL_REPLAY", "NVLINK_REPLAY_TOTAL", link=0),
           dcgm(784, "NVSWITCH_LINK_REPLAY_ERRORS", "NVSWITCH_LINK_REPLAY_ERROR_TOTAL"))),
    Field("link_rx_errors", int, "counter", "links", "NVLink5: packets received with errors"),
    Field("link_symbol_errors", int, "counter", "links", "NVLink5: symbol errors"),
    Field("link_recoveries_successful", int, "counter", "links",
          "Times that the NVLink5 link went down and came back"),
    Field("link_recoveries_failed", int, "counter", "links",
          "Times that the NVLink5 link went down and stayed down"),

    Field("process_memory_bytes", int, "gauge", "processes", "GPU memory that a process holds"),
    Field("process_util_percent", float, "gauge", "processes",
          "Share of time that a process's kernels ran"),
    Field("process_memory_util_percent", float, "gauge", "processes",
          "Share of time that a process kept memory busy"),
    Field("process_compute_units", int, "gauge", "processes",
          "Compute units that a process occupies"),
)
# fmt: on

CATALOG = {field.name: field for field in FIELDS}
"""This maps each field's name to the field."""

_NARROW_SETS = {
    "default": ("default", "errors"),
    "all": ("default", "errors", "profiling", "switches", "all"),
} | {name: (name,) for name in ("errors", "profiling", "switches", "links", "processes")}
SETS = {
    name: tuple(field.name for field in FIELDS if field.set in narrow)
    for name, narrow in _NARROW_SETS.items()
}
"""This maps the name of each set, such as `default`, to the names of its fields."""

# These are the bits of clock_event_reasons, under the names that dcgm-exporter gives them.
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
