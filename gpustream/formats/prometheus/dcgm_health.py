"""Expresses a GPU's alerts as DCGM's health watches, for `DCGM_EXP_GPU_HEALTH_STATUS`."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from gpustream.records import Record, is_fault_of_node

_WATCHES = ("PCIE", "NVLINK", "PMU", "MCU", "MEM", "SM", "INFOROM", "THERMAL", "POWER", "DRIVER")
_ANY_OTHER = "ALL"
_PASS, _WARN, _FAIL = 0, 10, 20
# This gives the watch and DCGM's error code for the first glob that matches an alert's rule.
_MEANINGS = {
    "xid/79": ("PCIE", "FALLEN_OFF_BUS"),
    "gpu_lost": ("PCIE", "FALLEN_OFF_BUS"),
    "pcie_replays": ("PCIE", "PCI_REPLAY_RATE"),
    "pcie_narrow": ("PCIE", "PCIE_WIDTH"),
    "pcie_slow": ("PCIE", "PCIE_GENERATION"),
    "pcie_error": ("PCIE", "UNKNOWN"),
    "aer_fatal": ("PCIE", "UNKNOWN"),
    "link_down": ("NVLINK", "NVLINK_DOWN"),
    "fabric": ("NVLINK", "FABRIC_PROBE_STATE"),
    "nvlink_*": ("NVLINK", "NVLINK_ERROR_THRESHOLD"),
    "xgmi_*": ("NVLINK", "NVLINK_ERROR_THRESHOLD"),
    "xid/74": ("NVLINK", "NVLINK_ERROR_CRITICAL"),
    "sxid": ("NVLINK", "SXID_ERROR"),
    "xid/48": ("MEM", "VOLATILE_DBE_DETECTED"),
    "xid/95": ("MEM", "UNCONTAINED_ERROR"),
    "ecc_storm": ("MEM", "VOLATILE_SBE_DETECTED"),
    "ecc_*": ("MEM", "VOLATILE_DBE_DETECTED"),
    "row_remap_failed": ("MEM", "ROW_REMAP_FAILURE"),
    "row_remap_pending": ("MEM", "PENDING_ROW_REMAP"),
    "repair_pending": ("MEM", "PENDING_PAGE_RETIREMENTS"),
    "retired_pages": ("MEM", "PENDING_PAGE_RETIREMENTS"),
    "bad_pages": ("MEM", "RETIRED_PAGES_LIMIT"),
    "memory_worn": ("MEM", "FAULTY_MEMORY"),
    "inforom_corrupt": ("INFOROM", "CORRUPT_INFOROM"),
    "slowdown": ("THERMAL", "CLOCK_THROTTLE_THERMAL"),
    "overheat": ("THERMAL", "TEMP_VIOLATION"),
    "*_frozen": ("POWER", "POWER_UNREADABLE"),
    "recovery_action": ("DRIVER", "GPU_RECOVERY_RESET"),
    "driver_*": ("DRIVER", "NVML_API"),
    "gpu_missing": (_ANY_OTHER, "DEVICE_COUNT_MISMATCH"),
    "xid": (_ANY_OTHER, "XID_ERROR"),
}


def statuses(
    host: str, gpu: str, is_up: bool, alerts: list[Record]
) -> Iterator[tuple[str, str, int]]:
    """Yield each watch of a GPU, with its error code and its status.

    A fault of the whole node, such as a hung driver, counts for each of its GPUs. Nothing passes on
    a GPU that cannot be read.
    """
    found = dict.fromkeys((*_WATCHES, _ANY_OTHER) if is_up else (), ("OK", _PASS))
    for alert in sorted(alerts, key=lambda alert: alert.rank):
        tags = alert.tags
        is_its_own = gpu in (tags["id"], tags.get("parent")) or tags["entity"] in (
            "node",
            "nvswitch",
        )
        if alert.rank and tags["host"] == host and is_its_own and is_fault_of_node(alert):
            watch, code = _meaning(alert)
            found[watch] = code, _FAIL if tags.get("severity") == "critical" else _WARN
    for watch, (code, status) in found.items():
        yield watch, f"DCGM_FR_{code}", status


def _meaning(alert: Record) -> tuple[str, str]:
    rule = alert.tags.get("rule", "")
    names = rule, f"{rule}/{alert.tags.get('code')}"
    for glob, meaning in _MEANINGS.items():
        if any(fnmatchcase(name, glob) for name in names):
            return meaning
    return _ANY_OTHER, "UNKNOWN"
