"""A record as a message for Slack's incoming webhooks, which Mattermost and others take too."""

import re

import msgspec

from gpustream.records import Record
from gpustream.sinks.webhook import chat

# Slack advises no more than this.
LONGEST_TEXT = 4000

_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# Mattermost acts on a bare @channel, and on Markdown's links.
_LIVE_MARKS = re.compile(r"@(?=\w)|\](?=\()")


def encode(record: Record) -> bytes:
    message = "\n".join(chat.lines(record, LONGEST_TEXT, _escape))
    return msgspec.json.encode({"text": message, "mrkdwn": False, "unfurl_links": False})


def _escape(line: str) -> str:
    return _LIVE_MARKS.sub(rf"\g<0>{chat.BREAK}", line.translate(_ESCAPES))
