"""Fetches messages for a set of `LogPosition`s, at most one in each partition."""

import contextlib
from collections.abc import Collection
from typing import Any

import anyio
from aiokafka import TopicPartition, errors

from gpustream.net import kafka
from gpustream.sources.kafka import consumers
from gpustream.sources.kafka.log_position import LogPosition

FETCH_SECONDS = 0.25
# A batch is small enough to stay in the processor's cache on its way to a sink.
_MOST_AT_ONCE = 256
_LOOK_UP_SECONDS = 2.0
# After a longer gap between two answers, the broker may have restarted with a shorter log. A reader
# that is far from the end has longer gaps, and is less likely to be affected.
_GAP_AT_END_MS, _GAP_BEHIND_MS = 2000, 10_000


class Fetcher:
    """This is one consumer outside any group. Call `open`, and `close` if that succeeds."""

    def __init__(self, cluster: kafka.ClusterOptions) -> None:
        self._cluster = cluster
        self._positions: dict[TopicPartition, LogPosition] = {}
        self._next: dict[TopicPartition, int | None] = {}
        """This is the offset from which the consumer will give each partition's next messages."""
        self._fetched: Collection[TopicPartition] = ()

    async def open(self) -> None:
        """Connect to the brokers."""
        self._consumer = await consumers.start(
            self._cluster,
            auto_offset_reset="none",
            # A fetch for each agent's poll would cost more than its records do.
            fetch_min_bytes=256 << 10,
            fetch_max_wait_ms=round(FETCH_SECONDS * 1000),
            fetch_max_bytes=4 << 20,
            max_partition_fetch_bytes=256 << 10,
            request_timeout_ms=10_000,
        )

    async def close(self) -> None:
        """Close the connections."""
        await consumers.stop(self._consumer)

    def follow(self, positions: dict[TopicPartition, LogPosition]) -> None:
        """Fetch for these positions from now on. Each partition must have a leader."""
        if positions.keys() != self._positions.keys():
            self._next.clear()
            if positions:
                self._consumer.assign(list(positions))
            else:
                self._consumer.unsubscribe()
        self._positions, self._fetched = positions, ()
        self._seek(positions)

    async def fetch(
        self, partitions: Collection[TopicPartition]
    ) -> dict[TopicPartition, list[Any]]:
        """Wait briefly for messages of these partitions, or with none named, of all.

        Each list must then be given to `new_messages`.
        """
        self._seek(self._fetched)
        try:
            found: dict[TopicPartition, list[Any]] = await self._consumer.getmany(
                *partitions, timeout_ms=FETCH_SECONDS * 1000, max_records=_MOST_AT_ONCE
            )
        except errors.OffsetOutOfRangeError as error:
            # The error may be about a partition that has since been given up.
            self._fetched = [each for each in error.args[0] if each in self._positions]
            for partition in self._fetched:
                await self._find_log(partition)
            return {}
        self._fetched = list(found)
        asked = {partition: self._next[partition] for partition in found}
        self._next |= {partition: messages[-1].offset + 1 for partition, messages in found.items()}
        return {each: found[each] for each in found if asked[each] == self._positions[each].wanted}

    def new_messages(self, partition: TopicPartition, messages: list[Any]) -> list[Any]:
        """Return those of the fetched messages that come next for the partition's position.

        Any that are not then processed will be fetched again.
        """
        position = self._positions[partition]
        wanted = position.wanted
        self._note_answer(partition, position)
        return position.accept(messages) if position.wanted == wanted else []

    async def note_answers(self) -> None:
        """Note in each position where its log ends, even if that has had no new messages."""
        for partition, position in self._positions.items():
            is_following = self._next[partition] == position.offset and not position.is_in_doubt
            if is_following:  # The consumer passes over the markers of transactions by itself.
                position.offset = self._next[partition] = await self._consumer.position(partition)
            was_asked, polled_ms = self._next[partition] == position.wanted, position.polled_ms
            is_in_doubt = position.is_in_doubt
            self._note_answer(partition, position)
            if was_asked and is_in_doubt and position.polled_ms != polled_ms:
                position.note_nothing_more()
        self._seek(self._positions)

    async def check_first_messages(self) -> None:
        """Tell each position which message its log begins with, if the brokers say so quickly."""
        positions = {
            each: (position, position.restarts) for each, position in self._positions.items()
        }
        for partition, first in (await self._look_up_times(dict.fromkeys(positions, 0))).items():
            position, restarts = positions[partition]
            if first and restarts == position.restarts:
                position.note_first_message(first.offset, first.timestamp)

    async def end_offset(self, partition: TopicPartition) -> int:
        """Return the offset that the partition's next message will get."""
        return int((await self._consumer.end_offsets([partition]))[partition])

    async def extent(self, partition: TopicPartition) -> tuple[int, int]:
        """Return the offset of the partition's first message, and that which its next will get."""
        first = (await self._consumer.beginning_offsets([partition]))[partition]
        return first, await self.end_offset(partition)

    async def offset_before(self, partition: TopicPartition, offset: int, span_ms: int) -> int:
        """Return the offset that lies `span_ms` before the message that precedes `offset`."""
        consumer = self._consumer
        first, end = await self.extent(partition)
        if not first < offset <= end:
            return offset
        consumer.assign([partition])
        consumer.seek(partition, offset - 1)
        sent_ms = (await consumer.getone()).timestamp or 0
        consumer.unsubscribe()
        found = await consumer.offsets_for_times({partition: max(0, sent_ms - span_ms)})
        return min(offset, found[partition].offset) if found[partition] else offset

    def _seek(self, partitions: Collection[TopicPartition]) -> None:
        for partition in partitions:
            if (wanted := self._positions[partition].wanted) != self._next.get(partition):
                self._consumer.seek(partition, wanted)
                self._next[partition] = wanted

    def _note_answer(self, partition: TopicPartition, position: LogPosition) -> None:
        """Note the broker's latest answer for a partition, and doubt the log after a gap."""
        polled_ms = self._consumer.last_poll_timestamp(partition) or 0
        if polled_ms and polled_ms != position.polled_ms:
            longest_ms = _GAP_AT_END_MS if position.is_at_end else _GAP_BEHIND_MS
            if position.polled_ms and polled_ms - position.polled_ms > longest_ms:
                position.verify_again()
            position.note_answer(polled_ms, self._consumer.highwater(partition))

    async def _find_log(self, partition: TopicPartition) -> None:
        """Tell a position that is outside its log where that log lies."""
        position, consumer = self._positions[partition], self._consumer
        wanted, self._next[partition] = position.wanted, None
        with anyio.move_on_after(_LOOK_UP_SECONDS), contextlib.suppress(errors.KafkaTimeoutError):
            first, end = await self.extent(partition)
            since = (await consumer.offsets_for_times({partition: position.since_ms}))[partition]
            if position.wanted == wanted:
                position.note_out_of_range(first, end, since.offset if since else end)

    async def _look_up_times(self, times: dict[TopicPartition, int]) -> dict[TopicPartition, Any]:
        with anyio.move_on_after(_LOOK_UP_SECONDS), contextlib.suppress(errors.KafkaError):
            return dict(await self._consumer.offsets_for_times(times))
        return {}
