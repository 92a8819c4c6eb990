"""Maps series that Prometheus has stored, in any of the three dialects, to devices and fields."""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from gpustream.drivers.protocol import pci_address
from gpustream.fields import equivalents, lookup, outside
from gpustream.fields.catalog import FIELDS
from gpustream.fields.field import Alias
from gpustream.formats.prometheus import counters
from gpustream.formats.prometheus.rdc import DIVISORS, metric_name
from gpustream.records import Value

# DCGM gives a number in these ranges, a "blank", when it has no value. They are for 32-bit
# integers, doubles and 64-bit integers.
_BLANKS = ((0x7FFFFFF0, 0x7FFFFFFF), (2.0**47, 2.0**47 + 15), (2.0**63 - 2048, 2.0**63))
_SCRAPE_LABELS = ("__name__", "job", "instance")


class SeriesInfo(NamedTuple):
    """This says which field of which device a series holds, and how to convert its values."""

    tags: dict[str, str]
    field: str
    kind: type[Value] | None
    size: Fraction = Fraction(1)
    """A stored value is multiplied by this to give the field's unit."""
    has_blanks: bool = False

    def value(self, text: str) -> Value | None:
        """Convert one of the series' values to the field's unit and type.

        Return None for NaN, or for one of DCGM's blanks. Raise ValueError or OverflowError for bad
        text.
        """
        if not math.isfinite(number := float(text)):
            return None
        if self.has_blanks and any(least <= number <= most for least, most in _BLANKS):
            return None
        # The fraction is made from the float, since the text's exponent could make it any size.
        exact = number if self.size == 1 else Fraction(repr(number)) * self.size
        if self.field == "gpu_util_percent" and exact > 100:  # It was not a ratio after all.
            exact = number
        if self.kind is int or (not self.kind and number.is_integer()):
            return round(exact) if -(2**63) <= exact < 2**64 else None
        return float(exact)


@cache
def _rdc_names() -> dict[str, tuple[str, Alias]]:
    """Return the field and alias for each metric name of RDC's Prometheus plugin."""
    return {
        metric_name(name): (field.name, alias)
        for field in FIELDS
        for alias in field.aliases
        for name in alias.names
        if alias.program == "RDC" and field.type is not str
    }


def name_pattern(fields: tuple[str, ...] | None) -> str:
    """Return a pattern for `__name__` that matches these fields, or all, in every dialect.

    It needs no anchors, since Prometheus matches a pattern against the whole name.
    """
    if fields is None:
        return "|".join(["(?i:dcgm)_.+", "gpustream_.+", *_rdc_names()])
    return "(?i:" + "|".join(name for field in fields for name in _spellings(field)) + ")"


def _spellings(name: str) -> Iterator[str]:
    """Yield a pattern for each metric name under which this field may be stored."""
    yield from (f"gpustream_{name}(_total)?", name)
    yield from (short for short, (field, _) in _rdc_names().items() if field == name)
    aliases = found[0].aliases if (found := lookup.find(name)) else ()
    for alias in (alias for alias in aliases if alias.program == "DCGM"):
        yield from (*alias.names, *counters.old_names(alias))
    yield from (new for new, (field, _) in equivalents.BASE_UNITS.items() if field.name == name)


def meaning(labels: Mapping[str, str]) -> SeriesInfo | None:
    """Return what the series with these labels holds, or None if it is not a device's field."""
    name = labels.get("__name__", "")
    if name.startswith("gpustream_"):
        return _of_gpustream(name.removeprefix("gpustream_"), labels)
    names = (labels.get(key) for key in ("Hostname", "hostname", "host", "instance"))
    tags = {"host": next(filter(None, names), "unknown"), "entity": "gpu"}
    if labels.get("simulated"):
        tags["simulated"] = "true"
    if name.lower().startswith("dcgm_"):
        return _of_dcgm(name, labels, tags)
    if name not in _rdc_names() or not (index := labels.get("gpu_index")):
        return None
    field, alias = _rdc_names()[name]
    gpu, _, partition = index.removeprefix("g").partition(".")
    if not gpu:
        return None
    tags |= {"id": gpu, "index": gpu}
    tags = _part(tags, "partition", "partition_id", partition) if partition else tags
    return _converted(tags, field, alias, DIVISORS.get(name, 1))


