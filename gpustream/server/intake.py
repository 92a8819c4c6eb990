"""Decodes what agents send, and refuses a record that is malformed or beyond a limit."""

from typing import Literal, NamedTuple

import msgspec

from gpustream.alerts.silences import Silence
from gpustream.formats import heartbeat, jsonl
from gpustream.formats.jsonl import LAST_TIME_US, BadRecord
from gpustream.records import FIRING, RESOLVED, Record, Value
from gpustream.units import format_size
from gpustream.wording import shorten

LARGEST_HEARTBEAT_BYTES = 1 << 20
LARGEST_RECORD_BYTES = 128 << 10
LONGEST_NAME = 1024
MOST_GPUS_ON_A_HOST = 128
_LARGEST_SAMPLE_BYTES = 16 << 10
_LARGEST_NUMBER = 2.0**64
_SHORTEST_INTERVAL_SECONDS = 0.1
_USUAL_ALERT_TAGS = {"rule": "unnamed", "severity": "warning"}
# Only the server may say that an alert is about other hosts too, or that someone is on it.
_SERVERS_VALUES = frozenset(
    {"hostlist", "silenced", "silence_id", "silenced_until_us", "grouped_alerts"}
    | {"grouped_devices", "acknowledged_by", "acknowledged_note", "acknowledged_us"}
)


class Sample(msgspec.Struct, gc=False):
    """This is a record in a heartbeat's list. It is checked no further unless it is an alert."""

    kind: str
    time_us: int = 0
    tags: dict[str, str] = {}
    values: dict[str, Value | None] = {}


class HeartbeatValues(msgspec.Struct, gc=False):
    """These are the values of a heartbeat."""

    status: str = "unknown"
    blind: str = ""
    alerts_complete: int = 0
    interval_seconds: float = 30.0
    gpus: int = 0
    version: str = ""
    pages: int = 0


class Heartbeat(NamedTuple):
    """This is a heartbeat, with the records that it lists."""

    time_us: int
    tags: dict[str, str]
    values: HeartbeatValues
    alerts: list[Record]
    alert_ids: frozenset[str]
    """This also has the ids of the alerts that were too many to be listed whole."""
    silence_events: list[Record]
    samples: list[Sample]
    """These are the samples of GPUs."""
    ports: list[Sample]

    @property
    def is_complete(self) -> bool:
        """If this is true, any other alert of the heartbeat's host and origin is over."""
        return self.values.alerts_complete == 1


class _HeartbeatEnvelope(msgspec.Struct, gc=False):
    """Decoding any other kind of record as this fails at once, at its `kind`."""

    v: Literal[1]
    kind: Literal["heartbeat"]
    time_us: int
    tags: dict[str, str]
    values: HeartbeatValues
    records: list[msgspec.Raw] | None = None


_decode_heartbeat = msgspec.json.Decoder(_HeartbeatEnvelope).decode
_decode_listed = msgspec.json.Decoder(Sample).decode
_FAILURES = (msgspec.MsgspecError, UnicodeDecodeError, RecursionError)


def decode(line: bytes) -> Record | Heartbeat:
    """Return the record on a line. Raise BadRecord, or UnknownKind for one that is no loss."""
    _require_size(line, LARGEST_HEARTBEAT_BYTES)
    try:
        envelope = _decode_heartbeat(line)
    except _FAILURES as error:
        if (record := jsonl.decode(line)).kind == "heartbeat":
            raise BadRecord(shorten(str(error), 200)) from None
        _require_size(line, LARGEST_RECORD_BYTES)
        return _checked(record)
    return _heartbeat_of(envelope)


