"""Lists the default rules, which the `health` transform applies.

Most could be written under `threshold` just as they stand here. Those that need to know more about
GPUs have a class in `conditions/gpu_specific.py`, or a function in `diagnoses.py`.
"""

from gpustream.alerts import diagnoses
from gpustream.alerts.conditions.counting import QUIET_SECONDS
from gpustream.alerts.conditions.diagnosis import DiagnosisRule
from gpustream.alerts.kernel_log_rules import (
    HANG_WITHOUT_A_GPU,
    LOG_RULES,
    UNUSABLE_DRIVER,
    UNUSABLE_GPU,
    event_rule,
)
from gpustream.alerts.rules import USUAL, AlertSettings, Rise, Rule, When
from gpustream.fields.catalog import CLOCK_EVENT_BITS

_UNDER_LOAD = When(field="gpu_util_percent", above=10)
# A GeForce plays video with its link slowed down, so only heavy work is sure to raise it.
_UNDER_HEAVY_LOAD = When(field="gpu_util_percent", above=80)
# Links and the fabric are down for a while after each boot, and after each load of the driver.
_START_UP_SECONDS = 300
# DCGM fails a link at 100 CRC errors a second, and each of those is followed by a replay.
_LINK_ERRORS_A_MINUTE = 6000
# A recording may lack utilisation. A rise in temperature then shows that the GPU is working.
_WORKING = When(
    field="gpu_util_percent", above=10, otherwise=Rise(field="temperature_celsius", by=10)
)
_SLOWDOWNS = ("hw_slowdown", "hw_thermal", "sw_thermal", "hw_power_brake")

# One fault shows in several ways. Whichever alert of a group fires first suppresses the others.
# fmt: off
_UNREADABLE = ("gpu_lost", "gpu_unavailable", *UNUSABLE_GPU)
_LOST = (*_UNREADABLE, "xid/79", "gpu_missing")
_FIRMWARE_HANG = ("xid/119", "xid/120")
NOT_ANSWERING = (*_LOST, *_FIRMWARE_HANG, "xid/62", "gpu_reset/failed")
_BAD_MEMORY = ("ecc_uncorrectable", "ecc_event", "ras", "xid/48", "xid/95", "xid/171", "xid/172")
_RETIRING = (*_BAD_MEMORY, "xid/63", "xid/94", "row_remap_pending", "retired_pages",
             "repair_pending", "memory_worn")
_BEYOND_REPAIR = ("row_remap_failed", "memory_worn")
_NO_FABRIC = ("link_down", "fabric", "xid/74", "xid/136", "xid/14[4-9]", "xid/150", "xid/155")
_NVLINK = ("nvlink_*", *_NO_FABRIC)
# A GPU or a driver that is lost takes the other GPUs' links with it, and they ask for a reboot.
_PEER_LOST = tuple(f"node:{name}" for name in (*_LOST, *UNUSABLE_DRIVER))
_AMD_HANG = ("ring_timeout", "ring_reset", "compute_hang", "gpu_reset", "ras", "smu_hang",
             *UNUSABLE_GPU, *HANG_WITHOUT_A_GPU)
# fmt: on


def _increase_rule(field: str, increase: int = 1, unless: tuple[str, ...] | None = None) -> Rule:
    """Return a rule, named after its field, that fires when the counter grows within a minute."""
    return Rule(
        name=field, field=field, increase=increase, within=60, quiet=QUIET_SECONDS, unless=unless
    )


