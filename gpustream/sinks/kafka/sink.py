"""Writes each record to Kafka as one message, keyed by host so that each host's records stay in
order.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Literal

import anyio
from aiokafka import TopicPartition, errors

from gpustream.component import Check
from gpustream.formats import jsonl, line
from gpustream.net import kafka
from gpustream.net.kafka_producer import Message, NoLeader, Producer
from gpustream.options import OptionError, not_empty
from gpustream.records import USUAL_KINDS, Kind, Record
from gpustream.sinks.base import Blocked, Rejected, Retry, Sink, SinkOptions
from gpustream.sinks.kafka.loops import LoopGuard

logger = logging.getLogger(__name__)

_BATCH_BYTES = 256 << 10
# A broker is given this long to create a topic that it is asked about.
_TOPIC_SECONDS = 2.0
_TOO_LARGE_ERRORS = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)

_TopicKey = Literal["sample", "event", "alert", "job", "default"]


class KafkaOptions(kafka.ClusterOptions, SinkOptions):
    """These are the options of the `kafka` sink."""

    topic: kafka.Topic | Annotated[dict[_TopicKey, kafka.Topic], not_empty]
    """The topic's name, or a mapping from each kind of record (or `default`) to a name. A kind with
    no topic is not sent. Heartbeats go to the alerts' topic."""
    format: Literal["json", "line"] = "json"
    """The format of each message: JSON, or InfluxDB's line protocol."""
    compression: Literal["none", "gzip", "snappy", "lz4", "zstd"] = "gzip"
    """The compression of each batch of messages."""

    def __post_init__(self) -> None:
        for kind in self.records or ():
            if kind not in self.topics():
                needed = "the alerts' topic" if kind == "heartbeat" else "a topic"
                raise OptionError(f"`records` has {kind}, which needs {needed} here", "topic")

    def topics(self) -> dict[Kind, str]:
        """Return the topic for each kind of record that has one."""
        given: dict[str, str] = {}
        given.update({"default": self.topic} if isinstance(self.topic, str) else self.topic.items())
        default = given.get("default")
        topics: dict[Kind, str] = {
            kind: name for kind in USUAL_KINDS if (name := given.get(kind, default))
        }
        return topics | {"heartbeat": topics["alert"]} if "alert" in topics else topics


