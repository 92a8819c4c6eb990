"""Words the chat message for a record. `slack`, `teams` and `discord` each wrap these lines.

The reader may have just been woken, and may not know gpustream. So a message says what happened
and where, then what to do or why the alert ended, and then the details, each with a label.
"""

from collections.abc import Callable
from datetime import UTC, datetime

from gpustream import node
from gpustream.formats import advice, text
from gpustream.records import BUILT_IN_TAGS, RECORDS_LOST, Record, Value, is_resolved
from gpustream.wording import counted, printable, shorten

BREAK = "\N{ZERO WIDTH SPACE}"
"""This invisible character disables the markup into which it is inserted."""

_DEVICE_LABELS = {"model": "", "id": "id ", "pci": "PCI address ", "serial": "serial number "}
_LAST_SECOND = 2**63 // 10**9
_LONGEST_VALUE = 900


def lines(record: Record, limit: int, escape: Callable[[str], str]) -> list[str]:
    """Return the message's lines, each made harmless by `escape`. The first is its headline.

    With a newline after each, they are at most `limit` UTF-16 units long, which is how the services
    count. To fit, the longest tags and values are shortened, so that every line is still there,
    with the action and the alert's id.
    """
    longest = _LONGEST_VALUE
    while longest >= 40:
        found = [escape(printable(line)) for line in _lines(_shortened(record, longest)) if line]
        if sum(_utf16_length(line) + 1 for line in found) <= limit:
            return found
        longest = longest * 3 // 4
    # The record has very many tags or values, so each line is cut to an equal share.
    share = limit // len(found) - 1
    return [line if _utf16_length(line) <= share else shorten(line, share // 2) for line in found]


def _utf16_length(line: str) -> int:
    return len(line.encode("utf-16-le")) // 2


def _shortened(record: Record, longest: int) -> Record:
    """Return a copy of the record in which no tag or text is over `longest` characters."""
    tags = {name: shorten(tag, longest) for name, tag in record.tags.items()}
    values = {
        name: shorten(value, longest) if isinstance(value, str) else value
        for name, value in record.values.items()
    }
    return Record(record.kind, record.time_us, tags, values)


def _lines(record: Record) -> list[str]:
    """Return the message's lines. A line for which the record has nothing is empty."""
    tags, values = record.tags, record.values
    # Any tag that gpustream does not define came from the pipeline's `tags`, such as the cluster's
    # name, or from a job.
    other_tags = [f"{name}={value}" for name, value in tags.items() if name not in BUILT_IN_TAGS]
    return [
        _headline(record),
        _advice(record),
        "" if is_resolved(record) else _labelled("Runbook", str(values.get("runbook_url", ""))),
        _labelled("Hosts", str(values.get("hostlist", "")).replace(",", ", ")),
        _labelled("GPUs", str(values.get("grouped_devices", ""))),
        _when(record),
        " ".join(_repeats(record)),
        _labelled("Process", _process(values)),
        _labelled("The driver said", str(values.get("detail", ""))),
        _labelled("Device", _device(tags)),
        _labelled("Tags", ", ".join(other_tags)),
        _reference(record),
    ]


def _labelled(label: str, content: str) -> str:
    """Return `label: content`, or nothing if there is no content."""
    return f"{label}: {content}" if content else ""


def _headline(record: Record) -> str:
    """Return how serious the record is, where it is from, and what happened."""
    tags = record.tags
    if record.kind not in ("alert", "event"):
        return f"{text.subject(tags)}: {text.content(record)}"
    subject = text.subject(tags)
    if "hostlist" in record.values:
        subject = subject.removesuffix(" node")
    where = f"{subject} {text.job_of(tags)}".rstrip()
    message = record.values.get("message") or tags.get("rule") or tags.get("event", "")
    severity = tags.get("severity", "info")
    if record.kind == "event":
        return f"Event ({severity}) on {where}: {message}"
    if is_resolved(record):
        return f"RESOLVED (was {severity}) on {where}: {message}"
    return f"{severity.upper()} on {where}: {message}"


def _advice(record: Record) -> str:
    """Return what to do, or for a resolution why the alert ended."""
    if is_resolved(record):
        why = advice.why_it_ended(record)
        return why and f"Why it ended: {why}."
    what = advice.what_to_do(record)
    return what and f"What to do: {what}."


def _repeats(record: Record) -> list[str]:
    """Return sentences on how often the fault has happened, in this alert and before it."""
    values, sentences = record.values, []
    if isinstance(count := values.get("count"), int):
        if "field" in values:
            if is_resolved(record):  # A firing's message already gives the growth.
                sentences.append(f"{values['field']} rose by {count:,} in all.")
        elif record.tags.get("rule") == RECORDS_LOST:
            sentences.append(f"Records lost in all: {count:,}.")
        elif count > 1:
            sentences.append(f"It happened {count:,} times.")
    if isinstance(earlier := values.get("earlier"), int):
        sentences.append(f"The same alert has fired here {counted(earlier, 'time')} before.")
    return sentences


def _process(values: dict[str, Value]) -> str:
    """Return the name and pid of the process that the driver named, as far as they are known."""
    name, pid = values.get("process"), values.get("pid")
    if pid is None:
        return str(name or "")
    return f"{name} (pid {pid})" if name else f"pid {pid}"


def _device(tags: dict[str, str]) -> str:
    """Return what identifies the hardware, as a vendor or a technician would ask for it."""
    if tags["entity"] in ("node", "job", "component"):
        return ""
    return ", ".join(label + tags[tag] for tag, label in _DEVICE_LABELS.items() if tag in tags)


def _reference(record: Record) -> str:
    """Return the names by which the record is looked up in the manual, or given to a command."""
    if record.kind != "alert":
        return _labelled("Event", record.tags.get("event", ""))
    rule = _labelled("Rule", record.tags.get("rule", ""))
    alert_id = _labelled("Alert id", str(record.values.get("alert_id", "")))
    return ". ".join(filter(None, (rule, alert_id)))


def _when(record: Record) -> str:
    """Return when the fault happened. A chat shows only when the message came, which for a fault
    that was found in an old log is much later.
    """
    since_us = record.values.get("since_us")
    if record.kind != "alert" or not isinstance(since_us, int):
        return f"Time: {_moment(record.time_us)}"
    if is_resolved(record):
        return f"Began: {_moment(since_us)}. Ended: {_moment(record.time_us)}"
    return f"Began: {_moment(since_us)}"


def _moment(time_us: int) -> str:
    """Return the time in UTC, because the readers' zones are unknown, and its age if it is old."""
    seconds = min(max(time_us // 1_000_000, 0), _LAST_SECOND)
    moment = datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    hours = (node.now_us() - time_us) // 3_600_000_000
    if hours < 1:
        return moment
    age = counted(hours, "hour") if hours < 48 else counted(hours // 24, "day")
    return f"{moment} ({age} ago)"
