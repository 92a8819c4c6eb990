"""Implements the `jobs` source, which finds jobs without hooks and reports their starts and stops.

At each interval it asks every finder for the running jobs, and compares those with the jobs that it
knew. The known jobs are its saved position, so it also notices a job that ended while the agent was
down.
"""

import logging
import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import anyio
import msgspec

from gpustream import node
from gpustream.component import Check
from gpustream.errors import GpustreamError
from gpustream.events import JOB_START
from gpustream.jobs.job_events import StopReason, job_start, job_stop, job_tags
from gpustream.net.kubernetes_access import ApiAccess
from gpustream.options import Duration, OptionError, between
from gpustream.records import Record
from gpustream.sources.base import Batch, Source, SourceContext, SourceOptions, services_of
from gpustream.sources.jobs.finder import Finder, FoundJob
from gpustream.sources.jobs.folder import FolderFinder
from gpustream.sources.jobs.kubelet import KubeletFinder
from gpustream.sources.jobs.pod_details import PodDetails
from gpustream.sources.jobs.processes import ProcessFinder
from gpustream.sources.jobs.resource_slices import ResourceSlices
from gpustream.sources.services import SourceTraits
from gpustream.units import format_duration
from gpustream.wording import still_trying

logger = logging.getLogger(__name__)

_VERSION = 1
# A job may be missed this many times in a row without being stopped, because a look can catch a
# file while it is being written, or a job between two of its processes.
_MOST_MISSES = 1


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"this is not a regular expression: {error.msg}") from None
    return text


class JobsSourceOptions(ApiAccess, SourceOptions):
    """These are the options of the `jobs` source."""

    cgroups: bool = True
    """Whether to find jobs from the cgroups of the processes on the GPUs."""
    mapping_dir: Path | None = None
    """The path of dcgm-exporter's job mapping folder."""
    kubelet: Path | None = None
    """The path of the kubelet's pod-resources socket. It needs `pip install
    'gpustream[kubelet]'`."""
    resources: tuple[str, ...] = ()
    """The names of further Kubernetes resources, or DRA drivers, that are GPUs. NVIDIA's and
    AMD's always count."""
    pod_details: bool = False
    """Whether to ask Kubernetes' API server for each pod's UID and owner."""
    pod_labels: tuple[Annotated[str, _pattern], ...] = ()
    """Regular expressions. A pod's label becomes a tag if one of them is found in its name, so `.`
    takes them all. This implies `pod_details`."""
    dra: bool = False
    """Whether to find the GPUs that pods have through Dynamic Resource Allocation. This reads the
    node's ResourceSlices from the API server."""
    interval: Annotated[Duration, between(0.1, 3600, format_duration)] = 5.0
    """The time between two looks for jobs."""
    required: bool = False
    """Whether a failure of this source ends the run."""

    def __post_init__(self) -> None:
        if not (self.cgroups or self.mapping_dir or self.kubelet):
            raise OptionError("it would look nowhere; name a `mapping_dir` or `kubelet`", "cgroups")
        if self.resources and not self.kubelet:
            raise OptionError("these need `kubelet`", "resources")
        for key in ("pod_details", "pod_labels", "dra"):
            if getattr(self, key) and not self.kubelet:
                raise OptionError("this needs `kubelet`", key)


class _JobsPosition(msgspec.Struct):
    """This is the source's saved position. It is valid only in the boot in which it was saved."""

    v: int = _VERSION
    boot_id: str | None = None
    known: dict[str, dict[str, FoundJob]] = {}
    """This holds the running jobs, by origin and then by job id."""


