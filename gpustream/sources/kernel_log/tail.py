"""Follows a text log through rotation, whether the agent is running at the time or not.

The reader holds a queue of open files, the oldest first. It reads each to its end, and then stays
on the last, which is the live log. Before each read of the live log, it looks for a rotation:

- If the path has a new inode, the log was renamed. The new file joins the queue, after any that
  were rotated in between. The old file is then *retired*: it is still read for 30 s, because a
  second writer may not have moved to the new file yet.
- If the bytes last read have changed, the log was copied and truncated. Reading continues in
  whichever rotated file holds the last place. A restart finds its saved cursor in the same way.

If lines cannot be found in any file, the next read reports a gap.

With `from: boot`, whatever was logged before the first run is *history*. It may span several boots,
so its lines are flagged, and the source keeps only those that are dated in this boot.
"""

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
from gpustream.sources.kernel_log.changes import FileWatcher
from gpustream.sources.kernel_log.inspection import MARKERS, LogInspection
from gpustream.sources.kernel_log.log import LogLines, LogReader
from gpustream.sources.kernel_log.log_file import LogFile, Place
from gpustream.sources.kernel_log.rotation import RotatedFiles

_MISSING_SECONDS = 30.0
_INSPECTED_BYTES = 256 << 10
# A rotated file is read for this much longer, in case a second writer still has it open.
_RETIRED_SECONDS = 30.0


class Tail(LogReader):
    """This reads a text log and the files that it has been rotated into."""

    def __init__(
        self,
        path: Path,
        cursor: Any,
        begin: Literal["start", "boot", "end"],
        has_rebooted: bool = False,
    ) -> None:
        """Open the log at `cursor`, or with none at `begin`. This blocks.

        `has_rebooted` says whether the cursor is from an earlier boot.
        """
        self._path = path
        self._rotation = RotatedFiles(path)
        self._finder = LineFinder(MARKERS)
        self._inspection = LogInspection(path)
        self._inspected = self._inspect_start()
        """The inspection has seen this many bytes at the start of the file."""
        self._files = deque([live := LogFile(path)])
        """The first file is being read, and the others are newer. The last is, or was, at `path`.
        """
        self._retired: tuple[LogFile, LineFinder, float] | None = None
        self._missing_since: float | None = None
        self._is_backlog = True
        self._cursor = cursor
        self._history_end = 0
        """This is the log's size when the source first ran, until that part has been read."""
        self._history_files = 0
        """This many files, which were rotated before the first run, are still to be read."""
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
        self._changes = FileWatcher(path)

    async def read(self) -> LogLines:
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
        """Check the start of the file, which shows what it is. Return the length checked."""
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
        """Update the cursor to the present place."""
        file = self._files[0]
        # The start of a rotated file cannot be found again, so the previous cursor is kept.
        if file.offset or len(self._files) == 1:
            self._cursor = {"place": file.place(), "unfinished": self._finder.unfinished.hex()}
            self._cursor["written_ns"] = file.status().st_mtime_ns
            if self._history_files or file.offset < self._history_end:
                self._cursor["history_end"] = self._history_end
                self._cursor["history_files"] = self._history_files

    def _read(self) -> LogLines:
        """Read one chunk, or move on to the next file. This blocks, and runs in a thread."""
        files = self._files
        self.is_caught_up = False
        if self._retired:
            file, finder, until = self._retired
            if data := self._read_rotated(file):
                return LogLines(finder.feed(data))
            if time.monotonic() > until:
                self._retire(None)
        # Look before reading. Once the writer has moved on, this read gets all that is left in the
        # old file.
        if len(files) == 1:
            self._look_for_rotation()
        history_end = sys.maxsize if self._history_files else self._history_end
        is_history = files[0].offset < history_end
        read = files[0].read if len(files) == 1 else partial(self._read_rotated, files[0])
        if data := read(history_end):
            if len(files) == 1 and (files[0].offset > self._inspected or not self._is_backlog):
                self._inspection.feed(data)
            return LogLines(self._finder.feed(data), self._is_backlog, may_predate_boot=is_history)
        # A last line with no newline is still to come, and is as old as the rest.
        is_history = 0 < files[0].offset <= history_end
        if self._history_files:
            self._history_files -= 1
        else:
            self._history_end = 0
        if len(files) > 1:
            self._retire(files.popleft())
            return LogLines(self._finder.feed(b"\n"), self._is_backlog, may_predate_boot=is_history)
        self.is_caught_up = True
        was_backlog, self._is_backlog = self._is_backlog, False
        # A saved log may lack its last newline, but one that is being written is waited for.
        if was_backlog and self._finder.unfinished and self._has_stopped_growing():
            return LogLines(self._finder.feed(b"\n"), True, may_predate_boot=is_history)
        return LogLines([])

    def _read_rotated(self, file: LogFile, stop_at: int = 0) -> bytes:
        """Read from a rotated file. Damage ends the file and is reported as a gap, not raised."""
        try:
            return file.read(stop_at)
        except UNREADABLE as error:
            self._rotation.gap = f"a rotated file of {self._path} is damaged ({describe(error)})"
            return b""

    def _retire(self, file: LogFile | None) -> None:
        """Keep a finished file open for late lines, and close the file that was kept before it."""
        if self._retired:
            self._retired[0].close()
        self._retired = None
        if file and file.is_archive:
            file.close()
        elif file:
            self._retired = file, LineFinder(MARKERS), time.monotonic() + _RETIRED_SECONDS

    def _has_stopped_growing(self) -> bool:
        """Wait a moment, and return whether nothing more was written to the file."""
        file = self._files[0]
        time.sleep(0.2)
        return file.is_archive or file.status().st_size == file.offset

    def _look_for_rotation(self) -> None:
        """Update the queue of files if the log was rotated. Raise if it stays missing."""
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
            if status.st_size:  # While the new file is empty, the writer may still use the old one.
                self._move_on(current, LogFile(self._path))
        elif not current.is_intact():
            self._files[0] = LogFile(self._path)
            current.close()
            self._resume(current.place(), self._cursor["written_ns"])

    def _move_on(self, old: LogFile, live: LogFile) -> None:
        """Continue with a new file that has replaced `old` at the log's path."""
        if live.seek_place(old.place()):  # A copy has replaced the file, as rsync and editors do.
            self._files[0] = live
            old.close()
        else:
            self._files += [*self._rotation.after(old), live]

    def _resume(self, place: Place, written_ns: int | None, has_rebooted: bool = False) -> None:
        """Continue from `place`, in whichever file has it. `written_ns` was its file's mtime."""
        live, rotation = self._files[0], self._rotation
        if live.seek_place(place):
            return
        if (older := rotation.from_place(place, live)) is None:
            self._finder.unfinished = b""
            self._history_end = self._history_files = 0
            older = [] if written_ns is None else rotation.written_since(written_ns, live)
            # Some logs start empty at each boot. That is no gap, since a reboot ends earlier
            # faults.
            if not has_rebooted or rotation.begins_after(_boot_ns()):
                rotation.note_missing_end()
        self._files.extendleft(reversed(older))


def _boot_ns() -> int:
    """Return when this machine booted, or the present time if that is not known."""
    return (node.boot_time_us() or node.now_us()) * 1000
