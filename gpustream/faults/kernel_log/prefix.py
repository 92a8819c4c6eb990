"""Splits what dmesg, journalctl or syslog put before a kernel message from the message itself.

A fault counts only where the message begins with it. Anywhere else it may be text that a process
chose, such as a path in an audit record.
"""

import re
from datetime import datetime
from typing import NamedTuple

from gpustream.faults.kernel_log.months import month_number
from gpustream.files import BOM

# journalctl and dmesg name the month and the weekday in the user's language.
_LETTER = r"[^\s\d:;,<>/\[\]-]"
_MONTH = rf"(?P<month>\d\d? ?[月월]|Thg \d\d?|(?<!{_LETTER}){_LETTER}{{2,20}}+)"
_TIME = r"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?"
_ZONE = r"(?P<zone>Z|[+-]\d\d(?::?\d\d)?)"
_UPTIME = r"\[ *(?P<up>\d{1,10}\.\d{1,9})(?: *< *[\d.]+ ?>)?\]"


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


_KMSG = _compile(r"(?P<priority>\d{1,4}),\d{1,20},(?P<us>\d{1,16}),[^;\s]{1,100};")
_STAMPS = tuple(
    map(
        _compile,
        (
            _UPTIME,
            rf" ?{_MONTH} +(?P<day>\d\d?) (?:(?P<year>\d{{4}}) )?{_TIME}",
            rf"\[(?:\S{{1,12}} +)?{_MONTH} +(?P<day>\d\d?) {_TIME} (?P<year>\d{{4}})"
            r"(?: *<[^>]*>)?\]",
            rf"\[?(?:{_LETTER}{{1,5}} )?(?P<year>\d{{4}})-(?P<month>\d\d)-(?P<day>\d\d)[T ]{_TIME}"
            rf"(?: ?{_ZONE}| (?P<zone_name>[A-Z]{{3,5}})(?= \S+ kernel:))?\]?",
            r"(?P<epoch>1\d{9}\.\d{1,9})(?= )",
            # These two match the stamps of dmesg -H and other forms, which are skipped but give no
            # time.
            r"\[[^][]{0,40}\d[^][]{0,40}\]",
            r"(?<![\d:])\d\d:\d\d:\d\d(?:[.,]\d+)?(?= )",
        ),
    )
)
# Syslog daemons put a level or a facility beside the host. A word with a colon is a program's name.
_SENDER = _compile(
    r" +(?:(?:\w+@)?(?P<host>[\w.:-]{0,254}\w)(?:/\S+)? +(?:[\w.<>-]+ +){0,2})?kernel(?::| - - -)"
)
# After the kernel's own stamp, some builds name the calling thread.
_INNER_PREFIX = _compile(
    r":? *(?:message repeated (?P<repeats>\d{1,9}) times: \[)? *(?:<[0-7]>)?"
    rf"(?:{_UPTIME})? *(?:\[ *[TC]\d+\])? *"
)
_CONTAINER_LOG = _compile(r"\d{4}-[\d-]+T[\d:.]+(?:Z|[+-][\d:]+) (?:std(?:out|err) F )?(?=\[)")
# Almost anything may precede the timestamp, such as grep's file name, pdsh's node or the level that
# dmesg -x adds. But these signs show that the line is another message, which only quotes a fault.
_QUOTING = _compile(r"""[="']|\w\[\d+\]""")
_FILE = _compile(r"[^\s:]*[/.][^\s:]*:(?=\S)")
_NODE = _compile(r"(?!(?:kern|kernel|user|daemon|syslog):)([A-Za-z0-9][\w.-]{0,254})(?: kernel)?: ")
_NOT_THE_KERNELS = _compile(r"\b(?:user|daemon|syslog) *: ?\w+ *: $|<(?:[89]|\d\d\d?)>$")
_KERNEL_AS_A_WORD = _compile(r"(?<![\w/.-])kern(?:el)?(?![\w/-]|: )")
_PROGRAMS_TAG = _compile(r"[A-Za-z\]]: ")
_COLOUR = _compile(r"\x1b\[[\d;]*[mK]")
_KMSG_ESCAPES = _compile(r"(?:\\x[0-9a-f]{2})+")


class LogDate(NamedTuple):
    """This is a date and time as a line has it. The year and the time zone may be missing."""

    year: int | None
    month: int
    day: int
    hour: int
    minute: int
    second: int
    microsecond: int
    offset: int | None
    """This is the time zone, in seconds east of UTC."""

    def wall_seconds(self) -> int | None:
        """Return the seconds since the start of the year, which is enough to compare two lines."""
        try:
            return int((datetime(2000, *self[1:6]) - datetime(2000, 1, 1)).total_seconds())
        except ValueError:
            return None


