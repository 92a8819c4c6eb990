"""Builds the `job_start` and `job_stop` events, which are the only way that jobs become known."""

from collections.abc import Iterable, Mapping
from typing import Literal

from gpustream.events import JOB_START, JOB_STOP, info_event
from gpustream.records import Record, Value

MOST_JOBS = 1024
"""At most this many jobs can be running on one host."""
LONGEST_NAME = 1024
"""A job's id, its user and a device's name can each have at most this many characters."""
Origin = Literal["command", "cgroup", "folder", "kubelet"]
"""An origin says how a job became known. `command` includes the schedulers' hooks."""
FINDERS: tuple[Origin, ...] = ("cgroup", "folder", "kubelet")
"""These are the origins of the jobs that the `jobs` source finds."""
StopReason = Literal["stopped", "vanished", "step_ended", "abandoned", "reboot", "interrupted"]
UNCOUNTED = "jobs_uncounted"

_STOP_MESSAGES: dict[StopReason, str] = {
    "stopped": "has stopped",
    "vanished": "is gone",
    "step_ended": "has no step on this node any more",
    "abandoned": "has ended, but no stop request reached the agent",
    "reboot": "ran until the node went down",
    "interrupted": "is no longer counted, as the agent stops and keeps no state",
}


def job_tags(host: str, job_id: str, about: Mapping[str, str]) -> dict[str, str]:
    """Return the tags of a job's records. `about` holds tags such as `user`; empty ones are left
    out.
    """
    tags = {"host": host, "entity": "job", "id": job_id, "job_id": job_id}
    return tags | {tag: text for tag, text in about.items() if text}


def job_start(
    time_us: int,
    tags: dict[str, str],
    origin: Origin,
    devices: Iterable[str],
    attempt: int | None = None,
    is_exclusive: bool = False,
) -> Record:
    """Return a `job_start` event.

    `is_exclusive` means that the job's scheduler gives a device to one job at a time, so any
    earlier job on these devices must be over.
    """
    values: dict[str, Value] = {"origin": origin, "devices": ",".join(devices)}
    if is_exclusive:
        values["exclusive"] = 1
    return _job_event(JOB_START, "has started", time_us, tags, values, attempt)


def job_stop(
    time_us: int,
    tags: dict[str, str],
    origin: Origin,
    is_final: bool = False,
    attempt: int | None = None,
    reason: StopReason | None = None,
) -> Record:
    """Return a `job_stop` event.

    With neither `is_final` nor `reason`, it means only that `origin` no longer sees the job.
    """
    reason = reason or ("stopped" if is_final else "vanished")
    values: dict[str, Value] = {"origin": origin, "reason": reason}
    return _job_event(JOB_STOP, _STOP_MESSAGES[reason], time_us, tags, values, attempt)


def jobs_uncounted(time_us: int, host: str, message: str) -> Record:
    """Return the event that says that jobs are missing from the totals.

    All such events of a host are on one series, so that many uncounted jobs raise only one alert.
    """
    tags = {"host": host, "entity": "job", "id": "uncounted"}
    tags |= {"event": UNCOUNTED, "severity": "warning"}
    return Record("event", time_us, tags, {"message": message, "action": "none", "count": 1})


def _job_event(
    name: str,
    what_happened: str,
    time_us: int,
    tags: dict[str, str],
    more: dict[str, Value],
    attempt: int | None,
) -> Record:
    more = more if attempt is None else more | {"attempt": attempt}
    return info_event(time_us, name, tags, f"the job {what_happened}", more)
