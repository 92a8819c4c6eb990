"""The bytes of a spool file: frames of packed records, each of which can be checked alone."""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from gpustream.compact import encode_compact
from gpustream.records import KINDS, Kind, Record

# Packed, records take a third of the memory, and their size is known exactly.
pack = msgspec.msgpack.Encoder(enc_hook=encode_compact).encode
unpack = msgspec.msgpack.Decoder(list[Record]).decode

_MAGIC = b"\x89GS1"  # the last byte is the version
_CHECKSUM = struct.Struct("<4sI")
_HEADER = struct.Struct("<BHIqI")


class Frame(NamedTuple):
    kind: Kind
    length: int
    start: int
    """The number of its first record, among all that its file was given."""
    time_us: int
    """Of that record."""
    packed: bytes
    loose: list[Record] | None = None
    """The records as they are, which spares unpacking them."""
    is_sketch: bool = False
    """Whether only the first is in `packed`, to tell their size by."""

    @property
    def size(self) -> int:
        return len(self.packed) * (self.length if self.is_sketch else 1)

    @property
    def end(self) -> int:
        return self.start + self.length

    def records(self) -> list[Record]:
        return self.loose or unpack(self.packed)

    def without_first(self, count: int) -> "Frame":
        return frame(self.records()[count:], self.start + count)


def frame(records: list[Record], start: int) -> Frame:
    """They are all of one kind."""
    return Frame(records[0].kind, len(records), start, records[0].time_us, pack(records))


def loose_frame(records: list[Record], start: int) -> Frame:
    return Frame(records[0].kind, len(records), start, records[0].time_us, pack(records), records)


def sketch(records: list[Record], start: int) -> Frame:
    return frame(records[:1], start)._replace(length=len(records), loose=records, is_sketch=True)


def encode(one: Frame) -> bytes:
    one = frame(one.records(), one.start) if one.is_sketch else one
    body = _HEADER.pack(KINDS.index(one.kind), *one[1:4], len(one.packed)) + one.packed
    return _CHECKSUM.pack(_MAGIC, zlib.crc32(body)) + body


def decode(data: bytes) -> Iterator[Frame]:
    """The sound frames. After damage it goes on at the next one."""
    at, end = 0, 0
    while 0 <= (at := data.find(_MAGIC, at)) <= len(data) - _CHECKSUM.size - _HEADER.size:
        body_at = at + _CHECKSUM.size
        kind, length, start, time_us, size = _HEADER.unpack_from(data, body_at)
        body = memoryview(data)[body_at : body_at + _HEADER.size + size]
        if len(body) < size or zlib.crc32(body) != _CHECKSUM.unpack_from(data, at)[1]:
            at += 1
            continue
        at = body_at + len(body)
        if start >= end:  # else it is left over from a write that failed and was repeated
            end = start + length
            yield Frame(KINDS[kind], length, start, time_us, bytes(body[_HEADER.size :]))
