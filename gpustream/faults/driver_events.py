"""Delays a driver's events in case the kernel log repeats them, and merges bursts of them."""

import math
from collections import deque

from gpustream.faults.bursts import BurstMerger
from gpustream.faults.dedup import WAIT_SECONDS, FaultDeduplicator
from gpustream.records import Record

_MOST_WAITING = 10_000


class DriverEventBuffer:
    """This holds one GPU source's events until they are due. Each `now` is a monotonic time."""

    def __init__(self, deduplicator: FaultDeduplicator) -> None:
        self._deduplicator = deduplicator
        self._bursts = BurstMerger()
        self._waiting: deque[tuple[float, Record]] = deque()

    def due(self) -> float:
        """Return when a held event is next due, so that the caller can wake up for it."""
        waited = self._waiting[0][0] if self._waiting else math.inf
        return min(waited, self._bursts.due() or math.inf)

    def add_records(self, records: list[Record], now: float) -> list[Record]:
        """Hold the events among `records`. Return the events that are now due, and then the
        samples.
        """
        samples = [record for record in records if record.kind == "sample"]
        if len(samples) < len(records):
            until = now + WAIT_SECONDS if self._deduplicator.logs else now
            self._waiting += ((until, record) for record in records if record.kind != "sample")
        return self._release(now, now) + samples

    def flush(self, now: float) -> list[Record]:
        """Return every held event without waiting any longer, as when the source stops."""
        return self._release(math.inf, now)

    def _release(self, until: float, now: float) -> list[Record]:
        """Return the events that are due by `until`, except those that the log has reported."""
        events = []
        waiting = self._waiting
        while waiting and (waiting[0][0] <= until or len(waiting) > _MOST_WAITING):
            if self._deduplicator.is_news_from_driver(event := waiting.popleft()[1], now):
                events += self._bursts.add(event, now)
        return events + self._bursts.take(until)
