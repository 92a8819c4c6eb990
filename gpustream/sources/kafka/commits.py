"""Reads a group's committed offsets, and encodes the metadata that is committed with each.

The committed offset is that of the sink which is furthest behind, so Kafka's own tools show its
lag. Each sink's position is in the state topic, and the metadata says where to find it.
"""

from collections.abc import Collection
from typing import NamedTuple

import msgspec
from aiokafka import TopicPartition

from gpustream.errors import GpustreamError
from gpustream.net import kafka

_PREFIX = "gpustream/2 "


class Committed(NamedTuple):
    """This is a committed offset and its metadata."""

    offset: int
    metadata: str


class CommitInfo(msgspec.Struct, frozen=True):
    """This is what a copy says in the metadata. The names of its attributes are stored."""

    generation: int
    """This tells one owner of the partition from the next, and only rises."""
    first_count: int
    """The topic had this many partitions when the group began to read it."""
    state_partition: int | None = None
    """The state is in this partition of the state topic. It is None if none could be saved."""
    state_offset: int = 0
    """All of the state is found by reading from this offset, however little has been compacted."""

    def encode(self) -> str:
        """Return the text to commit."""
        return _PREFIX + msgspec.json.encode(self).decode()


def info_of(committed: Committed) -> CommitInfo | None:
    """Return what a copy said with an offset, or None if something else committed it."""
    if not committed.metadata.startswith(_PREFIX):
        return None
    try:
        return msgspec.json.decode(committed.metadata.removeprefix(_PREFIX), type=CommitInfo)
    except msgspec.MsgspecError:
        return None


async def read(
    cluster: kafka.ClusterOptions, group: str, partitions: Collection[TopicPartition]
) -> dict[TopicPartition, Committed]:
    """Return the group's offsets, for those of the partitions that have one."""
    async with kafka.admin_client(cluster) as admin:
        try:
            found = await admin.list_consumer_group_offsets(group, partitions=list(partitions))
        except AttributeError:  # aiokafka raises this where it means to report the group's error.
            found = {}
    # aiokafka passes over an error that concerns the whole group, and returns nothing.
    if not found.keys() >= set(partitions):
        raise GpustreamError(f"the brokers do not give the offsets of the group {group!r}")
    return {
        partition: Committed(entry.offset, entry.metadata or "")
        for partition, entry in found.items()
        if entry.offset >= 0
    }
