"""Leaves notes by which another copy resolves this copy's alerts about itself, should it be killed.

A copy may never come back, as when its pod is replaced. So while such an alert is firing, its
resolution waits as a note in one of the copy's partitions. Whoever takes that partition over finds
the note only if this copy had no chance to remove it.

A copy that was only frozen or cut off looks dead too. Once it finds that its notes have gone to
another, it treats those alerts as resolved, and raises new ones for the problems that remain.
Until it knows, it holds back their real resolutions.
"""

from gpustream.alerts.record import resolution
from gpustream.records import Record, is_firing
from gpustream.runtime.fleet import saved_forms
from gpustream.runtime.fleet.owned import OwnedPartitions
from gpustream.runtime.fleet.partition import Partition
from gpustream.runtime.fleet.saved_forms import NOTE, Key, Note, SavedAlert

_HOW = "the copy that raised it has stopped answering, and another has taken over"


class OwnNotes:
    """This keeps those notes in step with the copy's firing alerts."""

    def __init__(self, owned: OwnedPartitions) -> None:
        self._owned, self._pipeline = owned, owned.context.pipeline
        self._homes: dict[Key, Partition] = {}
        """This says in which partition each note is, or was until it was withdrawn."""

    def note_change(self, alert: Record, is_assigned: bool) -> None:
        """Take note of a firing or a resolution, before any sink has it."""
        if is_firing(alert):
            if is_assigned:
                self._write_missing()
            return
        # The real resolution takes the note's place until the sink has it, so there is only one.
        note = Note("resolve", SavedAlert(alert), {})
        for key in [key for key in self._homes if key.name == note.name]:
            home = self._homes.pop(key)
            if key in home.saved.entries and (progress := home.progress.get(key.sink)):
                progress.write_note(home.saved, note, is_done=True)
                self._owned.context.hold_until_saved()

    def homes_of(self, alert: Record) -> list[Partition]:
        """Return the partitions in which an alert has its notes."""
        name = Note("resolve", SavedAlert(alert), {}).name
        return [home for key, home in self._homes.items() if key.name == name]

    def review(self) -> None:
        """Act on the notes that have gone to another copy, and write those that are missing."""
        taken = set()
        for key, home in list(self._homes.items()):
            if self._owned.started.get(home.number) is not home:
                del self._homes[key]
                if key in home.saved.entries or not home.saved.is_written(key):
                    taken.add(key.name.removesuffix("/resolve"))
        if taken and self._owned.can_save:
            self._pipeline.agent_alerts.fire_again(taken, _HOW)
        self._write_missing()

    def withdraw(self) -> None:
        """Remove the notes, since their partition may go to another copy while this one lives."""
        for key, home in self._homes.items():
            home.saved.delete(key)

    def _write_missing(self) -> None:
        usable = (each for each in self._owned.confirmed() if not each.is_state_unread)
        if not (first := min(usable, key=lambda partition: partition.number, default=None)):
            return
        routes = [
            sink.route for sink in self._pipeline.sinks.running if "alert" in sink.route.kinds
        ]
        for entry in self._pipeline.alert_log.entries():
            note = Note("resolve", SavedAlert(resolution(entry.alert, 0, "removed", _HOW)), {})
            for route in (each for each in routes if each.is_meant_for_sink(entry)):
                home = self._homes.setdefault(key := Key(NOTE, route.name, note.name), first)
                if home.is_confirmed and key not in home.saved.entries:
                    home.saved.put(key, saved_forms.encode(note))
                    self._owned.context.hold_until_saved()
