"""Reads files as people save them: a large one in chunks, a small one as text."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gpustream.errors import GpustreamError, describe

UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError)
# Small enough to stay in the processor's cache while it is searched.
_CHUNK_BYTES = 256 << 10
_LARGEST_TEXT = 1 << 20
_ARCHIVES: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_NOT_TEXT = {
    b"LPKSHHRH": "a binary journal; try `journalctl -k --file FILE | gpustream scan -`",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; try `zstdcat FILE | gpustream scan -`",
    b"PK\x03\x04": "a zip archive; try `unzip -p FILE | gpustream scan -`",
    b"\x04\x22\x4d\x18": "compressed with lz4; try `lz4cat FILE | gpustream scan -`",
    b"7z\xbc\xaf\x27\x1c": "a 7-Zip archive; try `7z x -so FILE | gpustream scan -`",
    b"\x7fELF": "a program or a memory dump",
    b"%PDF-": "a PDF document",
    b"{\\rtf": "a document in Rich Text Format; save it as plain text",
    b"SQLite format 3\0": "an SQLite database",
}
_TAR_MAGIC_AT = 257


def encoding_of(start: bytes) -> str:
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def small_text(path: Path) -> str:
    """A list of names, whose comments may be in any encoding. Raises ValueError."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_TEXT + 1)
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from None
    if len(data) > _LARGEST_TEXT:
        raise ValueError("it is larger than 1 MiB")
    return data.decode(encoding_of(data), "replace")


def unpacked(file: Any, start: bytes) -> Any:
    """`file` itself, unless its first bytes show it to be compressed."""
    opener = next((opener for magic, opener in _ARCHIVES.items() if start.startswith(magic)), None)
    return opener(file) if opener else file


def describe_binary(start: bytes) -> str | None:
    """Say what a file that should be text is instead, from its first bytes after `unpacked`."""
    if start.startswith(tuple(_ARCHIVES)):
        return "compressed twice; unpack it once, for example with `zcat FILE | gpustream scan -`"
    if start.startswith((b"ustar\0", b"ustar  \0"), _TAR_MAGIC_AT):
        return "a tar archive; try `tar -xOf FILE PATH/OF/THE/LOG | gpustream scan -`"
    return next((what for magic, what in _NOT_TEXT.items() if start.startswith(magic)), None)


def chunks(file: io.BufferedReader, name: str) -> Iterator[bytes]:
    stream = unpacked(file, file.peek(8))
    try:
        while chunk := stream.read1(_CHUNK_BYTES):
            yield chunk
    except UNREADABLE as error:
        raise GpustreamError(f"{name} cannot be read to its end: {describe(error)}") from None
