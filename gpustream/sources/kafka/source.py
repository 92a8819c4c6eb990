"""Defines the `kafka` source, which reads agents' records as a member of a consumer group."""

import asyncio
import contextlib
from typing import Annotated, Any, Literal

import anyio
from aiokafka import AIOKafkaConsumer, errors
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor

from gpustream.component import Check
from gpustream.errors import GpustreamError
from gpustream.formats.jsonl_stream import StreamDecoder
from gpustream.net import kafka
from gpustream.options import not_empty
from gpustream.records import Value
from gpustream.sources.base import Batch, Source, SourceContext, SourceOptions, services_of
from gpustream.sources.kafka.handover import HandOverNote
from gpustream.sources.kafka.member import FETCH_SECONDS, GroupMember
from gpustream.sources.kafka.reader import PartitionReader, Skips
from gpustream.sources.partitions import SafeOffsets
from gpustream.sources.services import SourceTraits

_REQUEST_SECONDS = 40
_CONNECT_SECONDS = 10
# Together, these fit within the time that a source is given to close.
_LAST_WAIT_SECONDS, _LEAVE_SECONDS = 1.2, 0.4


class KafkaOptions(kafka.ClusterOptions, SourceOptions):
    """These are the options of the `kafka` source."""

    topic: Annotated[tuple[kafka.Topic, ...], not_empty]
    """The topic, or a list of topics that all have the same number of partitions."""
    group: str = "gpustream"
    """The consumer group. Copies with the same name share the records, so each pipeline needs its
    own."""
    from_: Literal["earliest", "latest"] = "earliest"
    """The place to start in a partition that the group has never read."""


class KafkaSource(Source):
    """This source reads its share of a topic's partitions, which Kafka divides among the copies."""

    options: KafkaOptions
    live = False
    traits = SourceTraits(is_partitioned=True)

    def __init__(self, options: KafkaOptions) -> None:
        super().__init__(options)
        self._skips = Skips(str(options.name))
        self._member: GroupMember | None = None

    def check(self, check: Check) -> None:
        self.options.check_tls(check)

    async def probe(self, context: SourceContext) -> str:
        """Check that the topics exist, without joining the group, which would make it rebalance."""
        consumer = await self._connect(group_id=None)
        await _stop(consumer)
        return f"found {', '.join(self.options.topic)}"

    async def open(self, context: SourceContext) -> None:
        owner = services_of(context).partition_owner
        assert owner
        options = self.options

        def new_reader(place: str, start: int, note: HandOverNote | None) -> PartitionReader:
            decoder = StreamDecoder(options.max_message_size, context.tags)
            return PartitionReader(place, start, note, decoder, self._skips)

        assignors = [StickyPartitionAssignor, RangePartitionAssignor]
        if len(options.topic) > 1:
            # One consumer must get the same partition of each topic, as only `range` ensures.
            assignors.reverse()
        self._consumer = await self._connect(
            group_id=options.group,
            partition_assignment_strategy=assignors,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            # However long a sink is away, another member would do no better.
            max_poll_interval_ms=2**31 - 1,
            heartbeat_interval_ms=1000,
            rebalance_timeout_ms=30_000,
            # A fetch for each agent's poll would cost more than its records do.
            fetch_min_bytes=256 << 10,
            fetch_max_wait_ms=round(FETCH_SECONDS * 1000),
            fetch_max_bytes=4 << 20,
            max_partition_fetch_bytes=256 << 10,
        )
        name, from_latest = str(options.name), options.from_ == "latest"
        self._member = GroupMember(name, self._consumer, owner, new_reader, from_latest)
        self._consumer.subscribe(list(options.topic), listener=self._member)

    async def read(self) -> Batch:
        assert self._member
        try:
            return await self._member.read()
        except errors.GroupAuthorizationFailedError:
            raise GpustreamError(f"this user may not join {self.options.group!r}") from None
        except errors.KafkaError as error:
            raise GpustreamError(str(error)) from None

    def acknowledge(self, position: object) -> None:
        if self._member and isinstance(position, SafeOffsets):
            self._member.acknowledge(position)

    def blind_spot(self) -> str | None:
        return self._member.blind_spot() if self._member else None

    def figures(self) -> dict[str, Value]:
        figures: dict[str, Value] = {"records_skipped": self._skips.count}
        if member := self._member:
            figures["assigned_partitions"] = len(member.readers)
            if (lag := member.lag()) is not None:
                figures["lag_records"] = lag
        return figures

    async def close(self) -> None:
        try:
            if self._member and self._member.is_assigned:
                with anyio.move_on_after(_LAST_WAIT_SECONDS + _LEAVE_SECONDS):
                    await self._member.hand_over(_LAST_WAIT_SECONDS)
        finally:
            self._member = None
            await _stop(self._consumer)

    async def _connect(self, **settings: Any) -> Any:
        """Return a started consumer. All the topics must have equally many partitions."""
        consumer = AIOKafkaConsumer(
            **self.options.connection(), **settings, request_timeout_ms=_REQUEST_SECONDS * 1000
        )
        try:
            with anyio.fail_after(_CONNECT_SECONDS):
                await kafka.start(consumer)
                widths = await kafka.partition_counts(consumer._client, self.options.topic)
            if len(set(widths)) > 1:
                raise GpustreamError(
                    "its topics differ in partitions, so one host's records would go to "
                    "different copies; give every topic the same number"
                )
        except BaseException as error:
            await _stop(consumer)
            if isinstance(error, TimeoutError):
                raise GpustreamError("no broker answers") from None
            raise
        return consumer


async def _stop(consumer: Any) -> None:
    """Stop a consumer quickly, even if its broker is dead.

    Its own `stop` would wait for the broker, and cancelling that would leave tasks running.
    """
    stopping = asyncio.ensure_future(consumer.stop())
    with anyio.CancelScope(shield=True):
        await asyncio.wait([stopping], timeout=_LEAVE_SECONDS)
        if not stopping.done():
            with anyio.move_on_after(_LEAVE_SECONDS), contextlib.suppress(Exception):
                await consumer._fetcher.close()
                await consumer._client.close()
    stopping.add_done_callback(lambda done: done.cancelled() or done.exception())
