"""Works out the lines of the charts that show the last hour of some GPUs."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpustream.formats import plot
from gpustream.records import Record
from gpustream.server.hosts import Gpu
from gpustream.server.readings import KEPT_SECONDS, Reading

MOST_LINES = 8
"""With more GPUs than this, a chart shows their mean, and the band from the least to the most."""
_BAND_SECONDS = 60
_MOST_MARKS = 40
# Each chart has a title, the attribute of a reading that it shows, a unit, and the least top.
_CHARTS = (
    ("Utilisation", "util_percent", "%", 100),
    ("Power", "watts", " W", 100),
    ("Temperature", "celsius", " °C", 100),
    ("Memory used", "memory_gib", " GiB", 1),
    ("Memory activity", "memory_util_percent", "%", 100),
    ("Clock", "clock_mhz", " MHz", 1000),
)


class Track(NamedTuple):
    """These are one GPU's readings."""

    gpu: Gpu
    readings: list[Reading]
    interval: float
    """Its heartbeats are this many seconds apart."""


class Line(NamedTuple):
    """This is one line of a chart, as an SVG path."""

    path: str
    tags: dict[str, str] | None
    """These are the GPU's tags, or None for the mean of many."""


class Chart(NamedTuple):
    """This is one figure over the last hour."""

    title: str
    unit: str
    top: float
    lines: list[Line]
    band: str
    mean: float
    highest: float


class Mark(NamedTuple):
    """This is a fault on the charts' time axis."""

    percent: float
    record: Record


class Charts(NamedTuple):
    """These are the charts that have any data, with the faults that all of them mark."""

    charts: list[Chart]
    marks: list[Mark]
    legend: list[dict[str, str]]


def draw(tracks: Sequence[Track], faults: Iterable[Record]) -> Charts:
    """Return the charts of these GPUs."""
    start = time.time() - KEPT_SECONDS
    charts = [chart for each in _CHARTS if (chart := _chart(tracks, start, *each))]
    marks = {}
    for record in sorted(faults, key=lambda record: record.rank):
        if 0 <= (percent := (record.time_us / 1e6 - start) / KEPT_SECONDS * 100) <= 101:
            # Of the faults at one place, the worst is shown.
            marks[round(percent / 100 * _MOST_MARKS)] = Mark(round(min(percent, 100), 2), record)
    legend = [track.gpu.tags for track in tracks] if 1 < len(tracks) <= MOST_LINES else []
    return Charts(charts, sorted(marks.values(), key=lambda mark: mark.percent), legend)


def _chart(
    tracks: Sequence[Track], start: float, title: str, name: str, unit: str, least_top: float
) -> Chart | None:
    position = Reading._fields.index(name)
    series = [[(each.seconds - start, each[position]) for each in t.readings] for t in tracks]
    if not (values := [value for points in series for _, value in points if not math.isnan(value)]):
        return None
    limits = {
        "watts": (track.gpu.power_limit_watts or 0 for track in tracks),
        "memory_gib": ((track.gpu.memory_total_bytes or 0) / 2**30 for track in tracks),
    }
    top = plot.round_up(max(least_top, max(values), *limits.get(name, ())))
    # A line is broken where a heartbeat is missing, so that it shows nothing that was not seen.
    gap = 2.5 * max(30.0, *(track.interval for track in tracks))
    lines, band = [], ""
    if len(tracks) <= MOST_LINES:
        for track, points in zip(tracks, series, strict=True):
            lines.append(
                Line(plot.path(plot.stretches(points, gap), KEPT_SECONDS, top), track.gpu.tags)
            )
    else:
        by_time, gap = _by_minute(series), max(gap, 1.5 * _BAND_SECONDS)
        means = [(seconds, sum(each) / len(each)) for seconds, each in by_time.items()]
        lines.append(
            Line(plot.path(stretches := plot.stretches(means, gap), KEPT_SECONDS, top), None)
        )
        outlines = (
            [(seconds, max(by_time[seconds])) for seconds, _ in stretch]
            + [(seconds, min(by_time[seconds])) for seconds, _ in reversed(stretch)]
            for stretch in stretches
        )
        band = plot.path(outlines, KEPT_SECONDS, top)
    return Chart(title, unit, top, lines, band, sum(values) / len(values), max(values))


def _by_minute(series: Iterable[list[plot.Point]]) -> dict[float, list[float]]:
    """Return the known values of all the series for each minute, by its end and in order."""
    by_time = defaultdict(list)
    for points in series:
        for seconds, value in points:
            if not math.isnan(value):
                by_time[float(math.ceil(seconds / _BAND_SECONDS) * _BAND_SECONDS)].append(value)
    return dict(sorted(by_time.items()))
