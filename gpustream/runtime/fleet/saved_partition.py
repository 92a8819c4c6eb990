"""Holds a copy of one partition's entries in the state topic, and knows which are unwritten.

Two things keep that topic right and quick to read:

- Each owner of a partition writes with a higher *generation* than the last. A copy that was frozen
  may write after it has lost the partition, and a reader passes over whatever has a lower
  generation than a message before it.
- Compaction may be hours behind. So an entry is written again once it lies far back in the log, and
  a new owner needs to read only from `first_offset`, which is committed with the group's offset.

This module does no I/O.
"""

import time
from typing import Any, NamedTuple

import msgspec

from gpustream.runtime.fleet.saved_forms import (
    ARRIVAL,
    HISTORY,
    POSITION,
    Key,
    SavedHistory,
    decode,
)

NO_GENERATION = 0
"""An arrival is written with this, since it comes from the owner of another partition."""
# An entry is written again once this many times the size of all entries has been written after it.
_MOST_BEHIND_FACTOR, _LEAST_BEHIND_BYTES = 3, 1 << 20
# It is also written again after this long, which undoes any stale write before that is compacted.
_REWRITE_SECONDS = 600.0


class FullKey(NamedTuple):
    """This is the key of a message in the state topic."""

    group: str
    topic: str
    partition: int
    kind: str
    sink: str
    name: str


decode_key = msgspec.json.Decoder(FullKey).decode


class _Place(NamedTuple):
    offset: int
    bytes_before: int
    time: float


class SavedPartition:
    """This is filled by `apply`. After `claim`, it is changed by `put` and `delete`."""

    def __init__(self, group: str, topic: str, number: int) -> None:
        self.group, self.topic, self.number = group, topic, number
        self.entries: dict[Key, bytes] = {}
        self.state_partition: int | None = None
        """The entries are in this partition of the state topic, which has been read as far as
        `read_offset`."""
        self.read_offset = 0
        self.generation = 0
        """This is this owner's generation. It is 0 until `claim` is called."""
        self.highest_generation = 0
        self.new_arrivals: dict[Key, bytes] = {}
        """The caller takes these out as it deals with them."""
        self._unwritten: dict[Key, bytes | None] = {}
        self._places: dict[Key, _Place] = {}
        """This says where each written entry is, in the order of the log."""
        self._size = self._bytes_written = 0
        self._last_offset = -1

    @property
    def is_fenced(self) -> bool:
        """This is true if another copy has owned the partition since this one claimed it."""
        return 0 < self.generation < self.highest_generation

    @property
    def is_fully_written(self) -> bool:
        """This is true once this owner has written every position, and therefore every host."""
        return all(key in self._places for key in self.entries if key.kind == POSITION)

    @property
    def least_end(self) -> int:
        """The state topic's partition reaches at least this far, by what was read and written."""
        return max(self.read_offset, self._last_offset + 1)

    @property
    def first_offset(self) -> int:
        """Reading from this offset finds every entry, and any arrival that has not been seen."""
        oldest = next(iter(self._places.values()), None)
        return min(self.read_offset, oldest.offset) if oldest else self.read_offset

    def of_kind(self, kind: str) -> dict[Key, bytes]:
        """Return the entries of one kind."""
        return {key: value for key, value in self.entries.items() if key.kind == kind}

    def history(self) -> dict[str, Any]:
        """Return the past alerts among the entries, in the form that `AlertHistory` restores."""
        entries = self.of_kind(HISTORY).items()
        forms = {key.name: decode(data, SavedHistory) for key, data in entries}
        return {name: msgspec.json.decode(each.records) for name, each in forms.items()}

    def encode_key(self, key: Key, number: int | None = None) -> bytes:
        """Return the message key of an entry of this partition, or of the one with this number."""
        partition = self.number if number is None else number
        return msgspec.json.encode(FullKey(self.group, self.topic, partition, *key))

    def apply(self, full_key: FullKey, value: bytes | None, generation: int, offset: int) -> None:
        """Take in a message that has been read from the state topic."""
        if offset < self.read_offset or 0 < self.generation == generation:
            return
        key = Key(*full_key[3:])
        if key.kind != ARRIVAL and generation < max(self.highest_generation, self.generation):
            return
        self.highest_generation = max(self.highest_generation, generation)
        if self.generation and key.kind != ARRIVAL:
            return
        if not self.generation:
            self.topic = full_key.topic  # The source may since have been given more topics.
        if value is None:
            self._set(key, None)
            self.new_arrivals.pop(key, None)
            return
        if key.kind == ARRIVAL:
            self.new_arrivals[key] = value
        self._set(key, value)
        if self.generation:  # `first_offset` would soon pass it otherwise.
            self._unwritten[key] = value

    def claim(self, at_least: int) -> None:
        """Become the partition's owner. Every entry will be written with the new generation."""
        # The time keeps two copies that both read the same generation from choosing the same one.
        now_ms = time.time_ns() // 1_000_000
        self.generation = max(at_least, self.highest_generation + 1, now_ms)
        self._write_all_again()

    def start_over(self, state_partition: int) -> None:
        """Note that the state topic has lost the entries, or that they belong in another place."""
        self.state_partition, self.read_offset, self._last_offset = state_partition, 0, -1
        if self.generation:
            self._write_all_again()

    def put(self, key: Key, value: bytes) -> None:
        """Set an entry. Changes are written in the order in which they were last made."""
        if self.entries.get(key) != value:
            self._set(key, value)
            self._mark_unwritten(key, value)

    def delete(self, key: Key) -> None:
        """Remove an entry, which takes a tombstone."""
        if key in self.entries:
            self._set(key, None)
            self._mark_unwritten(key, None)

    def is_written(self, key: Key) -> bool:
        """Return whether the state topic has this entry's present value."""
        return key not in self._unwritten

    def changes(self) -> dict[Key, bytes | None]:
        """Return what to write now, in order. Call `note_written` as each is confirmed."""
        most_behind = max(_LEAST_BEHIND_BYTES, _MOST_BEHIND_FACTOR * self._size)
        oldest = time.monotonic() - _REWRITE_SECONDS
        again: dict[Key, bytes | None] = {}
        for key, place in self._places.items():
            if self._bytes_written - place.bytes_before <= most_behind and place.time > oldest:
                break
            if key in self.entries and key not in self._unwritten:
                again[key] = self.entries[key]
        return again | self._unwritten

    def note_written(self, key: Key, value: bytes | None, offset: int) -> None:
        """Note that the brokers have stored one of the `changes` at this offset."""
        if offset <= self._last_offset and self.state_partition is not None:
            self.start_over(self.state_partition)
        self._last_offset = offset
        if self._unwritten.get(key, b"") is value:
            del self._unwritten[key]
        self._places.pop(key, None)
        if value is not None:
            self._places[key] = _Place(offset, self._bytes_written, time.monotonic())
            self._bytes_written += len(value)

    def _set(self, key: Key, value: bytes | None) -> None:
        self._size += len(value or b"") - len(self.entries.pop(key, b""))
        if value is not None:
            self.entries[key] = value

    def _mark_unwritten(self, key: Key, value: bytes | None) -> None:
        self._unwritten.pop(key, None)
        self._unwritten[key] = value

    def _write_all_again(self) -> None:
        self._places.clear()
        # A position says that its hosts have been written, so it comes after them.
        in_order = sorted(self.entries, key=lambda key: key.kind == POSITION)
        kept = {key: self.entries[key] for key in in_order if key not in self._unwritten}
        self._unwritten = kept | self._unwritten
