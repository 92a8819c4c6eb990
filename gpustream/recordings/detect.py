"""Tells a recording's format by its first line that is no title."""

import re

from gpustream.formats import jsonl
from gpustream.recordings import amd_monitor, csv_log, dcgmi_dmon, smi_dmon
from gpustream.recordings.gpustream_csv import GpustreamCsv, is_own_header
from gpustream.recordings.table import Hints, Table, Unusable, delimiter_of
from gpustream.records import Record

# What people save of the vendors' tools that is no table, and the command that would give one.
_NO_TABLES = {
    r"\|.*NVIDIA-SMI [0-9]": ("nvidia-smi's summary", "nvidia-smi dmon -o DT"),
    r"=+ ?NVSMI LOG|<nvidia_smi_log>": ("`nvidia-smi -q`", "nvidia-smi dmon -o DT"),
    r"\|.*AMD-SMI [0-9]": ("amd-smi's summary", "amd-smi monitor -w 1"),
    r"(USAGE|POWER|CLOCK|TEMPERATURE):$": ("`amd-smi metric`", "amd-smi metric -w 1 --csv"),
    r"=+ ?ROCm System Management|device,.*\((%|C|W)\)": ("rocm-smi", "amd-smi monitor -w 1"),
}


class JsonLines(Table):
    def read(self, line: str, is_whole: bool) -> list[Record]:
        return [jsonl.decode(line.encode("utf-8", "surrogateescape"))]


def detect(line: str, hints: Hints) -> Table | None:
    """Return the reader for this line and those after it, or None if the line is a title.

    Raises Unusable or BadRecord.
    """
    if line.startswith(("# HELP ", "# TYPE ")):
        raise Unusable("it is one scrape, with no history; read that from the Prometheus server")
    if not hints.columns:
        return _by_its_header(line, hints)
    if smi_dmon.is_header(" ".join(hints.columns)):
        is_dmons = line[:1].isdigit() or smi_dmon.is_header(line)
        return smi_dmon.Dmon(hints, line) if is_dmons else None
    table = _by_its_header(line, hints)
    if table and not isinstance(table, csv_log.CsvLog):
        hints.warn("`columns` is not used, because this format names its own")
    return table or (csv_log.CsvLog(hints, line) if is_headless(line) else None)


def _by_its_header(line: str, hints: Hints) -> Table | None:
    if line.startswith("{"):
        return JsonLines()
    if is_own_header(line):
        return GpustreamCsv(hints)
    if dcgmi_dmon.is_header(line):
        return dcgmi_dmon.DcgmiDmon(hints)
    if amd_monitor.is_header(line):
        return amd_monitor.AmdMonitor(hints)
    # A CSV file's own header may look like dmon's, and then `columns` says that it is not.
    if smi_dmon.is_header(line) and not (hints.columns and delimiter_of(line) in line):
        return smi_dmon.Dmon(hints, line)
    return csv_log.CsvLog(hints, line) if csv_log.is_header(line) else None


def is_headless(line: str) -> bool:
    """Whether it looks like a table's row. A title may, and so may half a line of JSON."""
    return "}" not in line and csv_log.is_row(line)


def why_no_table(line: str) -> str | None:
    """Say what the file is, if this line shows it to be a tool's output that cannot be read."""
    if re.match(r"GPU(-C?I)? [0-9]+\s+([0-9]|N/A)", line):
        return "a log of `dcgmi dmon` without its header, which alone names the fields"
    for pattern, (what, command) in _NO_TABLES.items():
        if re.match(pattern, line):
            return f"the output of {what}, which gpustream does not read; log with `{command}`"
    return None
