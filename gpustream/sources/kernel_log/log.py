"""Defines what the source needs from a log, whether that is /dev/kmsg, a file or a pipe."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple


class LogLines(NamedTuple):
    """This is the result of one read from a log."""

    lines: list[bytes]
    """These are only the lines that hold one of the parser's markers."""
    may_be_old: bool = False
    """This is true for a backlog, and false for lines that were written a moment ago."""
    lost: int = 0
    """This many messages were overwritten before they could be read."""
    may_predate_boot: bool = False
    """If this is true, a line counts only if its date shows that it is from this boot."""
    gap: str = ""
    """This says why an unknown number of lines before these could not be read."""


class LogReader(ABC):
    """This is the base of the readers for /dev/kmsg, text files and pipes."""

    is_caught_up = False
    has_ended = False

    @abstractmethod
    async def read(self) -> LogLines:
        """Return the next lines without waiting. Set `is_caught_up` when there are no more."""

    def overlong_lines(self) -> int:
        """Return how many lines were left out because their marker was beyond the length limit."""
        return 0

    def doubt(self) -> str | None:
        """Return why the text so far does not look like a kernel log, or None if it does."""
        return None

    @abstractmethod
    async def wait(self) -> None:
        """Wait until there may be more to read."""

    @abstractmethod
    def cursor(self) -> Any:
        """Return where a later run should continue, as data that JSON can hold."""

    @abstractmethod
    def close(self) -> None:
        """Close the log's files."""
