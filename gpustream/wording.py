"""Builds the small pieces of text that go into messages for people."""

import re
from collections.abc import Iterable

UNPRINTABLE = r"\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
"""This is the inside of a regex character class. It matches control characters, line separators,
surrogates and the marks that change the direction of text."""
_UNPRINTABLE = re.compile(f"[{UNPRINTABLE}]")


def printable(text: str) -> str:
    """Return text that is safe on one line of a terminal, with control characters escaped."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_json(data: bytes) -> bytes:
    """Return equivalent JSON in which every character that `printable` escapes is escaped."""
    if data.isascii() and b"\x7f" not in data:
        return data
    # The encoder has escaped the controls below a space, so any that is left lies between values.
    return _UNPRINTABLE.sub(
        lambda match: match[0] if match[0] < " " else f"\\u{ord(match[0]):04x}", data.decode()
    ).encode()


def shorten(text: str, limit: int) -> str:
    """Return text cut to at most `limit` characters, ending in "..." if it was cut."""
    return text if len(text) <= limit else text[: limit - 3] + "..."


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the choice that a misspelt `word` probably means, or None if none is close."""
    import difflib  # Only an error needs it, and every driver process imports this module.

    word = word.lower()[:100]
    by_folded = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word, by_folded, n=1, cutoff=cutoff)
    if not matches and len(word) >= 3:
        matches = [choice for choice in by_folded if choice.startswith(word)]
    return by_folded[matches[0]] if matches else None


def hint(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """Return the end of an error message about an unknown `word`.

    That is a suggestion if a choice is close, or else the text `otherwise`, or else all the
    choices.
    """
    choices = list(choices)
    if match := closest(word, choices):
        return f"did you mean {match!r}?"
    if otherwise:
        return otherwise
    return f"choose from {', '.join(choices)}" if choices else "there are none"


def listed(numbers: list[str], separator: str = ",") -> str:
    """Join numbers into one text, in which a long run from 0 is written as a range, like `0-7`."""
    is_run = numbers[:1] == ["0"] and numbers == list(map(str, range(len(numbers))))
    return f"0-{numbers[-1]}" if is_run and len(numbers) > 4 else separator.join(numbers)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 record" or "1,200 records"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def still_trying(problem: str) -> str:
    """Return the description of a problem with "will keep trying" added."""
    return problem + (" It" if problem.endswith("?") else ";") + " will keep trying"
