"""`gpustream profile`: each GPU's cycle and use, over a whole recording."""

from array import array
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from gpustream.cli.history import History
from gpustream.cli.output import print_json, print_table
from gpustream.cli.usage import note
from gpustream.errors import GpustreamError, describe
from gpustream.fields import lookup, outside
from gpustream.formats import text
from gpustream.formats.text import sparkline
from gpustream.profiling.cycles import Cycle, find_cycle
from gpustream.profiling.grid import Array
from gpustream.profiling.summary import cycle_values
from gpustream.records import Record, Series, Value
from gpustream.units import format_size
from gpustream.wording import printable

_CHOICES = (
    *("memory_util_percent", "gpu_util_percent", "graphics_active_percent", "power_watts"),
    *("sm_active_percent", "dram_active_percent", "tensor_active_percent"),
)
# MIG instances have only the second, and so do many logs of `dcgmi dmon`.
_USES = "gpu_util_percent", "graphics_active_percent"
_MEMORY = "memory_used_bytes"
_MOST_TIE_BREAK_SECONDS = 0.001
_SPARK_WIDTH = 32
_MOST_PLOTS = 32


@dataclass
class _Trace:
    times: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def sort(self) -> None:
        """Files may have been joined in any order, and may overlap."""
        times, places = np.unique(self.times, return_index=True)
        self.times = array("d", _spread_over_their_seconds(times))
        self.values = array("d", np.array(self.values)[places])

    def mean(self) -> float:
        """By time. A value stands for the time before it, up to three usual gaps."""
        gaps = np.diff(self.times)
        if not len(gaps):
            return self.values[0]
        return float(np.average(self.values[1:], weights=np.minimum(gaps, 3 * np.median(gaps))))


def _spread_over_their_seconds(times: Array) -> Array:
    """Give even times to the samples that a log stamped with the same whole second.

    The reader of a log sets those a microsecond apart, which would pass for the pace of sampling.
    """
    seconds, firsts, counts = np.unique(np.floor(times), return_index=True, return_counts=True)
    starts, sizes = np.repeat(seconds, counts), np.repeat(counts, counts)
    if not np.all(times - starts < _MOST_TIE_BREAK_SECONDS):
        return times
    spread: Array = starts + (np.arange(len(times)) - np.repeat(firsts, counts)) / sizes
    return spread


class _Profile(NamedTuple):
    record: Record
    field: str
    trace: _Trace
    cycle: Cycle


def show(history: History, chosen: str | None, plot: Path | None, as_json: bool) -> None:
    chosen = chosen and lookup.canonical(chosen)
    if (
        chosen
        and lookup.value_type(chosen) not in (int, float)
        and not outside.may_be_dcgms(chosen)
    ):
        why = (
            "it is text"
            if lookup.value_type(chosen)
            else f"unknown field; {lookup.suggestion(chosen)}"
        )
        raise click.BadParameter(why, param_hint="--field")
    if plot and not find_spec("matplotlib"):
        raise click.UsageError("--plot needs matplotlib: pip install 'gpustream[plot]'")
    choices = (chosen,) if chosen else _CHOICES
    fields = tuple(dict.fromkeys((*choices, *_USES, _MEMORY)))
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
    profiles = [_profile(*device, choices) for device in devices.values()]
    profiles.sort(
        key=lambda one: (one.record.tags["host"], one.record.tags.get("index", "").zfill(6))
    )
    if not any(one.trace.values for one in profiles):
        advice = ", or name a CSV log's columns with --columns" if history.file else ""
        wanted = chosen or "a GPU's use or power"
        raise GpustreamError(f"no sample has {wanted}; choose another --field{advice}")
    if as_json:
        print_json(one.record for one in profiles)
    else:
        headings = "GPU", "CYCLE", "USE", "PEAK", "MEMORY", "FIELD", "OVER TIME"
        print_table(headings, map(_row, profiles))
    if plot:
        _draw([one for one in profiles if one.trace.values], plot)
    history.require_nothing_lost()


def _profile(last: Record, traces: dict[str, _Trace], choices: tuple[str, ...]) -> _Profile:
    for trace in traces.values():
        trace.sort()
    name = next((name for name in choices if traces[name].values), choices[0])
    use_name = next((name for name in _USES if traces[name].values), _USES[0])
    # Some GPUs always report their memory as idle, which would hide the cycle of a busy one.
    is_blind = name == "memory_util_percent" and not any(traces[name].values)
    if is_blind and use_name in choices and any(traces[use_name].values):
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


def _verdict(cycle: Cycle) -> str:
    if cycle.period is None:
        return cycle.verdict.replace("_", " ")
    return (
        f"every {cycle.period:.{3 if cycle.period < 1000 else 6}g}s (strength {cycle.strength:.2f})"
    )


def _row(profile: _Profile) -> list[str]:
    values = profile.record.values
    name = next((name for name in _USES if f"{name}_mean" in values), None)
    use = [f"{values[f'{name}_{figure}']:.0f}%" if name else "-" for figure in ("mean", "max")]
    memory = format_size(float(values[n])) if (n := f"{_MEMORY}_max") in values else "-"
    field = str(values.get("cycle_field", "-"))
    if len(own := profile.trace.values) > 1 and min(own) == max(own):
        field += f" (always {own[0]:g})"
    where = text.subject(profile.record.tags)
    return [where, _verdict(profile.cycle), *use, memory, field, _sparkline(profile.trace)]


def _sparkline(trace: _Trace) -> str:
    """Means, from 0 to the highest. A gap is blank."""
    if not trace.values:
        return ""
    width = min(_SPARK_WIDTH, len(trace.values))
    counts, edges = np.histogram(trace.times, width)
    sums = np.histogram(trace.times, edges, weights=trace.values)[0]
    means = sums / counts.clip(1)
    shown = (float(mean) if count else None for mean, count in zip(means, counts, strict=True))
    return sparkline(shown, min(0.0, means.min()), max(0.0, means.max()))


def _draw(profiles: list[_Profile], path: Path) -> None:
    from matplotlib.figure import Figure

    if len(profiles) > _MOST_PLOTS:
        note(f"drawing the first {_MOST_PLOTS} GPUs; choose with --gpu")
    profiles = profiles[:_MOST_PLOTS]
    figure = Figure(figsize=(10, 0.6 + 1.9 * len(profiles)), layout="constrained")
    rows = figure.subplots(len(profiles), sharex=True, squeeze=False)[:, 0]
    start = min(one.trace.times[0] for one in profiles)
    for axes, one in zip(rows, profiles, strict=True):
        times, values = np.array(one.trace.times) - start, np.array(one.trace.values)
        gaps = np.diff(times)
        breaks = np.flatnonzero(gaps > 5 * (np.median(gaps) if len(gaps) else 0)) + 1
        axes.plot(
            np.insert(times, breaks, np.nan), np.insert(values, breaks, np.nan), linewidth=0.8
        )
        title = printable(f"{text.subject(one.record.tags)}: {_verdict(one.cycle)}")
        axes.set_title(title, loc="left", fontsize=10, parse_math=False)
        axes.set_ylabel(one.field, fontsize=8)
    rows[-1].set_xlabel("seconds")
    try:
        figure.savefig(path)
    except OSError as error:
        raise GpustreamError(f"--plot: {describe(error)}") from None
    except ValueError as error:  # a format that matplotlib lacks
        raise GpustreamError(f"--plot: {error}") from None
