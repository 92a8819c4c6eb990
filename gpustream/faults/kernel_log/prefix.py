"""Splits what dmesg, journalctl or syslog put before a kernel message from the message itself.

A fault counts only where the message begins with it. Anywhere else it may be text that a process
chose, such as a path in an audit record.
"""

import re
from datetime import datetime
from typing import NamedTuple

from gpustream.faults.kernel_log.months import month_number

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
            # dmesg -H, and dates in other forms: a prefix all the same, if not a time.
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
_KERNELS_OWN = _compile(
    r":? *(?:message repeated (?P<repeats>\d{1,9}) times: \[)? *(?:<[0-7]>)?"
    rf"(?:{_UPTIME})? *(?:\[ *[TC]\d+\])? *"
)
_CONTAINER_LOG = _compile(r"\d{4}-[\d-]+T[\d:.]+(?:Z|[+-][\d:]+) (?:std(?:out|err) F )?(?=\[)")
# Anything may come first, such as grep's file name, pdsh's node or the level that dmesg -x adds,
# but for what shows that the line is a message already, and is quoting.
_QUOTING = _compile(r"""[="']|\w\[\d+\]""")
_FILE = _compile(r"[^\s:]*[/.][^\s:]*:(?=\S)")
_NODE = _compile(r"(?!(?:kern|kernel|user|daemon|syslog):)([A-Za-z0-9][\w.-]{0,254})(?: kernel)?: ")
_NOT_THE_KERNELS = _compile(r"\b(?:user|daemon|syslog) *: ?\w+ *: $|<(?:[89]|\d\d\d?)>$")
_KERNEL_AS_A_WORD = _compile(r"(?<![\w/.-])kern(?:el)?(?![\w/-]|: )")
_PROGRAMS_TAG = _compile(r"[A-Za-z\]]: ")
_COLOUR = _compile(r"\x1b\[[\d;]*[mK]")
_KMSG_ESCAPES = _compile(r"(?:\\x[0-9a-f]{2})+")


class Date(NamedTuple):
    year: int | None
    month: int
    day: int
    hour: int
    minute: int
    second: int
    microsecond: int
    offset: int | None
    """Seconds east of UTC."""

    def wall_seconds(self) -> int | None:
        """Seconds into the year by the clock on the wall, to compare two lines of one log."""
        try:
            return int((datetime(2000, *self[1:6]) - datetime(2000, 1, 1)).total_seconds())
        except ValueError:
            return None


class Prefix(NamedTuple):
    host: str | None = None
    date: Date | None = None
    epoch_us: int | None = None
    uptime_us: int | None = None
    from_user: bool = False
    """A program wrote it into the kernel's log."""
    file: str = ""
    """As grep names it. Each may be another node's."""
    repeats: int = 1

    def is_within(self, seconds: float, other: "Prefix") -> bool:
        """Whether two lines are that close in time. Lines with no times are taken to be."""
        if self.epoch_us is not None and other.epoch_us is not None:
            return abs(self.epoch_us - other.epoch_us) <= seconds * 1e6
        if self.date and other.date:
            own, others = self.date.wall_seconds(), other.date.wall_seconds()
            return own is None or others is None or abs(own - others) <= seconds
        if self.uptime_us is not None and other.uptime_us is not None:
            return abs(self.uptime_us - other.uptime_us) <= seconds * 1e6
        return True


def split(line: str, marker_at: int) -> tuple[Prefix, str]:
    """`marker_at` is where the first sign of a GPU's driver is. No prefix goes past that."""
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
    own = _KERNELS_OWN.match(line, (sender or stamp).end())
    assert own
    parts, message = stamp.groupdict(), line[own.end() :]
    prefix = Prefix(
        (sender and sender["host"]) or host,
        _date(parts) if "month" in parts else None,
        _parse_seconds_us(parts.get("epoch")),
        _parse_seconds_us(parts.get("up") or own["up"]),
        from_user,
        file,
        max(1, int(own["repeats"] or 1)),
    )
    return prefix, message.removesuffix("]") if own["repeats"] else message


def may_be_the_kernels(lead: str) -> bool:
    """Whether text before a fault, which `split` did not understand, names the kernel as sender.

    After a program's tag or the kernel's own stamp, that word is only part of another message.
    """
    word = _KERNEL_AS_A_WORD.search(lead)
    is_a_message = _KMSG.match(lead) or re.match(rf"(?:<\d+>)?{_UPTIME}", lead)
    return bool(word and not is_a_message and not _PROGRAMS_TAG.search(lead, 0, word.start()))


def plain(line: bytes) -> str:
    """A process can put any bytes in its name, and must not hide its fault by that."""
    text = line.decode("utf-8", "backslashreplace").rstrip().lstrip("\ufeff")
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as copied from a web page
    return _COLOUR.sub("", text) if "\x1b" in text else text


def _first_stamp(line: str, end: int) -> re.Match[str] | None:
    for pattern in (_KMSG, *_STAMPS):
        if stamp := pattern.match(line, 0, end):
            return stamp
    found = (pattern.search(line, 0, min(end, 600)) for pattern in (_KMSG, *_STAMPS))
    return min(filter(None, found), key=re.Match.start, default=None)


def _date(parts: dict[str, str]) -> Date | None:
    month, zone = month_number(parts["month"]), parts.get("zone")
    if month is None:
        return None
    offset = 0 if zone == "Z" or parts.get("zone_name") in ("UTC", "GMT") else None
    if zone and zone != "Z":
        minutes = int(zone[1:3]) * 60 + int(zone[3:].lstrip(":") or 0)
        offset = minutes * (60 if zone[0] == "+" else -60)
    return Date(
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
    if seconds is None:
        return None
    whole, _, fraction = seconds.partition(".")
    return int(whole + fraction.ljust(6, "0")[:6])


def _unescape(match: re.Match[str]) -> str:
    return bytes.fromhex(match[0].replace("\\x", "")).decode("utf-8", "backslashreplace")
