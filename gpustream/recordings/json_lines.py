"""Reads gpustream's own JSON lines, with the decoder that the `kafka` source uses."""

import sys

from gpustream.formats import jsonl
from gpustream.formats.jsonl_stream import StreamDecoder
from gpustream.recordings.table import Hints, Table
from gpustream.records import Record


class JsonLines(Table):
    """This reads one whole record from each line."""

    def __init__(self, hints: Hints) -> None:
        # `Recording` limits a line's length itself. The order of the fields is kept, so that a
        # recording is replayed byte for byte.
        self._decoder = StreamDecoder(sys.maxsize, {}, keeps_order=True)
        self._decode = self._decoder.decode if hints.gives_compact else jsonl.decode

    def read(self, line: str, is_whole: bool) -> list[Record]:
        # Bytes that were not UTF-8 are put back, so that the decoder can say what is wrong.
        return [self._decode(line.encode("utf-8", "surrogateescape"))]

    def read_alike(self, lines: list[str]) -> list[Record] | None:
        """Return a sample for each raw line, or None if the lines must go to `read` one by one."""
        try:
            return self._decoder.decode_alike(list(map(str.encode, lines)))
        except UnicodeEncodeError:
            return None

    def end_batch(self, time_us: int) -> None:
        self._decoder.age(time_us)
