"""Creates, reads and writes the compacted topic that holds a fleet's state.

What the messages mean is up to `runtime/fleet/saved_partition.py`. No method here raises because
the brokers fail. They report what was done, and `problem` says what is wrong.
"""

import logging
import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import anyio
from aiokafka import TopicPartition, errors
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from gpustream.errors import GpustreamError, describe
from gpustream.net import kafka
from gpustream.net.kafka_producer import Message, NoLeader, OnStored, Producer
from gpustream.sources.kafka import consumers
from gpustream.sources.kafka.topics import Topics

logger = logging.getLogger(__name__)

SETTINGS = {
    "cleanup.policy": "compact",
    # A copy that was frozen can write stale state. Until that is compacted, the state that it
    # would replace is still there, and the owner writes everything again well within this time.
    "min.compaction.lag.ms": "1800000",
    # Only closed segments are compacted.
    "segment.ms": "3600000",
    "segment.bytes": "67108864",
    "max.message.bytes": "16777216",
}
_REPLICAS = 3
_BATCH_BYTES = 1 << 20
_READ_PATIENCE_SECONDS, _WRITE_SECONDS = 3.0, 10.0
# A failure counts as a problem once it has lasted this long, which outlasts a change of leaders.
_FAILING_SECONDS = 20.0
_LEADER_CHECK_SECONDS, _RETRY_SECONDS, _RECHECK_SECONDS = 0.5, 5.0, 60.0
_FAILURES = (errors.KafkaError, GpustreamError, TimeoutError)


