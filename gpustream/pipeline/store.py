"""The one commit point: a batch enters every queue, and its position is noted, in one step."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpustream.pipeline.queue import Queue
from gpustream.records import Record

# Positions beyond this many are skipped; acknowledging a later one covers them.
_MOST_POSITIONS = 10_000


class Position(NamedTuple):
    value: object
    acknowledge: Callable[[object], None]


class MemoryStore:
    """Nothing here outlives the process, so a position is safe only once its records have left."""

    def __init__(self) -> None:
        self._queues: list[Queue] = []
        self._commits = 0
        self._positions: deque[tuple[int, Position]] = deque()

    def queue(self, max_size: int) -> Queue:
        self._queues.append(Queue(max_size))
        return self._queues[-1]

    def commit(
        self, entries: Iterable[tuple[Queue, list[Record]]], position: Position | None, now: float
    ) -> None:
        self._commits += 1
        for queue, records in entries:
            queue.put(records, self._commits, now)
        if position:
            if len(self._positions) >= _MOST_POSITIONS:
                self._positions.pop()
            self._positions.append((self._commits, position))
            self.acknowledge()

    def acknowledge(self) -> None:
        """Tell sources of the positions that no queue is behind any more."""
        if not self._positions:
            return
        commits = (queue.oldest_commit() for queue in self._queues)
        oldest = min(filter(None, commits), default=self._commits + 1)
        while self._positions and self._positions[0][0] < oldest:
            _, position = self._positions.popleft()
            position.acknowledge(position.value)
