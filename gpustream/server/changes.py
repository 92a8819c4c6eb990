"""Tells the open web pages when there is something new to show."""

import anyio

from gpustream.node import now_us
from gpustream.records import Record
from gpustream.server.hosts import Firing
from gpustream.wakeup import Signal


class Changes:
    """This counts the changes that a page must show at once: alerts, events and operators' acts.

    Readings and jobs change all the time, so pages fetch those at intervals instead.
    """

    def __init__(self) -> None:
        self.version = now_us() // 1000
        """This starts at the time, so that a page also notices a restart."""
        self._is_changed = False
        self._signal = Signal()

    def mark(self) -> None:
        """Note a change. It is announced after its commit, since pages read the database too."""
        self._is_changed = True

    def on_firing(self, firing: Firing) -> None:
        self.mark()

    def on_resolution(self, firing: Firing, ending: Record) -> None:
        self.mark()

    def note_commit(self) -> None:
        """Wake the waiting pages, if anything has changed."""
        if self._is_changed:
            self._is_changed, self.version = False, self.version + 1
            self._signal.notify()

    async def wait(self, known_version: int, seconds: float) -> int:
        """Return the version once it differs from the known one, or else after this long."""
        if self.version == known_version:
            with anyio.move_on_after(seconds):
                await self._signal.wait()
        return self.version
