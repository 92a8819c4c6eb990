"""The `stdout` sink."""

import os
import select
from functools import partial

import anyio.to_thread

from gpustream.formats import text
from gpustream.formats.encoders import ENCODERS, Format
from gpustream.options import Duration, Span
from gpustream.records import Record
from gpustream.sinks.base import ReaderGone, Sink, SinkOptions

_STDOUT = 1


class StdoutOptions(SinkOptions):
    format: Format | None = None
    flush_interval: Duration = 0.0
    # A write to a full pipe cannot be withdrawn, so trying again would only repeat it.
    timeout: Span | None = None


class Stdout(Sink):
    options: StdoutOptions

    def __init__(self, options: StdoutOptions) -> None:
        super().__init__(options)
        terminal = os.isatty(_STDOUT)
        name = options.format or ("text" if terminal else "json")
        self._encode, self._header = ENCODERS[name]
        if name == "text" and terminal and not os.environ.get("NO_COLOR"):
            self._encode = partial(text.encode_lines, colour=True)

    async def write(self, records: list[Record]) -> None:
        data, self._header = self._header + self._encode(records), b""
        try:
            # In a thread, since a pager or a stopped terminal can hold a write for ever.
            await anyio.to_thread.run_sync(_write_all, data, abandon_on_cancel=True)
        except BrokenPipeError:
            raise ReaderGone from None


def _write_all(data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(_STDOUT, rest) :]
        except BlockingIOError:  # whoever shares the terminal made it non-blocking
            select.select([], [_STDOUT], [])
