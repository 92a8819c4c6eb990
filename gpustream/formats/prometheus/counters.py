"""Reads dcgm-exporter's counters file, whose lines each have a field, a type and a help text."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpustream.fields import equivalents, lookup, outside
from gpustream.fields.catalog import FIELDS
from gpustream.fields.field import Alias, Field
from gpustream.files import read_small_text
from gpustream.wording import closest, hint, shorten

XID_COUNT, CLOCK_EVENTS_COUNT = "DCGM_EXP_XID_ERRORS_COUNT", "DCGM_EXP_CLOCK_EVENTS_COUNT"
XID_TOTAL, CLOCK_EVENTS_TOTAL = "DCGM_EXP_XID_ERRORS_TOTAL", "DCGM_EXP_CLOCK_EVENTS_TOTAL"
HEALTH_STATUS = "DCGM_EXP_GPU_HEALTH_STATUS"
EXPORTERS_OWN = XID_COUNT, CLOCK_EVENTS_COUNT, XID_TOTAL, CLOCK_EVENTS_TOTAL, HEALTH_STATUS
"""dcgm-exporter computes these metrics itself. All its others are fields of DCGM."""
MOST_COUNTERS = 2000
INSTANCE_FIELD = "memory_total_bytes"
"""An instance has samples only if one of its own fields is watched, and every instance has this."""

_LONGEST_LINE = 8192
_TYPES = ("gauge", "counter", "histogram", "summary", "label", "untyped")
_NOT_BUILT = {"DCGM_EXP_P2P_STATUS": "gpustream does not read the P2P status"}
# dcgm-exporter 1.x wrote DCGM's names in lower case, with dcgm_ in place of DCGM_FI_DEV_. These
# names are the exceptions, each with DCGM's id for its field.
_IRREGULAR = {
    "memory_clock": 101,
    "gpu_utilization": 203,
    "mem_copy_utilization": 204,
    "enc_utilization": 206,
    "dec_utilization": 207,
    "ecc_sbe_volatile_total": 310,
    "ecc_dbe_volatile_total": 311,
    "ecc_sbe_aggregate_total": 312,
    "ecc_dbe_aggregate_total": 313,
    "retired_pages_sbe": 390,
    "retired_pages_dbe": 391,
    "retired_pages_pending": 392,
    "nvlink_flit_crc_error_count_total": 409,
    "nvlink_data_crc_error_count_total": 419,
}
_CELL = r"""\s*(?:["']\s*)?([^\s,;"']*)(?:\s*["'])?\s*"""
_CONFIG = re.compile(r"^metrics:", re.MULTILINE)
_ROW = re.compile(rf"{_CELL}(?:[,;\t]{_CELL}(?:[,;\t]\s*(.*))?)?", re.DOTALL)

# dcgm-exporter serves these counters when it is given no file.
_DEFAULTS = {
    "gauge": "DEV_SM_CLOCK DEV_MEM_CLOCK DEV_MEMORY_TEMP DEV_GPU_TEMP DEV_POWER_USAGE DEV_GPU_UTIL "
    "DEV_MEM_COPY_UTIL DEV_ENC_UTIL DEV_DEC_UTIL DEV_XID_ERRORS DEV_FB_FREE DEV_FB_USED "
    "DEV_FB_RESERVED DEV_VGPU_LICENSE_STATUS DEV_ROW_REMAP_FAILURE PROF_GR_ENGINE_ACTIVE "
    "PROF_PIPE_TENSOR_ACTIVE PROF_DRAM_ACTIVE PROF_PCIE_TX_BYTES PROF_PCIE_RX_BYTES",
    "counter": "DEV_TOTAL_ENERGY_CONSUMPTION DEV_PCIE_REPLAY_COUNTER DEV_NVLINK_BANDWIDTH_TOTAL "
    "DEV_UNCORRECTABLE_REMAPPED_ROWS DEV_CORRECTABLE_REMAPPED_ROWS",
    "label": "DRIVER_VERSION",
}
DEFAULT_COUNTERS = "".join(
    f"DCGM_FI_{name}, {kind}\n" for kind, names in _DEFAULTS.items() for name in names.split()
)


class Counter(NamedTuple):
    """This is one row of a counters file, with the gpustream field that it stands for, if any."""

    name: str
    """This is the metric's name, spelt as it is in the file."""
    kind: str
    """This is the Prometheus type, or `label` for a field that labels the other metrics."""
    about: str
    source: str
    """This is DCGM's name or id for the field, in lower case, or else one of `EXPORTERS_OWN`."""
    field: Field | None = None
    alias: Alias | None = None

    @property
    def is_equivalent(self) -> bool:
        """This is true if `field` only stands in for DCGM's field.

        A `dcgm` source then gives the value under the name `source`, and any other source as
        `field`.
        """
        return bool(self.field) and not lookup.find(self.source)

    @property
    def field_name(self) -> str | None:
        """A source must watch this field for the counter. It is None if events supply it."""
        if self.source in (CLOCK_EVENTS_COUNT, CLOCK_EVENTS_TOTAL):
            return "clock_event_reasons"
        if self.source == HEALTH_STATUS:
            return "up"
        if self.source in (XID_COUNT, XID_TOTAL) or outside.event_for(self.source):
            return None
        return self.field.name if self.field else self.source


