"""A pipe, as from `journalctl -kf` or a syslog daemon. It has no cursor."""

import os
import time
from pathlib import Path

import anyio

from gpustream.errors import GpustreamError
from gpustream.faults.kernel_log.lines import LineFinder
from gpustream.sources.kernel_log.inspection import MARKERS, Inspection
from gpustream.sources.kernel_log.log import Log, Reading

# `dmesg -w` and its likes begin with what was logged before.
_BACKLOG_SECONDS = 2.0


class Pipe(Log):
    def __init__(self, path: Path) -> None:
        # Held open for writing too, a named pipe outlasts any one writer.
        outlasts = path.resolve().exists() and os.access(path, os.W_OK)
        self._descriptor = os.open(path, (os.O_RDWR if outlasts else os.O_RDONLY) | os.O_NONBLOCK)
        self._finder = LineFinder(MARKERS)
        self._inspection = Inspection(path)
        self._has_waited = False
        self._first_read = 0.0

    async def read(self) -> Reading:
        try:
            data = os.read(self._descriptor, 1 << 16)
        except BlockingIOError:
            self.is_caught_up = True
            return Reading([])
        self._inspection.feed(data)
        self.is_caught_up = not data
        # A named pipe reads as ended before its first writer too, but is not readable then.
        self.has_ended = not data and self._has_waited
        if self.has_ended and (doubt := self.doubt()):
            raise GpustreamError(doubt)
        if data and not self._first_read:
            self._first_read = time.monotonic()
        may_be_old = time.monotonic() - self._first_read < _BACKLOG_SECONDS
        return Reading(self._finder.feed(b"\n" if self.has_ended else data), may_be_old)

    def overlong_lines(self) -> int:
        return self._finder.skipped

    def doubt(self) -> str | None:
        return self._inspection.doubt()

    async def wait(self) -> None:
        await anyio.wait_readable(self._descriptor)
        self._has_waited = True

    def cursor(self) -> None:
        return None

    def close(self) -> None:
        os.close(self._descriptor)
