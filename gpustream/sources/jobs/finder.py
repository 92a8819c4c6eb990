"""Defines the interface of a finder, which lists the running jobs from one kind of evidence."""

from abc import ABC, abstractmethod
from typing import ClassVar

import msgspec

from gpustream.jobs.job_events import Origin


class FoundJob(msgspec.Struct, omit_defaults=True):
    """This is a job that a finder has seen.

    It is saved in the source's position, so its attribute names must not change.
    """

    about: dict[str, str]
    """These are the job's descriptive tags, such as `scheduler` and `user`."""
    devices: list[str]
    cgroup: str | None = None
    """This is the path of the job's cgroup folder, which exists for as long as the job does."""
    is_only_a_step: bool = False
    """This is true if Slurm keeps that folder only while a step runs here, and may create it
    again."""
    misses: int = 0
    """This counts the looks in a row that have not found the job."""
    seen_us: int = 0
    """This is the last time at which the job was known to be running."""
    has_unknown_devices: bool = False
    """This is true if the job holds more devices, which cannot be named just now."""

    def continues(self, known: "FoundJob") -> bool:
        """Return whether this is still the known job, and not a recreated pod of the same name."""
        uids = {job.about["pod_uid"] for job in (self, known) if "pod_uid" in job.about}
        keeps_all_gpus = self.has_unknown_devices or set(known.devices).issubset(self.devices)
        is_same_pod = len(uids) < 2
        return keeps_all_gpus and is_same_pod


class Finder(ABC):
    """A finder lists the running jobs from one place, such as the kubelet or the cgroups."""

    origin: ClassVar[Origin]

    @abstractmethod
    async def look(self) -> dict[str, FoundJob] | None:
        """Return the running jobs by id, or None if it cannot be told just now which are running.

        Raise GpustreamError if the place cannot be read.
        """

    async def close(self) -> None:  # noqa: B027 - not every finder has to
        """Release whatever the finder holds."""