def _of_gpustream(name: str, labels: Mapping[str, str]) -> SeriesInfo | None:
    """Interpret a series in the `gpustream` dialect. `name` comes without its prefix."""
    field = name.removesuffix("_total")
    kind = lookup.value_type(field)
    if (
        not all(labels.get(tag) for tag in ("host", "entity", "id"))
        or labels["entity"] == "component"
    ):
        return None
    if not (kind or outside.may_be_dcgm_field(field)):
        return None
    tags = {tag: text for tag, text in labels.items() if tag not in _SCRAPE_LABELS}
    return SeriesInfo(tags, field, kind)


def _of_dcgm(name: str, labels: Mapping[str, str], tags: dict[str, str]) -> SeriesInfo | None:
    """Interpret a series from dcgm-exporter. `tags` already has its host."""
    try:
        source = counters.source_of(name)
    except ValueError:
        return None
    field, alias = lookup.find(source) or equivalents.BASE_UNITS.get(source) or (None, None)
    # DCGM 4.7 made this percentage a ratio. dcgm-exporter 4.9 brought that, and also this label.
    if source.upper() in equivalents.UTIL_RATIO.names and "DCGM_FI_SYSTEM_DRIVER_VERSION" in labels:
        alias = equivalents.UTIL_RATIO
    if source.startswith("DCGM_EXP") or outside.event_for(source) or (field and field.type is str):
        return None
    if switch := labels.get("nvswitch", "").removeprefix("nvswitch"):
        tags |= {"entity": "nvswitch", "id": f"nvswitch{switch}", "index": switch}
        tags = _part(tags, "link", "link_id", labels["nvlink"]) if "nvlink" in labels else tags
    elif identity := labels.get("UUID") or labels.get("uuid") or labels.get("gpu"):
        vendor = "amd" if labels.get("device", "").startswith("amd") else "nvidia"
        device = {"id": identity, "index": labels.get("gpu"), "vendor": vendor}
        device |= {"model": labels.get("modelName"), "pci": _address(labels.get("pci_bus_id", ""))}
        tags |= {tag: text for tag, text in device.items() if text}
        # An instance's series also repeat its GPU's values, such as power. Those go to the GPU.
        if (number := labels.get("GPU_I_ID")) and (field.slices if field else "_prof_" in source):
            kinds = ("partition", "partition_id") if vendor == "amd" else ("mig", "gpu_instance_id")
            tags = _part(tags, *kinds, number) | {"profile": labels.get("GPU_I_PROFILE", "")}
    else:
        return None
    if not (field and alias):
        return SeriesInfo(tags, source, float if "_prof_" in source else None, has_blanks=True)
    return _converted(tags, field.name, alias, 1)._replace(has_blanks=True)


def _converted(tags: dict[str, str], field: str, alias: Alias, divisor: int) -> SeriesInfo:
    """Describe a series whose values are in an alias's unit, divided by `divisor`."""
    tags = tags if alias.link is None else _part(tags, "link", "link_id", str(alias.link))
    size = (alias.unit.size if alias.unit else Fraction(1)) * divisor
    return SeriesInfo(tags, field, lookup.value_type(field), size)


def _part(gpu: dict[str, str], entity: str, tag: str, number: str) -> dict[str, str]:
    """Return the tags of a part of this GPU, such as a link or a MIG instance."""
    return gpu | {"entity": entity, "id": f"{gpu['id']}/{number}", "parent": gpu["id"], tag: number}


def _address(bus_id: str) -> str | None:
    """Return DCGM's PCI address in gpustream's form, or None if it is malformed."""
    try:
        return pci_address(bus_id)
    except ValueError:
        return None
