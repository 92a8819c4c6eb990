"""Says whether the evidence makes a GPU a candidate for return, and what a return needs.

Only the vendor's own diagnostic decides a return, so nothing here is a verdict.
"""

from collections import Counter
from collections.abc import Mapping

from gpustream.records import Record, Value, is_firing

_FLAGS = {
    "row_remap_failed": "A bad memory row could not be remapped.",
    "sram_threshold_exceeded": "The GPU says that its SRAM errors have passed NVIDIA's threshold.",
    "memory_unrepairable": "The GPU says that it has memory which cannot be repaired.",
}
_REPEATS = 3
_STEPS = {
    "nvidia": [
        "Run nvidia-bug-report.sh as root, before a reboot if you still can.",
        "Run NVIDIA's Field Diagnostic, which your system's vendor provides. It decides the "
        "return.",
        "Show that the system is not the cause, as by moving the GPU to see whether the fault "
        "follows.",
        "Say what was seen, when, how often, on how many machines, and what had changed.",
        "Send all this, with the serial number, to your system's vendor.",
    ],
    "amd": [
        "From the BMC, save the Redfish event of the first failure, and its CPER record.",
        "Save the output of amd-smi static, amd-smi metric, amd-smi bad-pages and dmesg.",
        "For a PCIe fault, also save the AER log and the BMC's event log.",
        "For an HBM error, first run the workload again, and AGFHC's recipe all_lvl4.",
        "Send all this, with the serial number, to your system's vendor.",
    ],
}


def grounds(values: Mapping[str, Value], history: list[Record]) -> list[str]:
    """Return what makes a GPU a candidate, given its last values and its alerts."""
    found = [text for name, text in _FLAGS.items() if values.get(name) == 1]
    pages, limit = values.get("retired_pages"), values.get("retired_pages_limit")
    if isinstance(pages, int) and isinstance(limit, int) and 0 < limit <= pages:
        found.append(f"It has retired {pages} pages of memory, which is its limit.")
    firings = [alert for alert in history if is_firing(alert)]
    messages = (
        a.values.get("message") for a in firings if a.values.get("action") == "contact_support"
    )
    found += (
        f"An alert has advised contacting the vendor: {message}."
        for message in dict.fromkeys(messages)
    )
    critical = (alert.tags for alert in firings if alert.tags.get("severity") == "critical")
    kinds = Counter(" ".join(filter(None, map(tags.get, ("rule", "code")))) for tags in critical)
    return found + [
        f"The critical alert {kind} has fired {count} times."
        for kind, count in kinds.items()
        if count >= _REPEATS
    ]


def steps(vendor: str) -> list[str]:
    """Return what this vendor's return process asks for next."""
    return _STEPS.get(vendor, [])
