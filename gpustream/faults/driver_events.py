"""Holds a driver's events for their twins in the kernel log, and folds their storms."""

import math
from collections import deque

from gpustream.faults.bursts import BurstMerger
from gpustream.faults.dedup import WAIT_SECONDS, FaultDeduplicator
from gpustream.records import Record

_MOST_WAITING = 10_000


class DriverEventBuffer:
    """Times are monotonic seconds, passed in."""

    def __init__(self, twins: FaultDeduplicator) -> None:
        self._twins = twins
        self._folding = BurstMerger()
        self._waiting: deque[tuple[float, Record]] = deque()

    def due(self) -> float:
        """When `sift` has something to give, though nothing more has come."""
        waited = self._waiting[0][0] if self._waiting else math.inf
        return min(waited, self._folding.due() or math.inf)

    def sift(self, records: list[Record], now: float) -> list[Record]:
        """The samples among `records`, after the events whose time has come."""
        samples = [record for record in records if record.kind == "sample"]
        if len(samples) < len(records):
            until = now + WAIT_SECONDS * bool(self._twins.logs)
            self._waiting += ((until, record) for record in records if record.kind != "sample")
        return self._release(now, now) + samples

    def flush(self, now: float) -> list[Record]:
        return self._release(math.inf, now)

    def _release(self, until: float, now: float) -> list[Record]:
        events, waiting = [], self._waiting
        while waiting and (waiting[0][0] <= until or len(waiting) > _MOST_WAITING):
            if self._twins.is_news_from_driver(event := waiting.popleft()[1], now):
                events += self._folding.add(event, now)
        return events + self._folding.take(until)
