"""Converts text to the simple types of options. Errors omit the value, since it may be secret."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from gpustream.options import Secret
from gpustream.wording import hint

_TRUE, _FALSE = ("true", "yes", "on"), ("false", "no", "off")


def parse_scalar(text: str, kind: Any, folder: Path) -> Any:
    """Return text as a value of the type `kind`, or raise ValueError. Paths start from `folder`."""
    if get_origin(kind) is Literal:
        if text in get_args(kind):
            # Try an exact match first, as two choices may differ only in case.
            return text
        choices = {str(choice).lower(): choice for choice in get_args(kind)}
        if text.lower() not in choices:
            raise ValueError(f"not a choice; {hint(text, map(str, get_args(kind)))}")
        return choices[text.lower()]
    if kind is Path:
        return path_from(folder, text)
    if kind not in _PARSERS:
        raise ValueError(f"the component declares this as {kind!r}, which no option can be")
    return _PARSERS[kind](text)


def path_from(folder: Path, text: str) -> Path:
    """Return a path with `~` expanded. A relative path starts from `folder`."""
    return folder / os.path.expanduser(text)  # noqa: PTH111 - Path's raises if no such user


def _integer(text: str) -> int:
    try:
        number = int(text, 16 if text.strip().lower().startswith("0x") else 10)
    except ValueError:
        raise ValueError("expected a whole number") from None
    if number.bit_length() > 64:
        raise ValueError("does not fit in 64 bits")
    return number


def _float(text: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise ValueError("expected a number without a unit, such as 85 or 0.5")


def _boolean(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise ValueError("expected true or false")
    return text.lower() in _TRUE


_PARSERS: dict[Any, Callable[[str], Any]] = {
    str: str,
    int: _integer,
    float: _float,
    bool: _boolean,
    Secret: Secret,
}
