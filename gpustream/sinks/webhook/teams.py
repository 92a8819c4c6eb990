"""Encodes a record as an Adaptive Card, for a Microsoft Teams workflow that posts what it gets.

Each line is a `TextRun`, since that shows Markdown as text where a `TextBlock` would apply it. A
mention needs an entity beside the text, and the card has none.
"""

import re

import msgspec

from gpustream.records import Record, is_resolved
from gpustream.sinks.webhook import chat

# Teams takes 28 KB, and a UTF-16 unit is at most three bytes of this JSON.
LONGEST_TEXT = 6000

_COLOURS = {"critical": "attention", "warning": "warning"}
# A card fills in {{DATE(...)}} and {{TIME(...)}}, in a `TextRun` too.
_FUNCTION = re.compile(r"\{(?=\{)")


def encode(record: Record) -> bytes:
    """Return the JSON body of a card whose headline is coloured by the record's severity."""
    headline, *rest = chat.lines(record, LONGEST_TEXT, _escape)
    colour = _COLOURS.get(record.tags.get("severity", ""), "default")
    if is_resolved(record):
        colour = "good"
    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        "msteams": {"width": "Full"},
        "body": [_paragraph(headline, weight="bolder", color=colour), *map(_paragraph, rest)],
    }
    attachment = {
        "contentType": "application/vnd.microsoft.card.adaptive",
        "contentUrl": None,
        "content": card,
    }
    return msgspec.json.encode({"type": "message", "attachments": [attachment]})


def _paragraph(line: str, **style: str) -> dict[str, object]:
    return {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": line, **style}]}


def _escape(line: str) -> str:
    """Disable the card's `{{...}}` functions in a line."""
    return _FUNCTION.sub("{" + chat.BREAK, line)
