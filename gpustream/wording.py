"""Helpers for text that people read."""

import difflib
import re
from collections.abc import Iterable

UNPRINTABLE = r"\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
"""For a character class: controls, line separators, and the marks that change text's direction."""
_UNPRINTABLE = re.compile(f"[{UNPRINTABLE}]")


def printable(text: str) -> str:
    """Text that is safe on one line of a terminal: controls become backslash escapes."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_json(data: bytes) -> bytes:
    """Return the same JSON with escapes for all that `printable` escapes. It decodes as before."""
    if data.isascii() and b"\x7f" not in data:
        return data
    # The encoder has escaped the controls below a space, so any that is left lies between values.
    return _UNPRINTABLE.sub(
        lambda match: match[0] if match[0] < " " else f"\\u{ord(match[0]):04x}", data.decode()
    ).encode()


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that `word` was probably meant to be."""
    word = word.lower()[:100]
    by_folded = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word, by_folded, n=1, cutoff=cutoff)
    if not matches and len(word) >= 3:
        matches = [choice for choice in by_folded if choice.startswith(word)]
    return by_folded[matches[0]] if matches else None


def hint(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """The end of an error message about `word`: a suggestion, or else the choices."""
    choices = list(choices)
    if match := closest(word, choices):
        return f"did you mean {match!r}?"
    if otherwise:
        return otherwise
    return f"choose from {', '.join(choices)}" if choices else "there are none"


def listed(numbers: list[str], separator: str = ",") -> str:
    """A long run is given by its ends."""
    is_run = numbers[:1] == ["0"] and numbers == list(map(str, range(len(numbers))))
    return f"0-{numbers[-1]}" if is_run and len(numbers) > 4 else separator.join(numbers)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def still_trying(problem: str) -> str:
    return problem + (" It" if problem.endswith("?") else ";") + " will keep trying"
