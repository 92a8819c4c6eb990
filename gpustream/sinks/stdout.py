"""Writes records to standard output, as the `stdout` sink."""

import errno
import os
import select
import threading
from functools import partial

import anyio.to_thread

from gpustream.formats.encoders import ENCODERS, Format, encode_text
from gpustream.options import Span
from gpustream.records import Record
from gpustream.sinks.base import FlushInterval, ReaderGone, Sink, SinkOptions

_STDOUT = 1


class StdoutOptions(SinkOptions):
    """These are the options of the `stdout` sink."""

    format: Format | None = None
    """The format that records are written in. Set `NO_COLOR` to turn off the colours of `text`.
    Default: `text` on a terminal, else `json`."""
    flush_interval: FlushInterval = 0.0
    # A write to a full pipe cannot be withdrawn, so trying again would only repeat it.
    timeout: Span | None = None


class Stdout(Sink):
    """This sink prints each record as a line, and reports `ReaderGone` once its pipe is closed."""

    options: StdoutOptions
    is_remote = False
    keeps_strict_order = True
    takes_compact = True

    def __init__(self, options: StdoutOptions) -> None:
        super().__init__(options)
        terminal = self._is_terminal = os.isatty(_STDOUT)
        name = options.format or ("text" if terminal else "json")
        self._encode, self._header = ENCODERS[name]
        if name == "text" and terminal and not os.environ.get("NO_COLOR"):
            self._encode = partial(encode_text, colour=True)

    async def probe(self, host: str) -> str:
        return ""

    async def write(self, records: list[Record]) -> None:
        data = self._header + self._encode(records)
        try:
            # This runs in a thread, since a pager or a stopped terminal can block a write for ever.
            await anyio.to_thread.run_sync(_writer.write, data, abandon_on_cancel=True)
        except OSError as error:
            # A terminal that has closed answers EIO, and sends no SIGHUP to a background job.
            if error.errno == errno.EPIPE or (error.errno == errno.EIO and self._is_terminal):
                raise ReaderGone from None
            raise
        self._header = b""


class _LineWriter:
    """This keeps the lines on standard output whole, even if several sinks write there."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_mid_line = False

    def write(self, data: bytes) -> None:
        """Write all of `data`. If an earlier write failed in mid-line, end that line first."""
        with self._lock:
            rest = memoryview(b"\n" + data if self._in_mid_line else data)
            while rest:
                try:
                    length = os.write(_STDOUT, rest)
                except BlockingIOError:
                    # Another program that shares the terminal has made it non-blocking.
                    select.select([], [_STDOUT], [])
                else:
                    self._in_mid_line = rest[length - 1] != ord("\n")
                    rest = rest[length:]


_writer = _LineWriter()
