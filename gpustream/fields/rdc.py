"""Presents fields and GPUs as AMD's RDC does, to replace its Prometheus plugin and REST API."""

from collections.abc import Iterable
from typing import NamedTuple

from gpustream.fields import lookup, outside
from gpustream.fields.field import Alias, Field
from gpustream.records import Record, Value
from gpustream.wording import closest, shorten

DEFAULT_FIELDS = (
    *("RDC_FI_GPU_MEMORY_USAGE", "RDC_FI_GPU_MEMORY_TOTAL", "RDC_FI_POWER_USAGE"),
    *("RDC_FI_GPU_CLOCK", "RDC_FI_GPU_UTIL", "RDC_FI_GPU_TEMP", "RDC_FI_PROF_ACTIVE_CYCLES"),
    *("RDC_FI_PROF_ACTIVE_WAVES", "RDC_FI_PROF_OCCUPANCY_PERCENT"),
)
"""RDC's Prometheus plugin serves these fields by default."""


class RdcField(NamedTuple):
    """This is one of RDC's fields, with the field or event of gpustream's that supplies it.

    If it has neither, gpustream leaves it out.
    """

    name: str
    field: Field | None
    alias: Alias | None
    event: str | None

    def value(self, sample: Record, parts: Iterable[Record]) -> Value | None:
        """Return the field's value in RDC's unit and type, or None if the sample lacks it.

        `parts` are the samples of the same GPU's links.
        """
        if not (self.field and self.alias):
            return None
        if self.alias.link is not None:
            of_link = (part for part in parts if part.tags.get("link_id") == str(self.alias.link))
            sample = next(of_link, sample)
        value = sample.values.get(self.field.name)
        if self.field.name == "gfx_target" and isinstance(value, str):
            return int(value.removeprefix("gfx"), 16)
        if value is None or isinstance(value, str):
            return value
        value = self.alias.unit.from_ours(value) if self.alias.unit else value
        return value if self.field.set == "profiling" else round(value)

    def is_about(self, event: Record) -> bool:
        """Return whether an event record is what this RDC field reports."""
        is_start = event.tags.get("code") == "begun"
        return event.tags.get("event") == self.event and is_start == ("PRE_RESET" in self.name)


def find(name: str) -> RdcField:
    """Return the RDC field with this name, or raise ValueError with a suggestion."""
    upper = name.strip().upper()
    field, alias = lookup.find(upper) or (None, None)
    event = outside.event_for(upper)
    if upper.startswith("RDC_") and (alias or event or outside.why_left_out(upper)):
        return RdcField(upper, field, alias, event)
    match = closest(
        upper, (known for known in lookup.names() if known.startswith("RDC_")), cutoff=0.7
    )
    advice = f"; did you mean {match}?" if match else ""
    raise ValueError(f"{shorten(name, 60)!r} is not a field of RDC's{advice}")


def gpu_indexes(devices: Iterable[dict[str, str]]) -> dict[tuple[str, str], int]:
    """Return a unique index on its host for each GPU, by host and id.

    On a node with both vendors, NVIDIA's GPUs are numbered after AMD's.
    """
    gpus = sorted(
        (tags["host"], tags.get("vendor") != "amd", _index(tags), tags["id"])
        for tags in devices
        if tags["entity"] == "gpu"
    )
    indexes: dict[tuple[str, str], int] = {}
    ends: dict[str, int] = {}
    taken = set()
    for host, is_other, index, identity in gpus:
        if (host, identity) in indexes:  # The same GPU has been seen through two drivers.
            continue
        if is_other:
            index += ends.get(host, 0)
        while (host, index) in taken:  # A lost GPU keeps its old index, so two can collide.
            index += 1
        taken.add((host, index))
        indexes[host, identity] = index
        if not is_other:
            ends[host] = index + 1
    return indexes


def _index(tags: dict[str, str]) -> int:
    return int(index) if (index := tags.get("index", "")).isdecimal() else 0
