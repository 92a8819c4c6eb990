"""Holds the function of each default rule that has one in place of a limit.

Each is named after its rule, and returns what is wrong with the GPU, or None.
"""

from gpustream.alerts.conditions.diagnosis import Diagnosis, Evidence
from gpustream.faults.recovery import recovery_meaning
from gpustream.records import Action, Severity

# A state that no start-up passes through still waits this long, so that an Xid, which says more,
# can come first. The driver reads these states every 5 s, so this is also a second reading.
_SHORT_WAIT_SECONDS = 10.0

_NOT_STARTED, _IN_PROGRESS, _JOINED, _FAILED = 1, 2, 3, 4
# Each row is one part of nvml.h's fabric health mask. It has the part's first bit, its width, the
# values that mean a fault, and what that fault is.
_FABRIC_VERDICTS: tuple[tuple[int, int, range, str, Severity], ...] = (
    (4, 2, range(1, 2), "a route through the NVLink fabric has failed", "critical"),
    (8, 4, range(2, 16), "the NVLink fabric is configured wrongly for this GPU", "critical"),
    (0, 2, range(1, 2), "the NVLink fabric gives this GPU less than its bandwidth", "warning"),
    (2, 2, range(1, 2), "the NVLink fabric is recovering a route", "warning"),
    (6, 2, range(1, 2), "the NVLink fabric is recovering from an access timeout", "warning"),
)

WORN_MEMORY_FLAGS = {
    "sram_threshold_exceeded": "uncorrectable SRAM errors have passed NVIDIA's limit for an RMA",
    "memory_unrepairable": "the GPU has bad memory that its driver cannot repair",
}
PENDING_REPAIRS = {
    "channel_repair_pending": "a bad memory channel waits for a reset to be replaced",
    "tpc_repair_pending": "a bad texture processing cluster waits for a reset to be replaced",
    "page_retirement_pending": "a bad memory page waits for a reset to be retired",
}


def recovery_action(evidence: Evidence) -> Diagnosis | None:
    """Report the recovery that NVIDIA's driver is asking for, such as a reset or a reboot."""
    if not (number := int(evidence.values["recovery_action"])):
        return None
    asked = recovery_meaning(number)
    return Diagnosis(asked.summary, asked.severity, asked.action, "recovery_action")


def fabric(evidence: Evidence) -> Diagnosis | None:
    """Report a GPU that has not joined the NVLink fabric, or for which the fabric reports a
    fault."""
    values = evidence.values
    state = values["fabric_state"]
    if state == _FAILED:
        message = "the GPU has failed to join the NVLink fabric; see the fabric manager's log"
        return Diagnosis(message, "critical", "reset_gpu", "fabric_state", _SHORT_WAIT_SECONDS)
    if state in (_NOT_STARTED, _IN_PROGRESS):
        # A lone GPU with no link up and no sign of a switch may have no fabric to join.
        is_wired = values.get("interconnect_links_up") or "interconnect_links_down" in values
        if state == _NOT_STARTED and not is_wired and not evidence.other_gpus():
            return None
        message = (
            "the GPU has not joined the NVLink fabric, so CUDA cannot start; "
            "check that the fabric manager is running, and reboot if it is"
        )
        return Diagnosis(message, "critical", "reboot_node", "fabric_state")
    if state != _JOINED:
        return None
    mask = int(values.get("fabric_health_mask", 0))
    for first_bit, width, faults, message, severity in _FABRIC_VERDICTS:
        if (mask >> first_bit) % (1 << width) in faults:
            action: Action = "reset_gpu" if severity == "critical" else "none"
            message += "; see the fabric manager's log"
            return Diagnosis(message, severity, action, "fabric_health_mask", _SHORT_WAIT_SECONDS)
    return None


def link_down(evidence: Evidence) -> Diagnosis | None:
    """Report a GPU that has fewer NVLink or XGMI links up than it should."""
    values, gpu = evidence.values, evidence.state
    # NVML reports the links of a GPU in MIG mode as down.
    if gpu.is_mig_enabled:
        return None
    up, down = int(values["interconnect_links_up"]), values.get("interconnect_links_down")
    # A PCIe card with no link up has no bridge, whatever the cards beside it have.
    is_wired = bool(up) or down is not None or "SXM" in gpu.tags.get("model", "")
    usual = evidence.baselines.of(gpu, up, with_peers=is_wired)
    wanted = usual.value if "link_down" in gpu.accepted else max(usual.value, up + int(down or 0))
    if up >= wanted:
        return None
    # Where GPUs are linked straight to each other, MIG on one end turns the link off at both.
    if down is None and any(other.is_mig_enabled for other in evidence.other_gpus()):
        return None
    # Links that have been up since the driver started are not still being trained.
    were_up_before = evidence.rule_state.was_healthy and usual.value > up
    kind = "XGMI" if gpu.tags.get("vendor") == "amd" else "NVLink"
    return Diagnosis(
        f"only {up} of the GPU's {wanted} {kind} links are up",
        "critical",
        "reset_gpu",
        "interconnect_links_up",
        max_wait_seconds=_SHORT_WAIT_SECONDS if were_up_before else None,
        can_be_accepted=not down,
    )


def memory_worn(evidence: Evidence) -> Diagnosis | None:
    """Report a GPU whose memory is beyond repair by the vendor's own criteria."""
    values = evidence.values
    for field, message in WORN_MEMORY_FLAGS.items():
        if values.get(field):
            return Diagnosis(message, "critical", "contact_support", field)
    pages, limit = int(values.get("retired_pages", 0)), int(values.get("retired_pages_limit", 0))
    if 0 < limit <= pages:
        message = f"{pages} memory pages are bad, and the driver's limit is {limit}"
        return Diagnosis(message, "critical", "contact_support", "retired_pages")
    if values.get("ras_eeprom_valid") == 0:
        message = "the GPU's record of its bad memory pages is corrupt"
        return Diagnosis(message, "warning", "contact_support", "ras_eeprom_valid")
    return None


def repair_pending(evidence: Evidence) -> Diagnosis | None:
    """Report a bad part of the GPU that will be replaced by a spare at the next reset."""
    for field, message in PENDING_REPAIRS.items():
        if evidence.values.get(field):
            # amdgpu retires a page by itself, as soon as no program holds it.
            max_wait_seconds = None if evidence.state.tags.get("vendor") == "amd" else 0
            return Diagnosis(message, "warning", "reset_gpu", field, max_wait_seconds)
    return None
