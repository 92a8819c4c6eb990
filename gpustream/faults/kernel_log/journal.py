"""Reads the structured forms of a log: those of `journalctl -o`, and `dmesg --json`.

The parser reads one JSON entry a line, which is what `journalctl -o json` writes. The forms whose
entries take several lines are first rewritten as such lines.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from gpustream.faults.kernel_log.prefix import Prefix

BYTES_MARKERS = (b'"MESSAGE":[', b'"MESSAGE": [')
"""journalctl writes a message that is not printable UTF-8 as a list of numbers, in which no other
marker can be found.
"""

# json-seq and json-sse put something before each entry.
_ENTRY = re.compile(r'(?:\x1e|data: )?(?=\{ *")')
_NEXT_BRACE = re.compile(rb'(?:[^{}"]++|"(?:[^"\\]++|\\.)*+")*+([{}])', re.DOTALL)
_VERBOSE_HEADER = re.compile(rb"\S.*\[s=\w+;.*;t=([0-9a-f]{1,14});x=\w+\]")
_VERBOSE_FIELD = re.compile(rb" {4}([A-Z_][A-Z0-9_]*)=(.*)")
_COLOUR = re.compile(rb"\x1b\[[\d;]*m")
_LARGEST_ENTRY = 64 << 20
_LATEST_US = 2**63 // 1000


class DamagedLog(ValueError):
    """The log breaks off, or does not keep to the form that it began in."""


class JournalEntry(NamedTuple):
    """This is one entry of a structured log."""

    prefix: Prefix
    message: str
    is_from_kmsg: bool
    """This is true if it came through the kernel's log. The journal also holds programs' output."""


def is_entry(line: str) -> bool:
    """Return whether a line begins like an entry in JSON."""
    return _ENTRY.match(line) is not None


def decode(line: str) -> JournalEntry | None:
    """Return the entry on a line of JSON, or None if the line is not one."""
    try:
        fields = msgspec.json.decode(line[line.index("{") :].removesuffix(","), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None
    if "MESSAGE" in fields or "__CURSOR" in fields:
        prefix = Prefix(
            host=_text(fields.get("_HOSTNAME")) or None,
            epoch_us=_microseconds(fields.get("__REALTIME_TIMESTAMP")),
            uptime_us=_microseconds(fields.get("_SOURCE_MONOTONIC_TIMESTAMP")),
            from_user=_text(fields.get("SYSLOG_FACILITY")) not in ("", "0"),
        )
        # Every entry has a transport, unless --output-fields has left it out.
        sender = _text(fields.get("_TRANSPORT", fields.get("SYSLOG_IDENTIFIER", "kernel")))
        return JournalEntry(prefix, _text(fields.get("MESSAGE")).rstrip(), sender == "kernel")
    if "msg" in fields:
        priority, seconds = fields.get("pri"), fields.get("time")
        is_time = isinstance(seconds, int | float) and 0 <= seconds < 1e10
        from_user = (
            priority >= 8 if isinstance(priority, int) else fields.get("fac", "kern") != "kern"
        )
        prefix = Prefix(
            uptime_us=round(fields["time"] * 1e6) if is_time else None, from_user=from_user
        )
        return JournalEntry(prefix, _text(fields["msg"]).rstrip(), True)
    return None


def lines_of_json(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Rewrite JSON of any layout, so that each innermost object is one line."""
    pending, is_inside = b"", False
    for chunk in chunks:
        pending += chunk
        position = start = 0
        lines = []
        while brace := _NEXT_BRACE.match(pending, position):
            position = brace.end()
            if brace[1] == b"{":
                start, is_inside = position, True
                continue
            if is_inside:
                lines.append(b"{" + _on_one_line(pending[start:position]) + b"\n")
            start, is_inside = position, False
        pending = _within_limit(pending[start:])
        yield b"".join(lines)
    if is_inside:
        raise DamagedLog("its last entry is cut off")


def lines_of_export(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Rewrite `journalctl -o export` as JSON lines. A value with newlines has its length first."""
    pending = b""
    fields: dict[bytes, bytes] = {}
    for chunk in chunks:
        pending += chunk
        position = 0
        lines = []
        while (end := pending.find(b"\n", position)) >= 0:
            name, equals, value = pending[position:end].partition(b"=")
            if name and not equals:
                # The name is followed by a newline, eight bytes of length, and the value.
                start = end + 9
                end = start + int.from_bytes(pending[end + 1 : start], "little")
                if end >= len(pending):
                    break
                value = pending[start:end]
            if name:
                fields.setdefault(name, value)
            else:
                lines.append(_as_line(fields))
                fields = {}
            position = end + 1
        pending = _within_limit(pending[position:])
        yield b"".join(lines)
    yield _as_line(fields)
    if pending:
        raise DamagedLog("its last entry is cut off")


def lines_of_verbose(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Rewrite `journalctl -o verbose` as JSON lines. It indents fields and their further lines."""
    pending, name = b"", b""
    fields: dict[bytes, bytes] = {}
    for chunk in chain(chunks, [b"\n"]):
        *complete, pending = (pending + chunk).split(b"\n")
        _within_limit(pending)
        lines = []
        for line in (_COLOUR.sub(b"", line).rstrip() for line in complete):
            if header := _VERBOSE_HEADER.fullmatch(line):
                lines.append(_as_line(fields))
                fields, name = {b"__REALTIME_TIMESTAMP": b"%d" % int(header[1], 16)}, b""
            elif field := _VERBOSE_FIELD.fullmatch(line):
                name = field[1]
                fields[name] = field[2]
            elif name and line.startswith(b" "):
                fields[name] = _within_limit(fields[name] + b"\n" + line.lstrip())
        yield b"".join(lines)
    yield _as_line(fields)


def _within_limit(entry: bytes) -> bytes:
    """Return an unfinished entry, or raise Damaged if it has grown too large to hold."""
    if len(entry) > _LARGEST_ENTRY:
        raise DamagedLog("one of its entries is larger than 64 MiB")
    return entry


def _on_one_line(members: bytes) -> bytes:
    """Join the members of a JSON object onto one line."""
    # No string of JSON holds a raw newline or tab, so only the layout changes.
    joined = b" ".join(line.strip() for line in members.splitlines()).lstrip()
    return joined.replace(b'"MESSAGE" : [', BYTES_MARKERS[0])


def _as_line(fields: dict[bytes, bytes]) -> bytes:
    """Return an entry's fields as a line of JSON, or nothing if it has no message."""
    if b"MESSAGE" not in fields:
        return b""
    texts = {_decoded(name): _decoded(value) for name, value in fields.items()}
    return msgspec.json.encode(texts) + b"\n"


def _decoded(data: bytes) -> str:
    return data.decode("utf-8", "backslashreplace")


def _text(value: object) -> str:
    """Return a journal field as text.

    A field is a string, or its bytes as a list of numbers. If an entry has the field twice, it is a
    list of those, and the first is used.
    """
    if not isinstance(value, list):
        return str(value) if isinstance(value, str | int) else ""
    if all(isinstance(byte, int) and 0 <= byte < 256 for byte in value):
        return _decoded(bytes(value))
    return _text(value[0])


def _microseconds(value: object) -> int | None:
    """Return a journal field as a time, or None if it is not a number that a record can hold."""
    text = _text(value)
    is_number = text.isascii() and text.isdigit() and len(text) <= 16
    return int(text) if is_number and int(text) < _LATEST_US else None
