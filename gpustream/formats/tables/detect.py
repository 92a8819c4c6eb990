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
    if line.startswith(("# HELP ", "# TYPE ")):
        raise Unusable("it is one scrape, with no history; read that from the Prometheus server")
    if is_own_header(line):
        return Own(hints, line)
    if smi.is_dmon_header(line):
        return smi.Dmon(hints)
    if smi.is_query_header(line):
        return smi.Query(hints, line)
    return smi.Query(hints, line) if hints.columns and is_headless(line) else None


def is_headless(line: str) -> bool:
    """Whether it looks like a table's row. A title may, and so may half a line of JSON."""
    return "}" not in line and smi.is_row(line)