class Prefix(NamedTuple):
    """This holds what a line says before the kernel's message. Any part may be missing."""

    host: str | None = None
    date: LogDate | None = None
    epoch_us: int | None = None
    uptime_us: int | None = None
    from_user: bool = False
    """This is true if a program, not the kernel, wrote the line into the kernel's log."""
    file: str = ""
    """This is the file name that grep put first. Each file may be a different node's log."""
    repeats: int = 1
    """This is the number in syslog's "message repeated N times"."""

    def is_within(self, seconds: float, other: "Prefix") -> bool:
        """Return whether two lines are at most `seconds` apart. Undated lines count as close."""
        if self.epoch_us is not None and other.epoch_us is not None:
            return abs(self.epoch_us - other.epoch_us) <= seconds * 1e6
        if self.date and other.date:
            mine, theirs = self.date.wall_seconds(), other.date.wall_seconds()
            return mine is None or theirs is None or abs(mine - theirs) <= seconds
        if self.uptime_us is not None and other.uptime_us is not None:
            return abs(self.uptime_us - other.uptime_us) <= seconds * 1e6
        return True


def split(line: str, marker_at: int) -> tuple[Prefix, str]:
    """Return a line's prefix and its message.

    `marker_at` is the position of the first text that looks like a driver's message. The prefix
    cannot reach past it.
    """
    file = ""
    if outer := _CONTAINER_LOG.match(line) or _FILE.match(line, 0, marker_at + 1):
        file = outer[0] if outer.re is _FILE else ""
        line, marker_at = line[outer.end() :], marker_at - outer.end()
    stamp = _first_stamp(line, marker_at)
    lead = line[: stamp.start() if stamp else marker_at]
    if _QUOTING.search(lead):
        return Prefix(), line.lstrip()
    host = node[1] if lead and (node := _NODE.match(lead)) else None
    from_user = bool(lead and _NOT_THE_KERNELS.search(lead))
    if stamp is None:
        return Prefix(host, from_user=from_user, file=file), line[marker_at:]
    if stamp.re is _KMSG:
        prefix = Prefix(host, None, None, int(stamp["us"]), int(stamp["priority"]) >= 8, file)
        return prefix, _KMSG_ESCAPES.sub(_unescape, line[stamp.end() :])
    sender = _SENDER.match(line, stamp.end(), marker_at)
    inner = _INNER_PREFIX.match(line, (sender or stamp).end())
    assert inner
    parts, message = stamp.groupdict(), line[inner.end() :]
    prefix = Prefix(
        (sender and sender["host"]) or host,
        _date(parts) if "month" in parts else None,
        _parse_seconds_us(parts.get("epoch")),
        _parse_seconds_us(parts.get("up") or inner["up"]),
        from_user,
        file,
        max(1, int(inner["repeats"] or 1)),
    )
    return prefix, message.removesuffix("]") if inner["repeats"] else message


def may_be_the_kernels(lead: str) -> bool:
    """Return whether a prefix that `split` did not understand names the kernel as the sender.

    After a program's tag or the kernel's own timestamp, the word "kernel" is only part of a
    message.
    """
    word = _KERNEL_AS_A_WORD.search(lead)
    is_a_message = _KMSG.match(lead) or re.match(rf"(?:<\d+>)?{_UPTIME}", lead)
    return bool(word and not is_a_message and not _PROGRAMS_TAG.search(lead, 0, word.start()))


def plain(line: bytes) -> str:
    """Return a line as text, without colours. Bytes that are not UTF-8 are escaped, not rejected.

    A process can put any bytes in its name, and that must not hide its fault.
    """
    text = line.decode("utf-8", "backslashreplace").rstrip().lstrip(BOM)
    # A log that was copied from a web page has these.
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    return _COLOUR.sub("", text) if "\x1b" in text else text


def _first_stamp(line: str, end: int) -> re.Match[str] | None:
    """Return the timestamp that begins the line, or else the leftmost one before `end`."""
    for pattern in (_KMSG, *_STAMPS):
        if stamp := pattern.match(line, 0, end):
            return stamp
    found = (pattern.search(line, 0, min(end, 600)) for pattern in (_KMSG, *_STAMPS))
    return min(filter(None, found), key=re.Match.start, default=None)


def _date(parts: dict[str, str]) -> LogDate | None:
    """Return the date that a timestamp's groups hold, or None if the month is not known."""
    month, zone = month_number(parts["month"]), parts.get("zone")
    if month is None:
        return None
    offset = 0 if zone == "Z" or parts.get("zone_name") in ("UTC", "GMT") else None
    if zone and zone != "Z":
        minutes = int(zone[1:3]) * 60 + int(zone[3:].lstrip(":") or 0)
        offset = minutes * (60 if zone[0] == "+" else -60)
    return LogDate(
        int(parts["year"]) if parts["year"] else None,
        month,
        int(parts["day"]),
        int(parts["hour"]),
        int(parts["minute"]),
        int(parts["second"]),
        int((parts["fraction"] or "").ljust(6, "0")[:6]),
        offset,
    )


def _parse_seconds_us(seconds: str | None) -> int | None:
    """Return decimal seconds as microseconds, without a float's rounding."""
    if seconds is None:
        return None
    whole, _, fraction = seconds.partition(".")
    return int(whole + fraction.ljust(6, "0")[:6])


def _unescape(match: re.Match[str]) -> str:
    """Return the text that /dev/kmsg has written as hexadecimal escapes."""
    return bytes.fromhex(match[0].replace("\\x", "")).decode("utf-8", "backslashreplace")
