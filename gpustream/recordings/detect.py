"""Recognises a recording's format from its first line that is not a title."""

import re

from gpustream.recordings import amd_monitor, csv_log, dcgmi_dmon, smi_dmon
from gpustream.recordings.gpustream_csv import GpustreamCsv, is_gpustream_header
from gpustream.recordings.json_lines import JsonLines
from gpustream.recordings.table import Hints, Table, Unusable, delimiter_of

# People also save outputs that are not tables. Each pattern has the name of such an output, and
# the command that would give a table instead.
_NO_TABLES = {
    r"\|.*NVIDIA-SMI [0-9]": ("nvidia-smi's summary", "nvidia-smi dmon -o DT"),
    r"=+ ?NVSMI LOG|<nvidia_smi_log>": ("`nvidia-smi -q`", "nvidia-smi dmon -o DT"),
    r"\|.*AMD-SMI [0-9]": ("amd-smi's summary", "amd-smi monitor -w 1"),
    r"(USAGE|POWER|CLOCK|TEMPERATURE):$": ("`amd-smi metric`", "amd-smi metric -w 1 --csv"),
    r"=+ ?ROCm System Management|device,.*\((%|C|W)\)": ("rocm-smi", "amd-smi monitor -w 1"),
}


def detect(line: str, hints: Hints) -> Table | None:
    """Return the reader for this line and the lines after it, or None if the line is a title.

    Raise Unusable if the file cannot be read at all, or BadRecord if only this line is bad.
    """
    if line.startswith(("# HELP ", "# TYPE ")):
        raise Unusable("it is one scrape, with no history; read that from the Prometheus server")
    if not hints.columns:
        return _by_its_header(line, hints)
    if smi_dmon.is_header(" ".join(hints.columns)):
        is_dmon_line = line[:1].isdigit() or smi_dmon.is_header(line)
        return smi_dmon.Dmon(hints, line) if is_dmon_line else None
    table = _by_its_header(line, hints)
    if table and not isinstance(table, csv_log.CsvLog):
        hints.warn("`columns` is not used, because this format names its own")
    return table or (csv_log.CsvLog(hints, line) if is_headless(line) else None)


def _by_its_header(line: str, hints: Hints) -> Table | None:
    """Return the reader for the format that begins with such a line, if there is one."""
    if line.startswith("{"):
        return JsonLines(hints)
    if is_gpustream_header(line):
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
    """Return whether the line looks like a row of a table that has no header.

    Half a line of JSON can look like a row too, so a line with a brace never counts.
    """
    return "}" not in line and csv_log.is_row(line)


def why_no_table(line: str) -> str | None:
    """Say what the file is, if this line shows it to be a tool's output that cannot be read."""
    if re.match(r"GPU(-C?I)? [0-9]+\s+([0-9]|N/A)", line):
        return "a log of `dcgmi dmon` without its header, which alone names the fields"
    for pattern, (what, command) in _NO_TABLES.items():
        if re.match(pattern, line):
            return f"the output of {what}, which gpustream does not read; log with `{command}`"
    return None
