"""Holds one class of a queue's records in order, as a list of segments.

Of a backlog on disk, only the two ends are in memory: the front, which is about to be sent, and the
back, which is being appended to. A lane does no I/O. A save asks it what to write (`plan_writes`)
and what to read (`segments_to_read`), and reports back (`confirm_write`, `fill`).
"""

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

# At least two segments are in memory, so that one is read from disk while the other is sent.
_LEAST_READ_AHEAD = 2
# Each run leaves a file of its own, however small, so a limit in bytes alone is not enough.
_MOST_READ_AHEAD = 128


class Lane:
    """A lane is a first-in, first-out list of a queue's alerts, events and jobs, or samples."""

    def __init__(self, suffix: str) -> None:
        self.is_durable = False
        """If this is true, each save writes the lane's records to disk."""
        self.is_transit = False
        """If this is true, the records are not packed. That suits a lane that many records pass
        through but never pile up in, as behind a Kafka source."""
        self.segment_bytes = 0
        """A segment is sealed once this many bytes have been appended to it."""
        self.read_ahead_bytes = 0
        """This many bytes at the front of a backlog stay in memory, or two segments if more."""
        self.held_until = -math.inf
        """Nothing is sent before this time, because the server is refusing this kind of record."""
        self.size = 0
        """This is the size in bytes of all the lane's records, in memory and on disk."""
        self.memory = 0
        """This is the size in bytes of the records that are in memory."""
        self.spent_files: list[str] = []
        """This names the files that hold no queued record any more. The next save deletes them."""
        self.has_sent_saved_records = False
        """This is true if records that are on disk have been sent since the last save was planned.
        A kill would repeat them."""
        self._suffix = suffix
        self._file_number = 0
        self._segments: deque[Segment] = deque()
        self._changed: dict[Segment, None] = {}
        """This is an ordered set of the segments that have changed since they were last saved."""

    @property
    def head(self) -> Chunk | None:
        """This is the first chunk, or None if the lane is empty or its front is only on disk."""
        return chunks[0] if self._segments and (chunks := self._segments[0].chunks) else None

    @property
    def tail(self) -> Chunk | None:
        """This is the last chunk, or None if the lane is empty or its back is only on disk."""
        return chunks[-1] if self._segments and (chunks := self._segments[-1].chunks) else None

    @property
    def oldest(self) -> Segment | None:
        """This is the first segment, or None if the lane is empty."""
        return self._segments[0] if self._segments else None

    def count(self) -> int:
        """Return the number of records in the lane."""
        return sum(segment.length for segment in self._segments)

    def count_unsaved(self) -> int:
        """Return the number of records in the segments that are not completely saved."""
        return sum(segment.length for segment in self._segments if not segment.is_saved)

    def chunks(self) -> Iterator[Chunk]:
        """Yield the chunks from the front, up to the first segment that is only on disk."""
        for segment in self._segments:
            if segment.chunks is None:
                return
            yield from segment.chunks

    def append(self, records: list[Record], commit: int, now: float, number: int = 0) -> None:
        """Add records of one kind at the back, as one chunk.

        The first record gets the sequence number `number`, or the next in its segment if that is
        higher.
        """
        if not self._segments or self._segments[-1].is_sealed:
            # The file's number comes from the clock, so that it sorts after the files of an earlier
            # run whose state cannot be read yet.
            self._file_number = max(self._file_number + 1, now_us())
            self._segments.append(Segment(f"{self._file_number:020}{self._suffix}"))
        if self.is_transit:
            make_frame = frames.size_estimate
        elif self.size < self.segment_bytes // 2:
            # While its sink keeps up, a lane is short enough to hold its records in both forms.
            make_frame = frames.frame_with_unpacked
        else:
            make_frame = frames.frame
        with self._changing(last := self._segments[-1]):
            last.append(Chunk(make_frame(records, max(number, last.end)), commit, now))
            last.is_sealed = last.appended_bytes >= self.segment_bytes

    def consume(self, count: int) -> None:
        """Remove `count` records from the front, because the sink has finished with them."""
        while count:
            with self._changing(first := self._segments[0]):
                assert first.chunks
                self.has_sent_saved_records |= first.has_file
                whole = first.chunks[0].frame.length
                if (length := min(count, whole)) < whole:
                    first.shorten(length)
                else:
                    first.remove(0)
            count -= length

    def drop_oldest(self, in_memory: bool = False) -> int:
        """Drop the oldest chunk or file to make room, and return how many records it held.

        Records that are being sent are never dropped. A segment with a file is dropped whole, since
        only deleting the file frees the disk. With `in_memory`, the aim is to free memory, so saved
        segments are kept.
        """
        for segment in self._segments:
            if in_memory and segment.is_saved:
                continue
            length = segment.length
            if segment.chunks is None or (segment.has_file and not segment.chunks[0].is_taken):
                self._discard(segment)
                return length
            not_taken = (at for at, chunk in enumerate(segment.chunks) if not chunk.is_taken)
            if not segment.has_file and (position := next(not_taken, None)) is not None:
                with self._changing(segment):
                    segment.remove(position)
                return length - segment.length
        return 0

    def withdraw(self, hosts: dict[str, int]) -> int:
        """Remove each host's records up to the commit given for it, and return how many there were.

        Segments that have a file are left as they are.
        """
        count = 0
        for segment in [segment for segment in self._segments if not segment.has_file]:
            count += segment.length
            with self._changing(segment):
                segment.retain(lambda record, commit: commit > hosts.get(record.tags["host"], -1))
            count -= segment.length
        return count

    def prepend(self, manifests: dict[str, Manifest]) -> int:
        """Put the files that an earlier run left at the front, and return their number of records.

        No batch may be in progress, because `consume` would then remove the wrong records.
        """
        names = sorted((name for name in manifests if name.endswith(self._suffix)), reverse=True)
        for name in names:
            self._segments.appendleft(segment := Segment.of_file(name, manifests[name]))
            self._changed[segment] = None
            self.size += segment.size
            with contextlib.suppress(ValueError):
                self._file_number = max(self._file_number, int(name.removesuffix(self._suffix)))
        return sum(manifests[name].length for name in names)

    def segments_to_read(self) -> list[Segment]:
        """Return the segments near the front that must be read back from disk now."""
        return [segment for segment in self._next_segments() if segment.chunks is None]

    def fill(self, segment: Segment, found: list[Frame]) -> int:
        """Load a segment from the frames in its file, and return how many records are missing."""
        length = segment.length
        if length and segment.chunks is None:
            with self._changing(segment):
                segment.fill(found)
        return length - segment.length

    def plan_writes(self, folder: str) -> list[tuple[Segment, SegmentWrite]]:
        """Return each changed segment, with what the next save must write to its file."""
        self.has_sent_saved_records = False
        writes = []
        for segment in self._changed:
            if not (self.is_durable or segment.has_file):
                continue
            new = [c.frame for c in segment.chunks or () if c.frame.end > segment.saved_end]
            segment.has_file = True
            name = f"{folder}/{segment.name}"
            writes.append(
                (segment, SegmentWrite(name, segment.saved_bytes, new, segment.manifest()))
            )
        return writes

    def confirm_write(self, segment: Segment, write: SegmentWrite, saved_bytes: int) -> None:
        """Note that a save has committed `write`, and free the segment's memory if possible.

        The segment may have changed during the save, and then it remains due for the next save.
        """
        segment.saved_end, segment.saved_bytes = write.manifest.end, saved_bytes
        if segment.manifest() != write.manifest or segment not in self._changed:
            return
        del self._changed[segment]
        is_next = segment in self._next_segments()
        if segment.is_sealed and segment.chunks and not is_next and not segment.chunks[0].is_taken:
            self.memory -= segment.size
            segment.chunks = None

    def _next_segments(self) -> Iterator[Segment]:
        """Yield the segments at the front that should be in memory, ready to be sent."""
        size = 0
        for number, segment in enumerate(itertools.islice(self._segments, _MOST_READ_AHEAD)):
            if number >= _LEAST_READ_AHEAD and size >= self.read_ahead_bytes:
                return
            size += segment.size
            yield segment

    @contextlib.contextmanager
    def _changing(self, segment: Segment) -> Iterator[None]:
        """Keep the lane's totals right while a segment is changed, and discard it if it empties."""
        self._account(segment, -1)
        yield
        self._account(segment, 1)
        self._changed[segment] = None
        if not segment.length:
            self._discard(segment)

    def _account(self, segment: Segment, sign: int) -> None:
        """Add a segment's size to the lane's totals (`sign` is 1), or subtract it (-1)."""
        self.size += sign * segment.size
        self.memory += 0 if segment.chunks is None else sign * segment.size

    def _discard(self, segment: Segment) -> None:
        """Remove a segment from the lane, and mark its file for deletion."""
        self._account(segment, -1)
        self._segments.remove(segment)
        self._changed.pop(segment, None)
        segment.length = 0
        if segment.has_file:
            self.spent_files.append(segment.name)
