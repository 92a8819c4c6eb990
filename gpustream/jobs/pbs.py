"""Recognises that a PBS cgroup and a PBS hook's request are about the same job.

The hook knows a job as `123.server`, or as `123[4].server` in an array. On cgroup v2 the job's
cgroup has only the number, sometimes with a suffix such as `.2` whose meaning PBS does not
document.
"""

import re
from collections.abc import Iterable

from gpustream.jobs.meter import names_device
from gpustream.jobs.totals import Job

_FROM_A_CGROUP = re.compile(r"([0-9]+)(?:\.[0-9]+)?")
_IN_FULL = re.compile(r"([0-9]+)(\[[0-9]+\])?\..*[^0-9].*")


def same_job_by_other_id(job_id: str, devices: list[str], jobs: Iterable[Job]) -> Job | None:
    """Return the job among these that is the PBS job `job_id` under its other id."""
    for job in (job for job in jobs if job.tags.get("scheduler") == "pbs"):
        for short_id, full_id in ((job_id, job.id), (job.id, job_id)):
            short, full = _FROM_A_CGROUP.fullmatch(short_id), _IN_FULL.fullmatch(full_id)
            # The members of an array have one number, so only their GPUs tell them apart.
            if short and full and short[1] == full[1] and (not full[2] or _holds(job, devices)):
                return job
    return None


def _holds(job: Job, devices: list[str]) -> bool:
    """Return whether the job has, or was given, any of the named devices."""
    return any(
        name in job.wanted or any(names_device(name, holding.tags) for holding in job.holdings)
        for name in devices
    )
