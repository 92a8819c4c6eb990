"""One stay in a consumer group: taking partitions, reading them and handing them on."""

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
# Few enough to stay in the processor's cache on their way to a sink.
_MOST_AT_ONCE = 256

NewReader = Callable[[str, int, handover.HandOverNote | None], PartitionReader]


class GroupMember(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(
        self, name: str, consumer: Any, owner: PartitionOwner, new: NewReader, from_latest: bool
    ) -> None:
        self.readers: dict[TopicPartition, PartitionReader] = {}
        self.is_assigned = False
        """False while the group is dealing out its partitions."""
        self._name, self._consumer, self._owner = name, consumer, owner
        self._new_reader, self._from_latest = new, from_latest
        self._offsets = Offsets(name)
        self._by_name: dict[str, PartitionReader] = {}
        self._batches: deque[Batch] = deque()
        self._dealt: set[TopicPartition] | None = None
        self._round = 0
        self._looked = self._committed = self._answered = anyio.current_time()
        self._left = math.inf
        """When `read` last returned, unless it is running."""
        self._polled_ms = 0
        self._changed = Signal()

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        had_them, self._answered = self.is_assigned, min(anyio.current_time(), self._left)
        self.is_assigned, self._dealt, self._round = False, None, self._round + 1
        if had_them:
            await self.hand_over(HAND_OVER_SECONDS)

    def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        self._consumer.pause(*assigned)  # until each has been given its place
        self._dealt = assigned
        # At once, since `read` may be waiting for a sink.
        self.readers = {one: reader for one, reader in self.readers.items() if one in assigned}
        kept = {reader.name for reader in self.readers.values()}
        self._batches = deque(batch for batch in self._batches if partition_of(batch) in kept)
        self._owner.keep(self._name, kept)
        logger.info("%s: reading %s", self._name, counted(len(assigned), "partition"))

    async def hand_over(self, seconds: float) -> None:
        """What the sinks have not taken by then, the next owner reads again."""
        with anyio.move_on_after(seconds):
            while not self._owner.flush():
                with anyio.move_on_after(FETCH_SECONDS):
                    await self._changed.wait()
        await self._offsets.commit(self._consumer, self.readers)

    def acknowledge(self, mark: SafeOffsets) -> None:
        if reader := self._by_name.get(mark.partition):
            if mark.alerts is not (reader.safe and reader.safe.alerts):
                self._committed = -math.inf  # or a kill would leave the next owner unaware of one
            reader.safe = mark
            self._changed.notify()

    def lag(self) -> int | None:
        """None while it is not being read, as nothing is fetched then."""
        if not self.is_assigned or self._is_held_up():
            return None
        ends = ((self._consumer.highwater(one), own) for one, own in self.readers.items())
        return sum(max(0, (end or 0) - reader.offset) for end, reader in ends)

    def blind_spot(self) -> str | None:
        readers = self.readers.values()
        if self._is_held_up():
            return "it waits for a sink"
        if not self.is_assigned:
            return "the group is dealing out its partitions"
        if any(reader.is_warming for reader in readers):
            return "it is warming up from earlier messages"
        limit_ms = self._polled_ms - _SILENCE_SECONDS * 1000
        if count := sum(0 < reader.polled_ms < limit_ms for reader in readers):
            return f"no broker answers for {counted(count, 'partition')}"
        return None

    async def read(self) -> Batch:
        # A wait for the sinks is not the brokers' silence.
        self._answered += max(0.0, anyio.current_time() - self._left)
        self._left = math.inf
        while not self._batches:
            silence = anyio.current_time() - self._answered
            if self.is_assigned and self.readers and silence > _SILENCE_SECONDS:
                raise GpustreamError("no broker answers")
            if not self.is_assigned and silence > _JOIN_SECONDS:
                raise GpustreamError("it cannot join its group; do the brokers answer?")
            with anyio.move_on_after(_SILENCE_SECONDS):
                await self._step()
        self._left = anyio.current_time()
        return self._batches.popleft()

    def _is_held_up(self) -> bool:
        return anyio.current_time() - self._left > _HELD_UP_SECONDS

    async def _step(self) -> None:
        now = anyio.current_time()
        if (dealt := self._dealt) is not None:
            with contextlib.suppress(errors.IllegalStateError):  # it has been dealt again
                await self._take(dealt)
        elif self.is_assigned and now - self._committed >= _COMMIT_SECONDS:
            self._committed = now
            await self._offsets.commit(self._consumer, self.readers)
        elif self.is_assigned and now - self._looked >= FETCH_SECONDS:
            self._looked = now
            await self._look_for_ends()
        else:
            await self._fetch()

    async def _fetch(self) -> None:
        """During a rebalance too, as this is where the group's errors are raised."""
        began = self._round
        found = await self._consumer.getmany(
            timeout_ms=FETCH_SECONDS * 1000, max_records=_MOST_AT_ONCE
        )
        if not self.is_assigned or self._round != began:
            return
        now_us, lasts = node.now_us(), {}
        for partition, messages in found.items():
            if (reader := self.readers[partition]).seeks_warm_up:
                lasts[partition] = messages[0]
            else:
                self._batches += reader.batches(messages, now_us)
        if lasts:
            await self._go_back(lasts)

    async def _go_back(self, lasts: dict[TopicPartition, Any]) -> None:
        """From each one's last message before its start, by as much as the transforms need."""
        for partition in lasts:  # in case the broker does not answer
            self._consumer.seek(partition, self.readers[partition].offset)
        began, span_ms = self._round, self._owner.warm_up_us() // 1000
        times = {one: max(0, (last.timestamp or 0) - span_ms) for one, last in lasts.items()}
        places = await self._consumer.offsets_for_times(times)
        for partition in lasts if self._round == began else ():
            reader, place = self.readers[partition], places.get(partition)
            reader.seeks_warm_up = False
            reader.offset = min(place.offset if place else reader.start, reader.start)
            self._consumer.seek(partition, reader.offset)

    async def _look_for_ends(self) -> None:
        consumer, began = self._consumer, self._round
        for partition, reader in list(self.readers.items()):
            offset = await consumer.position(partition)
            if self._round != began:
                return
            polled_ms, end = consumer.last_poll_timestamp(partition), consumer.highwater(partition)
            if (polled_ms or 0) <= reader.polled_ms:
                continue
            reader.polled_ms, self._answered = polled_ms, anyio.current_time()
            self._polled_ms = max(self._polled_ms, polled_ms)
            if offset >= end:
                self._batches += reader.reach_end(offset, polled_ms * 1000)

    async def _take(self, dealt: set[TopicPartition]) -> None:
        consumer, began = self._consumer, self._round
        # `committed` would leave out the metadata.
        found = await consumer._coordinator.fetch_committed_offsets(list(dealt)) if dealt else {}
        firsts = await consumer.beginning_offsets(list(dealt)) if dealt else {}
        ends = await consumer.end_offsets(list(dealt)) if dealt else {}
        if self._round != began:
            return
        readers, committed = {}, {}
        for one in dealt:
            own: Committed = (found[one].offset, found[one].metadata) if one in found else (-1, "")
            reader = self.readers.get(one)
            if not reader or not self._offsets.is_ours(reader, own):
                reader = self._begin(one, own, firsts[one], ends[one])
            readers[one], committed[reader.name] = reader, own
            consumer.seek(one, reader.offset)
        consumer.resume(*dealt)
        self._offsets.keep(committed)
        self._owner.keep(self._name, committed)
        self.readers, self._by_name = readers, {one.name: one for one in readers.values()}
        self._dealt, self.is_assigned, self._answered = None, True, anyio.current_time()

    def _begin(
        self, one: TopicPartition, committed: Committed, first: int, end: int
    ) -> PartitionReader:
        start, found = committed[0], handover.decode(committed[1] or "")
        if start < 0:
            start = end if self._from_latest else first
        elif max(start, found.delivered if found else 0) > end:  # the topic has been made anew
            start, found = first, found and found._replace(delivered=first)
        reader = self._new_reader(f"{one.topic}/{one.partition}", start, found)
        if start > first and self._owner.warm_up_us():
            reader.offset, reader.seeks_warm_up = start - 1, True
        return reader
