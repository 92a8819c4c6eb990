"""What the comparison needs from a vendor's command-line tool."""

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
    """One run of the tool gave nothing to compare."""


class ToolHung(ToolFailed):
    """The tool ran past its deadline, so it is not started again."""


class Bits(NamedTuple):
    """The tool shows only some of the bits of a field."""

    value: int
    known: int


@dataclass
class ToolGpu:
    """One GPU as one run of the tool describes it, in gpustream's field names and units."""

    uuid: str | None = None
    pci: str | None = None
    values: dict[Key, Value | Bits] = field(default_factory=dict)
    uncertain: tuple[Key, ...] = ()
    """Values that gpustream may rightly lack, as when the tool prints them for an absent part."""

    def add(self, found: Mapping[str, Value | Bits | None], part: str | None = None) -> None:
        self.values |= {(part, name): one for name, one in found.items() if one is not None}


Query = Callable[[], Awaitable[list[ToolGpu]]]


class Tool(ABC):
    name: ClassVar[str]

    def __init__(self, seconds: float, only: list[Tags] | None) -> None:
        """All runs share `seconds`. With `only`, the tool is asked about no other GPUs."""
        self.path = shutil.which(self.name)
        self.only = only
        self.seconds = self.seconds_left = seconds

    @abstractmethod
    def queries(self) -> list[Query]:
        """The first query lists every GPU. Each raises ToolFailed without spoiling the others."""

    async def run(self, *arguments: str) -> str:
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
        try:
            return parse(text)
        except ValueError as error:
            problem = f"the output of `{self.name} {what}` could not be read"
            raise ToolFailed(f"{problem}: {shorten(str(error), 200)}") from None


def quantity(text: str | None, units: Mapping[str, float]) -> int | float | None:
    """A number times the size of its unit. Text without a number is a spelling of "missing"."""
    if not (match := _NUMBER.fullmatch((text or "").strip())):
        return None
    if match[2] not in units:
        raise ValueError(f"{text!r} is in a unit that was not expected")
    return (float(match[1]) if "." in match[1] else int(match[1])) * units[match[2]]
