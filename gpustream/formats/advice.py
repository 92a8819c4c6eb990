"""Puts an alert's action, and why an alert or a job has ended, into words for people.

A plugin may use an action or a reason that has no sentence here. That is shown as it is.
"""

from fnmatch import fnmatchcase

from gpustream.records import AGENT_RULES, HOST_SILENT, Record, Value

_WHAT_TO_DO: dict[Value, str] = {
    "restart_app": "restart the application that was using the GPU",
    "reset_gpu": "stop the work on the GPU, and reset it",
    "reboot_node": "drain the node, and reboot it",
    "contact_support": "contact the hardware's vendor, as it may need a repair",
}
# These alerts have no action, since nothing must be done at once.
_WHAT_TO_CHECK = {
    "slowdown": "check the cooling if the GPU is hot, and otherwise the power supply",
    "*_frozen": "do not charge for this GPU's energy, and reset it when it is next free",
    "nvlink_*": "if it recurs on this GPU, have its links checked",
    "xgmi_*": "if it recurs on this GPU, have its links checked",
    "pcie_replays": "if it recurs on this GPU, have its seating and its riser checked",
    "port_*": "check the port's cable, its transceiver and its switch port",
    "nic_error": "check the airflow over the network card",
    "aer_fatal": "have the GPU's seating and its riser checked",
    "job_stalled": "look at the suspect, if one is named, and then restart the job",
    "job_straggler": "move the job off that node at its next checkpoint, and check the node",
    "job_gpu_idle": "ask the job's owner whether it needs all its GPUs",
    "job_idle": "ask the job's owner whether it is stuck",
    "xid_across_jobs": "if those jobs run different programs, drain the node and test the GPU",
    "log_overrun": "search another copy of the kernel's log with `gpustream scan`",
}
# A resolution's message gives the particulars. These say whether the fault is known to be over.
_WHY_IT_ENDED: dict[Value, str] = {
    "recovered": "the problem has gone",
    "quiet": "the problem has stopped recurring",
    "reset": "a GPU reset or a reboot ends this alert. It will fire again if the fault returns",
    "cleared": "someone cleared it by hand",
    "superseded": "a newer alert reports the same problem, which is not over",
    "expired": "what it was about has ended or stopped reporting, so no recovery was seen",
    "removed": "gpustream no longer checks for this here, so no recovery was seen",
    "lost": "its agent no longer lists it, so no recovery was seen",
}


# A job that was stopped in the usual way needs no explanation.
_UNUSUAL_ENDS_OF_JOBS = {
    "vanished": "it disappeared without a stop",
    "replaced": "a new run replaced it",
    "abandoned": "its scheduler sent no stop",
    "reboot": "the node rebooted",
    "expired": "nobody stopped it in time",
    "removed": "the pipeline stopped counting jobs",
    "interrupted": "the agent stopped",
    "lost": "a node stopped reporting it",
}


def job_state(job: Record) -> str:
    """Return a job's state, and how it ended if that was not by an ordinary stop."""
    state, reason = str(job.values["state"]), str(job.values.get("reason", "stopped"))
    if reason == "stopped":
        return state
    return f"{state} ({_UNUSUAL_ENDS_OF_JOBS.get(reason, reason)})"


def words_of_action(action: Value) -> str:
    """Return what an action other than `none` asks for."""
    return _WHAT_TO_DO.get(action, str(action))


def what_to_do(alert: Record) -> str:
    """Return what to do about an alert or an event, or nothing if it calls for no action."""
    action, rule = alert.values.get("action", "none"), alert.tags.get("rule")
    if action != "none":
        return words_of_action(action)
    if rule == HOST_SILENT and "hostlist" in alert.values:
        return "check what these hosts share, such as their power, their switch or their token"
    if rule == HOST_SILENT:
        return "check that the node is up, and that gpustream is running on it"
    if rule in AGENT_RULES:
        return "run `gpustream status` on the node"
    checks = (text for name, text in _WHAT_TO_CHECK.items() if fnmatchcase(rule or "", name))
    return next(checks, "")


def why_it_ended(resolution: Record) -> str:
    """Return what a resolution's `reason` means, or nothing if it has none."""
    reason = resolution.values.get("reason", "")
    return _WHY_IT_ENDED.get(reason, str(reason))


def how_it_ended(firing: Record, resolution: Record) -> str:
    """Return the words in which a resolution explains itself, such as "the node has rebooted".

    They say more than its `reason`, which is `reset` for a reboot as well as for a GPU's reset.
    The life cycle appends them to the firing's message after a semicolon, or puts them in its
    place. A plugin may do neither, and then only the `reason` is known.
    """
    before, after = (str(record.values.get("message", "")) for record in (firing, resolution))
    if after in ("", before):
        return str(resolution.values.get("reason", ""))
    if after.startswith(f"{before}; "):
        return after.removeprefix(f"{before}; ")
    return after.rpartition("; ")[2]
