"""Leaves notes by which another copy resolves this copy's alerts about itself, should it be killed.

A copy may never come back, as when its pod is replaced. So while such an alert is firing, its
resolution waits as a note in one of the copy's partitions. Whoever takes that partition over finds
the note only if this copy had no chance to remove it.
"""

from gpustream.alerts.record import resolution
from gpustream.runtime.fleet import saved_forms
from gpustream.runtime.fleet.owned import OwnedPartitions
from gpustream.runtime.fleet.partition import Partition
from gpustream.runtime.fleet.saved_forms import NOTE, Key, Note, SavedAlert

_HOW = "the copy that raised it has died, and another has taken over"


class OwnNotes:
    """This keeps those notes in step with the copy's firing alerts."""

    def __init__(self, owned: OwnedPartitions) -> None:
        self._owned = owned
        self._written: dict[Key, Partition] = {}

    def update(self) -> None:
        """Write a note for each new alert, and remove those whose real resolutions are on their
        way."""
        pipeline, wanted = self._owned.context.pipeline, {}
        routes = [sink.route for sink in pipeline.sinks.running if "alert" in sink.route.kinds]
        for entry in pipeline.alert_log.entries():
            note = Note("resolve", SavedAlert(resolution(entry.alert, 0, "removed", _HOW)), {})
            for route in filter(lambda route: route.is_meant_for_sink(entry), routes):
                wanted[Key(NOTE, route.name, note.name)] = note
        for key in self._written.keys() - wanted.keys():
            if progress := self._written.pop(key).progress.get(key.sink):
                progress.spent.append(key)
        usable = (each for each in self._owned.confirmed() if not each.is_state_unread)
        if home := min(usable, key=lambda partition: partition.number, default=None):
            for key, note in wanted.items():
                old = self._written.get(key)
                if not old or self._owned.started.get(old.number) is not old:
                    home.saved.put(key, saved_forms.encode(note))
                    self._written[key] = home
                    self._owned.context.hold_until_saved()

    def withdraw(self) -> None:
        """Remove the notes, since their partition may go to another copy while this one lives."""
        while self._written:
            key, partition = self._written.popitem()
            partition.saved.delete(key)
