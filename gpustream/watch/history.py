"""Keeps the recent samples of one library watch.

Each sample gets a sequence number, and a reader's cursor is such a number. So a change of the clock
cannot make a reader miss or repeat samples.
"""

from collections import deque
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from gpustream.records import Record, Series

MOST_SAMPLES_PER_GPU = 100_000
# Processes come and go, and `keep_samples` alone would keep the last samples of each for ever.
MOST_SERIES = 16_384


class Samples(list[Record]):
    """This is a list of samples in the order of their reading, with a cursor to read on from."""

    missed: int
    """This counts the samples that are lacking because they expired unread or were never polled."""
    cursor: int
    """Give this to `Watch.since` to get the samples that come next."""

    def __init__(self, records: Iterable[Record], missed: int, cursor: int) -> None:
        super().__init__(records)
        self.missed = missed
        self.cursor = cursor


class _Entry(NamedTuple):
    sequence: int
    arrived: float
    record: Record


class SampleHistory:
    """This keeps samples until they pass the limit on age or on count. Times are monotonic."""

    def __init__(self, keep_age: float | None, keep_samples: int | None) -> None:
        self.keep_age = keep_age
        self.keep_samples = keep_samples
        self.added = self.skipped = 0
        self._by_series: dict[Series, deque[_Entry]] = {}
        """This holds each series' samples. The series that has been idle longest comes first."""

    def add(self, records: Iterable[Record], now: float) -> None:
        """Add new samples, and drop those that are now past a limit."""
        for record in records:
            series = record.series
            entries = self._by_series[series] = self._by_series.pop(series, deque())
            entries.append(_Entry(self.added, now, record))
            self.added += 1
        self.trim(now)

    def skip(self, count: int) -> None:
        """Leave a gap in the sequence numbers, which each reader will count as missed samples."""
        self.added += count
        self.skipped += count

    def since(self, cursor: int, now: float) -> Samples:
        """Return the samples from `cursor` on, or raise ValueError if it is not a valid cursor."""
        if not 0 <= cursor <= self.added:
            raise ValueError(f"{cursor} is not a cursor of this watch")
        self.trim(now)
        found = sorted(
            entry
            for entries in self._by_series.values()
            for entry in takewhile(lambda entry: entry.sequence >= cursor, reversed(entries))
        )
        missed = self.added - cursor - len(found)
        return Samples((entry.record for entry in found), missed, self.added)

    def trim(self, now: float) -> None:
        """Drop the samples that are too old or too many, and any series beyond `MOST_SERIES`."""
        most = self.keep_samples or MOST_SAMPLES_PER_GPU
        oldest = float("-inf") if self.keep_age is None else now - self.keep_age
        for series, entries in list(self._by_series.items()):
            while entries and (len(entries) > most or entries[0].arrived < oldest):
                entries.popleft()
            if not entries or len(self._by_series) > MOST_SERIES:
                del self._by_series[series]

    def __len__(self) -> int:
        return sum(map(len, self._by_series.values()))
