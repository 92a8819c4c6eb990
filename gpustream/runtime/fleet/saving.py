"""Writes the partitions' state to the state topic, and then commits their offsets.

Writing and committing are separate loops, so that an alert, which waits for its note to be written,
does not wait for the group's coordinator too.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import anyio
from aiokafka import TopicPartition, errors

from gpustream.errors import describe
from gpustream.net import kafka
from gpustream.net.kafka_producer import Message
from gpustream.runtime.fleet import moves
from gpustream.runtime.fleet.owned import OwnedPartitions
from gpustream.runtime.fleet.partition import Partition
from gpustream.runtime.fleet.saved_forms import ARRIVAL, DEPARTURE, NOTE, Key
from gpustream.runtime.fleet.saved_partition import NO_GENERATION, SavedPartition
from gpustream.runtime.fleet.state_reading import GENERATION_HEADER
from gpustream.sources.kafka.commits import CommitInfo, Committed
from gpustream.sources.kafka.connection import Connection
from gpustream.sources.kafka.membership import Membership
from gpustream.wakeup import Signal

logger = logging.getLogger(__name__)

_WRITE_SECONDS, _RETRY_SECONDS, _COMMIT_SECONDS = 0.25, 2.0, 0.5


class _Write:
    """This gathers the messages of one write, and knows what to do as each is confirmed."""

    def __init__(self, state_partitions: int) -> None:
        self.messages: dict[int, list[Message]] = defaultdict(list)
        self.unconfirmed: dict[int, int] = defaultdict(int)
        """This counts each partition's changes that the brokers have not confirmed."""
        self._count = state_partitions
        self._actions: dict[int, Callable[[int], None]] = {}

    def add_changes(self, saved: SavedPartition) -> None:
        """Add what has changed in a partition's state."""
        if saved.state_partition != (place := saved.number % self._count):
            saved.start_over(place)
        headers = _headers(saved.generation)
        for key, value in saved.changes().items():
            self.unconfirmed[saved.number] += 1
            message = Message(saved.encode_key(key), value, headers)
            self._add(place, message, partial(self._confirm, saved, key, value))

    def add_departures(self, saved: SavedPartition, partition_count: int) -> None:
        """Send each host that has left a partition, and has been saved as such, to its new one."""
        for key, value in saved.of_kind(DEPARTURE).items():
            if saved.is_written(key):
                number = kafka.hash_of(moves.host_of(key)) % partition_count
                arrival = saved.encode_key(key._replace(kind=ARRIVAL), number)
                message = Message(arrival, value, _headers(NO_GENERATION))
                self._add(number % self._count, message, partial(_delete, saved, key))

    def note_stored(self, _: TopicPartition, messages: Sequence[Message], offset: int) -> None:
        """Act on a batch of messages that the brokers have confirmed."""
        for number, message in enumerate(messages):
            self._actions[id(message)](offset + number)

    def _add(self, place: int, message: Message, action: Callable[[int], None]) -> None:
        self.messages[place].append(message)
        self._actions[id(message)] = action

    def _confirm(self, saved: SavedPartition, key: Key, value: bytes | None, offset: int) -> None:
        saved.note_written(key, value, offset)
        self.unconfirmed[saved.number] -= 1


