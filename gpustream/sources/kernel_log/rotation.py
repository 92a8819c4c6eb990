"""Finds the rotated files of a text log that are still to be read, and tells when lines are gone.

Every call here blocks. The files are returned open, the oldest first.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from gpustream.errors import describe
from gpustream.files import UNREADABLE, describe_binary
from gpustream.sources.kernel_log.log_file import LogFile, Place

_MOST_FILES = 20


class Rotation:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.gap = ""
        """Why some lines can no longer be read, until the caller clears it."""

    def written_since(self, time_ns: int, live: LogFile) -> list[LogFile]:
        """Return the files that may have lines from after this time, without any mere copies."""
        found: list[LogFile] = []
        for file in self._open_newest_first(time_ns):
            _add_unless_copy(file, found, live)
        return found

    def from_place(self, place: Place, live: LogFile) -> list[LogFile] | None:
        """Return the file that holds this place and those after it, or None if no file holds it."""
        found: list[LogFile] = []
        gap = self.gap
        for file in self._open_newest_first(place.get("time_ns", -1)):
            if file.holds(place):
                return [file, *found]
            _add_unless_copy(file, found, live)
        if not place["offset"] and not self._has_vanished(place):
            return found
        for file in found:
            file.close()
        self.gap = gap  # The files that could not be read may all be older than the place.
        return None

    def after(self, old: LogFile) -> list[LogFile]:
        """Return the files that came between one that is still open and the present log."""
        place, status = old.place(), old.status()
        found: list[LogFile] = []
        for file in self._open_newest_first(status.st_mtime_ns):
            is_deleted_and_copied = not status.st_nlink and file.begins_as(old)
            if file.inode == old.inode or file.holds(place) or is_deleted_and_copied:
                file.close()
                return found
            found.insert(0, file)
        if found and not status.st_nlink and self.begins_after(status.st_mtime_ns):
            self.note_missing_end()
        return found

    def begins_after(self, time_ns: int) -> bool:
        """Whether there are rotated files, and even the oldest was written after this time."""
        times = [status.st_mtime_ns for status in self._statuses().values()]
        return bool(times) and min(times) > time_ns

    def note_missing_end(self) -> None:
        self.gap = (
            f"{self._path} was emptied or rotated away, and no readable file beside it has the "
            "lines after the last one that was read"
        )

    def _has_vanished(self, place: Place) -> bool:
        """Whether a log that was empty has been replaced or emptied since, leaving no file."""
        if any(status.st_ctime_ns > place["time_ns"] for status in self._statuses().values()):
            return False
        status = self._path.stat()
        was_emptied = not status.st_size and status.st_mtime_ns > place["time_ns"]
        return was_emptied or status.st_ino != place.get("inode", status.st_ino)

    def _statuses(self) -> dict[Path, os.stat_result]:
        """Rotated files have names such as kern.log.1, kern.log.2.gz and messages-20250301."""
        statuses, name = {}, self._path.name
        with contextlib.suppress(OSError):
            for other in self._path.parent.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if other.name.startswith((f"{name}.", f"{name}-")) and other.is_file():
                        statuses[other] = other.stat()
        return statuses

    def _open_newest_first(self, after_ns: int) -> Iterator[LogFile]:
        times = {other: status.st_mtime_ns for other, status in self._statuses().items()}
        newer = sorted((one for one in times if times[one] > after_ns), key=lambda one: one.name)
        for other in sorted(newer, key=lambda one: -times[one])[:_MOST_FILES]:
            try:
                file = LogFile(other)
            except UNREADABLE as error:
                self.gap = f"the rotated file {other.name} cannot be read ({describe(error)})"
                continue
            if what := describe_binary(file.head):
                file.close()
                self.gap = f"the rotated file {other} is {what.partition(';')[0]}"
                continue
            yield file
        if len(newer) > _MOST_FILES:
            self.gap = f"only the newest {_MOST_FILES} rotated files of {self._path} are read"


def _add_unless_copy(file: LogFile, newer: list[LogFile], live: LogFile) -> None:
    """A backup such as kern.log.bak would give its faults a second time."""
    if not file.head or any(map(file.begins_as, (live, *newer))):
        file.close()
    else:
        newer.insert(0, file)
