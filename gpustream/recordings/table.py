"""Defines the interface of a reader for one format, and the helpers that split its lines."""

import csv
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import tzinfo
from typing import NamedTuple

from gpustream.errors import GpustreamError
from gpustream.formats.jsonl import BadRecord
from gpustream.records import Record


class Unusable(GpustreamError):
    """No line of this file can be read, unless the user gives an option or another file."""


class Hints(NamedTuple):
    """These tell a reader what a log may not state itself. Most are options of `replay`."""

    host: str
    columns: tuple[str, ...] | None = None
    zone: tzinfo | None = None
    interval: float | None = None
    start_us: int = 0
    gpu_count: int | None = None
    warn: Callable[[str], None] = lambda text: None
    gives_compact: bool = False
    """If this is true, samples of JSON lines may have `CompactValues`, which is much quicker."""


class Table(ABC):
    """A table turns the lines of one format into records. It is given one line at a time."""

    @abstractmethod
    def read(self, line: str, is_whole: bool) -> list[Record]:
        """Return the records that this line completes. Raise BadRecord or Unusable if it is bad.

        `is_whole` is false if the line had no line end, and so may have been cut off.
        """

    def is_message(self, line: str) -> bool:
        """Return whether a line that `read` refused is a tool's message, which held no record."""
        return False

    def end_batch(self, time_us: int) -> None:  # noqa: B027 - Few readers have a cache.
        """Drop whatever is cached about series that ended long before this time."""

    def finish(self) -> list[Record]:
        """Return the records that were held back to wait for later lines."""
        return []


def delimiter_of(line: str) -> str:
    """Return the character that separates a line's cells: a tab, a semicolon or a comma.

    A line with tabs or semicolons may have as many commas, since those can be decimal marks.
    """
    return next((mark for mark in "\t;" if line.count(mark) > line.count(",") / 2), ",")


def cells_of(line: str, delimiter: str) -> list[str]:
    """Split a line into cells without quotes or padding. Raise BadRecord if it is not CSV."""
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    try:
        [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    except csv.Error as error:
        raise BadRecord(str(error)) from None
    return [cell.strip() for cell in cells]
