"""Tells the open web pages when there is something new to show."""

import anyio

from gpustream.node import now_us
from gpustream.records import Record
from gpustream.server.hosts import Firing
from gpustream.server.store.database import Database
from gpustream.wakeup import Signal


class Changes:
    """This counts the changes that a page must show at once: alerts, events and operators' acts.

    Readings and jobs change all the time, so pages fetch those at intervals instead.
    """

    def __init__(self, db: Database) -> None:
        self.version = now_us() // 1000
        """This starts at the time, so that a page also notices a restart."""
        self._db = db
        self._awaited: list[int] = []
        """These are the numbers of the first and the last change that no page has been told of."""
        self._signal = Signal()

    def mark(self) -> None:
        """Note a change. It is announced after its commit, since pages read the database too."""
        self._awaited[1:] = [self._db.requested]

    def on_firing(self, firing: Firing) -> None:
        self.mark()

    def on_resolution(self, firing: Firing, ending: Record) -> None:
        self.mark()

    def note_commit(self) -> None:
        """Wake the waiting pages, if anything has changed."""
        if self._awaited and self._awaited[0] <= self._db.committed:
            self._awaited = [number for number in self._awaited if number > self._db.committed]
            self.version += 1
            self._signal.notify()

    async def wait(self, known_version: int, seconds: float) -> int:
        """Return the version once it differs from the known one, or else after this long."""
        if self.version == known_version:
            with anyio.move_on_after(seconds):
                await self._signal.wait()
        return self.version
