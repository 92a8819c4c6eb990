"""Turns a series of points into an SVG path, for the charts of pages and reports."""

import math
from collections.abc import Iterable
from itertools import groupby

WIDTH, HEIGHT = 600, 100
"""The paths are drawn in a box of this size, which a page stretches."""

Point = tuple[float, float]
"""This is the seconds since the chart's start, and a value. An unknown value is NaN."""


def stretches(points: list[Point], gap: float) -> list[list[Point]]:
    """Split a series at each value that is unknown, and at each pause longer than `gap`."""
    found: list[list[Point]] = []
    for is_unknown, run in groupby(points, lambda point: math.isnan(point[1])):
        last_seconds = -math.inf
        for point in () if is_unknown else run:
            if point[0] - last_seconds > gap:
                found.append([])
            found[-1].append(point)
            last_seconds = point[0]
    return found


def path(lines: Iterable[list[Point]], seconds: float, top: float) -> str:
    """Return the path of these lines, in a chart that spans this long and reaches up to `top`."""

    def place(point: Point) -> str:
        return f"{point[0] / seconds * WIDTH:.1f} {HEIGHT * (1 - point[1] / top):.1f}"

    # The last step has no length. It makes a line of one point show as a dot.
    return "".join(f"M{' '.join(map(place, line))}h0" for line in lines)


def round_up(value: float) -> float:
    """Return a round number for the top of an axis."""
    step = 10 ** math.floor(math.log10(value)) / 2
    return float(math.ceil(value / step) * step)
