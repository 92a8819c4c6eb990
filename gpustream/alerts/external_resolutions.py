"""What acts on alerts from outside their rules: a reboot, a reset, a `clear`, a departure."""

import math

from gpustream.alerts import reset_detection
from gpustream.alerts.kernel_log_rules import resolve_mended
from gpustream.alerts.lifecycle import AlertLifecycle
from gpustream.alerts.state import Alert, SeriesState
from gpustream.alerts.suppression import share_a_cause
from gpustream.records import Record

SWEEP_US = 10_000_000
_FIRST_WAIT_US = 300_000_000


def on_sample(lifecycle: AlertLifecycle, state: SeriesState, sample: Record) -> None:
    values = sample.values
    state.is_down = values.get("up") == 0
    if "parent" in sample.tags:
        _note_presence(state, sample.time_us)
    if not state.is_sampled:
        state.is_sampled = True
        if values.get("up") != 0:
            _end_predecessors(lifecycle, state, sample.time_us)
    if (reset_us := reset_detection.time_of_reset(state, sample)) is not None:
        resolve_by_reset(lifecycle, [state], reset_us, sample.time_us)


def _note_presence(state: SeriesState, time_us: int) -> None:
    then_us, usual_us = state.seen or (time_us, 0)
    gap_us = max(time_us - then_us, 0)
    if usual_us:  # a pause of the agent is not its interval, nor is the gap between two watches
        gap_us = max(min(gap_us, 10 * usual_us), usual_us * 9 // 10)
    state.seen, state.missed_us = (max(time_us, then_us), gap_us), 0


def sweep(lifecycle: AlertLifecycle, host: str, time_us: int) -> None:
    """Forgets the MIG instances, partitions, links and processes that have gone.

    Each is first found overdue and then waited for again, so that one whose sample is only the
    second after a pause is not taken to have gone.
    """
    lifecycle.states.prune(host, is_finished_job)
    states = lifecycle.states.of(host)
    # Of the parts of a GPU that is down, nothing is known.
    blind = {state.tags.get("pci") for state in states if state.is_down}
    for state in states:
        if not state.seen or state.tags.get("pci") in blind:
            state.missed_us = 0
            continue
        if time_us - state.seen[0] <= (wait_us := 3 * state.seen[1] or _FIRST_WAIT_US):
            continue
        state.missed_us = state.missed_us or time_us
        if time_us - state.missed_us >= max(wait_us, SWEEP_US):
            tags = state.tags
            how = f"the {tags['entity']} gives no samples any more"
            lifecycle.resolve_all(state, list(state.alerts), time_us, "expired", how)
            lifecycle.states.remove((host, tags["entity"], tags["id"]))


def is_finished_job(state: SeriesState) -> bool:
    """Jobs come and go without end, so nothing is kept of one that has nothing pending."""
    return state.tags.get("entity") == "job" and not (state.alerts or state.rule_states)


def on_event(lifecycle: AlertLifecycle, state: SeriesState, event: Record) -> None:
    name, now = event.tags.get("event"), event.time_us
    states = lifecycle.states.of(event.tags["host"]) if event.tags["entity"] == "node" else [state]
    if name == "boot":
        before_us = time_before_boot(event)
        resolve_by_reset(lifecycle, states, before_us, now, is_reboot=True)
        for own in states:
            last_us = max(
                (rule_state.time_us for rule_state in own.rule_states.values()), default=0
            )
            if last_us <= before_us:
                own.restarted_us = last_us + 1
                restart_waits(own)
    elif name == "clock_step" and isinstance(step_us := event.values.get("step_us"), int):
        lifecycle.shift(event.tags["host"], step_us)
    elif name == "resume":
        for own in states:
            restart_waits(own)
    elif (name, event.tags.get("code"), event.tags.get("severity")) == ("xid", "154", "info"):
        keys = [key for key, alert in state.alerts.items() if "xid/154" in alert.names()]
        lifecycle.resolve_all(state, keys, now, "recovered", "the driver no longer asks for that")
    elif name == "gpu_reset" and _is_a_success(state, event.tags.get("code")):
        if resolve_by_reset(lifecycle, [state], now, now):
            state.reset_us = now
    elif name == "started":
        resolve_mended(lifecycle, event)
    elif name == "clear":
        wanted, how = event.values.get("alert_id"), str(event.values.get("message", "cleared"))
        for own in states:
            keys = [
                key
                for key, alert in own.alerts.items()
                if alert.fired_us is not None
                and wanted in (None, alert.values["alert_id"])
                and not lifecycle.why_not_clearable(own, alert, now)
            ]
            for key in keys:
                _accept(lifecycle, own.alerts[key])
            lifecycle.resolve_all(own, keys, now, "cleared", how)


def time_before_boot(event: Record) -> float:
    """Return the time up to which records are from before this boot.

    A new boot id is proof, whatever the clock says. A banner in a log may be an old one.
    """
    since_us = event.values.get("since_us")
    booted_us = since_us if isinstance(since_us, int) else event.time_us
    return math.inf if "boot_id" in event.values else booted_us


def restart_waits(state: SeriesState) -> None:
    """Nothing was being watched, so no condition has held meanwhile and links may be starting."""
    for rule_state in state.rule_states.values():
        rule_state.since_us, rule_state.repeats, rule_state.window_us, rule_state.was_healthy = (
            None,
            0,
            0,
            False,
        )


def _accept(lifecycle: AlertLifecycle, cleared: Alert) -> None:
    """Make the present state the usual one, for this alert and for those that it speaks for."""
    for state in lifecycle.states.of(cleared.tags["host"]):
        for alert in state.alerts.values():
            is_covered = alert.fired_us is None and share_a_cause(alert, cleared)
            if not alert.can_be_accepted or not (alert is cleared or is_covered):
                continue
            if state.tags.get("entity") == "node":
                state.missing, state.reboot_did_not_help = {}, False
            else:
                state.accepted[alert.tags["rule"]] = float(alert.values["value"])


def _is_a_success(state: SeriesState, code: str | None) -> bool:
    if code == "ended":  # which the driver says of a failed one too
        return not any(alert.tags.get("code") == "failed" for alert in state.alerts.values())
    return code in (None, "succeeded")


def resolve_by_reset(
    lifecycle: AlertLifecycle,
    states: list[SeriesState],
    before_us: float,
    now: int,
    is_reboot: bool = False,
) -> bool:
    """Whether there was anything to end. A reset mends nothing that calls for a repair."""
    ending = [
        (state, key, alert)
        for state in states
        for key, alert in state.alerts.items()
        if alert.until == "reset" and alert.last_us <= before_us
        if is_reboot or alert.values.get("action") != "contact_support"
    ]
    how = "the node has rebooted" if is_reboot else "the GPU was reset"
    # The silent first, or they would fire as those that speak for them end.
    for state, key, _ in sorted(ending, key=lambda entry: entry[2].fired_us is not None):
        lifecycle.resolve_all(state, [key], now, "reset", how)
    return bool(ending)


def _end_predecessors(lifecycle: AlertLifecycle, state: SeriesState, time_us: int) -> None:
    tags = state.tags
    place = tags["entity"], tags.get("pci", "nowhere")
    for other in lifecycle.states.of(tags["host"]):
        is_here = (other.tags.get("entity"), other.tags.get("pci")) == place
        if is_here and other.is_sampled and other is not state and tags["entity"] == "gpu":
            remove(lifecycle, other, time_us, f"{tags['id']} has taken its place")


def remove(lifecycle: AlertLifecycle, gpu: SeriesState, time_us: int, how: str) -> None:
    """End the alerts of a GPU that the node no longer has, and forget it."""
    lifecycle.resolve_all(gpu, list(gpu.alerts), time_us, "removed", how)
    lifecycle.states.remove((gpu.tags["host"], "gpu", gpu.tags["id"]))