class Kafka(Sink):
    """This sink writes records through an idempotent producer, which waits for all replicas that
    are in sync.
    """

    options: KafkaOptions
    takes_compact = True
    keeps_strict_order = True
    feeds_other_pipelines = True
    ping_interval = 30.0

    def __init__(self, options: KafkaOptions) -> None:
        super().__init__(options)
        self.largest_record_bytes = options.max_message_size
        self._topics = options.topics()
        self._encode = jsonl.encode if options.format == "json" else line.encode
        self._producer: Producer | None = None
        self._unchecked_topics = {self._topics[kind] for kind in self.kinds()}
        self._loop_guard = LoopGuard(options, self._topics, ())
        self._stored: dict[Kind, set[bytes | None]] = {}
        """These messages were stored by a write that then failed, so its retry leaves them out.
        They are kept by the kind of its first record, as other lanes may be written first."""

    def kinds(self) -> tuple[Kind, ...]:
        # Line protocol cannot hold the records that a heartbeat lists.
        is_json = self.options.format == "json"
        return self.options.records or tuple(
            kind for kind in self._topics if is_json or kind != "heartbeat"
        )

    def choose(self, records: list[Record]) -> list[Record]:
        return self._loop_guard.choose(records)

    def takes_input(self) -> bool:
        return not self._loop_guard.looping.issuperset(self.kinds())

    def check(self, check: Check) -> None:
        options, kinds = self.options, self.kinds()
        options.check_tls(check)
        if not options.records and "alert" not in self._topics:
            check.warn("alerts have no topic here, so they are not sent; add one", "topic")
        if options.format == "line" and "heartbeat" in kinds:
            check.error("line protocol cannot hold a heartbeat; use `format: json`", "records")
        elif "alert" in kinds and "heartbeat" not in kinds:
            is_json = options.format == "json"
            advice = "add `heartbeat` here" if is_json else "send them with `format: json`"
            check.warn(
                "alerts go without heartbeats, so a consumer that starts late will not know what "
                f"is firing; {advice}",
                "records" if is_json else "format",
            )
        sources = [each for each in check.claimed if isinstance(each, kafka.SourceOfPipeline)]
        self._loop_guard = LoopGuard(options, self._topics, sources)

    async def probe(self, host: str) -> str:
        topics = sorted(self._unchecked_topics)
        try:
            producer = await self._connect()
            advice = "; create it, unless the brokers create topics"
            await kafka.partition_counts(producer.client, topics, advice)
        finally:
            await self.close()
        return f"found {', '.join(topics)}"

    async def open(self) -> None:
        producer = await self._connect()
        await self._loop_guard.compare_clusters()
        # Topics are checked now, or a mistake in the alerts' topic would show only with an alert.
        while self._unchecked_topics:
            try:
                await self._partition_count(producer, self._unchecked_topics.pop())
            except Blocked as error:
                logger.warning("%s: %s", self.options.name, error)

    async def write(self, records: list[Record]) -> None:
        # Nothing is sent before all are checked, or halving the batch would repeat messages.
        chosen = [(record, self._message(record)) for record in self.choose(records)]
        try:
            await self._send(self._producer or await self._connect(), chosen)
        except _TOO_LARGE_ERRORS as error:
            await self.close()  # The producer's sequence numbers are now ahead of the broker's.
            raise Rejected(f"too large for the broker: {error}") from None
        except (errors.KafkaError, NoLeader) as error:
            raise Retry(str(error)) from None

    async def ping(self) -> None:
        producer = self._producer or await self._connect()
        if not await producer.client.force_metadata_update():
            raise Retry("no broker answers")

    async def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            await producer.close()

    async def _connect(self) -> Producer:
        options = self.options
        batch_bytes = min(_BATCH_BYTES, options.max_message_size)
        # This is shorter than the sink's deadline, so that aiokafka can say what went wrong.
        timeout = (options.timeout or 10) * 0.8
        self._producer = producer = Producer(options, options.compression, batch_bytes, timeout)
        await producer.start()
        return producer

    def _message(self, record: Record) -> Message:
        """Return the message that holds a record. Raise Rejected if there can be none."""
        value = self._encode(record)
        if not value:
            raise Rejected("line protocol can hold none of a record's values")
        if len(value) > self.options.max_message_size:
            raise Rejected(f"a record of {len(value):,} bytes is over `max_message_size`")
        has_severity = record.kind in ("alert", "event")
        headers = _headers(record.kind, record.tags.get("severity") if has_severity else None)
        return Message(record.tags["host"].encode(), value, headers)

    async def _send(self, producer: Producer, chosen: list[tuple[Record, Message]]) -> None:
        """Send each message to its host's partition, and wait until the brokers have them all."""
        topics = {self._topics[record.kind] for record, _ in chosen}
        counts = {topic: await self._partition_count(producer, topic) for topic in topics}
        kind = chosen[0][0].kind if chosen else "sample"
        stored = self._stored.setdefault(kind, set())
        by_number: dict[tuple[str, int], list[Message]] = defaultdict(list)
        for record, message in chosen:
            if not stored or message.value not in stored:
                topic = self._topics[record.kind]
                by_number[topic, kafka.hash_of(record.tags["host"]) % counts[topic]].append(message)
        messages = {TopicPartition(*place): of_place for place, of_place in by_number.items()}
        if leaderless := await producer.without_leader(messages):
            raise NoLeader(leaderless[0])
        confirmed: list[Message] = []
        try:
            await producer.send(messages, lambda _, batch, __: confirmed.extend(batch))
        except BaseException:
            stored.intersection_update(message.value for _, message in chosen)
            stored.update(message.value for message in confirmed)
            raise
        stored.difference_update(message.value for _, message in chosen if stored)

    async def _partition_count(self, producer: Producer, topic: str) -> int:
        """Return how many partitions a topic has. Raise Blocked if it is missing or forbidden."""
        with anyio.move_on_after(min(_TOPIC_SECONDS, (self.options.timeout or 10) / 5)):
            try:
                return await producer.partition_count(topic)
            except errors.TopicAuthorizationFailedError:
                raise Blocked(f"this user may not write to the topic {topic!r}") from None
            except errors.UnknownTopicOrPartitionError:
                pass
        if not await producer.client.force_metadata_update():
            raise Retry("no broker answers")
        if partitions := producer.client.cluster.partitions_for_topic(topic):
            return len(partitions)
        raise Blocked(f"the topic {topic!r} does not exist")


@lru_cache(maxsize=64)
def _headers(kind: Kind, severity: str | None) -> Sequence[tuple[str, bytes]]:
    """Return the headers by which a consumer can pass over a message without parsing it."""
    headers = [("kind", kind.encode())]
    return [*headers, ("severity", severity.encode())] if severity else headers
