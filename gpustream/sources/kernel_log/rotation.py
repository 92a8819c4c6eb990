"""Finds the rotated files of a text log that are still to be read, and tells when lines are gone.

Every call here blocks. The files are returned open, the oldest first.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from gpustream.errors import describe
from gpustream.files import UNREADABLE, describe_binary, is_utf16
from gpustream.sources.kernel_log.log_file import LogFile, Place

_MOST_FILES = 20


class RotatedFiles:
    """This finds the files that a log has been rotated into, in the log's own folder."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.gap = ""
        """This says why some lines can no longer be read. The caller clears it."""

    def written_since(self, time_ns: int, live: LogFile) -> list[LogFile]:
        """Return the rotated files that were written after this time, leaving out backups."""
        found: list[LogFile] = []
        for file in self._open_newest_first(time_ns):
            _add_unless_copy(file, found, live)
        return found

    def from_place(self, place: Place, live: LogFile) -> list[LogFile] | None:
        """Return the file that holds this place and those after it, or None if no file holds it."""
        found: list[LogFile] = []
        gap = self.gap
        for file in self._open_newest_first(place.get("time_ns", -1)):
            if file.seek_place(place):
                return [file, *found]
            _add_unless_copy(file, found, live)
        if not place["offset"] and not self._has_vanished(place):
            return found
        for file in found:
            file.close()
        self.gap = gap  # The files that could not be read may all be older than the place.
        return None

    def after(self, old: LogFile) -> list[LogFile]:
        """Return the files that were rotated after `old`, which is still open, and before the live
        log.
        """
        place, status = old.place(), old.status()
        found: list[LogFile] = []
        for file in self._open_newest_first(status.st_mtime_ns):
            is_deleted_and_copied = not status.st_nlink and file.has_same_start(old)
            if file.inode == old.inode or file.seek_place(place) or is_deleted_and_copied:
                file.close()
                return found
            found.insert(0, file)
        if found and not status.st_nlink and self.begins_after(status.st_mtime_ns):
            self.note_missing_end()
        return found

    def begins_after(self, time_ns: int) -> bool:
        """Return whether rotated files exist, and all of them were written after this time."""
        times = [status.st_mtime_ns for status in self._statuses().values()]
        return bool(times) and min(times) > time_ns

    def note_missing_end(self) -> None:
        """Set `gap` to say that the lines after the last one read cannot be found."""
        self.gap = (
            f"{self._path} was emptied or rotated away, and no readable file beside it has the "
            "lines after the last one that was read"
        )

    def _has_vanished(self, place: Place) -> bool:
        """Return whether a log that was empty has since been replaced or emptied, with no rotated
        file.
        """
        if any(status.st_ctime_ns > place["time_ns"] for status in self._statuses().values()):
            return False
        status = self._path.stat()
        was_emptied = not status.st_size and status.st_mtime_ns > place["time_ns"]
        return was_emptied or status.st_ino != place.get("inode", status.st_ino)

    def _statuses(self) -> dict[Path, os.stat_result]:
        """Return the status of each rotated file, such as kern.log.2.gz or messages-20250301."""
        statuses, name = {}, self._path.name
        with contextlib.suppress(OSError):
            for other in self._path.parent.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if other.name.startswith((f"{name}.", f"{name}-")) and other.is_file():
                        statuses[other] = other.stat()
        return statuses

    def _open_newest_first(self, after_ns: int) -> Iterator[LogFile]:
        """Open the rotated files written after this time. Set `gap` for any that cannot be read."""
        times = {other: status.st_mtime_ns for other, status in self._statuses().items()}
        newer = sorted(
            (path for path in times if times[path] > after_ns), key=lambda path: path.name
        )
        for other in sorted(newer, key=lambda path: -times[path])[:_MOST_FILES]:
            try:
                file = LogFile(other)
            except UNREADABLE as error:
                self.gap = f"the rotated file {other.name} cannot be read ({describe(error)})"
                continue
            # A log is followed by its byte offsets, so UTF-16 is not converted here.
            if what := "text in UTF-16" if is_utf16(file.head) else describe_binary(file.head):
                file.close()
                self.gap = f"the rotated file {other} is {what.partition(';')[0]}"
                continue
            yield file
        if len(newer) > _MOST_FILES:
            self.gap = f"only the newest {_MOST_FILES} rotated files of {self._path} are read"


def _add_unless_copy(file: LogFile, newer: list[LogFile], live: LogFile) -> None:
    """Put a file first in `newer`, or close it if it is empty or a copy of another."""
    if not file.head or any(map(file.has_same_start, (live, *newer))):
        file.close()
    else:
        newer.insert(0, file)
