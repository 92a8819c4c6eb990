"""The one commit point: a batch enters every queue, and its position is noted, in one step.

With a state folder, that step reaches the disk together with the state of the transforms: once a
second, and before any sink sees an event, an alert or a job.
"""

import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import anyio.to_thread
import msgspec

from gpustream.errors import describe
from gpustream.pipeline.database import FAILURES, Changes, Contents, Database, Refused
from gpustream.pipeline.queue import Queue
from gpustream.records import Record
from gpustream.wakeup import Signal
from gpustream.wording import counted

logger = logging.getLogger(__name__)

SAVE_SECONDS = 1.0
# An alert waits no longer than this for the disk.
_PATIENCE_SECONDS = 0.5
_RETRY_SECONDS = 5.0
# Positions beyond this many are skipped; acknowledging a later one covers them.
_MOST_POSITIONS = 10_000

State = dict[str, Any]
"""By key, as JSON can hold it. None removes a key, and a key that is left out stays as it is."""


class Position(NamedTuple):
    value: object
    acknowledge: Callable[[object], None]


class Store:
    def __init__(self, folder: Path | None) -> None:
        self.saved: State = {}
        """What the last run left."""
        self.problem: str | None = None
        """Why nothing can be saved just now."""
        self.is_unread = False
        """An earlier run has left a state that cannot be read yet."""
        self.on_release: Callable[[], None] = lambda: None
        self.on_late_state: Callable[[], None] = lambda: None
        self._database = Database(folder) if folder else None
        self._contents = Contents()
        self._queues: dict[str, Queue] = {}
        self._commits = self._released = 0
        self._positions: deque[tuple[int, Position]] = deque()
        self._written: dict[str, bytes | None] = {}
        self._unwritten: dict[str, bytes | None] = {}
        self._wanted, self._progress = Signal(), Signal()
        self._is_wanted = self._is_slow = self._is_closing = self._needs_sync = False
        self._is_running = False

    async def open(self) -> None:
        """Raises Refused. Any other failure leaves the state in memory until the disk works."""
        if not (database := self._database):
            return
        try:
            contents = await anyio.to_thread.run_sync(database.open, abandon_on_cancel=True)
        except FAILURES as error:
            self._note_problem(error)
            self.is_unread = await anyio.to_thread.run_sync(database.may_exist)
            return
        self._contents, self._written, self.is_unread = contents, dict(contents.state), False
        self.saved = {key: msgspec.json.decode(data) for key, data in contents.state.items()}

    def attach(self, queues: dict[str, Queue]) -> None:
        """Gives each sink's queue what was still waiting for that sink."""
        self._queues = queues
        rows, self._contents = self._contents.rows, Contents()
        # From the clock, to stay clear of rows that are on a disk which cannot be read yet.
        ids = itertools.count(max(time.time_ns() // 1000, rows[-1].id + 1 if rows else 0))
        for name, queue in queues.items():
            queue.released = self._released
            if self._database:
                queue.resume([row for row in rows if row.sink == name], ids)
        for name in {row.sink for row in rows} - queues.keys():
            waiting = counted(sum(row.length for row in rows if row.sink == name), "record")
            logger.warning("%s wait for a sink called %r, which this pipeline lacks", waiting, name)

    def commit(
        self, entries: Iterable[tuple[Queue, list[Record]]], position: Position | None, now: float
    ) -> None:
        self._commits += 1
        for queue, records in entries:
            self._is_wanted |= queue.put(records, self._commits, now)
        if position:
            if len(self._positions) >= _MOST_POSITIONS:
                self._positions.pop()
            self._positions.append((self._commits, position))
            self._acknowledge()
        if not self._database or self.problem or self._is_slow:
            self._release(self._commits)
        if self._is_wanted:
            self._wanted.notify()

    def on_progress(self) -> None:
        """A sink has taken records."""
        self._acknowledge()
        # At once, or a kill in the next second would repeat an alert.
        if any(queue.has_removals for queue in self._queues.values()):
            self._is_wanted = True
            self._wanted.notify()

    async def flush(self) -> None:
        """Until what is committed is on disk, or the disk is known not to take it."""
        commit, self._is_wanted = self._commits, True
        self._wanted.notify()
        while self._released < commit and self._is_running:
            await self._progress.wait()

    async def run(self, collect: Callable[[], State]) -> None:
        """Saves until `close`."""
        self._is_running = True
        while self._database:
            with anyio.move_on_after(_RETRY_SECONDS if self.problem else SAVE_SECONDS):
                while not self._is_closing and (self.problem or not self._is_wanted):
                    await self._wanted.wait()
            is_last = self._is_closing
            if not self._database.is_open:
                await self._open_late(self._database)
            if self._database.is_open:
                await self._save(self._database, collect())
            if is_last:
                await anyio.to_thread.run_sync(self._database.close, abandon_on_cancel=True)
                return

    def close(self) -> None:
        """`run` saves once more, and ends."""
        self._is_closing = True
        self._wanted.notify()

    def abandon(self) -> None:
        """For a run that ends before `run` has begun."""
        if self._database and not self._is_running:
            self._database.close()

    async def _open_late(self, database: Database) -> None:
        try:
            await self.open()
        except Refused as error:
            self._note_problem(error)
        if database.is_open:
            self.on_late_state()

    async def _save(self, database: Database, state: State) -> None:
        for key, value in state.items():
            data = None if value is None else msgspec.json.encode(value)
            self._unwritten[key] = data
            if data == self._written.get(key):
                del self._unwritten[key]
        commit, is_urgent, self._is_wanted = self._commits, self._is_wanted, False
        changes = Changes(dict(self._unwritten))
        for name, queue in self._queues.items():
            queue.add_changes(name, changes)
        sync = self._needs_sync and not is_urgent  # not while an alert waits
        try:
            if changes or sync or self.problem:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._lose_patience)
                    error = await anyio.to_thread.run_sync(
                        _write, database, changes, sync, abandon_on_cancel=True
                    )
                    tasks.cancel_scope.cancel()
                if error:
                    self._note_problem(error)
                    commit = self._commits
                    return
            self._needs_sync = is_urgent or (self._needs_sync and not sync)
            self._note_written(changes)
        finally:
            self._is_slow = False
            self._release(commit)

    def _note_written(self, changes: Changes) -> None:
        self._written |= changes.state
        self._unwritten.clear()
        for queue in self._queues.values():
            queue.confirm(changes)
        if self.problem:
            self.problem = None
            logger.info("the state is being saved again")

    async def _lose_patience(self) -> None:
        await anyio.sleep(_PATIENCE_SECONDS)
        self._is_slow = True
        self._release(self._commits)

    def _note_problem(self, error: Exception) -> None:
        assert self._database
        if not self.problem:
            logger.error(
                "%s: %s; the state is in memory for now, and a restart would lose it",
                self._database.path,
                describe(error),
            )
        self.problem = f"the state cannot be saved in {self._database.path}: {describe(error)}"

    def _release(self, commit: int) -> None:
        if commit > self._released:
            self._released = commit
            for queue in self._queues.values():
                queue.released = commit
            self._progress.notify()
            self.on_release()

    def _acknowledge(self) -> None:
        """Tell sources of the positions that no queue is behind any more."""
        if not self._positions:
            return
        oldest = min((queue.oldest_commit() for queue in self._queues.values()), default=math.inf)
        while self._positions and self._positions[0][0] < oldest:
            _, position = self._positions.popleft()
            position.acknowledge(position.value)


def _write(database: Database, changes: Changes, sync: bool) -> Exception | None:
    try:
        database.write(changes)
        if sync:
            database.sync()
    except FAILURES as error:
        return error
    return None
