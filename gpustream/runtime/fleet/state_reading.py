"""Reads the state topic into the states of some partitions."""

import contextlib
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import msgspec

from gpustream.runtime.fleet.saved_partition import SavedPartition, decode_key
from gpustream.sources.kafka.connection import Connection

GENERATION_HEADER = "generation"


async def catch_up(connection: Connection, states: Collection[SavedPartition]) -> set[int]:
    """Read each state's part of the topic. Return the numbers of those that reached its end."""
    state_topic = connection.state_topic
    if not state_topic.count:
        return set()
    by_place: dict[int, dict[int, SavedPartition]] = defaultdict(dict)
    for state in states:
        usual = state.number % state_topic.count
        place = state.state_partition
        # Until it is claimed, a state is read from wherever its last owner wrote.
        if place is None or place >= state_topic.count or (state.generation and place != usual):
            state.start_over(place := usual)
        by_place[place][state.number] = state

    def apply(place: int, messages: list[Any]) -> None:
        for message in messages:
            with contextlib.suppress(msgspec.MsgspecError, KeyError, ValueError):  # It is not ours.
                key = decode_key(message.key or b"")
                if key.group == connection.group.name and key.topic in connection.topics.names:
                    generation = int(dict(message.headers)[GENERATION_HEADER])
                    by_place[place][key.partition].apply(
                        key, message.value, generation, message.offset
                    )
        for state in by_place[place].values():
            state.read_offset = max(state.read_offset, messages[-1].offset + 1)

    starts = {
        place: min(each.read_offset for each in of.values()) for place, of in by_place.items()
    }
    least_ends = {state.number: state.least_end for state in states}
    finished = set()
    for place, end in (await state_topic.read(starts, apply)).items():
        for state in by_place[place].values():
            if end < least_ends[state.number]:  # The topic is new, or has lost its tail.
                state.start_over(place)
            else:
                state.read_offset = end
                finished.add(state.number)
    return finished
