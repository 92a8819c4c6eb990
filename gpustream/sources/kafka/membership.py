"""Takes part in a consumer group: learns which partitions are this copy's, and commits offsets.

The consumer that does this reads no messages. All its partitions stay paused, and `fetcher` reads
them, since each sink can be at another offset. aiokafka calls the two `on_partitions` methods from
a task of its own.
"""

import math
from collections.abc import Collection
from typing import Any, Protocol

import anyio
from aiokafka import ConsumerRebalanceListener, TopicPartition, errors

from gpustream.errors import GpustreamError
from gpustream.sources.kafka import consumers
from gpustream.sources.kafka.assignor import Assignor, strategy_name
from gpustream.sources.kafka.commits import Committed
from gpustream.sources.kafka.connection import Connection

_CHECK_SECONDS = 0.5
_SESSION_SECONDS, _REBALANCE_SECONDS, _JOIN_SECONDS = 10, 15, 60
FROZEN_SECONDS = _SESSION_SECONDS / 2
"""After a pause this long, as under SIGSTOP, the group may have given the partitions to another."""
# A change of leaders must last this long to start a rebalance, and one is asked for at most this
# often.
_SETTLE_SECONDS, _REJOIN_SECONDS = 1.0, 3.0


class PartitionOwner(Protocol):
    """This is the part of the runtime that is told of each rebalance."""

    def sink_names(self) -> Collection[str]:
        """Return the names of the pipeline's sinks, which all members must have in common."""

    async def hand_over(self) -> None:
        """Save and commit, since any partition may be about to go to another copy."""

    def take(self, numbers: set[int]) -> None:
        """Begin to read the partitions with these numbers, and drop any others."""


class Membership(ConsumerRebalanceListener):  # type: ignore[misc]
    """This keeps the copy in its group for as long as `run` runs."""

    def __init__(self, connection: Connection, owner: PartitionOwner, owned: set[int]) -> None:
        """`owned` are the partitions that the copy had before, and would like to keep."""
        self.unassigned_since: float | None = anyio.current_time()
        """This is set while the copy has no assignment, as during a rebalance."""
        self._connection, self._topics, self._owner = connection, connection.topics, owner
        self._assignor = Assignor("", connection.topics, owned)
        self._consumer: Any = None
        self._is_leaving = False
        self._checked_at = anyio.current_time()
        self._outdated_since = math.inf
        self._rejoined_at = -math.inf

    @property
    def is_assigned(self) -> bool:
        """This is true while the last assignment can be relied on."""
        is_awake = anyio.current_time() - self._checked_at < FROZEN_SECONDS
        return self.unassigned_since is None and is_awake

    async def run(self) -> None:
        """Stay in the group until cancelled, or raise if that is impossible. Then call `leave`."""
        while True:
            await self._join()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._raise_errors)
                tasks.start_soon(self._drop_leaderless)
                while self._assignor.name == strategy_name(self._owner.sink_names()):
                    await anyio.sleep(_CHECK_SECONDS)
                    if self._needs_rebalance():
                        await self.on_partitions_revoked(set())
                        self.rejoin()
                        self._checked_at = anyio.current_time()
                tasks.cancel_scope.cancel()
            # A reload has changed the sinks, and a member cannot change its strategy.
            await self.on_partitions_revoked(set())
            await self.leave()

    def stop_rebalancing(self) -> None:
        """Take no notice of any further rebalance, as the copy is about to leave."""
        self._note_unassigned()
        self._is_leaving = True

    async def leave(self) -> None:
        """Leave the group, so that the others need not wait for the session to time out."""
        consumer, self._consumer = self._consumer, None
        self._note_unassigned()
        if consumer:
            await consumers.stop(consumer)

    def rejoin(self) -> None:
        """Give up the assignment, and ask the group for a new one."""
        self._note_unassigned()
        self._outdated_since, self._rejoined_at = math.inf, anyio.current_time()
        if self._consumer:
            self._consumer.subscribe(list(self._topics.names), listener=self)

    async def commit(self, offsets: dict[TopicPartition, Committed]) -> list[TopicPartition]:
        """Commit as many of the offsets as can be, and return their partitions."""
        assigned = self._consumer.assignment() if self._consumer else set()
        possible = assigned - self._topics.leaderless
        offsets = {each: offsets[each] for each in offsets if each in possible}
        try:
            if offsets:
                await self._consumer.commit(offsets)
        except (errors.CommitFailedError, errors.IllegalStateError):
            return []  # The group is rebalancing.
        return list(offsets)

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        """Hand the partitions over, as the group begins to rebalance."""
        was_assigned = self.is_assigned
        self._note_unassigned()
        if was_assigned:
            await self._owner.hand_over()

    def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        """Tell the owner its partitions, at the end of a rebalance."""
        if not self._consumer or self._is_leaving:
            return
        self._consumer.pause(*assigned)
        for partition in assigned:  # Otherwise the consumer would look up where it is.
            self._consumer.seek(partition, 0)
        self.unassigned_since, self._outdated_since = None, math.inf
        self._owner.take(set(self._assignor.assignment.numbers))

    async def _join(self) -> None:
        self._assignor.name = strategy_name(self._owner.sink_names())
        self._consumer = await consumers.start(
            self._connection.options,
            group_id=self._connection.group.name,
            partition_assignment_strategy=[self._assignor],
            session_timeout_ms=_SESSION_SECONDS * 1000,
            heartbeat_interval_ms=1000,
            rebalance_timeout_ms=_REBALANCE_SECONDS * 1000,
            request_timeout_ms=(_REBALANCE_SECONDS + 3) * 1000,
            metadata_max_age_ms=2000,
            max_poll_interval_ms=2**31 - 1,
        )
        self._checked_at = anyio.current_time()
        self.rejoin()

    async def _raise_errors(self) -> None:
        """Poll the consumer, since that is how aiokafka reports the group's errors."""
        while True:
            await self._consumer.getmany(timeout_ms=_CHECK_SECONDS * 1000)

    async def _drop_leaderless(self) -> None:
        """Take the partitions from the consumer during a rebalance, if one has no leader.

        It would keep them until the rebalance is over, and spin meanwhile, as `topics` explains.
        """
        while True:
            await anyio.sleep(_CHECK_SECONDS)
            is_rebalancing = self.unassigned_since is not None
            if is_rebalancing and self._topics.leaderless & self._consumer.assignment():
                self.rejoin()

    def _needs_rebalance(self) -> bool:
        """Return whether the assignment is doubtful, or no longer suits the topics."""
        now = anyio.current_time()
        was_frozen, self._checked_at = now - self._checked_at >= FROZEN_SECONDS, now
        if was_frozen:
            self.unassigned_since = now
            return True
        if self.unassigned_since is not None:
            if now - self.unassigned_since > _JOIN_SECONDS:
                raise GpustreamError("it cannot join its group; do the brokers answer?")
            return False
        self._outdated_since = math.inf if self._suits_topics() else min(self._outdated_since, now)
        return now >= max(
            self._outdated_since + _SETTLE_SECONDS, self._rejoined_at + _REJOIN_SECONDS
        )

    def _suits_topics(self) -> bool:
        """Return whether aiokafka has exactly those of the copy's partitions that have a leader."""
        topics, assignment = self._topics, self._assignor.assignment
        owned = {each for number in assignment.numbers for each in topics.partitions(number)}
        is_same = owned - topics.leaderless == self._consumer.assignment()
        return bool(is_same and assignment.count == topics.count)

    def _note_unassigned(self) -> None:
        if self.unassigned_since is None:
            self.unassigned_since = anyio.current_time()
