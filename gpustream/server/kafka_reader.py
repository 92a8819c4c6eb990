"""Reads every partition of one topic into the cluster.

The server joins no consumer group. Its positions are in its own database, in the same transactions
as the records before them, so after a kill it carries on exactly where its tables stand.
"""

import logging
import math
import time
from sqlite3 import Connection
from typing import Any

import anyio
import anyio.lowlevel
import msgspec
from aiokafka import TopicPartition

from gpustream.errors import describe
from gpustream.formats.jsonl import BadRecord, UnknownKind
from gpustream.node import now_us
from gpustream.server import intake
from gpustream.server.cluster import Cluster
from gpustream.server.liveness import Channel
from gpustream.server.store import inventory
from gpustream.server.store.database import Database
from gpustream.sources.kafka.fetcher import FETCH_SECONDS, Fetcher
from gpustream.sources.kafka.log_position import LogPosition, SavedLogPosition
from gpustream.sources.kafka.topics import SILENCE_SECONDS, Topics
from gpustream.sources.server import ServerKafkaOptions
from gpustream.throttle import Throttle
from gpustream.wording import counted, shorten

logger = logging.getLogger(__name__)

RECENT_MESSAGES = 1_000_000
"""With `from: recent`, a new server begins this far before the end of the topic."""
_CONNECT_SECONDS, _RETRY_SECONDS = 15.0, 2.0
_SAVE_SECONDS, _FIRST_MESSAGES_SECONDS = 5.0, 3.0
# A partition is behind if it has not been read to its end for this long.
_BEHIND_SECONDS = 5.0
_LONG_BEHIND_SECONDS = 600.0
_MOST_UNCOMMITTED = 20_000
# Every sample that gpustream encodes begins like this, so most need not be parsed.
_SAMPLE_START = b'{"v":1,"kind":"sample"'


