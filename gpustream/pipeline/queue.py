"""One sink's bounded queue, and its books."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import msgspec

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


class _Chunk(NamedTuple):
    commit: int
    arrived: float
    kind: Kind
    length: int
    packed: bytes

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

    def is_ready(self, now: float) -> bool:
        return bool(self.chunks) and self.held_until <= now


class Queue:
    """Two lanes, each in order: samples, and everything else, which goes first."""

    def __init__(self, max_size: int) -> None:
        self.counts = Counts()
        self.size = 0
        self.max_size = max_size
        self._samples = _Lane()
        self._urgent = _Lane()

    def put(self, records: list[Record], commit: int, now: float) -> None:
        for kind, run in groupby(records, attrgetter("kind")):
            lane, same = self._samples if kind == "sample" else self._urgent, list(run)
            for start in range(0, len(same), _CHUNK_RECORDS):
                part = same[start : start + _CHUNK_RECORDS]
                lane.chunks.append(chunk := _Chunk(commit, now, kind, len(part), _pack(part)))
                lane.alerts += kind == "alert"
                self.size += chunk.size
        self.counts.received += len(records)
        self.counts.queued += len(records)

    def shed(self) -> int:
        """Drop what does not fit, oldest first: samples, then events and jobs, alerts last."""
        before = self.counts.dropped
        while self.size > self.max_size and (victim := self._victim()):
            self.counts.dropped += self._remove(*victim).length
        return self.counts.dropped - before

    def due(self, flush_interval: float) -> float | None:
        """When there is a batch to write; None if there is nothing."""
        samples, urgent = self._samples, self._urgent
        times = [urgent.held_until] if urgent.chunks else []
        if samples.chunks:
            is_full = self.size >= min(BATCH_BYTES, self.max_size // 2)
            gathered = -math.inf if is_full else samples.chunks[0].arrived + flush_interval
            times.append(max(gathered, samples.held_until))
        return min(times, default=None)

    def take(self, now: float = math.inf) -> list[Record]:
        """The next batch. It stays queued until `settle`."""
        lane = self._urgent if self._urgent.is_ready(now) else self._samples
        records: list[Record] = []
        size = 0
        for chunk in lane.chunks:
            if records and size + chunk.size > BATCH_BYTES:
                break
            records += _unpack(chunk.packed)
            size += chunk.size
            lane.taken += 1
        return records

    def is_overtaken(self, now: float) -> bool:
        """Whether the batch is of samples, and something more urgent has come since."""
        return bool(self._samples.taken) and self._urgent.is_ready(now)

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
            old = lane.chunks[0]
            rest = _unpack(old.packed)[done:]
            lane.chunks[0] = old._replace(length=len(rest), packed=_pack(rest))
            self.size += lane.chunks[0].size - old.size
            self.counts.queued -= done

    def oldest_commit(self) -> int | None:
        lanes = (self._samples, self._urgent)
        return min((lane.chunks[0].commit for lane in lanes if lane.chunks), default=None)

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
        return chunk
