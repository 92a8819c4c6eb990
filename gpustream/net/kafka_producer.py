"""Writes messages to chosen Kafka partitions, for the `kafka` sink and for a fleet's state.

This wraps aiokafka's idempotent producer, which does two things that an agent cannot afford:

- While it holds a message for a partition that has no leader, it asks the brokers for metadata
  without a pause. So nothing is handed to it for such a partition, and `send` gives up as soon as a
  partition loses its leader.
- It retries for ever, and its `stop` waits for that. So `close` cancels the tasks that it started.

After `send` has failed, the producer must be closed, or it could deliver those messages late.
"""

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import anyio
from aiokafka import AIOKafkaProducer, TopicPartition

from gpustream.errors import GpustreamError
from gpustream.net import kafka

_LEADER_CHECK_SECONDS = 0.1
_CANCEL_SECONDS = 0.25


class Message(NamedTuple):
    """This is one message to be sent. A value of None is a tombstone."""

    key: bytes
    value: bytes | None
    headers: Sequence[tuple[str, bytes]]


class NoLeader(GpustreamError):
    """A partition cannot be written, because none of its replicas is available."""

    def __init__(self, partition: TopicPartition) -> None:
        super().__init__(
            f"partition {partition.partition} of the topic {partition.topic!r} has no leader"
        )


OnStored = Callable[[TopicPartition, Sequence[Message], int], None]
"""This is called with each batch that the brokers have confirmed, and with its first offset."""


class Producer:
    """This is one connection to a cluster. Call `start`, and `close` even if that fails."""

    def __init__(
        self, cluster: kafka.ClusterOptions, compression: str, batch_bytes: int, timeout: float
    ) -> None:
        self._producer = AIOKafkaProducer(
            **cluster.connection(),
            enable_idempotence=True,
            compression_type=None if compression == "none" else compression,
            max_batch_size=batch_bytes,
            request_timeout_ms=max(1, round(timeout * 1000)),
            # This is how soon it notices added partitions, to which its hosts then move.
            metadata_max_age_ms=60_000,
        )
        self.client = self._producer.client
        self._tasks: _Tasks = weakref.WeakSet()

    async def start(self) -> None:
        """Connect, or raise GpustreamError with the reason."""
        loop = asyncio.get_running_loop()
        if not isinstance(factory := loop.get_task_factory(), _TaskFactory):
            loop.set_task_factory(_TaskFactory(factory))
        token = _new_tasks.set(self._tasks)
        try:
            await kafka.start(self._producer)
        finally:
            _new_tasks.reset(token)

    async def partition_count(self, topic: str) -> int:
        """Return how many partitions a topic has. This waits for a topic that does not exist."""
        return len(await self._producer.partitions_for(topic))

    async def without_leader(self, partitions: Iterable[TopicPartition]) -> list[TopicPartition]:
        """Return those of the partitions that have no leader, even after asking the brokers."""
        if missing := self._known_without_leader(partitions):
            await self.client.force_metadata_update()
        return self._known_without_leader(missing)

    async def send(
        self, messages: Mapping[TopicPartition, Sequence[Message]], on_stored: OnStored
    ) -> None:
        """Send each partition's messages, and return when the brokers have confirmed them all.

        The partitions are written side by side, and a partition's batches one after another.
        """
        unsent = {
            partition: self._batches(of_partition)[::-1]
            for partition, of_partition in messages.items()
            if of_partition
        }
        in_flight: dict[Any, tuple[TopicPartition, Sequence[Message]]] = {}

        async def send_next(partition: TopicPartition) -> None:
            batch, contents = unsent[partition].pop()
            topic, number = partition
            answer = await self._producer.send_batch(batch, topic, partition=number)
            in_flight[answer] = partition, contents

        try:
            for partition in unsent:
                await send_next(partition)
            while in_flight:
                done, _ = await asyncio.wait(in_flight, timeout=_LEADER_CHECK_SECONDS)
                # Successes come first, so that each is reported before an error is raised.
                for answer in sorted(done, key=lambda each: each.exception() is not None):
                    partition, contents = in_flight.pop(answer)
                    on_stored(partition, contents, answer.result().offset)
                    if unsent[partition]:
                        await send_next(partition)
                if lost := self._known_without_leader(each for each, _ in in_flight.values()):
                    raise NoLeader(lost[0])
        finally:
            for answer in in_flight:
                if not answer.cancel() and not answer.cancelled():
                    answer.exception()  # Otherwise asyncio logs it as never retrieved.

    async def close(self) -> None:
        """Close the connections, and give up any message that has not been confirmed."""
        with anyio.CancelScope(shield=True):
            token = _new_tasks.set(self._tasks)
            stopping = asyncio.ensure_future(self._producer.stop())
            _new_tasks.reset(token)
            await asyncio.wait([stopping], timeout=_CANCEL_SECONDS / 5)
            # A first cancellation only makes the sender wait for its requests.
            for _ in range(3):
                if running := [task for task in self._tasks if task.cancel()]:
                    await asyncio.wait(running, timeout=_CANCEL_SECONDS)
            with anyio.move_on_after(_CANCEL_SECONDS), contextlib.suppress(Exception):
                await self.client.close()

    def _known_without_leader(self, partitions: Iterable[TopicPartition]) -> list[TopicPartition]:
        return [each for each in partitions if not kafka.has_leader(self.client.cluster, each)]

    def _batches(self, messages: Sequence[Message]) -> list[tuple[Any, Sequence[Message]]]:
        """Pack messages into the producer's batches, and return each with the messages in it.

        The producer's own `send` would cost several times as much for each message.
        """
        batches, batch, first = [], self._producer.create_batch(), 0
        for number, (key, value, headers) in enumerate(messages):
            while batch.append(key=key, value=value, timestamp=None, headers=headers) is None:
                batches.append((batch, messages[first:number]))
                batch, first = self._producer.create_batch(), number
        return [*batches, (batch, messages[first:])]


_Tasks = weakref.WeakSet[asyncio.Task[Any]]
_new_tasks: ContextVar[_Tasks] = ContextVar("new_tasks")
"""A task that is started while this is set joins the set, and so do the tasks that it starts."""


class _TaskFactory(NamedTuple):
    """This creates an event loop's tasks as before, and notes those that belong to a producer."""

    previous: Any

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        if self.previous:
            task = self.previous(loop, coroutine, **options)
        else:
            task = asyncio.Task(coroutine, loop=loop, **options)
        if (tasks := _new_tasks.get(None)) is not None:
            tasks.add(task)
        return task
