"""Encodes the note that a partition's next owner finds in the committed offset's metadata."""

import base64
import zlib
from typing import NamedTuple

import msgspec

from gpustream.sources.partitions import HandedAlert

_PREFIX = "gpustream/1 "
_LARGEST = 16 << 20


class HandOverNote(NamedTuple):
    """This tells the next owner how far the last one got, and which alerts were firing."""

    delivered: int
    """Every sink has the output of the messages before this offset, except for open windows."""
    alerts: list[HandedAlert]
    """These alerts were firing at that offset."""


def encode(note: HandOverNote, room: int) -> tuple[str, int]:
    """Return the note as at most `room` characters, and the number of alerts left out to fit."""
    # Agents' alerts are left out first, since an agent resolves them whatever the next owner knows.
    alerts = sorted(
        note.alerts, key=lambda each: (not each.is_own, -each.alert.rank, each.alert.time_us)
    )
    count = len(alerts)
    while len(text := _encode(HandOverNote(note.delivered, alerts[:count]))) > room and count:
        count = min(count - 1, count * room // len(text))
    return text, len(alerts) - count


def decode(text: str) -> HandOverNote | None:
    """Return the note in an offset's metadata, or None if there is none.

    There is none after `kafka-consumer-groups --reset-offsets`, for example.
    """
    if not text.startswith(_PREFIX):
        return None
    try:
        packed = base64.b85decode(text.removeprefix(_PREFIX))
        return msgspec.msgpack.decode(
            zlib.decompressobj().decompress(packed, _LARGEST), type=HandOverNote
        )
    except (ValueError, zlib.error, msgspec.MsgspecError):
        return None


def _encode(note: HandOverNote) -> str:
    return _PREFIX + base64.b85encode(zlib.compress(msgspec.msgpack.encode(note))).decode()
