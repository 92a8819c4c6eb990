"""Finds the Slurm job, PBS job or Kubernetes pod that a process belongs to, from its cgroup."""

import contextlib
import os
import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from gpustream.node import procfs

_SLUID = r"s[0-9A-HJKMNP-TV-Z]{13}"
_POD = r"(?P<id>[0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})"
# The patterns are not anchored, because slices are configurable and containers add prefixes. The
# outermost match counts, since a job can create cgroups of any name below its own.
_PATTERNS = (
    ("slurm", re.compile(r"/slurm(?:_[^/]+)?/uid_[0-9]+/job_(?P<id>[0-9]+)(?=/|$)")),
    ("slurm", re.compile(rf"slurmstepd\.scope/(?:job_(?=[0-9]))?(?P<id>[0-9]+|{_SLUID})(?=/|$)")),
    ("pbs", re.compile(r"\.service/jobid/(?P<id>[0-9][^/]*)")),
    # On cgroup v2 the name is the job's number. For a plain job, it may have the suffix `.1`.
    ("pbs", re.compile(r"pbs[^/]*\.service/jobs/(?P<id>[0-9][^/]*?)(?:\.1)?(?=/|$)")),
    ("kubernetes", re.compile(rf"kubepods(?:[-/.][\w./-]*?)?[-/]pod{_POD}(?:\.slice)?")),
)
_STEP_TITLE = re.compile(rb"slurmstepd: \[([0-9]+)\.")


class Membership(NamedTuple):
    """This names the job that a process belongs to."""

    scheduler: str
    job_id: str
    folder: str
    """This is the job's cgroup folder, relative to the root of the cgroup file systems."""


def parse(text: str) -> Membership | None:
    """Return the job that the text of /proc/PID/cgroup names, if it names one."""
    for line in text.split("\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        matches = [(m, name) for name, pattern in _PATTERNS if (m := pattern.search(path))]
        # If a scheduler runs inside a pod, its job matters more than the pod does.
        matches.sort(key=lambda match: (match[1] == "kubernetes", match[0].end()))
        if matches:
            found, scheduler = matches[0]
            job_id = found["id"].replace("_", "-") if scheduler == "kubernetes" else found["id"]
            folder = controllers.removeprefix("name=") + path[: found.end()]
            return Membership(scheduler, job_id, folder.lstrip("/"))
    return None


def membership(pid: int | str) -> Membership | None:
    """Return the job of this process, or None if it has no job or has exited."""
    root = procfs()
    found = _read(root / str(pid))
    if found and found.scheduler == "slurm" and not found.job_id.isdigit():
        return found._replace(job_id=_job_of_sluid(root, found.job_id))
    return found


def _read(process: Path) -> Membership | None:
    """Return the job that the cgroup file in this folder of /proc names, if it can be read."""
    try:
        return parse((process / "cgroup").read_text(errors="backslashreplace"))
    except OSError:
        return None


@lru_cache(maxsize=1024)
def _job_of_sluid(root: Path, sluid: str) -> str:
    """Return the job id for a SLUID, by which newer Slurm names cgroups, or else the SLUID.

    A SLUID does not contain the job id, but the process title of the job's slurmstepd does.
    """
    with contextlib.suppress(OSError), os.scandir(root) as entries:
        for process in (Path(entry) for entry in entries if entry.name.isdigit()):
            with contextlib.suppress(OSError):
                if (process / "comm").read_bytes() != b"slurmstepd\n":
                    continue
                job, is_trusted = _read(process), process.stat().st_uid in (0, os.getuid())
                is_same_job = job and job.job_id == sluid and is_trusted
                if is_same_job and (title := _STEP_TITLE.match((process / "cmdline").read_bytes())):
                    return title[1].decode()
    return sluid
