"""Follows a text log through rotation: by renaming or by copying, while running or not."""

import contextlib
import sys
import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any, Literal

import anyio.to_thread

from gpustream import node
from gpustream.errors import GpustreamError, describe
from gpustream.faults.kernel_log.lines import LineFinder
from gpustream.files import UNREADABLE
from gpustream.sources.kernel_log.changes import Changes
from gpustream.sources.kernel_log.inspection import MARKERS, Inspection
from gpustream.sources.kernel_log.log import Log, Reading
from gpustream.sources.kernel_log.log_file import LogFile, Place
from gpustream.sources.kernel_log.rotation import Rotation

_MISSING_SECONDS = 30.0
_INSPECTED_BYTES = 256 << 10
# For a second writer that has not moved to the new file yet.
_AFTERMATH_SECONDS = 30.0


class Tail(Log):
    def __init__(
        self,
        path: Path,
        cursor: Any,
        begin: Literal["start", "boot", "end"],
        has_rebooted: bool = False,
    ) -> None:
        """Blocking. `has_rebooted` says whether the cursor is from an earlier boot."""
        self._path = path
        self._rotation = Rotation(path)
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
        """How far the log went when the source first ran, until that part has been read."""
        self._history_files = 0
        """How many files that had been rotated by then are still to be read before it."""
        if isinstance(cursor, dict) and "place" in cursor:
            self._finder.unfinished = bytes.fromhex(cursor["unfinished"])
            self._history_end = cursor.get("history_end", 0)
            self._history_files = cursor.get("history_files", 0)
            self._resume(cursor["place"], cursor.get("written_ns"), has_rebooted)
            self._history_files = min(self._history_files, len(self._files) - 1)
        elif begin == "end":
            live.go_to(live.status().st_size)
        elif begin == "boot":
            self._history_end = sys.maxsize if live.is_archive else live.status().st_size
            older = self._rotation.written_since(_boot_ns(), live)
            self._files.extendleft(reversed(older))
            self._history_files = len(older)
        self._note_cursor()
        self._changes = Changes(path)

    async def read(self) -> Reading:
        reading = await anyio.to_thread.run_sync(self._read, abandon_on_cancel=True)
        self._note_cursor()
        gap, self._rotation.gap = self._rotation.gap, ""
        return reading._replace(gap=gap)

    def overlong_lines(self) -> int:
        return self._finder.skipped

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
        try:
            with contextlib.closing(LogFile(self._path)) as file:
                while file.offset < _INSPECTED_BYTES and (data := file.read()):
                    self._inspection.feed(data)
                return file.offset
        except (FileNotFoundError, PermissionError):
            raise  # The source has advice for these.
        except UNREADABLE as error:
            raise GpustreamError(f"{self._path} cannot be read: {describe(error)}") from None

    def _note_cursor(self) -> None:
        file = self._files[0]
        # The start of a rotated file cannot be found again, so the place before it stands.
        if file.offset or len(self._files) == 1:
            self._cursor = {"place": file.place(), "unfinished": self._finder.unfinished.hex()}
            self._cursor["written_ns"] = file.status().st_mtime_ns
            if self._history_files or file.offset < self._history_end:
                self._cursor["history_end"] = self._history_end
                self._cursor["history_files"] = self._history_files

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
        history_end = sys.maxsize if self._history_files else self._history_end
        is_history = files[0].offset < history_end
        read = files[0].read if len(files) == 1 else partial(self._read_rotated, files[0])
        if data := read(history_end):
            if len(files) == 1 and (files[0].offset > self._inspected or not self._is_backlog):
                self._inspection.feed(data)
            return Reading(self._finder.feed(data), self._is_backlog, may_predate_boot=is_history)
        # A last line with no newline is still to come, and is as old as the rest.
        is_history = 0 < files[0].offset <= history_end
        if self._history_files:
            self._history_files -= 1
        else:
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
            self._rotation.gap = f"a rotated file of {self._path} is damaged ({describe(error)})"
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
            self._resume(current.place(), self._cursor["written_ns"])

    def _move_on(self, old: LogFile, live: LogFile) -> None:
        if live.holds(old.place()):  # a copy has been put in its place, as rsync and editors do
            self._files[0] = live
            old.close()
        else:
            self._files += [*self._rotation.after(old), live]

    def _resume(self, place: Place, written_ns: int | None, has_rebooted: bool = False) -> None:
        """Go on from `place`, in whichever file has it now. `written_ns` was that file's time."""
        live, rotation = self._files[0], self._rotation
        if live.holds(place):
            return
        if (older := rotation.from_place(place, live)) is None:
            self._finder.unfinished, self._history_end, self._history_files = b"", 0, 0
            older = [] if written_ns is None else rotation.written_since(written_ns, live)
            # Some logs begin anew at each boot. That loses no fault which still stands.
            if not has_rebooted or rotation.begins_after(_boot_ns()):
                rotation.note_missing_end()
        self._files.extendleft(reversed(older))


def _boot_ns() -> int:
    return (node.boot_time_us() or node.now_us()) * 1000
