"""Follows a text log through rotation: by renaming or by copying, while running or not."""

import contextlib
import logging
import sys
import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any, Literal

import anyio.to_thread

from gpustream.errors import GpustreamError, describe
from gpustream.formats.kernel_log.lines import LineFinder
from gpustream.formats.saved_files import UNREADABLE
from gpustream.sources.kernel_log.changes import Changes
from gpustream.sources.kernel_log.inspection import MARKERS, Inspection
from gpustream.sources.kernel_log.log import Log, Reading
from gpustream.sources.kernel_log.log_file import LogFile, Place, rotated

logger = logging.getLogger(__name__)

_MISSING_SECONDS = 30.0
_INSPECTED_BYTES = 256 << 10
# For a second writer that has not moved to the new file yet.
_AFTERMATH_SECONDS = 30.0


class Tail(Log):
    def __init__(self, path: Path, cursor: Any, begin: Literal["start", "boot", "end"]) -> None:
        """Blocking."""
        self._path = path
        self._finder = LineFinder(MARKERS)
        self._inspection = Inspection(path)
        self._inspected = self._inspect_start()
        """How many bytes at the start of the file the inspection has had."""
        self._files = deque([live := LogFile(path)])
        """The one being read, then any newer. The last is, or was, at `path`."""
        self._retired: tuple[LogFile, LineFinder, float] | None = None
        self._missing_since: float | None = None
        self._is_backlog = True
        self._cursor = cursor
        self._history_end = 0
        """How far the first file went when the source first ran, until that part has been read."""
        if isinstance(cursor, dict) and "place" in cursor:
            self._finder.unfinished = bytes.fromhex(cursor["unfinished"])
            self._history_end = cursor.get("history_end", 0)
            self._resume(cursor["place"])
        elif begin == "end":
            live.go_to(live.status().st_size)
        elif begin == "boot":
            self._history_end = sys.maxsize if live.is_archive else live.status().st_size
        self._note_cursor()
        self._changes = Changes(path)

    async def read(self) -> Reading:
        reading = await anyio.to_thread.run_sync(self._read, abandon_on_cancel=True)
        self._note_cursor()
        return reading

    def doubt(self) -> str | None:
        return self._inspection.doubt()

    async def wait(self) -> None:
        await self._changes.wait()

    def cursor(self) -> Any:
        return self._cursor

    def close(self) -> None:
        self._changes.close()
        self._retire(None)
        for file in self._files:
            file.close()

    def _inspect_start(self) -> int:
        """Reading may begin at the end, but it is the start that shows what a file is."""
        with contextlib.closing(LogFile(self._path)) as file:
            try:
                while file.offset < _INSPECTED_BYTES and (data := file.read()):
                    self._inspection.feed(data)
            except UNREADABLE as error:
                raise GpustreamError(f"{self._path} cannot be read: {describe(error)}") from None
            return file.offset

    def _note_cursor(self) -> None:
        file = self._files[0]
        # The start of a rotated file cannot be found again, so the place before it stands.
        if file.offset or len(self._files) == 1:
            self._cursor = {"place": file.place(), "unfinished": self._finder.unfinished.hex()}
            if file.offset < self._history_end:
                self._cursor["history_end"] = self._history_end

    def _read(self) -> Reading:
        files, self.is_caught_up = self._files, False
        if self._retired:
            file, finder, until = self._retired
            if data := self._read_rotated(file):
                return Reading(finder.feed(data))
            if time.monotonic() > until:
                self._retire(None)
        # Before the read: once the writer has moved on, the old file has all that it wrote there.
        if len(files) == 1:
            self._look_for_rotation()
        is_history = files[0].offset < self._history_end
        read = files[0].read if len(files) == 1 else partial(self._read_rotated, files[0])
        if data := read(self._history_end):
            if len(files) == 1 and (files[0].offset > self._inspected or not self._is_backlog):
                self._inspection.feed(data)
            return Reading(self._finder.feed(data), self._is_backlog, may_predate_boot=is_history)
        # A last line with no newline is still to come, and is as old as the rest.
        is_history = 0 < files[0].offset <= self._history_end
        self._history_end = 0
        if len(files) > 1:
            self._retire(files.popleft())
            return Reading(self._finder.feed(b"\n"), self._is_backlog, may_predate_boot=is_history)
        self.is_caught_up = True
        was_backlog, self._is_backlog = self._is_backlog, False
        # A saved log may lack its last newline, but one that is being written is waited for.
        if was_backlog and self._finder.unfinished and self._is_at_rest():
            return Reading(self._finder.feed(b"\n"), True, may_predate_boot=is_history)
        return Reading([])

    def _read_rotated(self, file: LogFile, stop_at: int = 0) -> bytes:
        try:
            return file.read(stop_at)
        except UNREADABLE as error:
            logger.warning("%s: a rotated file is damaged: %s", self._path, describe(error))
            return b""

    def _retire(self, file: LogFile | None) -> None:
        if self._retired:
            self._retired[0].close()
        self._retired = None
        if file and file.is_archive:
            file.close()
        elif file:
            self._retired = file, LineFinder(MARKERS), time.monotonic() + _AFTERMATH_SECONDS

    def _is_at_rest(self) -> bool:
        file = self._files[0]
        time.sleep(0.2)
        return file.is_archive or file.status().st_size == file.offset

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
                self._move_on(current, LogFile(self._path))
        elif not current.is_intact():
            self._files[0] = LogFile(self._path)
            current.close()
            self._resume(current.place())

    def _move_on(self, old: LogFile, live: LogFile) -> None:
        place, written_ns = old.place(), old.status().st_mtime_ns
        if live.holds(place):  # a copy has been put in its place, as rsync and editors do
            self._files[0] = live
            old.close()
            return
        between: list[LogFile] = []
        for file in rotated(self._path):
            is_later = file.status().st_mtime_ns > written_ns and file.inode != old.inode
            if not is_later or file.holds(place) or not old.status().st_nlink:
                file.close()
                break
            between.insert(0, file)
        self._files += [*between, live]

    def _resume(self, place: Place) -> None:
        """From `place`, in whichever file has it now."""
        if self._files[0].holds(place):
            return
        newer: list[LogFile] = []
        for file in rotated(self._path):
            if file.status().st_mtime_ns <= place.get("time_ns", -1):
                file.close()
                break
            newer.append(file)
            if file.holds(place):
                break
        if not place["offset"] or (newer and newer[-1].offset):
            self._files.extendleft(newer)
            return
        for file in newer:
            file.close()
        self._finder.unfinished, self._history_end = b"", 0
        logger.warning(
            "%s has been emptied or replaced, and is read from its start; no rotated file has its "
            "old end, so any line that was added there is missed",
            self._path,
        )
