"""Turns the bytes of a saved log, in any of its forms, into events."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from gpustream.faults.bursts import UniqueTimestamps
from gpustream.faults.kernel_log import bug_report, journal
from gpustream.faults.kernel_log.fault import Fault
from gpustream.faults.kernel_log.forms import HEAD_BYTES, Form, LogEvidence, form_of
from gpustream.faults.kernel_log.lines import LineFinder
from gpustream.faults.kernel_log.parser import MARKERS, Parser
from gpustream.faults.kernel_log.times import Calendar
from gpustream.files import as_utf8
from gpustream.records import Record

_REWRITERS = {
    Form.JSON: journal.lines_of_json,
    Form.EXPORT: journal.lines_of_export,
    Form.VERBOSE: journal.lines_of_verbose,
}
_MORE_MARKERS = {Form.TEXT: (), Form.BUG_REPORT: bug_report.MARKERS}


class Found(NamedTuple):
    event: Record
    is_dated: bool
    """Else its time is that since the boot, or 0, counted from 1970."""


class SavedLog:
    def __init__(self, host: str, calendar: Calendar, user_lines: bool = False) -> None:
        self.parser = Parser(user_lines)
        self.finder = LineFinder(MARKERS)
        self.evidence = LogEvidence()
        self._host, self._calendar = host, calendar
        self._spacing = UniqueTimestamps()

    def events(self, chunks: Iterable[bytes]) -> Iterator[Found]:
        """Yield the log's events. If reading fails, all that came before is given first.

        Raises NotAKernelLog if the first bytes show the file to be something else, and
        journal.Damaged if a structured log breaks off.
        """
        form, chunks = _decoded(chunks)
        if form in _REWRITERS:
            chunks = _REWRITERS[form](chunks)
        self.evidence.is_found |= form is not Form.TEXT
        self.finder = LineFinder((*MARKERS, *_MORE_MARKERS.get(form, journal.BYTES_MARKERS)))
        read = self._read_report if form is Form.BUG_REPORT else self._read_log
        for fault in read(self._lines(chunks)):
            if fault.event != "boot" and not fault.is_withdrawn:
                self.evidence.is_found, self.evidence.lacks_the_kernel = True, False
                yield self._found(fault)

    def _lines(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chain(chunks, [b"\n"]):
            self.evidence.feed(chunk)
            yield from self.finder.feed(chunk)

    def _read_log(self, lines: Iterable[bytes]) -> Iterator[Fault]:
        held: deque[Fault] = deque()
        try:
            for line in lines:
                held += self.parser.read(line)
                while held and not held[0].is_open:
                    yield held.popleft()
        except Exception:
            yield from held
            raise
        yield from held

    def _read_report(self, lines: Iterable[bytes]) -> Iterator[Fault]:
        report = bug_report.BugReport(self.parser, self._calendar)
        try:
            for line in lines:
                report.read(line)
                self._calendar = report.calendar
        except Exception:  # the script often hangs on a broken GPU, and is killed
            yield from report.faults()
            raise
        yield from report.faults()

    def _found(self, fault: Fault) -> Found:
        time_us = self._calendar.time_us(fault.prefix)
        is_dated = time_us is not None
        if time_us is None:
            time_us = min(fault.prefix.uptime_us or 0, 10**15)
        event = fault.record(time_us, fault.prefix.host or self._host)
        return Found(self._spacing.apart(event), is_dated)


def _decoded(chunks: Iterable[bytes]) -> tuple[Form, Iterable[bytes]]:
    """Return the log's form, and its bytes as UTF-8 with newlines."""
    head, chunks = _with_head(as_utf8(iter(chunks)))
    form = form_of(head, "gpustream scan -")
    if form is Form.CARRIAGE_RETURNS:  # as some consoles end their lines
        head, chunks = _with_head(chunk.replace(b"\r", b"\n") for chunk in chunks)
        form = form_of(head)
    return form, chunks


def _with_head(chunks: Iterable[bytes]) -> tuple[bytes, Iterable[bytes]]:
    """Return the first bytes, and all the chunks again. An error waits until its turn comes."""
    rest, start = iter(chunks), b""
    try:
        while len(start) < HEAD_BYTES and (chunk := next(rest, None)) is not None:
            start += chunk
    except Exception as error:
        rest = _raising(error)
    return start[:HEAD_BYTES], chain([start], rest)


def _raising(error: Exception) -> Iterator[bytes]:
    yield b""
    raise error
