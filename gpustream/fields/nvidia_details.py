"""Lists the detailed fields of an NVIDIA GPU that dcgm-exporter's counters files often ask for.

Each row names the DCGM field that it equals. Those names are not aliases in a pipeline, because a
`dcgm` source passes them through unchanged, in DCGM's units. So the catalog takes the rows without
the names, and `equivalents` keeps the names for the counters files.
"""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from gpustream.fields.field import MIB, NANOSECONDS, RATIO, Field, Unit, dcgm

# Each row is a place in the GPU where errors are counted. It has DCGM's abbreviation, and DCGM's
# ids for the corrected errors since the driver loaded and over the GPU's life. The ids for
# uncorrectable errors are one higher.
_ECC_LOCATIONS = (
    ("l1", "the L1 cache", "L1", 314, 324),
    ("l2", "the L2 cache", "L2", 316, 326),
    ("dram", "device memory", "DEV", 318, 328),
    ("register", "the register file", "REG", 320, 330),
    ("texture", "texture memory", "TEX", 322, 332),
    ("shared", "shared memory", "SHM", 334, 338),
    ("cbu", "the convergence barrier unit", "CBU", 336, 340),
    ("sram", "SRAM", "SRM", 342, 344),
)


def _ecc_by_location() -> Iterator[Field]:
    """Yield the four ECC counters of each place in the GPU."""
    for location, where, short, volatile_id, aggregate_id in _ECC_LOCATIONS:
        for offset, (kind, bits) in enumerate((("correctable", "SBE"), ("uncorrectable", "DBE"))):
            name, about = f"ecc_{location}_{kind}", f"{kind.title()} errors in {where}"
            yield _count(f"{name}_errors", about, volatile_id + offset, f"ECC_{bits}_VOL_{short}")
            yield _count(
                f"{name}_lifetime_errors",
                f"{about}, ever",
                aggregate_id + offset,
                f"ECC_{bits}_AGG_{short}",
            )


def _count(name: str, about: str, number: int, *names: str) -> Field:
    """Make an integer counter, with its DCGM id and names."""
    return Field(name, int, "counter", "all", about, (dcgm(number, *names),))


def _gauge(name: str, about: str, number: int, *names: str) -> Field:
    """Make a gauge, with its DCGM id and names. Only watts and degrees have fractions."""
    kind = float if name.endswith(("_watts", "_celsius")) else int
    return Field(name, kind, "gauge", "all", about, (dcgm(number, *names),))


def _flag(name: str, about: str, number: int, *names: str) -> Field:
    """Make a field that is 0 or 1, with its DCGM id and names."""
    return Field(name, int, "flag", "all", about, (dcgm(number, *names),))


def _code(name: str, about: str, number: int, *names: str) -> Field:
    """Make a field whose number is a code or an id, with its DCGM id and names."""
    return Field(name, int, "fact", "all", about, (dcgm(number, *names),))


def _text(name: str, about: str, number: int, *names: str) -> Field:
    """Make a field whose value is text, with its DCGM id and names."""
    return Field(name, str, "fact", "all", about, (dcgm(number, *names),))


def _bar1(part: str, about: str, number: int) -> Field:
    """Make the gauge for the total, used or free part of the BAR1 window."""
    alias = dcgm(number, f"BAR1_{part.upper()}", unit=MIB)
    return Field(f"bar1_{part}_bytes", int, "gauge", "all", about, (alias,), ("mig",))


def _throttled(name: str, about: str, number: int, dcgm_name: str) -> Field:
    """Make a counter of the time that clocks were held down, with its DCGM id and name."""
    alias = dcgm(number, dcgm_name, unit=NANOSECONDS)
    return Field(f"{name}_throttle_seconds", float, "counter", "all", about, (alias,))


def _bit_errors(kind: str, about: str, number: int) -> tuple[Field, Field]:
    """Make the two fields of an NVLink5 bit error rate: as a percentage, and as NVML packs it."""
    old, new = f"NVLINK_COUNT_{kind.upper()}_BER", f"NVLINK_{kind.upper()}_BER"
    share = dcgm(number + 1, f"{old}_FLOAT", f"{new}_RATIO", unit=RATIO)
    return (
        Field(f"nvlink_{kind}_bit_error_percent", float, "gauge", "all", about, (share,)),
        _code(
            f"nvlink_{kind}_bit_error_code",
            f"NVLink5's {kind} bit error rate, as NVML packs it",
            number,
            old,
            f"{new}_RAW",
        ),
    )


