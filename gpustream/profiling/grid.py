"""Puts samples of any spacing on an even grid, with their gaps marked."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_MOST_POINTS = 1 << 17
_LEAST_LEVELS = 6


class Grid(NamedTuple):
    step: float
    values: Array
    known: Array
    """1 where there was a sample nearby, else 0."""
    resolution: float
    """The least change that the sensor can tell."""


def on_a_grid(times: Array, values: Array, least: int) -> Grid | None:
    """None if that leaves fewer than `least` points."""
    is_finite = np.isfinite(values)
    times, values = times[is_finite], values[is_finite]
    if len(times) < least:
        return None
    levels = np.unique(values)
    resolution = float(np.diff(levels).min()) if len(levels) > 1 else np.inf
    # Two or three levels, as of on and off, tell nothing of the sensor.
    resolution = min(resolution, 1.0) if len(levels) > 1 else np.inf
    values = values / (scale := max(abs(levels[0]), abs(levels[-1])) or 1.0)
    times, gaps = times - times[0], np.diff(times)
    usual = float(np.median(gaps))
    # The mean of the ordinary gaps, since their median is skewed where the spacing is uneven.
    usual = float(gaps[gaps <= 3 * usual].mean())
    # A pause longer than any period that is looked for can be cut short.
    times = (
        np.cumsum([0.0, *gaps.clip(max=usual * len(gaps) / 2)])
        if gaps.max() > usual * len(gaps) / 2
        else times
    )
    refresh = _refresh(times, values, len(levels), usual)
    # Steps as long as that are the phases of a job.
    refresh = refresh if refresh * least <= times[-1] else 0.0
    step = max(usual, refresh, times[-1] / _MOST_POINTS)
    places = np.arange(round(times[-1] / step) + 1) * step
    after = np.searchsorted(times, places).clip(1, len(times) - 1)
    nearest = after - (places - times[after - 1] < times[after] - places)
    known = (np.abs(times[nearest] - places) <= 0.75 * step).astype(float)
    own = values[nearest]
    if times[-1] / _MOST_POINTS > 1.5 * usual:  # means, or a quick cycle would pass for a slow one
        bins = np.rint(times / step).astype(int)
        own = np.bincount(bins, values, len(places)) / np.bincount(bins, None, len(places)).clip(1)
    return Grid(step, own, known, resolution / scale) if known.sum() >= least else None


def _refresh(times: Array, values: Array, levels: int, usual: float) -> float:
    """How often a sensor that is read more often than it changes has a new value; else 0."""
    holds = np.diff(times[1:][values[1:] != values[:-1]])
    if levels < _LEAST_LEVELS or len(holds) < _LEAST_LEVELS:
        return 0.0
    short = float(np.quantile(holds, 0.2))
    single = holds[np.abs(holds - short) <= max(1.1 * usual, 0.2 * short)]
    # A load that goes up and down at even times changes direction at each step.
    moves = np.sign(np.diff(values)[values[1:] != values[:-1]])
    is_seesaw = np.mean(moves[1:] != moves[:-1]) > 0.9
    is_sensor = short >= 1.5 * usual and len(single) > len(holds) / 2 and not is_seesaw
    return float(single.mean()) if is_sensor else 0.0
