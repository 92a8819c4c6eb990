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
    def __init__(self, markers: Iterable[bytes]) -> None:
        self._markers = tuple(markers)
        self._is_overlong = False
        self.unfinished = b""
        """What has come since the last newline, unless that is too long already."""
        self.skipped = 0
        """Lines that were left out for their length."""

    def feed(self, data: bytes) -> list[bytes]:
        """The lines that `data` completes and that hold a marker."""
        if (
            b"\0" in data
        ):  # a crash or a truncation leaves these, and the next line follows directly
            data = data.replace(b"\0", b"\n")
        first, last = data.find(b"\n"), data.rfind(b"\n")
        if first < 0:
            self._hold(data)
            return []
        self._hold(data[:first])
        lines = [self.unfinished] if self.is_marked(self.unfinished) else []
        self.unfinished, self._is_overlong = b"", False
        for start, end in sorted(self._spans(data, first, last)):
            line = data[start:end]
            if len(line) <= LONGEST_LINE:
                lines.append(line)
            else:
                self.skipped += 1
        self._hold(data[last + 1 :])
        return lines

    def is_marked(self, line: bytes) -> bool:
        return any(marker in line for marker in self._markers)

    def _hold(self, data: bytes) -> None:
        if self._is_overlong:
            return
        self.unfinished += data
        if len(self.unfinished) > LONGEST_LINE:
            self.skipped += self.is_marked(self.unfinished)
            self.unfinished, self._is_overlong = b"", True

    def _spans(self, data: bytes, first: int, last: int) -> set[tuple[int, int]]:
        base = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
        spans = set()
        for marker in self._markers:
            end = first
            while found := _memmem(base + end, last - end, marker, len(marker)):
                end = data.find(b"\n", found - base)
                spans.add((data.rfind(b"\n", 0, found - base) + 1, end))
        return spans
