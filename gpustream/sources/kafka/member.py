"""Takes part in a consumer group: gets partitions, reads them, and hands them to their next owner.

aiokafka calls `on_partitions_revoked` and `on_partitions_assigned` from a task of its own, at any
moment at which `read` is waiting. Each rebalance increments `_rebalances`, so a step that has
waited compares that number, and drops its result if the assignment has changed.

After an assignment, `_start_reading` fetches the committed offsets. A partition that no other
consumer has had meanwhile keeps its reader. Any other gets a new one, which first goes back far
enough to warm up the transforms.
"""

import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import anyio
from aiokafka import ConsumerRebalanceListener, TopicPartition, errors

from gpustream import node
from gpustream.errors import GpustreamError
from gpustream.sources.base import Batch
from gpustream.sources.kafka import handover
from gpustream.sources.kafka.offsets import Committed, Offsets
from gpustream.sources.kafka.reader import PartitionReader, partition_of
from gpustream.sources.partitions import PartitionOwner, SafeOffsets
from gpustream.wakeup import Signal
from gpustream.wording import counted

logger = logging.getLogger(__name__)

FETCH_SECONDS = 0.25
HAND_OVER_SECONDS = 5.0
_COMMIT_SECONDS = 1.0
_SILENCE_SECONDS, _JOIN_SECONDS, _HELD_UP_SECONDS = 20.0, 60.0, 5.0
# A batch is small enough to stay in the processor's cache on its way to a sink.
_MOST_AT_ONCE = 256

NewReader = Callable[[str, int, handover.HandOverNote | None], PartitionReader]


