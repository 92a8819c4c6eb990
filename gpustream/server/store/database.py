"""Owns `cluster.db`: it commits changes in order from one thread, and runs queries in others."""

import contextlib
import logging
import math
import sqlite3
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import anyio
import anyio.to_thread

from gpustream.errors import GpustreamError, describe
from gpustream.wakeup import Signal

logger = logging.getLogger(__name__)

FILE_NAME = "cluster.db"
FORMAT_VERSION = 1
# Commits are at least this far apart, so that many agents share one sync of the disk.
_COMMIT_SECONDS = 0.02
_LAZY_SECONDS, _RETRY_SECONDS, _STALL_SECONDS = 2.0, 1.0, 10.0
_WAIT_FOR_COMMIT_SECONDS, _LONGEST_QUERY_SECONDS = 2.0, 20.0
_MOST_QUERIES_AT_ONCE = 3
_SETTINGS = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA secure_delete = OFF;
    PRAGMA cache_size = -32768;
    PRAGMA journal_size_limit = 67108864;
"""

_FAULTS_OF_A_CHANGE = ArithmeticError, LookupError, TypeError, ValueError, sqlite3.IntegrityError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Change = Callable[[sqlite3.Connection], object]


class Database:
    """Call `open` in a thread, then run `keep_committing`, and in the end call `close`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self.requested = self.committed = 0
        """These count the changes that have been asked for, and those that are on disk."""
        self._changes: list[_Change] = []
        self._is_urgent = False
        self._failure: str | None = None
        self._writing_since = math.inf
        self._wake, self._done = Signal(), Signal()
        self._queries = anyio.CapacityLimiter(_MOST_QUERIES_AT_ONCE)
        self._open = contextlib.ExitStack()

    @property
    def problem(self) -> str | None:
        """This says why changes cannot be committed just now, if they cannot."""
        is_stalled = time.monotonic() - self._writing_since > _STALL_SECONDS
        cause = "the disk does not answer" if is_stalled else self._failure
        return cause and f"{self.path} cannot be written: {cause}"

    @property
    def backlog(self) -> int:
        """This many changes are waiting to be committed."""
        return self.requested - self.committed

    def open(self) -> None:
        """Open the file, or create it. Raise GpustreamError if it cannot be used."""
        try:
            self.path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
            self._writer = self._open.enter_context(self._connect())
            [(version,)] = self._writer.execute("PRAGMA user_version")
            if version > FORMAT_VERSION:
                raise GpustreamError(
                    f"{self.path} has format {version}, and this gpustream reads up to "
                    f"{FORMAT_VERSION}; upgrade gpustream, or choose another state folder"
                )
            self._writer.executescript(_SETTINGS)
            if not version:
                tables = Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")
                self._writer.executescript(
                    f"BEGIN; {tables} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
                )
            self._inode = self.path.stat().st_ino
            self._reader = self._open.enter_context(self._connect())
        except (sqlite3.Error, OSError) as error:
            raise self.refusal(error) from None

    def refusal(self, error: Exception) -> GpustreamError:
        """Return the error for a file that cannot be opened or loaded."""
        if isinstance(error, OSError | sqlite3.OperationalError):
            return GpustreamError(f"{self.path} cannot be used: {_cause(error)}")
        return GpustreamError(
            f"{self.path} is damaged ({error}); restore it from a backup, or move it away to start "
            "with no history"
        )

    def write(
        self,
        change: Callable[Concatenate[sqlite3.Connection, _Arguments], object],
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> None:
        """Have a change committed at once. It runs later in a thread, so its arguments must not be
        changed."""
        self.write_soon(change, *arguments, **keywords)
        if not self._is_urgent:
            self._is_urgent = True
            self._wake.notify()

    def write_soon(
        self,
        change: Callable[Concatenate[sqlite3.Connection, _Arguments], object],
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> None:
        """Have a change committed within a few seconds. Nobody may wait for it."""
        self._changes.append(lambda connection: change(connection, *arguments, **keywords))
        self.requested += 1

    async def flush(self) -> None:
        """Wait until every change so far is on disk. Raise GpustreamError if that fails."""
        if (wanted := self.requested) > self.committed:
            self._is_urgent = True
            self._wake.notify()
        while self.committed < wanted:
            if problem := self.problem:
                raise GpustreamError(problem)
            with anyio.move_on_after(_RETRY_SECONDS):
                await self._done.wait()

    def read_now(
        self,
        query: Callable[Concatenate[sqlite3.Connection, _Arguments], _Result],
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Result:
        """Run a query on the calling thread. On the event loop, it must look up only one row."""
        return query(self._reader, *arguments, **keywords)

    async def read(
        self,
        query: Callable[Concatenate[sqlite3.Connection, _Arguments], _Result],
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Result:
        """Run a query in a thread, on what is committed. Raise GpustreamError if it fails.

        It first waits briefly until the changes so far are committed. Otherwise the history could
        lack an alert that the server lists already.
        """
        with contextlib.suppress(GpustreamError), anyio.move_on_after(_WAIT_FOR_COMMIT_SECONDS):
            await self.flush()

        def run() -> _Result:
            deadline = time.monotonic() + _LONGEST_QUERY_SECONDS
            with self._connect("?mode=rw") as connection:
                connection.set_progress_handler(lambda: time.monotonic() > deadline, 1_000_000)
                connection.execute("BEGIN")
                return query(connection, *arguments, **keywords)

        try:
            return await anyio.to_thread.run_sync(run, limiter=self._queries)
        except sqlite3.Error as error:
            raise GpustreamError(f"{self.path} cannot be read: {error}") from None

    async def keep_committing(self, on_commit: Callable[[], None]) -> None:
        """Commit the changes as they come, until cancelled. Failed ones are tried again."""
        while True:
            if not self._is_urgent:
                with anyio.move_on_after(_LAZY_SECONDS):
                    await self._wake.wait()
            self._is_urgent = False
            if self._changes and await self.commit():
                on_commit()
            await anyio.sleep(_RETRY_SECONDS if self._failure else _COMMIT_SECONDS)

    async def commit(self) -> bool:
        """Commit the waiting changes in one transaction, and return whether that worked."""
        changes, self._changes = self._changes, []
        self._writing_since = time.monotonic()
        with anyio.CancelScope(shield=True):  # The changes must be either committed or put back.
            failure = await anyio.to_thread.run_sync(partial(self._commit, changes))
        self._writing_since, had_failed, self._failure = math.inf, self._failure, failure
        if failure:
            self._changes[:0], self._is_urgent = changes, True
        else:
            self.committed += len(changes)
        if failure and not had_failed:
            logger.error("%s; the agents will keep their records meanwhile", self.problem)
        elif had_failed and not failure:
            logger.info("%s is being written to again", self.path)
        self._done.notify()
        return not failure

    def close(self) -> None:
        """Close the file. Changes that were not committed are dropped."""
        self._open.close()

    def _commit(self, changes: list[_Change]) -> str | None:
        try:
            if self.path.stat().st_ino != self._inode:
                return "another file has taken its place; restart the server"
            with self._writer:
                self._writer.execute("BEGIN IMMEDIATE")
                for change in changes:
                    try:
                        change(self._writer)
                    except _FAULTS_OF_A_CHANGE as error:
                        # It would fail every time, and hold up all the changes after it.
                        logger.error("a change to %s has failed: %s", self.path, describe(error))
        except FileNotFoundError:
            return "it has been deleted; restart the server"
        except (sqlite3.Error, OSError) as error:
            return _cause(error)
        return None

    def _connect(self, parameters: str = "") -> contextlib.closing[sqlite3.Connection]:
        uri = self.path.absolute().as_uri() + parameters
        return contextlib.closing(
            sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
        )


def _cause(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)
