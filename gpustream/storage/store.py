"""Commits each batch to every queue in one step, and saves the queues and the state together.

A crash must not leave the saved state and the saved queues in disagreement. If the state said that
an alert was firing, but no queue held its record, the alert would never be sent. So there is one
commit point, and one transaction covers both:

1. `commit` puts a batch in every sink's queue, in memory, and gives it the next commit number. It
   never waits.
2. A save runs between two commits. It asks the `StateProvider` for the transforms' state, and asks
   the queues for what they have not yet written. `DiskWriter` writes both from a thread.
3. When the save is done, the commits up to its number are *released*. A queue holds back events,
   alerts and jobs until then, so a sink never sees an alert that a restart would not remember.
4. Once no queue holds any record of a commit, its source's position is *acknowledged*.

A pipeline behind Kafka saves its state there instead, and delays the release with `hold_back`.

Samples are not held back, except those that close an `aggregate` window, which a restart must not
emit again. Those that every sink takes within `Timings.save_interval` are never written at all, so
a healthy node hardly touches its disk. Anything but a sample starts a save at once, and that save
is synced.

The disk never stops the pipeline. If a save fails, or takes longer than
`Timings.alert_waits_for_disk`, the disk is *bypassed*: commits are released without it, and the
queues live in memory until a save succeeds. `problem` then raises `storage_down`. If the state
cannot even be read at the start, the run begins without it, and it is merged in when it can be.
"""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import anyio
import anyio.to_thread
import msgspec
from anyio.abc import TaskStatus

from gpustream.records import Record
from gpustream.storage.database import FAILURES, StateRefused
from gpustream.storage.disk_writer import DiskWriter, SavePlan, SaveResult, StateLoss
from gpustream.storage.queue import Queue
from gpustream.storage.queue_set import QueueSet
from gpustream.timings import Timings
from gpustream.wakeup import Signal

logger = logging.getLogger(__name__)

# An idle save waits up to this much longer for a moment when no samples are queued, since it would
# otherwise have to write them.
_LULL_SECONDS = 2.0
_STALL_SECONDS = 10.0
# Positions beyond this many are skipped. Acknowledging a later one covers them.
_MOST_POSITIONS = 10_000

State = dict[str, Any]
"""Each value is data that JSON can hold, or JSON's bytes. In a save, a value of None deletes its
key, and a key that is left out keeps the value that it had."""


class Position(NamedTuple):
    """This is a source's position after a batch, with the function that acknowledges it."""

    value: object
    acknowledge: Callable[[object], None]


class StateProvider(Protocol):
    """This is where the store gets the state that it saves with the queues."""

    def is_due(self) -> bool:
        """Return whether the state has changes that must be saved within a second."""

    def collect(self, is_routine: bool) -> State:
        """Return the state to save. A save is routine if only samples have come since the last."""

    def restore_late(self) -> None:
        """Merge `Store.saved` into the running pipeline, now that the disk can be read."""


