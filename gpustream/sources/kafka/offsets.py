"""Commits each partition's offset once the sinks have its records, with a hand-over note."""

import logging
from typing import Any

import anyio
from aiokafka import TopicPartition, errors

from gpustream.sources.kafka import handover
from gpustream.sources.kafka.reader import PartitionReader
from gpustream.sources.partitions import SafeOffsets
from gpustream.throttle import Throttle
from gpustream.wording import counted

logger = logging.getLogger(__name__)

# The first is the protocol's limit on metadata, and the second is a broker's default for
# `offset.metadata.max.bytes`. The room shrinks whenever a broker refuses a note as too large.
_MOST_ROOM, _USUAL_ROOM = 32_000, 4096
_COMMIT_TIMEOUT_SECONDS = 5.0

Committed = tuple[int, str]
"""This is an offset and its metadata."""


class Offsets:
    """This commits offsets, and remembers them so as to recognise its own after a rebalance."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._room = _MOST_ROOM
        self._marks: dict[str, SafeOffsets] = {}
        self._committed: dict[str, Committed] = {}
        self._throttle = Throttle()
        self._lock = anyio.Lock()

    def is_ours(self, reader: PartitionReader, found: Committed) -> bool:
        """Return whether the committed offset is still ours, so no other copy has been here."""
        return self._committed.get(reader.name) == found

    def keep(self, found: dict[str, Committed]) -> None:
        """Remember the group's offsets, by reader name, and forget all other partitions."""
        self._committed = found
        self._marks = {name: mark for name, mark in self._marks.items() if name in found}

    async def commit(self, consumer: Any, readers: dict[TopicPartition, PartitionReader]) -> None:
        """Commit the offsets that have advanced.

        A commit that fails in a rebalance or an outage is not repeated. The worst result is
        duplicates.
        """
        with anyio.move_on_after(_COMMIT_TIMEOUT_SECONDS):
            async with self._lock:
                try:
                    await self._commit(consumer, readers)
                except (errors.CommitFailedError, errors.IllegalStateError) as error:
                    logger.debug("%s: not committed: %s", self._source, error)
                except errors.OffsetMetadataTooLargeError:
                    self._room = _USUAL_ROOM if self._room > _USUAL_ROOM else self._room // 2

    async def _commit(self, consumer: Any, readers: dict[TopicPartition, PartitionReader]) -> None:
        due = {
            partition: (reader.safe, self._committable(reader, reader.safe))
            for partition, reader in readers.items()
            if reader.safe and reader.safe is not self._marks.get(reader.name)
        }
        if due:
            await consumer.commit({partition: offset for partition, (_, offset) in due.items()})
        for mark, committed in due.values():
            self._marks[mark.partition], self._committed[mark.partition] = mark, committed

    def _committable(self, reader: PartitionReader, mark: SafeOffsets) -> Committed:
        """Return the offset and the note to commit, and warn if alerts do not fit in the note."""
        text, left_out = handover.encode(
            handover.HandOverNote(mark.delivered, mark.alerts), self._room
        )
        if left_out and self._throttle.allows():
            logger.warning(
                "%s: %s of one partition would not be handed on at a rebalance; "
                "raise the brokers' offset.metadata.max.bytes, or use more partitions",
                self._source,
                counted(left_out, "firing alert"),
            )
        return max(reader.start, mark.closed or 0), text
