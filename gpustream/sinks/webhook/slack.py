"""Encodes a record as a message for Slack's incoming webhooks, which Mattermost also takes."""

import re

import msgspec

from gpustream.records import Record
from gpustream.sinks.webhook import chat

# Slack advises that a message has no more characters than this.
LONGEST_TEXT = 4000

_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# Mattermost acts on a bare @channel, and on Markdown's links.
_LIVE_MARKS = re.compile(r"@(?=\w)|\](?=\()")


def encode(record: Record) -> bytes:
    """Return the JSON body of a plain-text message, in which no markup or mention acts."""
    message = "\n".join(chat.lines(record, LONGEST_TEXT, _escape))
    return msgspec.json.encode({"text": message, "mrkdwn": False, "unfurl_links": False})


def _escape(line: str) -> str:
    """Disable the markup, links and mentions in a line."""
    return _LIVE_MARKS.sub(rf"\g<0>{chat.BREAK}", line.translate(_ESCAPES))