class Store:
    """This owns the sinks' queues and the state folder. With no folder, it saves nothing."""

    def __init__(self, folder: Path | None, timings: Timings) -> None:
        self.folder = folder
        self.queues = QueueSet()
        self.saved: State = {}
        """This is the state that the last run left."""
        self.is_unread = False
        """This is true while an earlier run's state exists, but cannot be read."""
        self.slow_saves = 0
        """This counts the saves that took so long that alerts were sent without them."""
        self._timings = timings
        self._disk = DiskWriter(folder) if folder else None
        self._provider: StateProvider | None = None
        """This is set once `run` has begun."""
        self._release_listeners: list[Callable[[], None]] = []
        self._failure: str | None = None
        self.last_commit = 0
        """This is the number of the latest commit."""
        self._released_commit = 0
        self._holds: list[int] = []
        """The queues are not told of any release beyond the lowest of these commits."""
        self._positions: deque[tuple[int, Position]] = deque()
        self._written: dict[str, bytes | None] = {}
        """This is what the database holds, so that an unchanged value is not written again."""
        self._unwritten: dict[str, bytes | None] = {}
        self._save_requested, self._released = Signal(), Signal()
        self._saving_since = self._save_due = math.inf
        self._last_save = self._failed_at = -math.inf
        self._waiting = anyio.CancelScope()
        self._is_save_requested = self._is_closing = self._is_bypassed = False
        self._is_urgent = False
        """This is true if something other than a sample has been committed since the last save."""

    @property
    def problem(self) -> str | None:
        """This says why saves are failing just now, if they are."""
        is_stalled = anyio.current_time() - self._saving_since > _STALL_SECONDS
        cause = "the disk does not answer" if is_stalled else self._failure
        return cause and f"{self.folder} cannot be used, so queues are in memory: {cause}"

    @property
    def loss(self) -> StateLoss | None:
        """This is set if the last run's state was found missing or damaged."""
        return self._disk.loss if self._disk else None

    def add_release_listener(self, listener: Callable[[], None]) -> None:
        """Call `listener` whenever commits are released, so that sinks can send what was held."""
        self._release_listeners.append(listener)

    async def open(self) -> None:
        """Read the saved state and the queues' backlogs.

        This raises StateRefused if the folder is not this agent's to use. After any other failure,
        the run goes on in memory until the disk works.
        """
        if not (disk := self._disk):
            return
        try:
            state, scan = await anyio.to_thread.run_sync(disk.open, abandon_on_cancel=True)
        except FAILURES as error:
            self._note_disk_result(error)
            self._is_bypassed = True
            self.is_unread = await anyio.to_thread.run_sync(disk.database.may_exist)
            return
        self.is_unread = False
        if disk.loss:
            logger.error("%s", disk.loss.message)
        elif not state:
            logger.info("%s has no saved state, so this is taken to be a first run", self.folder)
        saved = {key: msgspec.json.decode(data) for key, data in state.items()}
        self.queues.resume(saved, scan)
        self.saved = {key: value for key, value in saved.items() if not key.startswith("spool/")}
        self._written = {key: state[key] for key in self.saved}

    def use(self, queues: list[Queue]) -> None:
        """Note which queues have a sink in the pipeline. Any other only keeps its backlog."""
        self.queues.in_use = queues
        for queue in queues:
            queue.released = min([self._released_commit, *self._holds])
        self.on_progress()

    def commit(
        self,
        entries: list[tuple[Queue, list[Record]]],
        position: Position | None,
        now: float,
        age: float = 0.0,
    ) -> None:
        """Put each queue's records in it. They count as having waited `age` seconds already."""
        self.last_commit += 1
        for queue, records in entries:
            self._is_urgent |= queue.put(records, self.last_commit, now, age)
        if position:
            if len(self._positions) >= _MOST_POSITIONS:
                self._positions.pop()
            self._positions.append((self.last_commit, position))
            self._acknowledge()
        if not self._disk or self._is_bypassed:
            self._release(self.last_commit)
        elif self._is_urgent or any(
            records and queue.holds_samples_until_saved for queue, records in entries
        ):
            self._request_save()
        self._plan_save(now, age)

    def hold_back(self) -> Callable[[], None]:
        """Keep the alerts and events of later commits from the sinks, until the result is called.

        They are let go without that call once `Timings.alert_waits_for_disk` has passed.
        """
        self._holds.append(commit := self.last_commit)

        def let_go() -> None:
            if not timer.cancelled():
                timer.cancel()
                self._holds.remove(commit)
                self._release(self._released_commit)

        timer = asyncio.get_running_loop().call_later(self._timings.alert_waits_for_disk, let_go)
        return let_go

    def on_progress(self) -> None:
        """React to a sink having taken records, which may free positions or spool files."""
        self._acknowledge()
        if self.queues.needs_the_disk():
            self._request_save()
        self._plan_save(anyio.current_time())

    async def flush(self) -> None:
        """Wait until all that is committed is on disk, or the disk has been bypassed."""
        commit = self.last_commit
        self._request_save()
        while self._released_commit < commit and self._provider:
            await self._released.wait()

    async def run(self, provider: StateProvider, *, task_status: TaskStatus[None]) -> None:
        """Save whenever that is due or requested, until `close` is called."""
        self._provider, is_last = provider, False
        task_status.started()
        while (disk := self._disk) and not is_last:
            with anyio.CancelScope(deadline=self._next_save()) as self._waiting:
                while not (self._is_closing or self._is_save_requested):
                    await self._save_requested.wait()
            is_last, self._is_save_requested = self._is_closing, False
            self._last_save, self._save_due = anyio.current_time(), math.inf
            if not disk.database.is_open:
                await self._open_late(disk, provider)
            if disk.database.is_open:
                state = provider.collect(is_routine=not (self._is_urgent or is_last))
                await self._save(disk, state | self.queues.saved_counts(is_last), is_last)
        if disk:
            await anyio.to_thread.run_sync(disk.close, abandon_on_cancel=True)

    def close(self) -> None:
        """Make `run` save once more, and then return."""
        self._is_closing = True
        self._save_requested.notify()

    def abandon(self) -> None:
        """Close the files without saving, if the agent ends before `run` has begun."""
        if self._disk and not self._provider:
            self._disk.close()

    def _request_save(self) -> None:
        self._is_save_requested = True
        self._save_requested.notify()

    def _plan_save(self, now: float, age: float = 0.0) -> None:
        """Start a save now, or set its deadline.

        The agent is awake already, so saving now costs least. But samples that are about to be
        sent get until their deadline, since they then need not be written at all.
        """
        if not self._disk:
            return
        since, interval = now - self._last_save, self._timings.save_interval
        if waiting := self.queues.waiting():
            is_now = since >= interval and any(segment.has_file for segment in waiting)
        elif self._provider and self._provider.is_due():
            is_now = since >= interval * 0.8  # The next moment with empty queues would be too late.
        elif since >= (
            interval if self.queues.has_spent_files() else self._timings.idle_save_interval
        ):
            is_now = True
        else:
            self._set_save_due(math.inf)
            return
        if is_now:
            self._request_save()
        else:
            self._set_save_due(min(self._save_due, now - age + interval))

    def _set_save_due(self, due: float) -> None:
        if due != self._save_due:
            self._save_due = due
            self._waiting.deadline = self._next_save()

    def _next_save(self) -> float:
        """Return the latest time for the next save. A disk that is failing is tried more often."""
        timings = self._timings
        pause = (
            timings.save_interval if self._failure else timings.idle_save_interval + _LULL_SECONDS
        )
        return min(self._save_due, self._last_save + pause)

    async def _open_late(self, disk: DiskWriter, provider: StateProvider) -> None:
        """Try again to read a state that could not be read at the start."""
        try:
            await self.open()
        except StateRefused as error:
            self._note_disk_result(error)
        if disk.database.is_open:
            provider.restore_late()

    async def _save(self, disk: DiskWriter, state: State, is_last: bool) -> None:
        """Write the changed keys and the queues' new records, and release what that covers."""
        for key, value in state.items():
            data = value if isinstance(value, bytes | None) else msgspec.json.encode(value)
            if data == self._written.get(key):
                self._unwritten.pop(key, None)
            else:
                self._unwritten[key] = data
        commit, is_urgent, self._is_urgent = self.last_commit, self._is_urgent, False
        plan = SavePlan(dict(self._unwritten), sync=is_last or is_urgent)
        if any(queue.samples.is_durable and queue.sampled_at for queue in self.queues.in_use):
            # Without a margin for recovery, `storage_down` would flap on a disk at the very limit.
            plan.room = 1.1 if self._failure else 1.0
        self.queues.plan(plan)
        result = await self._write(disk, plan) if plan else SaveResult(is_committed=True)
        if result.is_committed:
            written = (self._written | plan.state).items()
            self._written = {key: data for key, data in written if data is not None}
            self._unwritten.clear()
        else:
            self._is_urgent |= is_urgent
        self.queues.conclude(plan, result)
        self._note_disk_result(result.error)
        self._is_bypassed = not result.is_committed
        self._release(commit if result.is_committed else self.last_commit)
        if result.read and not result.error:
            self.on_progress()

    async def _write(self, disk: DiskWriter, plan: SavePlan) -> SaveResult:
        """Carry out the plan in a thread, and bypass the disk if that takes too long."""
        self._saving_since = anyio.current_time()
        timer = asyncio.get_running_loop().call_later(
            self._timings.alert_waits_for_disk, self._bypass
        )
        try:
            return await anyio.to_thread.run_sync(disk.save, plan, abandon_on_cancel=True)
        finally:
            timer.cancel()
            self._saving_since = math.inf

    def _bypass(self) -> None:
        self._is_bypassed = True
        self.slow_saves += 1
        self._release(self.last_commit)

    def _note_disk_result(self, error: Exception | None) -> None:
        """Update `problem` after a use of the disk, and log when that changes."""
        now, was_failing = anyio.current_time(), bool(self._failure)
        if error:
            self._failed_at = now
            self._failure = str(getattr(error, "strerror", None) or error)
            if not was_failing:
                logger.error("%s; a restart would lose what is there", self.problem)
        elif was_failing and now - self._failed_at >= self._timings.disk_probation:
            self._failure = None
            logger.info("%s is being written to again", self.folder)

    def _release(self, commit: int) -> None:
        """Let the queues hand out every record up to this commit."""
        self._released_commit = max(self._released_commit, commit)
        for queue in self.queues.in_use:
            queue.released = min([self._released_commit, *self._holds])
        self._released.notify()
        for listener in self._release_listeners:
            listener()

    def _acknowledge(self) -> None:
        """Acknowledge each position whose records have left every queue."""
        if not self._positions:
            return
        oldest = min((queue.oldest_commit() for queue in self.queues.in_use), default=math.inf)
        while self._positions and self._positions[0][0] < oldest:
            _, position = self._positions.popleft()
            position.acknowledge(position.value)
