"""The samples that one watch keeps. Cursors are sequence numbers, so no clock can upset them."""

from collections import deque
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from gpustream.records import Record, Series

MOST_SAMPLES_PER_GPU = 100_000
# Processes come and go, and a limit on the count of samples would keep each one's last for ever.
MOST_SERIES = 16_384


class Samples(list[Record]):
    """Samples in the order they were read."""

    missed: int
    """How many more there should have been: they expired unread, or their poll was skipped."""
    cursor: int
    """Give it to `Watch.since` to get what comes next."""

    def __init__(self, records: Iterable[Record], missed: int, cursor: int) -> None:
        super().__init__(records)
        self.missed = missed
        self.cursor = cursor


class _Entry(NamedTuple):
    sequence: int
    arrived: float
    record: Record


class SampleHistory:
    """A sample goes as soon as it is past either limit. Times are monotonic seconds."""

    def __init__(self, keep_age: float | None, keep_samples: int | None) -> None:
        self.keep_age = keep_age
        self.keep_samples = keep_samples
        self.added = self.skipped = 0
        self._by_series: dict[Series, deque[_Entry]] = {}
        """The one that was added to longest ago comes first."""

    def add(self, records: Iterable[Record], now: float) -> None:
        for record in records:
            series = record.series
            entries = self._by_series[series] = self._by_series.pop(series, deque())
            entries.append(_Entry(self.added, now, record))
            self.added += 1
        self.trim(now)

    def skip(self, count: int) -> None:
        """Leave a gap in the sequence numbers, which each reader will count as missed."""
        self.added += count
        self.skipped += count

    def since(self, cursor: int, now: float) -> Samples:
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
        most = self.keep_samples or MOST_SAMPLES_PER_GPU
        oldest = float("-inf") if self.keep_age is None else now - self.keep_age
        for series, entries in list(self._by_series.items()):
            while entries and (len(entries) > most or entries[0].arrived < oldest):
                entries.popleft()
            if not entries or len(self._by_series) > MOST_SERIES:
                del self._by_series[series]

    def __len__(self) -> int:
        return sum(map(len, self._by_series.values()))
