"""Reads a file that may be compressed, in chunks."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from gpustream.errors import GpustreamError, describe

UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError)
# Small enough to stay in the processor's cache while it is searched.
_CHUNK_BYTES = 256 << 10
_ARCHIVES: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_NOT_TEXT = {
    b"LPKSHHRH": "a binary journal; try `journalctl -k --file FILE | gpustream scan -`",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; try `zstdcat FILE | gpustream scan -`",
    b"PK\x03\x04": "a zip archive; try `unzip -p FILE | gpustream scan -`",
}


def unpacked(file: Any, start: bytes) -> Any:
    """`file` itself, unless its first bytes show it to be compressed."""
    opener = next((opener for magic, opener in _ARCHIVES.items() if start.startswith(magic)), None)
    return opener(file) if opener else file


def chunks(file: io.BufferedReader, name: str) -> Iterator[bytes]:
    start = file.peek(8)
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise GpustreamError(f"{name} is {what}")
    stream = unpacked(file, start)
    try:
        while chunk := stream.read1(_CHUNK_BYTES):
            yield chunk
    except UNREADABLE as error:
        raise GpustreamError(f"{name} cannot be read to its end: {describe(error)}") from None
