"""Opens and decodes the files that users give to gpustream. No other module picks an encoding.

There is one rule. A file that begins with a UTF-16 byte order mark (BOM), as PowerShell writes, is
UTF-16. Any other file is UTF-8, with or without a BOM. Code pages are never guessed.

| Function | For | Unpacks gzip, bzip2 and xz |
|---|---|---|
| `read_small_text` | Settings, lists and secrets, which are read whole | No |
| `open_text` | Recordings, which are read line by line | Yes |
| `utf8_chunks` | Kernel logs, which are searched as bytes | Yes |

A file that is plainly not text is named by `describe_binary`, so every command calls it the same.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from gpustream.errors import GpustreamError, describe

UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError)
"""Reading a file raises one of these if the disk fails, or if a compressed file is damaged."""

BOM = "\ufeff"
"""The BOM at a file's start is dropped here. Files that were joined have more, on later lines."""

# A chunk is small enough to stay in the processor's cache while it is searched.
_CHUNK_BYTES = 256 << 10
# This is enough of a file's start to recognise any of `_BINARY_FORMATS`.
_MAGIC_BYTES = 512


class NotText(ValueError):
    """A small file cannot be decoded. `line` is that of the first bad byte, or 0 for all of it."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line


class _BinaryFormat(NamedTuple):
    """This is a kind of file that is not UTF-8 text, and that is known by its first bytes."""

    magic: bytes
    """This pattern matches at the start of such a file."""
    name: str
    converter: str = ""
    """This shell command prints the text that such a file holds."""
    opener: Callable[[Any], Any] | None = None
    """This decompresses such a file, if gpustream can do that itself."""


_BINARY_FORMATS = (
    _BinaryFormat(rb"\x1f\x8b", "compressed with gzip", "zcat FILE", gzip.open),
    _BinaryFormat(rb"BZh\d(1AY&|\x17rE8)", "compressed with bzip2", "bzcat FILE", bz2.open),
    _BinaryFormat(rb"\xfd7zXZ", "compressed with xz", "xzcat FILE", lzma.open),
    _BinaryFormat(rb"\x28\xb5\x2f\xfd", "compressed with zstd", "zstdcat FILE"),
    _BinaryFormat(rb"\x04\x22\x4d\x18", "compressed with lz4", "lz4cat FILE"),
    _BinaryFormat(rb"PK\x03\x04", "a zip archive or an Office document", "unzip -p FILE"),
    _BinaryFormat(rb"7z\xbc\xaf\x27\x1c", "a 7-Zip archive", "7z x -so FILE"),
    _BinaryFormat(rb"(?s).{257}ustar(  )?\0", "a tar archive", "tar -xOf FILE PATH/INSIDE"),
    _BinaryFormat(rb"LPKSHHRH", "a binary journal", "journalctl -k --file FILE"),
    _BinaryFormat(rb"\x7fELF", "a program or a memory dump"),
    _BinaryFormat(rb"%PDF-", "a PDF document"),
    _BinaryFormat(rb"\{\\rtf", "a document in Rich Text Format; save it as plain text"),
    _BinaryFormat(rb"SQLite format 3\0", "an SQLite database"),
    _BinaryFormat(
        rb"\xff\xfe\0\0|\0\0\xfe\xff|([^\0]\0\0\0){4}|(\0\0\0[^\0]){4}",
        "in UTF-32",
        "iconv -f UTF-32 -t UTF-8 FILE",
    ),
    _BinaryFormat(
        rb"([^\0]\0){8}", "in UTF-16 with no byte order mark", "iconv -f UTF-16LE -t UTF-8 FILE"
    ),
    _BinaryFormat(
        rb"(\0[^\0]){8}", "in UTF-16 with no byte order mark", "iconv -f UTF-16BE -t UTF-8 FILE"
    ),
)


def read_small_text(path: Path, limit: int = 1 << 20, strict: bool = False) -> str:
    """Return the whole text of a file of at most `limit` bytes. See `decode_text` for `strict`.

    Raise ValueError with a sentence that begins with "it". The caller adds the file's name.
    """
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from None
    if len(data) > limit:
        size = f"{limit >> 20} MiB" if limit >= 1 << 20 else f"{limit >> 10} KiB"
        raise ValueError(f"it is larger than {size}")
    return decode_text(data, strict)


def decode_text(data: bytes, strict: bool = False) -> str:
    """Return the text of a small file that has been read already, or raise NotText.

    With `strict`, a byte that cannot be decoded is an error, as it must be in a password. Without
    it, such bytes are replaced and every BOM is dropped, which suits a list of ASCII names whose
    comments may be in any encoding.
    """
    if binary := _binary_format(data):
        raise NotText(f"it is {binary.name}{_advice(binary)}")
    encoding = _encoding_of(data)
    if not strict:
        return data.decode(encoding, "replace").replace(BOM, "")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise NotText("it is not UTF-8 text; save the file as UTF-8", line) from None


def open_text(file: io.BufferedReader) -> io.TextIOWrapper:
    """Return a file's text as a stream, decompressed. This blocks until the first bytes come.

    Raise GpustreamError if the file is plainly not text. Bytes that are not UTF-8 become lone
    surrogates, so that the reader can reject their line, or pass it to `replace_undecodable`.
    Opening and reading may raise any of `UNREADABLE`, or UnicodeError for damaged UTF-16.
    """
    stream = unpacked(file, file.peek(_MAGIC_BYTES))
    start = stream.peek(_MAGIC_BYTES)
    if what := describe_binary(start):
        raise GpustreamError(f"{file.name} is {what}")
    return io.TextIOWrapper(stream, _encoding_of(start), "surrogateescape")


def replace_undecodable(line: str) -> str:
    """Return a line from `open_text` with U+FFFD in place of the bytes that were not UTF-8."""
    return line.encode(errors="surrogateescape").decode(errors="replace")


def utf8_chunks(file: io.BufferedReader, name: str = "") -> Iterator[bytes]:
    """Yield a file's contents, decompressed, and converted to UTF-8 if they are UTF-16.

    Other bytes pass unchecked, since decoding a large log would take longer than searching it. The
    reader should therefore show the first of them to `describe_binary`. If the file breaks off,
    raise GpustreamError, which calls the file `name`.
    """
    return as_utf8(_chunks(file, name or file.name))


def as_utf8(data: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the chunks of a file as they are, or converted to UTF-8 if they are UTF-16."""
    start = b""
    while len(start) < len(codecs.BOM_UTF32) and (chunk := next(data, None)) is not None:
        start += chunk
    if is_utf16(start):
        for text in codecs.iterdecode(chain([start], data), "utf-16", "replace"):
            yield text.encode()
    else:
        yield from chain([start], data)


