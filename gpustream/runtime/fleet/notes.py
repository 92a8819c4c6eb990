"""Writes and loads the notes of one partition, and acts on each once a task comes to its offset."""

from collections.abc import Collection, Iterator

import msgspec

from gpustream.alerts.log import LoggedAlert
from gpustream.alerts.record import SUPERSEDED, resolution
from gpustream.node import now_us
from gpustream.records import origin_of
from gpustream.runtime.fleet import saved_forms, saved_sinks
from gpustream.runtime.fleet.context import Context
from gpustream.runtime.fleet.saved_forms import NOTE, Note
from gpustream.runtime.fleet.saved_partition import SavedPartition
from gpustream.runtime.fleet.sink_progress import SinkProgress
from gpustream.runtime.fleet.task import Task

# A sink that is behind by more notes than this still gets every alert that its own task raises,
# and those that are firing when it has caught up.
_MOST_NOTES = 10_000


class PartitionNotes:
    """This moves notes between a partition's saved state and its tasks.

    Each sink has its own copy of a note, which waits in that sink's `SinkProgress`.
    """

    def __init__(
        self, context: Context, saved: SavedPartition, progress: dict[str, SinkProgress]
    ) -> None:
        self._context, self._saved, self._progress = context, saved, progress

    def load(self, sinks: Collection[str], ignore_offsets: bool = False) -> None:
        """Take these sinks' notes from the state. With `ignore_offsets`, all are due at once."""
        for key, data in self._saved.of_kind(NOTE).items():
            if key.sink in sinks:
                note = saved_forms.decode(data, Note)
                if self._is_about_this_process(note):
                    # This process wrote the note in case it died, and it is still running.
                    self._saved.delete(key)
                else:
                    self._progress[key.sink].notes.add(note)
        if ignore_offsets:
            self.ignore_offsets(sinks)
        saved_sinks.tidy_removed_sinks(self._saved, self._progress)

    def inherit(self, vanished: SavedPartition) -> None:
        """Take over the notes of a partition that the topic no longer has. They are due at once."""
        for key, data in vanished.of_kind(NOTE).items():
            note = msgspec.structs.replace(saved_forms.decode(data, Note), offsets={})
            if key.sink in self._progress and not self._is_about_this_process(note):
                self._progress[key.sink].write_note(self._saved, note, is_done=False)

    def ignore_offsets(self, sinks: Collection[str]) -> None:
        """Make these sinks' notes due at once, because their log has gone."""
        for sink in sinks:
            self._progress[sink].notes.ignore_offsets()

    def write(self, task: Task, note: Note, sinks: Collection[str]) -> None:
        """Write a note for these sinks. It counts as done for those that the task serves."""
        for sink in sinks:
            progress, is_done = self._progress[sink], sink in task.sinks
            if is_done or len(progress.notes) < _MOST_NOTES:
                progress.write_note(self._saved, note, is_done)
        self._context.hold_until_saved()

    def act_for_operator(self, task: Task, note: Note) -> None:
        """Act on a `clear` in the task that has the alert, and have the others do so in turn."""
        self.write(task, note, self._progress)
        injected: set[str] = set()
        for sink in task.sinks:
            _act_on(note, task, sink, injected)

    def next_offsets(self, task: Task, topic: str) -> Iterator[int]:
        """Yield the offset of each sink's next note. A sink with none gives the task's offset."""
        offset = task.positions[topic].offset
        for sink in task.sinks:
            offsets = (note.offsets.get(topic, 0) for note in self._progress[sink].notes)
            yield next((at for at in offsets if at > offset), offset)

    def act_on_due(self, task: Task, ignore_offsets: bool = False) -> None:
        """Act on the notes whose offsets the task has reached, or with `ignore_offsets` on all."""
        injected: set[str] = set()
        for sink in list(task.sinks):
            progress = self._progress[sink]
            while (note := next(iter(progress.notes), None)) and (
                ignore_offsets or task.has_reached(note.offsets)
            ):
                progress.mark_handled(note.name)
                _act_on(note, task, sink, injected)

    def _is_about_this_process(self, note: Note) -> bool:
        return origin_of(note.entry.alert) == self._context.pipeline.alert_log.origin


def _act_on(note: Note, task: Task, sink: str, injected: set[str]) -> None:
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
