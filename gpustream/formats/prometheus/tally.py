"""What a scrape has to say of the past: how often each event came, and what came lately."""

import logging
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from gpustream.records import JOB_TAGS, Record, Series

logger = logging.getLogger(__name__)

MOST_COUNTERS = 10_000
_EVICTED_AT_ONCE = 100
# Entries closer together than this share of the window are joined.
_RESOLUTION = 1000

Key = tuple[Series, str, str, str]
"""A series, an event, its code and its severity."""


@dataclass
class Total:
    latest: Record
    number: int
    """This is the counter's sequence number, in order of creation."""
    count: int = 0


class Window:
    """Counts, by series and key, over the last so many seconds. Times are monotonic."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._entries: dict[Series, deque[tuple[float, Counter[str]]]] = defaultdict(deque)

    def add(self, series: Series, now: float, keys: dict[str, int]) -> None:
        entries = self._trimmed(series, now)
        if not entries or now - entries[-1][0] >= self.seconds / _RESOLUTION:
            entries.append((now, Counter()))
        entries[-1][1].update(keys)

    def counts(self, series: Series, now: float) -> Counter[str]:
        total: Counter[str] = Counter()
        for _, keys in self._trimmed(series, now) if series in self._entries else ():
            total.update(keys)
        return total

    def _trimmed(self, series: Series, now: float) -> deque[tuple[float, Counter[str]]]:
        entries = self._entries[series]
        while entries and now - entries[0][0] > self.seconds:
            entries.popleft()
        return entries


class Onsets:
    """Counts, by series and key, the times that a state began.

    A state that holds at first sight began at an unknown time, so it counts from 0.
    """

    def __init__(self) -> None:
        self.counts: dict[Series, dict[str, int]] = {}
        self._holding: dict[Series, set[str]] = {}

    def add(self, series: Series, holding: set[str]) -> None:
        if series not in self.counts and len(self.counts) >= MOST_COUNTERS:
            oldest = next(iter(self.counts))
            del self.counts[oldest], self._holding[oldest]
        counts, before = self.counts.setdefault(series, {}), self._holding.get(series, holding)
        for key in sorted(holding):
            counts[key] = counts.get(key, 0) + (key not in before)
        self._holding[series] = holding


class Tally:
    def __init__(self) -> None:
        self.totals: dict[Key, Total] = {}
        """The one whose last event came longest ago is first."""
        self.begun = 0
        self.evicted = 0
        self.windows: dict[str, Window] = {}
        self.onsets = Onsets()

    def add(self, event: Record) -> None:
        # A count outlives jobs, and a series for each would have no end.
        tags = {tag: text for tag, text in event.tags.items() if tag not in (*JOB_TAGS, "job_ids")}
        if tags["entity"] == "job":
            tags |= {"entity": "node", "id": tags["host"]}
        event = Record("event", event.time_us, tags, event.values)
        key = event.series, tags.get("event", ""), tags.get("code", ""), tags.get("severity", "")
        if not (total := self.totals.pop(key, None)):
            total, self.begun = Total(event, self.begun), self.begun + 1
        total.latest, total.count = event, total.count + count_of(event)
        self.totals[key] = total
        if len(self.totals) > MOST_COUNTERS:
            self._evict()

    def _evict(self) -> None:
        """Make room for some more, by dropping the oldest counts of the mildest events."""
        mildest_first = sorted(self.totals, key=lambda key: self.totals[key].latest.rank)
        if not self.evicted:
            logger.warning(
                "prometheus: there are over %s counts of events, so the oldest of the mildest are "
                "no longer served; gpustream_event_counts_evicted_total says how many",
                f"{MOST_COUNTERS:,}",
            )
        for key in mildest_first[:_EVICTED_AT_ONCE]:
            del self.totals[key]
            self.evicted += 1

    def window(self, name: str, seconds: float) -> Window:
        window = self.windows.setdefault(name, Window(seconds))
        window.seconds = seconds
        return window


def count_of(event: Record) -> int:
    return count if isinstance(count := event.values.get("count"), int) and count > 0 else 1
