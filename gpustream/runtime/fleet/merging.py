"""Merges two tasks of a partition, once the one that was behind has caught up."""

from collections.abc import Callable

from gpustream.records import Record
from gpustream.runtime.fleet.task import Task


def can_merge(first: Task, second: Task) -> bool:
    """Return whether two tasks are at the same place, with nothing half done in either."""
    return (
        all(each.is_same_as(second.positions[topic]) for topic, each in first.positions.items())
        and first.hosts_ahead == second.hosts_ahead
        and first.hosts.moving == second.hosts.moving
    )


def merge(kept: Task, merged: Task, ending_of: Callable[[Record], Record | None]) -> None:
    """Let `kept` serve the other's sinks. `ending_of` returns an alert's resolution, if known."""
    # Each silent host gets the same time in both tasks, so that both have closed the same windows.
    for task, other in ((merged, kept), (kept, merged)):
        task.advance_hosts(
            {
                name: theirs.advanced_us
                for name, host in task.hosts.by_name.items()
                if (theirs := other.hosts.by_name.get(name))
                and theirs.advanced_us > max(host.advanced_us, host.time_us)
            }
        )
    for sink in merged.sinks:
        kept.pipeline.take_sink(sink, merged.pipeline, ending_of)
    kept.encoded_hosts, kept.has_changed = {}, True
