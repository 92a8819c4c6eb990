"""Makes the first task of a partition whose sinks cannot carry on from checkpoints.

That is so in a new group, after gpustream 0.1.0, after an operator has reset the group's offsets,
and where the state could not be saved or cannot be read. The task then starts from the committed
offsets, or else as `from` says.
"""

from typing import NamedTuple

from aiokafka import TopicPartition

from gpustream.alerts.log import LoggedAlert
from gpustream.node import now_us
from gpustream.records import Value
from gpustream.runtime.fleet import saved_forms, task_state
from gpustream.runtime.fleet.context import Context
from gpustream.runtime.fleet.partition import Partition
from gpustream.runtime.fleet.saved_forms import HOST, REMOVED, Key, Offsets, SavedHost
from gpustream.runtime.fleet.saved_partition import SavedPartition
from gpustream.runtime.fleet.task import Task
from gpustream.runtime.fleet.warm_up import MARGIN_US, WarmUp
from gpustream.sources.kafka import legacy_offsets
from gpustream.sources.kafka.clock import PartitionClock
from gpustream.sources.kafka.commits import Committed
from gpustream.sources.kafka.fetcher import Fetcher
from gpustream.sources.kafka.log_position import LogPosition, SavedLogPosition


class FirstOffsets(NamedTuple):
    """This says where a first task begins."""

    offsets: Offsets
    """A topic that is not in here is read from its start."""
    warm_up: WarmUp | None


async def find_offsets(
    context: Context,
    fetcher: Fetcher,
    partitions: list[TopicPartition],
    committed: dict[TopicPartition, Committed],
    is_from_latest: bool,
) -> FirstOffsets:
    """Look up where to begin in these partitions, which all have the same number."""
    offsets, starts, delivered, alerts = {}, {}, {}, []
    for partition in partitions:
        topic = partition.topic
        if partition not in committed:
            if is_from_latest:
                offsets[topic] = await fetcher.end_offset(partition)
            continue
        offset = offsets[topic] = committed[partition].offset
        if note := legacy_offsets.note_in(committed[partition].metadata):
            starts[topic], delivered[topic] = offset, max(offset, note.delivered)
            alerts += note.alerts
            if context.pipeline.transforms():
                span_ms = (context.pipeline.hold_us() + MARGIN_US) // 1000
                offsets[topic] = await fetcher.offset_before(partition, offset, span_ms)
    return FirstOffsets(offsets, WarmUp(starts, delivered, alerts) if starts else None)


def begin(context: Context, partition: Partition, first: FirstOffsets) -> None:
    """Give a partition its first task, which takes over any alerts that are in its state."""
    since_ms = now_us() // 1000
    positions = {
        topic: LogPosition(SavedLogPosition(first.offsets.get(topic), since_ms))
        for topic in context.options.topic
    }
    sinks = [sink.name for sink in context.pipeline.sinks.running]
    task = Task(context, partition, sinks, positions, PartitionClock())
    if any(first.offsets.values()) and not first.warm_up:
        task.missed_alerts_at_us = now_us()
    partition.warm_up, partition.tasks = first.warm_up, [task]
    adopt_saved_alerts(partition, partition.saved)
    partition.begin(task)


def adopt_saved_alerts(partition: Partition, saved: SavedPartition) -> None:
    """Have the tasks take over the alerts in a state whose positions are of no use to them."""
    for task in partition.tasks:
        entries: dict[Value, LoggedAlert] = {}
        for key, data in saved.of_kind(HOST).items():
            if key.sink not in task.sinks or Key(REMOVED, key.sink) in saved.entries:
                continue
            known = saved_forms.decode(data, SavedHost)
            if known.host.has_raised:  # The pipeline's heartbeats for the host must go on.
                host = task.hosts.ensure(key.name, now_us(), known.host.is_placed_by_hash)
                host.has_raised = True
                task.changed_hosts.add(key.name)
            for each in known.alerts:
                if each.sink_of_rule in ("", key.sink):
                    new = LoggedAlert(each.alert, each.sink_of_rule, each.is_withheld)
                    entry = entries.setdefault(each.alert.values["alert_id"], new)
                    entry.sinks |= {key.sink}.intersection(each.sinks)
        task_state.adopt_alerts(task, entries.values(), partition.history.resolution_of)
        task.pipeline.show(task.hosts.by_name)
