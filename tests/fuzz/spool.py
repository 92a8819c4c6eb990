"""A spool file that has been damaged. The input is a list of the damage that is done to it.

Every frame whose bytes survive must be read, unless a later frame now comes before it, and no
record may be read that was not written.
"""

import struct

from gpustream.storage.spool import frames
from gpustream.storage.spool.segment import Chunk, Segment
from tests.support.records import alert, event, sample

GROUPS = [
    [sample(0, up=1), sample(1, up=1)],
    [alert(2)],
    [event(3), event(4), event(5)],
    [alert(6, state="resolved")],
    [sample(7, up=0)],
]
WRITTEN = [record for group in GROUPS for record in group]
FRAMES = [frames.frame(group, WRITTEN.index(group[0])) for group in GROUPS]
ENCODED = [frames.encode(frame) for frame in FRAMES]
FILE = b"".join(ENCODED)
STEP = struct.Struct("<BHB4s")


def seeds():
    for how in range(6):
        yield STEP.pack(how, 200, 40, FILE[:4])
        yield STEP.pack(how, len(ENCODED[0]), 255, b"\xff" * 4)


def check(data):
    damaged = bytearray(FILE)
    for how, place, size, junk in STEP.iter_unpack(data[: min(len(data) // 8 * 8, 96)]):
        at = place % (len(damaged) + 1)
        start, end, new = [
            (at, at + 1, junk[:1]),
            (at, at + size, bytes(size)),
            (at, at + size, b""),
            (at, at, junk * size),
            (at, len(damaged), b""),
            (at, at, ENCODED[size % len(ENCODED)]),  # as after a write that was repeated
        ][how % 6]
        damaged[start:end] = new
    found = list(frames.decode(bytes(damaged)))
    assert found == survivors(damaged)

    written = Segment("a")
    for frame in FRAMES:
        written.append(Chunk(frame))
    delivered = len(data) % len(WRITTEN)
    segment = Segment.of_file("a", written.manifest()._replace(start=delivered))
    segment.fill(found)
    read = [record for chunk in segment.chunks for record in chunk.frame.records()]
    kept = [record for frame in found for record in frame.records()]
    assert read == [record for record in WRITTEN[delivered:] if record in kept]
    assert segment.length == len(read)
    assert list(frames.decode(data)) == survivors(data)


def survivors(data):
    found, at = [], 0
    while places := [
        (p, n) for n, encoded in enumerate(ENCODED) if (p := data.find(encoded, at)) >= 0
    ]:
        at, number = min(places)
        at += len(ENCODED[number])
        if not found or FRAMES[number].start >= found[-1].end:
            found.append(FRAMES[number])
    return found
