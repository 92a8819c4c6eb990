"""A saved log's bytes as events."""

import codecs
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpustream.formats.kernel_log.fault import Fault
from gpustream.formats.kernel_log.lines import LineFinder
from gpustream.formats.kernel_log.parser import MARKERS, Parser
from gpustream.formats.kernel_log.times import Calendar
from gpustream.health.repeats import Spacing
from gpustream.records import Record


class Found(NamedTuple):
    event: Record
    is_dated: bool
    """Else its time is that since the boot, or 0, counted from 1970."""


class SavedLog:
    def __init__(self, host: str, calendar: Calendar, user_lines: bool = False) -> None:
        self.parser = Parser(user_lines)
        self.finder = LineFinder(MARKERS)
        self._host, self._calendar = host, calendar
        self._spacing = Spacing()

    def events(self, chunks: Iterable[bytes]) -> Iterator[Found]:
        """If `chunks` raises, all that came before is given first."""
        held: list[Fault] = []
        try:
            for chunk in _as_utf8(chunks):
                held += self._faults(chunk)
                # The next chunk may name the process behind the last fault.
                yield from map(self._found, held[:-1])
                del held[:-1]
        except Exception:
            yield from map(self._found, held)
            raise
        yield from map(self._found, held + self._faults(b"\n"))

    def _faults(self, data: bytes) -> list[Fault]:
        faults = map(self.parser.read, self.finder.feed(data))
        return [fault for fault in faults if fault and fault.event != "boot"]

    def _found(self, fault: Fault) -> Found:
        time_us = self._calendar.time_us(fault.prefix)
        is_dated = time_us is not None
        if time_us is None:
            time_us = min(fault.prefix.uptime_us or 0, 10**15)
        event = fault.record(time_us, fault.prefix.host or self._host)
        return Found(self._spacing.apart(event), is_dated)


def _as_utf8(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """With newlines too. PowerShell saves in UTF-16, and some consoles end lines with CR."""
    decoder, is_first, has_newlines = None, True, False
    for chunk in chunks:
        if is_first and chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            decoder = codecs.getincrementaldecoder("utf-16")("replace")
        is_first = False
        chunk = decoder.decode(chunk).encode() if decoder else chunk
        has_newlines = has_newlines or b"\n" in chunk
        yield chunk if has_newlines else chunk.replace(b"\r", b"\n")