_SPARE_ROWS = {"max": "all", "high": "most", "partial": "some", "low": "few", "none": "none"}

# fmt: off
ROWS = (
    _bar1("total", "The window through which the host and other devices reach the memory", 90),
    _bar1("used", "The part of the BAR1 window that is mapped", 92),
    _bar1("free", "The part of the BAR1 window that is not mapped", 93),

    _gauge("video_clock_mhz", "Clock of the video engines", 102, "VIDEO_CLOCK"),
    _gauge("sm_application_clock_mhz", "The SM clock that applications are set to run at",
           110, "APP_SM_CLOCK"),
    _gauge("memory_application_clock_mhz", "The memory clock that applications are set to run at",
           111, "APP_MEM_CLOCK"),
    _gauge("sm_max_clock_mhz", "The highest SM clock", 113, "MAX_SM_CLOCK"),
    _gauge("memory_max_clock_mhz", "The highest memory clock", 114, "MAX_MEM_CLOCK"),
    _gauge("video_max_clock_mhz", "The highest video clock", 115, "MAX_VIDEO_CLOCK"),
    _flag("auto_boost_enabled", "Clocks may rise above the application clocks",
          120, "AUTOBOOST", "CLOCKS_AUTOBOOST_MODE"),

    _gauge("memory_max_operating_temperature_celsius", "The memory's highest working temperature",
           151, "MEM_MAX_OP_TEMP", "MEMORY_MAX_OP_TEMP_CELSIUS"),
    _gauge("max_operating_temperature_celsius", "The core's highest working temperature",
           152, "GPU_MAX_OP_TEMP", "GPU_MAX_OP_TEMP_CELSIUS"),
    _gauge("temperature_margin_celsius", "Degrees left before the nearest limit: T.Limit",
           153, "GPU_TEMP_LIMIT", "GPU_TEMP_MARGIN_CELSIUS"),
    _gauge("shutdown_temperature_celsius", "The temperature_celsius at which the GPU shuts down",
           159, "SHUTDOWN_TEMP", "GPU_TEMP_SHUTDOWN_CELSIUS"),
    _gauge("power_limit_lowest_watts", "The lowest power limit that can be set",
           161, "POWER_MGMT_LIMIT_MIN", "BOARD_POWER_LIMIT_MIN_WATTS"),
    _gauge("power_limit_highest_watts", "The highest power limit that can be set",
           162, "POWER_MGMT_LIMIT_MAX", "BOARD_POWER_LIMIT_MAX_WATTS"),
    _gauge("power_limit_default_watts", "The power limit that the GPU starts with",
           163, "POWER_MGMT_LIMIT_DEF", "BOARD_POWER_LIMIT_DEFAULT_WATTS"),

    _throttled("application_clock", "Time that clocks were below the application clocks",
               246, "TOTAL_APP_CLOCKS_VIOLATION"),
    _throttled("base_clock", "Time that clocks were below the base clocks",
               247, "TOTAL_BASE_CLOCKS_VIOLATION"),
    _throttled("sw_thermal", "Time that the driver held clocks down for heat",
               1422, "CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN_NS"),
    _throttled("hw_thermal", "Time that the hardware cut clocks for heat",
               1423, "CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN_NS"),
    _throttled("hw_power_brake", "Time that the power supply's brake cut clocks",
               1424, "CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN_NS"),

    _flag("ecc_enabled", "ECC is on", 300, "ECC_CURRENT", "ECC_MODE"),
    _flag("ecc_enabled_pending", "ECC will be on after the next reset", 301, "ECC_PENDING"),
    *_ecc_by_location(),
    *(
        _gauge(f"remap_{level}_spare_banks", f"Memory banks with {left} of their spares left",
               number, f"BANKS_REMAP_ROWS_AVAIL_{level.upper()}",
               f"BANK_REMAP_AVAIL_{level.upper()}")
        for number, (level, left) in enumerate(_SPARE_ROWS.items(), start=385)
    ),
    _count("pcie_correctable_errors", "Corrected PCIe errors",
           1501, "PCIE_COUNT_CORRECTABLE_ERRORS", "PCIE_CORRECTABLE_ERROR_TOTAL"),

    _count("nvlink_ecc_errors", "NVLink ECC errors, all links",
           1220, "NVLINK_ECC_DATA_ERROR_COUNT_TOTAL", "NVLINK_ECC_ERROR_TOTAL"),
    _count("nvlink_tx_packets", "NVLink5 packets sent, all links",
           1200, "NVLINK_COUNT_TX_PACKETS", "NVLINK_TX_PACKET_TOTAL"),
    _count("nvlink_rx_packets", "NVLink5 packets received, all links",
           1202, "NVLINK_COUNT_RX_PACKETS", "NVLINK_RX_PACKET_TOTAL"),
    _count("nvlink_malformed_packets", "NVLink5 packets that came malformed",
           1204, "NVLINK_COUNT_RX_MALFORMED_PACKET_ERRORS", "NVLINK_RX_PACKET_MALFORMED_TOTAL"),
    _count("nvlink_overrun_packets", "NVLink5 packets dropped because a buffer was full",
           1205, "NVLINK_COUNT_RX_BUFFER_OVERRUN_ERRORS", "NVLINK_RX_PACKET_DROPPED_TOTAL"),
    _count("nvlink_remote_errors", "NVLink5 packets that came marked as bad",
           1207, "NVLINK_COUNT_RX_REMOTE_ERRORS", "NVLINK_RX_REMOTE_ERROR_TOTAL"),
    _count("nvlink_header_errors", "NVLink5 packets whose header did not match",
           1208, "NVLINK_COUNT_RX_GENERAL_ERRORS", "NVLINK_RX_GENERAL_ERROR_TOTAL"),
    _count("nvlink_integrity_errors", "Times that an NVLink5 link had too many local errors",
           1209, "NVLINK_COUNT_LOCAL_LINK_INTEGRITY_ERRORS", "NVLINK_INTEGRITY_ERROR_TOTAL"),
    _count("nvlink_tx_discards", "NVLink5 packets discarded before they were sent",
           1210, "NVLINK_COUNT_TX_DISCARDS"),
    _count("nvlink_recoveries", "Times that an NVLink5 link went down, with either outcome",
           1213, "NVLINK_COUNT_LINK_RECOVERY_EVENTS", "NVLINK_RECOVERY_EVENT_TOTAL"),
    _count("nvlink_effective_errors", "NVLink5 errors that error correction left",
           1219, "NVLINK_COUNT_EFFECTIVE_ERRORS", "NVLINK_EFFECTIVE_ERROR_TOTAL"),
    *_bit_errors("symbol", "NVLink5's bit error rate, by its symbol errors", 1215),
    *_bit_errors("effective", "NVLink5's bit error rate after error correction", 1217),
    *(
        _count(f"nvlink_fec_bin_{n}_blocks", f"NVLink5 blocks with {n} of their symbols corrected",
               1404 + n, f"NVLINK_COUNT_FEC_HISTORY_{n}")
        for n in range(16)
    ),

    _gauge("c2c_links", "Links to a Grace CPU", 285, "C2C_LINK_COUNT", "C2C_LINK_QUANTITY"),
    _flag("c2c_link_active", "The first link to a Grace CPU is up", 286, "C2C_LINK_STATUS"),
    Field("c2c_link_peak_bytes_per_second", float, "gauge", "all",
          "The greatest bandwidth of a link to a Grace CPU",
          (dcgm(287, "C2C_MAX_BANDWIDTH", unit=Unit("MB/s", Fraction(10**6))),)),
    _flag("c2c_link_low_power", "The link to a Grace CPU is in its low power state",
          1403, "C2C_LINK_POWER_STATE"),
    _count("c2c_crc_errors", "CRC errors on the link to a Grace CPU", 1400, "C2C_LINK_ERROR_INTR"),
    _count("c2c_replays", "Replays on the link to a Grace CPU", 1401, "C2C_LINK_ERROR_REPLAY"),
    _count("c2c_repeated_replays", "Back-to-back replays on the link to a Grace CPU",
           1402, "C2C_LINK_ERROR_REPLAY_B2B"),

    _text("fabric_cluster_uuid", "The NVLink domain that the GPU is in",
          172, "FABRIC_CLUSTER_UUID"),
    _code("fabric_clique_id", "The GPU's partition of its NVLink domain",
          173, "FABRIC_CLIQUE_ID"),
    _code("fabric_health_verdict", "The fabric is 1 healthy, 2 unhealthy, 3 of limited capacity",
          175, "FABRIC_HEALTH_SUMMARY"),
    _text("platform_guid", "The GPU's InfiniBand GUID in an NVL rack",
          571, "PLATFORM_INFINIBAND_GUID"),
    _text("chassis_serial", "The rack's serial number", 572, "PLATFORM_CHASSIS_SERIAL_NUMBER"),
    _code("chassis_slot", "The tray's slot, counting switch trays too",
          573, "PLATFORM_CHASSIS_SLOT_NUMBER"),
    _code("tray_index", "The tray's place among the compute trays", 574, "PLATFORM_TRAY_INDEX"),
    _code("tray_host_id", "The node's place in its tray", 575, "PLATFORM_HOST_ID"),
    _code("nvlink_peer_type", "What the platform's NVLinks lead to", 576, "PLATFORM_PEER_TYPE"),
    _code("module_id", "The GPU's place in its node", 577, "PLATFORM_MODULE_ID"),

    _code("compute_mode", "Who may compute: 0 any process, 1 none, 2 one process at a time",
          65, "COMPUTE_MODE", "GPU_COMPUTE_MODE"),
    _code("virtualization_mode",
          "0 none, 1 passed through, 2 a vGPU, 3 the host of vGPUs, 4 the host of vSGA",
          500, "VIRTUAL_MODE", "GPU_VIRTUAL_MODE"),
    _flag("confidential_computing_enabled", "Confidential computing is on", 74, "CC_MODE"),
    _flag("profiling_supported", "NVML can give the profiling fields", 94, "GPM_SUPPORT"),
    _gauge("mig_max_instances", "The most MIG instances there can be; 0 with MIG off",
           69, "MIG_MAX_SLICES"),
    _code("nvml_index", "The GPU's index in NVML", 52, "NVML_INDEX"),
    _code("minor_number", "The N of /dev/nvidiaN", 55, "MINOR_NUMBER", "GPU_MINOR_NUMBER"),
    _code("pci_combined_id", "The PCI device id times 65536, plus the vendor's",
          58, "PCI_COMBINED_ID"),
    _code("pci_subsystem_id", "The PCI subsystem's device id times 65536, plus its vendor's",
          59, "PCI_SUBSYS_ID"),
    _code("cuda_driver_version", "The newest CUDA that the driver runs: 12080 is 12.8",
          5, "_CUDA_DRIVER_VERSION"),
    _code("cuda_compute_capability", "Compute capability: major times 65536, plus minor",
          63, "CUDA_COMPUTE_CAPABILITY", "_CUDA_GPU_COMPUTE_CAPABILITY"),
    _code("inforom_checksum", "The checksum of the InfoROM's settings",
          83, "INFOROM_CONFIG_CHECK", "INFOROM_CHECKSUM"),
    *(
        _code(f"cpu_affinity_{n}", f"A signed mask of the nearest CPUs, from CPU {64 * n}",
              70 + n, f"CPU_AFFINITY_{n}")
        for n in range(4)
    ),
    *(
        _code(f"memory_affinity_{n}", f"A signed mask of the nearest NUMA nodes, from {64 * n}",
              86 + n, f"MEM_AFFINITY_{n}", f"MEMORY_AFFINITY_{n}")
        for n in range(4)
    ),
)
"""These are the fields with their DCGM names, for `equivalents`."""
# fmt: on

FIELDS = tuple(replace(row, aliases=()) for row in ROWS)
"""These are the same fields without their DCGM names, for the catalog."""
