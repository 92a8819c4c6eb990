"""Implements `gpustream scan`, which lists the faults in a saved kernel log."""

import contextlib
import io
import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, tzinfo
from pathlib import Path
from typing import NamedTuple, cast, get_args

import click

from gpustream.cli.usage import note
from gpustream.errors import GpustreamError, describe
from gpustream.faults.catalog import fault_info, is_resolved_by_start
from gpustream.faults.kernel_log.forms import NotAKernelLog, refusal
from gpustream.faults.kernel_log.journal import DamagedLog
from gpustream.faults.kernel_log.parser import WHY_REFUSED
from gpustream.faults.kernel_log.saved import FoundEvent, SavedLog
from gpustream.faults.kernel_log.times import Calendar
from gpustream.files import utf8_chunks
from gpustream.formats import jsonl
from gpustream.records import SEVERITIES, Action
from gpustream.wording import counted, printable

MOST_ROWS = 100_000


class LogContext(NamedTuple):
    """This holds the host, time zone, boot time and year to assume where the log has none."""

    host: str
    zone: tzinfo | None
    boot_time: datetime | None
    year: int | None


@dataclass
class _FaultRow:
    """This row of a table counts the occurrences of one fault on one device."""

    first: FoundEvent
    last: FoundEvent
    count: int = 0
    is_over: bool = False
    """This is true if the fault was a failure to start, and the GPU or driver has started since."""

    @property
    def action(self) -> str:
        """This is what to do about the fault now."""
        return "none" if self.is_over else str(self.last.event.values["action"])


_Device = tuple[str, str, str]
_Rows = dict[tuple[str, ...], _FaultRow]


def show(path: Path, missing: LogContext, user_lines: bool, as_json: bool) -> None:
    """Print a log's faults as tables or as JSON events, and note on stderr what was left out.

    If the log turns out to be damaged, what was found so far is printed before the error is raised.
    """
    with _opened(path) as (file, name):
        log = SavedLog(missing.host, _calendar(file, missing), user_lines)
        faults = _checked_events(log, utf8_chunks(file, name), name)
        summary = _FaultTables(missing.zone)
        try:
            for found in faults:
                if as_json:
                    sys.stdout.buffer.write(jsonl.encode(found.event) + b"\n")
                summary.add(found, tabulate=not as_json)
        except GpustreamError:
            summary.print_tables()
            raise
    sys.stdout.flush()
    summary.print_tables()
    if not as_json and not summary.events:
        click.echo(printable(f"No GPU or NvSwitch fault in {name}."))
    notes = []
    if count := log.parser.refused:
        notes.append(
            f"left out {counted(count, 'line')} that {WHY_REFUSED}: {log.parser.first_refused}"
        )
    if count := log.finder.skipped:
        notes.append(f"left out {counted(count, 'line')} too long to be from the kernel")
    if as_json and (count := summary.undated):
        remark = f"no date was found for {counted(count, 'event')}, so 1970 is used"
        if not missing.boot_time:
            remark += "; if the log's times count from the boot, give --boot-time"
        notes.append(remark)
    for remark in notes:
        note(remark)


def _checked_events(log: SavedLog, data: Iterable[bytes], name: str) -> Iterator[FoundEvent]:
    """Yield the log's events. Then raise GpustreamError if the log could be hiding others."""
    try:
        yield from log.events(data)
    except NotAKernelLog as error:
        raise GpustreamError(refusal(name, error)) from None
    except DamagedLog as error:
        raise GpustreamError(f"{name} cannot be read to its end: {error}") from None
    if doubt := log.evidence.doubt():
        raise GpustreamError(refusal(name, doubt))
    if log.evidence.lacks_the_kernel:
        raise GpustreamError(
            f"{name} has no line from the kernel, so it cannot show a fault; "
            "try /var/log/kern.log, or the output of `journalctl -k`"
        )
    if count := log.parser.unread:
        raise GpustreamError(
            f"a fault may have been missed in {counted(count, 'line')}, because {name} has "
            f"{printable(log.parser.last_unread)}"
        )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[io.BufferedReader, str]]:
    """Open the log, or the standard input for `-`, and yield it with its name for messages."""
    if str(path) == "-":
        yield cast(io.BufferedReader, sys.stdin.buffer), "the standard input"
        return
    try:
        file = path.open("rb")
    except OSError as error:
        raise GpustreamError(describe(error)) from None
    with file:
        if stat.S_ISCHR(os.fstat(file.fileno()).st_mode) and path.name != "null":
            raise GpustreamError(
                f"{path} is a device, and would never end; try `dmesg | gpustream scan -`"
            )
        yield file, str(path)


