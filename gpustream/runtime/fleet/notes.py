"""Acts on a note, for a sink whose task has come to the note's offset."""

import msgspec

from gpustream.alerts.log import LoggedAlert
from gpustream.alerts.record import SUPERSEDED, resolution
from gpustream.node import now_us
from gpustream.runtime.fleet.saved_forms import Note
from gpustream.runtime.fleet.task import Task


def act_on(note: Note, task: Task, sink: str, injected: set[str]) -> None:
    """Do what the note says.

    An event reaches all of the task's sinks at once, so `injected` gathers the names of the notes
    that have been acted on for one of them.
    """
    pipeline, saved = task.pipeline, note.entry
    record = saved.alert
    if note.action == "inject":
        if note.name not in injected:
            injected.add(note.name)
            pipeline.commit([record])
    elif note.action == "fire":
        entry = LoggedAlert(record, sink if saved.sink_of_rule else "", saved.is_withheld)
        _adopt_firing(entry, task, sink)
    elif not pipeline.is_own(record):
        task.conclude(record)
    else:  # A copy that has died had raised an alert about itself.
        if record.values.get("reason") == "removed":  # It was written in advance, with no time.
            record = msgspec.structs.replace(record, time_us=now_us())
        pipeline.send_to(sink, record)
    task.has_changed = True


def _adopt_firing(entry: LoggedAlert, task: Task, sink: str) -> None:
    """Fire an alert that the task has not fired by itself, or else make sure that it ends."""
    pipeline, alert = task.pipeline, entry.alert
    host = task.hosts.by_name.get(alert.tags["host"])
    if pipeline.log.entry(alert) or (host and alert.values["alert_id"] in host.ended):
        return
    if pipeline.adopt(entry):
        pipeline.send(entry)
    elif pipeline.routes[sink].is_meant_for_sink(entry):
        pipeline.send_to(sink, resolution(alert, now_us(), "superseded", SUPERSEDED))
