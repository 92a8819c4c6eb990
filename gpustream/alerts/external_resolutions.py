"""Resolves alerts for reasons that lie outside their own rules.

Those reasons are a reboot, a reset of the GPU, an operator's `clear`, a driver that starts after it
had failed to, a GPU that is replaced, and a part of a GPU that has gone.
"""

import math

from gpustream import events
from gpustream.alerts import reset_detection
from gpustream.alerts.lifecycle import AlertLifecycle
from gpustream.alerts.state import Alert, SeriesState
from gpustream.alerts.suppression import share_a_cause
from gpustream.faults.catalog import is_resolved_by_start
from gpustream.records import Record

SWEEP_US = 10_000_000
"""`sweep` runs once in each period of this length."""
# A part that has given only one sample has no known interval, so it is waited for this long.
_FIRST_WAIT_US = 300_000_000

_Found = tuple[SeriesState, str, Alert]


def on_sample(lifecycle: AlertLifecycle, state: SeriesState, sample: Record) -> None:
    """Resolve alerts if the sample shows that its GPU was reset, or has replaced another."""
    values = sample.values
    state.is_down = values.get("up") == 0
    if "parent" in sample.tags:
        _note_presence(state, sample.time_us)
    if not state.is_sampled:
        state.is_sampled = True
        if not state.is_down:
            _remove_replaced_gpus(lifecycle, state, sample.time_us)
    if (reset_us := reset_detection.time_of_reset(state, sample)) is not None:
        _resolve_by_reset(lifecycle, [state], reset_us, sample.time_us)


def on_event(lifecycle: AlertLifecycle, state: SeriesState, event: Record) -> None:
    """Apply an event to the alerts of its series. One on the node applies to the whole host."""
    name, code, now = event.tags.get("event"), event.tags.get("code"), event.time_us
    is_on_node = event.tags["entity"] == "node"
    states = lifecycle.states.of(event.tags["host"]) if is_on_node else [state]
    if name == events.BOOT:
        _on_boot(lifecycle, states, event)
    elif (step_us := events.clock_step_of(event)) is not None:
        lifecycle.shift(event.tags["host"], step_us)
    elif name == events.RESUME:
        for resumed in states:
            restart_waits(resumed)
    elif (name, code, event.tags.get("severity")) == ("xid", "154", "info"):
        # Xid 154 reports the recovery that the driver asks for, and is `info` when that is none.
        keys = [key for key, alert in state.alerts.items() if "xid/154" in alert.names()]
        lifecycle.resolve_all(state, keys, now, "recovered", "the driver no longer asks for that")
    elif name == "gpu_reset" and _has_reset_succeeded(state, code):
        if _resolve_by_reset(lifecycle, [state], now, now):
            state.reset_us = now
    elif name == events.STARTED:
        _on_started(lifecycle, event)
    elif name == events.CLEAR:
        _on_clear(lifecycle, states, event)


def sweep(lifecycle: AlertLifecycle, host: str, time_us: int) -> None:
    """Forget the MIG instances, partitions, links and processes that have gone.

    Each is first found to be overdue, and is then waited for once more. After a pause of the agent
    they all look overdue at the first sample, though their own samples are just behind it.
    """
    lifecycle.states.prune(host, is_finished_job)
    states = lifecycle.states.of(host)
    # Nothing is known about the parts of a GPU that is down, so they are kept.
    down_addresses = {state.tags.get("pci") for state in states if state.is_down}
    for state in states:
        if not state.seen or state.tags.get("pci") in down_addresses:
            state.missed_us = 0
            continue
        seen_us, interval_us = state.seen
        wait_us = 3 * interval_us or _FIRST_WAIT_US
        if time_us - seen_us <= wait_us:
            continue
        state.missed_us = state.missed_us or time_us
        if time_us - state.missed_us >= max(wait_us, SWEEP_US):
            entity = state.tags["entity"]
            how = f"the {entity} gives no samples any more"
            lifecycle.resolve_all(state, list(state.alerts), time_us, "expired", how)
            lifecycle.states.remove((host, entity, state.tags["id"]))


def is_finished_job(state: SeriesState) -> bool:
    """Return whether this is a job with nothing pending.

    New jobs keep coming, so the state of finished ones must be dropped.
    """
    return state.tags.get("entity") == "job" and not (state.alerts or state.rule_states)


def time_before_boot(event: Record) -> float:
    """Return the time up to which records are from before this `boot` event's boot.

    A new boot id proves that all are, whatever the clock says. A banner in a log may be an old one.
    """
    since_us = event.values.get("since_us")
    booted_us = since_us if isinstance(since_us, int) else event.time_us
    return math.inf if "boot_id" in event.values else booted_us


def restart_waits(state: SeriesState) -> None:
    """Start every rule's `for` afresh, after a time in which the series was not watched."""
    for rule_state in state.rule_states.values():
        rule_state.since_us, rule_state.repeats, rule_state.window_us = None, 0, 0
        rule_state.was_healthy = False  # The GPU's links may be starting again.


def remove(lifecycle: AlertLifecycle, gpu: SeriesState, time_us: int, how: str) -> None:
    """Resolve the alerts of a GPU or a port that the node no longer has, and forget it."""
    lifecycle.resolve_all(gpu, list(gpu.alerts), time_us, "removed", how)
    lifecycle.states.remove((gpu.tags["host"], gpu.tags["entity"], gpu.tags["id"]))


