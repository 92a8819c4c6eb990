"""Implements `gpustream profile`, which finds each GPU's cycle and utilisation in past samples."""

from array import array
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from gpustream.cli.history import HistoryQuery
from gpustream.cli.output import print_json, print_table
from gpustream.cli.usage import note
from gpustream.errors import GpustreamError, describe
from gpustream.fields import lookup, outside
from gpustream.formats import text
from gpustream.formats.text import sparkline
from gpustream.profiling.cycles import CycleFinding, find_cycle
from gpustream.profiling.grid import Array
from gpustream.profiling.summary import cycle_values
from gpustream.records import Record, Series, Value
from gpustream.units import format_size
from gpustream.wording import printable

# Without `--field`, the cycle is looked for in the first of these that a GPU has.
_CYCLE_FIELDS = (
    *("memory_util_percent", "gpu_util_percent", "graphics_active_percent", "power_watts"),
    *("sm_active_percent", "dram_active_percent", "tensor_active_percent"),
)
# These fields give a GPU's utilisation. MIG instances have only the second, and so do many logs of
# `dcgmi dmon`.
_UTILISATION_FIELDS = "gpu_util_percent", "graphics_active_percent"
_MEMORY = "memory_used_bytes"
_MOST_TIE_BREAK_SECONDS = 0.001
_SPARK_WIDTH = 32
_MOST_PLOTS = 32


@dataclass
class _Trace:
    """This holds one field's values on one device, with their times in seconds."""

    times: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def sort(self) -> None:
        """Sort by time and drop repeated times, because joined files may overlap, in any order."""
        times, places = np.unique(self.times, return_index=True)
        self.times = array("d", _spread_over_their_seconds(times))
        self.values = array("d", np.array(self.values)[places])

    def mean(self) -> float:
        """Return the mean, weighted by time.

        Each value covers the interval before it, but at most three times the usual interval, so
        that the value after an outage does not count for the whole outage.
        """
        gaps = np.diff(self.times)
        if not len(gaps):
            return self.values[0]
        return float(np.average(self.values[1:], weights=np.minimum(gaps, 3 * np.median(gaps))))


def _spread_over_their_seconds(times: Array) -> Array:
    """Space evenly the samples that a log stamped with the same whole second.

    The log's reader puts such samples a microsecond apart, which would be mistaken for the interval
    of sampling.
    """
    seconds, firsts, counts = np.unique(np.floor(times), return_index=True, return_counts=True)
    starts, sizes = np.repeat(seconds, counts), np.repeat(counts, counts)
    if not np.all(times - starts < _MOST_TIE_BREAK_SECONDS):
        return times
    spread: Array = starts + (np.arange(len(times)) - np.repeat(firsts, counts)) / sizes
    return spread


class _Profile(NamedTuple):
    """This is the result for one device.

    `record` is what `--json` prints. `field` and `trace` are what the cycle was looked for in.
    """

    record: Record
    field: str
    trace: _Trace
    cycle: CycleFinding


def show(history: HistoryQuery, chosen: str | None, plot: Path | None, as_json: bool) -> None:
    """Print the profile of each device, and plot them if asked. `chosen` is `--field`."""
    chosen = chosen and lookup.canonical(chosen)
    if (
        chosen
        and lookup.value_type(chosen) not in (int, float)
        and not outside.may_be_dcgm_field(chosen)
    ):
        why = (
            "it is text, and a cycle can be found only in numbers"
            if lookup.value_type(chosen)
            else f"unknown field; {lookup.suggestion(chosen)}"
        )
        raise click.BadParameter(why, param_hint="--field")
    if plot and not find_spec("matplotlib"):
        raise click.UsageError("--plot needs matplotlib: pip install 'gpustream[plot]'")
    choices = (chosen,) if chosen else _CYCLE_FIELDS
    fields = tuple(dict.fromkeys((*choices, *_UTILISATION_FIELDS, _MEMORY)))
    devices: dict[Series, tuple[Record, dict[str, _Trace]]] = {}

    def take(sample: Record) -> None:
        known = devices.get(sample.series)
        traces = known[1] if known else {name: _Trace() for name in fields}
        if not known or sample.time_us > known[0].time_us:
            devices[sample.series] = sample, traces
        for name, trace in traces.items():
            if isinstance(value := sample.values.get(name), int | float):
                trace.times.append(sample.time_us / 1e6)
                trace.values.append(value)

    history.read(fields if all(lookup.find(name) for name in fields) else None, take)
    profiles = [_profile_of(*device, choices) for device in devices.values()]
    profiles.sort(
        key=lambda profile: (
            profile.record.tags["host"],
            profile.record.tags.get("index", "").zfill(6),
        )
    )
    if not any(profile.trace.values for profile in profiles):
        advice = ", or name a CSV log's columns with --columns" if history.file else ""
        wanted = chosen or "a GPU's use or power"
        raise GpustreamError(f"no sample has {wanted}; choose another --field{advice}")
    if as_json:
        print_json(profile.record for profile in profiles)
    else:
        headings = "GPU", "CYCLE", "USE", "PEAK", "MEMORY", "FIELD", "OVER TIME"
        print_table(headings, map(_row, profiles))
    if plot:
        _plot([profile for profile in profiles if profile.trace.values], plot)
    history.require_nothing_lost()


