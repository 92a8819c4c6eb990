"""How a component declares its options. The pipeline loader reads these annotations."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, dataclass_transform

from gpustream.units import format_duration, format_size, parse_duration, parse_size

Place = tuple[str | int, ...]
"""Keys and list positions that lead to a value in a pipeline file."""


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Options:
    """Subclasses are frozen dataclasses, filled from a pipeline file according to their types.

    A trailing underscore is dropped from a key, so `for_` is written `for`. Rules that span
    several options go in `__post_init__`, which raises `OptionError`.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)


class OptionError(ValueError):
    """A bad option. `place` leads to it from the options that raise this."""

    def __init__(self, message: str, *place: str | int) -> None:
        super().__init__(message)
        self.place = place


class Secret:
    """Text that is never printed by accident."""

    def __init__(self, text: str) -> None:
        self._text = text

    def reveal(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return "<secret>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


@dataclasses.dataclass(frozen=True)
class _Marker:
    name: str


Credential = _Marker("credential")
"""In `Annotated`: an option that is no `Secret`, but that decides who is trusted or let in.

As for a `Secret`, an empty `${NAME}` or a `$NAME` without braces is an error there.
"""


@dataclasses.dataclass(frozen=True)
class FromText:
    """In `Annotated`: makes the value from the scalar's text.

    Any other callable in `Annotated` takes the typed value and returns the one to keep. Both
    refuse with a ValueError that does not repeat the value.
    """

    parse: Callable[[str], object]


def between(
    least: float, most: float | None = None, show: Callable[[float], str] = str
) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if value < least:
            raise ValueError(f"must be at least {show(least)}")
        if most is not None and value > most:
            raise ValueError(f"must be at most {show(most)}")
        return value

    return check


def not_empty(value: Any) -> Any:
    if not value:
        raise ValueError("must not be empty")
    return value


Duration = Annotated[float, FromText(parse_duration)]
"""Seconds."""
Span = Annotated[Duration, between(0.001, show=format_duration)]
"""Seconds, more than none."""
Size = Annotated[int, FromText(parse_size), between(1024, show=format_size)]
"""Bytes."""
