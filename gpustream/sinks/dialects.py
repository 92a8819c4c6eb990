"""Holds the options that choose the Prometheus series, for `prometheus` and `remote_write`."""

import re
from collections.abc import Callable
from dataclasses import field
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from gpustream.component import Check
from gpustream.fields import outside, rdc
from gpustream.formats.prometheus import counters
from gpustream.formats.prometheus.dcgm import Dcgm, Style
from gpustream.formats.prometheus.dialect import Dialect
from gpustream.formats.prometheus.native import Native
from gpustream.formats.prometheus.rdc import Rdc
from gpustream.options import FromText, OptionError, Options, Span, not_empty


def rdc_index(text: str) -> str:
    """Return a GPU's or partition's index as RDC writes it, such as `0` or `g0.1`."""
    if not (found := re.fullmatch(r"g?([0-9]{1,4})(?:\.([0-9]{1,2}))?", text.strip().lower())):
        raise ValueError("expected a GPU's index, or a partition such as g0.1")
    return f"g{int(found[1])}.{int(found[2])}" if found[2] else str(int(found[1]))


class DcgmStyle(Options):
    """These are the options of the `dcgm` dialect. Most mirror a flag of dcgm-exporter."""

    counters: Path | None = None
    """A counters file in dcgm-exporter's format. Default: dcgm-exporter's default counters."""
    rows: Annotated[tuple[str, ...], not_empty] | None = None
    """The lines of a counters file, in place of `counters`."""
    hostname_label: Literal["Hostname", "hostname", "none"] = "Hostname"
    """The name of the host's label; `none` leaves it out."""
    old_namespace: bool = False
    """Whether to use the labels `uuid`, `pod_name`, `pod_namespace` and `container_name`, as
    dcgm-exporter's `-o` does."""
    replace_blanks: bool = False
    """Whether to replace the blanks in `modelName` with hyphens, as
    `--replace-blanks-in-model-name` does."""
    pod_uid: bool = False
    """Whether to add the label `pod_uid`, as `--kubernetes-enable-pod-uid` does. It needs
    `pod_details` in the `jobs` source."""
    devices: Literal["f", "g", "i"] = "f"
    """The devices to serve, as with `-d`: `g` for GPUs, `i` for their instances, and `f` for
    instances where a GPU has them and otherwise the GPU."""
    xid_window: Span = 300.0
    """How far `DCGM_EXP_XID_ERRORS_COUNT` looks back."""
    clock_events_window: Span = 300.0
    """How far `DCGM_EXP_CLOCK_EVENTS_COUNT` looks back."""

    def __post_init__(self) -> None:
        if self.counters and self.rows:
            raise OptionError("give either `counters` or `rows`", "rows")


class RdcStyle(Options):
    """These are the options of the `rdc` dialect."""

    fields: Annotated[tuple[Annotated[rdc.RdcField, FromText(rdc.find)], ...], not_empty] = field(
        default_factory=lambda: tuple(map(rdc.find, rdc.DEFAULT_FIELDS))
    )
    """The fields to serve, by RDC's names. Default: those of RDC's Prometheus plugin."""
    gpu_indexes: Annotated[tuple[Annotated[str, rdc_index], ...], not_empty] | None = None
    """The GPUs to serve, by index, and any partitions, such as `g0.1`. Default: every GPU."""


class DialectOptions(Options):
    """These options say which series a sink gives."""

    dialect: Literal["gpustream", "dcgm", "rdc"] = "gpustream"
    """The series' names and labels. `dcgm` and `rdc` are for those programs' dashboards."""
    dcgm: DcgmStyle | None = None
    """The options for `dialect: dcgm`."""
    rdc: RdcStyle | None = None
    """The options for `dialect: rdc`."""

    def check_dialect(self) -> None:
        """Raise OptionError if there are options for a dialect other than the chosen one."""
        for name in ("dcgm", "rdc"):
            if getattr(self, name) and self.dialect != name:
                raise OptionError(f"these options need `dialect: {name}`", name)


def choose_dialect(options: DialectOptions, check: Check) -> Callable[[], Dialect]:
    """Return a function that makes the dialect, and report whatever it cannot give."""
    make: Callable[[], Dialect] = Native
    if options.dialect == "dcgm":
        make = _choose_dcgm(options.dcgm or DcgmStyle(), check)
    elif options.dialect == "rdc":
        style = options.rdc or RdcStyle()
        for metric in style.fields:
            if why := outside.why_left_out(metric.name):
                check.warn(f"{metric.name} is unavailable: {why}", "dialect")
        served = tuple(metric for metric in style.fields if metric.field or metric.event)
        make = partial(Rdc, served, style.gpu_indexes)
    needed = make().fields() if check.fields is not None else {}
    watched = set(check.fields or ())
    # A `dcgm` source gives some fields under DCGM's names, in lower case.
    unwatched = [name for ours, name in needed.items() if not {ours, name.lower()} & watched]
    if unwatched:
        check.warn(f"no source watches {', '.join(unwatched)}", "dialect")
    return make


def has_rules(check: Check) -> bool:
    """Return whether any rule stands before the sink that is being checked."""
    return any(isinstance(claim, tuple) and "rule" in claim[:1] for claim in check.claimed)


def _choose_dcgm(style: DcgmStyle, check: Check) -> Callable[[], Dialect]:
    """Read the counters for the `dcgm` dialect, or report why that cannot be done."""
    key = "rows" if style.rows else "counters"
    try:
        if style.rows:
            rows, skipped = counters.parse("\n".join(style.rows))
        else:
            rows, skipped = counters.read(style.counters)
    except ValueError as error:
        check.error(str(error), "dcgm", key)
        return Native
    for why in skipped:
        check.warn(why, "dcgm", key)
    # With no rule to raise an alert, every GPU would be called healthy.
    is_judged = ("rule", "gpu_lost") in check.claimed or check.is_partitioned
    if not is_judged and any(row.source == counters.HEALTH_STATUS for row in rows):
        check.warn(f"{counters.HEALTH_STATUS} is not served: it needs `health`", "dcgm", key)
        rows = tuple(row for row in rows if row.source != counters.HEALTH_STATUS)
    windows = {
        counters.XID_COUNT: style.xid_window,
        counters.CLOCK_EVENTS_COUNT: style.clock_events_window,
    }
    label_style = style.hostname_label, style.old_namespace, style.replace_blanks, style.devices
    return partial(Dcgm, rows, Style(*label_style, windows, style.pod_uid))