def _chunks(file: io.BufferedReader, name: str) -> Iterator[bytes]:
    """Yield a file's bytes, decompressed. Raise GpustreamError if the file breaks off."""
    try:
        stream = unpacked(file, file.peek(_MAGIC_BYTES))
        while chunk := stream.read1(_CHUNK_BYTES):
            yield chunk
    except UNREADABLE as error:
        raise GpustreamError(f"{name} cannot be read to its end: {describe(error)}") from None


def unpacked(file: Any, start: bytes) -> Any:
    """Return a stream that decompresses `file`, or else `file`. `start` is at least 8 bytes."""
    binary = _binary_format(start)
    return binary.opener(file) if binary and binary.opener else file


def describe_binary(start: bytes, pipe_to: str = "") -> str | None:
    """Say what a file is if it is plainly not text, in words that can follow "FILE is".

    `start` is the file's first bytes, after `unpacked`. Any advice follows a semicolon. If the
    user's command can read a pipe, give that command as `pipe_to`, and the advice will use it.
    """
    binary = _binary_format(start)
    if not binary:
        return None
    if binary.opener:
        return "compressed twice; decompress it once, and try again"
    return binary.name + _advice(binary, pipe_to)


def is_utf16(start: bytes) -> bool:
    """Return whether a file that begins with these bytes has the BOM of UTF-16."""
    has_bom = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return has_bom and not start.startswith(codecs.BOM_UTF32_LE)


def _encoding_of(start: bytes) -> str:
    """Return the name of the codec for a file that begins with these bytes."""
    return "utf-16" if is_utf16(start) else "utf-8-sig"


def _binary_format(start: bytes) -> _BinaryFormat | None:
    return next((binary for binary in _BINARY_FORMATS if re.match(binary.magic, start)), None)


def _advice(binary: _BinaryFormat, pipe_to: str = "") -> str:
    """Return the clause that tells the user how to get text out of such a file, if there is one."""
    if not binary.converter:
        return ""
    if pipe_to:
        return f"; try `{binary.converter} | {pipe_to}`"
    return f"; convert it to text first, with `{binary.converter} > NEW_FILE`"
