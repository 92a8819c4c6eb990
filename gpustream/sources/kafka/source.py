"""Defines the `kafka` source, which reads agents' records as a member of a consumer group."""

import logging

import anyio
from aiokafka import errors

from gpustream.component import Check
from gpustream.errors import GpustreamError
from gpustream.net import kafka
from gpustream.records import Value
from gpustream.sources.base import Batch, Source, SourceContext, services_of
from gpustream.sources.kafka.connection import Connection, Group
from gpustream.sources.kafka.options import KafkaOptions
from gpustream.sources.kafka.topics import Topics
from gpustream.sources.services import PartitionShare, SourceTraits

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 15.0


class KafkaSource(Source):
    """This source reads its share of a topic's partitions, which Kafka divides among the copies.

    Each sink has a position of its own, so there is no one stream of batches for `read` to return.
    `read` instead runs the source's `PartitionShare`, until that fails or is cancelled.
    """

    options: KafkaOptions
    live = False
    traits = SourceTraits(is_partitioned=True)

    def __init__(self, options: KafkaOptions) -> None:
        super().__init__(options)
        self.group = Group.of(options, "")
        self._share: PartitionShare | None = None

    def check(self, check: Check) -> None:
        self.options.check_tls(check)
        self.group = Group.of(self.options, check.pipeline_name)
        check.claimed.add(kafka.SourceOfPipeline(self.options, self.options.topic, self.origin()))

    def origin(self) -> str:
        return self.group.origin

    async def probe(self, context: SourceContext) -> str:
        """Check that the topics exist, without joining the group, which would make it rebalance."""
        topics = Topics(self.options, self.options.topic)
        try:
            await topics.open()
            has_state = await topics.exists(self.group.state_topic)
        finally:
            await topics.close()
        found = f"found {', '.join(self.options.topic)}"
        if has_state:
            return f"{found} and {self.group.state_topic}"
        return f"{found}; it will try to create {self.group.state_topic} for its state"

    async def open(self, context: SourceContext) -> None:
        share_of = services_of(context).partition_share
        assert share_of
        self._share = share_of(self)
        self._connection = connection = Connection(self.options, self.group)
        try:
            with anyio.fail_after(_CONNECT_SECONDS):
                await connection.open()
        except BaseException as error:
            await connection.close()
            if isinstance(error, TimeoutError):
                raise GpustreamError("no broker answers") from None
            raise

    async def read(self) -> Batch | None:
        assert self._share
        try:
            await self._share.serve(self._connection)
        except* errors.KafkaError as failures:
            raise GpustreamError(self._explain(failures)) from None
        except* GpustreamError:
            raise
        except* Exception:
            logger.debug("%s: failed", self.options.name, exc_info=True)
            raise
        return None

    def blind_spot(self) -> str | None:
        return self._share.blind_spot() if self._share else None

    def outage(self) -> str | None:
        return self._share.outage() if self._share else None

    def figures(self) -> dict[str, Value]:
        return self._share.figures() if self._share else {}

    async def close(self) -> None:
        await self._connection.close()

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        group = self.group.name
        if isinstance(error, errors.GroupAuthorizationFailedError):
            return f"this user may not join {group!r}"
        if isinstance(error, errors.InconsistentGroupProtocolError):
            return (
                f"the group {group!r} is in use by consumers that have other sinks, or by an older "
                "gpustream, so this copy waits for them to stop (if it is meant to run beside "
                "them, give it its own `group`)"
            )
        return str(error)
