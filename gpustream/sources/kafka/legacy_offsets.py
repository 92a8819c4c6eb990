"""Reads what gpustream 0.1.0 left with a group's offsets, so that a copy can take over from it.

That release had no state topic. It put a partition's firing alerts in a *note*, in the metadata of
the committed offset, and rebuilt all other state by reading earlier messages again.
"""

import base64
import zlib
from typing import NamedTuple

import msgspec

from gpustream.records import Record

DEFAULT_GROUP = "gpustream"
"""A source with no `group` was in this one."""
_PREFIX = "gpustream/1 "
_LARGEST = 16 << 20


class NotedAlert(NamedTuple):
    """This is one alert of a note. The order of its fields is stored."""

    alert: Record
    """This is the firing record, or the resolution of an alert that was recently cleared."""
    is_own: bool
    """This is true if the pipeline raised the alert, and false if it only relayed it."""
    sink: str = ""
    """This names the sink whose transforms raised the alert, if it was not the pipeline's own."""


class OffsetNote(NamedTuple):
    """This says how far the last owner got, and which alerts were firing there."""

    delivered: int
    """Every sink has the output of the messages before this offset, except for open windows. The
    committed offset is an earlier one, before which no window is open."""
    alerts: list[NotedAlert]


def note_in(metadata: str) -> OffsetNote | None:
    """Return the note in an offset's metadata, or None if there is none."""
    if not metadata.startswith(_PREFIX):
        return None
    try:
        packed = base64.b85decode(metadata.removeprefix(_PREFIX))
        return msgspec.msgpack.decode(
            zlib.decompressobj().decompress(packed, _LARGEST), type=OffsetNote
        )
    except (ValueError, zlib.error, msgspec.MsgspecError):
        return None
