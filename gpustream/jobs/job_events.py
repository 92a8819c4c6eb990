"""The `job_start` and `job_stop` events: the one way in which a job becomes known."""

from collections.abc import Iterable, Mapping
from typing import Literal

from gpustream.events import info_event
from gpustream.records import Record, Value

LONGEST_NAME = 1024
Origin = Literal["command", "cgroup", "folder", "kubelet"]
FINDERS: tuple[Origin, ...] = ("cgroup", "folder", "kubelet")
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
    """If it `is_exclusive`, its scheduler gives a device to one job at a time."""
    values: dict[str, Value] = {"origin": origin, "devices": ",".join(devices)}
    values |= {"exclusive": 1} if is_exclusive else {}
    return _notice("job_start", "has started", time_us, tags, values, attempt)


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
    return _notice("job_stop", _STOP_MESSAGES[reason], time_us, tags, values, attempt)


def jobs_uncounted(time_us: int, host: str, message: str) -> Record:
    """Return the event that says that jobs are missing from the totals.

    It is on one series, whatever jobs it is about, so that a flood of them is one alert.
    """
    tags = {"host": host, "entity": "job", "id": "uncounted"}
    tags |= {"event": UNCOUNTED, "severity": "warning"}
    return Record("event", time_us, tags, {"message": message, "action": "none", "count": 1})


def _notice(
    name: str,
    news: str,
    time_us: int,
    tags: dict[str, str],
    more: dict[str, Value],
    attempt: int | None,
) -> Record:
    more = more if attempt is None else more | {"attempt": attempt}
    return info_event(time_us, name, tags, f"the job {news}", more)
