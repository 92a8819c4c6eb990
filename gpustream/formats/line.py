"""Records as InfluxDB line protocol. docs/reference/records.md lists the characters it cannot
hold."""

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

_INT64_END = 2**63
_NAME_ESCAPES = {ord(mark): "\\" + mark for mark in ", ="}
_STRING_ESCAPES = {ord('"'): r"\"", ord("\\"): r"\\"}
# Before a separator, servers disagree on whether backslashes escape each other or it.
_AMBIGUOUS_BACKSLASHES = re.compile(r"(?<!\\)\\++(?=[, =]|\Z)")

_SPECIAL = re.compile(rf"[{UNPRINTABLE} ,=\\]")
_PLAIN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.]*")
_JSON_PUNCTUATION = b'{}":,'
_JSON_TO_FIELDS = bytes.maketrans(b";", b",")

_to_json = msgspec.json.Encoder().encode


def encode_lines(records: Sequence[Record]) -> bytes:
    return b"\n".join([*filter(None, map(encode, records)), b""])


def encode(record: Record) -> bytes:
    """One point with a time in nanoseconds, or nothing if no value can be written."""
    tags = record.tags
    values: Mapping[str, Value] = record.values
    if record.kind != "sample":  # only samples repeat their tags enough to be worth the memory
        prefix = _prefix(record.kind, *tags, *tags.values())
    elif type(tags) is not SharedTags:
        prefix = _cached_prefix("sample", *tags, *tags.values())
    elif not (prefix := getattr(tags, "line_prefix", b"")):
        prefix = tags.line_prefix = _prefix("sample", *tags, *tags.values())
    if type(values) is CompactValues and (shape := _shape(values.struct.__struct_fields__)):
        numbers = astuple(values.struct)  # which its decoder has checked
    else:
        names, numbers = tuple(values), tuple(values.values())
        shape = _shape(names) or _shape(names, tuple(map(type, numbers)))
        shape = shape if shape and _fits(shape, numbers) else None
    if shape:
        own = _to_json(shape.make(*numbers)).translate(_JSON_TO_FIELDS, _JSON_PUNCTUATION)
        return b"%b%b%d" % (prefix, own, record.time_us * 1000)
    fields = b",".join(
        [
            _name(name + "_text" * _is_too_large(value)).encode() + b"=" + text
            for name, value in values.items()
            if name and (text := _value(value))
        ]
    )
    return b"%b%b %d" % (prefix, fields, record.time_us * 1000) if fields else b""


def _prefix(kind: str, *keys_then_values: str) -> bytes:
    half = len(keys_then_values) // 2
    tags = dict(zip(keys_then_values[:half], keys_then_values[half:], strict=True))
    subject = tags["entity"] if kind == "sample" else kind
    measurement = "gpu" if subject == "gpu" else "gpu_" + re.sub(r"\W", "_", subject)
    pairs = {_name(key): _escape(value) for key, value in tags.items() if key and value}
    return f"{measurement}{''.join(f',{key}={pairs[key]}' for key in sorted(pairs))} ".encode()


_cached_prefix = lru_cache(maxsize=4096)(_prefix)


class _Shape(NamedTuple):
    make: type[msgspec.Struct]
    check: Callable[..., object]
    """Raises struct.error for text, and for anything but 63 bits in an integer's place."""


@lru_cache(maxsize=1024)
def _shape(names: tuple[str, ...], types: tuple[type | None, ...] = ()) -> _Shape | None:
    """For a record of plainly named numbers, a struct whose JSON all but is its line protocol.

    That leaves all the work to two native calls. Each key holds the text between two numbers,
    and JSON's own punctuation is then deleted:

        {"up=":1,"i;power_watts=":612.4," ":""}  ->  up=1i,power_watts=612.4

    Without `types`, it is for fields that all declare theirs.
    """
    types = types or tuple(map(value_type, names))
    plain = all(_PLAIN_NAME.fullmatch(name) and name != "time" for name in names)
    if not (names and plain and {int, float}.issuperset(types)):
        return None
    suffixes = ["i" if kind is int else "" for kind in types]
    between = [f"{suffix};{name}=" for suffix, name in zip(suffixes, names[1:], strict=False)]
    keys = [f"{names[0]}=", *between, f"{suffixes[-1]} "]
    slots = {f"slot{number}": key for number, key in enumerate(keys)}
    layout = struct.Struct("".join("q" if kind is int else "d" for kind in types))
    *own, last = slots
    make = msgspec.defstruct("Shape", [*own, (last, str, "")], rename=slots, gc=False)
    return _Shape(make, layout.pack)


def _fits(shape: _Shape, numbers: tuple[Any, ...]) -> bool:
    try:
        shape.check(*numbers)
    except struct.error:
        return False
    return math.isfinite(sum(numbers, 0.0))


def _value(value: Value) -> bytes | None:
    if isinstance(value, str):
        # A raw newline would end the point for every reader that splits on lines first.
        text = "\t".join(map(printable, value.split("\t")))
        return b'"%b"' % text.translate(_STRING_ESCAPES).encode()
    if isinstance(value, float):
        return _to_json(value) if math.isfinite(value) else None
    return b'"%d"' % value if _is_too_large(value) else b"%di" % value


def _is_too_large(value: Value) -> bool:
    """Such a number is written as text in a field of its own, since each field keeps one type.

    InfluxDB 1.x takes no unsigned integers, and a float would round it.
    """
    return isinstance(value, int) and value >= _INT64_END


def _name(name: str) -> str:
    # InfluxDB keeps `time` and names with a leading underscore for itself.
    return _escape("x" + name if name == "time" or name[0] == "_" else name)


def _escape(text: str) -> str:
    if not _SPECIAL.search(text):
        return text
    text = _AMBIGUOUS_BACKSLASHES.sub(lambda run: BACKSLASH_STAND_IN * len(run[0]), text)
    return printable(text).translate(_NAME_ESCAPES)
