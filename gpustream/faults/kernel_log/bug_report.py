"""Reads the report that nvidia-bug-report.sh writes.

The report holds the kernel's messages several times: from the files in /var/log, from the journal
of each of the last three boots, and from dmesg. Each of these sections is parsed by itself, and a
fault that is in several of them counts once. The report's header gives the host and the year.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, timezone

from gpustream.events import BOOT
from gpustream.faults.kernel_log import prefix
from gpustream.faults.kernel_log.fault import Fault
from gpustream.faults.kernel_log.journal import DamagedLog
from gpustream.faults.kernel_log.months import month_number
from gpustream.faults.kernel_log.parser import Parser
from gpustream.faults.kernel_log.times import Calendar

MARKERS = (b"________", b"journalctl -b", b"/var/log/", b"dmesg:", b"Date: ", b"uname: ")
_SECTION = re.compile(r"_{20,}|\s*(?:journalctl -b (-?\d+)|\S*/var/log/\S+|dmesg):")
_UNAME = re.compile(r"uname: \S+ ([\w.-]{1,255}) ")
_CLOCK = re.compile(r"\d\d?[:.]\d\d[:.]\d\d")
_OFFSET = re.compile(r"(?<!\S)([+-])([01]\d)([0-5]\d)?(?!\S)")
_MOST_FAULTS = 500_000
# syslog and the journal each stamp a line as they receive it, so their seconds can differ.
_STAMPS_DIFFER_BY = (0, -1, 1, -2, 2)


@dataclass
class _Section:
    """This holds the faults of one of the logs that the report quotes."""

    faults: list[Fault]
    is_earlier_boot: bool = False


@dataclass
class _Occurrence:
    """This is one fault, however many sections of the report repeat it."""

    fault: Fault
    last_section: int
    is_earlier_boot: bool


class BugReport:
    """This collects a report's faults line by line, and merges the repeats at the end."""

    def __init__(self, parser: Parser, calendar: Calendar) -> None:
        self.calendar = calendar
        """This dates the report's lines. The report's header fills in the year and the zone."""
        self._parser = parser
        self._host: str | None = None
        self._has_date = False
        self._sections = [_Section([])]
        self._count = 0
        self._names: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)
        """This holds the tags of each GPU that a section has named, by address and then by UUID."""

    def read(self, line: bytes) -> None:
        """Take the next line: a section's heading, a line of the header, or a kernel message."""
        text = prefix.plain(line)
        if section := _SECTION.fullmatch(text):
            self._note_names()
            self._parser.begin_again()
            # `journalctl -b -1` is the boot before the present one, which is 0.
            is_earlier_boot = bool(section[1] and int(section[1][:9]))
            self._sections.append(_Section([], is_earlier_boot))
        elif text.startswith("Date: ") and not self._has_date:
            self._has_date = True
            self.calendar = _with_date(self.calendar, text.removeprefix("Date: "))
        elif not self._host and (uname := _UNAME.match(text)):
            self._host = uname[1]
        else:
            faults = [fault for fault in self._parser.read(line) if fault.event != BOOT]
            self._sections[-1].faults += faults
            self._count += len(faults)
            if self._count > _MOST_FAULTS:
                raise DamagedLog(
                    f"it has over {_MOST_FAULTS:,} faults; scan the log that it quotes"
                )

    def faults(self) -> list[Fault]:
        """Return each fault once, the oldest first, and all under one name for the host."""
        faults = [occurrence.fault for occurrence in _merged(self._sections)]
        host = next((fault.prefix.host for fault in faults if fault.prefix.host), self._host)
        self._note_names()
        for fault in faults:
            fault.prefix = fault.prefix._replace(host=host)
            # A section may begin after the line that names the GPU, so use another section's name
            # for it. Two UUIDs at one address mean that the GPU was replaced, and then neither is
            # used.
            if len(gpus := self._names.get(fault.tags.get("pci", ""), {})) == 1:
                fault.tags = fault.tags | next(iter(gpus.values()))
        # A fault with no date is only in dmesg, so it belongs to the last boot and sorts last.
        return sorted(faults, key=lambda fault: self.calendar.time_us(fault.prefix) or 2**63)

    def _note_names(self) -> None:
        """Keep the UUIDs and serial numbers of this section, before the parser forgets them."""
        for gpus in self._parser.names().values():
            for address, tags in gpus.items():
                if "id" in tags:
                    self._names[address].setdefault(tags["id"], {}).update(tags)


