"""Takes the word of hooks and commands that a job has started or stopped."""

import logging
import math
from collections import deque
from collections.abc import Callable

import anyio
import anyio.lowlevel
import anyio.to_thread

from gpustream.errors import GpustreamError
from gpustream.jobs.accounting import HostAccounting, JobReport
from gpustream.jobs.job_events import (
    FINDERS,
    StopReason,
    job_start,
    job_stop,
    job_tags,
    jobs_uncounted,
)
from gpustream.jobs.meter import names_device
from gpustream.jobs.totals import Job
from gpustream.node import now_us
from gpustream.records import Record
from gpustream.runtime.job_inbox import InboxNote, JobInbox, JobRequest
from gpustream.runtime.pipeline import Pipeline
from gpustream.storage.store import State, Store
from gpustream.transforms.jobs.lifecycle import MOST_JOBS
from gpustream.transforms.jobs.transform import Jobs
from gpustream.watch.pool import EnginePool
from gpustream.wording import listed

logger = logging.getLogger(__name__)

_INBOX_SECONDS = 2.0
_IDLE_SECONDS = 30.0  # until a reload adds `jobs`
_STALL_SECONDS = 0.2
_LOOK_SECONDS = 0.02
_CROSSING_US = 60_000_000
_NOTES_AT_ONCE = 200
_APPLIED = "applied_notes"
_FULL_INBOX = (
    "the inbox filled up while the agent was away, so the hooks have dropped later starts and "
    "stops; those jobs have no bill. Check `gpustream job list --running` against the scheduler"
)


