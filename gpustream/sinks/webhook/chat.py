"""What a chat message says of a record. `slack`, `teams` and `discord` each wrap these lines."""

from collections.abc import Callable
from datetime import UTC, datetime

from gpustream import node
from gpustream.formats import text
from gpustream.records import BUILT_IN_TAGS, Record
from gpustream.wording import counted, printable, shorten

BREAK = "\N{ZERO WIDTH SPACE}"
"""This invisible character disables the markup into which it is inserted."""

_FACTS = ("model", "id", "pci", "serial")
_DETAILS = ("count", "earlier", "process", "pid", "reason", "alert_id")
_LAST_SECOND = 2**63 // 10**9
_LONGEST_VALUE = 900


def lines(record: Record, limit: int, escape: Callable[[str], str]) -> list[str]:
    """Return the message's lines, each made harmless by `escape`. The first is its headline.

    With a newline after each, they are at most `limit` UTF-16 units long, which is how the services
    count. To fit, the longest tags and values are shortened, so that the action and the alert's id
    are still there at the ends of their lines.
    """
    longest = _LONGEST_VALUE
    while longest >= 40:
        found = [escape(printable(line)) for line in _lines(_shortened(record, longest)) if line]
        if sum(_length(line) + 1 for line in found) <= limit:
            return found
        longest = longest * 3 // 4
    # The record has very many tags or values, so each line is cut to an equal share.
    share = limit // len(found) - 1
    return [line if _length(line) <= share else shorten(line, share // 2) for line in found]


def _length(line: str) -> int:
    return len(line.encode("utf-16-le")) // 2


def _shortened(record: Record, longest: int) -> Record:
    tags = {name: shorten(tag, longest) for name, tag in record.tags.items()}
    values = {
        name: shorten(value, longest) if isinstance(value, str) else value
        for name, value in record.values.items()
    }
    return Record(record.kind, record.time_us, tags, values)


def _lines(record: Record) -> list[str]:
    tags, values = record.tags, record.values
    return [
        f"{text.subject(tags)}: {text.content(record)}",
        _when(record),
        # Any tag that gpustream does not define came from the pipeline's `tags`, such as the
        # cluster's name.
        ", ".join(f"{tag} {value}" for tag, value in tags.items() if tag not in BUILT_IN_TAGS),
        ", ".join(f"{tag} {tags[tag]}" for tag in _FACTS if tag in tags),
        str(values.get("detail", "")),
        ", ".join(f"{name} {values[name]}" for name in _DETAILS if name in values),
    ]


def _when(record: Record) -> str:
    """A chat shows when a message came, which for a fault from an old log is much later."""
    since_us = record.values.get("since_us")
    if record.kind != "alert" or not isinstance(since_us, int):
        return f"at {_moment(record.time_us)}"
    if record.values.get("state") == "resolved":
        return f"began {_moment(since_us)}, ended {_moment(record.time_us)}"
    return f"began {_moment(since_us)}"


def _moment(time_us: int) -> str:
    """Return the time in UTC, because the readers' zones are unknown, and its age if it is old."""
    seconds = min(max(time_us // 1_000_000, 0), _LAST_SECOND)
    moment = datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    hours = (node.now_us() - time_us) // 3_600_000_000
    if hours < 1:
        return moment
    age = counted(hours, "hour") if hours < 48 else counted(hours // 24, "day")
    return f"{moment} ({age} ago)"
