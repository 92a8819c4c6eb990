"""What a field is, and how DCGM's and RDC's names for one are written down."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

Nature = Literal["gauge", "counter", "flag", "mask", "fact"]
"""A fact is text, or a number that names something and so has no mean and no rate."""
Program = Literal["DCGM", "RDC"]
SetName = Literal[
    "always", "default", "errors", "profiling", "switches", "all", "links", "processes"
]


class Unit(NamedTuple):
    """Another program's unit, and how many of gpustream's it holds."""

    name: str
    size: Fraction

    def from_ours(self, value: int | float) -> int | float:
        """A whole number stays one, rounded down as DCGM's MiB are."""
        scaled = value * self.size.denominator
        return scaled // self.size.numerator if type(value) is int else scaled / self.size.numerator


@dataclass(frozen=True)
class Alias:
    """What DCGM or RDC calls a field. `unit` is None where it is the same as gpustream's."""

    program: Program
    id: int
    names: tuple[str, ...]
    unit: Unit | None
    link: int | None = None
    """The one link of a GPU that this name is about."""


@dataclass(frozen=True)
class Field:
    name: str
    type: type[int] | type[float] | type[str]
    nature: Nature
    set: SetName
    """The narrowest set that holds it."""
    description: str
    aliases: tuple[Alias, ...] = ()
    slices: tuple[str, ...] = ()
    """Those of `mig` and `partition` that can have it too."""

    @property
    def entities(self) -> tuple[str, ...]:
        if self.set == "always":
            return "gpu", "mig", "partition", "link", "process", "nvswitch"
        own = {"links": "link", "processes": "process", "switches": "nvswitch"}.get(self.set, "gpu")
        return own, *self.slices


def dcgm(number: int, *names: str, unit: Unit | None = None, link: int | None = None) -> Alias:
    """The classic name first, then any later spelling. One that begins with _ has no DEV."""
    full = (f"DCGM_FI{name}" if name[0] == "_" else f"DCGM_FI_DEV_{name}" for name in names)
    return Alias("DCGM", number, tuple(full), unit, link)


def rdc(number: int, name: str, unit: Unit | None = None, link: int | None = None) -> Alias:
    return Alias("RDC", number, (f"RDC_{name}",), unit, link)


MIB = Unit("MiB", Fraction(2**20))
KIB = Unit("KiB", Fraction(1024))
KIB_PER_SECOND = Unit("KiB/s", Fraction(1024))
THOUSAND_KIB_PER_SECOND = Unit("1000 KiB/s", Fraction(1024_000))
GB_PER_SECOND = Unit("GB/s", Fraction(10**9))
MEGABITS_PER_SECOND = Unit("Mb/s", Fraction(125_000))
MILLIJOULES = Unit("mJ", Fraction(1, 1000))
MILLIDEGREES = Unit("thousandths of a degree", Fraction(1, 1000))
MICROWATTS = Unit("microwatts", Fraction(1, 10**6))
HERTZ = Unit("Hz", Fraction(1, 10**6))
NANOSECONDS = Unit("ns", Fraction(1, 10**9))
RATIO = Unit("parts of 1", Fraction(100))
