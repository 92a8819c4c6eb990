"""Makes one self-contained HTML file from the evidence about a GPU or an alert."""

import math
import re
import statistics
from collections import defaultdict
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import jinja2

from gpustream import __version__
from gpustream.fields.lookup import described
from gpustream.formats import advice, plot, text
from gpustream.hostlist import natural_key
from gpustream.node import now_us
from gpustream.recorder import returns
from gpustream.recorder.evidence import Evidence
from gpustream.records import Record, Value, is_firing
from gpustream.wording import printable

# Each chart has a field, a title, and the size of its unit.
_CHARTS = (
    ("gpu_util_percent", "Utilisation, %", 1),
    ("memory_util_percent", "Memory activity, %", 1),
    ("power_watts", "Power, W", 1),
    ("temperature_celsius", "Temperature, °C", 1),
    ("memory_temperature_celsius", "Memory temperature, °C", 1),
    ("sm_clock_mhz", "Clock, MHz", 1),
    ("memory_used_bytes", "Memory used, GiB", 2**30),
    ("interconnect_links_up", "Links that are up", 1),
    ("port_active", "Port is active", 1),
    ("port_rate_gbps", "Port rate, Gb/s", 1),
)
_OF_HEALTH = re.compile(
    r"ecc_|sram|remap|retire|repair|inforom_valid|pcie_(replays|link)|aer_"
    r"|interconnect_links|nvlink_.*_errors|port_.*(errors|downs|recoveries|overruns)"
)


class _Chart(NamedTuple):
    title: str
    top: float
    lines: list[tuple[str, str]]
    """Each line has the name of its device, and its path."""


def render(evidence: Evidence) -> str:
    """Return the report as HTML."""
    subject, alert = evidence.subject, evidence.alert
    samples = [record for record in evidence.records if record.kind == "sample"]
    first_us, last_us = (samples[0].time_us, samples[-1].time_us) if samples else (0, 0)
    if samples and alert and evidence.is_recording:
        last_us = max(last_us, alert.time_us)
    seconds = max((last_us - first_us) / 1e6, 1.0)
    is_gpu = subject["entity"] == "gpu"
    before, after = (
        _first_and_last_values(samples) if subject["entity"] in ("gpu", "port") else ({}, {})
    )
    known = (evidence.facts.values if evidence.facts else {}) | after
    endings = {each.values["alert_id"]: each for each in evidence.history if not is_firing(each)}
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.filters |= {"utc": _utc, "subject": text.subject, "what_to_do": advice.what_to_do}
    templates.filters |= {"how_it_ended": advice.how_it_ended, "device": _name}
    return templates.get_template("report.html").render(
        evidence=evidence,
        tags=subject,
        alert=alert,
        known=(alert.values if alert else {}) | known,
        charts=_charts(samples, first_us, seconds),
        period=(first_us, last_us),
        fault_x=plot.WIDTH * (alert.time_us - first_us) / 1e6 / seconds if alert else -1,
        events=[record for record in evidence.records if record.kind == "event"],
        health=[
            (field.description, name, before.get(name, ""), value)
            for name, value in known.items()
            if _OF_HEALTH.search(name) and (field := described(name))
        ],
        is_lost=bool(is_gpu and samples) and _is_lost(samples),
        faults=[(a, endings.get(a.values["alert_id"])) for a in evidence.history if is_firing(a)],
        grounds=returns.grounds(known, evidence.history) if is_gpu else None,
        steps=returns.steps(subject.get("vendor", "")),
        made=(now_us(), __version__),
    )


def _first_and_last_values(samples: list[Record]) -> tuple[dict[str, Value], dict[str, Value]]:
    """Return each field's first and last value. A lost GPU's last samples have none."""
    first = {name: value for each in reversed(samples) for name, value in each.values.items()}
    return first, {name: value for each in samples for name, value in each.values.items()}


def _is_lost(samples: list[Record]) -> bool:
    return next((each.values["up"] for each in reversed(samples) if "up" in each.values), 1) == 0


def _charts(samples: list[Record], first_us: int, seconds: float) -> list[_Chart]:
    charts = []
    for name, title, unit in _CHARTS:
        series: dict[str, list[plot.Point]] = defaultdict(list)
        for sample in samples:
            value, at = sample.values.get(name), (sample.time_us - first_us) / 1e6
            if isinstance(value, int | float):
                series[_name(sample)].append((at, value / unit))
            elif sample.values.get("up") == 0 and _name(sample) in series:
                series[_name(sample)].append((at, math.nan))
        if series:
            values = (value for points in series.values() for _, value in points if value > 1)
            top = plot.round_up(max(values, default=1))
            lines = [
                (device, plot.path(plot.stretches(points, _gap(points)), seconds, top))
                for device, points in series.items()
            ]
            charts.append(_Chart(title, top, sorted(lines, key=lambda line: natural_key(line[0]))))
    return charts


def _name(record: Record) -> str:
    """Return the name of a record's device, without its host."""
    return text.subject(record.tags).partition(f"{record.tags['host']} ")[2]


def _gap(points: list[plot.Point]) -> float:
    """Return the longest pause across which a line is still drawn."""
    return 3 * statistics.median([b[0] - a[0] for a, b in pairwise(points)] or [1]) + 1


def _utc(time_us: int) -> str:
    return datetime.fromtimestamp(time_us // 1_000_000, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
