"""Lists the formats that the `file` and `stdout` sinks can write."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from gpustream.compact import expanded
from gpustream.formats import csv, jsonl, line, text
from gpustream.records import Record

Format = Literal["json", "line", "csv", "text"]


class Encoder(NamedTuple):
    """An encoder turns records into whole lines of one format. It accepts `CompactValues`."""

    encode: Callable[[Sequence[Record]], bytes]
    header: bytes = b""
    """This is written once, at the top of a file or stream."""


def encode_text(records: Sequence[Record], colour: bool = False) -> bytes:
    """Return the records as lines for people to read, in a terminal's colours if asked."""
    return text.encode_lines(expanded(records), colour)


ENCODERS: dict[Format, Encoder] = {
    "json": Encoder(jsonl.encode_lines),
    "line": Encoder(line.encode_lines),
    "csv": Encoder(csv.encode_lines, csv.HEADER),
    "text": Encoder(encode_text),
}