def _calendar(file: io.BufferedReader, missing: LogContext) -> Calendar:
    """Return the calendar that completes the log's dates, from the flags and the file's age."""
    status, now = os.fstat(file.fileno()), time.time()
    # A file that was unpacked from an archive may claim to be from 1970 or 1980.
    is_plausible = stat.S_ISREG(status.st_mode) and 10**9 < status.st_mtime < now
    written = status.st_mtime if is_plausible else now
    boot_us = None
    if boot := missing.boot_time:
        boot = boot if boot.tzinfo else boot.replace(tzinfo=missing.zone)
        boot_us = round(boot.timestamp() * 1e6)
        written = min(now, boot.timestamp() + 360 * 86400)
    return Calendar(round(written * 1e6), missing.zone, boot_us, missing.year)


class _FaultTables:
    """This counts a log's events, and groups them into one table for each device."""

    def __init__(self, zone: tzinfo | None) -> None:
        self.events = self.undated = 0
        self._zone = zone
        self._devices: dict[_Device, _Rows] = {}
        self._row_count = 0

    def add(self, found: FoundEvent, tabulate: bool) -> None:
        """Count an event, and if `tabulate` is set, add it to its device's table."""
        event = found.event
        self.events += 1
        if not found.is_dated:
            self.undated += 1
        if not tabulate:
            return
        rows = self._devices.setdefault(event.series, {})
        if event.tags["event"] == "started":
            for (name, code, *_), row in rows.items():
                row.is_over |= is_resolved_by_start(name, code, event.tags["code"])
        kind = (event.tags.get(tag, "") for tag in ("event", "code", "severity"))
        key = *kind, str(event.values["action"]), str(event.values["message"])
        if key not in rows:
            if self._row_count >= MOST_ROWS:
                raise GpustreamError(
                    f"over {MOST_ROWS:,} different faults do not fit in a table; use --json"
                )
            self._row_count += 1
            rows[key] = _FaultRow(found, found)
        row = rows[key]
        row.is_over = False
        row.count += int(event.values["count"])
        if event.time_us < row.first.event.time_us:
            row.first = found
        elif event.time_us > row.last.event.time_us:
            row.last = found

    def print_tables(self) -> None:
        """Print each device's table, beginning with the device that has the worst fault."""
        if not self._devices:
            return
        from gpustream.cli.output import print_table  # This is late, as rich is slow to load.

        headings = ("EVENT", "CODE", "SEVERITY", "COUNT", "FIRST", "LAST", "ACTION", "MEANING")
        tables = (
            sorted(rows.values(), key=_worst_first_key) for rows in self._devices.values() if rows
        )
        for number, rows in enumerate(sorted(tables, key=lambda rows: _worst_first_key(rows[0]))):
            if number:
                click.echo()
            click.echo(printable(_title(rows)))
            is_broken = rows[0].last.event.tags["severity"] == "critical" and not rows[0].is_over
            print_table(headings, (self._cells(row, is_broken) for row in rows))

    def _cells(self, row: _FaultRow, is_broken: bool) -> list[str]:
        """Return a row's cells. `is_broken` says whether its device has a critical fault."""
        tags, values = row.last.event.tags, row.last.event.values
        summary = str(values["message"]).partition(f"Xid {tags.get('code')}: ")[2]
        summary = summary or str(values["message"])
        if row.is_over:
            summary += "; no longer a problem, because a later start succeeded"
        elif _is_caused_by_application(row) and not is_broken:
            # A broken GPU makes correct programs fail too, so on one the application is not blamed.
            summary += "; usually the application's fault"
        return [
            *(tags.get(tag, "-") for tag in ("event", "code", "severity")),
            f"{row.count:,}",
            *map(self._time_text, (row.first, row.last)),
            row.action,
            summary,
        ]

    def _time_text(self, found: FoundEvent) -> str:
        """Return an event's date and time, or its time since the boot if the log has no dates."""
        seconds = found.event.time_us // 1_000_000
        if not found.is_dated:
            return f"boot+{seconds}s" if seconds else "-"
        return datetime.fromtimestamp(seconds, self._zone).strftime("%Y-%m-%d %H:%M:%S")


def _is_caused_by_application(row: _FaultRow) -> bool:
    tags = row.last.event.tags
    return fault_info(tags["event"], tags.get("code", "")).cause == "app"


def _worst_first_key(row: _FaultRow) -> tuple[int, int]:
    """Return a key that sorts rows by severity and then by action, the worst first."""
    severity = cast(list[str], SEVERITIES).index(row.last.event.tags["severity"])
    return 0 if row.is_over else -severity, -get_args(Action).index(row.action)


def _title(rows: list[_FaultRow]) -> str:
    """Return the line above a device's table, with the action for its worst fault."""
    tags = {tag: text for row in rows for tag, text in row.last.event.tags.items()}
    known = [
        f"{tag} {tags[tag]}" for tag in ("pci", "serial") if tags.get(tag, tags["id"]) != tags["id"]
    ]
    name = f"{tags['host']} {tags['entity']} {tags['id']}"
    if tags["entity"] == "node":
        name = f"{tags['host']}, no device named"
    elif known:
        name += f" ({', '.join(known)})"
    events = counted(sum(row.count for row in rows), "event")
    return f"{name}: {events}; action: {rows[0].action}"
