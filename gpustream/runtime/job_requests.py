"""Turns start and stop requests, from scheduler hooks and the CLI, into job events.

A request normally comes over the control socket. If the agent is down or slow, a hook leaves a note
in the inbox instead (see `job_inbox`). The notes are always applied before a newer request, so that
a stop cannot overtake its start.
"""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import anyio
import anyio.lowlevel
import anyio.to_thread

from gpustream.errors import GpustreamError
from gpustream.jobs.job_events import (
    FINDERS,
    MOST_JOBS,
    StopReason,
    job_start,
    job_stop,
    job_tags,
    jobs_uncounted,
)
from gpustream.jobs.meter import names_device
from gpustream.node import now_us
from gpustream.records import Record
from gpustream.runtime.inputs.live import LiveInput
from gpustream.runtime.job_inbox import InboxNote, JobInbox, JobRequest
from gpustream.runtime.open_drivers import OpenDrivers
from gpustream.runtime.pipeline import Pipeline
from gpustream.storage.store import State, Store
from gpustream.wording import listed

if TYPE_CHECKING:  # A pipeline that counts no jobs saves the memory of these modules.
    from gpustream.jobs.accounting import HostAccounting, JobReport
    from gpustream.jobs.totals import Job
    from gpustream.transforms.jobs.transform import Jobs

logger = logging.getLogger(__name__)

_INBOX_SECONDS = 2.0
# Without a `jobs` transform, this is how often to look whether a reload has added one.
_IDLE_SECONDS = 30.0
_STALL_SECONDS = 0.2
_LOOK_SECONDS = 0.02
_CROSSING_US = 60_000_000
_NOTES_AT_ONCE = 200
_APPLIED = "applied_notes"
_FULL_INBOX = (
    "the inbox filled up while the agent was away, so the hooks have dropped later starts and "
    "stops; those jobs are not counted. Check `gpustream job list --running` against the scheduler"
)