class TopicReader:
    """This reads until it is cancelled, and connects again after any failure."""

    def __init__(
        self,
        options: ServerKafkaOptions,
        topic: str,
        cluster: Cluster,
        db: Database,
        channels: dict[str, Channel],
    ) -> None:
        self.records_read = self.records_skipped = 0
        self._options, self._topic = options, topic
        self._cluster, self._db, self._channels = cluster, db, channels
        self._positions: dict[int, LogPosition] = {}
        self._saved_at: dict[int, float] = {}
        self._failure = "it is connecting"
        self._sound_at = self._caught_up_at = time.monotonic()
        self._skip_log = Throttle()
        self._is_new = db.read_now(_saved_position, self._channel_name(0)) is None
        """This is true until the first place in each partition has been chosen. A partition that
        is added later is read from its start."""
        # Until the partitions are known, this stands for them, and is never listening.
        channels[self._channel_name("")] = Channel()

    def is_catching_up(self) -> bool:
        """Return whether old messages are being read, whose alerts may well have ended since."""
        limit = time.monotonic() - _BEHIND_SECONDS
        channels = map(self._channel, self._positions)
        return any(channel.until < limit < channel.answered_at for channel in channels)

    def blind_spot(self) -> str | None:
        """Return why the latest messages may not have been read, if there is a reason."""
        if trouble := self._trouble():
            return trouble
        return f"it is catching up with the topic {self._topic}" if self.is_catching_up() else None

    def outage(self) -> str | None:
        """Return why the topic, or a part of it, has not been read for a while."""
        now = time.monotonic()
        if not (trouble := self._trouble()):
            self._sound_at = now
        if not self.is_catching_up():
            self._caught_up_at = now
        if now - self._caught_up_at > _LONG_BEHIND_SECONDS:
            return (
                f"it has not caught up with the topic {self._topic} in ten minutes, and pages wait "
                "for that; if the topic has many samples, give those a topic of their own"
            )
        return trouble if now - self._sound_at > SILENCE_SECONDS else None

    def lag(self) -> int:
        """Return how many messages are known to be waiting."""
        return sum(max(0, (each.end or 0) - each.offset) for each in self._positions.values())

    def save_positions(self) -> None:
        """Store how far each partition has been read."""
        for number in self._positions:
            self._save(number)

    async def run(self) -> None:
        """Read until cancelled."""
        while True:
            try:
                await self._connect_and_read()
            except* TimeoutError:
                self._failure = "no broker answers"
            except* Exception as failures:
                self._failure = describe(failures)
            await anyio.sleep(_RETRY_SECONDS)

    def _trouble(self) -> str | None:
        if self._failure:
            return f"the topic {self._topic} is not being read: {self._failure}"
        limit = time.monotonic() - _BEHIND_SECONDS
        if silent := [n for n in self._positions if self._channel(n).answered_at < limit]:
            numbers = shorten(", ".join(map(str, silent)), 200)
            return f"no broker answers for these partitions of {self._topic}: {numbers}"
        return None

    async def _connect_and_read(self) -> None:
        topics, fetcher = Topics(self._options, (self._topic,)), Fetcher(self._options)
        try:
            with anyio.fail_after(_CONNECT_SECONDS):
                await topics.open()
                await fetcher.open()
        except BaseException:
            await topics.close()
            raise
        try:
            for position in self._positions.values():
                position.verify_again()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(topics.watch)
                tasks.start_soon(self._check_first_messages, fetcher)
                await self._read(topics, fetcher)
        finally:
            await fetcher.close()
            await topics.close()

    async def _read(self, topics: Topics, fetcher: Fetcher) -> None:
        reviewed_at, followed = -math.inf, False
        while True:
            if time.monotonic() - reviewed_at >= FETCH_SECONDS:
                reviewed_at, followed = time.monotonic(), await self._review(topics, fetcher)
            if not followed or self._db.problem or self._db.backlog > _MOST_UNCOMMITTED:
                await anyio.sleep(FETCH_SECONDS / 4)
                continue
            for partition, messages in (await fetcher.fetch([])).items():
                self._take(partition.partition, fetcher.new_messages(partition, messages))
            await anyio.lowlevel.checkpoint()

    async def _review(self, topics: Topics, fetcher: Fetcher) -> bool:
        """Follow the partitions that have a leader, and return whether there are any."""
        partitions = [TopicPartition(self._topic, number) for number in range(topics.count)]
        for number in [number for number in self._positions if number >= topics.count]:
            del self._positions[number], self._channels[self._channel_name(number)]
        readable = list(filter(topics.has_leader, partitions))
        for partition in readable:
            if partition.partition not in self._positions:
                await self._begin(partition, fetcher, topics.count)
        if len(self._positions) == topics.count:
            self._failure, self._is_new = "", False
            self._channels.pop(self._channel_name(""), None)
        else:
            self._failure = "a partition has no leader"
        fetcher.follow({partition: self._positions[partition.partition] for partition in readable})
        await fetcher.note_answers()
        for number, position in self._positions.items():
            self._note_breaks(number)
            if position.polled_ms and not position.is_in_doubt:
                answered_at = time.monotonic() - max(0.0, time.time() - position.polled_ms / 1000)
                self._channel(number).note_answer(answered_at, position.is_at_end)
        return bool(readable)

    async def _begin(self, partition: TopicPartition, fetcher: Fetcher, count: int) -> None:
        """Find the place at which to read a partition that this run has not read yet."""
        number, choice = partition.partition, self._options.from_
        saved = self._db.read_now(_saved_position, self._channel_name(number))
        if not saved:
            saved = SavedLogPosition(None, now_us() // 1000)
            if choice != "earliest" and self._is_new:
                with anyio.fail_after(_CONNECT_SECONDS):
                    first, end = await fetcher.extent(partition)
                offset = end - (RECENT_MESSAGES // count if choice == "recent" else 0)
                saved.offset = offset if offset > first else None
        self._positions[number] = LogPosition(saved)
        self._save(number)

    async def _check_first_messages(self, fetcher: Fetcher) -> None:
        while True:
            await anyio.sleep(_FIRST_MESSAGES_SECONDS)
            await fetcher.check_first_messages()

    def _take(self, number: int, messages: list[Any]) -> None:
        """Take a partition's next messages into the cluster, and store the position with them."""
        if not messages:
            return
        name, changes = self._channel_name(number), self._db.requested
        # A node's clock may be wrong, so a message's own time counts only if it can be that old.
        most_age = time.monotonic() - self._channel(number).until
        now_ms = now_us() // 1000
        for message in messages:
            if (value := message.value or b"").startswith(_SAMPLE_START):
                continue
            try:
                age = (now_ms - (message.timestamp or now_ms)) / 1000
                self._cluster.take(intake.decode(value), name, max(0.0, min(age, most_age)))
                self.records_read += 1
            except UnknownKind as error:
                logger.debug("%s: %s", name, error)
            except BadRecord as error:
                self._skip(f"{name} at offset {message.offset}", error)
        sent_ms = [message.timestamp or 0 for message in messages]
        self._positions[number].advance(messages, min(sent_ms), max(sent_ms))
        is_due = time.monotonic() - self._saved_at.get(number, -math.inf) > _SAVE_SECONDS
        if is_due or self._db.requested != changes:
            self._save(number)

    def _note_breaks(self, number: int) -> None:
        position, name = self._positions[number], self._channel_name(number)
        while position.breaks:
            found = position.breaks.pop(0)
            self._channel(number).since = math.inf  # Heartbeats may be among what has gone.
            if found.cause != "deleted":
                what = "lost its tail" if found.cause == "cut" else "been created again"
                logger.warning("%s has %s, and is read on from there", name, what)
            if found.unread:
                lost = counted(found.unread, "message")
                self._skip(name, f"Kafka has lost or deleted {lost} unread", found.unread)
            self._save(number)

    def _skip(self, place: str, why: object, count: int = 1) -> None:
        self.records_skipped += count
        if self._skip_log.allows():
            logger.warning("%s: %s (%d skipped in all)", place, why, self.records_skipped)

    def _save(self, number: int) -> None:
        self._saved_at[number] = time.monotonic()
        saved = msgspec.json.encode(self._positions[number].saved())
        self._db.write_soon(inventory.save_setting, self._channel_name(number), saved)

    def _channel(self, number: int) -> Channel:
        return self._channels[self._channel_name(number)]

    def _channel_name(self, number: int | str) -> str:
        """Return the name of a partition's channel, under which its position is stored too."""
        return f"kafka {self._topic}/{number}"


def _saved_position(db: Connection, name: str) -> SavedLogPosition | None:
    data = inventory.setting(db, name)
    return msgspec.json.decode(data, type=SavedLogPosition) if data else None
