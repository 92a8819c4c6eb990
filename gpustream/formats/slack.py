"""A record as a message for Slack's incoming webhooks, which other chat services take too."""

import re
from datetime import UTC, datetime

import msgspec

from gpustream import node
from gpustream.formats import text
from gpustream.records import BUILT_IN_TAGS, Record
from gpustream.wording import counted, printable, shorten

_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# Mattermost and Discord act on a bare @channel, and on Markdown's links.
_LIVE_MARKS = re.compile(r"@(?=\w)|\](?=\()")
_FACTS = ("model", "id", "pci", "serial")
_DETAILS = ("count", "earlier", "process", "pid", "reason", "alert_id")
_LAST_SECOND = 2**63 // 10**9


def encode(record: Record) -> bytes:
    tags, values = record.tags, record.values
    lines = [
        f"{text.subject(tags)}: {text.content(record)}",
        _when(record),
        # What is not gpustream's own is the pipeline's, such as the name of the cluster.
        ", ".join(f"{tag} {value}" for tag, value in tags.items() if tag not in BUILT_IN_TAGS),
        ", ".join(f"{tag} {tags[tag]}" for tag in _FACTS if tag in tags),
        str(values.get("detail", "")),
        ", ".join(f"{name} {values[name]}" for name in _DETAILS if name in values),
    ]
    message = "\n".join(printable(shorten(line, 900)) for line in lines if line)
    inert = _LIVE_MARKS.sub("\\g<0>\N{ZERO WIDTH SPACE}", message.translate(_ESCAPES))
    return msgspec.json.encode({"text": inert, "mrkdwn": False, "unfurl_links": False})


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
