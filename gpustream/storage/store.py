"""The one commit point: a batch enters every queue, and its position is noted, in one step.

With a state folder, that step reaches the disk together with the state of the transforms: within a
second, and before any sink sees an event, an alert or a job, for which it is synced too. Samples
that every sink takes within that second need no save, so a healthy node all but leaves its disk
alone.
"""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import anyio.to_thread
import msgspec
from anyio.abc import TaskStatus

from gpustream.records import Record
from gpustream.storage.database import FAILURES, StateRefused
from gpustream.storage.disk import Disk, SavePlan, SaveResult, StateLoss
from gpustream.storage.queue import Queue
from gpustream.storage.queue_set import QueueSet
from gpustream.wakeup import Signal

logger = logging.getLogger(__name__)

# With time for the save itself, so that a kill loses less than a second.
SAVE_SECONDS = 0.9
_IDLE_SECONDS = 4.5
# A save that nothing presses for waits this much longer for a moment with no samples on their way.
_LULL_SECONDS = 2.0
RECOVERY_SECONDS = 3.0
# An alert waits no longer than this for the disk.
_PATIENCE_SECONDS = 1.0
_STALL_SECONDS = 10.0
# Positions beyond this many are skipped; acknowledging a later one covers them.
_MOST_POSITIONS = 10_000

State = dict[str, Any]
"""By key, as JSON can hold it, or JSON's bytes. None removes a key, and one left out stays."""


class Position(NamedTuple):
    value: object
    acknowledge: Callable[[object], None]