class JobRequests:
    def __init__(self, flow: Pipeline, store: Store) -> None:
        self._flow, self._store = flow, store
        self._engines: EnginePool | None = None
        self._inbox = JobInbox(store.folder / "inbox") if store.folder else None
        self._noted: deque[tuple[str, str, int | None]] = deque(maxlen=2 * MOST_JOBS)
        """The verb, job and attempt of the latest notes that were taken."""
        self._applied: set[str] = set()
        """The digests of the notes that have been applied, and whose files may still be there."""
        self._reading = anyio.Lock()
        self._begun = anyio.Event()
        self._overdue_at = math.inf
        self._last_us = 0

    def state(self) -> State:
        """Saved with the jobs, this keeps a restart from billing a note's job a second time."""
        return {_APPLIED: sorted(self._applied) or None}

    async def finish_earlier_boots(self) -> None:
        """Take the notes from before the node booted, ahead of the event that ends all its jobs."""
        await self._take_notes(only_earlier_boots=True)

    async def begin(self, engines: EnginePool) -> None:
        """Before any sample, or a job that has ended meanwhile would be charged up to now."""
        self._engines = engines
        await self._take_notes()
        self._stop_strays()
        self._begun.set()

    async def run(self) -> None:
        try:
            while True:
                await anyio.sleep(_INBOX_SECONDS if self._find() else _IDLE_SECONDS)
                # While notes are being applied, some have a digest here and are not yet `taken`.
                if self._inbox and not self._reading.locked() and (taken := self._inbox.taken()):
                    applied = set(self._applied)
                    await self._store.flush()
                    await self._inbox.remove(taken)
                    self._applied -= applied
                await self._take_notes()
                self._stop_strays()
        finally:
            self._interrupt()

    async def catch_up(self) -> None:
        """After a stall, take the hooks' notes before the samples that have piled up."""
        if anyio.current_time() > self._overdue_at:
            await self._take_notes()

    def reports(self, job_id: str | None = None) -> list[JobReport]:
        return self._jobs().reports(now_us(), job_id)

    def latest(self, job_id: str) -> JobReport | None:
        return next(reversed(self.reports(job_id)), None)

    async def start(
        self, request: JobRequest, has_hung_up: Callable[[], bool]
    ) -> tuple[JobReport | None, bool]:
        """The job, and whether this was news."""
        if request.has_kernel_names:
            await anyio.to_thread.run_sync(request.resolve_kernel_names, abandon_on_cancel=True)
        books = await self._books()
        before = books.running.get(request.job_id)
        if before and not request.devices:
            request.devices = list(before.wanted)
        is_copy = has_hung_up() and self._was_noted("start", request)
        if not is_copy and not self._is_repeat(request, before):
            self._check_devices(request, [meter.tags for meter in books.pages.meters.values()])
            is_full = not before and len(books.running) >= MOST_JOBS
            await self._inject("start", request)  # which raises the alert if there is no room
            if is_full and request.job_id not in books.running:
                raise GpustreamError(f"{MOST_JOBS} jobs are running already, which is the most")
        return self.latest(request.job_id), books.running.get(request.job_id) is not before

    async def stop(
        self, request: JobRequest, has_hung_up: Callable[[], bool]
    ) -> tuple[JobReport | None, bool]:
        """The job if there is or was one, and whether this was news."""
        books = await self._books()
        known = books.open_jobs(request.job_id)
        job = next((one for one in known if one.stop_us is None or one.resumable_us), None)
        if job and not (has_hung_up() and self._was_noted("stop", request)):
            await self._inject("stop", request)
        with anyio.move_on_after(request.wait_seconds):
            while any(one.stop_us for one in books.open_jobs(request.job_id)):  # noqa: ASYNC110
                await anyio.sleep(_LOOK_SECONDS)
        return self.latest(request.job_id), bool(job and job.stop_us)

    def _was_noted(self, verb: str, request: JobRequest) -> bool:
        """A hook that gives up on a stalled agent leaves a note, but its request still arrives."""
        return (verb, request.job_id, request.attempt) in self._noted

    async def _books(self) -> HostAccounting:
        """Once the inbox is read, or a stop could overtake its start."""
        await self._begun.wait()
        await self._take_notes()
        return self._jobs().accounting[self._flow.pipeline.host]

    def _is_repeat(self, request: JobRequest, running: Job | None) -> bool:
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

    def _stop_strays(self) -> None:
        """Those that a `jobs` source had found, which the pipeline has no more."""
        sources, host = self._flow.pipeline.sources, self._flow.pipeline.host
        if any(one.reads_first or not one.live for one in sources) or not (jobs := self._find()):
            return
        running = jobs.accounting[host].running.values()
        found = [(job, one) for job in running for one in FINDERS if one in job.origins]
        for job, origin in found:
            self._flow.inject([job_stop(now_us(), job.tags, origin)])

    def _interrupt(self) -> None:
        """End the running jobs of a live agent that stops and will not remember them."""
        is_live = any(source.live for source in self._flow.pipeline.sources)
        if self._store.folder or not is_live or not (jobs := self._find()):
            return
        own = jobs.accounting[self._flow.pipeline.host].pages.jobs
        self._stop_now([job for job in own if not job.stop_us or job.resumable_us], "interrupted")

    def _stop_now(self, jobs: list[Job], reason: StopReason, time_us: int | None = None) -> None:
        stops = [
            job_stop(max(time_us or now_us(), job.since_us), job.tags, "command", reason=reason)
            for job in jobs
        ]
        if stops:
            self._flow.inject(stops)

    def _check_devices(self, request: JobRequest, sampled: list[dict[str, str]]) -> None:
        """Slices are known only by their samples, so before any has come they are believed."""
        known = sampled + (self._engines.gpus() if self._engines else [])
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

    def _find(self) -> Jobs | None:
        return next((one for one in self._flow.transforms() if isinstance(one, Jobs)), None)

    def _jobs(self) -> Jobs:
        if not (jobs := self._find()):
            raise GpustreamError("the agent counts no jobs; add `- type: jobs` to its transforms")
        return jobs

    async def _inject(self, verb: str, request: JobRequest) -> None:
        self._flow.note_clock()
        time_us = now_us()
        # Two apart, as a job's `ended` can be a microsecond after its stop.
        self._last_us = self._last_us + 2 if 0 <= self._last_us + 2 - time_us < 1000 else time_us
        self._flow.inject([self._event(verb, self._last_us, request)])
        await self._store.flush()

    def _event(self, verb: str, time_us: int, request: JobRequest) -> Record:
        about = {"user": request.user, "scheduler": request.scheduler}
        tags = job_tags(self._flow.pipeline.host, request.job_id, about)
        if verb == "start":
            devices = request.devices or ["all"]
            return job_start(time_us, tags, "command", devices, request.attempt, request.exclusive)
        reason: StopReason = "abandoned" if request.abandoned else "stopped"
        return job_stop(time_us, tags, "command", attempt=request.attempt, reason=reason)

    async def _take_notes(self, only_earlier_boots: bool = False) -> None:
        if not (inbox := self._inbox) or not (jobs := self._find()):
            self._overdue_at = math.inf
            return
        async with self._reading:
            notes, host = await inbox.read(), self._flow.pipeline.host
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
                self._flow.inject([jobs_uncounted(now_us(), host, _FULL_INBOX)])
            self._overdue_at = anyio.current_time() + _INBOX_SECONDS + _STALL_SECONDS

    async def _apply_notes(self, inbox: JobInbox, notes: list[InboxNote]) -> None:
        done = 0
        try:
            while some := notes[done : done + _NOTES_AT_ONCE]:
                now, done = now_us(), done + len(some)
                self._applied.update(note.digest() for note in some)
                self._noted += ((n.verb, n.request.job_id, n.request.attempt) for n in some)
                self._flow.inject(
                    [self._event(n.verb, min(n.time_us, now), n.request) for n in some]
                )
                await anyio.lowlevel.checkpoint()
        finally:
            inbox.take(notes[:done])
