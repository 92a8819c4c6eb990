"""One sink's bounded queue, and its books."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import cast

import msgspec

from gpustream.pipeline.database import Changes, Row
from gpustream.records import Kind, Record

BATCH_BYTES = 1 << 20
_CHUNK_RECORDS = 128
_CHUNK_OVERHEAD_BYTES = 200

# Packed, records take a third of the memory, and their size is known exactly.
_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(list[Record]).decode


@dataclass
class Counts:
    """Always: received = written + queued + dropped + rejected."""

    received: int = 0
    written: int = 0
    queued: int = 0
    dropped: int = 0
    rejected: int = 0


@dataclass(slots=True)
class _Chunk:
    commit: int
    arrived: float
    kind: Kind
    length: int
    packed: bytes
    row: int = 0
    """Its id on disk, if it is to be there."""
    is_offered: bool = False
    """It may be there already."""

    @property
    def size(self) -> int:
        return len(self.packed) + _CHUNK_OVERHEAD_BYTES


class _Lane:
    def __init__(self) -> None:
        self.chunks: deque[_Chunk] = deque()
        self.taken = 0
        """How many chunks at the front are being written."""
        self.alerts = 0
        self.held_until = -math.inf


class Queue:
    """Two lanes, each in order: samples, and everything else, which goes first."""

    def __init__(self, max_size: int, is_durable: bool = False) -> None:
        self.released: float = math.inf
        """The last commit whose urgent records may go out."""
        self._is_durable = is_durable
        self._rows: Iterator[int] | None = None
        self._unstored: dict[int, _Chunk] = {}
        self._removed: set[int] = set()
        self.counts = Counts()
        self.size = 0
        self.max_size = max_size
        self._samples = _Lane()
        self._urgent = _Lane()

    def put(self, records: list[Record], commit: int, now: float) -> bool:
        """Whether any of them is urgent."""
        is_urgent = False
        for kind, run in groupby(records, attrgetter("kind")):
            same = list(run)
            for start in range(0, len(same), _CHUNK_RECORDS):
                part = same[start : start + _CHUNK_RECORDS]
                self._add(chunk := _Chunk(commit, now, kind, len(part), _pack(part)))
                if kind != "sample" and self._rows:
                    chunk.row = next(self._rows)
                    self._unstored[chunk.row] = chunk
            is_urgent |= kind != "sample"
        return is_urgent

    def resume(self, rows: list[Row], ids: Iterator[int]) -> None:
        """Take up what an earlier run left on disk, and keep what is urgent there from now on."""
        self._rows = ids if self._is_durable else None
        for row in rows:
            self._add(
                _Chunk(0, -math.inf, cast(Kind, row.kind), row.length, row.data, row.id, True)
            )

    @property
    def has_removals(self) -> bool:
        return bool(self._removed)

    def add_changes(self, sink: str, changes: Changes) -> None:
        changes.removed += self._removed
        for chunk in self._unstored.values():
            chunk.is_offered = True
            changes.added.append(Row(chunk.row, sink, chunk.kind, chunk.length, chunk.packed))

    def confirm(self, changes: Changes) -> None:
        """They are on disk."""
        self._removed.difference_update(changes.removed)
        for row in changes.added:
            if (chunk := self._unstored.get(row.id)) and chunk.packed is row.data:
                del self._unstored[row.id]

    def shed(self) -> int:
        """Drop what does not fit, oldest first: samples, then events and jobs, alerts last."""
        before = self.counts.dropped
        while self.size > self.max_size and (victim := self._victim()):
            self.counts.dropped += self._remove(*victim).length
        return self.counts.dropped - before

    def due(self, flush_interval: float) -> float | None:
        """When there is a batch to write; None if there is nothing."""
        samples, urgent = self._samples, self._urgent
        times = [urgent.held_until] if self._has_urgent(math.inf) else []
        if samples.chunks:
            is_full = self.size >= min(BATCH_BYTES, self.max_size // 2)
            gathered = -math.inf if is_full else samples.chunks[0].arrived + flush_interval
            times.append(max(gathered, samples.held_until))
        return min(times, default=None)

    def take(self, now: float = math.inf, enough: float = math.inf) -> list[Record]:
        """The next batch. It stays queued until `settle`."""
        lane = self._urgent if self._has_urgent(now) else self._samples
        records: list[Record] = []
        size = 0
        for chunk in lane.chunks:
            is_early = lane is self._urgent and chunk.commit > self.released
            if is_early or len(records) >= enough or (records and size + chunk.size > BATCH_BYTES):
                break
            records += _unpack(chunk.packed)
            size += chunk.size
            lane.taken += 1
        return records

    def is_overtaken(self, now: float) -> bool:
        """Whether the batch is of samples, and something more urgent has come since."""
        return bool(self._samples.taken) and self._has_urgent(now)

    def settle(self, written: int, rejected: int, hold_until: float = -math.inf) -> None:
        """This many from the start of the batch are done with. The rest will be taken again."""
        lane = self._urgent if self._urgent.taken else self._samples
        lane.taken, lane.held_until = 0, hold_until
        self.counts.written += written
        self.counts.rejected += rejected
        done = written + rejected
        while done and done >= lane.chunks[0].length:
            done -= self._remove(lane, 0).length
        if done:
            chunk = lane.chunks[0]
            self.size -= chunk.size
            chunk.length, chunk.packed = chunk.length - done, _pack(_unpack(chunk.packed)[done:])
            self.size += chunk.size
            self.counts.queued -= done
            if chunk.row:
                self._unstored[chunk.row] = chunk

    def oldest_commit(self) -> float:
        lanes = (self._samples, self._urgent)
        return min((lane.chunks[0].commit for lane in lanes if lane.chunks), default=math.inf)

    def _has_urgent(self, now: float) -> bool:
        lane = self._urgent
        return (
            bool(lane.chunks) and lane.chunks[0].commit <= self.released and lane.held_until <= now
        )

    def _add(self, chunk: _Chunk) -> None:
        lane = self._samples if chunk.kind == "sample" else self._urgent
        lane.chunks.append(chunk)
        lane.alerts += chunk.kind == "alert"
        self.size += chunk.size
        self.counts.received += chunk.length
        self.counts.queued += chunk.length

    def _victim(self) -> tuple[_Lane, int] | None:
        samples, urgent = self._samples, self._urgent
        if len(samples.chunks) > samples.taken:
            return samples, samples.taken
        # While samples are being written they cannot go, and nothing else must go in their place.
        if samples.taken and self.size <= self.max_size + BATCH_BYTES:
            return None
        if len(urgent.chunks) > urgent.alerts:
            for position, chunk in enumerate(urgent.chunks):
                if chunk.kind != "alert" and position >= urgent.taken:
                    return urgent, position
        return (urgent, urgent.taken) if len(urgent.chunks) > urgent.taken else None

    def _remove(self, lane: _Lane, position: int) -> _Chunk:
        chunk = lane.chunks[position]
        del lane.chunks[position]
        lane.alerts -= chunk.kind == "alert"
        self.size -= chunk.size
        self.counts.queued -= chunk.length
        self._unstored.pop(chunk.row, None)
        if chunk.is_offered:
            self._removed.add(chunk.row)
        return chunk
