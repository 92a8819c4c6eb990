"""The default rules for the faults that only the kernel log reports."""

from typing import Any

from gpustream.alerts.lifecycle import AlertLifecycle
from gpustream.alerts.rules import AlertSettings, PerCode, Rule
from gpustream.faults.catalog import is_mended_by_a_start, table
from gpustream.records import Record

UNUSABLE_GPU = (
    *("init_failed/adapter", "init_failed/probe", "init_failed/power", "init_failed/resume"),
    *("pcie_error/fatal", "pcie_error/unrecovered", "pcie_error/link_down", "smu_hang/dead"),
)
"""The alerts on a GPU that mean it cannot be used at all."""
UNUSABLE_DRIVER = ("driver_mismatch", "driver_error")
"""The alerts on the node that mean its driver cannot be used, or refuses a GPU that it does not
name. In `unless`, each needs `node:` before it."""
HANG_WITHOUT_A_GPU = ("node:ring_timeout", "node:compute_hang", "node:smu_hang/no_response")
"""An older amdgpu names no device, so its alert on the node speaks for what the GPU does next."""

_LOST = (*UNUSABLE_GPU, "gpu_lost", "gpu_unavailable", "xid/79", "gpu_reset/failed", "gpu_missing")
_EXPLANATIONS = ("xid", "ecc_uncorrectable", "ecc_event", "driver_error", *_LOST)


def event_rule(event: str, name: str = "", **settings: Any) -> Rule:
    """Return a rule on every code but the mild ones and those that an application causes."""
    codes = table().get(event, {})
    per_code: PerCode = {code: False for code, meaning in codes.items() if meaning.cause == "app"}
    per_code |= settings.pop("per_code", {})
    return Rule(
        name=name or event, event=event, min_severity="warning", per_code=per_code, **settings
    )


LOG_RULES = (
    event_rule("init_failed", unless=("xid", *_LOST, "bad_pages", "node:driver_hung")),
    event_rule(
        "pcie_error",
        unless=_LOST,
        # One refused or lost request does no lasting harm, but a link that keeps at it is sick.
        per_code={"non_fatal": AlertSettings(count=3, within=600)},
    ),
    event_rule("driver_mismatch", unless=("driver_mismatch",)),
    event_rule(
        "driver_error",
        unless=(*_EXPLANATIONS, *(f"node:{name}" for name in (*_EXPLANATIONS, "driver_hung"))),
    ),
    event_rule("smu_hang", unless=(*_LOST, "smu_hang", "ras", "node:smu_hang/no_response")),
)


def resolve_mended(lifecycle: AlertLifecycle, started: Record) -> None:
    """End the alerts that the event `started` shows to be over."""
    what, time_us = started.tags.get("code", ""), started.time_us
    ending = [
        (state, key, alert)
        for state in lifecycle.states.of(started.tags["host"])
        for key, alert in state.alerts.items()
        # A GPU that could not start may have had its alert under its address, not its UUID.
        if alert.tags.get("pci") == started.tags.get("pci") and alert.last_us <= time_us
        if is_mended_by_a_start(alert.tags["rule"], alert.tags.get("code", ""), what)
    ]
    # The silent ones go first, or they would fire as those that speak for them end.
    for state, key, _ in sorted(ending, key=lambda entry: entry[2].fired_us is not None):
        lifecycle.resolve_all(
            state, [key], time_us, "recovered", str(started.values.get("message"))
        )
