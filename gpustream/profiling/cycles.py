"""Whether a series repeats, and with what period.

The first test looks for a lag at which the series resembles itself, which finds any shape. The
second looks for a sinusoid that wandering noise cannot explain, which finds a faint cycle.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from gpustream.profiling.grid import Array, Grid, on_a_grid

LEAST_SAMPLES = 24
# Four samples, and a third of the span, with a margin for cycles that vary.
_SHORTEST, _FEWEST_CYCLES = 3.7, 2.7
_FINENESS = 4
# Twice the log of how much likelier 120 samples are with one sinusoid, and with two.
_LEAST_GAINS = 24.5, 29.0
# Noise that remembers this much of its past, once or, like heat, twice over.
_MEMORIES = np.array(
    [(first, 0.0) for first in (0.0, 0.2, 0.4, 0.55, 0.7, 0.85, 1.0)]
    + [(0.6, 0.4), (0.75, 0.7), (0.9, 0.3), (0.9, 0.6), (0.9, 0.9)]
)


class Cycle(NamedTuple):
    verdict: Literal["cyclic", "no_cycle", "too_little_data"]
    period: float | None = None
    """In the unit of the times."""
    strength: float | None = None
    """From 0 to 1: how much the series resembles itself a period later."""


def find_cycle(times: Sequence[float] | Array, values: Sequence[float] | Array) -> Cycle:
    """The times must rise."""
    grid = on_a_grid(np.asarray(times, float), np.asarray(values, float), LEAST_SAMPLES)
    if grid is None:
        return Cycle("too_little_data")
    rest = _without_trend(grid)
    # A slow drift in whole numbers is a sawtooth of one step.
    drifts = np.ptp(grid.values) > 3 * grid.resolution
    if math.sqrt(rest @ rest / grid.known.sum()) < (1.0 if drifts else 0.35) * grid.resolution:
        return Cycle("no_cycle")
    likeness, count = _likeness(rest, grid.known), grid.known.sum()
    lag = _repeating_lag(likeness, len(rest), count) or _hidden_period(rest, grid.known)
    if not lag and (level := _without_step(grid, float(rest @ rest))) is not None:
        likeness = _likeness(level, grid.known)
        lag = _repeating_lag(likeness, len(rest), count)
    # A few bursts can fit a sinusoid by chance, but are then hardly alike.
    if not lag or (strength := _highest(likeness, lag, 0.1)) < 0.2:
        return Cycle("no_cycle")
    return Cycle("cyclic", float(lag * grid.step), min(strength, 1.0))


def _without_trend(grid: Grid) -> Array:
    known, place = grid.known, np.arange(len(grid.values), dtype=float)
    place = (place - place @ known / known.sum()) * known
    level = (grid.values - grid.values @ known / known.sum()) * known
    rest: Array = level - place * (place @ level) / (place @ place)
    return rest


def _without_step(grid: Grid, energy: float) -> Array | None:
    """If one change of level, as at a job's start, is most of what there is."""
    known, count = grid.known, grid.known.sum()
    level = (grid.values - grid.values @ known / count) * known
    before, sums = np.cumsum(known), np.cumsum(level)
    place = int((sums**2 / (before * (count - before)).clip(1)).argmax())
    is_before = np.arange(len(level)) <= place
    means = sums[place] / max(before[place], 1), -sums[place] / max(count - before[place], 1)
    rest: Array = (level - np.where(is_before, *means)) * known
    return rest if count * (0.7 * grid.resolution) ** 2 < rest @ rest < 0.4 * energy else None


def _likeness(rest: Array, known: Array) -> Array:
    """At each fraction of a lag, twice the product of the overlapping parts over their energy."""
    size = 1 << (2 * len(rest) - 1).bit_length()
    own, squares, mask = np.fft.rfft([rest, rest**2, known], size)
    spectra = np.array([2 * np.abs(own) ** 2, 2 * (squares * mask.conj()).real])
    spectra[:, -1] /= 2  # which the finer grid would count twice
    product, energy = np.fft.irfft(spectra, size * _FINENESS)[:, : len(rest) * _FINENESS * 4 // 5]
    # Where gaps leave little overlap, a likeness means little.
    likeness: Array = product / np.maximum(energy, 0.15 * energy[0])
    return likeness


def _highest(likeness: Array, lag: float, slack: float) -> float:
    first, last = (round(lag * _FINENESS * share) for share in (1 - slack, 1 + slack))
    return float(likeness[first : last + 1].max(initial=-1.0))


def _repeating_lag(likeness: Array, length: int, count: float) -> float | None:
    own = likeness[: int(length / _FEWEST_CYCLES * _FINENESS) + 2]
    lows = np.minimum.accumulate(own)
    is_peak = (own[1:-1] > own[:-2]) & (own[1:-1] >= own[2:]) & (lows[1:-1] < 0)
    if not len(peaks := np.flatnonzero(is_peak) + 1):
        return None
    first = peaks[own[peaks] >= min(0.65 * own[peaks].max(), own[peaks].max())][0]
    near = peaks[(peaks >= first) & (peaks <= 1.35 * first)]
    best = near[own[near].argmax()]
    lag, height = best / _FINENESS, own[best]
    # The fewer the samples or cycles, the likelier is a likeness by chance.
    ease = max(0.5, min(math.sqrt(120 / count), 1.8), min(math.sqrt(12 * lag / count), 1.0))
    if lag < _SHORTEST or height < 0.5 * ease or height - lows[best] < 0.85 * min(ease, 1.5):
        return None
    # Two bursts alike are not yet a cycle.
    return float(lag) if _highest(likeness, 2 * lag, 0.12) > 0.2 * height else None


def _hidden_period(rest: Array, known: Array) -> float | None:
    pairs = known[2:] * known[1:-1] * known[:-2]
    if pairs.sum() < LEAST_SAMPLES / 2:
        return None
    count, size = pairs.sum(), 1 << (6 * len(rest) - 1).bit_length()
    # Each row has had shares of the values before taken out, which whitens noise of that memory.
    near, far = _MEMORIES.sum(axis=1)[:, None], _MEMORIES.prod(axis=1)[:, None]
    whitened = (rest[2:] - near * rest[1:-1] + far * rest[:-2]) * pairs
    whitened -= whitened.sum(axis=1, keepdims=True) / count * pairs
    if not (total := (whitened**2).sum(axis=1)).min():
        return None
    first, last = math.ceil(size * _FEWEST_CYCLES / len(rest)), int(size / _SHORTEST)
    power = 2 / count * np.abs(np.fft.rfft(whitened, size)) ** 2
    bins = np.arange(first, last + 1)
    alone = power[:, bins]
    # A sharp edge puts much into the second harmonic. It must not be the stronger of the two.
    overtone = np.minimum(power[:, np.minimum(2 * bins, size - 2 * bins)], alone)
    for explained, least_gain in ((alone, _LEAST_GAINS[0]), (alone + overtone, _LEAST_GAINS[1])):
        left = (total[:, None] - explained).min(axis=0)
        best = int(left.argmin())
        gain = count * math.log(total.min() / max(left[best], 1e-9 * total.min()))
        # At the edge of the band, it is the flank of something slower.
        if (
            best
            and alone[0, best] > 0.02 * total[0]
            and gain > least_gain + 2 * math.log(count / 120)
        ):
            return size / (first + best)
    return None