class JobsSource(Source):
    """This emits a `job_start` or `job_stop` event whenever a finder's list of jobs changes."""

    options: JobsSourceOptions
    is_auxiliary = True
    traits = SourceTraits(reads_first=True)

    def fields(self) -> set[str]:
        return set()

    def is_endless(self) -> bool:
        return False

    def check(self, check: Check) -> None:
        options = self.options
        if options.kubelet and not find_spec("grpc"):
            check.error("this needs grpcio: pip install 'gpustream[kubelet]'", "kubelet")
        if options.mapping_dir and os.path.isfile(options.mapping_dir):  # noqa: PTH113
            check.error("this is a file; name the folder that it is in", "mapping_dir")
        for key in ("cgroups", "mapping_dir", "kubelet"):
            if getattr(options, key):
                check.claim(("jobs", key), "another `jobs` source has this", key)

    async def probe(self, context: SourceContext) -> str:
        options = self.options
        if options.pod_details or options.pod_labels:
            await PodDetails(options, ()).probe()
        if options.dra:
            await ResourceSlices(options, context.host.lower()).read()
        return await super().probe(context)

    async def open(self, context: SourceContext) -> None:
        options, self._host = self.options, context.host
        saved = msgspec.convert(context.position or {}, _JobsPosition)
        is_valid = (saved.v, saved.boot_id) == (_VERSION, node.boot_id())
        self._known = saved.known if is_valid else {}
        self._finders: list[Finder] = []
        self._problems: set[str] = set()
        if options.mapping_dir:
            self._finders.append(FolderFinder(options.mapping_dir))
        if options.kubelet:
            self._finders.append(
                kubelet := KubeletFinder(options.kubelet, options.resources, context.host)
            )
            if options.pod_details or options.pod_labels:
                kubelet.details = PodDetails(options, options.pod_labels)
            if options.dra:
                kubelet.slices = ResourceSlices(options, context.host.lower())
        if options.cgroups:
            # Pods are left to the kubelet if possible, since a cgroup gives only a pod's UID.
            with_pods = not options.kubelet
            engines = services_of(context).engines
            self._finders.append(ProcessFinder(engines, options.interval, with_pods))
        try:
            self._first: Batch | None = await self._look(is_first=True)
        except BaseException:
            await self.close()
            raise
        # The driver polls at the same interval, so this puts each look just after a fresh poll.
        self._due = anyio.current_time() + min(options.interval / 2, 0.25)

    async def read(self) -> Batch:
        first, self._first = self._first, None
        if first:
            return first
        self._due = max(self._due + self.options.interval, anyio.current_time())
        await anyio.sleep_until(self._due)
        return await self._look(is_first=False)

    async def close(self) -> None:
        for finder in self._finders:
            await finder.close()

    async def _look(self, is_first: bool) -> Batch:
        """Ask every finder, and return the events for the jobs that have started or stopped."""
        # The time is taken first, so that a job which a hook stops during the look does not seem
        # to start again after its stop.
        now = node.now_us()
        had_any = any(self._known.values())
        looks = await self._ask_finders()
        events = []
        for origin in dict.fromkeys([*self._known, *looks]):
            events += self._compare(origin, looks.get(origin, {}), now, is_first)
        # Each event gets its own time. Two events of one job can have the same tags, and a database
        # would keep only one of them.
        events = [msgspec.structs.replace(e, time_us=e.time_us + n) for n, e in enumerate(events)]
        for event in (event for event in events if event.tags["event"] == JOB_START):
            # After a restart the job's stop is given this time, and a stop that is earlier than
            # the start would be ignored.
            self._known[str(event.values["origin"])][event.tags["id"]].seen_us = event.time_us + 1
        if not (had_any or events):
            return Batch([])
        return Batch(
            events, msgspec.to_builtins(_JobsPosition(_VERSION, node.boot_id(), self._known))
        )

    async def _ask_finders(self) -> dict[str, dict[str, FoundJob] | None]:
        """Return each finder's jobs by origin, with None for a finder that failed or cannot tell.

        A failure is logged, and is raised only if every finder has failed.
        """
        looks: dict[str, dict[str, FoundJob] | None] = {}
        problems = []
        for finder in self._finders:
            try:
                looks[finder.origin] = await finder.look()
            except GpustreamError as error:
                looks[finder.origin] = None
                problems.append(str(error))
        if len(problems) == len(self._finders):
            raise GpustreamError("; ".join(problems))
        for problem in set(problems) - self._problems:
            logger.warning("%s: %s", self.options.name, still_trying(problem))
        self._problems = set(problems)
        return looks

    def _compare(
        self, origin: Any, found: dict[str, FoundJob] | None, now: int, is_first: bool
    ) -> list[Record]:
        """Update one origin's known jobs from what its finder found, and return the resulting
        events.
        """
        known = self._known.setdefault(origin, {})
        starts = dict(found or {})
        events = []
        for job_id, job in list(known.items()):
            is_over = bool(job.cgroup) and not os.path.isdir(job.cgroup or "")  # noqa: PTH112
            seen = starts.get(job_id)
            is_there = seen and (origin == "cgroup" or seen.continues(job))
            if not is_over and (job.cgroup or is_there):
                job.misses, job.seen_us = 0, now
                continue
            if found is not None:
                job.misses += 1
            if is_over or job.misses > (0 if is_first else _MOST_MISSES):
                tags = job_tags(self._host, job_id, known.pop(job_id).about)
                # A job that ended while the agent was down is charged only until it was last seen.
                time_us = job.seen_us if is_first else now
                reason: StopReason | None = "step_ended" if is_over and job.is_only_a_step else None
                events.append(job_stop(time_us, tags, origin, is_over, reason=reason))
            if is_over or job_id in known:
                starts.pop(job_id, None)
        stopped = {event.tags["id"] for event in events}
        for job_id, seen in starts.items():
            if seen.has_unknown_devices and not seen.devices:
                continue
            job = known.setdefault(job_id, msgspec.structs.replace(seen, devices=[], seen_us=now))
            # The API server may have been away when the pod was first seen.
            has_details_now = "pod_uid" in seen.about and "pod_uid" not in job.about
            if is_first or has_details_now or not set(seen.devices).issubset(job.devices):
                job.about = seen.about if has_details_now else job.about
                job.devices = list(dict.fromkeys(job.devices + seen.devices))
                time_us = node.now_us() + 1 if job_id in stopped else now
                tags = job_tags(self._host, job_id, job.about)
                events.append(job_start(time_us, tags, origin, job.devices))
        return events
