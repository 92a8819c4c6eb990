"""A record as a message for Slack's incoming webhooks, which other chat services take too."""

import re

import msgspec

from gpustream.formats import text
from gpustream.records import Record
from gpustream.wording import printable, shorten

_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# Mattermost and Discord act on a bare @channel, and on Markdown's links.
_LIVE_MARKS = re.compile(r"@(?=\w)|\](?=\()")
_FACTS = ("model", "id", "pci", "serial")
_DETAILS = ("count", "earlier", "process", "pid", "reason", "alert_id")


def encode(record: Record) -> bytes:
    tags, values = record.tags, record.values
    lines = [
        f"{text.subject(tags)}: {text.content(record)}",
        ", ".join(f"{tag} {tags[tag]}" for tag in _FACTS if tag in tags),
        str(values.get("detail", "")),
        ", ".join(f"{name} {values[name]}" for name in _DETAILS if name in values),
    ]
    message = "\n".join(printable(shorten(line, 900)) for line in lines if line)
    inert = _LIVE_MARKS.sub("\\g<0>\N{ZERO WIDTH SPACE}", message.translate(_ESCAPES))
    return msgspec.json.encode({"text": inert, "mrkdwn": False, "unfurl_links": False})
