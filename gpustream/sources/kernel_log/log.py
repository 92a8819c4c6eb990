"""What the source needs of a log, whether that is the kernel's own, a file or a pipe."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple


class Reading(NamedTuple):
    lines: list[bytes]
    """Only those that hold one of the parser's markers."""
    may_be_old: bool = False
    """Else they were written a moment ago."""
    lost: int = 0
    """How many messages were overwritten before they could be read."""
    may_predate_boot: bool = False
    """Whether only those lines count whose date shows that they are from this boot."""
    gap: str = ""
    """Why an unknown number of lines before these could not be read."""


class Log(ABC):
    is_caught_up = False
    has_ended = False

    @abstractmethod
    async def read(self) -> Reading:
        """The next lines, without waiting for any. Once there are none, `is_caught_up`."""

    def overlong_lines(self) -> int:
        """Return how many lines were left out because a marker came too far into them."""
        return 0

    def doubt(self) -> str | None:
        """Say why what has been read so far does not look like a kernel log."""
        return None

    @abstractmethod
    async def wait(self) -> None:
        """Until there may be more."""

    @abstractmethod
    def cursor(self) -> Any:
        """Where a later run should go on from, as JSON can hold it."""

    @abstractmethod
    def close(self) -> None: ...
