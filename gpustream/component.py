"""What sources, transforms and sinks have in common."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from gpustream.fields import lookup
from gpustream.options import Options, Place
from gpustream.wording import closest, hint

PARTITIONED = "partitioned"
"""In `Check.claimed` if the pipeline reads other agents' records from Kafka."""


class Finding(NamedTuple):
    place: Place
    message: str
    fatal: bool


@dataclass
class Check:
    """What a component can see of the pipeline around it, and where it reports problems.

    A `place` is the keys and list positions that lead to the option concerned.
    """

    fields: set[str] | None = None
    """The fields that samples can hold here; None if that cannot be known, as in a replay."""
    claimed: set[Hashable] = field(default_factory=set)
    tags: frozenset[str] | None = None
    """The tags that records can have here; None if that cannot be known, as after a plugin."""
    findings: list[Finding] = field(default_factory=list)

    def error(self, message: str, *place: str | int) -> None:
        self.findings.append(Finding(place, message, fatal=True))

    def warn(self, message: str, *place: str | int) -> None:
        self.findings.append(Finding(place, message, fatal=False))

    def claim(self, thing: Hashable, message: str, *place: str | int) -> None:
        """Report `message` if the pipeline uses `thing`, such as a file, twice."""
        if thing in self.claimed:
            self.error(message, *place)
        self.claimed.add(thing)

    def refuse_in_a_fleet(self, why: str) -> None:
        if PARTITIONED in self.claimed:
            self.error(f"this belongs on the agents, not behind a `kafka` source; {why}", "type")

    def require_field(self, name: str, *place: str | int) -> None:
        """Report a field that no sample can hold at this point of the pipeline."""
        known = lookup.value_type(name) is not None
        if self.fields is None:
            known |= name.startswith("dcgm_fi_")  # which only a host engine can tell
            if not known and (match := closest(name, lookup.names(), cutoff=0.8)):
                self.warn(f"not a field of gpustream's; did you mean {match!r}?", *place)
        elif name not in self.fields:
            if known:
                self.error(
                    "no source watches this field and no earlier transform adds or keeps it", *place
                )
            else:
                choices = sorted({*self.fields, *lookup.names()})
                self.error(f"unknown field; {hint(name, choices, lookup.SEE_CATALOG)}", *place)


class Component:
    """A subclass names its options class by annotating `options`. Constructing does no I/O."""

    options: Options

    takes_compact: ClassVar[bool] = False
    """Whether a sample's values may be `CompactValues`, and not a dict."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def check(self, check: Check) -> None:
        """Report what is wrong with the options in this pipeline. Uses no network and no GPU."""
