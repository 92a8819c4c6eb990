"""Keeps the notes that a sink's task has yet to come to, in the order of their offsets."""

import bisect
from collections.abc import Iterator

import msgspec

from gpustream.runtime.fleet.saved_forms import Note


class PendingNotes:
    """A sink that has been down may have thousands, so a task looks only at the first few."""

    def __init__(self) -> None:
        self._by_name: dict[str, Note] = {}
        self._in_order: list[Note] = []

    def __len__(self) -> int:
        return len(self._in_order)

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def __iter__(self) -> Iterator[Note]:
        return iter(self._in_order)

    def add(self, note: Note) -> None:
        """Add a note, in place of any of the same name."""
        self.remove(note.name)
        self._by_name[note.name] = note
        bisect.insort(self._in_order, note, key=_place_of)

    def remove(self, name: str) -> None:
        """Remove a note, if it is here."""
        if note := self._by_name.pop(name, None):
            first = bisect.bisect_left(self._in_order, _place_of(note), key=_place_of)
            del self._in_order[self._in_order.index(note, first)]

    def ignore_offsets(self) -> None:
        """Make every note due at once, because its offsets are of a log that has gone."""
        self._in_order = [msgspec.structs.replace(note, offsets={}) for note in self._in_order]
        self._by_name = {note.name: note for note in self._in_order}


def _place_of(note: Note) -> int:
    return sum(note.offsets.values())
