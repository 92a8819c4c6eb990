"""Wakes a reader when a file is written to or replaced, through inotify."""

import contextlib
import ctypes
import os
from pathlib import Path

import anyio

_MODIFY, _MOVED_TO, _CREATE = 0x2, 0x80, 0x100
# inotify does not report what other machines write to a shared folder, so look this often anyway.
_LOOK_SECONDS = 5.0
_POLL_SECONDS = 0.05
# This short pause collects several lines, so that a busy syslog does not cause a wake-up for each.
_GATHER_SECONDS = 0.01

_libc = ctypes.CDLL(None)


class FileWatcher:
    """This watches one path with inotify, and polls if inotify cannot be used."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._is_watched = self._watch(path.parent, _CREATE | _MOVED_TO)
        self.renew()

    def renew(self) -> None:
        """Watch the file that is at the path now. Call this after a rotation."""
        self._is_watched = self._watch(self._path, _MODIFY)

    async def wait(self) -> None:
        """Wait until the file may have changed."""
        if not self._is_watched:  # The kernel limits each user's inotify watches.
            await anyio.sleep(_POLL_SECONDS)
            return
        with anyio.move_on_after(_LOOK_SECONDS):
            await anyio.wait_readable(self._descriptor)
            await anyio.sleep(_GATHER_SECONDS)
        with contextlib.suppress(BlockingIOError):
            os.read(self._descriptor, 1 << 16)

    def close(self) -> None:
        """Release the inotify descriptor."""
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def _watch(self, path: Path, mask: int) -> bool:
        """Add an inotify watch, and return whether that succeeded."""
        return bool(_libc.inotify_add_watch(self._descriptor, os.fsencode(path), mask) >= 0)
