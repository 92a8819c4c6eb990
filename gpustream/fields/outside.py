"""Lists the fields of DCGM and RDC that are not in the catalog: they are events, or left out."""

import re

_RDC_EVENTS = {
    "VMFAULT": "page_fault",
    "THERMAL_THROTTLE": "throttle",
    "PRE_RESET": "gpu_reset",
    "POST_RESET": "gpu_reset",
}
_EVENTS = {
    **dict.fromkeys(("230", "dcgm_fi_dev_xid_errors", "dcgm_fi_dev_xid_error"), "xid"),
    **dict.fromkeys(
        ("856", "dcgm_fi_dev_nvswitch_fatal_errors", "dcgm_fi_dev_sxid_fatal_error"), "sxid"
    ),
    **dict.fromkeys(
        ("857", "dcgm_fi_dev_nvswitch_non_fatal_errors", "dcgm_fi_dev_sxid_non_fatal_error"), "sxid"
    ),
    **{f"rdc_evnt_notif_{name.lower()}": event for name, event in _RDC_EVENTS.items()},
}
_LEFT_OUT = {
    r"450|dcgm_fi_dev_(gpu_nvlink_errors|nvlink_error)": "DCGM itself never gives it a value",
    r"rdc_fi_prof_(active_cycles|active_waves|elapsed_cycles|eval_\w+|valu_pipe_issue_util|occ_\w+"
    r"|cp[cf]_\w+|simd_utilization|kfd_id)": "it needs rocprofiler, and amdsmi cannot supply it",
    r"rdc_evnt_xgmi_[0-5]_(nop_tx|req_tx|resp_tx|beats_tx|thrput)": (
        "it means programming the GPU's counters, and gpustream only reads; `links` has the traffic"
    ),
    r"rdc_evnt_notif_((migrate|page_fault|process)_(start|end)|queue_(eviction|restore)"
    r"|unmap_from_gpu)": "the kernel tells this only to the process concerned",
    r"rdc_health_xgmi_error": (
        "reading it clears it for every other tool; xgmi_uncorrectable_errors has the count"
    ),
}
_OF_DCGM = re.compile(r"dcgm_fi_[a-z0-9_]{1,100}|[1-9][0-9]{0,3}")


def event_for(name: str) -> str | None:
    """Return the name of the event that gpustream gives in place of this field, or None."""
    return _EVENTS.get(name.strip().lower())


def event_names() -> list[str]:
    """Return the names of the DCGM and RDC fields that gpustream gives as events."""
    return [name.upper() for name in _EVENTS if not name.isdecimal()]


def why_left_out(name: str) -> str | None:
    """Return why gpustream does not offer this DCGM or RDC field, if it is left out on purpose."""
    name = name.strip().lower()
    return next((why for names, why in _LEFT_OUT.items() if re.fullmatch(names, name)), None)


def may_be_dcgm_field(name: str) -> bool:
    """Return whether a name or id has the form of a DCGM field.

    Only a host engine can tell whether such a field exists.
    """
    return bool(_OF_DCGM.fullmatch(name.strip().lower()))
