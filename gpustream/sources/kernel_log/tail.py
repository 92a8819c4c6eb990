"""Follows a text log through rotation: by renaming or by copying, while running or not.

A place in a log is known by the bytes just before it, since inodes are reused and copies have
new ones.
"""

import contextlib
import gzip
import logging
import os
import time
import zlib
from collections import deque
from io import BufferedIOBase, RawIOBase
from pathlib import Path
from typing import Any

import anyio.to_thread

from gpustream.errors import GpustreamError, describe
from gpustream.formats.kernel_log.lines import LineFinder
from gpustream.sources.kernel_log.changes import Changes
from gpustream.sources.kernel_log.log import MARKERS, Log, Reading

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 64 << 10
_MARK_BYTES = 1024
_MOST_ROTATED = 20
_MISSING_SECONDS = 30.0
_UNREADABLE = (OSError, EOFError, zlib.error)


class _File:
    """Blocking."""

    def __init__(self, path: Path) -> None:
        self._file: RawIOBase | BufferedIOBase = path.open("rb", buffering=0)
        self._raw = self._file
        status = os.fstat(self._file.fileno())
        self.inode, self.first_size = status.st_ino, status.st_size
        self.is_archive = os.pread(self._file.fileno(), 2, 0) == b"\x1f\x8b"
        if self.is_archive:
            self._file = gzip.GzipFile(fileobj=self._raw)
        self.offset, self.mark = 0, b""

    def go_to(self, offset: int) -> None:
        self._file.seek(start := max(0, offset - _MARK_BYTES))
        self.mark = self._file.read(offset - start) or b""
        self.offset = start + len(self.mark)

    def read(self) -> bytes:
        data = self._file.read(_CHUNK_BYTES) or b""
        self.offset += len(data)
        self.mark = (self.mark + data)[-_MARK_BYTES:]
        return data

    def is_intact(self) -> bool:
        start = self.offset - len(self.mark)
        return self.is_archive or os.pread(self._raw.fileno(), len(self.mark), start) == self.mark

    def place(self) -> dict[str, int]:
        return {"inode": self.inode, "offset": self.offset, "check": zlib.crc32(self.mark)}

    def holds(self, place: dict[str, int]) -> bool:
        """If it does, reading goes on from there."""
        self.go_to(place["offset"])
        if not place["offset"]:
            return self.inode == place["inode"]
        return (self.offset, zlib.crc32(self.mark)) == (place["offset"], place["check"])

    def close(self) -> None:
        self._raw.close()


class Tail(Log):
    def __init__(self, path: Path, cursor: Any, from_start: bool) -> None:
        """Blocking."""
        self._path = path
        self._finder = LineFinder(MARKERS)
        self._files = deque([_File(path)])
        """The one being read, then any newer. The last is, or was, at `path`."""
        self._missing_since: float | None = None
        self._is_backlog = True
        if isinstance(cursor, dict) and "offset" in cursor:
            self._resume(cursor)
            self._finder.unfinished = bytes.fromhex(cursor["unfinished"])
        elif not from_start:
            self._files[0].go_to(self._files[0].first_size)
        self._cursor = self._place()
        self._changes = Changes(path)

    async def read(self) -> Reading:
        reading = await anyio.to_thread.run_sync(self._read, abandon_on_cancel=True)
        self._cursor = self._place()
        return reading

    async def wait(self) -> None:
        await self._changes.wait()

    def cursor(self) -> Any:
        return self._cursor

    def close(self) -> None:
        self._changes.close()
        for file in self._files:
            file.close()

    def _place(self) -> dict[str, Any]:
        return self._files[0].place() | {"unfinished": self._finder.unfinished.hex()}

    def _read(self) -> Reading:
        files, self.is_caught_up = self._files, False
        # Before the read: once the writer has moved on, the old file has all it will ever have.
        if len(files) == 1:
            self._look_for_rotation()
        try:
            data = files[0].read()
        except _UNREADABLE as error:
            if len(files) == 1:
                raise
            logger.warning("%s: a rotated file is damaged: %s", self._path, describe(error))
            data = b""
        if data:
            return Reading(self._finder.feed(data), self._is_backlog)
        if len(files) > 1:
            files.popleft().close()
            return Reading(self._finder.feed(b"\n"), self._is_backlog)
        self.is_caught_up = True
        was_backlog, self._is_backlog = self._is_backlog, False
        # A saved log may lack its last newline, but one that is being written is waited for.
        if was_backlog and self._finder.unfinished and self._is_at_rest():
            return Reading(self._finder.feed(b"\n"), True)
        return Reading([])

    def _is_at_rest(self) -> bool:
        size = self._files[0].offset
        time.sleep(0.2)
        return self._files[0].is_archive or self._path.stat().st_size == size

    def _look_for_rotation(self) -> None:
        current = self._files[0]
        try:
            status = self._path.stat()
        except FileNotFoundError:
            self._missing_since = self._missing_since or time.monotonic()
            if time.monotonic() - self._missing_since > _MISSING_SECONDS:
                raise GpustreamError(f"{self._path} has gone") from None
            return
        self._missing_since = None
        if status.st_ino != current.inode:
            self._changes.renew()
            if status.st_size:  # until then, the writer may still have the old one open
                self._files.append(_File(self._path))
        elif not current.is_intact():
            place = current.place()
            self._files.append(_File(self._path))
            self._files.popleft().close()
            self._resume(place)

    def _resume(self, place: dict[str, int]) -> None:
        """From `place`, in whichever file has it now."""
        live = self._files[0]
        if live.holds(place):
            return
        live.go_to(0)
        newer: list[_File] = []
        for path in self._rotated():
            with contextlib.suppress(*_UNREADABLE):
                newer.append(file := _File(path))
                if file.holds(place):
                    self._files.extendleft(newer)
                    return
                file.go_to(0)
        for file in newer:
            file.close()
        self._finder.unfinished = b""
        logger.info("%s has been replaced, and is read from its start", self._path)

    def _rotated(self) -> list[Path]:
        """Such as kern.log.1, kern.log.2.gz and messages-20250301; the newest first."""
        name, times = self._path.name, {}
        with contextlib.suppress(OSError):
            for path in self._path.parent.iterdir():
                if path.name.startswith((f"{name}.", f"{name}-")) and path.is_file():
                    times[path] = path.stat().st_mtime_ns
        return sorted(times, key=lambda path: (-times[path], path.name))[:_MOST_ROTATED]
