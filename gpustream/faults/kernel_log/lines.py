"""Picks the few lines that may report a fault out of a stream of bytes, without decoding it."""

import ctypes
from collections.abc import Iterable

LONGEST_LINE = 16 << 10
"""The kernel's own limit for a line is 1 KiB, which escapes can make four times as long."""

# Searching for markers is most of the time that `scan` takes. With bytes.find in place of libc's
# memmem it takes 2.5 times as long, and misses the target of the `scan` benchmark.
_memmem = ctypes.PyDLL(None).memmem
_memmem.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t)
_memmem.restype = ctypes.c_void_p


class LineFinder:
    """This splits a stream into lines, and returns only those that hold one of the markers.

    A line longer than `LONGEST_LINE` is cut to one byte more than that, so that the cut can be
    seen.
    """

    def __init__(self, markers: Iterable[bytes]) -> None:
        self._markers = tuple(markers)
        self._is_rest_marked = False
        self.unfinished = b""
        """This holds the bytes since the last newline, up to the cut."""
        self.skipped = 0
        """This counts the lines that were left out because their only marker is after the cut."""

    def feed(self, data: bytes) -> list[bytes]:
        """Take the next bytes, and return the lines that they complete and that hold a marker."""
        # A crash or a truncation leaves NULs, and the next line follows them directly.
        if b"\0" in data:
            data = data.replace(b"\0", b"\n")
        first, last = data.find(b"\n"), data.rfind(b"\n")
        if first < 0:
            self._hold(data)
            return []
        lines = self._finish(data[:first])
        for start, end in sorted(self._spans(data, first, last)):
            if end - start <= LONGEST_LINE:
                lines.append(data[start:end])
            else:
                lines += self._finish(data[start:end])
        self._hold(data[last + 1 :])
        return lines

    def is_marked(self, line: bytes) -> bool:
        """Return whether a line holds any of the markers."""
        return any(marker in line for marker in self._markers)

    def _hold(self, data: bytes) -> None:
        """Add to the unfinished line, and note whether the part that is cut off has a marker."""
        room = LONGEST_LINE + 1 - len(self.unfinished)
        self.unfinished += data[:room]
        if len(data) > room and not self._is_rest_marked:
            self._is_rest_marked = self.is_marked(data[room:])

    def _finish(self, end: bytes) -> list[bytes]:
        """End the unfinished line with these bytes, and return it if it holds a marker."""
        self._hold(end)
        lines = [self.unfinished] if self.is_marked(self.unfinished) else []
        if self._is_rest_marked and not lines:
            self.skipped += 1
        self.unfinished, self._is_rest_marked = b"", False
        return lines

    def _spans(self, data: bytes, first: int, last: int) -> set[tuple[int, int]]:
        """Return the start and end of each marked line between the offsets `first` and `last`."""
        base = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
        spans = set()
        for marker in self._markers:
            end = first
            while found := _memmem(base + end, last - end, marker, len(marker)):
                end = data.find(b"\n", found - base)
                spans.add((data.rfind(b"\n", 0, found - base) + 1, end))
        return spans
