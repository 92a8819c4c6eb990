"""What is wrong with a pipeline file, and where."""

from collections.abc import Iterable
from typing import NamedTuple

from gpustream.errors import GpustreamError
from gpustream.wording import printable

_MOST_SHOWN = 100


class Problem(NamedTuple):
    line: int
    """0 if it is about the whole file."""
    message: str
    fatal: bool = True

    def format(self, file: str) -> str:
        where = f"{file}:{self.line}" if self.line else file
        return printable(f"{where}: {'' if self.fatal else 'warning: '}{self.message}")


class BadPipeline(GpustreamError):
    def __init__(self, file: str, problems: Iterable[Problem]) -> None:
        self.problems = sorted(dict.fromkeys(problems), key=lambda problem: problem.line)
        lines = [problem.format(file) for problem in self.problems[:_MOST_SHOWN]]
        if len(self.problems) > _MOST_SHOWN:
            lines.append(f"and {len(self.problems) - _MOST_SHOWN:,} more")
        super().__init__("\n".join(lines))
