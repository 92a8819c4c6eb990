"""Logs and counts what was lost where a partition's log did not simply go on."""

import logging

from gpustream.runtime.fleet.context import Context
from gpustream.runtime.fleet.task import Task
from gpustream.sources.kafka.log_position import Break
from gpustream.wording import counted

logger = logging.getLogger(__name__)


def report_break(
    context: Context, place: str, topic: str, found: Break, task: Task, behind: list[Task] | None
) -> None:
    """Report a break that a task has met. `behind` has the other tasks, if this one is the lead."""
    if found.cause == "deleted":
        _count(context, place, task, found.unread, "retention has deleted")
        return
    if behind is None:  # The lead has met the same break, and has counted this task's loss.
        return
    offset = task.positions[topic].offset
    if found.cause == "cut":
        gone = counted(found.offset - offset, "offset")
        what = f"has lost its tail, of up to {gone}, and is read on from the cut"
    else:
        what = (
            "has none of the messages that were read, as when its topic has been created again; "
            "it is read from its start"
        )
    logger.warning("%s: %s %s", context.options.name, place, what)
    _count(context, place, task, found.unread, "Kafka has lost")
    for other in behind:
        unread = found.offset + found.unread - max(other.positions[topic].offset, offset)
        _count(context, place, other, unread, "Kafka has lost")


def _count(context: Context, place: str, task: Task, unread: int, cause: str) -> None:
    routes = task.pipeline.routes.values()
    sinks = ", ".join(route.name for route in routes if route.sink.takes_input())
    if unread > 0 and sinks:
        context.skip(
            place, f"{cause} {counted(unread, 'message')} not yet read for {sinks}", unread
        )
