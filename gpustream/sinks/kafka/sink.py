"""Writes each record to Kafka as one message, keyed by host so that each host's records stay in
order.
"""

import logging
from collections import defaultdict
from functools import lru_cache
from typing import Annotated, Any, Literal

import anyio
from aiokafka import AIOKafkaProducer, errors
from aiokafka.partitioner import murmur2

from gpustream.component import Check
from gpustream.formats import jsonl, line
from gpustream.net import kafka
from gpustream.options import OptionError, not_empty
from gpustream.records import KINDS, Kind, Record
from gpustream.sinks.base import Blocked, Rejected, Retry, Sink, SinkOptions
from gpustream.sinks.kafka import producer

logger = logging.getLogger(__name__)

_BATCH_BYTES = 256 << 10
# A broker is given this long to create a topic that it is asked about.
_TOPIC_SECONDS = 2.0
_TOO_LARGE_ERRORS = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)


class KafkaOptions(kafka.ClusterOptions, SinkOptions):
    """These are the options of the `kafka` sink."""

    topic: kafka.Topic | Annotated[dict[Literal[Kind, "default"], kafka.Topic], not_empty]
    """The topic's name, or a mapping from each kind of record (or `default`) to a name. A kind with
    no topic is not sent."""
    format: Literal["json", "line"] = "json"
    """The format of each message: JSON, or InfluxDB's line protocol."""
    compression: Literal["none", "gzip", "snappy", "lz4", "zstd"] = "gzip"
    """The compression of each batch of messages."""

    def __post_init__(self) -> None:
        for kind in self.records or ():
            if kind not in self.topics():
                raise OptionError(f"`records` has {kind}, which needs a topic here", "topic")

    def topics(self) -> dict[Kind, str]:
        """Return the topic for each kind of record that has one."""
        if isinstance(self.topic, str):
            return dict.fromkeys(KINDS, self.topic)
        default = self.topic.get("default")
        return {kind: name for kind in KINDS if (name := self.topic.get(kind, default))}


class Kafka(Sink):
    """This sink writes records through an idempotent producer, which waits for all replicas that
    are in sync.
    """

    options: KafkaOptions
    takes_compact = True
    keeps_strict_order = True
    ping_interval = 30.0

    def __init__(self, options: KafkaOptions) -> None:
        super().__init__(options)
        self._topics = options.topics()
        self._encode = jsonl.encode if options.format == "json" else line.encode
        self._producer: Any = None
        self._unchecked_topics = {self._topics[kind] for kind in self.kinds()}

    def kinds(self) -> tuple[Kind, ...]:
        return self.options.records or tuple(self._topics)

    def check(self, check: Check) -> None:
        self.options.check_tls(check)
        if not self.options.records and "alert" not in self._topics:
            check.warn("alerts have no topic here, so they are not sent; add one", "topic")

    async def probe(self, host: str) -> str:
        topics = sorted(self._unchecked_topics)
        try:
            await self._connect()
            advice = "; create it, unless the brokers create topics"
            await kafka.partition_counts(self._producer.client, topics, advice)
        finally:
            await self.close()
        return f"found {', '.join(topics)}"

    async def open(self) -> None:
        await self._connect()
        # Topics are checked now, or a mistake in the alerts' topic would show only with an alert.
        while self._unchecked_topics:
            try:
                await self._partition_count(self._unchecked_topics.pop())
            except Blocked as error:
                logger.warning("%s: %s", self.options.name, error)

    async def _connect(self) -> None:
        options = self.options
        self._producer = AIOKafkaProducer(
            **options.connection(),
            enable_idempotence=True,
            compression_type=None if options.compression == "none" else options.compression,
            max_batch_size=min(_BATCH_BYTES, options.max_message_size),
            # This is shorter than the sink's deadline, so that aiokafka can say what went wrong.
            request_timeout_ms=max(1, round((options.timeout or 10) * 800)),
        )
        await kafka.start(self._producer)

    async def write(self, records: list[Record]) -> None:
        # Nothing is sent before all are checked, or halving the batch would repeat messages.
        messages = [self._message(record) for record in records]
        if self._producer is None:
            await self.open()
        try:
            await self._send(messages)
        except _TOO_LARGE_ERRORS as error:
            await self.close()  # The producer's sequence numbers are now ahead of the broker's.
            raise Rejected(f"too large for the broker: {error}") from None
        except errors.KafkaError as error:
            raise Retry(str(error)) from None

    async def ping(self) -> None:
        if self._producer is None:
            await self.open()
        if not await self._producer.client.force_metadata_update():
            raise Retry("no broker answers")

    async def close(self) -> None:
        closing, self._producer = self._producer, None
        if closing:
            await producer.abandon(closing)

    def _message(self, record: Record) -> tuple[str, bytes, bytes]:
        """Return a record's topic, key and value. Raise Rejected if it cannot be a message."""
        value = self._encode(record)
        if not value:
            raise Rejected("line protocol can hold none of a record's values")
        if len(value) > self.options.max_message_size:
            raise Rejected(f"a record of {len(value):,} bytes is over `max_message_size`")
        return self._topics[record.kind], record.tags["host"].encode(), value

    async def _send(self, messages: list[tuple[str, bytes, bytes]]) -> None:
        """Send the messages to their partitions, and wait until the brokers have confirmed all."""
        topics = {topic for topic, _, _ in messages}
        partition_counts = {topic: await self._partition_count(topic) for topic in topics}
        partitions = defaultdict(list)
        for topic, key, value in messages:
            partitions[topic, _hash(key) % partition_counts[topic]].append((key, value))
        pending = []
        try:
            for (topic, partition), pairs in partitions.items():
                for batch in self._batches(pairs):
                    sent = await self._producer.send_batch(batch, topic, partition=partition)
                    pending.append(sent)
            for sent in pending:
                await sent
        finally:
            for sent in pending:
                if not sent.cancel() and not sent.cancelled():
                    sent.exception()  # Otherwise asyncio logs it as never retrieved.

    async def _partition_count(self, topic: str) -> int:
        """Return how many partitions a topic has. Raise Blocked if it is missing or forbidden."""
        client = self._producer.client
        with anyio.move_on_after(min(_TOPIC_SECONDS, (self.options.timeout or 10) / 5)):
            try:
                return len(await self._producer.partitions_for(topic))
            except errors.TopicAuthorizationFailedError:
                raise Blocked(f"this user may not write to the topic {topic!r}") from None
            except errors.UnknownTopicOrPartitionError:
                pass
        if not await client.force_metadata_update():
            raise Retry("no broker answers")
        if partitions := client.cluster.partitions_for_topic(topic):
            return len(partitions)
        raise Blocked(f"the topic {topic!r} does not exist")

    def _batches(self, pairs: list[tuple[bytes, bytes]]) -> list[Any]:
        """Pack keys and values into the producer's batches.

        The producer's own `send` would cost several times as much for each message.
        """
        batches = [self._producer.create_batch()]
        for key, value in pairs:
            while batches[-1].append(key=key, value=value, timestamp=None) is None:
                batches.append(self._producer.create_batch())
        return batches


@lru_cache(maxsize=16384)
def _hash(key: bytes) -> int:
    """Hash a key as Java's default partitioner does, so that both choose the same partition."""
    return int(murmur2(key)) & 0x7FFFFFFF
