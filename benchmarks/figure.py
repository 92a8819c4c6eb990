"""Defines what a benchmark case reports."""

from typing import NamedTuple


class Figure(NamedTuple):
    """A case yields one of these for each of its rows in the table."""

    measures: str
    value: str | None
    """This is None if it could not be measured, because a peer such as Telegraf is missing."""
    target: str = ""
    is_met: bool = True
