"""What acts on alerts from outside their rules: a reboot, a reset, a `clear`, a departure."""

import math

from gpustream.records import Record
from gpustream.transforms.alerting import resets
from gpustream.transforms.alerting.life import Life, share_a_cause
from gpustream.transforms.alerting.log_rules import end_mended
from gpustream.transforms.alerting.subjects import Alert, Subject

SWEEP_US = 10_000_000
_FIRST_WAIT_US = 300_000_000


def on_sample(life: Life, subject: Subject, sample: Record) -> None:
    values = sample.values
    subject.is_down = values.get("up") == 0
    if "parent" in sample.tags:
        _note_presence(subject, sample.time_us)
    if not subject.is_sampled:
        subject.is_sampled = True
        if values.get("up") != 0:
            _end_predecessors(life, subject, sample.time_us)
    if (reset_us := resets.time_of_reset(subject, sample)) is not None:
        end_by_reset(life, [subject], reset_us, sample.time_us)


def _note_presence(subject: Subject, time_us: int) -> None:
    then_us, usual_us = subject.seen or (time_us, 0)
    gap_us = max(time_us - then_us, 0)
    if usual_us:  # a pause of the agent is not its interval, nor is the gap between two watches
        gap_us = max(min(gap_us, 10 * usual_us), usual_us * 9 // 10)
    subject.seen, subject.missed_us = (max(time_us, then_us), gap_us), 0


def sweep(life: Life, host: str, time_us: int) -> None:
    """Forgets the MIG instances, partitions, links and processes that have gone.

    Each is first found overdue and then waited for again, so that one whose sample is only the
    second after a pause is not taken to have gone.
    """
    life.subjects.prune(host, is_spent)
    subjects = life.subjects.of(host)
    # Of the parts of a GPU that is down, nothing is known.
    blind = {subject.tags.get("pci") for subject in subjects if subject.is_down}
    for subject in subjects:
        if not subject.seen or subject.tags.get("pci") in blind:
            subject.missed_us = 0
            continue
        if time_us - subject.seen[0] <= (wait_us := 3 * subject.seen[1] or _FIRST_WAIT_US):
            continue
        subject.missed_us = subject.missed_us or time_us
        if time_us - subject.missed_us >= max(wait_us, SWEEP_US):
            tags = subject.tags
            how = f"the {tags['entity']} gives no samples any more"
            life.end_all(subject, list(subject.alerts), time_us, "expired", how)
            life.subjects.remove((host, tags["entity"], tags["id"]))


def is_spent(subject: Subject) -> bool:
    """Jobs come and go without end, so nothing is kept of one that has nothing pending."""
    return subject.tags.get("entity") == "job" and not (subject.alerts or subject.tracks)


def on_event(life: Life, subject: Subject, event: Record) -> None:
    name, now = event.tags.get("event"), event.time_us
    subjects = life.subjects.of(event.tags["host"]) if event.tags["entity"] == "node" else [subject]
    if name == "boot":
        before_us = time_before_boot(event)
        end_by_reset(life, subjects, before_us, now, is_reboot=True)
        for own in subjects:
            last_us = max((track.time_us for track in own.tracks.values()), default=0)
            if last_us <= before_us:
                own.restarted_us = last_us + 1
                restart_waits(own)
    elif name == "clock_step" and isinstance(step_us := event.values.get("step_us"), int):
        life.shift(event.tags["host"], step_us)
    elif name == "resume":
        for own in subjects:
            restart_waits(own)
    elif (name, event.tags.get("code"), event.tags.get("severity")) == ("xid", "154", "info"):
        keys = [key for key, alert in subject.alerts.items() if "xid/154" in alert.names()]
        life.end_all(subject, keys, now, "recovered", "the driver no longer asks for that")
    elif name == "gpu_reset" and _is_a_success(subject, event.tags.get("code")):
        if end_by_reset(life, [subject], now, now):
            subject.reset_us = now
    elif name == "started":
        end_mended(life, event)
    elif name == "clear":
        wanted, how = event.values.get("alert_id"), str(event.values.get("message", "cleared"))
        for own in subjects:
            keys = [
                key
                for key, alert in own.alerts.items()
                if alert.fired_us is not None
                and wanted in (None, alert.values["alert_id"])
                and not life.obstacle(own, alert, now)
            ]
            for key in keys:
                _accept(life, own.alerts[key])
            life.end_all(own, keys, now, "cleared", how)


def time_before_boot(event: Record) -> float:
    """Return the time up to which records are from before this boot.

    A new boot id is proof, whatever the clock says. A banner in a log may be an old one.
    """
    since_us = event.values.get("since_us")
    booted_us = since_us if isinstance(since_us, int) else event.time_us
    return math.inf if "boot_id" in event.values else booted_us


def restart_waits(subject: Subject) -> None:
    """Nothing was being watched, so no condition has held meanwhile and links may be starting."""
    for track in subject.tracks.values():
        track.since_us, track.repeats, track.window_us, track.was_healthy = None, 0, 0, False


def _accept(life: Life, cleared: Alert) -> None:
    """Make the present state the usual one, for this alert and for those that it speaks for."""
    for subject in life.subjects.of(cleared.tags["host"]):
        for alert in subject.alerts.values():
            is_covered = alert.fired_us is None and share_a_cause(alert, cleared)
            if not alert.can_be_accepted or not (alert is cleared or is_covered):
                continue
            if subject.tags.get("entity") == "node":
                subject.missing, subject.reboot_did_not_help = {}, False
            else:
                subject.accepted[alert.tags["rule"]] = float(alert.values["value"])


def _is_a_success(subject: Subject, code: str | None) -> bool:
    if code == "ended":  # which the driver says of a failed one too
        return not any(alert.tags.get("code") == "failed" for alert in subject.alerts.values())
    return code in (None, "succeeded")


def end_by_reset(
    life: Life, subjects: list[Subject], before_us: float, now: int, is_reboot: bool = False
) -> bool:
    """Whether there was anything to end. A reset mends nothing that calls for a repair."""
    ending = [
        (subject, key, alert)
        for subject in subjects
        for key, alert in subject.alerts.items()
        if alert.until == "reset" and alert.last_us <= before_us
        if is_reboot or alert.values.get("action") != "contact_support"
    ]
    how = "the node has rebooted" if is_reboot else "the GPU was reset"
    # The silent first, or they would fire as those that speak for them end.
    for subject, key, _ in sorted(ending, key=lambda entry: entry[2].fired_us is not None):
        life.end_all(subject, [key], now, "reset", how)
    return bool(ending)


def _end_predecessors(life: Life, subject: Subject, time_us: int) -> None:
    tags = subject.tags
    place = tags["entity"], tags.get("pci", "nowhere")
    for other in life.subjects.of(tags["host"]):
        is_here = (other.tags.get("entity"), other.tags.get("pci")) == place
        if is_here and other.is_sampled and other is not subject and tags["entity"] == "gpu":
            remove(life, other, time_us, f"{tags['id']} has taken its place")


def remove(life: Life, gpu: Subject, time_us: int, how: str) -> None:
    """End the alerts of a GPU that the node no longer has, and forget it."""
    life.end_all(gpu, list(gpu.alerts), time_us, "removed", how)
    life.subjects.remove((gpu.tags["host"], "gpu", gpu.tags["id"]))
