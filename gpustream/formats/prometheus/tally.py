"""Counts events for Prometheus, which sees only totals and never the records themselves."""

import logging
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from gpustream.records import Record, Series, is_job_tag

logger = logging.getLogger(__name__)

MOST_COUNTERS = 10_000
_EVICTED_AT_ONCE = 100
# A window keeps at most this many entries for a series, by merging those that are close in time.
_RESOLUTION = 1000

Key = tuple[Series, str, str, str]
"""An event count is identified by its series, and the event's name, code and severity."""


@dataclass
class EventTotal:
    """This counts one kind of event on one device, and keeps the latest such event."""

    latest: Record
    number: int
    """This is the counter's sequence number, in order of creation."""
    count: int = 0


class SlidingCounts:
    """This counts occurrences in the last `seconds`, by series and key. Times are monotonic."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._entries: dict[Series, deque[tuple[float, Counter[str]]]] = defaultdict(deque)

    def add(self, series: Series, now: float, keys: dict[str, int]) -> None:
        """Add the count of each key to a series."""
        entries = self._trimmed(series, now)
        if not entries or now - entries[-1][0] >= self.seconds / _RESOLUTION:
            entries.append((now, Counter()))
        entries[-1][1].update(keys)

    def counts(self, series: Series, now: float) -> Counter[str]:
        """Return the count of each key that has occurred on a series within the window."""
        total: Counter[str] = Counter()
        if series in self._entries:
            for _, keys in self._trimmed(series, now):
                total.update(keys)
        return total

    def _trimmed(self, series: Series, now: float) -> deque[tuple[float, Counter[str]]]:
        """Return a series' entries, after dropping those that have left the window."""
        entries = self._entries[series]
        while entries and now - entries[0][0] > self.seconds:
            entries.popleft()
        return entries


class OnsetCounts:
    """This counts how often each state, such as a clock slowdown, has begun on each series.

    A state that already holds in the first sample began at an unknown time, so it counts from 0.
    """

    def __init__(self) -> None:
        self.counts: dict[Series, dict[str, int]] = {}
        self._holding: dict[Series, set[str]] = {}

    def add(self, series: Series, holding: set[str]) -> None:
        """Note the states that hold now, and count each one that did not hold last time."""
        if series not in self.counts and len(self.counts) >= MOST_COUNTERS:
            oldest = next(iter(self.counts))
            del self.counts[oldest], self._holding[oldest]
        counts, before = self.counts.setdefault(series, {}), self._holding.get(series, holding)
        for key in sorted(holding):
            counts.setdefault(key, 0)
            if key not in before:
                counts[key] += 1
        self._holding[series] = holding


class Tally:
    """This holds all the counts of one `prometheus` sink. It outlives a reload."""

    def __init__(self) -> None:
        self.totals: dict[Key, EventTotal] = {}
        """These are in the order of their latest events, the oldest first."""
        self.created = 0
        """This many totals have ever been created, and `evicted` of them have been dropped."""
        self.evicted = 0
        self.windows: dict[str, SlidingCounts] = {}
        self.onsets = OnsetCounts()

    def add(self, event: Record) -> None:
        """Count an event."""
        # Job tags are dropped, or every job would leave series behind that never go away.
        tags = {
            tag: text
            for tag, text in event.tags.items()
            if not (is_job_tag(tag) or tag == "job_ids")
        }
        if tags["entity"] == "job":
            tags |= {"entity": "node", "id": tags["host"]}
        event = Record("event", event.time_us, tags, event.values)
        key = event.series, tags.get("event", ""), tags.get("code", ""), tags.get("severity", "")
        if not (total := self.totals.pop(key, None)):
            total = EventTotal(event, self.created)
            self.created += 1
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

    def window(self, name: str, seconds: float) -> SlidingCounts:
        """Return the sliding counts of this name, which are created or resized as needed."""
        window = self.windows.setdefault(name, SlidingCounts(seconds))
        window.seconds = seconds
        return window


def count_of(event: Record) -> int:
    """Return how many occurrences an event stands for."""
    return count if isinstance(count := event.values.get("count"), int) and count > 0 else 1
