"""Packs records into frames, and converts frames to and from the bytes of a spool file.

The package's docstring gives the layout of a frame.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from gpustream.compact import encode_compact
from gpustream.records import KINDS, Kind, Record

# Packed records take a third of the memory, and their size is known exactly.
pack = msgspec.msgpack.Encoder(enc_hook=encode_compact).encode
unpack = msgspec.msgpack.Decoder(list[Record]).decode

_MAGIC = b"\x89GS1"  # The last byte is the version of the format.
_CHECKSUM = struct.Struct("<4sI")
_HEADER = struct.Struct("<BHIqI")


class Frame(NamedTuple):
    """A frame is a run of records of one kind, which are packed and checksummed together."""

    kind: Kind
    length: int
    """This is the number of records."""
    start: int
    """This is the sequence number of the first record. The numbers rise within a segment."""
    time_us: int
    """This is the time of the first record."""
    packed: bytes
    """This holds the records as MessagePack."""
    unpacked: list[Record] | None = None
    """This may hold the original records too, so that they need not be unpacked to be sent."""
    is_size_estimate: bool = False
    """If this is true, `packed` holds only the first record, to estimate the frame's size."""

    @property
    def size(self) -> int:
        """This is the size of the packed records in bytes, or an estimate of it."""
        return len(self.packed) * (self.length if self.is_size_estimate else 1)

    @property
    def end(self) -> int:
        """This is the sequence number that follows the frame's last record."""
        return self.start + self.length

    def records(self) -> list[Record]:
        """Return the frame's records, unpacking them if necessary."""
        return self.unpacked or unpack(self.packed)

    def without_first(self, count: int) -> "Frame":
        """Return a new frame that lacks the first `count` records of this frame."""
        return frame(self.records()[count:], self.start + count)


def frame(records: list[Record], start: int) -> Frame:
    """Pack records, all of one kind, into a frame whose first sequence number is `start`."""
    return Frame(records[0].kind, len(records), start, records[0].time_us, pack(records))


def frame_with_unpacked(records: list[Record], start: int) -> Frame:
    """Pack records into a frame that also keeps them unpacked, which trades memory for CPU time."""
    return Frame(records[0].kind, len(records), start, records[0].time_us, pack(records), records)


def size_estimate(records: list[Record], start: int) -> Frame:
    """Make a frame whose records stay unpacked, with a size estimated from the first record."""
    first = frame(records[:1], start)
    return first._replace(length=len(records), unpacked=records, is_size_estimate=True)


def encode(source: Frame) -> bytes:
    """Return the bytes that stand for a frame in a spool file."""
    if source.is_size_estimate:
        source = frame(source.records(), source.start)
    kind, size = KINDS.index(source.kind), len(source.packed)
    body = _HEADER.pack(kind, source.length, source.start, source.time_us, size) + source.packed
    return _CHECKSUM.pack(_MAGIC, zlib.crc32(body)) + body


def decode(data: bytes) -> Iterator[Frame]:
    """Yield the intact frames in a spool file's bytes. After damage, resume at the next frame."""
    at, end = 0, 0
    while 0 <= (at := data.find(_MAGIC, at)) <= len(data) - _CHECKSUM.size - _HEADER.size:
        body_at = at + _CHECKSUM.size
        kind, length, start, time_us, size = _HEADER.unpack_from(data, body_at)
        body = memoryview(data)[body_at : body_at + _HEADER.size + size]
        if len(body) < size or zlib.crc32(body) != _CHECKSUM.unpack_from(data, at)[1]:
            at += 1
            continue
        at = body_at + len(body)
        # A frame that goes backwards is left over from a write that failed and was repeated.
        if start >= end:
            end = start + length
            yield Frame(KINDS[kind], length, start, time_us, bytes(body[_HEADER.size :]))
