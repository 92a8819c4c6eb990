"""Defines the options of the `jobs` transform."""

from typing import Annotated

from gpustream.options import Duration, Span, between
from gpustream.transforms.base import TransformOptions
from gpustream.units import format_duration

MOST_XID_JOBS = 100


class JobsOptions(TransformOptions):
    idle_below: Annotated[float, between(0, 100)] = 1.0
    """The utilisation, in percent, under which a GPU counts as idle."""
    idle_for: Duration = 1800.0
    """How long all of a job's GPUs must be idle before `job_idle` fires, or some of them before
    `job_gpu_idle` does. `0` turns both off."""
    stall_for: Duration = 600.0
    """How long a job's GPUs must wait in vain before `job_stalled` fires. `0` turns it off."""
    xid_jobs: Annotated[int, between(0, MOST_XID_JOBS)] = 2
    """How many jobs must have application Xids on one GPU before `xid_across_jobs` fires. `0` turns
    it off."""
    xid_within: Span = 86400.0
    """The time within which those Xids must come. The alert resolves after as long without one."""
    every: Annotated[Duration, between(0.1, 86400, format_duration)] = 60.0
    """The time between two records of a running job."""
    tag_samples: bool = False
    """Whether samples get the tags of their job. Each job then makes new series in a database."""
    expire_after: Annotated[Duration, between(1, show=format_duration)] = 60 * 86400.0
    """The age at which a job is ended if only a command or a hook knows of it, in case its stop was
    lost."""
    step_gap: Annotated[Duration, between(0, 86400, format_duration)] = 600.0
    """The longest pause between two steps of a Slurm job that is known only from its cgroup. After
    a longer one, the next step counts as a new job."""
    history: Annotated[int, between(1, 10_000)] = 500
    """How many ended jobs are kept for `job list` and `job show`."""
