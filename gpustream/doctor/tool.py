"""Defines what the comparison needs from a vendor's command-line tool, and runs that tool."""

import re
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from gpustream.doctor.programs import how_it_ended, run_program
from gpustream.doctor.survey import Key
from gpustream.drivers.protocol import Tags
from gpustream.errors import GpustreamError, describe
from gpustream.records import Value
from gpustream.wording import shorten

_NUMBER = re.compile(r"(-?\d{1,20}(?:\.\d{1,20})?) ?(\D*)", re.ASCII)


class ToolFailed(GpustreamError):
    """This is raised when one run of the tool gives nothing to compare."""


class ToolHung(ToolFailed):
    """This is raised when the tool runs past its deadline. The tool is then not started again."""


class Bits(NamedTuple):
    """This is a bit mask of which the tool shows only some bits. `known` has those bits set."""

    value: int
    known: int


@dataclass
class ToolGpu:
    """This is one GPU as one run of the tool describes it, in gpustream's fields and units."""

    uuid: str | None = None
    pci: str | None = None
    values: dict[Key, Value | Bits] = field(default_factory=dict)
    uncertain: tuple[Key, ...] = ()
    """gpustream may rightly lack these values, as when the tool prints them for an absent part."""

    def add(self, found: Mapping[str, Value | Bits | None], part: str | None = None) -> None:
        """Add values of the GPU, or of one of its parts, leaving out any that are None."""
        self.values |= {(part, name): value for name, value in found.items() if value is not None}


Query = Callable[[], Awaitable[list[ToolGpu]]]
"""A query runs the tool once, and returns the GPUs that it described."""


class Tool(ABC):
    """This is a vendor's tool, such as nvidia-smi. `path` is None if it is not installed."""

    name: ClassVar[str]

    def __init__(self, seconds: float, only: list[Tags] | None) -> None:
        """Allow `seconds` for all runs together. With `only`, the tool is asked about no other
        GPUs.
        """
        self.path = shutil.which(self.name)
        self.only = only
        self.seconds = self.seconds_left = seconds

    @abstractmethod
    def queries(self) -> list[Query]:
        """Return the queries to run, of which the first must list every GPU.

        A query may raise ToolFailed, and the others are still run.
        """

    async def run(self, *arguments: str) -> str:
        """Run the tool and return its output, or raise ToolFailed."""
        assert self.path
        command = shorten(" ".join((self.name, *arguments)), 40)
        began = time.monotonic()
        try:
            outcome = await run_program([self.path, *arguments], self.seconds_left, {"LC_ALL": "C"})
        except OSError as error:
            raise ToolFailed(f"`{command}` could not be started: {describe(error)}") from None
        self.seconds_left -= time.monotonic() - began
        if outcome.status is None:
            raise ToolHung(f"`{command}` had not finished when the {self.seconds:g} s were over")
        if outcome.status:
            # nvidia-smi prints its errors on stdout, where a crash leaves only ordinary output.
            said = outcome.stderr.strip() or (outcome.stdout.strip() if outcome.status > 0 else "")
            why = f": {shorten(said.splitlines()[-1].strip(), 200)}" if said else ""
            raise ToolFailed(f"`{command}` {how_it_ended(outcome.status)}{why}")
        return outcome.stdout

    def parsed(self, parse: Callable[[str], list[ToolGpu]], text: str, what: str) -> list[ToolGpu]:
        """Parse the output of the tool's command `what`, and raise ToolFailed if it is
        unreadable."""
        try:
            return parse(text)
        except ValueError as error:
            problem = f"the output of `{self.name} {what}` could not be read"
            raise ToolFailed(f"{problem}: {shorten(str(error), 200)}") from None


def quantity(text: str | None, units: Mapping[str, float]) -> int | float | None:
    """Return the number in a text times the size of its unit, or None if the text has no number.

    Raise ValueError if the unit is not in `units`.
    """
    if not (match := _NUMBER.fullmatch((text or "").strip())):
        return None
    if match[2] not in units:
        raise ValueError(f"{text!r} is in a unit that was not expected")
    return (float(match[1]) if "." in match[1] else int(match[1])) * units[match[2]]
