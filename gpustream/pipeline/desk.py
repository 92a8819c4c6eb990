"""Takes the word of hooks and commands that a job has started or stopped."""

import contextlib
import logging
from pathlib import Path
from typing import Annotated, Literal

import anyio
import anyio.to_thread
import msgspec

from gpustream import node
from gpustream.errors import GpustreamError, describe
from gpustream.jobs.books import Books, Report
from gpustream.jobs.meter import names_device
from gpustream.jobs.notices import FINDERS, LONGEST_NAME, job_start, job_stop, job_tags
from gpustream.jobs.totals import Job
from gpustream.node import now_us
from gpustream.pipeline.flow import Flow
from gpustream.pipeline.store import Store
from gpustream.records import Record
from gpustream.transforms.jobs import MOST_JOBS, Jobs
from gpustream.watch.pool import EnginePool
from gpustream.wording import listed

logger = logging.getLogger(__name__)

_INBOX_SECONDS = 2.0
_IDLE_SECONDS = 30.0  # until a reload adds `jobs`
_INBOX_PATIENCE_SECONDS = 1.0
_LARGEST_NOTE = 64 << 10
_LOOK_SECONDS = 0.02
_CROSSING_US = 60_000_000

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=LONGEST_NAME)]
_Text = Annotated[str, msgspec.Meta(max_length=LONGEST_NAME)]


class Request(msgspec.Struct):
    job_id: _Name
    devices: Annotated[list[_Name], msgspec.Meta(min_length=1, max_length=256)] | None = None
    """None is all, unless the job has its devices already."""
    strict: bool = False
    """Whether a device that is not here is an error. For a hook, the others should still count."""
    user: _Text = ""
    scheduler: _Text = ""
    attempt: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = None
    wait_seconds: Annotated[float, msgspec.Meta(ge=0, le=60)] = 0.0
    """For a stop: how long the answer may wait for the job's last samples."""


class _Note(msgspec.Struct):
    """What a hook leaves in the inbox when the agent does not answer."""

    v: Literal[1]
    verb: Literal["start", "stop"]
    time_us: Annotated[int, msgspec.Meta(ge=0)]
    request: Request


