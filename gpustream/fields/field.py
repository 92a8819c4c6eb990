"""Defines what a field is, and how DCGM's and RDC's names and units for a field are recorded."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

Nature = Literal["gauge", "counter", "flag", "mask", "fact"]
"""A field's nature says how it may be aggregated. A `fact` is text, or a number that names
something, so it has no mean and no rate."""
Program = Literal["DCGM", "RDC"]
SetName = Literal[
    "always", "default", "errors", "profiling", "switches", "all", "links", "processes"
]


class Unit(NamedTuple):
    """This is a unit of DCGM's or RDC's. Its `size` is one such unit in gpustream's unit."""

    name: str
    size: Fraction

    def from_ours(self, value: int | float) -> int | float:
        """Convert a value from gpustream's unit to this unit.

        An integer stays an integer, and is rounded down as DCGM rounds its MiB.
        """
        scaled = value * self.size.denominator
        return scaled // self.size.numerator if type(value) is int else scaled / self.size.numerator


@dataclass(frozen=True)
class Alias:
    """This is DCGM's or RDC's id and names for a field. `unit` is None if it equals gpustream's."""

    program: Program
    id: int
    names: tuple[str, ...]
    unit: Unit | None
    link: int | None = None
    """If this is set, the name is about only the GPU's link with this number."""


@dataclass(frozen=True)
class Field:
    """A field is one value that a sample can hold, such as `power_watts`."""

    name: str
    type: type[int] | type[float] | type[str]
    nature: Nature
    set: SetName
    """This is the smallest of the named sets that includes the field."""
    description: str
    aliases: tuple[Alias, ...] = ()
    slices: tuple[str, ...] = ()
    """This lists which of the entities `mig` and `partition` can have the field too."""

    @property
    def entities(self) -> tuple[str, ...]:
        """This lists the kinds of entity whose samples can hold the field."""
        if self.set == "always":
            return "gpu", "mig", "partition", "link", "process", "nvswitch"
        main = {"links": "link", "processes": "process", "switches": "nvswitch"}.get(
            self.set, "gpu"
        )
        return main, *self.slices


def dcgm(number: int, *names: str, unit: Unit | None = None, link: int | None = None) -> Alias:
    """Return a DCGM alias. The classic name comes first, followed by any later spellings.

    Each name gets the prefix `DCGM_FI_DEV_`, or only `DCGM_FI` if it begins with an underscore.
    """
    full = (f"DCGM_FI{name}" if name[0] == "_" else f"DCGM_FI_DEV_{name}" for name in names)
    return Alias("DCGM", number, tuple(full), unit, link)


def rdc(number: int, name: str, unit: Unit | None = None, link: int | None = None) -> Alias:
    """Return an RDC alias. The name gets the prefix `RDC_`."""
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
