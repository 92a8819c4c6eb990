"""One sink's bounded queue, and the counts of what became of its records.

A queue has three lanes, each in order: alerts; events and jobs; and samples. They are served in
that order, so a page never waits behind a backlog of another kind. While the first two fit in one
write, which is nearly always, they go together in the order in which they were made.

A record that keeps failing while the server takes others leaves its lane for `set_aside`. It
still counts as queued there.
"""

import heapq
import math
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from gpustream.records import Kind, Record
from gpustream.storage.set_aside import SetAside
from gpustream.storage.spool.files import ALERTS, EVENTS, SAMPLES
from gpustream.storage.spool.lane import Lane
from gpustream.storage.spool.segment import Chunk, Manifest

BATCH_BYTES = 1 << 20
"""The usual limit of one write."""
MEMORY_BYTES = 64 << 20
"""The default size in memory, and the most there while the disk of a queue on disk fails."""
DISK_BYTES = 1 << 30
TRANSIT_BYTES = 8 << 20
"""The default size behind Kafka, where more would only be more to read again after a kill."""
_CHUNK_RECORDS = 128
# What a full queue drops at once is at most this share of it.
_LEAST_SEGMENTS = 32
# A source that can wait fills half of a queue: one batch that is being written, and the next.
_LEAST_BATCHES = 4


@dataclass
class Counts:
    """Always: received = written + queued + dropped + rejected."""

    received: int = 0
    written: int = 0
    queued: int = 0
    dropped: int = 0
    rejected: int = 0
    damaged: int = 0
    """This counts the dropped records that could not be read back from the disk."""
    deleted: int = 0
    """This counts the rejected records that did not fit in the dead-letter file."""

    @property
    def lost(self) -> int:
        return self.dropped + self.rejected


