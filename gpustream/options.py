"""Provides the types with which a component declares its options.

The pipeline loader reads these annotations to convert and check the values in a pipeline file.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Annotated, Any, dataclass_transform

from gpustream.units import format_duration, format_size, parse_duration, parse_size

Place = tuple[str | int, ...]
"""A place is the keys and list positions that lead to a value in a pipeline file."""


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Options:
    """This is the base class of a component's options.

    Each subclass is a frozen dataclass, which is filled from a pipeline file according to its
    types. A trailing underscore is dropped from a key, so `for_` is written `for`. Checks that
    involve several options go in `__post_init__`, which raises `OptionError`.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)


class OptionError(ValueError):
    """An option has a bad value. `place` is its path within the options that raise this error."""

    def __init__(self, message: str, *place: str | int) -> None:
        super().__init__(message)
        self.place = place


class Secret:
    """This wraps a password or token, so that it is never printed by accident."""

    def __init__(self, text: str) -> None:
        self._text = text

    def reveal(self) -> str:
        """Return the secret's text, which must not be logged."""
        return self._text

    def __repr__(self) -> str:
        return "<secret>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


@dataclasses.dataclass(frozen=True)
class _Marker:
    """This is a label that `Annotated` attaches to an option's type."""

    name: str


Credential = _Marker("credential")
"""In `Annotated`, this marks an option that is not secret but decides who is trusted or let in.

As in a `Secret`, an empty `${NAME}` or a `$NAME` without braces is an error in such an option.
"""


@dataclasses.dataclass(frozen=True)
class FromText:
    """In `Annotated`, this makes an option's value by parsing its text in the pipeline file.

    Any other callable in `Annotated` takes the typed value and returns the value to keep. Both
    kinds refuse a value by raising a ValueError, whose text must not repeat that value.
    """

    parse: Callable[[str], object]


def between(
    least: float, most: float | None = None, show: Callable[[float], str] = str
) -> Callable[[Any], Any]:
    """Return a check for `Annotated` that refuses values outside these inclusive limits.

    `show` formats a limit for the error message.
    """

    def check(value: Any) -> Any:
        if value < least:
            raise ValueError(f"must be at least {show(least)}")
        if most is not None and value > most:
            raise ValueError(f"must be at most {show(most)}")
        return value

    return check


def not_empty(value: Any) -> Any:
    """Refuse an empty text or list. This is a check for `Annotated`."""
    if not value:
        raise ValueError("must not be empty")
    return value


def _link(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s<>|]{1,2000}", text := text.strip(), re.IGNORECASE):
        raise ValueError("expected a URL that begins with https:// or http://, with no blanks")
    return text


Link = Annotated[str, _link]
"""An option of this type is a URL for people to open."""
Duration = Annotated[float, FromText(parse_duration)]
"""An option of this type is written like `30s`, and holds seconds."""
Span = Annotated[Duration, between(0.001, show=format_duration)]
"""An option of this type is a `Duration` of at least one millisecond."""
Size = Annotated[int, FromText(parse_size), between(1024, show=format_size)]
"""An option of this type is written like `64MiB`, and holds a number of bytes, at least 1,024."""
