"""The `job_start` and `job_stop` events: the one way in which a job becomes known."""

from collections.abc import Iterable, Mapping
from typing import Literal

from gpustream.records import Record, Value, info_event

LONGEST_NAME = 1024
Origin = Literal["command", "cgroup", "folder", "kubelet"]
FINDERS: tuple[Origin, ...] = ("cgroup", "folder", "kubelet")


def job_tags(host: str, job_id: str, about: Mapping[str, str]) -> dict[str, str]:
    tags = {"host": host, "entity": "job", "id": job_id, "job_id": job_id}
    return tags | {tag: text for tag, text in about.items() if text}


def job_start(
    time_us: int,
    tags: dict[str, str],
    origin: Origin,
    devices: Iterable[str],
    attempt: int | None = None,
) -> Record:
    values: dict[str, Value] = {"origin": origin, "devices": ",".join(devices)}
    return _notice("job_start", "has started", time_us, tags, values, attempt)


def job_stop(
    time_us: int,
    tags: dict[str, str],
    origin: Origin,
    is_final: bool = False,
    attempt: int | None = None,
) -> Record:
    """Unless it `is_final`, `origin` has only lost sight of the job."""
    values: dict[str, Value] = {"origin": origin, "reason": "stopped" if is_final else "vanished"}
    return _notice(
        "job_stop", "has stopped" if is_final else "is gone", time_us, tags, values, attempt
    )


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
