"""What a partition's next owner is told, in the metadata of the committed offset."""

import base64
import zlib
from typing import NamedTuple

import msgspec

from gpustream.sources.partitions import HandedAlert

_PREFIX = "gpustream/1 "
_LARGEST = 16 << 20


class HandOverNote(NamedTuple):
    delivered: int
    """Every sink has what the messages before this offset gave, but for open windows."""
    alerts: list[HandedAlert]
    """Those that were firing there."""


def encode(note: HandOverNote, room: int) -> tuple[str, int]:
    """The text, and how many alerts had to be left out of it."""
    # An agent resolves its own alerts whatever the next owner knows.
    alerts = sorted(
        note.alerts, key=lambda one: (not one.is_own, -one.alert.rank, one.alert.time_us)
    )
    count = len(alerts)
    while len(text := _encode(HandOverNote(note.delivered, alerts[:count]))) > room and count:
        count = min(count - 1, count * room // len(text))
    return text, len(alerts) - count


def decode(text: str) -> HandOverNote | None:
    """None if it is not a note, as after `kafka-consumer-groups --reset-offsets`."""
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
