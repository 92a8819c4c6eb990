"""Describes what is wrong with a pipeline file, and on which lines."""

from collections.abc import Iterable
from typing import NamedTuple

from gpustream.errors import GpustreamError
from gpustream.wording import printable

_MOST_SHOWN = 100


class Problem(NamedTuple):
    """This is one error or warning about a pipeline file."""

    line: int
    """This is 0 for a problem with the whole file."""
    message: str
    fatal: bool = True
    """This is false for a warning."""

    def format(self, file: str) -> str:
        """Return the problem as `file:line: message`, safe to print on a terminal."""
        where = f"{file}:{self.line}" if self.line else file
        return printable(f"{where}: {'' if self.fatal else 'warning: '}{self.message}")


class BadPipeline(GpustreamError):
    """A pipeline file cannot be used. The message lists its problems, ordered by line."""

    def __init__(self, file: str, problems: Iterable[Problem]) -> None:
        self.problems = sorted(dict.fromkeys(problems), key=lambda problem: problem.line)
        lines = [problem.format(file) for problem in self.problems[:_MOST_SHOWN]]
        if len(self.problems) > _MOST_SHOWN:
            lines.append(f"and {len(self.problems) - _MOST_SHOWN:,} more")
        super().__init__("\n".join(lines))
