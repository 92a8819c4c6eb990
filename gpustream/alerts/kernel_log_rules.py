"""Lists the default rules for the faults that only the kernel log reports."""

from typing import Any

from gpustream.alerts.rules import AlertSettings, PerCode, Rule
from gpustream.faults.catalog import table

UNUSABLE_GPU = (
    *("init_failed/adapter", "init_failed/probe", "init_failed/power", "init_failed/resume"),
    *("pcie_error/fatal", "pcie_error/unrecovered", "pcie_error/link_down", "smu_hang/dead"),
)
"""Each of these alerts means that its GPU cannot be used at all."""
UNUSABLE_DRIVER = ("driver_mismatch", "driver_error")
"""Each of these alerts on the node means that its driver cannot be used, or refuses a GPU that it
does not name. In `unless`, each needs `node:` before it."""
HANG_WITHOUT_A_GPU = ("node:ring_timeout", "node:compute_hang", "node:smu_hang/no_response")
"""An older amdgpu names no device, so these alerts are on the node. They suppress those about
what the GPU does next."""

_LOST = (*UNUSABLE_GPU, "gpu_lost", "gpu_unavailable", "xid/79", "gpu_reset/failed", "gpu_missing")
_EXPLANATIONS = ("xid", "ecc_uncorrectable", "ecc_event", "driver_error", *_LOST)


def event_rule(event: str, name: str = "", **settings: Any) -> Rule:
    """Return a rule on every code of an event, except mild ones and those that programs cause."""
    codes = table().get(event, {})
    per_code: PerCode = {code: False for code, info in codes.items() if info.cause == "app"}
    per_code |= settings.pop("per_code", {})
    return Rule(
        name=name or event, event=event, min_severity="warning", per_code=per_code, **settings
    )


LOG_RULES = (
    event_rule("init_failed", unless=("xid", *_LOST, "bad_pages", "node:driver_hung")),
    event_rule(
        "pcie_error",
        unless=_LOST,
        # One refused or lost request does no lasting harm, but repeated ones show a bad link.
        per_code={"non_fatal": AlertSettings(count=3, within=600)},
    ),
    event_rule("nic_error", unless=("nic_error",)),
    event_rule("driver_mismatch", unless=("driver_mismatch",)),
    event_rule(
        "driver_error",
        unless=(*_EXPLANATIONS, *(f"node:{name}" for name in (*_EXPLANATIONS, "driver_hung"))),
    ),
    event_rule("smu_hang", unless=(*_LOST, "smu_hang", "ras", "node:smu_hang/no_response")),
)
