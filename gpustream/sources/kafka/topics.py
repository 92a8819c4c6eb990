"""Watches a source's topics: whether they exist, and which of their partitions have a leader.

An aiokafka consumer that is assigned a partition with no leader asks for metadata without a pause,
even if that partition is paused. So every consumer here is given only partitions that have one.
"""

from typing import Any

import anyio
from aiokafka import AIOKafkaClient, TopicPartition

from gpustream.errors import GpustreamError
from gpustream.net import kafka

SILENCE_SECONDS = 20.0
"""The brokers, or one partition, count as down once they have not answered for this long."""
_WATCH_SECONDS = 1.0
# A broker that has just started may not know of a topic yet.
_MISSING_SECONDS = 2.5
_UNEQUAL = (
    "its topics differ in partitions, so one host's records would go to different copies; "
    "give every topic the same number"
)


class Topics:
    """This knows the topics' partitions as the brokers described them within the last second."""

    def __init__(self, options: kafka.ClusterOptions, names: tuple[str, ...]) -> None:
        self.names = names
        self.count = 0
        """This is how many partitions each topic has."""
        self.leaderless: frozenset[TopicPartition] = frozenset()
        self._leaderless_since: dict[TopicPartition, float] = {}
        timeout_ms = round(kafka.REQUEST_SECONDS * 1000)
        self._client = AIOKafkaClient(**options.connection(), request_timeout_ms=timeout_ms)

    @property
    def metadata(self) -> Any:
        """This is the latest metadata of the topics, and of any that `include` has added."""
        return self._client.cluster

    def partitions(self, number: int) -> list[TopicPartition]:
        """Return the partition of each topic that has this number."""
        return [TopicPartition(topic, number) for topic in self.names]

    def has_leader(self, partition: TopicPartition) -> bool:
        """Return whether a partition exists and has a leader."""
        return partition.partition < self.count and partition not in self.leaderless

    def leaderless_for(self, seconds: float) -> list[TopicPartition]:
        """Return the partitions that have had no leader for at least this long."""
        limit = anyio.current_time() - seconds
        return [each for each, since in self._leaderless_since.items() if since <= limit]

    async def open(self) -> None:
        """Connect. Raise GpustreamError if a topic is missing, or if they differ in partitions."""
        await kafka.start(self._client)
        if len(set(await kafka.partition_counts(self._client, self.names))) > 1:
            raise GpustreamError(_UNEQUAL)
        if not await self._client.set_topics(self.names) or not all(self._note_metadata()):
            raise GpustreamError("no broker answers")

    async def exists(self, topic: str) -> bool:
        """Return whether a topic exists, without making the brokers create it."""
        return topic in (await self._client.fetch_all_metadata()).topics()

    async def include(self, topic: str, is_wanted: bool = True) -> None:
        """Start or stop watching another topic, which is not one of the source's."""
        await self._client.set_topics([*self.names, topic] if is_wanted else self.names)

    async def refresh(self) -> bool:
        """Ask the brokers for the metadata now, and return whether any of them has answered."""
        return bool(await self._client.force_metadata_update())

    async def watch(self) -> None:
        """Follow the metadata. Raise GpustreamError if a topic or every broker has gone."""
        answered_at = sound_at = anyio.current_time()
        while True:
            await anyio.sleep(_WATCH_SECONDS)
            has_answer = await self.refresh()
            now = anyio.current_time()
            if not has_answer:
                if now - answered_at > SILENCE_SECONDS:
                    raise GpustreamError("no broker answers")
                continue
            sound_at += now - answered_at - _WATCH_SECONDS  # Only what was seen counts as lasting.
            answered_at, counts = now, self._note_metadata()
            if all(counts) and len(set(counts)) == 1:
                sound_at = now
            elif 0 in counts and now - sound_at > _MISSING_SECONDS:
                raise GpustreamError(f"the topic {self.names[counts.index(0)]!r} no longer exists")
            elif now - sound_at > SILENCE_SECONDS:  # Partitions are added to one topic at a time.
                raise GpustreamError(_UNEQUAL)

    async def close(self) -> None:
        """Close the connections."""
        with anyio.move_on_after(0.5, shield=True):
            await self._client.close()

    def _note_metadata(self) -> list[int]:
        """Take in the latest metadata, and return how many partitions each topic has."""
        counts = [len(self.metadata.partitions_for_topic(topic) or ()) for topic in self.names]
        self.count = min(counts) or self.count
        partitions = (each for number in range(self.count) for each in self.partitions(number))
        self.leaderless = frozenset(
            each for each in partitions if not kafka.has_leader(self.metadata, each)
        )
        since, now = self._leaderless_since, anyio.current_time()
        self._leaderless_since = {each: since.get(each, now) for each in self.leaderless}
        return counts