# fmt: off
DEFAULT_RULES = (
    event_rule("xid", per_code={
        "45": AlertSettings(unless=("xid",)),
        "48": AlertSettings(unless=_BAD_MEMORY),
        "62": AlertSettings(unless=_UNREADABLE),
        "63": AlertSettings(unless=_RETIRING),
        "64": AlertSettings(unless=("row_remap_failed",)),
        "79": AlertSettings(unless=_LOST),
        "92": AlertSettings(unless=("ecc_storm",)),
        "94": AlertSettings(unless=_RETIRING),
        "95": AlertSettings(unless=_BAD_MEMORY),
        "119": AlertSettings(unless=_UNREADABLE),
        "120": AlertSettings(unless=_UNREADABLE),
        "154": AlertSettings(unless=("xid", "node:xid", "node:driver_error", *_LOST, *_BAD_MEMORY,
                                     "recovery_action", "node:recovery_action")),
        "171": AlertSettings(unless=_BAD_MEMORY),
        "172": AlertSettings(unless=_BAD_MEMORY),
    }),
    event_rule("sxid"),
    event_rule("ecc", "ecc_event", unless=_BAD_MEMORY),
    event_rule("gpu_unavailable", unless=(*_LOST, *_FIRMWARE_HANG, "recovery_action")),
    event_rule("ras", unless=_BAD_MEMORY),
    event_rule("ring_timeout", unless=_AMD_HANG),
    event_rule("ring_reset", unless=_AMD_HANG),
    event_rule("compute_hang", unless=_AMD_HANG),
    # An uncorrectable error on one GPU resets every GPU of its XGMI hive.
    event_rule("gpu_reset", unless=(*_AMD_HANG, "gpu_lost"), per_code=dict.fromkeys(
        ("succeeded", "ended"), AlertSettings(unless=(*_AMD_HANG, "gpu_lost", "any:ras")))),
    event_rule("bad_pages", unless=("memory_worn",)),
    event_rule("overheat"),
    event_rule("log_overrun"),
    event_rule("driver_crash", unless=("driver_hung",)),
    *LOG_RULES,

    # The wait lets an Xid, which says more, come first, and a driver process be started again.
    Rule(name="gpu_lost", field="up", below=1, for_=2, keep_for=30, severity="critical",
         action="reboot_node", message="the GPU is lost, hung or unreadable",
         unless=(*NOT_ANSWERING, "node:driver_hung")),
    # Rules are evaluated in this order, so of two that see one fault, the more specific is first.
    DiagnosisRule(name="memory_worn", diagnose=diagnoses.memory_worn,
                  any_of=(*diagnoses.WORN_MEMORY_FLAGS, "retired_pages_limit", "ras_eeprom_valid"),
                  unless=("bad_pages/over_limit", "row_remap_failed")),
    Rule(name="row_remap_failed", field="row_remap_failed", above=0, severity="critical",
         action="contact_support", message="a bad memory row could not be replaced",
         unless=("xid/64", "memory_worn")),
    Rule(name="ecc_uncorrectable", field="ecc_uncorrectable_errors", increase=1, within=600,
         until="reset", severity="critical", action="reset_gpu",
         unless=(*_BAD_MEMORY, *_BEYOND_REPAIR)),
    Rule(name="row_remap_pending", field="row_remap_pending", above=0, action="reset_gpu",
         message="a bad memory row waits for a reset to be replaced",
         unless=(*_BAD_MEMORY, *_BEYOND_REPAIR, "repair_pending")),
    DiagnosisRule(name="repair_pending", diagnose=diagnoses.repair_pending, for_=60,
                  any_of=tuple(diagnoses.PENDING_REPAIRS),
                  unless=(*_RETIRING, *_BEYOND_REPAIR, "xid/156", "xid/160", "recovery_action")),
    Rule(name="inforom_corrupt", field="inforom_valid", below=1, action="contact_support",
         message="the InfoROM, which keeps the GPU's record of bad memory, is corrupt"),
    Rule(name="ecc_storm", field="ecc_correctable_errors", increase=1000, within=60,
         quiet=QUIET_SECONDS, action="contact_support",
         unless=("xid/92", "xgmi_correctable_errors")),
    # The wait lets the Xid that has caused it come first.
    DiagnosisRule(name="recovery_action", diagnose=diagnoses.recovery_action, for_=2,
                  any_of=("recovery_action",), is_shared=True,
                  unless=("xid", "node:xid", *_LOST, *_PEER_LOST, *_BAD_MEMORY, *_BEYOND_REPAIR,
                          "link_down", "fabric", "node:recovery_action")),
    DiagnosisRule(name="fabric", diagnose=diagnoses.fabric, for_=_START_UP_SECONDS, keep_for=30,
                  any_of=("fabric_state",), is_shared=True, unless=(*_NO_FABRIC, *_PEER_LOST)),
    DiagnosisRule(name="link_down", diagnose=diagnoses.link_down, for_=_START_UP_SECONDS,
                  keep_for=30, any_of=("interconnect_links_up",), is_shared=True,
                  unless=(*_NO_FABRIC, *_PEER_LOST, "node:sxid", "recovery_action",
                          *(f"any:{name}" for name in _FIRMWARE_HANG))),
    _increase_rule("retired_pages", unless=_RETIRING),
    # A link may rest at fewer lanes while its GPU is idle.
    Rule(name="pcie_narrow", field="pcie_link_width", below=USUAL, when=_UNDER_LOAD, for_=30,
         action="contact_support"),
    Rule(name="pcie_slow", field="pcie_link_generation", below=USUAL, when=_UNDER_HEAVY_LOAD,
         for_=60, action="contact_support", unless=("pcie_narrow",)),
    _increase_rule("pcie_replays", 32),  # This is DCGM's limit for 16 lanes of PCIe 5.
    _increase_rule("nvlink_crc_flit_errors", _LINK_ERRORS_A_MINUTE, unless=_NVLINK),
    _increase_rule("nvlink_crc_data_errors", _LINK_ERRORS_A_MINUTE, unless=_NVLINK),
    _increase_rule("nvlink_replay_errors", _LINK_ERRORS_A_MINUTE, unless=_NVLINK),
    _increase_rule("nvlink_recovery_errors", unless=_NVLINK),
    _increase_rule("nvlink_rx_errors", unless=_NVLINK),
    _increase_rule("nvlink_symbol_errors", unless=_NVLINK),
    _increase_rule("nvlink_recoveries_successful", unless=_NVLINK),
    _increase_rule("nvlink_recoveries_failed", unless=_NVLINK),
    _increase_rule("xgmi_correctable_errors", 10, unless=("link_down", "ecc_storm")),
    # The GPU's own verdict on its heat suits every model, which a fixed temperature does not.
    Rule(name="slowdown", field="clock_event_reasons", for_=60, share=0.15, keep_for=60,
         bits=tuple(CLOCK_EVENT_BITS[name] for name in _SLOWDOWNS)),
    Rule(name="power_frozen", field="power_watts", unchanged=60, for_=120, when=_WORKING,
         unless=("energy_frozen",)),
    Rule(name="energy_frozen", field="energy_joules", unchanged=10, for_=120, when=_UNDER_LOAD,
         unless=("power_frozen",)),
)

HUNG = Rule(name="driver_hung", field="driver_up", below=1, keep_for=30, severity="critical",
            action="reboot_node", unless=tuple(f"node:{name}" for name in UNUSABLE_DRIVER),
            message="all the GPUs of a driver are hung or unreadable; `gpustream status` says why")
"""No sample has this rule's field. `health` derives it from the samples of all a host's GPUs."""
# fmt: on

MISSING = Rule(
    name="gpu_missing", field="gpus", below=1, for_=5, severity="critical", action="reboot_node"
)
"""No sample has this rule's field. `health` counts the GPUs, and `expect_gpus` is the limit."""
