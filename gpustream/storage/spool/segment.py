"""A stretch of a lane. It has a file if it stays long enough, and leaves memory if it must wait."""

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
    frame: Frame
    commit: int = 0
    arrived: float = -math.inf
    is_taken: bool = False

    @property
    def size(self) -> int:
        return self.frame.size + _CHUNK_OVERHEAD_BYTES


class Manifest(NamedTuple):
    """What counts of a file. It is committed with the state, so a later frame does not."""

    start: int
    end: int
    length: int
    size: int
    time_us: int

    # The stored form has two more numbers before the time, which are no longer used.
    def encode(self) -> bytes:
        return msgspec.json.encode([*self[:4], 0, 0, self.time_us])

    @classmethod
    def decode(cls, data: bytes) -> "Manifest":
        start, end, length, size, _, _, time_us = msgspec.json.decode(data, type=list[int])
        return cls(start, end, length, size, time_us)


@dataclass(eq=False)
class Segment:
    name: str
    chunks: deque[Chunk] | None = field(default_factory=deque)
    """None while they are only in the file."""
    commit: int = 0
    """No chunk is of an earlier one."""
    start: int = 0
    end: int = 0
    length: int = 0
    size: int = 0
    time_us: int = 0
    given: int = 0
    """Bytes that it was ever given, which is what its file can grow to."""
    is_sealed: bool = False
    has_file: bool = False
    filed_end: int = 0
    filed_bytes: int = 0

    @classmethod
    def of_file(cls, name: str, manifest: Manifest) -> "Segment":
        return cls(name, None, 0, *manifest, is_sealed=True, has_file=True, filed_end=manifest.end)

    @property
    def is_filed(self) -> bool:
        return self.filed_end >= self.end

    def manifest(self) -> Manifest:
        return Manifest(self.start, self.end, self.length, self.size, self.time_us)

    def append(self, chunk: Chunk) -> None:
        assert self.chunks is not None
        self.chunks.append(chunk)
        self.end = max(self.end, chunk.frame.end)
        self.given += chunk.size
        self._count(chunk, 1)

    def remove(self, position: int) -> None:
        assert self.chunks
        chunk = self.chunks[position]
        del self.chunks[position]
        self._count(chunk, -1)

    def shorten(self, count: int) -> None:
        """By fewer records than its first chunk has."""
        assert self.chunks
        self._count(first := self.chunks[0], -1)
        first.frame = first.frame.without_first(count)
        self._count(first, 1)

    def fill(self, frames: Iterable[Frame]) -> None:
        """With what its file turns out to hold."""
        start, end = self.start, self.end
        self.chunks = deque()
        self.length = self.size = 0
        for one in frames:
            if start < one.end <= end:
                self.append(
                    Chunk(
                        one.without_first(start - one.start) if one.start < start else one,
                        self.commit,
                    )
                )

    def sift(self, is_wanted: Callable[[Record, int], bool]) -> None:
        """`is_wanted` is given each record and its commit."""
        chunks, self.chunks = self.chunks or (), deque()
        self.length = self.size = 0
        for chunk in chunks:
            if records := [one for one in chunk.frame.records() if is_wanted(one, chunk.commit)]:
                self.append(replace(chunk, frame=frame(records, chunk.frame.start)))

    def _count(self, chunk: Chunk, sign: int) -> None:
        self.length += sign * chunk.frame.length
        self.size += sign * chunk.size
        if self.chunks:
            first = self.chunks[0]
            self.start, self.time_us, self.commit = (
                first.frame.start,
                first.frame.time_us,
                first.commit,
            )