class Queue:
    def __init__(self, max_size: int) -> None:
        self.counts = Counts()
        self.announced = 0
        """How many of the lost records an alert has told of."""
        self.released: float = math.inf
        """The last commit whose alerts, events and jobs may go out."""
        self.last_alert_commit = 0
        self.alerts, self.events, self.samples = Lane(ALERTS), Lane(EVENTS), Lane(SAMPLES)
        self.lanes = self.alerts, self.events, self.samples
        self.set_aside = SetAside()
        self.written_early: dict[Hashable, Record] = {}
        """The records that are still in a lane, but have been written out of turn."""
        self.batch_bytes = BATCH_BYTES
        self.flushed_at = -math.inf
        self.sampled_at: float | None = None
        """When it was last given a sample."""
        self.holds_samples_until_saved = False
        """If this is true, samples also wait until they are saved. Otherwise a kill could make
        `aggregate` emit one window twice, with different values."""
        self.is_read_again = False
        """Whether its source would give again what a kill takes from its memory, as Kafka does."""
        self.limit_reached = 0
        """The size at which it last dropped records."""
        self._pace = 0.0
        self._number = 0
        """Alerts and events are numbered together, which tells their order after a restart too."""
        self._taken: list[tuple[Lane, Chunk]] = []
        self._unwanted: dict[str, int] = {}
        """By host, the last commit whose records are withdrawn."""
        self._commit = 0
        self._backlog: dict[str, Manifest] = {}
        self.configure(max_size)

    def configure(
        self, max_size: int, samples: bool = False, urgent: bool = False, can_grow: bool = False
    ) -> None:
        """Set the size. `samples` keeps samples on disk, and `urgent` keeps alerts, events and jobs
        on disk.

        A queue that `can_grow` takes more than `max_size` if its sink needs large batches.
        """
        self._configured_size, self._can_grow = max_size, can_grow
        self.samples.is_durable = samples
        self.alerts.is_durable = self.events.is_durable = urgent
        for lane in self.lanes:
            lane.segment_bytes = min(BATCH_BYTES // 2, max_size // _LEAST_SEGMENTS)
            lane.read_ahead_bytes = min(BATCH_BYTES, max_size // _LEAST_BATCHES)
        self.resize_batches(BATCH_BYTES)

    def resize_batches(self, wanted_bytes: int) -> None:
        """Set the limit of one write, as far as the queue's size allows."""
        self.max_size = self._configured_size
        if self._can_grow:
            self.max_size = max(self.max_size, _LEAST_BATCHES * wanted_bytes)
        samples = self.samples
        self._most_memory = (
            min(self.max_size, MEMORY_BYTES) if samples.is_durable else self.max_size
        )
        self.batch_bytes = max(BATCH_BYTES, min(wanted_bytes, self._most_memory // _LEAST_BATCHES))
        is_large = self.batch_bytes > BATCH_BYTES
        samples.read_ahead_bytes = 2 * self.batch_bytes if is_large else samples.segment_bytes

    @property
    def size(self) -> int:
        return self.samples.size + self.events.size + self.alerts.size

    @property
    def has_room(self) -> bool:
        """For a source that can wait."""
        return self.size <= self.max_size // 2 and self._memory() <= self._most_memory // 2

    @property
    def has_much_unfiled(self) -> bool:
        spare = self._memory() - self.samples.read_ahead_bytes
        return self.samples.is_durable and spare > 4 * BATCH_BYTES

    @property
    def is_on_disk(self) -> bool:
        """Whether all that it holds is on disk, or will be at the next save."""
        return not self.count_in_memory_only()

    def count_in_memory_only(self) -> int:
        """Return how many records no save would keep."""
        aside = (self.lane_of(entry.record.kind) for entry in self.set_aside.entries)
        in_lanes = (lane.count_unfiled() for lane in self.lanes if not lane.is_durable)
        return sum(in_lanes) + sum(not lane.is_durable for lane in aside)

    def lane_of(self, kind: Kind) -> Lane:
        return self.samples if kind == "sample" else self.alerts if kind == "alert" else self.events

    def put(self, records: list[Record], commit: int, now: float, age: float = 0.0) -> bool:
        """Queue the records, as if they had arrived `age` seconds ago.

        Return whether any is an alert, event or job.
        """
        is_urgent, self._commit = False, commit
        for kind, run in groupby(records, attrgetter("kind")):
            lane, same = self.lane_of(kind), list(run)
            chunks = (same[at : at + _CHUNK_RECORDS] for at in range(0, len(same), _CHUNK_RECORDS))
            if lane is self.samples:
                for chunk in chunks:
                    lane.append(chunk, commit, now - age)
                if now != self.sampled_at:
                    self._pace, self.sampled_at = now - (self.sampled_at or now), now
                continue
            if not (self.alerts.size or self.events.size):
                self._number = 0  # a frame has 32 bits for it
            for chunk in chunks:
                lane.append(chunk, commit, now - age, self._number)
                self._number += len(chunk)
            is_urgent = True
            if lane is self.alerts:
                self.last_alert_commit = commit
        self.counts.received += len(records)
        self.counts.queued += len(records)
        return is_urgent

    def resume(self, counts: Counts, backlog: dict[str, Manifest], aside: list[Record]) -> None:
        """Carry on from an earlier run. What that had only in memory is dropped."""
        for name, count in vars(counts).items():
            setattr(self.counts, name, getattr(self.counts, name) + count)
        self.lose(counts.queued - sum(one.length for one in backlog.values()) - len(aside))
        for record in aside:
            self.set_aside.add(record, commit=0).is_inherited = True
        self._backlog = backlog
        if not self._taken:
            self._take_up_backlog()

    def lose(self, count: int) -> None:
        """A count below zero is of records that were given up for lost and have been found."""
        self.counts.queued -= count
        self.counts.dropped += max(count, 0)
        self.counts.received += max(-count, 0)

    def withdraw(self, hosts: Collection[str]) -> None:
        """Take these hosts' records out of memory and of the counts, once no write is going on."""
        self._unwanted |= dict.fromkeys(hosts, self._commit)
        if self._unwanted and not self._taken:
            count = sum(lane.withdraw(self._unwanted) for lane in self.lanes)
            self._uncount(count + self.set_aside.withdraw(self._unwanted))
            self._unwanted.clear()

    def discard_samples(self) -> None:
        """Take the samples out of the queue and of the counts, since nobody wants them."""
        while count := self.samples.drop_oldest():
            self._uncount(count)

    def shed(self) -> int:
        """Drop what does not fit, oldest first: samples, then events and jobs, alerts last."""
        before = self.counts.dropped
        while excess := max(0, self.size - self.max_size, self._memory() - self._most_memory):
            in_memory = self.size <= self.max_size
            self.limit_reached = self._most_memory if in_memory else self.max_size
            for lane in reversed(self.lanes):
                # What is being written cannot go, and nothing of more worth must go in its place.
                excess -= lane.size if self._taken else 0
                if (count := lane.drop_oldest(in_memory)) or excess <= 0:
                    break
            if not count:
                break
            self.lose(count)
        return self.counts.dropped - before

    def due(self, flush_interval: float) -> float | None:
        """Return when a lane will have a batch to write, or None if none has anything."""
        times = []
        if self.alerts.size or self.events.size:
            times = [one.held_until for one in (self.alerts, self.events) if self._is_ready(one)]
        if self._is_ready(self.samples) and (first := self.samples.head):
            gathered = first.arrived + flush_interval
            is_full = self.size >= min(BATCH_BYTES, self.max_size // 2)
            # At this pace, no more would come in time to join them.
            is_complete = (self.sampled_at or -math.inf) + self._pace > gathered
            if is_full or is_complete or first.arrived <= self.flushed_at:
                gathered = -math.inf
            times.append(max(gathered, self.samples.held_until))
        return min(times, default=None)

    def next_lane(self, now: float = math.inf) -> Lane:
        """Return the lane that the next batch should come from."""
        for lane in (self.alerts, self.events):
            if lane.size and self._is_ready(lane, now):
                return lane
        return self.samples

    def can_merge(self, now: float, most_records: float) -> bool:
        """Return whether there are events, and they fit in one write with all the alerts."""
        lanes = self.alerts, self.events
        return (
            self._is_ready(self.events, now)
            and sum(lane.size for lane in lanes) <= BATCH_BYTES
            and all(lane.memory == lane.size for lane in lanes)
            and sum(lane.count() for lane in lanes) <= most_records
        )

    def take(self, lanes: Collection[Lane], most_records: int) -> list[Record]:
        """Return the next batch of one lane, or of the alerts and events together.

        It stays queued until `settle`.
        """
        records: list[Record] = []
        size = 0
        chunks, *others = map(self._ready_chunks, lanes)
        if others:
            chunks = iter(heapq.merge(chunks, *others, key=lambda pair: pair[1].frame.start))
        for lane, chunk in chunks:
            if len(records) >= most_records or (records and size + chunk.size > self.batch_bytes):
                break
            records += chunk.frame.records()
            size += chunk.size
            chunk.is_taken = True
            self._taken.append((lane, chunk))
        return records[:most_records]

    def peek(self, lane: Lane, most_records: int) -> tuple[list[Record], list[Record]]:
        """Return the first records of a lane that are ready, and the last few if there are more."""
        first: list[Record] = []
        for _, chunk in self._ready_chunks(lane):
            if len(first) < most_records:
                first += chunk.frame.records()
            else:
                break
        last = lane.tail
        has_more = last and len(first) < lane.count() and not self._is_early(lane, last)
        return first, last.frame.records() if last and has_more else []

    def settle(self, written: int = 0, rejected: int = 0, moved: int = 0) -> None:
        """Finish the batch from `take`.

        Remove its first `written + rejected + moved` records from their lanes, and leave the rest
        queued.
        """
        taken, self._taken = self._taken, []
        left = written + rejected + moved
        for _, chunk in taken:
            chunk.is_taken = False
        for lane, chunk in taken:
            lane.consume(count := min(left, chunk.frame.length))
            left -= count
        self.counts.written += written
        self.counts.rejected += rejected
        self.counts.queued -= written + rejected
        if not self.counts.queued:
            self.written_early.clear()
        if self._backlog:
            self._take_up_backlog()
        if self._unwanted:
            self.withdraw(())

    def oldest_commit(self) -> float:
        commits = [lane.oldest.commit for lane in self.lanes if lane.oldest]
        return min([*commits, *(one.commit for one in self.set_aside.entries)], default=math.inf)

    def oldest_time_us(self) -> int | None:
        times = [lane.oldest.time_us for lane in self.lanes if lane.oldest]
        return min([*times, *(one.record.time_us for one in self.set_aside.entries)], default=None)

    def _memory(self) -> int:
        return self.samples.memory + self.events.memory + self.alerts.memory

    def _uncount(self, count: int) -> None:
        self.counts.received -= count
        self.counts.queued -= count

    def _is_early(self, lane: Lane, chunk: Chunk) -> bool:
        return chunk.commit > self.released and (
            lane is not self.samples or self.holds_samples_until_saved
        )

    def _is_ready(self, lane: Lane, now: float = math.inf) -> bool:
        first = lane.head
        return first is not None and not self._is_early(lane, first) and lane.held_until <= now

    def _ready_chunks(self, lane: Lane) -> Iterator[tuple[Lane, Chunk]]:
        for chunk in lane.chunks():
            if self._is_early(lane, chunk):
                return
            yield lane, chunk

    def _take_up_backlog(self) -> None:
        backlog, self._backlog = self._backlog, {}
        for lane in self.lanes if backlog else ():
            lane.prepend(backlog)
        urgent = (one.end for name, one in backlog.items() if not name.endswith(SAMPLES))
        self._number = max([self._number, *urgent])
