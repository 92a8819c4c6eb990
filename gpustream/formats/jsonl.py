"""Records as JSON, one a line."""

import math
from collections.abc import Sequence

import msgspec

from gpustream.compact import encode_compact
from gpustream.fields.lookup import value_type
from gpustream.records import SERIES_TAGS, VALUE_TYPES, VERSION, Kind, Record, Value
from gpustream.wording import printable_json, shorten

# The last microsecond that fits line protocol's signed 64-bit nanoseconds: the year 2262.
LAST_TIME_US = 2**63 // 1000 - 1
_TYPE_NAMES = {int: "a whole number", float: "a number", str: "text"}


class BadRecord(ValueError):
    """These bytes, or this record from a plugin, break the rules of the envelope."""


class _Envelope(msgspec.Struct, gc=False):
    v: int | float
    kind: Kind
    time_us: int | float
    tags: dict[str, str]
    values: dict[str, Value | None]


class _KnownEnvelope(_Envelope, forbid_unknown_fields=True):
    pass


_encoder = msgspec.json.Encoder(enc_hook=encode_compact)
_decoder = msgspec.json.Decoder(_KnownEnvelope)


def encode(record: Record) -> bytes:
    if record.extra:
        known = _encoder.encode(msgspec.structs.replace(record, extra=""))
        return printable_json(known[:-1] + b"," + record.extra[1:].encode())
    return printable_json(_encoder.encode(record))


def encode_lines(records: Sequence[Record]) -> bytes:
    if any(record.extra for record in records):
        return b"".join(encode(record) + b"\n" for record in records)
    return printable_json(_encoder.encode_lines(records))


def decode(line: bytes) -> Record:
    """One record, with nulls left out and each known value given its declared type."""
    try:
        raw, extra = _open(line)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise BadRecord(_explain(error)) from None
    if raw.v != VERSION:
        raise BadRecord(f"the record has version {raw.v}, and this gpustream reads {VERSION}")
    if not 0 <= raw.time_us <= LAST_TIME_US or raw.time_us % 1:
        raise BadRecord("time_us is not whole microseconds between the years 1970 and 2262")
    for tag in SERIES_TAGS:
        if not raw.tags.get(tag):
            raise BadRecord(f"the tag {tag!r} is missing")
    declared = value_type if raw.kind == "sample" else VALUE_TYPES.get
    values = {
        name: _coerce(name, value, declared(name))
        for name, value in raw.values.items()
        if value is not None
    }
    if not values:
        raise BadRecord("the record has no values")
    return Record(raw.kind, int(raw.time_us), raw.tags, values, extra)


def checked(record: Record) -> Record:
    """The record as any consumer would read it back, so without NaN or infinity."""
    try:
        return decode(encode(record))
    except (TypeError, AttributeError, OverflowError, UnicodeEncodeError) as error:
        raise BadRecord(str(error)) from None


def _open(line: bytes) -> tuple[_Envelope, str]:
    try:
        return _decoder.decode(line), ""
    except msgspec.ValidationError:
        envelope = msgspec.json.decode(line, type=_Envelope)
    keys = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
    extra = {key: raw for key, raw in keys.items() if key not in _Envelope.__struct_fields__}
    return envelope, msgspec.json.format(_encoder.encode(extra), indent=-1).decode()


def _coerce(name: str, value: Value, declared: type[Value] | None) -> Value:
    if type(value) is int and not -(2**63) <= value < 2**64:
        # jq writes a large float without a point.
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
    if isinstance(error, UnicodeDecodeError):
        return "the line is not valid UTF-8"
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    return shorten(str(error), 200)