class GroupMember(ConsumerRebalanceListener):  # type: ignore[misc]
    """This is one membership of the group, from when the source opens until it closes."""

    def __init__(
        self, name: str, consumer: Any, owner: PartitionOwner, new: NewReader, from_latest: bool
    ) -> None:
        self.readers: dict[TopicPartition, PartitionReader] = {}
        self.is_assigned = False
        """This is false while the group is rebalancing."""
        self._name, self._consumer, self._owner = name, consumer, owner
        self._new_reader, self._from_latest = new, from_latest
        self._offsets = Offsets(name)
        self._by_name: dict[str, PartitionReader] = {}
        self._batches: deque[Batch] = deque()
        self._assignment: set[TopicPartition] | None = None
        self._rebalances = 0
        self._ends_checked_at = self._committed_at = self._answered_at = anyio.current_time()
        self._returned_at = math.inf
        """This is when `read` last returned. It is infinite while `read` is running."""
        self._polled_ms = 0
        self._changed = Signal()

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        """Hand the partitions over, as the group begins to rebalance."""
        was_assigned = self.is_assigned
        self._answered_at = min(anyio.current_time(), self._returned_at)
        self.is_assigned, self._assignment = False, None
        self._rebalances += 1
        if was_assigned:
            await self.hand_over(HAND_OVER_SECONDS)

    def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        """Drop the state of the partitions that have gone, and leave the new ones to `read`."""
        self._consumer.pause(*assigned)  # They are resumed once each has been given its offset.
        self._assignment = assigned
        # This cannot be left to `read`, which is not called while a sink is full.
        self.readers = {each: self.readers[each] for each in self.readers if each in assigned}
        kept = {reader.name for reader in self.readers.values()}
        self._batches = deque(batch for batch in self._batches if partition_of(batch) in kept)
        self._owner.keep(self._name, kept)
        logger.info("%s: reading %s", self._name, counted(len(assigned), "partition"))

    async def hand_over(self, seconds: float) -> None:
        """Wait up to `seconds` for the sinks, and commit. The next owner reads the rest again."""
        with anyio.move_on_after(seconds):
            while not self._owner.flush():
                with anyio.move_on_after(FETCH_SECONDS):
                    await self._changed.wait()
        await self._offsets.commit(self._consumer, self.readers)

    def acknowledge(self, mark: SafeOffsets) -> None:
        """Note that the sinks have taken a partition's records up to these offsets."""
        if reader := self._by_name.get(mark.partition):
            if mark.alerts is not (reader.safe and reader.safe.alerts):
                # Commit at once, or a kill would leave the next owner unaware of a new alert.
                self._committed_at = -math.inf
            reader.safe = mark
            self._changed.notify()

    def lag(self) -> int | None:
        """Return the number of unread messages, or None while nothing is being fetched."""
        if not self.is_assigned or self._is_held_up():
            return None
        ends = ((self._consumer.highwater(each), reader) for each, reader in self.readers.items())
        return sum(max(0, (end or 0) - reader.offset) for end, reader in ends)

    def blind_spot(self) -> str | None:
        """Return why the latest records may not have been seen, if there is a reason."""
        readers = self.readers.values()
        if self._is_held_up():
            return "it waits for a sink"
        if not self.is_assigned:
            return "its consumer group is rebalancing"
        if any(reader.is_warming for reader in readers):
            return "it is warming up from earlier messages"
        limit_ms = self._polled_ms - _SILENCE_SECONDS * 1000
        if count := sum(0 < reader.polled_ms < limit_ms for reader in readers):
            return f"no broker answers for {counted(count, 'partition')}"
        return None

    async def read(self) -> Batch:
        """Return the next batch. Raise GpustreamError if the brokers stay silent for too long."""
        # A wait for the sinks is not the brokers' silence.
        self._answered_at += max(0.0, anyio.current_time() - self._returned_at)
        self._returned_at = math.inf
        while not self._batches:
            silence = anyio.current_time() - self._answered_at
            if self.is_assigned and self.readers and silence > _SILENCE_SECONDS:
                raise GpustreamError("no broker answers")
            if not self.is_assigned and silence > _JOIN_SECONDS:
                raise GpustreamError("it cannot join its group; do the brokers answer?")
            with anyio.move_on_after(_SILENCE_SECONDS):
                await self._step()
        self._returned_at = anyio.current_time()
        return self._batches.popleft()

    def _is_held_up(self) -> bool:
        """Return whether the pipeline has stopped calling `read`, as when a sink is full."""
        return anyio.current_time() - self._returned_at > _HELD_UP_SECONDS

    async def _step(self) -> None:
        """Do the one thing that is due: start partitions, commit, look for their ends, or fetch."""
        now = anyio.current_time()
        if (assigned := self._assignment) is not None:
            # Either error means that another rebalance has begun.
            with contextlib.suppress(errors.IllegalStateError, errors.CommitFailedError):
                await self._start_reading(assigned)
        elif self.is_assigned and now - self._committed_at >= _COMMIT_SECONDS:
            self._committed_at = now
            await self._offsets.commit(self._consumer, self.readers)
        elif self.is_assigned and now - self._ends_checked_at >= FETCH_SECONDS:
            self._ends_checked_at = now
            await self._look_for_ends()
        else:
            await self._fetch()

    async def _fetch(self) -> None:
        """Fetch messages. This runs during a rebalance too, since it raises the group's errors."""
        began = self._rebalances
        found = await self._consumer.getmany(
            timeout_ms=FETCH_SECONDS * 1000, max_records=_MOST_AT_ONCE
        )
        if not self.is_assigned or self._rebalances != began:
            return
        now_us, lasts = node.now_us(), {}
        for partition, messages in found.items():
            if (reader := self.readers[partition]).seeks_warm_up:
                lasts[partition] = messages[0]
            else:
                self._batches += reader.batches(messages, now_us)
        if lasts:
            await self._seek_for_warm_up(lasts)

    async def _seek_for_warm_up(self, lasts: dict[TopicPartition, Any]) -> None:
        """Seek each partition back as far as the transforms need for warming up.

        `lasts` has each partition's last message before its committed offset, to count back from.
        """
        # This keeps the position right even if the broker does not answer the request below.
        for partition in lasts:
            self._consumer.seek(partition, self.readers[partition].offset)
        began, span_ms = self._rebalances, self._owner.warm_up_us() // 1000
        times = {each: max(0, (last.timestamp or 0) - span_ms) for each, last in lasts.items()}
        places = await self._consumer.offsets_for_times(times)
        if self._rebalances != began:
            return
        for partition in lasts:
            reader, place = self.readers[partition], places.get(partition)
            reader.seeks_warm_up = False
            reader.offset = min(place.offset if place else reader.start, reader.start)
            self._consumer.seek(partition, reader.offset)

    async def _look_for_ends(self) -> None:
        """Note which brokers have answered, and advance the time of partitions that are at their
        end.
        """
        consumer, began = self._consumer, self._rebalances
        for partition, reader in list(self.readers.items()):
            offset = await consumer.position(partition)
            if self._rebalances != began:
                return
            polled_ms, end = consumer.last_poll_timestamp(partition), consumer.highwater(partition)
            if (polled_ms or 0) <= reader.polled_ms:
                continue
            reader.polled_ms, self._answered_at = polled_ms, anyio.current_time()
            self._polled_ms = max(self._polled_ms, polled_ms)
            if offset >= end:
                self._batches += reader.reach_end(offset, polled_ms * 1000)

    async def _start_reading(self, assigned: set[TopicPartition]) -> None:
        """Give each assigned partition a reader and an offset, and resume fetching."""
        consumer, began = self._consumer, self._rebalances
        # The public `committed` would leave out the metadata.
        found = (
            await consumer._coordinator.fetch_committed_offsets(list(assigned)) if assigned else {}
        )
        firsts = await consumer.beginning_offsets(list(assigned)) if assigned else {}
        ends = await consumer.end_offsets(list(assigned)) if assigned else {}
        new = [each for each in assigned if each not in found or found[each].offset < 0]
        if new and self._from_latest and self._rebalances == began:
            # Until the starting point is committed, the next copy would start from a later end,
            # and skip everything in between.
            await consumer.commit({partition: ends[partition] for partition in new})
        if self._rebalances != began:
            return
        readers, committed = {}, {}
        for partition in assigned:
            offset: Committed = (
                (found[partition].offset, found[partition].metadata)
                if partition in found
                else (-1, "")
            )
            reader = self.readers.get(partition)
            if not reader or not self._offsets.is_ours(reader, offset):
                reader = self._reader_for(partition, offset, firsts[partition], ends[partition])
            readers[partition], committed[reader.name] = reader, offset
            consumer.seek(partition, reader.offset)
        consumer.resume(*assigned)
        self._offsets.keep(committed)
        self._owner.keep(self._name, committed)
        self.readers, self._by_name = readers, {each.name: each for each in readers.values()}
        self._assignment, self.is_assigned = None, True
        self._answered_at = anyio.current_time()

    def _reader_for(
        self, partition: TopicPartition, committed: Committed, first: int, end: int
    ) -> PartitionReader:
        """Return a new reader for a partition whose messages lie from `first` to `end`."""
        start, found = committed[0], handover.decode(committed[1] or "")
        if start < 0:
            start = end if self._from_latest else first
        elif max(start, found.delivered if found else 0) > end:  # The topic has been recreated.
            start, found = first, found and found._replace(delivered=first)
        reader = self._new_reader(f"{partition.topic}/{partition.partition}", start, found)
        if start > first and self._owner.warm_up_us():
            reader.offset, reader.seeks_warm_up = start - 1, True
        return reader
