"""Builds and reads heartbeats, the records in which an agent repeats what is firing.

A firing is announced once, so a consumer that starts late or misses a message would never learn of
it. A heartbeat therefore lists every firing alert again, together with the node's silences and a
sample for each GPU. These are whole records, under the heartbeat's top-level key `records`. That
key stays encoded in `Record.extra`, so a relay passes it on untouched.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from gpustream.compact import encode_compact
from gpustream.formats import jsonl
from gpustream.records import VERSION, Record, Value

LARGEST_BYTES = 512 << 10
"""A heartbeat gives less detail rather than grow beyond this size."""
LONGEST_INTERVAL_SECONDS = 600.0

_encode = msgspec.json.Encoder(enc_hook=encode_compact).encode


class Contents(NamedTuple):
    """These are the alerts and the silences that a heartbeat lists."""

    alerts: list[Record]
    alert_ids: set[Value]
    """This also has the ids of alerts that were too many to be listed whole."""
    is_complete: bool
    """If this is true, any other alert of the heartbeat's host and origin is over."""
    events: list[Record]
    """These are the events that began the silences which are in force."""


class _Items(msgspec.Struct):
    records: list[msgspec.Raw]


class _AlertId(msgspec.Struct, gc=False):
    alert_id: str | None = None


class _Outline(msgspec.Struct, gc=False):
    """This is the little that must be decoded of a listed record to tell if it is an alert."""

    kind: str
    values: _AlertId


_decode_items = msgspec.json.Decoder(_Items).decode
_decode_outline = msgspec.json.Decoder(_Outline).decode


def build(
    time_us: int,
    tags: dict[str, str],
    values: dict[str, Value],
    alerts: list[Record],
    samples: list[Record],
    largest_bytes: int = LARGEST_BYTES,
    silences: Sequence[Record] = (),
) -> Record:
    """Return a heartbeat that lists these records, in as much detail as its size allows.

    The samples are left out first, and then all of each alert but its id. If even the ids do not
    fit, the heartbeat lists nothing and says that it is incomplete.
    """
    bare = Record("heartbeat", time_us, tags, values)
    whole = [msgspec.Raw(jsonl.encode(alert)) for alert in alerts]
    ids = [
        {"v": VERSION, "kind": "alert", "values": {"alert_id": alert.values["alert_id"]}}
        for alert in alerts
    ]
    for items in ([*silences, *whole, *samples], [*silences, *whole], [*silences, *ids]):
        if len(jsonl.encode(heartbeat := _with_items(bare, items))) <= largest_bytes:
            return heartbeat
    return _with_items(bare.with_values(values | {"alerts_complete": 0}), [])


def contents_of(heartbeat: Record) -> Contents:
    """Return the alerts that a heartbeat lists.

    If any part of the list cannot be read, the list counts as incomplete, so that it ends no alert.
    """
    alerts: list[Record] = []
    alert_ids: set[Value] = set()
    events: list[Record] = []
    try:
        items = _decode_items(heartbeat.extra).records
        outlines = list(map(_decode_outline, items))
    except (msgspec.MsgspecError, RecursionError):
        return Contents(alerts, alert_ids, False, events)
    for item, outline in zip(items, outlines, strict=True):
        if outline.kind == "alert" and outline.values.alert_id:
            alert_ids.add(outline.values.alert_id)
            with contextlib.suppress(jsonl.BadRecord):  # It is listed by its id alone.
                alerts.append(jsonl.decode(bytes(item)))
        elif outline.kind == "event":
            with contextlib.suppress(jsonl.BadRecord):
                events.append(jsonl.decode(bytes(item)))
    return Contents(alerts, alert_ids, heartbeat.values.get("alerts_complete") == 1, events)


def filtered(heartbeat: Record, choose: Callable[[Record], Record | None]) -> Record:
    """Return the heartbeat with each listed record replaced by what `choose` makes of it.

    A record for which that is None is left out. An alert that is listed by its id alone stays.
    """
    try:
        keys = msgspec.json.decode(heartbeat.extra, type=dict[str, msgspec.Raw])
        items = _decode_items(heartbeat.extra).records
    except (msgspec.MsgspecError, RecursionError):
        return heartbeat
    kept = []
    for item in items:
        try:
            if chosen := choose(jsonl.decode(bytes(item))):
                kept.append(msgspec.Raw(jsonl.encode(chosen)))
        except jsonl.BadRecord:
            kept.append(item)
    extra = _encode({**keys, "records": kept}).decode()
    return msgspec.structs.replace(heartbeat, extra=extra)


def _with_items(heartbeat: Record, items: object) -> Record:
    return msgspec.structs.replace(heartbeat, extra=_encode({"records": items}).decode())
