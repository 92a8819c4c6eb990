"""Finds jobs by the cgroups of the processes on the GPUs."""

import contextlib
import os

import anyio

from gpustream import node
from gpustream.drivers.cgroups import membership
from gpustream.records import Record
from gpustream.sources.jobs.finder import Finder, FoundJob
from gpustream.wakeup import Signal
from gpustream.watch.engine import Engine, WatchRequest
from gpustream.watch.pool import HARDWARE_DRIVERS, EnginePool

_FIRST_POLL_SECONDS = 1.0


class ProcessFinder(Finder):
    """This finds the jobs that have a process on a GPU.

    It adds a watch to the drivers that other sources have opened. That watch's samples come only
    here, and do not enter the pipeline.
    """

    origin = "cgroup"
    feeds_pipeline = False

    def __init__(self, pool: EnginePool, interval: float, with_pods: bool) -> None:
        self._pool, self._with_pods = pool, with_pods
        self._watch = WatchRequest(None, ("up", "process_memory_bytes"), interval, name="jobs")
        self._engines: list[Engine] = []
        self._records: dict[str, Record] = {}
        self._arrived = Signal()

    def deliver(self, records: list[Record], read_seconds: float) -> None:
        """Keep the latest sample of each GPU and process until the next look."""
        self._records.update((record.tags["id"], record) for record in records)
        self._arrived.notify()

    def kept(self) -> int:
        """Return how many samples are being kept."""
        return len(self._records)

    async def look(self) -> dict[str, FoundJob] | None:
        engines = [engine for engine in self._pool.engines() if engine.driver in HARDWARE_DRIVERS]
        new = [engine for engine in engines if engine not in self._engines]
        self._engines = engines
        for engine in new:
            engine.subscribe(self, [self._watch])
        with anyio.move_on_after(_FIRST_POLL_SECONDS):
            while any(gpu["id"] not in self._records for engine in new for gpu in engine.gpus):
                await self._arrived.wait()
        records, self._records = self._records.values(), {}
        if not any(record.values.get("up") for record in records):
            return None
        found: dict[str, FoundJob] = {}
        for tags in (record.tags for record in records if "job_id" in record.tags):
            if tags["scheduler"] == "kubernetes" and not self._with_pods:
                continue
            if (job := found.get(tags["job_id"])) is None:
                about = {"scheduler": tags["scheduler"]}
                if tags["scheduler"] != "kubernetes":  # A user id in a pod names nobody.
                    about["user"] = tags.get("user", "")
                folder = _cgroup_folder(tags["process_id"])
                job = found[tags["job_id"]] = FoundJob(about, [], folder, _is_only_a_step(folder))
            job.devices.append(tags["parent"])
        return found

    async def close(self) -> None:
        for engine in self._engines:
            engine.subscribe(self, ())


def _cgroup_folder(pid: str) -> str | None:
    """Return the cgroup folder of a process's job, or None if the host's cgroups are hidden."""
    if not (job := membership(pid)) or ".." in job.folder.split("/"):
        return None
    folder = node.sysfs() / "fs/cgroup" / job.folder
    return str(folder) if os.path.isdir(folder) else None  # noqa: PTH112 - it never raises


def _is_only_a_step(folder: str | None) -> bool:
    """Return whether a Slurm job's cgroup holds only numbered steps, and so may go between them.

    The batch, extern and interactive steps last as long as the job, but numbered steps do not.
    """
    with contextlib.suppress(OSError):
        names = os.listdir(folder) if folder else []  # noqa: PTH208
        steps = [name.removeprefix("step_") for name in names if name.startswith("step_")]
        return bool(steps) and all(step.isdigit() for step in steps)
    return False
