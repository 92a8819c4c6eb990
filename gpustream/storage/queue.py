"""Holds the records that wait for one sink, within a size limit, and counts what becomes of them.

A queue has three *lanes*, each first in, first out: alerts; events and jobs; and samples. They are
served in that order, so an alert never waits behind a backlog of another kind. While the first two
lanes fit in one write, which is nearly always, they are sent together in their original order.

A lane is a list of *segments*, and a segment is a list of *frames* of packed records. A segment
that is still queued at a save gets a file, and a *manifest* in state.db that says which of the
file's records are still to be sent. The `spool` package describes those parts and the file format.
The queue itself does no I/O and reads no clock.

A record passes through these steps:

1. `put` appends it to its lane. If the queue is then too large, `drop_overflow` drops the oldest
   samples, then events and jobs, and alerts last.
2. An alert, event or job waits until the store has saved its commit and raised `released`. A sample
   waits only for others to fill its batch. `due` says when the next batch is ready.
3. `take` returns a batch. Its records stay queued while they are written, so a failure or a kill
   loses none of them. Only one batch is out at a time.
4. `settle` removes the records that the server has accepted or rejected. The rest are taken again.

A record that keeps failing while the server accepts others moves from its lane to `set_aside`,
where it still counts as queued. At every step, received = written + queued + dropped + rejected.
Heartbeats are outside the lanes and the counts, as `waiting_heartbeats` explains.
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
from gpustream.storage.waiting_heartbeats import WaitingHeartbeats

BATCH_BYTES = 1 << 20
"""This is the usual limit on the size of one write to a sink."""
MEMORY_BYTES = 64 << 20
"""This is the default size of a queue in memory. It also limits the memory that a queue on disk
takes while the disk is failing."""
DISK_BYTES = 1 << 30
"""This is the default size of a queue on disk."""
TRANSIT_BYTES = 8 << 20
"""This is the default size of a queue behind a Kafka source. A larger queue would only mean more to
read again after a kill."""
_CHUNK_RECORDS = 128
# A full queue drops a whole segment at once, so it has at least this many segments.
_LEAST_SEGMENTS = 32
# A queue has room for at least this many batches. A source that can wait fills only half of the
# queue, and that half must hold the batch that is being written and the next one.
_LEAST_BATCHES = 4


@dataclass
class Counts:
    """These are a queue's totals, and received = written + queued + dropped + rejected.

    They are saved under the names of these attributes.
    """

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
        """This is the number of records that the sink will never get."""
        return self.dropped + self.rejected


class Queue:
    """This is one sink's queue. It outlives reloads and, with a state folder, restarts."""

    def __init__(self, max_size: int) -> None:
        self.counts = Counts()
        self.announced = 0
        """This counts the lost records that a `records_lost` alert has already reported."""
        self.released: float = math.inf
        """This is the last commit whose alerts, events and jobs may be sent."""
        self.last_alert_commit = 0
        """This is the last commit that queued an alert."""
        self.alerts, self.events, self.samples = Lane(ALERTS), Lane(EVENTS), Lane(SAMPLES)
        self.lanes = self.alerts, self.events, self.samples
        self.set_aside = SetAside()
        self.heartbeats = WaitingHeartbeats()
        self.written_early: dict[Hashable, Record] = {}
        """This holds the records that were written out of turn, but are still in a lane."""
        self.wants_save = False
        """Setting this asks for a save at once. It is cleared when that save is planned."""
        self.batch_bytes = BATCH_BYTES
        """This is the present limit on the size of one write. It grows for a slow server."""
        self.flushed_at = -math.inf
        """Samples that were queued before this time are sent without waiting for a fuller batch."""
        self.sampled_at: float | None = None
        """This is when the queue was last given a sample."""
        self.holds_samples_until_saved = False
        """If this is true, samples also wait until they are saved. Otherwise a kill could make
        `aggregate` emit one window twice, with different values."""
        self.is_read_again = False
        """This is true if the source, like Kafka, reads again what a kill takes from memory."""
        self.limit_reached = 0
        """This is the size limit at which the queue last dropped records, or 0 if it never has."""
        self._sample_interval = 0.0
        self._sequence = 0
        """This is the next sequence number for an alert or event. The two lanes share the
        numbering, so that their order is known even after a restart."""
        self._taken: list[tuple[Lane, Chunk]] = []
        """This holds the chunks of the batch that is being written."""
        self._withdrawn: dict[str, int] = {}
        """This maps each host to the last commit whose records are waiting to be withdrawn."""
        self._last_commit = 0
        self._backlog: dict[str, Manifest] = {}
        """This holds an earlier run's files until the current batch is finished."""
        self.configure(max_size)

    def configure(
        self, max_size: int, samples: bool = False, urgent: bool = False, can_grow: bool = False
    ) -> None:
        """Set the size limit, and which lanes are kept on disk.

        `samples` keeps samples on disk, and `urgent` keeps alerts, events and jobs there. A queue
        that `can_grow` exceeds `max_size` if its sink needs large batches.
        """
        self._configured_size, self._can_grow = max_size, can_grow
        self.samples.is_durable = samples
        self.alerts.is_durable = self.events.is_durable = urgent
        for lane in self.lanes:
            lane.segment_bytes = min(BATCH_BYTES // 2, max_size // _LEAST_SEGMENTS)
            lane.read_ahead_bytes = min(BATCH_BYTES, max_size // _LEAST_BATCHES)
        self.resize_batches(BATCH_BYTES)

    def resize_batches(self, wanted_bytes: int) -> None:
        """Set the size limit of one write, as near to `wanted_bytes` as the queue's size allows."""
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
        """This is the size in bytes of the records in the lanes, in memory and on disk."""
        return self.samples.size + self.events.size + self.alerts.size

    @property
    def has_room(self) -> bool:
        """This is true while the queue is at most half full. Otherwise, a replay pauses."""
        return self.size <= self.max_size // 2 and self._memory() <= self._most_memory // 2

    @property
    def has_much_unsaved(self) -> bool:
        """This is true if so many samples are waiting to be saved that a replay should pause."""
        beyond_read_ahead = self._memory() - self.samples.read_ahead_bytes
        return self.samples.is_durable and beyond_read_ahead > 4 * BATCH_BYTES

    @property
    def is_on_disk(self) -> bool:
        """This is true if every queued record is on disk, or will be after the next save."""
        return not self.count_in_memory_only()

    def count_in_memory_only(self) -> int:
        """Return the number of queued records that no save would write, so a stop loses them."""
        aside = (self.lane_of(entry.record.kind) for entry in self.set_aside.entries)
        in_lanes = (lane.count_unsaved() for lane in self.lanes if not lane.is_durable)
        return sum(in_lanes) + sum(not lane.is_durable for lane in aside)

    def lane_of(self, kind: Kind) -> Lane:
        """Return the lane that holds records of this kind."""
        return self.samples if kind == "sample" else self.alerts if kind == "alert" else self.events

    def put(self, records: list[Record], commit: int, now: float, age: float = 0.0) -> bool:
        """Queue the records, as if they had arrived `age` seconds ago.

        Return whether any is an alert, event or job.
        """
        self._last_commit = commit
        is_urgent = False
        for kind, run in groupby(records, attrgetter("kind")):
            if kind == "heartbeat":
                for heartbeat in run:
                    self.heartbeats.add(heartbeat, self._sequence, commit)
                continue
            lane, same = self.lane_of(kind), list(run)
            self.counts.received += len(same)
            self.counts.queued += len(same)
            chunks = (same[at : at + _CHUNK_RECORDS] for at in range(0, len(same), _CHUNK_RECORDS))
            if lane is self.samples:
                for chunk in chunks:
                    lane.append(chunk, commit, now - age)
                if now != self.sampled_at:
                    self._sample_interval = now - (self.sampled_at or now)
                    self.sampled_at = now
                continue
            if not (self.alerts.size or self.events.size or self.heartbeats):
                self._sequence = 0  # A frame has only 32 bits for the number.
            for chunk in chunks:
                lane.append(chunk, commit, now - age, self._sequence)
                self._sequence += len(chunk)
            is_urgent = True
            if lane is self.alerts:
                self.last_alert_commit = commit
        return is_urgent

    def resume(self, counts: Counts, backlog: dict[str, Manifest], aside: list[Record]) -> None:
        """Take over an earlier run's counts, files and set-aside records.

        Records that the earlier run had only in memory are counted as dropped.
        """
        for name, count in vars(counts).items():
            setattr(self.counts, name, getattr(self.counts, name) + count)
        self.lose(
            counts.queued - sum(manifest.length for manifest in backlog.values()) - len(aside)
        )
        for record in aside:
            self.set_aside.add(record, commit=0).is_inherited = True
        self._backlog = backlog
        if not self._taken:
            self._queue_old_backlog()

    def lose(self, count: int) -> None:
        """Count this many queued records as dropped.

        A negative count means that records which the counts did not include were found on disk.
        They are counted as received and queued.
        """
        self.counts.queued -= count
        self.counts.dropped += max(count, 0)
        self.counts.received += max(-count, 0)

    def withdraw(self, hosts: Collection[str]) -> None:
        """Remove these hosts' records from memory and from the counts, as if they had never come.

        If a batch is being written, that happens when the batch is settled.
        """
        self._withdrawn |= dict.fromkeys(hosts, self._last_commit)
        self.heartbeats.withdraw(hosts)
        if self._withdrawn and not self._taken:
            count = sum(lane.withdraw(self._withdrawn) for lane in self.lanes)
            self._uncount(count + self.set_aside.withdraw(self._withdrawn))
            self._withdrawn.clear()

    def discard_samples(self) -> None:
        """Remove every sample from the queue and from the counts, as if none had ever come."""
        while count := self.samples.drop_oldest():
            self._uncount(count)

    def drop_overflow(self) -> int:
        """Drop records until the queue is within its limits, and return how many were dropped.

        The oldest samples go first, then events and jobs, and alerts last.
        """
        before = self.counts.dropped
        while excess := max(0, self.size - self.max_size, self._memory() - self._most_memory):
            in_memory = self.size <= self.max_size
            self.limit_reached = self._most_memory if in_memory else self.max_size
            for lane in reversed(self.lanes):
                # A batch that is being written cannot be dropped, and more important records must
                # not be dropped in its place.
                if self._taken:
                    excess -= lane.size
                if (count := lane.drop_oldest(in_memory)) or excess <= 0:
                    break
            if not count:
                break
            self.lose(count)
        return self.counts.dropped - before

    def due(self, flush_interval: float) -> float | None:
        """Return the time at which the next batch is ready, or None if no lane has anything to
        send.
        """
        times = []
        if self.alerts.size or self.events.size:
            times = [lane.held_until for lane in (self.alerts, self.events) if self._is_ready(lane)]
        if self._is_ready(self.samples) and (first := self.samples.head):
            send_at = first.arrived + flush_interval
            is_full = self.size >= min(BATCH_BYTES, self.max_size // 2)
            # The batch is complete if the next poll's samples would come too late to join it.
            is_complete = (self.sampled_at or -math.inf) + self._sample_interval > send_at
            if is_full or is_complete or first.arrived <= self.flushed_at:
                send_at = -math.inf
            times.append(max(send_at, self.samples.held_until))
        return min(times, default=None)

    def next_heartbeats(self, most_records: int) -> list[Record]:
        """Return a batch of the heartbeats that no queued alert comes before.

        They stay queued until they are removed from `heartbeats`.
        """
        first_alert = self.alerts.oldest.start if self.alerts.oldest else math.inf
        return self.heartbeats.before(first_alert, most_records, BATCH_BYTES)

    def next_lane(self, now: float = math.inf) -> Lane:
        """Return the lane that the next batch should come from."""
        for lane in (self.alerts, self.events):
            if lane.size and self._is_ready(lane, now):
                return lane
        return self.samples

    def can_merge(self, now: float, most_records: float) -> bool:
        """Return whether events are ready to be sent, and fit in one write with all the alerts."""
        lanes = self.alerts, self.events
        return (
            self._is_ready(self.events, now)
            and sum(lane.size for lane in lanes) <= BATCH_BYTES
            and all(lane.memory == lane.size for lane in lanes)
            and sum(lane.count() for lane in lanes) <= most_records
        )

    def take(self, lanes: Collection[Lane], most_records: int) -> list[Record]:
        """Return the next batch of one lane, or of the alerts and events together.

        The records stay queued until `settle` is called.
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
        """Return a lane's first records and, if the lane goes on, those of its last chunk.

        Only released records in memory are returned, and none is taken.
        """
        first: list[Record] = []
        for _, chunk in self._ready_chunks(lane):
            if len(first) < most_records:
                first += chunk.frame.records()
            else:
                break
        last = lane.tail
        has_more = last and len(first) < lane.count() and not self._must_wait(lane, last)
        return first, last.frame.records() if last and has_more else []

    def settle(self, written: int = 0, rejected: int = 0, moved: int = 0) -> None:
        """Finish the batch that `take` returned, and update the counts.

        Its first `written + rejected + moved` records leave their lanes, and the rest stay queued.
        Moved records have gone to `set_aside`, so they still count as queued.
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
            self._queue_old_backlog()
        if self._withdrawn:
            self.withdraw(())

    def oldest_commit(self) -> float:
        """Return the earliest commit that may still have a record queued, or else infinity."""
        commits = [lane.oldest.commit for lane in self.lanes if lane.oldest]
        commits += [entry.commit for entry in self.set_aside.entries]
        return min([*commits, self.heartbeats.oldest_commit])

    def oldest_time_us(self) -> int | None:
        """Return the time of the oldest queued record, or None if the queue is empty."""
        times = [lane.oldest.time_us for lane in self.lanes if lane.oldest]
        times += [entry.record.time_us for entry in self.set_aside.entries]
        return min(times, default=None)

    def _memory(self) -> int:
        """Return the size in bytes of the records that are in memory."""
        return self.samples.memory + self.events.memory + self.alerts.memory

    def _uncount(self, count: int) -> None:
        """Take queued records out of the counts, as if they had never been received."""
        self.counts.received -= count
        self.counts.queued -= count

    def _must_wait(self, lane: Lane, chunk: Chunk) -> bool:
        """Return whether a chunk must wait for its commit to be saved, or for a heartbeat."""
        if lane is self.alerts and chunk.frame.start >= self.heartbeats.first_place:
            return True
        return chunk.commit > self.released and (
            lane is not self.samples or self.holds_samples_until_saved
        )

    def _is_ready(self, lane: Lane, now: float = math.inf) -> bool:
        """Return whether a lane's first chunk is in memory and may be sent at `now`."""
        first = lane.head
        return first is not None and not self._must_wait(lane, first) and lane.held_until <= now

    def _ready_chunks(self, lane: Lane) -> Iterator[tuple[Lane, Chunk]]:
        """Yield a lane's chunks from the front, as far as they are in memory and released."""
        for chunk in lane.chunks():
            if self._must_wait(lane, chunk):
                return
            yield lane, chunk

    def _queue_old_backlog(self) -> None:
        """Put an earlier run's files at the front of their lanes."""
        backlog, self._backlog = self._backlog, {}
        if not backlog:
            return
        self.heartbeats = WaitingHeartbeats()  # Their places mean nothing among the old numbers.
        for lane in self.lanes:
            lane.prepend(backlog)
        urgent = (manifest.end for name, manifest in backlog.items() if not name.endswith(SAMPLES))
        self._sequence = max([self._sequence, *urgent])
