"""Encodes records as InfluxDB line protocol.

A record whose values are all plainly named numbers is encoded in native code, as `_shape` explains.
Any other record is encoded value by value. docs/reference/records.md lists what becomes of the
characters that line protocol cannot hold.
"""

import io
import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import astuple

from gpustream.compact import CompactValues, SharedTags
from gpustream.fields.lookup import value_type
from gpustream.records import Record, Value
from gpustream.wording import UNPRINTABLE, printable

BACKSLASH_STAND_IN = "\N{REVERSE SOLIDUS OPERATOR}"

# The text of this many records stays in the processor's cache while it is converted.
_SLICE_RECORDS = 64
_INT64_END = 2**63
_NAME_ESCAPES = {ord(mark): "\\" + mark for mark in ", ="}
_STRING_ESCAPES = {ord('"'): r"\"", ord("\\"): r"\\"}
# Servers disagree on whether backslashes before a separator escape it or each other.
_AMBIGUOUS_BACKSLASHES = re.compile(r"(?<!\\)\\++(?=[, =]|\Z)")

_SPECIAL = re.compile(rf"[{UNPRINTABLE} ,=\\]")
_PLAIN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.]*")
_JSON_PUNCTUATION = b'{}":,'
_JSON_TO_FIELDS = bytes.maketrans(b";", b",")

_to_json, _to_json_lines = msgspec.json.Encoder().encode, msgspec.json.Encoder().encode_lines


def encode_lines(records: Sequence[Record]) -> bytes:
    """Return a line for each record that has a value which can be written."""
    # Slices only pay for compact samples. Both ways give the same bytes, so a glance is enough.
    glance: Sequence[Any] = records[-8:]
    if not any(type(record.values) is CompactValues for record in glance):
        return b"\n".join([*filter(None, map(encode, records)), b""])
    slices = (records[at : at + _SLICE_RECORDS] for at in range(0, len(records), _SLICE_RECORDS))
    return b"".join(map(_encode_slice, slices))


def encode_each(records: Sequence[Record]) -> list[bytes]:
    """Return what `encode` would for each record. That is quicker for many compact samples."""
    glance: Sequence[Any] = records[-1:]
    if any(type(record.values) is CompactValues for record in glance):
        # The buffer finds line ends with memchr, where `split` would look at each byte in turn.
        lines = [each[:-1] for each in io.BytesIO(encode_lines(records))]
        if len(lines) == len(records):
            return lines
    return list(map(encode, records))


def _encode_slice(records: Sequence[Record]) -> bytes:
    """Return the lines that `encode` would, but convert all compact samples in one call."""
    # Each point begins with `%b`, which its start replaces. Other records' starts are whole lines.
    starts: list[bytes] = []
    points: list[msgspec.Struct | str] = []
    shape = struct_type = None
    for record in records:
        tags: Any = record.tags
        values: Any = record.values
        if type(values) is CompactValues and type(tags) is SharedTags:
            if type(values.struct) is not struct_type:
                struct_type, shape = type(values.struct), _shape(values.struct.__struct_fields__)
            if shape:
                starts.append(getattr(tags, "line_prefix", b"") or _shared_prefix(tags))
                points.append(shape.make(*astuple(values.struct), record.time_us * 1000))
                continue
        if whole_line := encode(record):
            starts.append(whole_line)
            points.append("%b")
    return _to_json_lines(points).translate(_JSON_TO_FIELDS, _JSON_PUNCTUATION) % tuple(starts)


def encode(record: Record) -> bytes:
    """Return one point, with its time in nanoseconds. It is empty if no value can be written."""
    tags = record.tags
    values: Mapping[str, Value] = record.values
    if record.kind != "sample":  # Only samples repeat their tags enough to be worth caching.
        prefix = _prefix(record.kind, *tags, *tags.values())
    elif type(tags) is SharedTags:
        prefix = getattr(tags, "line_prefix", b"") or _shared_prefix(tags)
    else:
        prefix = _cached_prefix("sample", *tags, *tags.values())
    if type(values) is CompactValues and (shape := _shape(values.struct.__struct_fields__)):
        numbers = astuple(values.struct)  # Their decoder has checked them already.
    else:
        names, numbers = tuple(values), tuple(values.values())
        shape = _shape(names) or _shape(names, tuple(map(type, numbers)))
        shape = shape if shape and _fits(shape, numbers) else None
    if shape:
        point = _to_json(shape.make(*numbers, record.time_us * 1000))
        return prefix + point.translate(_JSON_TO_FIELDS, _JSON_PUNCTUATION).removeprefix(b"%b")
    fields = b",".join(
        [
            _name(f"{name}_text" if _is_too_large(value) else name).encode() + b"=" + text
            for name, value in values.items()
            if name and (text := _value(value))
        ]
    )
    return b"%b%b %d" % (prefix, fields, record.time_us * 1000) if fields else b""


