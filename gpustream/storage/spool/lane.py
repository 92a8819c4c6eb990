"""Records in order. On disk, only the two ends are in memory."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator

from gpustream.node import now_us
from gpustream.records import Record
from gpustream.storage.spool import frames
from gpustream.storage.spool.files import SegmentWrite
from gpustream.storage.spool.frames import Frame
from gpustream.storage.spool.segment import Chunk, Manifest, Segment

# The second is read while the first is being written.
_LEAST_READ_AHEAD = 2
# Each run leaves a file of its own, however small.
_MOST_READ_AHEAD = 128


class Lane:
    """The methods that take records away return how many."""

    def __init__(self, suffix: str) -> None:
        self.is_durable = False
        self.is_transit = False
        """Whether records pass in great numbers and never pile up, so packing would not pay."""
        self.segment_bytes = 0
        self.read_ahead_bytes = 0
        """How much of a backlog's start is held in memory, if that is over two files."""
        self.held_until = -math.inf
        self.size = 0
        self.memory = 0
        self.removed: list[str] = []
        """Files that are done with."""
        self.has_given_up_filed = False
        """Since the last filings."""
        self._suffix = suffix
        self._number = 0
        self._segments: deque[Segment] = deque()
        self._changed: dict[Segment, None] = {}

    @property
    def head(self) -> Chunk | None:
        """None too while the first records are only on disk."""
        return chunks[0] if self._segments and (chunks := self._segments[0].chunks) else None

    @property
    def tail(self) -> Chunk | None:
        return chunks[-1] if self._segments and (chunks := self._segments[-1].chunks) else None

    @property
    def oldest(self) -> Segment | None:
        return self._segments[0] if self._segments else None

    def count(self) -> int:
        return sum(segment.length for segment in self._segments)

    def count_unfiled(self) -> int:
        return sum(segment.length for segment in self._segments if not segment.is_filed)

    def chunks(self) -> Iterator[Chunk]:
        for segment in self._segments:
            if segment.chunks is None:
                return
            yield from segment.chunks

    def append(self, records: list[Record], commit: int, now: float, number: int = 0) -> None:
        """The first record gets this `number`, or the next in its segment if that is higher."""
        if not self._segments or self._segments[-1].is_sealed:
            # From the clock, to come after the files of a run whose state cannot be read yet.
            self._number = max(self._number + 1, now_us())
            self._segments.append(Segment(f"{self._number:020}{self._suffix}"))
        # While its sink keeps up, a lane is short enough to hold its records in both forms.
        make = frames.loose_frame if self.size < self.segment_bytes // 2 else frames.frame
        with self._changing(last := self._segments[-1]):
            one = (frames.sketch if self.is_transit else make)(records, max(number, last.end))
            last.append(Chunk(one, commit, now))
            last.is_sealed = last.given >= self.segment_bytes

    def consume(self, count: int) -> None:
        while count:
            with self._changing(first := self._segments[0]):
                assert first.chunks
                self.has_given_up_filed |= first.has_file
                whole = first.chunks[0].frame.length
                if (length := min(count, whole)) < whole:
                    first.shorten(length)
                else:
                    first.remove(0)
            count -= length

    def drop_oldest(self, in_memory: bool = False) -> int:
        """Not what is being written. A file goes whole, which is what frees the disk.

        `in_memory` spares what is safe on disk.
        """
        for segment in self._segments:
            if in_memory and segment.is_filed:
                continue
            length = segment.length
            if segment.chunks is None or (segment.has_file and not segment.chunks[0].is_taken):
                self._discard(segment)
                return length
            spare = (at for at, chunk in enumerate(segment.chunks) if not chunk.is_taken)
            if not segment.has_file and (position := next(spare, None)) is not None:
                with self._changing(segment):
                    segment.remove(position)
                return length - segment.length
        return 0

    def withdraw(self, hosts: dict[str, int]) -> int:
        """Each host's records up to a commit, unless they have a file."""
        count = 0
        for segment in [one for one in self._segments if not one.has_file]:
            count += segment.length
            with self._changing(segment):
                segment.sift(lambda record, commit: commit > hosts.get(record.tags["host"], -1))
            count -= segment.length
        return count

    def prepend(self, manifests: dict[str, Manifest]) -> int:
        """The files that an earlier run left. Nothing may be taken meanwhile."""
        names = sorted((name for name in manifests if name.endswith(self._suffix)), reverse=True)
        for name in names:
            self._segments.appendleft(segment := Segment.of_file(name, manifests[name]))
            self._changed[segment] = None
            self.size += segment.size
            with contextlib.suppress(ValueError):
                self._number = max(self._number, int(name.removesuffix(self._suffix)))
        return sum(manifests[name].length for name in names)

    def wanted(self) -> list[Segment]:
        """Those to read from disk now."""
        return [one for one in self._next_segments() if one.chunks is None]

    def fill(self, segment: Segment, found: list[Frame]) -> int:
        """Returns how many records fewer it has than it should."""
        length = segment.length
        if length and segment.chunks is None:
            with self._changing(segment):
                segment.fill(found)
        return length - segment.length

    def filings(self, folder: str) -> list[tuple[Segment, SegmentWrite]]:
        work, self.has_given_up_filed = [], False
        for segment in self._changed:
            if not (self.is_durable or segment.has_file):
                continue
            new = [c.frame for c in segment.chunks or () if c.frame.end > segment.filed_end]
            segment.has_file = True
            needs = segment.filed_bytes, new, segment.manifest()
            work.append((segment, SegmentWrite(f"{folder}/{segment.name}", *needs)))
        return work

    def confirm(self, segment: Segment, filing: SegmentWrite, filed_bytes: int) -> None:
        """The filing has been committed. The segment may have changed meanwhile."""
        segment.filed_end, segment.filed_bytes = filing.manifest.end, filed_bytes
        if segment.manifest() != filing.manifest or segment not in self._changed:
            return
        del self._changed[segment]
        is_next = segment in self._next_segments()
        if segment.is_sealed and segment.chunks and not is_next and not segment.chunks[0].is_taken:
            self.memory -= segment.size
            segment.chunks = None

    def _next_segments(self) -> Iterator[Segment]:
        size = 0
        for number, segment in enumerate(itertools.islice(self._segments, _MOST_READ_AHEAD)):
            if number >= _LEAST_READ_AHEAD and size >= self.read_ahead_bytes:
                return
            size += segment.size
            yield segment

    @contextlib.contextmanager
    def _changing(self, segment: Segment) -> Iterator[None]:
        self._account(segment, -1)
        yield
        self._account(segment, 1)
        self._changed[segment] = None
        if not segment.length:
            self._discard(segment)

    def _account(self, segment: Segment, sign: int) -> None:
        self.size += sign * segment.size
        self.memory += 0 if segment.chunks is None else sign * segment.size

    def _discard(self, segment: Segment) -> None:
        self._account(segment, -1)
        self._segments.remove(segment)
        self._changed.pop(segment, None)
        segment.length = 0
        if segment.has_file:
            self.removed.append(segment.name)