class Store:
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.queues = QueueSet()
        self.saved: State = {}
        """What the last run left."""
        self.is_unread = False
        """An earlier run has left a state that cannot be read yet."""
        self.slow_saves = 0
        """How many saves took so long that alerts were let go without them."""
        self.on_release: Callable[[], None] = lambda: None
        self.on_late_state: Callable[[], None] = lambda: None
        self.is_state_due: Callable[[], bool] = lambda: False
        self._disk = Disk(folder) if folder else None
        self._failure: str | None = None
        self._commits = self._released = 0
        self._positions: deque[tuple[int, Position]] = deque()
        self._written: dict[str, bytes | None] = {}
        self._unwritten: dict[str, bytes | None] = {}
        self._wanted, self._progress = Signal(), Signal()
        self._busy_since = self._due = math.inf
        self._began = self._failed_at = -math.inf
        self._waiting = anyio.CancelScope()
        self._is_wanted = self._is_urgent = False
        self._is_running = self._is_closing = self._is_bypassed = False

    @property
    def problem(self) -> str | None:
        """Why something cannot be saved just now."""
        is_stalled = anyio.current_time() - self._busy_since > _STALL_SECONDS
        cause = "the disk does not answer" if is_stalled else self._failure
        return cause and f"{self.folder} cannot be used, so queues are in memory: {cause}"

    @property
    def loss(self) -> StateLoss | None:
        return self._disk.loss if self._disk else None

    @property
    def is_acknowledged(self) -> bool:
        return not self._positions

    async def open(self) -> None:
        """Raises Refused. Any other failure leaves the state in memory until the disk works."""
        if not (disk := self._disk):
            return
        try:
            state, survey = await anyio.to_thread.run_sync(disk.open, abandon_on_cancel=True)
        except FAILURES as error:
            self._note(error)
            self._is_bypassed = True
            self.is_unread = await anyio.to_thread.run_sync(disk.database.may_exist)
            return
        self.is_unread = False
        if disk.loss:
            logger.error("%s", disk.loss.message)
        elif not state:
            logger.info("%s has no saved state, so this is taken to be a first run", self.folder)
        saved = {key: msgspec.json.decode(data) for key, data in state.items()}
        self.queues.resume(saved, survey)
        self.saved = {key: value for key, value in saved.items() if not key.startswith("spool/")}
        self._written = {key: state[key] for key in self.saved}

    def use(self, queues: list[Queue]) -> None:
        """These are the queues of the pipeline's sinks."""
        self.queues.in_use = queues
        for queue in queues:
            queue.released = self._released
        self.on_progress()

    def commit(
        self,
        entries: list[tuple[Queue, list[Record]]],
        position: Position | None,
        now: float,
        age: float = 0.0,
    ) -> None:
        self._commits += 1
        for queue, records in entries:
            self._is_urgent |= queue.put(records, self._commits, now, age)
        if position:
            if len(self._positions) >= _MOST_POSITIONS:
                self._positions.pop()
            self._positions.append((self._commits, position))
            self._acknowledge()
        if not self._disk or self._is_bypassed:
            self._release(self._commits)
        elif self._is_urgent or any(
            own and queue.holds_samples_until_saved for queue, own in entries
        ):
            self.hurry()
        self._plan_save(now, age)

    def on_progress(self) -> None:
        """A sink has taken records."""
        self._acknowledge()
        if self.queues.needs_the_disk():
            self.hurry()
        self._plan_save(anyio.current_time())

    def _plan_save(self, now: float, age: float = 0.0) -> None:
        """Now is the cheapest time for one, unless samples are about to be sent."""
        if not self._disk:
            return
        since = now - self._began
        if waiting := self.queues.waiting():
            is_now = since >= SAVE_SECONDS and any(segment.has_file for segment in waiting)
        elif self.is_state_due():
            is_now = since >= SAVE_SECONDS * 0.8  # the next lull would come too late
        elif since >= (SAVE_SECONDS if self.queues.has_spent_files() else _IDLE_SECONDS):
            is_now = True
        else:
            self._set_due(math.inf)
            return
        if is_now:
            self.hurry()
        else:
            self._set_due(min(self._due, now - age + SAVE_SECONDS))

    def _set_due(self, due: float) -> None:
        if due != self._due:
            self._due = due
            self._waiting.deadline = self._next_save()

    def _next_save(self) -> float:
        pause = SAVE_SECONDS if self._failure else _IDLE_SECONDS + _LULL_SECONDS
        return min(self._due, self._began + pause)

    def hurry(self) -> None:
        self._is_wanted = True
        self._wanted.notify()

    async def flush(self) -> None:
        """Until what is committed is on disk, or the disk is known not to take it."""
        commit = self._commits
        self.hurry()
        while self._released < commit and self._is_running:
            await self._progress.wait()

    async def run(self, collect: Callable[[bool], State], *, task_status: TaskStatus[None]) -> None:
        """Saves until `close`. `collect` is told whether only samples have come since the last."""
        self._is_running, is_last = True, False
        task_status.started()
        while (disk := self._disk) and not is_last:
            with anyio.CancelScope(deadline=self._next_save()) as self._waiting:
                while not (self._is_closing or self._is_wanted):
                    await self._wanted.wait()
            is_last, self._is_wanted = self._is_closing, False
            self._began, self._due = anyio.current_time(), math.inf
            if not disk.database.is_open:
                await self._open_late()
            if disk.database.is_open:
                state = collect(not (self._is_urgent or is_last))
                await self._save(disk, state | self.queues.books(is_last), is_last)
        if disk:
            await anyio.to_thread.run_sync(disk.close, abandon_on_cancel=True)

    def close(self) -> None:
        """`run` saves once more, and ends."""
        self._is_closing = True
        self._wanted.notify()

    def abandon(self) -> None:
        """For a run that ends before `run` has begun."""
        if self._disk and not self._is_running:
            self._disk.close()

    async def _open_late(self) -> None:
        assert self._disk
        try:
            await self.open()
        except StateRefused as error:
            self._note(error)
        if self._disk.database.is_open:
            self.on_late_state()

    async def _save(self, disk: Disk, state: State, is_last: bool) -> None:
        for key, value in state.items():
            self._unwritten[key] = data = (
                value if isinstance(value, bytes | None) else msgspec.json.encode(value)
            )
            if data == self._written.get(key):
                del self._unwritten[key]
        commit, is_urgent, self._is_urgent = self._commits, self._is_urgent, False
        work = SavePlan(dict(self._unwritten), sync=is_last or is_urgent)
        if any(one.samples.is_durable and one.sampled_at for one in self.queues.in_use):
            # Without a margin, a disk at the very limit would come and go.
            work.room = 1.1 if self._failure else 1.0
        self.queues.plan(work)
        outcome = await self._do(disk, work) if work else SaveResult(is_committed=True)
        if outcome.is_committed:
            written = (self._written | work.state).items()
            self._written = {key: data for key, data in written if data is not None}
            self._unwritten.clear()
        else:
            self._is_urgent |= is_urgent
        self.queues.conclude(work, outcome)
        self._note(outcome.error)
        self._is_bypassed = not outcome.is_committed
        self._release(commit if outcome.is_committed else self._commits)
        if outcome.read and not outcome.error:
            self.on_progress()

    async def _do(self, disk: Disk, work: SavePlan) -> SaveResult:
        self._busy_since = anyio.current_time()
        impatience = asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, self._bypass)
        try:
            return await anyio.to_thread.run_sync(disk.do, work, abandon_on_cancel=True)
        finally:
            impatience.cancel()
            self._busy_since = math.inf

    def _bypass(self) -> None:
        self._is_bypassed = True
        self.slow_saves += 1
        self._release(self._commits)

    def _note(self, error: Exception | None) -> None:
        now, was_failing = anyio.current_time(), bool(self._failure)
        if error:
            self._failed_at = now
            self._failure = str(getattr(error, "strerror", None) or error)
            if not was_failing:
                logger.error("%s; a restart would lose what is there", self.problem)
        elif was_failing and now - self._failed_at >= RECOVERY_SECONDS:
            self._failure = None
            logger.info("%s is being written to again", self.folder)

    def _release(self, commit: int) -> None:
        self._released = max(self._released, commit)
        for queue in self.queues.in_use:
            queue.released = self._released
        self._progress.notify()
        self.on_release()

    def _acknowledge(self) -> None:
        """Tell sources of the positions that no queue is behind any more."""
        if not self._positions:
            return
        oldest = min((queue.oldest_commit() for queue in self.queues.in_use), default=math.inf)
        while self._positions and self._positions[0][0] < oldest:
            _, position = self._positions.popleft()
            position.acknowledge(position.value)
