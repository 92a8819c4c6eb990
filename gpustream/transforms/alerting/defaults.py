"""The rules of `health`. Each could be written under `threshold` just as it stands here."""

from gpustream.fields.catalog import CLOCK_EVENT_BITS
from gpustream.transforms.alerting.judges import GPU_COUNT, QUIET_SECONDS
from gpustream.transforms.alerting.log_rules import HANG_WITHOUT_A_GPU, LOG_RULES, UNUSABLE_GPU
from gpustream.transforms.alerting.log_rules import event_rule as _events
from gpustream.transforms.alerting.rules import Response, Rise, Rule, When

_UNDER_LOAD = When(field="gpu_util_percent", above=10)
# A log may have no utilisation, but only work heats a GPU.
_WORKING = When(
    field="gpu_util_percent", above=10, otherwise=Rise(field="temperature_celsius", by=10)
)
_SLOWDOWNS = ("hw_slowdown", "hw_thermal", "sw_thermal", "hw_power_brake")

# One fault shows in several ways. Whichever comes first speaks for those listed with it.
_LOST = ("gpu_lost", "gpu_unavailable", "xid/79", *UNUSABLE_GPU)
NOT_ANSWERING = (*_LOST, "xid/62", "xid/119", "xid/120", "gpu_reset/failed")
_BAD_MEMORY = ("ecc_uncorrectable", "ecc_event", "ras", "xid/48", "xid/95", "xid/171", "xid/172")
_RETIRING = (*_BAD_MEMORY, "xid/63", "xid/94", "row_remap_pending", "retired_pages")
_NVLINK = ("nvlink_*", "xid/74", "xid/14[4-9]", "xid/150")
_AMD_HANG: tuple[str, ...] = ("ring_timeout", "ring_reset", "compute_hang", "gpu_reset", "ras")
_AMD_HANG += ("smu_hang", *UNUSABLE_GPU, *HANG_WITHOUT_A_GPU)


def _growth(field: str, increase: int = 1, unless: tuple[str, ...] | None = None) -> Rule:
    return Rule(
        name=field, field=field, increase=increase, within=60, quiet=QUIET_SECONDS, unless=unless
    )


# fmt: off
DEFAULT_RULES = (
    _events("xid", per_code={
        "45": Response(unless=("xid",)),
        "48": Response(unless=("ecc_uncorrectable", "ecc_event", "xid/171", "xid/172")),
        "62": Response(unless=("gpu_lost", *UNUSABLE_GPU)),
        "63": Response(unless=_RETIRING),
        "64": Response(unless=("row_remap_failed",)),
        "79": Response(unless=_LOST),
        "95": Response(unless=("ecc_uncorrectable", "ecc_event")),
        "119": Response(unless=("gpu_lost", *UNUSABLE_GPU)),
        "120": Response(unless=("gpu_lost", *UNUSABLE_GPU)),
        "154": Response(unless=("xid", "node:xid", "node:driver_error", *_LOST, *_BAD_MEMORY)),
        "171": Response(unless=_BAD_MEMORY),
        "172": Response(unless=_BAD_MEMORY),
    }),
    _events("sxid"),
    _events("ecc", "ecc_event", unless=_BAD_MEMORY),
    _events("gpu_unavailable", unless=_LOST),
    _events("ras", unless=_BAD_MEMORY),
    _events("ring_timeout", unless=_AMD_HANG),
    _events("ring_reset", unless=_AMD_HANG),
    _events("compute_hang", unless=_AMD_HANG),
    _events("gpu_reset", unless=(*_AMD_HANG, "gpu_lost")),
    _events("bad_pages"),
    _events("overheat"),
    _events("log_overrun"),
    _events("driver_crash", unless=("driver_hung",)),
    *LOG_RULES,

    # The wait lets an Xid, which says more, come first, and a driver process be started again.
    Rule(name="gpu_lost", field="up", below=1, for_=2, severity="critical", action="reboot_node",
         message="the GPU is lost, hung or unreadable",
         unless=(*NOT_ANSWERING, "node:driver_hung")),
    Rule(name="ecc_uncorrectable", field="ecc_uncorrectable_errors", increase=1, within=600,
         until="reset", severity="critical", action="reset_gpu", unless=_BAD_MEMORY),
    Rule(name="row_remap_failed", field="row_remap_failed", above=0, severity="critical",
         action="contact_support", message="a bad memory row could not be replaced",
         unless=("xid/64",)),
    Rule(name="row_remap_pending", field="row_remap_pending", above=0, action="reset_gpu",
         message="a bad memory row waits for a reset to be replaced", unless=_BAD_MEMORY),
    _growth("retired_pages", unless=_RETIRING),
    # A link may rest at fewer lanes while its GPU is idle.
    Rule(name="pcie_narrow", field="pcie_link_width", below="pcie_link_max_width",
         when=_UNDER_LOAD, for_=30, action="contact_support"),
    _growth("pcie_replays", 32),  # DCGM's limit for 16 lanes of PCIe 5
    _growth("nvlink_crc_flit_errors", unless=_NVLINK),
    _growth("nvlink_crc_data_errors", unless=_NVLINK),
    _growth("nvlink_replay_errors", unless=_NVLINK),
    _growth("nvlink_recovery_errors", unless=_NVLINK),
    _growth("nvlink_rx_errors", unless=_NVLINK),
    _growth("nvlink_symbol_errors", unless=_NVLINK),
    _growth("nvlink_recoveries_successful", unless=_NVLINK),
    _growth("nvlink_recoveries_failed", unless=_NVLINK),
    _growth("xgmi_correctable_errors"),
    # The GPU's own verdict on its heat suits every model, which a fixed temperature does not.
    Rule(name="slowdown", field="clock_event_reasons", for_=60,
         bits=tuple(CLOCK_EVENT_BITS[name] for name in _SLOWDOWNS)),
    Rule(name="power_frozen", field="power_watts", unchanged=60, for_=120, when=_WORKING,
         unless=("energy_frozen",)),
    Rule(name="energy_frozen", field="energy_joules", unchanged=10, for_=120, when=_UNDER_LOAD,
         unless=("power_frozen",)),
)

HUNG = Rule(name="driver_hung", field="driver_up", below=1, severity="critical",
            action="reboot_node",
            message="all the GPUs of a driver are hung or unreadable; `gpustream status` says why")
"""`health` works this field out from the samples of all a host's GPUs."""
# fmt: on

MISSING = Rule(
    name="gpu_missing", field=GPU_COUNT, below=1, for_=5, severity="critical", action="reboot_node"
)
"""With `expect_gpus` as its limit. `health` counts the GPUs, as no sample does."""
