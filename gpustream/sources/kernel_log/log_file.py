"""Reads one file of a text log, which may be compressed. Every call here blocks.

A place in a log is identified by its offset and a checksum of the bytes just before it. An inode
would not do, since inodes are reused and a copy of a file has a new one.
"""

import contextlib
import os
import time
import zlib
from pathlib import Path

from gpustream.files import UNREADABLE, unpacked

# A chunk is small, because samples have to wait while its faults are parsed.
_CHUNK_BYTES = 16 << 10
_MARK_BYTES = 1024

Place = dict[str, int]


class LogFile:
    """This is an open file. `head` holds its first bytes, and `mark` those just before `offset`."""

    def __init__(self, path: Path) -> None:
        self._raw = path.open("rb", buffering=0)
        self._file = unpacked(self._raw, os.pread(self._raw.fileno(), 8, 0))
        self.is_archive = self._file is not self._raw
        self.inode = self.status().st_ino
        self.offset = 0
        self.mark = b""
        self._opened_ns = time.time_ns()
        try:
            self.head: bytes = self._file.read(_MARK_BYTES) or b""
            self._file.seek(0)
        except UNREADABLE:
            self.close()
            raise

    def has_same_start(self, other: "LogFile") -> bool:
        """Return whether one of the two files seems to be a copy of the other, or of its first
        part.
        """
        shorter, longer = sorted((self.head, other.head), key=len)
        # Any log begins with NULs if it was emptied under a writer that does not append, so NULs
        # alone prove nothing.
        return bool(shorter.strip(b"\0")) and longer.startswith(shorter)

    def status(self) -> os.stat_result:
        """Return the open file's status, which stays available after it is renamed or deleted."""
        return os.fstat(self._raw.fileno())

    def go_to(self, offset: int) -> None:
        """Move to an offset, or to the end if the file is shorter."""
        self._file.seek(start := max(0, offset - _MARK_BYTES))
        self.mark = self._file.read(offset - start) or b""
        self.offset = start + len(self.mark)

    def read(self, stop_at: int = 0) -> bytes:
        """Return the next chunk. If the offset `stop_at` lies ahead, the chunk ends there."""
        size = min(stop_at - self.offset, _CHUNK_BYTES) if stop_at > self.offset else _CHUNK_BYTES
        data = self._file.read(size) or b""
        if self.offset == len(self.head) < _MARK_BYTES:
            self.head = (self.head + data)[:_MARK_BYTES]
        self.offset += len(data)
        self.mark = (self.mark + data)[-_MARK_BYTES:]
        return data

    def is_intact(self) -> bool:
        """Return whether the bytes last read are still there, which a truncation would change."""
        start = self.offset - len(self.mark)
        return self.is_archive or os.pread(self._raw.fileno(), len(self.mark), start) == self.mark

    def place(self) -> Place:
        """Return the present position, in a form that can be saved and passed to `seek_place`."""
        # An empty file has no content to identify it by, so any later content counts as its
        # continuation.
        if not self.offset:
            return {"offset": 0, "time_ns": self._opened_ns, "inode": self.inode}
        return {"offset": self.offset, "check": zlib.crc32(self.mark)}

    def seek_place(self, place: Place) -> bool:
        """Return whether the file has a saved place. Move there if so, or else to the start."""
        with contextlib.suppress(*UNREADABLE):
            self.go_to(place["offset"])
            if self.offset and self.place() == place:
                return True
            self.go_to(0)
        return False

    def close(self) -> None:
        """Close the file."""
        self._raw.close()
