"""Reads the state topic into the mirrors of some partitions."""

import contextlib
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import msgspec

from gpustream.runtime.fleet.saved_partition import SavedPartition, decode_key
from gpustream.sources.kafka.connection import Connection

GENERATION_HEADER = "generation"


async def catch_up(connection: Connection, mirrors: Collection[SavedPartition]) -> set[int]:
    """Read each mirror's part of the topic. Return the numbers of those that reached its end."""
    state_topic = connection.state_topic
    if not state_topic.count:
        return set()
    by_place: dict[int, dict[int, SavedPartition]] = defaultdict(dict)
    for mirror in mirrors:
        usual = mirror.number % state_topic.count
        place = mirror.state_partition
        # Until it is claimed, a mirror is read from wherever its last owner wrote.
        if place is None or place >= state_topic.count or (mirror.generation and place != usual):
            mirror.start_over(place := usual)
        by_place[place][mirror.number] = mirror

    def apply(place: int, messages: list[Any]) -> None:
        for message in messages:
            with contextlib.suppress(msgspec.MsgspecError, KeyError, ValueError):  # It is not ours.
                key = decode_key(message.key or b"")
                if key.group == connection.group.name and key.topic in connection.topics.names:
                    generation = int(dict(message.headers)[GENERATION_HEADER])
                    by_place[place][key.partition].apply(
                        key, message.value, generation, message.offset
                    )
        for mirror in by_place[place].values():
            mirror.read_offset = max(mirror.read_offset, messages[-1].offset + 1)

    starts = {
        place: min(each.read_offset for each in of.values()) for place, of in by_place.items()
    }
    least_ends = {mirror.number: mirror.least_end for mirror in mirrors}
    finished = set()
    for place, end in (await state_topic.read(starts, apply)).items():
        for mirror in by_place[place].values():
            if end < least_ends[mirror.number]:  # The topic is new, or has lost its tail.
                mirror.start_over(place)
            else:
                mirror.read_offset = end
                finished.add(mirror.number)
    return finished
