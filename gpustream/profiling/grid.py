"""Resamples a series with any spacing onto an even grid, and marks its gaps."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_MOST_POINTS = 1 << 17
_LEAST_LEVELS = 6


class Grid(NamedTuple):
    """This is a series with one value every `step`, scaled so that none is beyond 1 or -1."""

    step: float
    values: Array
    known: Array
    """This is 1 at each point that has a sample nearby, and 0 in a gap."""
    resolution: float
    """This is the smallest change that the sensor can report, on the scale of `values`."""


def on_a_grid(times: Array, values: Array, least: int) -> Grid | None:
    """Resample a series onto an even grid. Return None if fewer than `least` points have data.

    The step is the usual time between samples. It is longer if the sensor updates less often than
    it was read, or if the grid would be too large.
    """
    is_finite = np.isfinite(values)
    times, values = times[is_finite], values[is_finite]
    if len(times) < least:
        return None
    levels = np.unique(values)
    # The distance between a few levels, such as on and off, says nothing about the sensor. So the
    # resolution is taken to be 1 at most.
    resolution = min(float(np.diff(levels).min()), 1.0) if len(levels) > 1 else np.inf
    scale = max(abs(levels[0]), abs(levels[-1])) or 1.0
    values = values / scale
    times, gaps = times - times[0], np.diff(times)
    usual_gap = float(np.median(gaps))
    # Use the mean of the ordinary gaps, because their median is skewed if the spacing is uneven.
    usual_gap = float(gaps[gaps <= 3 * usual_gap].mean())
    # A pause longer than any period that is looked for can be cut short.
    longest_pause = usual_gap * len(gaps) / 2
    if gaps.max() > longest_pause:
        times = np.cumsum([0.0, *gaps.clip(max=longest_pause)])
    refresh = _sensor_refresh_interval(times, values, len(levels), usual_gap)
    # Values that are held for so long are the phases of a job, and not a slow sensor.
    if refresh * least > times[-1]:
        refresh = 0.0
    step = max(usual_gap, refresh, times[-1] / _MOST_POINTS)
    places = np.arange(round(times[-1] / step) + 1) * step
    after = np.searchsorted(times, places).clip(1, len(times) - 1)
    nearest = after - (places - times[after - 1] < times[after] - places)
    known = (np.abs(times[nearest] - places) <= 0.75 * step).astype(float)
    grid_values = values[nearest]
    if times[-1] / _MOST_POINTS > 1.5 * usual_gap:
        # Each point covers several samples, so average them. Picking one would make a fast cycle
        # look like a slow one.
        bins = np.rint(times / step).astype(int)
        grid_values = np.bincount(bins, values, len(places)) / np.bincount(
            bins, None, len(places)
        ).clip(1)
    return Grid(step, grid_values, known, resolution / scale) if known.sum() >= least else None


def _sensor_refresh_interval(times: Array, values: Array, levels: int, usual_gap: float) -> float:
    """Return the time between a sensor's updates, if it is read more often than that, or else 0.

    Such a sensor's values form a staircase of even steps, which would be mistaken for a cycle.
    """
    holds = np.diff(times[1:][values[1:] != values[:-1]])
    if levels < _LEAST_LEVELS or len(holds) < _LEAST_LEVELS:
        return 0.0
    short = float(np.quantile(holds, 0.2))
    single = holds[np.abs(holds - short) <= max(1.1 * usual_gap, 0.2 * short)]
    # A load that switches up and down at even intervals also holds each value for the same time.
    # Unlike a sensor, it changes direction at every step.
    moves = np.sign(np.diff(values)[values[1:] != values[:-1]])
    is_alternating = np.mean(moves[1:] != moves[:-1]) > 0.9
    is_sensor = short >= 1.5 * usual_gap and len(single) > len(holds) / 2 and not is_alternating
    return float(single.mean()) if is_sensor else 0.0
