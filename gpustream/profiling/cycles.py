"""Decides whether a series repeats, and finds its period.

`find_cycle` works in these steps:

1. It resamples the series onto an even grid (see `grid`), and subtracts the straight-line trend.
2. It looks for a lag at which the autocorrelation has a clear peak. That finds a cycle of any
   shape, if it is strong.
3. If there is none, it looks for a sinusoid that correlated noise cannot explain. That finds a
   faint cycle.
4. If there is still none, and the series is mostly one change of level, it subtracts that change
   and repeats step 2.

Gaps are zeros in every array here, and `known` is the mask that marks them. Lags and periods are in
steps of the grid, until `find_cycle` returns.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from gpustream.profiling.grid import Array, Grid, on_a_grid

LEAST_SAMPLES = 24
# A period must be at least four samples, and fit three times into the series. Both limits have a
# margin for cycles whose length varies.
_SHORTEST_PERIOD, _FEWEST_CYCLES = 3.7, 2.7
# The autocorrelation is computed at this many lags for each step of the grid.
_LAGS_PER_STEP = 4
# These are the thresholds of the likelihood-ratio test, for a sinusoid alone and for one with its
# second harmonic. Each is twice the log of the ratio, for a series of 120 samples.
_LEAST_GAINS = 24.5, 29.0
# These are the models of noise that a sinusoid is tested against. Each is a pair of autoregressive
# coefficients. The second is 0 for noise that is smoothed once, and more for noise that is smoothed
# twice, as a temperature is.
_NOISE_MODELS = np.array(
    [(first, 0.0) for first in (0.0, 0.2, 0.4, 0.55, 0.7, 0.85, 1.0)]
    + [(0.6, 0.4), (0.75, 0.7), (0.9, 0.3), (0.9, 0.6), (0.9, 0.9)]
)


class CycleFinding(NamedTuple):
    """This is the result of a search for a cycle. Only `cyclic` has a period and a strength."""

    verdict: Literal["cyclic", "no_cycle", "too_little_data"]
    period: float | None = None
    """This is the length of one cycle, in the same unit as the samples' times."""
    strength: float | None = None
    """This says how closely the series resembles itself one period later, from 0 to 1."""


def find_cycle(times: Sequence[float] | Array, values: Sequence[float] | Array) -> CycleFinding:
    """Return whether these values repeat, and with what period. The times must be increasing."""
    grid = on_a_grid(np.asarray(times, float), np.asarray(values, float), LEAST_SAMPLES)
    if grid is None:
        return CycleFinding("too_little_data")
    residual = _without_trend(grid)
    # Variation within the sensor's resolution is no cycle. If the values drift, the limit is
    # higher, because rounding turns a slow drift into a sawtooth that is one step high.
    drifts = np.ptp(grid.values) > 3 * grid.resolution
    if (
        math.sqrt(residual @ residual / grid.known.sum())
        < (1.0 if drifts else 0.35) * grid.resolution
    ):
        return CycleFinding("no_cycle")
    correlation = _autocorrelation(residual, grid.known)
    count = grid.known.sum()
    lag = _repeating_lag(correlation, len(residual), count) or _sinusoid_period(
        residual, grid.known
    )
    if not lag and (level := _without_step(grid, float(residual @ residual))) is not None:
        correlation = _autocorrelation(level, grid.known)
        lag = _repeating_lag(correlation, len(residual), count)
    # A few bursts can fit a sinusoid by chance, but the series then hardly resembles itself.
    if not lag or (strength := _peak_near(correlation, lag, 0.1)) < 0.2:
        return CycleFinding("no_cycle")
    return CycleFinding("cyclic", float(lag * grid.step), min(strength, 1.0))


def _without_trend(grid: Grid) -> Array:
    """Return the values minus the straight line that fits them best."""
    known, place = grid.known, np.arange(len(grid.values), dtype=float)
    place = (place - place @ known / known.sum()) * known
    level = (grid.values - grid.values @ known / known.sum()) * known
    residual: Array = level - place * (place @ level) / (place @ place)
    return residual


def _without_step(grid: Grid, energy: float) -> Array | None:
    """Return the values minus their largest change of level, such as the start of a job.

    Return None unless that change explains most of `energy`, the sum of squares around the trend,
    and what is left is more than the sensor's resolution.
    """
    known, count = grid.known, grid.known.sum()
    level = (grid.values - grid.values @ known / count) * known
    before, sums = np.cumsum(known), np.cumsum(level)
    place = int((sums**2 / (before * (count - before)).clip(1)).argmax())
    is_before = np.arange(len(level)) <= place
    means = sums[place] / max(before[place], 1), -sums[place] / max(count - before[place], 1)
    residual: Array = (level - np.where(is_before, *means)) * known
    return (
        residual
        if count * (0.7 * grid.resolution) ** 2 < residual @ residual < 0.4 * energy
        else None
    )


