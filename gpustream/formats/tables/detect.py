"""Tells a recording's format by its first line that is no title."""

from gpustream.formats import jsonl
from gpustream.formats.tables import smi
from gpustream.formats.tables.own import Own, is_own_header
from gpustream.formats.tables.table import Hints, Table, Unusable
from gpustream.records import Record


class JsonLines(Table):
    def read(self, line: str, is_whole: bool) -> list[Record]:
        return [jsonl.decode(line.encode("utf-8", "surrogateescape"))]


def detect(line: str, hints: Hints) -> Table | None:
    """The reader for this line and those after it. Raises Unusable or BadRecord."""
    if line.startswith("{"):
        return JsonLines()
    if is_own_header(line):
        return Own(hints, line)
    if smi.is_dmon_header(line):
        return smi.Dmon(hints)
    if smi.is_query_header(line):
        return smi.Query(hints, line)
    if "}" in line or not smi.is_row(line):  # the first line of a file that was split can be half
        return None
    if hints.columns:
        return smi.Query(hints, line)
    if any(mark in line for mark in ",;\t"):
        raise Unusable(
            "it has no header; give its `columns` as they were given to nvidia-smi, "
            "such as timestamp,utilization.gpu,memory.used"
        )
    return None
