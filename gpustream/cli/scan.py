"""`gpustream scan`."""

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
from gpustream.faults.catalog import fault_info, is_mended_by_a_start
from gpustream.faults.kernel_log.forms import NotAKernelLog, refusal
from gpustream.faults.kernel_log.journal import Damaged
from gpustream.faults.kernel_log.parser import WHY_REFUSED
from gpustream.faults.kernel_log.saved import Found, SavedLog
from gpustream.faults.kernel_log.times import Calendar
from gpustream.files import chunks
from gpustream.formats import jsonl
from gpustream.records import SEVERITIES, Action
from gpustream.wording import counted, printable

MOST_ROWS = 100_000


class Missing(NamedTuple):
    """What the user supplies, for a log that lacks it."""

    host: str
    zone: tzinfo | None
    boot_time: datetime | None
    year: int | None


@dataclass
class _Row:
    first: Found
    last: Found
    count: int = 0
    is_over: bool = False
    """Whether the GPU or the driver has started since its last failure to."""

    @property
    def action(self) -> str:
        return "none" if self.is_over else str(self.last.event.values["action"])


_Device = tuple[str, str, str]
_Rows = dict[tuple[str, ...], _Row]


def show(path: Path, missing: Missing, user_lines: bool, as_json: bool) -> None:
    with _opened(path) as (file, name):
        log = SavedLog(missing.host, _calendar(file, missing), user_lines)
        found = _checked(log, chunks(file, name), name)
        summary = _Summary(missing.zone)
        try:
            for one in found:
                if as_json:
                    sys.stdout.buffer.write(jsonl.encode(one.event) + b"\n")
                summary.add(one, tabulate=not as_json)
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
        notes.append(f"left out {counted(count, 'line')} too long to be the kernel's")
    if as_json and (count := summary.undated):
        advice = "" if missing.boot_time else "; for times since the boot, give --boot-time"
        notes.append(f"no date was found for {counted(count, 'event')}, so it is 1970{advice}")
    for remark in notes:
        note(remark)


def _checked(log: SavedLog, data: Iterable[bytes], name: str) -> Iterator[Found]:
    """Yield the log's events, and then raise if finding no more of them would prove nothing."""
    try:
        yield from log.events(data)
    except NotAKernelLog as what:
        raise GpustreamError(refusal(name, what)) from None
    except Damaged as why:
        raise GpustreamError(f"{name} cannot be read to its end: {why}") from None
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
    if str(path) == "-":
        yield cast(io.BufferedReader, sys.stdin.buffer), "the standard input"
        return
    try:
        file = path.open("rb")
    except OSError as error:
        raise GpustreamError(describe(error)) from None
    with file:
        if stat.S_ISCHR(os.fstat(file.fileno()).st_mode) and path.name != "null":
            raise GpustreamError(f"{path} has no end; try `dmesg | gpustream scan -`")
        yield file, str(path)


def _calendar(file: io.BufferedReader, missing: Missing) -> Calendar:
    status, now = os.fstat(file.fileno()), time.time()
    # A file unpacked from some archives claims to be from 1970 or 1980.
    is_plausible = stat.S_ISREG(status.st_mode) and 10**9 < status.st_mtime < now
    written, boot_us = status.st_mtime if is_plausible else now, None
    if boot := missing.boot_time:
        boot = boot if boot.tzinfo else boot.replace(tzinfo=missing.zone)
        boot_us = round(boot.timestamp() * 1e6)
        written = min(now, boot.timestamp() + 360 * 86400)
    return Calendar(round(written * 1e6), missing.zone, boot_us, missing.year)


class _Summary:
    def __init__(self, zone: tzinfo | None) -> None:
        self.events = self.undated = 0
        self._zone = zone
        self._devices: dict[_Device, _Rows] = {}
        self._rows = 0

    def add(self, found: Found, tabulate: bool) -> None:
        event = found.event
        self.events += 1
        self.undated += not found.is_dated
        if not tabulate:
            return
        rows = self._devices.setdefault(event.series, {})
        if event.tags["event"] == "started":
            for (name, code, *_), row in rows.items():
                row.is_over |= is_mended_by_a_start(name, code, event.tags["code"])
        kind = (event.tags.get(tag, "") for tag in ("event", "code", "severity"))
        key = *kind, str(event.values["action"]), str(event.values["message"])
        if key not in rows:
            if (count := self._rows + 1) > MOST_ROWS:
                raise GpustreamError(f"over {MOST_ROWS:,} different faults; use --json")
            self._rows, rows[key] = count, _Row(found, found)
        row = rows[key]
        row.is_over = False
        row.count += int(event.values["count"])
        if event.time_us < row.first.event.time_us:
            row.first = found
        elif event.time_us > row.last.event.time_us:
            row.last = found

    def print_tables(self) -> None:
        if not self._devices:
            return
        from gpustream.cli.output import print_table  # rich is slow to load

        headings = ("EVENT", "CODE", "SEVERITY", "COUNT", "FIRST", "LAST", "ACTION", "MEANING")
        tables = (sorted(rows.values(), key=_order) for rows in self._devices.values() if rows)
        for number, rows in enumerate(sorted(tables, key=lambda rows: _order(rows[0]))):
            click.echo("\n" * bool(number) + printable(_title(rows)))
            is_broken = rows[0].last.event.tags["severity"] == "critical" and not rows[0].is_over
            print_table(headings, (self._cells(row, is_broken) for row in rows))

    def _cells(self, row: _Row, is_broken: bool) -> list[str]:
        tags, values = row.last.event.tags, row.last.event.values
        summary = str(values["message"]).partition(f"Xid {tags.get('code')}: ")[2]
        summary = summary or str(values["message"])
        if row.is_over:
            summary += "; that is over"
        elif _is_the_applications(row) and not is_broken:  # a broken GPU makes sound programs fail
            summary += "; usually the application's fault"
        return [
            *(tags.get(tag, "-") for tag in ("event", "code", "severity")),
            f"{row.count:,}",
            *map(self._when, (row.first, row.last)),
            row.action,
            summary,
        ]

    def _when(self, found: Found) -> str:
        seconds = found.event.time_us // 1_000_000
        if not found.is_dated:
            return f"boot+{seconds}s" if seconds else "-"
        return datetime.fromtimestamp(seconds, self._zone).strftime("%Y-%m-%d %H:%M:%S")


def _is_the_applications(row: _Row) -> bool:
    tags = row.last.event.tags
    return fault_info(tags["event"], tags.get("code", "")).cause == "app"


def _order(row: _Row) -> tuple[int, int]:
    """The worst first."""
    severity = cast(list[str], SEVERITIES).index(row.last.event.tags["severity"])
    return 0 if row.is_over else -severity, -get_args(Action).index(row.action)


def _title(rows: list[_Row]) -> str:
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
