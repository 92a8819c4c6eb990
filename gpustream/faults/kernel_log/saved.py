"""Turns the bytes of a saved log, in any of its forms, into events."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from gpustream.events import BOOT
from gpustream.faults.bursts import UniqueTimestamps
from gpustream.faults.kernel_log import bug_report, journal
from gpustream.faults.kernel_log.fault import Fault
from gpustream.faults.kernel_log.forms import HEAD_BYTES, LogEvidence, LogForm, form_of
from gpustream.faults.kernel_log.lines import LineFinder
from gpustream.faults.kernel_log.parser import MARKERS, Parser
from gpustream.faults.kernel_log.times import Calendar
from gpustream.files import as_utf8
from gpustream.records import Record

_REWRITERS = {
    LogForm.JSON: journal.lines_of_json,
    LogForm.EXPORT: journal.lines_of_export,
    LogForm.VERBOSE: journal.lines_of_verbose,
}
_MORE_MARKERS = {LogForm.TEXT: (), LogForm.BUG_REPORT: bug_report.MARKERS}


class FoundEvent(NamedTuple):
    """This is an event that was found in a saved log."""

    event: Record
    is_dated: bool
    """If this is false, the event's time is the time since the boot, or 0, counted from 1970."""


class SavedLog:
    """This reads a whole log. Afterwards `parser`, `finder` and `evidence` say what was left out.

    `host` is used for lines that name none. `pipe_to` is the command that the user could pipe a
    converted file into, for the advice in errors.
    """

    def __init__(
        self,
        host: str,
        calendar: Calendar,
        user_lines: bool = False,
        pipe_to: str = "gpustream scan -",
    ) -> None:
        self.parser = Parser(user_lines)
        self.finder = LineFinder(MARKERS)
        self.evidence = LogEvidence()
        self._host, self._calendar = host, calendar
        self._pipe_to = pipe_to
        self._timestamps = UniqueTimestamps()

    def events(self, chunks: Iterable[bytes]) -> Iterator[FoundEvent]:
        """Yield the log's events. If reading fails, yield every earlier event before raising.

        Raise NotAKernelLog if the first bytes show the file to be something else, and
        journal.Damaged if a structured log breaks off.
        """
        form, chunks = _decoded(chunks, self._pipe_to)
        if form in _REWRITERS:
            chunks = _REWRITERS[form](chunks)
        self.evidence.is_found |= form is not LogForm.TEXT
        self.finder = LineFinder((*MARKERS, *_MORE_MARKERS.get(form, journal.BYTES_MARKERS)))
        read = self._read_report if form is LogForm.BUG_REPORT else self._read_log
        for fault in read(self._lines(chunks)):
            if fault.event != BOOT and not fault.is_withdrawn:
                self.evidence.is_found, self.evidence.lacks_the_kernel = True, False
                yield self._found(fault)

    def _lines(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the lines that hold a marker, the last one too if it has no newline."""
        for chunk in chain(chunks, [b"\n"]):
            self.evidence.feed(chunk)
            yield from self.finder.feed(chunk)

    def _read_log(self, lines: Iterable[bytes]) -> Iterator[Fault]:
        """Yield a log's faults in order, each once no later line can change it."""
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
        """Yield a bug report's faults. They come at the end, when the repeats are known."""
        report = bug_report.BugReport(self.parser, self._calendar)
        try:
            for line in lines:
                report.read(line)
                self._calendar = report.calendar
        except Exception:  # The script often hangs on a broken GPU, and is killed.
            yield from report.faults()
            raise
        yield from report.faults()

    def _found(self, fault: Fault) -> FoundEvent:
        """Return a fault's event, with the best time that the log and the calendar give."""
        time_us = self._calendar.time_us(fault.prefix)
        is_dated = time_us is not None
        if time_us is None:
            time_us = min(fault.prefix.uptime_us or 0, 10**15)
        event = fault.record(time_us, fault.prefix.host or self._host)
        return FoundEvent(self._timestamps.make_unique(event), is_dated)


def _decoded(chunks: Iterable[bytes], pipe_to: str) -> tuple[LogForm, Iterable[bytes]]:
    """Return the log's form, and its bytes as UTF-8 with newlines."""
    head, chunks = _with_head(as_utf8(iter(chunks)))
    form = form_of(head, pipe_to)
    if form is LogForm.CARRIAGE_RETURNS:  # Some consoles end their lines like this.
        head, chunks = _with_head(chunk.replace(b"\r", b"\n") for chunk in chunks)
        form = form_of(head)
    return form, chunks


def _with_head(chunks: Iterable[bytes]) -> tuple[bytes, Iterable[bytes]]:
    """Return the first bytes, and an iterator over all the chunks from the start.

    An error in reading is put off until that iterator reaches it, so the lines before it are not
    lost.
    """
    rest, start = iter(chunks), b""
    try:
        while len(start) < HEAD_BYTES and (chunk := next(rest, None)) is not None:
            start += chunk
    except Exception as error:
        rest = _raising(error)
    return start[:HEAD_BYTES], chain([start], rest)


def _raising(error: Exception) -> Iterator[bytes]:
    """Return an iterator that raises this error when it is read."""
    yield b""
    raise error
