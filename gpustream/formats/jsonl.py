"""Encodes and decodes records as JSON, with one record on each line.

`decode` checks everything about a record. `jsonl_stream` has a quicker decoder for long streams.
"""

import math
from collections.abc import Sequence

import msgspec

from gpustream.compact import encode_compact
from gpustream.fields.lookup import value_type
from gpustream.records import (
    HEARTBEAT_VALUE_TYPES,
    KINDS,
    SERIES_TAGS,
    VALUE_TYPES,
    VERSION,
    Record,
    Value,
)
from gpustream.wording import printable_json, shorten

# Line protocol's signed 64-bit nanoseconds reach no further than this, in the year 2262.
LAST_TIME_US = 2**63 // 1000 - 1
_KINDS = {str(kind): kind for kind in KINDS}
_TYPE_NAMES = {int: "a whole number", float: "a number", str: "text"}


class BadRecord(ValueError):
    """A line, a message or a plugin's record breaks the rules that every record must follow."""


class UnknownKind(BadRecord):
    """A record has a kind that a newer gpustream has added. Passing over it loses nothing."""


class _Envelope(msgspec.Struct, gc=False):
    """This is a record as it is first parsed. A newer gpustream may have added more keys."""

    v: int | float
    kind: str
    time_us: int | float
    tags: dict[str, str]
    values: dict[str, Value | None]


class _KnownEnvelope(_Envelope, forbid_unknown_fields=True):
    """This is the usual case: a record with no keys but the known ones."""


_encoder = msgspec.json.Encoder(enc_hook=encode_compact)
_decoder = msgspec.json.Decoder(_KnownEnvelope)


def encode(record: Record) -> bytes:
    """Return one record as JSON, without a newline."""
    if record.extra:
        known = _encoder.encode(msgspec.structs.replace(record, extra=""))
        return printable_json(known[:-1] + b"," + record.extra[1:].encode())
    return printable_json(_encoder.encode(record))


def encode_lines(records: Sequence[Record]) -> bytes:
    """Return the records as JSON, with a newline after each."""
    if any(record.extra for record in records):
        return b"".join(encode(record) + b"\n" for record in records)
    return printable_json(_encoder.encode_lines(records))


def decode(line: bytes) -> Record:
    """Return the record on a line, or raise BadRecord.

    Null values are left out, and each known value is converted to its declared type.
    """
    try:
        raw, extra = _parse_envelope(line)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise BadRecord(_explain(error)) from None
    if raw.v != VERSION:
        raise BadRecord(f"the record has version {raw.v}, and this gpustream reads {VERSION}")
    if (kind := _KINDS.get(raw.kind)) is None:
        raise UnknownKind(f"this gpustream knows no record of the kind {shorten(raw.kind, 60)!r}")
    if not 0 <= raw.time_us <= LAST_TIME_US or raw.time_us % 1:
        raise BadRecord("time_us is not whole microseconds between the years 1970 and 2262")
    for tag in SERIES_TAGS:
        if not raw.tags.get(tag):
            raise BadRecord(f"the tag {tag!r} is missing")
    types = HEARTBEAT_VALUE_TYPES if kind == "heartbeat" else VALUE_TYPES
    declared = value_type if kind == "sample" else types.get
    values = {
        name: _coerce(name, value, declared(name))
        for name, value in raw.values.items()
        if value is not None
    }
    if not values:
        raise BadRecord("the record has no values")
    return Record(kind, int(raw.time_us), raw.tags, values, extra)


def checked(record: Record) -> Record:
    """Return the record as a consumer would read it back, or raise BadRecord if none could.

    NaN and infinity are left out, since JSON has no way to write them.
    """
    try:
        return decode(encode(record))
    except (TypeError, AttributeError, OverflowError, UnicodeEncodeError) as error:
        raise BadRecord(str(error)) from None


def _parse_envelope(line: bytes) -> tuple[_Envelope, str]:
    """Return the parsed envelope, and any unknown top-level keys as a JSON object."""
    try:
        return _decoder.decode(line), ""
    except msgspec.ValidationError:
        envelope = msgspec.json.decode(line, type=_Envelope)
    keys = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
    extra = {key: raw for key, raw in keys.items() if key not in _Envelope.__struct_fields__}
    return envelope, msgspec.json.format(_encoder.encode(extra), indent=-1).decode()


def _coerce(name: str, value: Value, declared: type[Value] | None) -> Value:
    """Return the value as its declared type, or raise BadRecord if that would change it."""
    if type(value) is int and not -(2**63) <= value < 2**64:
        # This may still be a float, since jq writes large floats without a decimal point.
        if declared is not float or value.bit_length() > 1000:
            raise BadRecord(f"{shorten(name, 60)!r} does not fit in 64 bits")
    elif declared is None or type(value) is declared:
        return value
    if declared is float and type(value) is int:
        return float(value)
    if declared is int and type(value) is float and math.isfinite(value) and value.is_integer():
        return _coerce(name, int(value), int)
    raise BadRecord(f"{name!r} must be {_TYPE_NAMES[declared]}")


def _explain(error: Exception) -> str:
    """Return a short reason for a parser's error, in words that can be logged."""
    if isinstance(error, UnicodeDecodeError):
        return "the line is not valid UTF-8"
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    return shorten(str(error), 200)