class Desk:
    def __init__(self, flow: Flow, store: Store) -> None:
        self._flow, self._store = flow, store
        self._engines: EnginePool | None = None
        self._inbox = store.folder / "inbox" if store.folder else None
        self._taken: set[Path] = set()
        """Notes that are removed once the state has them."""
        self._reading = anyio.Lock()
        self._begun = anyio.Event()
        self._last_us = 0

    async def begin(self, engines: EnginePool) -> None:
        """Before any sample, or a job that has ended meanwhile would be charged up to now."""
        self._engines = engines
        await self._take_notes()
        self._stop_strays()
        self._begun.set()

    async def run(self) -> None:
        while True:
            await anyio.sleep(_INBOX_SECONDS if self._find() else _IDLE_SECONDS)
            if taken := list(self._taken):
                await self._store.flush()
                await anyio.to_thread.run_sync(_remove, taken, abandon_on_cancel=True)
            await self._take_notes()
            self._stop_strays()

    def reports(self, job_id: str | None = None) -> list[Report]:
        return self._jobs().reports(now_us(), job_id)

    def latest(self, job_id: str) -> Report | None:
        return next(reversed(self.reports(job_id)), None)

    async def start(self, request: Request) -> tuple[Report | None, bool]:
        """The job, and whether this was news."""
        books = await self._books()
        before = books.running(request.job_id)
        if not before and len(books.pages.jobs) >= MOST_JOBS:
            raise GpustreamError(f"{MOST_JOBS} jobs are running already, which is the most")
        if before and not request.devices:
            request.devices = list(before.wanted)
        if not self._is_repeat(request, before):
            self._check_devices(request, [meter.tags for meter in books.pages.meters.values()])
            await self._inject("start", request)
        return self.latest(request.job_id), books.running(request.job_id) is not before

    async def stop(self, request: Request) -> tuple[Report | None, bool]:
        """The job if there is or was one, and whether this was news."""
        books = await self._books()
        if job := books.running(request.job_id):
            await self._inject("stop", request)
        with anyio.move_on_after(request.wait_seconds):
            while any(j.id == request.job_id and j.stop_us for j in books.pages.jobs):  # noqa: ASYNC110
                await anyio.sleep(_LOOK_SECONDS)
        return self.latest(request.job_id), bool(job and job.stop_us)

    async def _books(self) -> Books:
        """Once the inbox is read, or a stop could overtake its start."""
        await self._begun.wait()
        await self._take_notes()
        return self._jobs().books[self._flow.pipeline.host]

    def _is_repeat(self, request: Request, running: Job | None) -> bool:
        if running:
            is_same = "command" in running.origins and request.attempt in (None, running.attempt)
            return is_same and running.wanted.keys() >= set(request.devices or ())
        # A scheduler's periodic hook can cross with the job's epilogue.
        last = self.latest(request.job_id) if request.attempt is not None else None
        return bool(
            last
            and last.job.values.get("attempt") == request.attempt
            and last.job.values.get("reason", "stopped") == "stopped"
            and now_us() - last.job.time_us < _CROSSING_US
        )

    def _stop_strays(self) -> None:
        """Those that a `jobs` source had found, which the pipeline has no more."""
        sources, host = self._flow.pipeline.sources, self._flow.pipeline.host
        if any(one.explains_others or not one.live for one in sources) or not (
            jobs := self._find()
        ):
            return
        running = (job for job in jobs.books[host].pages.jobs if job.stop_us is None)
        found = [(job, one) for job in running for one in FINDERS if one in job.origins]
        for job, origin in found:
            self._flow.inject([job_stop(now_us(), job.tags, origin)])

    def _check_devices(self, request: Request, sampled: list[dict[str, str]]) -> None:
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

    async def _inject(self, verb: str, request: Request) -> None:
        self._flow.note_clock()
        time_us = now_us()
        # Two apart, as a job's `ended` can be a microsecond after its stop.
        self._last_us = self._last_us + 2 if 0 <= self._last_us + 2 - time_us < 1000 else time_us
        self._flow.inject([self._event(verb, self._last_us, request)])
        await self._store.flush()

    def _event(self, verb: str, time_us: int, request: Request) -> Record:
        about = {"user": request.user, "scheduler": request.scheduler}
        tags = job_tags(self._flow.pipeline.host, request.job_id, about)
        if verb == "start":
            return job_start(time_us, tags, "command", request.devices or ["all"], request.attempt)
        return job_stop(time_us, tags, "command", is_final=True, attempt=request.attempt)

    async def _take_notes(self) -> None:
        if not self._inbox or not self._find():
            return
        with anyio.move_on_after(_INBOX_PATIENCE_SECONDS):
            async with self._reading:
                self._hand_in(
                    await anyio.to_thread.run_sync(
                        _read_inbox, self._inbox, self._taken, abandon_on_cancel=True
                    )
                )

    def _hand_in(self, found: dict[Path, _Note | None]) -> None:
        fresh = [note for note in found.values() if note]
        self._taken, booted_us, now = set(found), node.boot_time_us(), now_us()
        # No reboot would come to end a job from before the last one.
        events = [
            self._event(note.verb, min(note.time_us, now), note.request)
            for note in sorted(fresh, key=lambda note: note.time_us)
            if note.time_us > booted_us
        ]
        if events:
            self._flow.inject(events)


def _read_inbox(folder: Path, taken: set[Path]) -> dict[Path, _Note | None]:
    """None for a note that is bad, or has been `taken`."""
    notes: dict[Path, _Note | None] = {}
    with contextlib.suppress(OSError):  # `storage_down` tells of that
        folder.mkdir(mode=0o770, exist_ok=True)
        notes = dict.fromkeys(path for path in folder.glob("*.json") if path.is_file())
    for path in notes.keys() - taken:
        try:
            with path.open("rb") as file:
                notes[path] = msgspec.json.decode(file.read(_LARGEST_NOTE), type=_Note)
        except (OSError, msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            logger.warning("%s is skipped: %s", path, describe(error))
    return notes


def _remove(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
