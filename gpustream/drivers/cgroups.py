"""Whose job a process is, by its cgroup."""

import contextlib
import os
import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from gpustream.node import procfs

_SLUID = r"s[0-9A-HJKMNP-TV-Z]{13}"
_POD = r"(?P<id>[0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})"
# Not anchored, since slices are configurable and containers add prefixes. The outermost counts,
# as a job can make cgroups of any name below its own.
_PATTERNS = (
    ("slurm", re.compile(r"/slurm(?:_[^/]+)?/uid_[0-9]+/job_(?P<id>[0-9]+)(?=/|$)")),
    ("slurm", re.compile(rf"slurmstepd\.scope/(?:job_(?=[0-9]))?(?P<id>[0-9]+|{_SLUID})(?=/|$)")),
    ("pbs", re.compile(r"\.service/jobid/(?P<id>[0-9][^/]*)")),
    # On cgroup v2 the name is the job's number. A plain job's has the suffix `.1` or none.
    ("pbs", re.compile(r"pbs[^/]*\.service/jobs/(?P<id>[0-9][^/]*?)(?:\.1)?(?=/|$)")),
    ("kubernetes", re.compile(rf"kubepods(?:[-/.][\w./-]*?)?[-/]pod{_POD}(?:\.slice)?")),
)
_STEP_TITLE = re.compile(rb"slurmstepd: \[([0-9]+)\.")


class Membership(NamedTuple):
    scheduler: str
    job_id: str
    folder: str
    """The job's own, below the root of the cgroup file systems."""


def parse(text: str) -> Membership | None:
    """From /proc/PID/cgroup."""
    for line in text.split("\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        matches = [(m, name) for name, pattern in _PATTERNS if (m := pattern.search(path))]
        # A scheduler that runs in a pod has the jobs that matter.
        matches.sort(key=lambda one: (one[1] == "kubernetes", one[0].end()))
        for found, scheduler in matches[:1]:
            job_id = found["id"].replace("_", "-") if scheduler == "kubernetes" else found["id"]
            folder = controllers.removeprefix("name=") + path[: found.end()]
            return Membership(scheduler, job_id, folder.lstrip("/"))
    return None


def membership(pid: int | str) -> Membership | None:
    root = procfs()
    found = _read(root / str(pid))
    if found and found.scheduler == "slurm" and not found.job_id.isdigit():
        return found._replace(job_id=_job_of_sluid(root, found.job_id))
    return found


def _read(process: Path) -> Membership | None:
    try:
        return parse((process / "cgroup").read_text(errors="backslashreplace"))
    except OSError:
        return None


@lru_cache(maxsize=1024)
def _job_of_sluid(root: Path, sluid: str) -> str:
    """A SLUID holds no job id, but the title of the job's slurmstepd does."""
    with contextlib.suppress(OSError), os.scandir(root) as entries:
        for process in (Path(entry) for entry in entries if entry.name.isdigit()):
            with contextlib.suppress(OSError):
                if (process / "comm").read_bytes() != b"slurmstepd\n":
                    continue
                own, is_roots = _read(process), process.stat().st_uid in (0, os.getuid())
                is_its = own and own.job_id == sluid and is_roots
                if is_its and (title := _STEP_TITLE.match((process / "cmdline").read_bytes())):
                    return title[1].decode()
    return sluid