def _heartbeat_of(envelope: _HeartbeatEnvelope) -> Heartbeat:
    """Decode a heartbeat's list. If any of it is unreadable, the list ends no alert."""
    tags, values = envelope.tags, envelope.values
    _require_names(tags, "host", "entity", "origin")
    if not 0 <= envelope.time_us <= LAST_TIME_US:
        raise BadRecord("time_us is not between the years 1970 and 2262")
    interval = max(values.interval_seconds, _SHORTEST_INTERVAL_SECONDS)
    values.interval_seconds = min(interval, heartbeat.LONGEST_INTERVAL_SECONDS)
    values.blind, values.version = shorten(values.blind, 400), shorten(values.version, 40)
    values.gpus = min(max(values.gpus, 0), MOST_GPUS_ON_A_HOST)
    alerts, alert_ids, silence_events = [], set(), []
    by_entity: dict[str, list[Sample]] = {"gpu": [], "port": []}
    if envelope.records is None:
        values.alerts_complete = 0
    for item in envelope.records or ():
        try:
            listed = _decode_listed(item)
            if listed.kind == "sample":
                kept = by_entity.get(listed.tags.get("entity", ""))
                if (
                    kept is not None
                    and listed.tags.get("id")
                    and len(item) <= _LARGEST_SAMPLE_BYTES
                ):
                    kept.append(listed)
            elif listed.kind == "alert":
                alert_ids.add(str(listed.values.get("alert_id")))
                if listed.tags.get("host") == tags["host"]:
                    _require_size(item, LARGEST_RECORD_BYTES)
                    alerts.append(_checked(jsonl.decode(bytes(item))))
            elif listed.kind == "event":
                event = _checked(jsonl.decode(bytes(item)))
                silence_events += [event] if Silence.of_event(event) else []
        except (*_FAILURES, BadRecord):
            values.alerts_complete = 0
    samples, ports = by_entity["gpu"], by_entity["port"][:MOST_GPUS_ON_A_HOST]
    if len(samples) > MOST_GPUS_ON_A_HOST:
        raise BadRecord(f"a host can have at most {MOST_GPUS_ON_A_HOST} GPUs")
    listed_ids = frozenset(alert_ids)
    return Heartbeat(
        envelope.time_us, tags, values, alerts, listed_ids, silence_events, samples, ports
    )


def _checked(record: Record) -> Record:
    """Return a record in the form that the server relies on, or raise BadRecord."""
    values = record.values
    _require_names(record.tags, "host", "id")
    for name, value in values.items():
        if isinstance(value, str):
            continue
        is_time = name.endswith("_us") and name != "step_us"
        if not (0 <= value <= LAST_TIME_US if is_time else abs(value) <= _LARGEST_NUMBER):
            raise BadRecord(f"{shorten(name, 60)!r} is out of range")
    if record.kind == "job" and not ("start_us" in values and "state" in values):
        raise BadRecord("a job's record needs `start_us` and `state`")
    if record.kind == "job" and any(
        isinstance(each, int | float) and each < 0 for each in values.values()
    ):
        raise BadRecord("a job's figures cannot be negative")
    if record.kind != "alert":
        return record.with_values({n: v for n, v in values.items() if n != "hostlist"})
    if values.get("state") not in (FIRING, RESOLVED):
        raise BadRecord("an alert's `state` must be firing or resolved")
    if not 0 < len(str(values.get("alert_id", ""))) <= LONGEST_NAME:
        raise BadRecord(f"an alert needs an `alert_id` of up to {LONGEST_NAME:,} characters")
    if not _SERVERS_VALUES.isdisjoint(values):
        record = record.with_values({n: v for n, v in values.items() if n not in _SERVERS_VALUES})
    return record.with_tags(_USUAL_ALERT_TAGS)


def _require_names(tags: dict[str, str], *names: str) -> None:
    for name in names:
        if not 0 < len(tags.get(name, "")) <= LONGEST_NAME:
            raise BadRecord(f"the tag {name!r} must have from 1 to {LONGEST_NAME:,} characters")


def _require_size(data: bytes | msgspec.Raw, most_bytes: int) -> None:
    if len(data) > most_bytes:
        raise BadRecord(f"the record is larger than {format_size(most_bytes)}")
