"""One sink's bounded queue, and its books."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from gpustream.pipeline.spool.files import SAMPLES, URGENT
from gpustream.pipeline.spool.lane import Lane
from gpustream.pipeline.spool.segment import Chunk, Manifest
from gpustream.records import Record

BATCH_BYTES = 1 << 20
MEMORY_BYTES = 64 << 20
"""The default size in memory, and the most there while the disk of a queue on disk fails."""
DISK_BYTES = 1 << 30
TRANSIT_BYTES = 8 << 20
"""The default size behind Kafka, where more would only be more to read again after a kill."""
_CHUNK_RECORDS = 128
# What a full queue drops at once is at most this share of it.
_LEAST_SEGMENTS = 32


@dataclass
class Counts:
    """Always: received = written + queued + dropped + rejected."""

    received: int = 0
    written: int = 0
    queued: int = 0
    dropped: int = 0
    rejected: int = 0
    damaged: int = 0
    """Of those dropped."""


class Queue:
    """Two lanes, each in order: samples, and everything else, which goes first."""

    def __init__(self, max_size: int) -> None:
        self.counts = Counts()
        self.released: float = math.inf
        """The last commit whose urgent records may go out."""
        self.samples, self.urgent = self.lanes = Lane(SAMPLES), Lane(URGENT)
        self.flushed_at = -math.inf
        self.sampled_at: float | None = None
        """When it was last given a sample."""
        self.takes_windows = False
        """Whether its samples too wait for their commit, as a window closed twice would differ."""
        self._pace = 0.0
        self.limit_reached = 0
        """The size at which it last dropped records."""
        self._taken: list[Chunk] = []
        self._taken_from = self.samples
        self._unwanted: dict[str, int] = {}
        """By host, the last commit whose records are withdrawn."""
        self._commit = 0
        self._backlog: dict[str, Manifest] = {}
        self.configure(max_size)

    def configure(self, max_size: int, samples: bool = False, urgent: bool = False) -> None:
        """The last two say which lanes are kept on disk."""
        self.max_size = max_size
        self.samples.is_durable, self.urgent.is_durable = samples, urgent
        self._most_memory = min(max_size, MEMORY_BYTES) if samples else max_size
        for lane in self.lanes:
            lane.segment_bytes = min(BATCH_BYTES // 2, max_size // _LEAST_SEGMENTS)

    @property
    def size(self) -> int:
        return self.samples.size + self.urgent.size

    @property
    def has_room(self) -> bool:
        """For a source that can wait."""
        return self.size <= self.max_size // 2 and self._memory() <= self._most_memory // 2

    @property
    def has_much_unfiled(self) -> bool:
        return self.samples.is_durable and self._memory() > 4 * BATCH_BYTES

    @property
    def is_on_disk(self) -> bool:
        """All that it holds, or will be at the next save."""
        return all(lane.is_durable or lane.is_filed for lane in self.lanes)

    def put(self, records: list[Record], commit: int, now: float, age: float = 0.0) -> bool:
        """Whether any of them is urgent. They count as having waited for `age` already."""
        is_urgent, self._commit = False, commit
        for kind, run in groupby(records, attrgetter("kind")):
            lane, same = self.samples if kind == "sample" else self.urgent, list(run)
            for start in range(0, len(same), _CHUNK_RECORDS):
                lane.append(same[start : start + _CHUNK_RECORDS], commit, now - age)
            if lane is self.urgent:
                is_urgent = True
            elif now != self.sampled_at:
                self._pace, self.sampled_at = now - (self.sampled_at or now), now
        self.counts.received += len(records)
        self.counts.queued += len(records)
        return is_urgent

    def resume(self, books: Counts, backlog: dict[str, Manifest]) -> None:
        """Carries on from an earlier run. What that had only in memory is dropped."""
        found, counts = sum(manifest.length for manifest in backlog.values()), self.counts
        for name, count in vars(books).items():
            setattr(counts, name, getattr(counts, name) + count)
        self.lose(books.queued - found)
        self._backlog = backlog
        if not self._taken:
            self._take_up_backlog()

    def lose(self, count: int) -> None:
        """A count below zero is of records that were given up for lost and have been found."""
        self.counts.queued -= count
        self.counts.dropped += max(count, 0)
        self.counts.received += max(-count, 0)

    def withdraw(self, hosts: Collection[str]) -> None:
        """Their records in memory leave the books too, once no write is in progress."""
        self._unwanted |= dict.fromkeys(hosts, self._commit)
        if self._unwanted and not self._taken:
            count = sum(lane.withdraw(self._unwanted) for lane in self.lanes)
            self.counts.received -= count
            self.counts.queued -= count
            self._unwanted.clear()

    def shed(self) -> int:
        """Drop what does not fit, oldest first: samples, then events and jobs, alerts last."""
        before = self.counts.dropped
        while excess := max(0, self.size - self.max_size, self._memory() - self._most_memory):
            in_memory = self.size <= self.max_size
            self.limit_reached = self._most_memory if in_memory else self.max_size
            count = self.samples.drop_oldest(in_memory)
            # While samples are being written they cannot go, and nothing else must in their place.
            if not count and not (self._taken and self.samples.size >= excess):
                urgent = self.urgent
                count = urgent.drop_oldest_but_alerts(in_memory) or urgent.drop_oldest(in_memory)
            if not count:
                break
            self.lose(count)
        return self.counts.dropped - before

    def due(self, flush_interval: float) -> float | None:
        """When there is a batch to write; None if there is nothing."""
        times = [self.urgent.held_until] if self._has_urgent(math.inf) else []
        if (first := self.samples.head) and not self._is_early(self.samples, first):
            gathered = first.arrived + flush_interval
            is_full = self.size >= min(BATCH_BYTES, self.max_size // 2)
            # At this pace, no more would come in time to join them.
            is_complete = (self.sampled_at or -math.inf) + self._pace > gathered
            if is_full or is_complete or first.arrived <= self.flushed_at:
                gathered = -math.inf
            times.append(max(gathered, self.samples.held_until))
        return min(times, default=None)

    def take(self, now: float = math.inf, enough: float = math.inf) -> list[Record]:
        """The next batch. It stays queued until `settle`."""
        lane = self._taken_from = self.urgent if self._has_urgent(now) else self.samples
        records: list[Record] = []
        size = 0
        for chunk in lane.chunks():
            is_enough = len(records) >= enough or (records and size + chunk.size > BATCH_BYTES)
            if is_enough or self._is_early(lane, chunk):
                break
            records += chunk.frame.records()
            size += chunk.size
            chunk.is_taken = True
            self._taken.append(chunk)
        return records

    def is_overtaken(self, now: float) -> bool:
        """Whether the batch is of samples, and something more urgent has come since."""
        return bool(self._taken) and self._taken_from is self.samples and self._has_urgent(now)

    def settle(self, written: int, rejected: int, hold_until: float = -math.inf) -> None:
        """This many from the start of the batch are done with. The rest will be taken again."""
        while self._taken:
            self._taken.pop().is_taken = False
        self._taken_from.held_until = hold_until
        self._taken_from.consume(written + rejected)
        self.counts.written += written
        self.counts.rejected += rejected
        self.counts.queued -= written + rejected
        self._take_up_backlog()
        self.withdraw(())

    def oldest_commit(self) -> float:
        return min((lane.oldest.commit for lane in self.lanes if lane.oldest), default=math.inf)

    def oldest_time_us(self) -> int | None:
        return min((lane.oldest.time_us for lane in self.lanes if lane.oldest), default=None)

    def _memory(self) -> int:
        return self.samples.memory + self.urgent.memory

    def _is_early(self, lane: Lane, chunk: Chunk) -> bool:
        return chunk.commit > self.released and (lane is self.urgent or self.takes_windows)

    def _has_urgent(self, now: float) -> bool:
        first = self.urgent.head
        return first is not None and first.commit <= self.released and self.urgent.held_until <= now

    def _take_up_backlog(self) -> None:
        backlog, self._backlog = self._backlog, {}
        for lane in self.lanes if backlog else ():
            lane.prepend(backlog)
