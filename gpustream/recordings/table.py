"""What a reader of a table does, and what it is told."""

import csv
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import tzinfo
from typing import NamedTuple

from gpustream.errors import GpustreamError
from gpustream.formats.jsonl import BadRecord
from gpustream.records import Record


class Unusable(GpustreamError):
    """No line of this file can be read without more to go by."""


class Hints(NamedTuple):
    """What a log may not say itself."""

    host: str
    columns: tuple[str, ...] | None = None
    zone: tzinfo | None = None
    interval: float | None = None
    start_us: int = 0
    gpu_count: int | None = None
    warn: Callable[[str], None] = lambda text: None


class Table(ABC):
    @abstractmethod
    def read(self, line: str, is_whole: bool) -> list[Record]:
        """`is_whole` is whether it had its line end. Raises BadRecord or Unusable."""

    def is_message(self, line: str) -> bool:
        """Whether a line that `read` refused is a message, and so never held a record."""
        return False

    def finish(self) -> list[Record]:
        """Those that were waiting for what might follow."""
        return []


def delimiter_of(line: str) -> str:
    """Where a semicolon or a tab divides the cells, commas are decimal."""
    return next((mark for mark in "\t;" if line.count(mark) > line.count(",") / 2), ",")


def cells_of(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    try:
        [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    except csv.Error as error:
        raise BadRecord(str(error)) from None
    return [cell.strip() for cell in cells]