def _prefix(kind: str, *keys_then_values: str) -> bytes:
    """Return the measurement and the sorted tags, with the space that ends them.

    The tags come as flat arguments, so that `lru_cache` can use them as its key.
    """
    half = len(keys_then_values) // 2
    tags = dict(zip(keys_then_values[:half], keys_then_values[half:], strict=True))
    subject = tags["entity"] if kind == "sample" else kind
    measurement = "gpu" if subject == "gpu" else "gpu_" + re.sub(r"\W", "_", subject)
    pairs = {_name(key): _escape(value) for key, value in tags.items() if key and value}
    return f"{measurement}{''.join(f',{key}={pairs[key]}' for key in sorted(pairs))} ".encode()


_cached_prefix = lru_cache(maxsize=4096)(_prefix)


def _shared_prefix(tags: SharedTags) -> bytes:
    """Return the prefix of a series' samples, and keep it with the tags for the next sample."""
    tags.line_prefix = _prefix("sample", *tags, *tags.values())
    return tags.line_prefix


class _Shape(NamedTuple):
    """This encodes the values of records that have one particular list of numeric fields."""

    make: type[msgspec.Struct]
    """This takes the values, and then the time."""
    check: Callable[..., object]
    """This raises struct.error if a value is text, or an integer field holds anything but a signed
    64-bit integer."""


@lru_cache(maxsize=1024)
def _shape(names: tuple[str, ...], types: tuple[type | None, ...] = ()) -> _Shape | None:
    """Return a struct whose JSON is nearly line protocol, or None if the fields do not allow one.

    Each key of the struct holds the text between two numbers. Deleting JSON's own punctuation then
    leaves the fields and the time, so two native calls do all the work:

        {"%bup=":1,"i;power_watts=":612.4," ":1000}  ->  %bup=1i,power_watts=612.4 1000

    The `%b` is then replaced by the measurement and tags. The fields must be numbers with plain
    names. If `types` is not given, the catalog's are used.
    """
    types = types or tuple(map(value_type, names))
    plain = all(_PLAIN_NAME.fullmatch(name) and name != "time" for name in names)
    if not (names and plain and {int, float}.issuperset(types)):
        return None
    suffixes = ["i" if kind is int else "" for kind in types]
    between = [f"{suffix};{name}=" for suffix, name in zip(suffixes, names[1:], strict=False)]
    keys = [f"%b{names[0]}=", *between, f"{suffixes[-1]} "]
    slots = {f"slot{number}": key for number, key in enumerate(keys)}
    layout = struct.Struct("".join("q" if kind is int else "d" for kind in types))
    make = msgspec.defstruct("Shape", list(slots), rename=slots, gc=False)
    return _Shape(make, layout.pack)


def _fits(shape: _Shape, numbers: tuple[Any, ...]) -> bool:
    """Return whether the numbers are finite and have the types that the shape expects."""
    try:
        shape.check(*numbers)
    except struct.error:
        return False
    return math.isfinite(sum(numbers, 0.0))


def _value(value: Value) -> bytes | None:
    """Return a field's value as line protocol writes it, or None for NaN and infinity."""
    if isinstance(value, str):
        # A raw newline would end the point for every reader that splits on lines first.
        text = "\t".join(map(printable, value.split("\t")))
        return b'"%b"' % text.translate(_STRING_ESCAPES).encode()
    if isinstance(value, float):
        return _to_json(value) if math.isfinite(value) else None
    return b'"%d"' % value if _is_too_large(value) else b"%di" % value


def _is_too_large(value: Value) -> bool:
    """Return whether the value is an integer that does not fit in 63 bits.

    InfluxDB 1.x takes no unsigned integers, and a float would round it, so it is written as text.
    The text gets a field of its own, since each field keeps one type.
    """
    return isinstance(value, int) and value >= _INT64_END


def _name(name: str) -> str:
    """Return the name of a tag or field, escaped, and changed if InfluxDB reserves it."""
    # InfluxDB keeps `time` and names with a leading underscore for itself.
    return _escape("x" + name if name == "time" or name[0] == "_" else name)


def _escape(text: str) -> str:
    """Return a name or a tag's value with separators and unprintable characters escaped."""
    if not _SPECIAL.search(text):
        return text
    text = _AMBIGUOUS_BACKSLASHES.sub(lambda run: BACKSLASH_STAND_IN * len(run[0]), text)
    return printable(text).translate(_NAME_ESCAPES)
