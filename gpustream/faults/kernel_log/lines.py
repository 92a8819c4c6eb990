"""Picks the few lines that may matter out of a stream of bytes, about as fast as grep."""

import ctypes
from collections.abc import Iterable

LONGEST_LINE = 16 << 10
"""The kernel's own limit is 1 KiB, which escapes can make four times as long."""

# Twice as fast as bytes.find, which is most of the time that a scan takes.
_memmem = ctypes.PyDLL(None).memmem
_memmem.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t)
_memmem.restype = ctypes.c_void_p


class LineFinder:
    """A longer line than LONGEST_LINE is cut to one byte more than that, which shows the cut."""

    def __init__(self, markers: Iterable[bytes]) -> None:
        self._markers = tuple(markers)
        self._is_rest_marked = False
        self.unfinished = b""
        """What has come since the last newline, up to the cut."""
        self.skipped = 0
        """Lines that were left out because they have a marker only after the cut."""

    def feed(self, data: bytes) -> list[bytes]:
        """The lines that `data` completes and that hold a marker."""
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
        return any(marker in line for marker in self._markers)

    def _hold(self, data: bytes) -> None:
        room = LONGEST_LINE + 1 - len(self.unfinished)
        self.unfinished += data[:room]
        if len(data) > room and not self._is_rest_marked:
            self._is_rest_marked = self.is_marked(data[room:])

    def _finish(self, end: bytes) -> list[bytes]:
        self._hold(end)
        lines = [self.unfinished] if self.is_marked(self.unfinished) else []
        self.skipped += self._is_rest_marked and not lines
        self.unfinished, self._is_rest_marked = b"", False
        return lines

    def _spans(self, data: bytes, first: int, last: int) -> set[tuple[int, int]]:
        base = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
        spans = set()
        for marker in self._markers:
            end = first
            while found := _memmem(base + end, last - end, marker, len(marker)):
                end = data.find(b"\n", found - base)
                spans.add((data.rfind(b"\n", 0, found - base) + 1, end))
        return spans