class Counters(NamedTuple):
    """This is a parsed counters file."""

    rows: tuple[Counter, ...]
    skipped: tuple[str, ...]
    """This has a warning for each row that cannot be served."""


def finds_instances(rows: tuple[Counter, ...]) -> bool:
    """Return whether watching these counters alone gives samples of instances."""
    return any(row.field.slices if row.field else "_prof_" in row.source for row in rows)


def parse(text: str) -> Counters:
    """Parse a counters file, or the `metrics.fields` of dcgm-exporter's YAML config file.

    Raise ValueError, with the number of the line that is wrong.
    """
    counters = []
    for place, line in _inline_rows(text) if _CONFIG.search(text) else _csv_rows(text):
        try:
            counters.append(_counter(line))
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    if any(counter.source in equivalents.BASE_UNITS for counter in counters):
        counters = list(map(_as_in_dcgm_4_7, counters))
    rows: dict[object, Counter] = {}
    skipped = []
    for counter in counters:
        if why := _why_not_served(counter):
            skipped.append(f"{counter.name} is not served: {why}")
        else:  # Of two rows for one field, dcgm-exporter takes the first.
            rows.setdefault(counter.alias or counter.source, counter)
    if len(rows) > MOST_COUNTERS:
        raise ValueError(f"there can be at most {MOST_COUNTERS:,} counters")
    if all(row.kind == "label" for row in rows.values()):
        raise ValueError("; ".join(["it names no counter that can be served", *skipped[:20]]))
    return Counters(tuple(rows.values()), tuple(skipped))


def _csv_rows(text: str) -> Iterator[tuple[str, str]]:
    """Yield each line with its place for errors, except blank lines, comments and `sep=`."""
    for number, line in enumerate(text.splitlines(), start=1):
        if line.strip(" \t\xa0,;\"'")[:1] not in ("", "#") and not line.lower().startswith("sep="):
            yield f"line {number}", line


def _inline_rows(text: str) -> Iterator[tuple[str, str]]:
    """Yield the entries of `metrics.fields` in a `--config-file`, as the lines that they equal."""
    import yaml

    try:
        entries = list(yaml.load(text, yaml.BaseLoader)["metrics"]["fields"])
        for number, entry in enumerate(entries):
            cells = entry["name"], entry["prometheusType"], entry.get("help", "")
            yield f"metrics.fields[{number}]", ", ".join(cells)
    except (yaml.YAMLError, RecursionError, LookupError, TypeError):
        raise ValueError("expected metrics.fields, each with a name and a prometheusType") from None


