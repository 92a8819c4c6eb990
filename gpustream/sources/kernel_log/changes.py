"""Wakes a reader when a file is written to or replaced, through inotify."""

import contextlib
import ctypes
import os
from pathlib import Path

import anyio

_MODIFY, _MOVED_TO, _CREATE = 0x2, 0x80, 0x100
# inotify hears nothing of what other machines write to a shared folder.
_LOOK_SECONDS = 5.0
_POLL_SECONDS = 0.05
# Spares a busy syslog one wake-up for each line.
_GATHER_SECONDS = 0.01

_libc = ctypes.CDLL(None)


class Changes:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._is_heard = self._watch(path.parent, _CREATE | _MOVED_TO)
        self.renew()

    def renew(self) -> None:
        """The path may lead to another file now."""
        self._is_heard = self._watch(self._path, _MODIFY)

    async def wait(self) -> None:
        if not self._is_heard:  # a user can have only so many watches
            await anyio.sleep(_POLL_SECONDS)
            return
        with anyio.move_on_after(_LOOK_SECONDS):
            await anyio.wait_readable(self._descriptor)
            await anyio.sleep(_GATHER_SECONDS)
        with contextlib.suppress(BlockingIOError):
            os.read(self._descriptor, 1 << 16)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def _watch(self, path: Path, mask: int) -> bool:
        return bool(_libc.inotify_add_watch(self._descriptor, os.fsencode(path), mask) >= 0)