def _autocorrelation(residual: Array, known: Array) -> Array:
    """Return how closely the series resembles itself at each lag, from -1 to 1.

    The value at a lag is twice the product of the overlapping parts, divided by their sum of
    squares. There are `_LAGS_PER_STEP` values for each step of the grid.
    """
    size = 1 << (2 * len(residual) - 1).bit_length()
    spectrum, squares, mask = np.fft.rfft([residual, residual**2, known], size)
    spectra = np.array([2 * np.abs(spectrum) ** 2, 2 * (squares * mask.conj()).real])
    spectra[:, -1] /= 2  # The finer grid would count the Nyquist frequency twice.
    product, energy = np.fft.irfft(spectra, size * _LAGS_PER_STEP)[
        :, : len(residual) * _LAGS_PER_STEP * 4 // 5
    ]
    # Where gaps leave little overlap, a high correlation means little, so the divisor has a floor.
    correlation: Array = product / np.maximum(energy, 0.15 * energy[0])
    return correlation


def _peak_near(correlation: Array, lag: float, slack: float) -> float:
    """Return the highest correlation near this lag. `slack` is a fraction of the lag."""
    first, last = (round(lag * _LAGS_PER_STEP * share) for share in (1 - slack, 1 + slack))
    return float(correlation[first : last + 1].max(initial=-1.0))


def _repeating_lag(correlation: Array, length: int, count: float) -> float | None:
    """Return the shortest lag at which the autocorrelation has a convincing peak, if there is any.

    `length` is the number of points on the grid, and `count` is how many of them have data.
    """
    candidates = correlation[: int(length / _FEWEST_CYCLES * _LAGS_PER_STEP) + 2]
    lows = np.minimum.accumulate(candidates)
    is_peak = (
        (candidates[1:-1] > candidates[:-2])
        & (candidates[1:-1] >= candidates[2:])
        & (lows[1:-1] < 0)
    )
    if not len(peaks := np.flatnonzero(is_peak) + 1):
        return None
    first = peaks[
        candidates[peaks] >= min(0.65 * candidates[peaks].max(), candidates[peaks].max())
    ][0]
    near = peaks[(peaks >= first) & (peaks <= 1.35 * first)]
    best = near[candidates[near].argmax()]
    lag, height = best / _LAGS_PER_STEP, candidates[best]
    # With fewer samples or cycles, a peak is likelier to be chance, so it must be higher.
    strictness = max(0.5, min(math.sqrt(120 / count), 1.8), min(math.sqrt(12 * lag / count), 1.0))
    if (
        lag < _SHORTEST_PERIOD
        or height < 0.5 * strictness
        or height - lows[best] < 0.85 * min(strictness, 1.5)
    ):
        return None
    # Two similar bursts are not yet a cycle, so there must be a peak at twice the lag too.
    return float(lag) if _peak_near(correlation, 2 * lag, 0.12) > 0.2 * height else None


def _sinusoid_period(residual: Array, known: Array) -> float | None:
    """Return the period of a sinusoid that fits far better than noise alone, if there is one."""
    pairs = known[2:] * known[1:-1] * known[:-2]
    if pairs.sum() < LEAST_SAMPLES / 2:
        return None
    count, size = pairs.sum(), 1 << (6 * len(residual) - 1).bit_length()
    # Each row subtracts shares of the two previous values, which whitens one model's noise.
    near, far = _NOISE_MODELS.sum(axis=1)[:, None], _NOISE_MODELS.prod(axis=1)[:, None]
    whitened = (residual[2:] - near * residual[1:-1] + far * residual[:-2]) * pairs
    whitened -= whitened.sum(axis=1, keepdims=True) / count * pairs
    if not (total := (whitened**2).sum(axis=1)).min():
        return None
    first, last = math.ceil(size * _FEWEST_CYCLES / len(residual)), int(size / _SHORTEST_PERIOD)
    power = 2 / count * np.abs(np.fft.rfft(whitened, size)) ** 2
    bins = np.arange(first, last + 1)
    alone = power[:, bins]
    # A cycle with sharp edges has much of its power in the second harmonic. That harmonic counts
    # for no more than the fundamental.
    overtone = np.minimum(power[:, np.minimum(2 * bins, size - 2 * bins)], alone)
    for explained, least_gain in ((alone, _LEAST_GAINS[0]), (alone + overtone, _LEAST_GAINS[1])):
        left = (total[:, None] - explained).min(axis=0)
        best = int(left.argmin())
        gain = count * math.log(total.min() / max(left[best], 1e-9 * total.min()))
        # A best fit at the lowest frequency is only the flank of something slower, so it is
        # rejected.
        if (
            best
            and alone[0, best] > 0.02 * total[0]
            and gain > least_gain + 2 * math.log(count / 120)
        ):
            return size / (first + best)
    return None