def _as_in_dcgm_4_7(counter: Counter) -> Counter:
    """Give the utilisation counter the unit that it has from DCGM 4.7, which is a ratio."""
    if counter.source != equivalents.UTIL_RATIO.names[0].lower():
        return counter
    return counter._replace(alias=equivalents.UTIL_RATIO)


def _why_not_served(counter: Counter) -> str | None:
    """Return why gpustream cannot serve this counter, or None if it can."""
    if counter.source.startswith("DCGM_EXP_") and counter.source not in EXPORTERS_OWN:
        meant = closest(counter.source, EXPORTERS_OWN, cutoff=0.95)
        advice = f"; did you mean {meant}?" if meant else ""
        return _NOT_BUILT.get(counter.source, f"gpustream does not know it{advice}")
    if counter.field and counter.field.type is str and counter.kind != "label":
        return "it is text, so its type must be label"
    return outside.why_left_out(counter.source)


def _counter(line: str) -> Counter:
    """Parse one row, or raise ValueError."""
    if len(line) > _LONGEST_LINE:  # The pattern takes quadratic time over a run of blanks.
        raise ValueError(f"it is longer than {_LONGEST_LINE:,} characters")
    cells = _ROW.fullmatch(line)
    if not cells or not cells[2]:
        shown = shorten(line.strip(), 60)
        raise ValueError(f"expected a field, a type and a help text, with commas, not {shown!r}")
    name, kind, about = cells[1], cells[2].lower(), (cells[3] or "").strip().rstrip(",;\t")
    if len(about) > 1 and about[0] == about[-1] == '"':
        about = about[1:-1].replace('""', '"')
    source = source_of(name)
    if source.startswith("DCGM_EXP_"):  # dcgm-exporter does not check the type of these.
        kind = kind if kind in _TYPES and kind != "label" else "gauge"
    if kind not in _TYPES:
        raise ValueError(f"{shorten(kind, 40)!r} is no Prometheus type; {hint(kind, _TYPES)}")
    field, alias = lookup.find(source) or equivalents.find(source) or (None, None)
    if field and field.aliases and field.type is str and kind != "label":
        raise ValueError(f"{name} is text, so its type must be label")
    if field and alias and not about:
        about = field.description + (f", in {alias.unit.name}" if alias.unit else "")
    return Counter(name, kind, about or name, source, field, alias)


def source_of(name: str) -> str:
    """Return the `Counter.source` for a metric's name. Raise ValueError if DCGM has no such
    field."""
    if re.fullmatch(r"DCGM_EXP_\w{1,100}", name.upper(), re.ASCII):
        return name.upper()
    folded = name.lower()
    if folded.startswith("dcgm_fi_") and outside.may_be_dcgm_field(folded):
        return folded
    if folded.startswith("dcgm_"):
        short = folded.removeprefix("dcgm_")
        classic = str(_IRREGULAR.get(short, f"dcgm_fi_dev_{short}"))
        is_known = lookup.find(classic) or outside.event_for(classic)
        if is_known or (name == folded and outside.may_be_dcgm_field(classic)):
            return classic
    aliases = (alias for field in FIELDS for alias in field.aliases if alias.program == "DCGM")
    match = closest(name, [*EXPORTERS_OWN, *(alias.names[0] for alias in aliases)])
    advice = f"; did you mean {match}?" if match else ""
    raise ValueError(f"{shorten(name, 60)!r} is not a field of DCGM's{advice}")


def old_names(alias: Alias) -> list[str]:
    """Return the names that dcgm-exporter 1.x may have given to a field."""
    identities = (alias.id, *(name.lower() for name in alias.names))
    regular = alias.names[0].lower().replace("dcgm_fi_dev_", "dcgm_")
    return [
        regular,
        *(f"dcgm_{short}" for short, target in _IRREGULAR.items() if target in identities),
    ]


def read(path: Path | None) -> Counters:
    """Read a counters file, or dcgm-exporter's defaults if `path` is None. Raise ValueError."""
    return parse(read_small_text(path) if path else DEFAULT_COUNTERS)
