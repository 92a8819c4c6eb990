"""Encodes a record as a message for Discord's webhooks.

The text is a code block, the one place where Discord applies no Markdown and makes no links.
"""

import re

import msgspec

from gpustream.records import Record
from gpustream.sinks.webhook import chat

LONGEST_CONTENT = 2000

_FENCE = "```"
_SUPPRESS_EMBEDS = 1 << 2


def encode(record: Record) -> bytes:
    """Return the JSON body of a message that notifies nobody and shows no link previews."""
    # A mention notifies even from inside a code block, unless `allowed_mentions` forbids it.
    content = _code_block(record, marks="`")
    return msgspec.json.encode(
        {"content": content, "allowed_mentions": {"parse": []}, "flags": _SUPPRESS_EMBEDS}
    )


def encode_for_slack_url(record: Record) -> bytes:
    """Return the JSON body for a Discord URL that ends in `/slack`.

    Such a URL ignores `mrkdwn` and has no `allowed_mentions`, so mentions are disabled in the text.
    """
    return msgspec.json.encode({"text": _code_block(record, marks="`@<")})


def _code_block(record: Record, marks: str) -> str:
    """Return the message as a code block, with each character that is in `marks` disabled."""

    def escape(line: str) -> str:
        return re.sub(f"[{marks}]", rf"\g<0>{chat.BREAK}", line)

    lines = chat.lines(record, LONGEST_CONTENT - 2 * len(_FENCE) - 1, escape)
    return "\n".join([_FENCE, *lines, _FENCE])
