"""The formats of the sinks that write a stream of lines."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from gpustream.formats import csv, jsonl, line, text
from gpustream.records import Record

Format = Literal["json", "line", "csv", "text"]


class Encoder(NamedTuple):
    encode: Callable[[Sequence[Record]], bytes]
    header: bytes = b""


ENCODERS: dict[Format, Encoder] = {
    "json": Encoder(jsonl.encode_lines),
    "line": Encoder(line.encode_lines),
    "csv": Encoder(csv.encode_lines, csv.HEADER),
    "text": Encoder(text.encode_lines),
}
