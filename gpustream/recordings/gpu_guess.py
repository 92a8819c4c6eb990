"""Guesses which GPU each row belongs to, in a log where no column says.

nvidia-smi lists the GPUs in turn at each poll, so it is enough to know how many there are. The
`gpu_count` option says so. Otherwise the number comes from bursts in the times, from a `count`
column, from the rows between two headers, or from tags that repeat.
"""

from collections import Counter
from itertools import pairwise

from gpustream.recordings.table import Hints
from gpustream.records import Value

Row = tuple[int | None, dict[str, str], dict[str, Value]]
"""A row has a time if the log gives one, and then its tags and its values."""

_LONGEST_WITHIN_A_POLL_US = 250_000
# More rows than this under one header are more likely several polls than that many GPUs.
_MOST_IN_A_LOOP = 16


class GpuIndexGuesser:
    """This works out the number of GPUs from the first rows, and then numbers each row."""

    def __init__(self, rows: list[Row], headers: list[int], hints: Hints) -> None:
        """`headers` has the position in `rows` at which each header came."""
        times = [time_us for time_us, _, _ in rows if time_us is not None]
        burst, self._pause_us = _bursts([after - before for before, after in pairwise(times)])
        stated = next((v["node_gpus"] for _, _, v in rows if "node_gpus" in v), None)
        looped = 0 if times else _rows_per_header(headers)
        self._count = hints.gpu_count or burst or looped or _repeating_tags(rows) or 1
        if not (hints.gpu_count or burst or times) and stated:
            self._count = int(stated)
        if not hints.gpu_count and (self._count > 1 or not (times or stated)):
            whose = f"{self._count} in turn" if self._count > 1 else "one"
            advice = "`gpu_count` (--gpu-count) can say otherwise"
            hints.warn(f"no column names the GPU; taking the rows to be of {whose}; {advice}")
        self._turn = 0
        self._last_us: int | None = None

    def next(self, time_us: int | None, follows_a_header: bool) -> int:
        """Return the next row's GPU index. A header or a long pause restarts the count at 0."""
        gap_us = 0 if time_us is None or self._last_us is None else time_us - self._last_us
        if follows_a_header or 0 < self._pause_us < gap_us:
            self._turn = 0
        index = self._turn % self._count
        self._turn += 1
        self._last_us = time_us
        return index


def _bursts(gaps: list[int]) -> tuple[int, int]:
    """Return the usual number of rows in a burst, and the shortest pause that ends a burst.

    `gaps` are the times between successive rows. Both results are 0 if the rows have no bursts.
    """
    if len(gaps) < 3:
        return 0, 0
    pause_us = sorted(gaps)[-1 - len(gaps) // 25] // 3
    ends = [0, *(place for place, gap in enumerate(gaps, start=1) if gap > pause_us), len(gaps) + 1]
    [(size, times)] = Counter(after - before for before, after in pairwise(ends)).most_common(1)
    is_quick = sorted(gaps)[len(gaps) // 3] <= _LONGEST_WITHIN_A_POLL_US
    is_even = times >= max(2, 0.7 * (len(ends) - 1))
    return (size, pause_us) if size > 1 and is_quick and is_even else (0, 0)


def _rows_per_header(headers: list[int]) -> int:
    """Return the usual number of rows between two headers, or 0 if there is no such pattern.

    In a shell loop, each run of nvidia-smi prints a header and then a row for each GPU.
    """
    sizes = Counter(after - before for before, after in pairwise(headers))
    size, times = next(iter(sizes.most_common(1)), (0, 0))
    return size if size <= _MOST_IN_A_LOOP and times >= max(3, 0.7 * sizes.total()) else 0


def _repeating_tags(rows: list[Row]) -> int:
    """Return the number of rows after which the models and serial numbers repeat, or 0."""
    tags = [row_tags for _, row_tags, _ in rows]
    return next((n for n in range(1, len(tags)) if tags[n:] == tags[:-n]), 0)