class StateTopic:
    """This is a group's state topic. Call `prepare` before anything else."""

    def __init__(self, cluster: kafka.ClusterOptions, name: str, topics: Topics) -> None:
        self.name = name
        self.count = 0
        """This is how many partitions the topic has. It is 0 while the topic does not exist."""
        self._refusals: dict[str, str] = {}
        """This says, for each operation that the brokers refuse, what an operator must do."""
        self._cluster, self._topics = cluster, topics
        self._wrong_setting: str | None = None
        self._failure, self._failing_since = "", math.inf
        self._has_write_failed = False
        self._consumer: Any = None
        self._producer: Producer | None = None

    @property
    def refusal(self) -> str | None:
        """This says why the topic cannot be used until an operator does something, and what."""
        return next(iter(self._refusals.values()), None)

    @property
    def problem(self) -> str | None:
        """This says why the state is not safe just now, if it is not."""
        if anyio.current_time() - self._failing_since > _FAILING_SECONDS and not self.refusal:
            return f"the state cannot be saved in the topic {self.name!r}: {self._failure}"
        return self.refusal or self._wrong_setting

    @property
    def is_working(self) -> bool:
        """This is true unless the last write has failed, in the partitions that have a leader."""
        return not self.refusal and not self._has_write_failed

    def forget_failures(self) -> None:
        """Forget the failed reads and writes, since the copy has nothing to try them again with."""
        self._failing_since, self._has_write_failed = math.inf, False
        self._refusals.pop("read", None)
        self._refusals.pop("write", None)

    async def prepare(self) -> None:
        """Create the topic if it is missing, and check that it is compacted."""
        async with kafka.admin_client(self._cluster) as admin:
            if await self._topics.exists(self.name):
                await self._check_settings(admin)
            elif not await self._create(admin):
                self.count = 0
                return
        await self._topics.include(self.name)
        while not (partitions := self._topics.metadata.partitions_for_topic(self.name)):
            await anyio.sleep(0.1)
            await self._topics.refresh()
        self._refusals.pop("create", None)
        self.count = len(partitions)

    async def maintain(self) -> None:
        """Keep checking the topic, since it may be created or deleted while the copy runs."""
        checked_at = anyio.current_time()
        while True:
            await anyio.sleep(_LEADER_CHECK_SECONDS)
            self._drop_leaderless()
            count = len(self._topics.metadata.partitions_for_topic(self.name) or ())
            is_doubtful = not count or count != self.count or self._wrong_setting
            if anyio.current_time() - checked_at > (
                _RETRY_SECONDS if is_doubtful else _RECHECK_SECONDS
            ):
                checked_at = anyio.current_time()
                try:
                    with anyio.fail_after(_WRITE_SECONDS):
                        await self.prepare()
                except _FAILURES as error:
                    logger.debug("%s: not checked: %s", self.name, describe(error))

    async def read(
        self, starts: Mapping[int, int], on_messages: Callable[[int, list[Any]], None]
    ) -> dict[int, int]:
        """Read each partition from its offset in `starts` to its end, and return those ends.

        A partition that could not be read to its end is left out of the result.
        """
        places = (TopicPartition(self.name, number) for number in starts)
        unread = {each for each in places if kafka.has_leader(self._topics.metadata, each)}
        ends: dict[int, int] = {}
        try:
            if unread:
                await self._read(unread, starts, on_messages, ends)
                self._refusals.pop("read", None)
        except errors.TopicAuthorizationFailedError:
            self._refuse_access("read")
        except _FAILURES as error:
            logger.debug("%s: not read: %s", self.name, describe(error))
        return ends

    async def write(self, messages: Mapping[int, Sequence[Message]], on_stored: OnStored) -> None:
        """Write messages to these partitions, as far as the brokers allow."""
        by_place = {TopicPartition(self.name, number): each for number, each in messages.items()}
        leaderless = [
            each for each in by_place if not kafka.has_leader(self._topics.metadata, each)
        ]
        try:
            if writable := {each: by_place[each] for each in by_place if each not in leaderless}:
                await self._write(writable, on_stored)
            if leaderless:
                raise NoLeader(leaderless[0])
        except (errors.TopicAuthorizationFailedError, errors.ClusterAuthorizationFailedError):
            self._refuse_access("write")
        except _FAILURES as error:
            self._failure = "no broker answers" if type(error) is TimeoutError else describe(error)
            self._failing_since = min(self._failing_since, anyio.current_time())
        else:
            self._refusals.pop("write", None)
            self._failing_since = math.inf

    async def close(self) -> None:
        """Close the connections."""
        consumer, self._consumer = self._consumer, None
        await self._close_producer()
        if consumer:
            await consumers.stop(consumer)

    async def _read(
        self,
        unread: set[TopicPartition],
        starts: Mapping[int, int],
        on_messages: Callable[[int, list[Any]], None],
        ends: dict[int, int],
    ) -> None:
        consumer = self._consumer = self._consumer or await consumers.start(
            self._cluster, auto_offset_reset="earliest", fetch_max_wait_ms=50
        )
        consumer.assign(list(unread))
        try:
            for place in unread:
                consumer.seek(place, starts[place.partition])
            with anyio.move_on_after(_READ_PATIENCE_SECONDS) as patience:
                wait_ms = 25
                while unread and consumer.assignment():
                    found = await consumer.getmany(*unread, timeout_ms=wait_ms, max_records=1000)
                    # The end of a log shows only by asking, but a stuck broker must not cost CPU.
                    wait_ms = 25 if found else min(wait_ms + 10, 250)
                    for place, messages in found.items():
                        on_messages(place.partition, messages)
                        patience.deadline = anyio.current_time() + _READ_PATIENCE_SECONDS
                    answered = (
                        each
                        for each in unread & consumer.assignment()
                        if consumer.highwater(each) is not None
                    )
                    for place in list(answered):
                        if (offset := await consumer.position(place)) >= consumer.highwater(place):
                            ends[place.partition] = offset
                            unread.remove(place)
                            consumer.pause(place)
        finally:
            consumer.pause(*consumer.assignment())

    def _drop_leaderless(self) -> None:
        """Take the partitions from the consumer if one has no leader, as `topics` explains."""
        assigned = self._consumer.assignment() if self._consumer else ()
        have_leaders = all(kafka.has_leader(self._topics.metadata, each) for each in assigned)
        if not have_leaders:
            self._consumer.unsubscribe()

    async def _write(
        self, messages: Mapping[TopicPartition, Sequence[Message]], on_stored: OnStored
    ) -> None:
        try:
            with anyio.fail_after(_WRITE_SECONDS):
                if not (producer := self._producer):
                    producer = Producer(self._cluster, "zstd", _BATCH_BYTES, kafka.REQUEST_SECONDS)
                    self._producer = producer
                    await producer.start()
                    await producer.partition_count(self.name)
                if leaderless := await producer.without_leader(messages):
                    raise NoLeader(leaderless[0])
                await producer.send(messages, on_stored)
            self._has_write_failed = False
        except BaseException:
            self._has_write_failed = True
            await self._close_producer()
            raise

    async def _close_producer(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            await producer.close()

    async def _create(self, admin: Any) -> bool:
        """Try to create the topic like the source's own, and return whether it exists now."""
        await self._topics.include(self.name, is_wanted=False)
        [described] = await admin.describe_topics([self._topics.names[0]])
        brokers = len(self._topics.metadata.brokers())
        replicas = max(
            min(_REPLICAS, brokers), *(len(p["replicas"]) for p in described["partitions"])
        )
        count = self._topics.count
        answer = await admin.create_topics([NewTopic(self.name, count, replicas, None, SETTINGS)])
        _, code, *reason = answer.topic_errors[0]
        error = errors.for_code(code)
        if error is errors.NoError:
            logger.info("created the topic %r, for this pipeline's state", self.name)
        if error in (errors.NoError, errors.TopicAlreadyExistsError):
            return True
        if error.retriable:
            raise error()
        settings = " ".join(f"--config {name}={value}" for name, value in SETTINGS.items())
        self._refusals["create"] = (
            f"the state topic {self.name!r} is missing and cannot be created "
            f"({str(next(filter(None, reason), error.message)).rstrip('.')}), so a restart would "
            f"forget what is firing; run: {self._command('kafka-topics.sh')} --create --topic "
            f"{self.name} --partitions {count} --replication-factor {replicas} {settings}"
        )
        return False

    async def _check_settings(self, admin: Any) -> None:
        """Note if retention would delete the state. A user who may not ask is given no answer."""
        resource = ConfigResource(ConfigResourceType.TOPIC, self.name, {"cleanup.policy": None})
        [answer] = await admin.describe_configs([resource])
        policies = [entry[1] for *_, entries in answer.resources for entry in entries]
        self._wrong_setting = None
        if any("delete" in policy for policy in policies):
            settings = ",".join(f"{name}={value}" for name, value in SETTINGS.items())
            self._wrong_setting = (
                f"the state topic {self.name!r} is not compacted, so its retention can delete what "
                f"is firing; run: {self._command('kafka-configs.sh')} --alter --topic {self.name} "
                f"--add-config {settings}"
            )

    def _refuse_access(self, operation: str) -> None:
        sasl = self._cluster.sasl
        user = shlex.quote(f"User:{sasl.username if sasl else 'NAME'}")
        self._refusals[operation] = (
            f"this user may not {operation} the state topic {self.name!r}, so a restart would "
            f"forget what is firing; run: {self._command('kafka-acls.sh')} --add --allow-principal "
            f"{user} --operation Read --operation Write --topic {self.name}"
        )

    def _command(self, program: str) -> str:
        return f"{program} --bootstrap-server {shlex.quote(self._cluster.brokers[0])}"