class Saver:
    """This saves for as long as one connection lasts."""

    def __init__(
        self, owned: OwnedPartitions, connection: Connection, membership: Membership
    ) -> None:
        self.first_count = 0
        """The topic had this many partitions when the group began to read it."""
        self._owned, self._membership = owned, membership
        self._state_topic, self._topics = connection.state_topic, connection.topics
        self._holds: list[Callable[[], None]] = []
        self._held_at = 0.0
        self._wake = Signal()
        self._writing = anyio.Lock()
        self._safe: dict[TopicPartition, tuple[Partition, Committed]] = {}
        self._committed: dict[TopicPartition, Committed] = {}
        self._absorbed: list[tuple[SavedPartition, SavedPartition]] = []
        """Each pair is a partition, and a vanished one whose hosts it has taken. The second is
        deleted once the first has been written."""

    def hold_until_saved(self) -> None:
        """Keep the next alerts from the sinks until the present changes have been written."""
        # A hold ends by itself after a time, so a slow write needs more than one.
        now = anyio.current_time()
        if self._state_topic.is_working and (
            not self._holds or now - self._held_at > _WRITE_SECONDS
        ):
            self._held_at = now
            self._holds.append(self._owned.context.store.hold_back())
            self._wake.notify()

    def absorb(self, partition: Partition, others: list[SavedPartition]) -> None:
        """Let a partition pass on the hosts of these others, which no longer exist."""
        for other in others:
            partition.inherit(other)
            other.claim(0)
            for key in list(other.entries):
                other.delete(key)
            self._absorbed.append((partition.saved, other))

    async def keep_writing(self) -> None:
        """Write the changes as they come, until cancelled."""
        while True:
            if not self._holds:
                with anyio.move_on_after(_WRITE_SECONDS):
                    await self._wake.wait()
            await self.write()
            if not self._state_topic.is_working:
                await anyio.sleep(_RETRY_SECONDS if self._state_topic.count else _WRITE_SECONDS)

    async def keep_committing(self) -> None:
        """Commit the offsets that are safe, until cancelled."""
        while True:
            await anyio.sleep(_COMMIT_SECONDS)
            if self._membership.is_assigned:
                await self.commit()

    async def write(self) -> None:
        """Write the checkpoints that have become safe, and everything else that has changed."""
        async with self._writing:
            holds, self._holds = self._holds, []
            try:
                await self._write()
            finally:
                for let_go in holds:
                    let_go()

    async def commit(self) -> None:
        """Commit the offsets whose state has been written. A failure only means more repeats."""
        started = self._owned.started
        self._safe = {
            place: safe
            for place, safe in self._safe.items()
            if started.get(place.partition) is safe[0]
        }
        due = {
            place: offset
            for place, (partition, offset) in self._safe.items()
            if partition.is_confirmed and self._committed.get(place) != offset
        }
        try:
            with anyio.move_on_after(kafka.REQUEST_SECONDS):
                self._committed |= {
                    place: due[place] for place in await self._membership.commit(due)
                }
        except (errors.GroupAuthorizationFailedError, errors.TopicAuthorizationFailedError):
            raise
        except errors.KafkaError as error:
            logger.debug("%s: not committed: %s", self._owned.context.options.name, describe(error))

    def commit_all_again(self) -> None:
        """Forget what has been committed, since the offsets go when a topic is deleted."""
        self._committed.clear()

    async def _write(self) -> None:
        state_topic, owned = self._state_topic, self._owned
        write, offsets = _Write(state_topic.count), {}
        for partition in owned.confirmed():
            partition.save_safe_checkpoints()
            if partition.is_state_unread and not state_topic.refusal:
                continue
            offsets[partition] = partition.safe_offsets()
            if (
                state_topic.count
                and not partition.is_state_unread
                and not partition.saved.is_fenced
            ):
                write.add_changes(partition.saved)
                write.add_departures(partition.saved, self._topics.count)
        self._absorbed = [pair for pair in self._absorbed if pair[1].changes()]
        for heir, other in self._absorbed:
            inherited = heir.of_kind(DEPARTURE) | heir.of_kind(NOTE)
            if state_topic.count and all(map(heir.is_written, inherited)):
                write.add_changes(other)
        if write.messages:
            await state_topic.write(write.messages, write.note_stored)
        owned.can_save = not state_topic.refusal
        for partition, safe in offsets.items():
            saved = partition.saved
            info = CommitInfo(saved.generation, self.first_count)
            if owned.can_save:
                if write.unconfirmed[saved.number] or saved.is_fenced or not saved.is_fully_written:
                    continue
                info = CommitInfo(
                    saved.generation, self.first_count, saved.state_partition, saved.first_offset
                )
            for topic, offset in (safe or {}).items():
                self._safe[TopicPartition(topic, saved.number)] = (
                    partition,
                    Committed(offset, info.encode()),
                )


def _headers(generation: int) -> list[tuple[str, bytes]]:
    return [(GENERATION_HEADER, str(generation).encode())]


def _delete(saved: SavedPartition, key: Key, offset: int) -> None:
    saved.delete(key)
