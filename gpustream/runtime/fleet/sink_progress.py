"""Keeps one sink's checkpoints of one partition, until the sink has taken what came before them."""

from typing import NamedTuple

from gpustream.runtime.fleet import saved_forms
from gpustream.runtime.fleet.pending_notes import PendingNotes
from gpustream.runtime.fleet.saved_forms import HOST, NOTE, POSITION, Key, Note, Offsets
from gpustream.runtime.fleet.saved_partition import SavedPartition
from gpustream.runtime.fleet.task_state import Snapshot


class _Checkpoint(NamedTuple):
    commit: int
    """The checkpoint is safe once the sink's queue has nothing of this commit or an earlier one."""
    snapshot: Snapshot
    handled: list[Key]
    departures: dict[Key, bytes]


class SinkProgress:
    """This is how far one sink has come in one partition, whichever task serves it."""

    def __init__(self, sink: str) -> None:
        self.sink = sink
        self.offsets: Offsets | None = None
        """These are the offsets of the last checkpoint that was safe."""
        self.notes = PendingNotes()
        """The sink's task has yet to come to these."""
        self.handled: list[Key] = []
        """These notes and arrivals have been acted on, so the next checkpoint replaces them."""
        self.departures: dict[Key, bytes] = {}
        """These hosts have left since the last checkpoint."""
        self.held_up_seconds = 0.0
        """This rises while the sink's queue is full, and falls while it is not."""
        self._waiting: list[_Checkpoint] = []

    @property
    def is_waiting(self) -> bool:
        """This is true while a checkpoint waits for the sink."""
        return bool(self._waiting)

    def write_note(self, saved: SavedPartition, note: Note, is_done: bool) -> None:
        """Put a note in the state. If it `is_done`, the sink's task has acted on it already."""
        saved.put(Key(NOTE, self.sink, note.name), saved_forms.encode(note))
        if is_done:
            self.mark_handled(note.name)
        else:
            self.notes.add(note)

    def mark_handled(self, name: str) -> None:
        """Note that the sink's task has acted on a note."""
        self.notes.remove(name)
        self.handled.append(Key(NOTE, self.sink, name))

    def add(self, commit: int, snapshot: Snapshot) -> None:
        """Add a checkpoint. A sink that is behind needs only its earliest and its latest."""
        handled, departures, self.handled, self.departures = self.handled, self.departures, [], {}
        if len(self._waiting) > 1:
            replaced = self._waiting.pop()
            handled, departures = replaced.handled + handled, replaced.departures | departures
        self._waiting.append(_Checkpoint(commit, snapshot, handled, departures))

    def save_safe_checkpoints(self, saved: SavedPartition, oldest_queued_commit: float) -> None:
        """Put in the state each checkpoint before which the sink has taken everything."""
        while self._waiting and self._waiting[0].commit < oldest_queued_commit:
            _, snapshot, handled, departures = self._waiting.pop(0)
            for key, data in departures.items():
                saved.put(key, data)
            self.save(saved, snapshot)
            for key in handled:
                if key.kind != NOTE or key.name not in self.notes:
                    saved.delete(key)

    def save(self, saved: SavedPartition, snapshot: Snapshot) -> None:
        """Put a snapshot in the state, with a tombstone for each host that it no longer has."""
        for key in saved.of_kind(HOST):
            if key.sink == self.sink and key.name not in snapshot.hosts:
                saved.delete(key)
        for host, data in snapshot.hosts.items():
            saved.put(Key(HOST, self.sink, host), data)
        saved.put(Key(POSITION, self.sink), saved_forms.encode(snapshot.position))
        self.offsets = {topic: log.offset or 0 for topic, log in snapshot.position.logs.items()}