def _merged(sections: list[_Section]) -> list[_Occurrence]:
    """Return the faults of all sections, with those that several sections repeat only once."""
    occurrences: list[_Occurrence] = []
    for number, section in enumerate(section for section in sections if section.faults):
        earlier: dict[Hashable, list[_Occurrence]] = defaultdict(list)
        for occurrence in occurrences:
            for key in _keys(occurrence):
                earlier[key].append(occurrence)
        new = []
        # Match from the end, because dmesg has only the newest lines.
        for fault in reversed([fault for fault in section.faults if not fault.is_withdrawn]):
            occurrence = _Occurrence(fault, number, section.is_earlier_boot)
            if same := _take_copy(earlier, occurrence):
                _fill_in(same, occurrence)
            else:
                new.append(occurrence)
        occurrences += reversed(new)
    return occurrences


def _identity(fault: Fault) -> Hashable:
    """Return what the copies of one fault have in common, apart from their times."""
    detail = "".join(str(fault.values.get("detail", "")).split())
    return fault.event, fault.code, fault.tags.get("pci"), fault.values.get("pid"), detail


def _keys(occurrence: _Occurrence) -> Iterator[Hashable]:
    """Yield the keys under which a later section can find this occurrence."""
    identity, stamps = _identity(occurrence.fault), occurrence.fault.prefix
    seconds = stamps.date.wall_seconds() if stamps.date else None
    if stamps.uptime_us is not None:
        yield identity, "uptime", stamps.uptime_us
    if seconds is not None:
        yield identity, "date", seconds
    if not occurrence.is_earlier_boot:
        yield identity, "has", stamps.uptime_us is not None, seconds is not None


def _take_copy(earlier: dict[Hashable, list[_Occurrence]], new: _Occurrence) -> _Occurrence | None:
    """Remove and return an earlier section's copy of a fault, if one is still unmatched."""
    identity, stamps = _identity(new.fault), new.fault.prefix
    seconds = stamps.date.wall_seconds() if stamps.date else None
    keys: list[Hashable] = [(identity, "uptime", stamps.uptime_us)]
    if seconds is not None:
        keys += ((identity, "date", seconds + by) for by in _STAMPS_DIFFER_BY)
    # The journal has dates and dmesg has uptimes, so between them only the text can be compared.
    if not new.is_earlier_boot:
        keys += (
            (identity, "has", has_uptime, has_date)
            for has_uptime in {False, stamps.uptime_us is None}
            for has_date in {False, seconds is None}
        )
    for candidates in (earlier.get(key, []) for key in keys):
        while candidates:
            if (candidate := candidates.pop()).last_section != new.last_section:
                return candidate
    return None


def _fill_in(kept: _Occurrence, repeat: _Occurrence) -> None:
    """Add to the kept fault whatever host, times and tags only its repeat has."""
    kept.last_section = repeat.last_section
    kept.is_earlier_boot |= repeat.is_earlier_boot
    first, second = kept.fault.prefix, repeat.fault.prefix
    uptime_us = second.uptime_us if first.uptime_us is None else first.uptime_us
    kept.fault.prefix = first._replace(
        host=first.host or second.host, date=first.date or second.date, uptime_us=uptime_us
    )
    kept.fault.tags = repeat.fault.tags | kept.fault.tags


def _with_date(calendar: Calendar, text: str) -> Calendar:
    """Return the calendar with the report's date and time zone filled in.

    `text` is the output of `date`, whose order and words depend on the locale.
    """
    zone = calendar.zone
    if zone is None and re.search(r"\b(?:UTC|GMT)\b", text):
        zone = UTC
    elif zone is None and (offset := _OFFSET.search(text)):
        span = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        zone = timezone(-span if offset[1] == "-" else span)
    words = re.findall(r"[0-9]+[月월]|[0-9]+|[^\s0-9,]+", _CLOCK.sub(" ", _OFFSET.sub(" ", text)))
    numbers = [int(word) for word in words if word.isascii() and word.isdigit() and len(word) <= 4]
    months = [month for word in words if not word.isdigit() and (month := month_number(word))]
    year = next((number for number in numbers if 1990 < number < 2200), None)
    if year is None:
        return replace(calendar, zone=zone)
    # A weekday can look like a month, as "mar" does in Italian, but it comes first.
    day = next((number for number in numbers if 1 <= number <= 31), 31) if months else 31
    written = datetime(year, months[-1] if months else 12, 1, tzinfo=UTC) + timedelta(days=day)
    return replace(calendar, written_us=round(written.timestamp() * 1e6), zone=zone)
