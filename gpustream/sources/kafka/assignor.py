"""Divides a topic's partitions among the copies in a group. One of the copies runs this for all.

It differs from Kafka's own strategies in three ways:

- A copy gets the same partition number of every topic, and keeps as many of its numbers as it can.
- A partition with no leader has an owner, but aiokafka is not told of it, as `topics` explains.
- Its name has a hash of the sinks' names. Kafka admits a member to a group only if it has a
  strategy in common with the others. So a pipeline that was given another's group by accident is
  turned away, before it can take records from the sinks that it lacks.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec
from aiokafka import TopicPartition
from aiokafka.coordinator.protocol import (
    ConsumerProtocolMemberAssignment,
    ConsumerProtocolMemberMetadata,
)

from gpustream.sources.kafka.topics import Topics


class _Claim(msgspec.Struct):
    """A member sends this when it joins."""

    numbers: list[int]
    """It has had these partition numbers until now."""
    joins: int
    """Kafka starts a rebalance only for a member whose claim has changed, so this always does."""


class Assignment(msgspec.Struct):
    """A member is given this at the end of a rebalance."""

    numbers: list[int]
    count: int
    """The topics had this many partitions when they were divided."""


def strategy_name(sinks: Collection[str]) -> str:
    """Return the name of the strategy of a pipeline with sinks of these names."""
    digest = hashlib.blake2b(msgspec.json.encode(sorted(sinks)), digest_size=4).hexdigest()
    return f"gpustream-1-{digest}"


def divide(count: int, claims: Mapping[str, Collection[int]]) -> dict[str, list[int]]:
    """Divide the numbers below `count` evenly, and move as few as possible from their claimants."""
    free = set(range(count))
    members = sorted(claims, key=lambda member: (-len(free.intersection(claims[member])), member))
    each, extra = divmod(count, len(members))
    sizes = {member: each + (rank < extra) for rank, member in enumerate(members)}
    shares = {}
    for member in members:
        shares[member] = sorted(free.intersection(claims[member]))[: sizes[member]]
        free.difference_update(shares[member])
    unclaimed = iter(sorted(free))
    for member, share in shares.items():
        share += [next(unclaimed) for _ in range(sizes[member] - len(share))]
    return shares


class Assignor:
    """This has the methods of aiokafka's `AbstractPartitionAssignor`, for one member."""

    def __init__(self, name: str, topics: Topics, owned: Collection[int]) -> None:
        self.name = name
        self.assignment = Assignment(list(owned), 0)
        """This is what the member was given at the last rebalance."""
        self._topics = topics
        self._joins = 0

    def metadata(self, topics: Iterable[str]) -> Any:
        """Return what the member tells the group as it joins."""
        self._joins += 1
        claim = _Claim(self.assignment.numbers, self._joins)
        return ConsumerProtocolMemberMetadata(0, sorted(topics), msgspec.json.encode(claim))

    def assign(self, cluster: Any, members: Mapping[str, Any]) -> dict[str, Any]:
        """Return each member's partitions. Two sources in one group may read different topics."""
        by_topics: dict[tuple[str, ...], dict[str, list[int]]] = defaultdict(dict)
        for member, said in members.items():
            claim = msgspec.json.decode(said.user_data, type=_Claim)
            by_topics[tuple(said.subscription)][member] = claim.numbers
        assignments = {}
        for topics, claims in by_topics.items():
            count = min(len(cluster.partitions_for_topic(topic) or ()) for topic in topics)
            # While a topic is missing, the members keep their numbers, and so their alerts.
            claimed = max((number + 1 for each in claims.values() for number in each), default=0)
            for member, numbers in divide(count or claimed, claims).items():
                readable = numbers if count else []
                partitions = [(topic, self._with_leader(topic, readable)) for topic in topics]
                told = msgspec.json.encode(Assignment(numbers, count))
                assignments[member] = ConsumerProtocolMemberAssignment(0, partitions, told)
        return assignments

    def on_assignment(self, assignment: Any) -> None:
        """Note what the member has been given."""
        self.assignment = msgspec.json.decode(assignment.user_data, type=Assignment)

    def _with_leader(self, topic: str, numbers: list[int]) -> list[int]:
        return [
            each for each in numbers if TopicPartition(topic, each) not in self._topics.leaderless
        ]