def _profile_of(last: Record, traces: dict[str, _Trace], choices: tuple[str, ...]) -> _Profile:
    """Find a device's cycle, in the first of `choices` that it has, and summarise its use.

    `last` is the device's latest sample, whose time and tags the result takes.
    """
    for trace in traces.values():
        trace.sort()
    name = next((name for name in choices if traces[name].values), choices[0])
    use_name = next(
        (name for name in _UTILISATION_FIELDS if traces[name].values), _UTILISATION_FIELDS[0]
    )
    # Some GPUs always report their memory as idle, which would hide the cycle of a busy one.
    is_always_zero = name == "memory_util_percent" and not any(traces[name].values)
    if is_always_zero and use_name in choices and any(traces[use_name].values):
        name = use_name
    trace = traces[name]
    cycle = find_cycle(trace.times, trace.values)
    values: dict[str, Value] = {"cycle_verdict": cycle.verdict}
    if trace.values:
        values |= {"cycle_field": name} | cycle_values(cycle, max(trace.values))
    if (use := traces[use_name]).values:
        values |= {f"{use_name}_mean": round(use.mean(), 2), f"{use_name}_max": max(use.values)}
    if memory := traces[_MEMORY].values:
        values[f"{_MEMORY}_max"] = int(max(memory))
    return _Profile(last.with_values(values), name, trace, cycle)


def _cycle_text(cycle: CycleFinding) -> str:
    if cycle.period is None:
        return cycle.verdict.replace("_", " ")
    digits = 3 if cycle.period < 1000 else 6
    return f"every {cycle.period:.{digits}g}s (strength {cycle.strength:.2f})"


def _row(profile: _Profile) -> list[str]:
    values = profile.record.values
    name = next((name for name in _UTILISATION_FIELDS if f"{name}_mean" in values), None)
    use = [f"{values[f'{name}_{figure}']:.0f}%" if name else "-" for figure in ("mean", "max")]
    peak_memory = values.get(f"{_MEMORY}_max")
    memory = "-" if peak_memory is None else format_size(float(peak_memory))
    field = str(values.get("cycle_field", "-"))
    readings = profile.trace.values
    if len(readings) > 1 and min(readings) == max(readings):
        field += f" (always {readings[0]:g})"
    where = text.subject(profile.record.tags)
    return [where, _cycle_text(profile.cycle), *use, memory, field, _sparkline(profile.trace)]


def _sparkline(trace: _Trace) -> str:
    """Draw the trace's means over equal spans of time, from 0 to the highest. A gap is blank."""
    if not trace.values:
        return ""
    width = min(_SPARK_WIDTH, len(trace.values))
    counts, edges = np.histogram(trace.times, width)
    sums = np.histogram(trace.times, edges, weights=trace.values)[0]
    means = sums / counts.clip(1)
    shown = (float(mean) if count else None for mean, count in zip(means, counts, strict=True))
    return sparkline(shown, min(0.0, means.min()), max(0.0, means.max()))


def _plot(profiles: list[_Profile], path: Path) -> None:
    """Save a plot of each device's field over time, with breaks where samples are missing."""
    from matplotlib.figure import Figure

    if len(profiles) > _MOST_PLOTS:
        note(f"only the first {_MOST_PLOTS} GPUs are plotted; choose others with --gpu")
    profiles = profiles[:_MOST_PLOTS]
    figure = Figure(figsize=(10, 0.6 + 1.9 * len(profiles)), layout="constrained")
    rows = figure.subplots(len(profiles), sharex=True, squeeze=False)[:, 0]
    start = min(profile.trace.times[0] for profile in profiles)
    for axes, profile in zip(rows, profiles, strict=True):
        times, values = np.array(profile.trace.times) - start, np.array(profile.trace.values)
        gaps = np.diff(times)
        breaks = np.flatnonzero(gaps > 5 * (np.median(gaps) if len(gaps) else 0)) + 1
        axes.plot(
            np.insert(times, breaks, np.nan), np.insert(values, breaks, np.nan), linewidth=0.8
        )
        title = printable(f"{text.subject(profile.record.tags)}: {_cycle_text(profile.cycle)}")
        axes.set_title(title, loc="left", fontsize=10, parse_math=False)
        axes.set_ylabel(profile.field, fontsize=8)
    rows[-1].set_xlabel("seconds")
    try:
        figure.savefig(path)
    except OSError as error:
        raise GpustreamError(f"--plot: {describe(error)}") from None
    except ValueError as error:  # Matplotlib does not know the file's format.
        raise GpustreamError(f"--plot: {error}") from None
