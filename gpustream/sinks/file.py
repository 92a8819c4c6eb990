"""Appends records to a file, which it can rotate by size. This is the `file` sink."""

import os
import stat
from bisect import bisect_right
from itertools import accumulate, count, takewhile
from pathlib import Path
from typing import Annotated

import anyio.to_thread

from gpustream import places
from gpustream.component import Check
from gpustream.errors import GpustreamError
from gpustream.formats.encoders import ENCODERS, Format
from gpustream.options import OptionError, Size, Span, between
from gpustream.records import Record
from gpustream.sinks.base import Sink, SinkOptions

_KEEP = 5


class FileOptions(SinkOptions):
    """These are the options of the `file` sink."""

    path: Path
    """The file that records are appended to. Missing folders are created."""
    format: Format = "json"
    """The format that records are written in."""
    max_size: Size | None = None
    """The size at which the file is rotated. It is renamed to `<path>.1` before it would grow past
    this. Default: no rotation."""
    keep: Annotated[int, between(0, 10_000)] | None = None
    """The number of rotated files to keep. It needs `max_size`. Default: `5`."""
    # A write to a slow disk cannot be withdrawn, so trying again would only repeat it.
    timeout: Span | None = None

    def __post_init__(self) -> None:
        if self.keep is not None and not self.max_size:
            raise OptionError("`keep` needs `max_size`, the size at which to rotate", "keep")


class File(Sink):
    """This sink opens its file anew for each write, so it survives logrotate or a deletion."""

    options: FileOptions
    is_remote = False
    keeps_strict_order = True
    takes_compact = True

    def check(self, check: Check) -> None:
        path = self.options.path
        if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises without permission
            check.error("this is a folder; name a file in it", "path")
        for folder in filter(os.path.isfile, path.parents):
            check.error(f"{folder} is a file, not a folder", "path")
        check.claim(path.resolve(), "another component uses this file", "path")

    async def probe(self, host: str) -> str:
        if obstacle := places.why_unwritable(self.options.path):
            raise GpustreamError(obstacle)
        return f"{self.options.path} can be written to"

    async def open(self) -> None:
        await self.write([])

    async def write(self, records: list[Record]) -> None:
        # JSON and line protocol are encoded so quickly that taking the records to another thread,
        # and so to another core's cache, would cost more. The others would hold up the event loop.
        if self.options.format in ("json", "line"):
            pieces = self._encode(records)
        else:
            pieces = await anyio.to_thread.run_sync(self._encode, records, abandon_on_cancel=True)
        await anyio.to_thread.run_sync(self._write, pieces, abandon_on_cancel=True)

    def delete_rotated(self, path: Path) -> None:
        """Delete the oldest rotated file, because `keep` leaves no room for it."""
        path.unlink()

    def _encode(self, records: list[Record]) -> list[bytes]:
        """Return the records' lines, in pieces between which the file may be rotated."""
        encode = ENCODERS[self.options.format].encode
        return [encode([each]) for each in records] if self.options.max_size else [encode(records)]

    def _write(self, pieces: list[bytes]) -> None:
        """Append the pieces, and rotate the file as often as that takes. This blocks."""
        self.options.path.parent.mkdir(parents=True, exist_ok=True)
        while pieces := self._append(pieces):
            self._rotate()

    def _append(self, pieces: list[bytes]) -> list[bytes]:
        """Append as many of the encoded pieces as fit within `max_size`, and return the rest."""
        with self.options.path.open("ab", buffering=0) as file:
            status = os.fstat(file.fileno())
            regular = stat.S_ISREG(status.st_mode)
            start = self._opening_bytes(status.st_size) if regular else b""
            fitting = len(pieces)
            if self.options.max_size and regular:
                room = self.options.max_size - status.st_size - len(start)
                fitting = bisect_right(list(accumulate(map(len, pieces))), room)
                if not status.st_size:  # A record that is over `max_size` gets a file to itself.
                    fitting = max(fitting, 1)
            rest = memoryview(start + b"".join(pieces[:fitting]))
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                if regular:  # A full disk must not leave half a line.
                    file.truncate(status.st_size)
                raise
        return pieces[fitting:]

    def _opening_bytes(self, size: int) -> bytes:
        """Return what must precede the records in a file that now has this size.

        A new file needs the format's header, and one that a crash left in mid-line needs a newline.
        """
        if not size:
            return ENCODERS[self.options.format].header
        with self.options.path.open("rb") as file:
            return b"" if os.pread(file.fileno(), 1, size - 1) == b"\n" else b"\n"

    def _rotate(self) -> None:
        """Rename the file to `<path>.1`, and move each older file up by one number."""
        path = self.options.path
        keep = _KEEP if self.options.keep is None else self.options.keep

        def older(number: int) -> Path:
            return path.with_name(f"{path.name}.{number}") if number else path

        for number in reversed(list(takewhile(lambda n: older(n).exists(), count()))):
            if number < keep:
                older(number).replace(older(number + 1))
            elif number == keep:
                self.delete_rotated(older(number))
