"""Says how a source's partitions are doing, for `status`, `alerts` and `source_down`."""

from collections.abc import Collection

from gpustream.node import now_us
from gpustream.runtime.fleet.owned import OwnedPartitions
from gpustream.runtime.fleet.partition import Partition
from gpustream.sources.kafka.connection import Connection
from gpustream.sources.kafka.topics import SILENCE_SECONDS, Topics
from gpustream.units import microseconds
from gpustream.wording import shorten

# A copy is behind if it has not had every message of a partition for this long.
_BEHIND_US = 10_000_000


def blind_spot(owned: OwnedPartitions, topics: Topics) -> str | None:
    """Return why the copy's list of alerts may not be the true one, if there is a reason."""
    partitions = owned.confirmed()
    if unreadable := _unreadable(owned, topics, silent_seconds=0):
        return unreadable
    if waiting := owned.waiting():
        return f"it is loading the state of {_named(waiting)}"
    if behind := [each for each in partitions if now_us() - each.lead.caught_up_us > _BEHIND_US]:
        is_held_up = any(not each.has_room(each.lead.sinks) for each in behind)
        return "it waits for a sink" if is_held_up else "it is catching up with earlier messages"
    if any(partition.lead.missed_alerts_at_us for partition in partitions):
        return "it has not read all earlier alerts, so it waits for a heartbeat from every host"
    return None


def outage(owned: OwnedPartitions, topics: Topics, waited: float, failure: str) -> str | None:
    """Return why some partitions have not been read for a while. `waited` is the time in seconds
    since they were assigned, and `failure` is why the last attempt to start any failed."""
    if unreadable := _unreadable(owned, topics, SILENCE_SECONDS):
        return unreadable
    if (waiting := owned.waiting()) and waited > SILENCE_SECONDS + owned.context.timings.state_wait:
        return f"it cannot start reading {_named(waiting)}: {failure or 'no broker answers'}"
    return None


def storage_problem(connection: Connection, unread: Collection[Partition]) -> str | None:
    """Return why the state is not safe. `unread` are the partitions that began without theirs."""
    state_topic = connection.state_topic
    if unread and not state_topic.refusal:
        names = _named([partition.number for partition in unread])
        return f"the state of {names} cannot be read from the topic {state_topic.name!r}"
    return state_topic.problem


def lag(owned: OwnedPartitions, sink: str | None = None) -> int | None:
    """Return how many messages the leads, or one sink's tasks, have yet to read, if known."""
    total = 0
    for partition in owned.started.values():
        task = next((task for task in partition.tasks if sink in task.sinks), partition.lead)
        for topic, position in partition.lead.positions.items():
            if position.end is None:
                return None
            total += max(0, position.end - task.positions[topic].offset)
    return None if owned.waiting() else total


def _unreadable(owned: OwnedPartitions, topics: Topics, silent_seconds: float) -> str | None:
    """Name the partitions with no leader for this long, or else those whose broker is silent."""
    leaderless = topics.leaderless_for(silent_seconds)
    if numbers := {each.partition for each in leaderless} & owned.assigned:
        return f"{_named(numbers)} {'has' if len(numbers) == 1 else 'have'} no leader"
    limit_us = now_us() - microseconds(SILENCE_SECONDS)
    silent = [
        partition.number
        for partition in owned.confirmed()
        if max(partition.lead.polled_us(), partition.lead.asked_since_us) < limit_us
    ]
    return f"no broker answers for {_named(silent)}" if silent else None


def _named(numbers: Collection[int]) -> str:
    noun = "partition" if len(numbers) == 1 else "partitions"
    return shorten(f"{noun} {', '.join(map(str, sorted(numbers)))}", 200)
