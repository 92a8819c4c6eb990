"""Reads a log from a pipe, as from `journalctl -kf` or a syslog daemon."""

import os
import time
from pathlib import Path

import anyio

from gpustream.errors import GpustreamError
from gpustream.faults.kernel_log.lines import LineFinder
from gpustream.sources.kernel_log.inspection import MARKERS, LogInspection
from gpustream.sources.kernel_log.log import LogLines, LogReader

# Commands such as `dmesg -w` begin with old lines, so the first lines may be a backlog.
_BACKLOG_SECONDS = 2.0


class Pipe(LogReader):
    """This reads a named or unnamed pipe. It has no cursor, since a pipe cannot be read again."""

    def __init__(self, path: Path) -> None:
        # A named pipe is opened for writing too, so that it does not end when a writer closes it.
        can_hold_open = path.resolve().exists() and os.access(path, os.W_OK)
        self._descriptor = os.open(
            path, (os.O_RDWR if can_hold_open else os.O_RDONLY) | os.O_NONBLOCK
        )
        self._finder = LineFinder(MARKERS)
        self._inspection = LogInspection(path)
        self._has_waited = False
        self._first_read = 0.0

    async def read(self) -> LogLines:
        try:
            data = os.read(self._descriptor, 1 << 16)
        except BlockingIOError:
            self.is_caught_up = True
            return LogLines([])
        self._inspection.feed(data)
        self.is_caught_up = not data
        # A named pipe also gives an empty read before its first writer comes, but it does not
        # become readable then. So only an empty read after a wait is the end.
        self.has_ended = not data and self._has_waited
        if self.has_ended and (doubt := self.doubt()):
            raise GpustreamError(doubt)
        if data and not self._first_read:
            self._first_read = time.monotonic()
        may_be_old = time.monotonic() - self._first_read < _BACKLOG_SECONDS
        return LogLines(self._finder.feed(b"\n" if self.has_ended else data), may_be_old)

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