def _note_presence(state: SeriesState, time_us: int) -> None:
    """Note that a part of a GPU is still there, and update the estimate of its interval."""
    then_us, usual_us = state.seen or (time_us, 0)
    gap_us = max(time_us - then_us, 0)
    # The estimate changes only gradually. A pause of the agent is not the interval, and nor is the
    # short gap between the samples of two different watches.
    if usual_us:
        gap_us = max(min(gap_us, 10 * usual_us), usual_us * 9 // 10)
    state.seen, state.missed_us = (max(time_us, then_us), gap_us), 0


def _on_boot(lifecycle: AlertLifecycle, states: list[SeriesState], event: Record) -> None:
    before_us = time_before_boot(event)
    _resolve_by_reset(lifecycle, states, before_us, event.time_us, is_reboot=True)
    for state in states:
        last_us = max((rule_state.time_us for rule_state in state.rule_states.values()), default=0)
        if last_us <= before_us:
            state.restarted_us = last_us + 1
            restart_waits(state)


def _on_started(lifecycle: AlertLifecycle, event: Record) -> None:
    """Resolve the alerts about a failure to start, now that the driver or the GPU has started."""
    what_started = event.tags.get("code", "")
    over = [
        (state, key, alert)
        for state in lifecycle.states.of(event.tags["host"])
        for key, alert in state.alerts.items()
        # A GPU that could not start may have had its alert under its address, not its UUID.
        if alert.tags.get("pci") == event.tags.get("pci") and alert.last_us <= event.time_us
        if is_resolved_by_start(alert.tags["rule"], alert.tags.get("code", ""), what_started)
    ]
    _resolve_together(lifecycle, over, event.time_us, "recovered", str(event.values.get("message")))


def _on_clear(lifecycle: AlertLifecycle, states: list[SeriesState], event: Record) -> None:
    """Resolve the alert that the event names, or every alert if it names none."""
    wanted_id, how = event.values.get("alert_id"), str(event.values.get("message", "cleared"))
    for state in states:
        keys = [
            key
            for key, alert in state.alerts.items()
            if alert.fired_us is not None
            and wanted_id in (None, alert.values["alert_id"])
            and not lifecycle.why_not_clearable(state, alert, event.time_us)
        ]
        for key in keys:
            _accept_as_baseline(lifecycle, state.alerts[key])
        lifecycle.resolve_all(state, keys, event.time_us, "cleared", how)


def _accept_as_baseline(lifecycle: AlertLifecycle, cleared: Alert) -> None:
    """Make the present value the normal one, for this alert and the same fault on other GPUs."""
    for state in lifecycle.states.of(cleared.tags["host"]):
        for alert in state.alerts.values():
            is_same_fault = alert.fired_us is None and share_a_cause(alert, cleared)
            if not alert.can_be_accepted or not (alert is cleared or is_same_fault):
                continue
            if state.tags.get("entity") == "node":
                state.missing, state.reboot_did_not_help = {}, False
            else:
                state.accepted[alert.tags["rule"]] = float(alert.values["value"])


def _has_reset_succeeded(state: SeriesState, code: str | None) -> bool:
    if code == "ended":  # The driver says this of a failed reset too, and only the log says which.
        return not any(alert.tags.get("code") == "failed" for alert in state.alerts.values())
    return code in (None, "succeeded")


def _resolve_by_reset(
    lifecycle: AlertLifecycle,
    states: list[SeriesState],
    before_us: float,
    now: int,
    is_reboot: bool = False,
) -> bool:
    """Resolve the alerts that wait for a reset and came before it. Return whether there were any.

    A reset does not end an alert that calls for a repair, but a reboot does, since the GPU may have
    been replaced. If its fault is still there, it fires again.
    """
    over = [
        (state, key, alert)
        for state in states
        for key, alert in state.alerts.items()
        if alert.until == "reset" and alert.last_us <= before_us
        if is_reboot or alert.values.get("action") != "contact_support"
    ]
    how = "the node has rebooted" if is_reboot else "the GPU was reset"
    _resolve_together(lifecycle, over, now, "reset", how)
    return bool(over)


def _resolve_together(
    lifecycle: AlertLifecycle, alerts: list[_Found], time_us: int, reason: str, how: str
) -> None:
    """Resolve the suppressed alerts first, or they would fire as those that suppress them end."""
    for state, key, _ in sorted(alerts, key=lambda found: found[2].fired_us is not None):
        lifecycle.resolve_all(state, [key], time_us, reason, how)


def _remove_replaced_gpus(lifecycle: AlertLifecycle, new: SeriesState, time_us: int) -> None:
    """Forget any other GPU that was at the PCI address where this one has appeared."""
    if new.tags["entity"] != "gpu" or "pci" not in new.tags:
        return
    for old in lifecycle.states.of(new.tags["host"]):
        is_same_slot = old.tags.get("entity") == "gpu" and old.tags.get("pci") == new.tags["pci"]
        if is_same_slot and old.is_sampled and old is not new:
            remove(lifecycle, old, time_us, f"{new.tags['id']} has taken its place")
