"""Defines what sources, transforms and sinks have in common: options, and a way to check them."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from gpustream.fields import lookup
from gpustream.fields.internal import INTERNAL_FIELDS
from gpustream.fields.node import NODE_FIELDS
from gpustream.options import Options, Place
from gpustream.records import POD_LABEL_PREFIX
from gpustream.wording import closest, hint


class Finding(NamedTuple):
    """This is one error or warning about a component's options."""

    place: Place
    message: str
    fatal: bool


@dataclass
class Check:
    """A component is given one of these to see the pipeline around it, and to report problems.

    A `place` is the keys and list positions that lead to the option concerned. It lets the error
    name that option's line in the pipeline file.
    """

    fields: set[str] | None = None
    """Samples can hold these fields at this point. It is None if that is unknown, as in a
    replay."""
    claimed: set[Hashable] = field(default_factory=set)
    """Earlier components have taken these things with `claim`."""
    tags: frozenset[str] | None = None
    """Records can have these tags at this point. It is None if that is unknown, as after a
    plugin."""
    is_partitioned: bool = False
    """This is true if the pipeline reads other agents' records from Kafka."""
    is_aggregated: bool = False
    """This is true after an `aggregate` transform, where each sample stands for a window."""
    findings: list[Finding] = field(default_factory=list)
    pipeline_name: str = ""
    host: str = ""
    """This is the `host` tag of this node's records."""
    is_recorded: bool = False
    """This is true if the pipeline reads a recording, whose records are from the past."""
    is_server: bool = False
    """This is true if the pipeline has a `server` source."""

    def error(self, message: str, *place: str | int) -> None:
        """Report a problem that keeps the pipeline from running."""
        self.findings.append(Finding(place, message, fatal=True))

    def warn(self, message: str, *place: str | int) -> None:
        """Report something that is probably a mistake, but lets the pipeline run."""
        self.findings.append(Finding(place, message, fatal=False))

    def claim(self, thing: Hashable, message: str, *place: str | int) -> None:
        """Take `thing`, such as a file, for this component. Report `message` if it is taken."""
        if thing in self.claimed:
            self.error(message, *place)
        self.claimed.add(thing)

    def may_have_tag(self, tag: str) -> bool:
        """Return whether a record can have this tag at this point of the pipeline."""
        is_label = ("label", tag) in self.claimed or tag.startswith(POD_LABEL_PREFIX)
        return not self.tags or tag in self.tags or is_label

    def note_labels(self, names: Iterable[str]) -> None:
        """Say that this component's alerts have these tags, which later ones may then test."""
        self.claimed.update(("label", name) for name in names)

    def refuse_in_a_fleet(self, why: str) -> None:
        """Report an error if this component stands behind a `kafka` source."""
        if self.is_partitioned:
            self.error(f"this belongs on the agents, not behind a `kafka` source; {why}", "type")

    def require_field(self, name: str, *place: str | int, is_named: bool = False) -> None:
        """Report a field that no sample can hold at this point of the pipeline.

        Set `is_named` if the option holds several fields, so that the report says which is meant.
        """
        about = f"{name}: " if is_named else ""
        is_known = lookup.value_type(name) is not None
        if self.fields is None:
            # Only a running host engine can say which of DCGM's fields exist.
            is_known |= name.startswith("dcgm_fi_")
            if not is_known and (match := closest(name, lookup.names(), cutoff=0.8)):
                self.warn(f"{about}not a field of gpustream's; did you mean {match!r}?", *place)
        elif name not in self.fields:
            if is_known:
                message = "no source watches this field and no earlier transform adds or keeps it"
                advice = "add it to the source's `fields`"
                if name in INTERNAL_FIELDS and name != "up":
                    advice = "add `- type: internal` to the sources"
                elif name in NODE_FIELDS:
                    advice = "add `- type: rdma` to the sources"
                self.error(f"{about}{message}; {advice}", *place)
            else:
                choices = sorted({*self.fields, *lookup.names()})
                self.error(
                    f"{about}unknown field; {hint(name, choices, lookup.SEE_CATALOG)}", *place
                )


class Component:
    """This is the base class of sources, transforms and sinks.

    A subclass names its options class by annotating `options`. Its constructor must do no I/O,
    because `gpustream validate` runs it.
    """

    options: Options

    takes_compact: ClassVar[bool] = False
    """Built-in components set this if they accept `CompactValues` in place of a sample's dict."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def check(self, check: Check) -> None:
        """Report what is wrong with the options in this pipeline. Use no network and no GPU."""
