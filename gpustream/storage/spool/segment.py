"""Defines a segment, which is the part of a lane that one spool file holds, and its manifest."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from gpustream.records import Record
from gpustream.storage.spool.frames import Frame, frame

_CHUNK_OVERHEAD_BYTES = 200


@dataclass(slots=True)
class Chunk:
    """A chunk is a frame in a queue, with the facts about it that are not saved."""

    frame: Frame
    commit: int = 0
    """This is the number of the commit that queued the records."""
    arrived: float = -math.inf
    """This is when the records were queued, by the event loop's clock."""
    is_taken: bool = False
    """This is true while the records are in a batch that is being written to the sink."""

    @property
    def size(self) -> int:
        """This is the chunk's size in bytes, with an allowance for its Python objects."""
        return self.frame.size + _CHUNK_OVERHEAD_BYTES


class Manifest(NamedTuple):
    """A manifest says which records of a spool file are committed and still queued.

    It is saved in the same transaction as the pipeline's state. Frames beyond its `end` were
    written by a save that did not commit.
    """

    start: int
    """This is the sequence number of the first record that is still queued."""
    end: int
    """This is the sequence number that follows the last committed record."""
    length: int
    """This is the number of queued records."""
    size: int
    """This is the size of the queued records, in bytes."""
    time_us: int
    """This is the time of the first queued record."""

    def encode(self) -> bytes:
        """Return the manifest as JSON. The stored format has two unused numbers before the time."""
        return msgspec.json.encode([*self[:4], 0, 0, self.time_us])

    @classmethod
    def decode(cls, data: bytes) -> "Manifest":
        """Read a manifest from the JSON that `encode` returns."""
        start, end, length, size, _, _, time_us = msgspec.json.decode(data, type=list[int])
        return cls(start, end, length, size, time_us)


@dataclass(eq=False)
class Segment:
    """A segment is a run of a lane's records, which are in memory, in a file, or in both.

    Its `start`, `end`, `length`, `size` and `time_us` mean the same as those of a `Manifest`.
    """

    name: str
    chunks: deque[Chunk] | None = field(default_factory=deque)
    """This is None while the records are only in the file."""
    commit: int = 0
    """No record in the segment is from a commit before this commit."""
    start: int = 0
    end: int = 0
    length: int = 0
    size: int = 0
    time_us: int = 0
    appended_bytes: int = 0
    """This counts all the bytes ever appended, which bounds the size of the segment's file."""
    is_sealed: bool = False
    """This is true once the segment is full, so that new records go to the next segment."""
    has_file: bool = False
    """This is true once a save has been asked to write the segment, even if that save failed."""
    saved_end: int = 0
    """The records before this sequence number are committed to the file."""
    saved_bytes: int = 0
    """This is the offset in the file at which the next frame is written."""

    @classmethod
    def of_file(cls, name: str, manifest: Manifest) -> "Segment":
        """Make the segment for a file that an earlier run left, without reading its records."""
        return cls(name, None, 0, *manifest, is_sealed=True, has_file=True, saved_end=manifest.end)

    @property
    def is_saved(self) -> bool:
        """This is true if all of the segment's records are committed to its file."""
        return self.saved_end >= self.end

    def manifest(self) -> Manifest:
        """Return the manifest that describes the segment as it is now."""
        return Manifest(self.start, self.end, self.length, self.size, self.time_us)

    def append(self, chunk: Chunk) -> None:
        """Add a chunk at the end. The segment must be in memory."""
        assert self.chunks is not None
        self.chunks.append(chunk)
        self.end = max(self.end, chunk.frame.end)
        self.appended_bytes += chunk.size
        self._count(chunk, 1)

    def remove(self, position: int) -> None:
        """Remove the chunk at this position."""
        assert self.chunks
        chunk = self.chunks[position]
        del self.chunks[position]
        self._count(chunk, -1)

    def shorten(self, count: int) -> None:
        """Remove the first `count` records, which must be fewer than the first chunk has."""
        assert self.chunks
        self._count(first := self.chunks[0], -1)
        first.frame = first.frame.without_first(count)
        self._count(first, 1)

    def fill(self, frames: Iterable[Frame]) -> None:
        """Bring the segment back into memory from the frames that were read from its file.

        Records outside the manifest's range are ignored. If the file is damaged, the segment ends
        up with fewer records than it had.
        """
        start, end = self.start, self.end
        self.chunks = deque()
        self.length = self.size = 0
        for found in frames:
            if start < found.end <= end:
                already_sent = start - found.start
                unsent = found.without_first(already_sent) if already_sent > 0 else found
                self.append(Chunk(unsent, self.commit))

    def retain(self, is_wanted: Callable[[Record, int], bool]) -> None:
        """Keep only the records for which `is_wanted(record, commit)` is true."""
        chunks, self.chunks = self.chunks or (), deque()
        self.length = self.size = 0
        for chunk in chunks:
            kept = [record for record in chunk.frame.records() if is_wanted(record, chunk.commit)]
            if kept:
                self.append(replace(chunk, frame=frame(kept, chunk.frame.start)))

    def _count(self, chunk: Chunk, sign: int) -> None:
        """Update the totals for a chunk that was added (`sign` is 1) or is removed (-1)."""
        self.length += sign * chunk.frame.length
        self.size += sign * chunk.size
        if self.chunks:
            first = self.chunks[0]
            self.start, self.time_us = first.frame.start, first.frame.time_us
            self.commit = first.commit
