"""Records as InfluxDB line protocol. docs/records.md lists the characters it cannot hold."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

import msgspec

from gpustream.records import Record, Value

BACKSLASH_STAND_IN = "\N{REVERSE SOLIDUS OPERATOR}"

_INT64_END = 2**63
_CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(0x20), 0x7F)}
_NAME_ESCAPES = _CONTROLS | {ord(mark): "\\" + mark for mark in ", ="}
# A raw newline would end the point for every reader that splits on lines first.
_STRING_ESCAPES = {code: "\\" + text for code, text in _CONTROLS.items() if text != r"\t"} | {
    ord('"'): r"\"",
    ord("\\"): r"\\",
}
# Before a separator, servers disagree on whether backslashes escape each other or it.
_AMBIGUOUS_BACKSLASHES = re.compile(r"(?<!\\)\\++(?=[, =]|\Z)")

_to_json = msgspec.json.Encoder().encode


def encode_lines(records: Sequence[Record]) -> bytes:
    return b"".join([line + b"\n" for record in records if (line := encode(record))])


def encode(record: Record) -> bytes:
    """One point with a time in nanoseconds, or nothing if no value can be written."""
    values = record.values
    numbers = [*values.values()]
    prefix = _prefix(record.kind, *record.tags.items())
    template = _template(tuple(values), tuple(map(type, numbers)))
    if template and max(numbers) < _INT64_END:  # type: ignore[operator]
        # One native call formats every number, several times faster than repr.
        texts = _to_json(numbers)
        if b"n" not in texts:  # NaN and infinity come out as null
            return prefix + template % (*texts[1:-1].split(b","), record.time_us * 1000)
    fields = b",".join(
        [
            _name(name).encode() + b"=" + text
            for name, value in values.items()
            if name and (text := _value(value))
        ]
    )
    return b"%b%b %d" % (prefix, fields, record.time_us * 1000) if fields else b""


@lru_cache(maxsize=4096)
def _prefix(kind: str, *tag_items: tuple[str, str]) -> bytes:
    tags = dict(tag_items)
    subject = tags["entity"] if kind == "sample" else kind
    measurement = "gpu" if subject == "gpu" else "gpu_" + re.sub(r"\W", "_", subject)
    pairs = {_name(key): _escape(value) for key, value in tag_items if key and value}
    return f"{measurement},{_join(sorted(pairs.items()))} ".encode()


@lru_cache(maxsize=1024)
def _template(names: tuple[str, ...], types: tuple[type, ...]) -> bytes | None:
    """The fields and time of an all-number record, to be filled with `%`."""
    if not names or "" in names or not {int, float}.issuperset(types):
        return None
    slots = (
        (_name(name).replace("%", "%%"), "%bi" if kind is int else "%b")
        for name, kind in zip(names, types, strict=True)
    )
    return f"{_join(slots)} %d".encode()


def _join(pairs: Iterable[tuple[str, str]]) -> str:
    return ",".join(f"{key}={value}" for key, value in pairs)


def _value(value: Value) -> bytes | None:
    if isinstance(value, str):
        return b'"%b"' % value.translate(_STRING_ESCAPES).encode()
    if isinstance(value, float):
        return _to_json(value) if math.isfinite(value) else None
    return b"%di" % value if value < _INT64_END else None


def _name(name: str) -> str:
    # InfluxDB keeps `time` and names with a leading underscore for itself.
    return _escape("x" + name if name == "time" or name[0] == "_" else name)


def _escape(text: str) -> str:
    text = _AMBIGUOUS_BACKSLASHES.sub(lambda run: BACKSLASH_STAND_IN * len(run[0]), text)
    return text.translate(_NAME_ESCAPES)