class JobRequests:
    """This emits `job_start` and `job_stop` events, and answers with the job's totals."""

    def __init__(
        self, pipeline: Pipeline, store: Store, live: LiveInput, drivers: OpenDrivers
    ) -> None:
        self._pipeline, self._store, self._live, self._drivers = pipeline, store, live, drivers
        self._inbox = JobInbox(store.folder / "inbox") if store.folder else None
        self._noted: deque[tuple[str, str, int | None]] = deque(maxlen=2 * MOST_JOBS)
        """These are the verb, job and attempt of the latest notes that were taken from the
        inbox."""
        self._applied: set[str] = set()
        """These are the digests of the notes that have been applied, but not yet deleted."""
        self._reading = anyio.Lock()
        self._begun = anyio.Event()
        self._overdue_at = math.inf
        self._last_us = 0

    def state(self) -> State:
        """Return which notes have been applied, so that a restart does not count a job twice."""
        return {_APPLIED: sorted(self._applied) or None}

    async def finish_earlier_boots(self) -> None:
        """Take the notes from before the node booted, ahead of the event that ends all its jobs."""
        await self._take_notes(only_earlier_boots=True)

    async def begin(self) -> None:
        """Apply the waiting notes before any sample, or an ended job would be charged up to now."""
        await self._take_notes()
        self._stop_unwatched_jobs()
        self._begun.set()

    async def run(self) -> None:
        """Apply new notes every few seconds, and delete each one once its effect has been saved."""
        try:
            while True:
                await anyio.sleep(_INBOX_SECONDS if self._jobs_transform() else _IDLE_SECONDS)
                # While notes are being applied, some have a digest here and are not yet `taken`.
                if self._inbox and not self._reading.locked() and (taken := self._inbox.taken()):
                    applied = set(self._applied)
                    await self._store.flush()
                    await self._inbox.remove(taken)
                    self._applied -= applied
                await self._take_notes()
                self._stop_unwatched_jobs()
        finally:
            self._interrupt()

    async def catch_up(self) -> None:
        """After a stall, take the hooks' notes before the samples that have piled up."""
        if anyio.current_time() > self._overdue_at:
            await self._take_notes()

    def reports(self, job_id: str | None = None) -> list[JobReport]:
        """Return the totals of every known job, or of each job with this id."""
        return self._require_jobs().reports(now_us(), job_id)

    def latest(self, job_id: str) -> JobReport | None:
        """Return the totals of the latest job with this id."""
        return next(reversed(self.reports(job_id)), None)

    async def start(
        self, request: JobRequest, has_hung_up: Callable[[], bool]
    ) -> tuple[JobReport | None, bool]:
        """Start a job. Return its totals, and whether it was not running before.

        `has_hung_up` says whether the caller has stopped waiting, and so may have left a note too.
        """
        if request.has_kernel_names:
            await anyio.to_thread.run_sync(request.resolve_kernel_names, abandon_on_cancel=True)
        accounting = await self._accounting()
        before = accounting.running.get(request.job_id)
        if before and not request.devices:
            request.devices = list(before.wanted)
        is_copy = has_hung_up() and self._was_noted("start", request)
        if not is_copy and not self._is_repeat(request, before):
            self._check_devices(request, [meter.tags for meter in accounting.saved.meters.values()])
            is_full = not before and len(accounting.running) >= MOST_JOBS
            await self._inject("start", request)  # This raises an alert if there is no room.
            if is_full and request.job_id not in accounting.running:
                raise GpustreamError(f"{MOST_JOBS} jobs are running already, which is the most")
        return self.latest(request.job_id), accounting.running.get(request.job_id) is not before

    async def stop(
        self, request: JobRequest, has_hung_up: Callable[[], bool]
    ) -> tuple[JobReport | None, bool]:
        """Stop a job, and wait a little for its last samples.

        Return its totals if it is known, and whether this request stopped it.
        """
        accounting = await self._accounting()
        known = accounting.open_jobs(request.job_id)
        job = next((job for job in known if job.stop_us is None or job.resumable_us), None)
        if job and not (has_hung_up() and self._was_noted("stop", request)):
            await self._inject("stop", request)
        with anyio.move_on_after(request.wait_seconds):
            while any(other.stop_us for other in accounting.open_jobs(request.job_id)):  # noqa: ASYNC110
                await anyio.sleep(_LOOK_SECONDS)
        return self.latest(request.job_id), bool(job and job.stop_us)

    def _was_noted(self, verb: str, request: JobRequest) -> bool:
        """Return whether a note has said the same.

        A hook that gives up on a stalled agent leaves a note, but its request still arrives.
        """
        return (verb, request.job_id, request.attempt) in self._noted

    async def _accounting(self) -> HostAccounting:
        """Return this host's jobs, after applying every note that is waiting."""
        await self._begun.wait()
        await self._take_notes()
        return self._require_jobs().accounting[self._pipeline.config.host]

    def _is_repeat(self, request: JobRequest, running: Job | None) -> bool:
        """Return whether a start request says nothing new, and must not begin another job."""
        if running:
            is_same = "command" in running.origins and request.attempt in (None, running.attempt)
            return is_same and running.wanted.keys() >= set(request.devices or ())
        # PBS's periodic hook can cross with the job's epilogue. Slurm's prolog runs only once.
        can_cross = request.attempt is not None and request.scheduler != "slurm"
        last = self.latest(request.job_id) if can_cross else None
        return bool(
            last
            and last.job.values.get("attempt") == request.attempt
            and last.job.values.get("reason", "stopped") == "stopped"
            and now_us() - last.job.time_us < _CROSSING_US
        )

    def _stop_unwatched_jobs(self) -> None:
        """Stop the jobs that a `jobs` source found, if the pipeline no longer has that source."""
        sources, host = self._pipeline.config.sources, self._pipeline.config.host
        if any(source.traits.reads_first or not source.live for source in sources) or not (
            jobs := self._jobs_transform()
        ):
            return
        running = jobs.accounting[host].running.values()
        found = [(job, origin) for job in running for origin in FINDERS if origin in job.origins]
        for job, origin in found:
            self._pipeline.inject([job_stop(now_us(), job.tags, origin)])

    def _interrupt(self) -> None:
        """End the running jobs of a live agent that stops and will not remember them."""
        is_live = self._pipeline.config.has_live_source
        if self._store.folder or not is_live or not (jobs := self._jobs_transform()):
            return
        open_jobs = jobs.accounting[self._pipeline.config.host].saved.jobs
        self._stop_now(
            [job for job in open_jobs if not job.stop_us or job.resumable_us], "interrupted"
        )

    def _stop_now(self, jobs: list[Job], reason: StopReason, time_us: int | None = None) -> None:
        """Emit a `job_stop` for each of these jobs, at the given time or the present."""
        stops = [
            job_stop(max(time_us or now_us(), job.since_us), job.tags, "command", reason=reason)
            for job in jobs
        ]
        if stops:
            self._pipeline.inject(stops)

    def _check_devices(self, request: JobRequest, sampled: list[dict[str, str]]) -> None:
        """Refuse, or warn of, a request that names a GPU which this node does not have.

        MIG instances and partitions are known only from their samples, so their names are accepted
        until the first sample has come.
        """
        known = sampled + self._drivers.gpus()
        for name in request.devices or ():
            if (sampled or (known and name.isdigit())) and not any(
                names_device(name, tags) for tags in known
            ):
                here = listed(
                    [*dict.fromkeys(tags.get("index", tags["id"]) for tags in known)], ", "
                )
                problem = f"there is no GPU {name!r}; this node has {here}"
                if request.strict:
                    raise GpustreamError(problem)
                logger.warning("job %r: %s", request.job_id, problem)

    def _jobs_transform(self) -> Jobs | None:
        return next(iter(self._pipeline.jobs_transforms()), None)

    def _require_jobs(self) -> Jobs:
        if not self._pipeline.config.policy.watches_this_node:
            raise GpustreamError(
                "this pipeline reads from Kafka, and jobs are counted by the agents; run this on "
                "the job's node, or look in a sink that stores jobs, such as InfluxDB's `gpu_job`"
            )
        if not (jobs := self._jobs_transform()):
            raise GpustreamError("the agent counts no jobs; add `- type: jobs` to its transforms")
        return jobs

    async def _inject(self, verb: str, request: JobRequest) -> None:
        """Emit the request's event, and wait until it is saved."""
        self._live.check_clock()
        time_us = now_us()
        # Events are two microseconds apart, as a job's `ended` record can be one after its stop.
        self._last_us = self._last_us + 2 if 0 <= self._last_us + 2 - time_us < 1000 else time_us
        self._pipeline.inject([self._event(verb, self._last_us, request)])
        await self._store.flush()

    def _event(self, verb: str, time_us: int, request: JobRequest) -> Record:
        about = {"user": request.user, "scheduler": request.scheduler}
        about |= {"account": request.account, "partition": request.partition}
        tags = job_tags(self._pipeline.config.host, request.job_id, about)
        if verb == "start":
            devices = request.devices or ["all"]
            return job_start(time_us, tags, "command", devices, request.attempt, request.exclusive)
        reason: StopReason = "abandoned" if request.abandoned else "stopped"
        return job_stop(time_us, tags, "command", attempt=request.attempt, reason=reason)

    async def _take_notes(self, only_earlier_boots: bool = False) -> None:
        """Apply the notes in the inbox, those from before the last reboot first."""
        if not (inbox := self._inbox) or not (jobs := self._jobs_transform()):
            self._overdue_at = math.inf
            return
        async with self._reading:
            notes, host = await inbox.read(), self._pipeline.config.host
            if notes and (known := set(self._store.saved.pop(_APPLIED, ()))):
                inbox.take([note for note in notes if note.digest() in known])
                notes = [note for note in notes if note.digest() not in known]
                self._applied |= known
            if earlier := [note for note in notes if not note.is_of_this_boot()]:
                await self._apply_notes(inbox, earlier)
                # These jobs were still running at the last note before the reboot, so they end at
                # that note's time.
                started = {note.request.job_id for note in earlier}
                running = jobs.accounting[host].running.values()
                left = [
                    job
                    for job in running
                    if only_earlier_boots or job.id in started
                    if "command" in job.origins and job.since_us <= earlier[-1].time_us
                ]
                self._stop_now(left, "reboot", min(earlier[-1].time_us, now_us()))
            if only_earlier_boots:
                return
            await self._apply_notes(inbox, [note for note in notes if note.is_of_this_boot()])
            if inbox.was_full():
                self._pipeline.inject([jobs_uncounted(now_us(), host, _FULL_INBOX)])
            self._overdue_at = anyio.current_time() + _INBOX_SECONDS + _STALL_SECONDS

    async def _apply_notes(self, inbox: JobInbox, notes: list[InboxNote]) -> None:
        """Emit an event for each note, a few hundred at a time, so that sampling can go on."""
        done = 0
        try:
            while some := notes[done : done + _NOTES_AT_ONCE]:
                now, done = now_us(), done + len(some)
                self._applied.update(note.digest() for note in some)
                self._noted += ((n.verb, n.request.job_id, n.request.attempt) for n in some)
                self._pipeline.inject(
                    [self._event(n.verb, min(n.time_us, now), n.request) for n in some]
                )
                await anyio.lowlevel.checkpoint()
        finally:
            inbox.take(notes[:done])
