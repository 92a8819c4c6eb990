"""Reads the CSV logs of `nvidia-smi --query-gpu`, `amd-smi --csv` and people's own scripts."""

import re

from gpustream.recordings import amd_columns, smi_columns
from gpustream.recordings.columns import TAGS, TIME, Column, is_missing
from gpustream.recordings.table import Hints, cells_of, delimiter_of
from gpustream.recordings.vendor_log import VendorLog
from gpustream.wording import shorten

_PROCESS_HEADINGS = {"pid", "process_info"}
_ADVICE = "log the GPUs with `nvidia-smi --query-gpu` or `amd-smi metric --csv`"


class CsvLog(VendorLog):
    """This reads a CSV log by its header, or by the user's `columns`, which override that."""

    def __init__(self, hints: Hints, first_line: str) -> None:
        super().__init__(hints)
        self._delimiter = delimiter_of(first_line)
        self._header = ""
        self._repeats = amd_columns.RepeatedRows([])
        if hints.columns:
            self._use_header(list(hints.columns))

    def _cells(self, line: str) -> list[str] | None:
        cells = cells_of(line, self._delimiter)
        # A row begins with a digit, which few headings do, so most lines skip the checks below.
        if cells[0][:1].isdigit() and self._columns:
            if self._vendor != "amd" or self._is_in_other_table:
                return cells
            return (
                None if self._repeats.is_repeat(cells) else amd_columns.tidied(cells, self._columns)
            )
        if amd_columns.is_notice(line):
            return None
        if self._hints.columns:
            if not self._is_replaced_header(line, cells):
                return cells
        elif line == self._header:  # amd-smi repeats hundreds of headings at each poll.
            self._is_in_other_table = False
        elif is_header(line):
            self._use_header(_headings(line, self._delimiter))
            self._header = self._header if self._is_in_other_table else line
        else:
            return cells
        return None

    def _use_header(self, headings: list[str]) -> None:
        """Set the columns and vendor from a header, or skip its table if that lists processes."""
        columns = columns_of(headings)
        if _is_of_processes(headings, columns):
            self._skip_table("a table with a row for each process, not each GPU", _ADVICE)
            return
        self._vendor = "amd" if amd_columns.are_amd_headings(headings) else "nvidia"
        self._repeats = amd_columns.RepeatedRows(headings)
        self._use_columns(headings, columns)

    def _is_replaced_header(self, line: str, cells: list[str]) -> bool:
        """Return whether the line is a header, which `columns` overrides. Warn if they disagree."""
        has_only_words = not any(cell[:1].isdigit() or is_missing(cell) for cell in cells)
        if not (is_header(line) or (has_only_words and len(cells) == len(self._columns) > 1)):
            return False
        headings = _headings(line, self._delimiter)
        if amd_columns.are_amd_headings(headings):
            self._vendor = "amd"
        stated = zip(headings, columns_of(headings), self._headings, self._columns, strict=False)
        for heading, named, name, given in stated:
            if named and given and named.name != given.name:
                shown = shorten(heading, 60)
                self._warn_once(f"the column headed {shown} is read as {name}, as `columns` says")
        return True

    def _why_nothing_is_read(self) -> str:
        advice = "`columns` can name them as nvidia-smi does, such as timestamp,utilization.gpu"
        return f"{super()._why_nothing_is_read()}; {advice}"


def columns_of(headings: list[str]) -> list[Column | None]:
    """Return the column for each heading, or None where gpustream has no field for it."""
    if amd_columns.are_amd_headings(headings):
        return amd_columns.csv_columns(headings)
    return list(map(smi_columns.find, headings))


def is_header(line: str) -> bool:
    """Return whether the line has enough known headings to be a header, and not a title."""
    cells = [cell for cell in _headings(line, delimiter_of(line)) if cell]
    if any(cell[0].isdigit() for cell in cells):
        return False
    columns = columns_of(cells)
    known = [column for column in columns if column]
    has_values = any(column.name not in TAGS for column in known)
    is_more_than_title = (
        len(known) > 1 or len(known) == len(cells) or TIME in [each.name for each in known]
    )
    return (has_values and is_more_than_title) or _is_of_processes(cells, columns)


def is_row(line: str) -> bool:
    """Return whether at least half of the line's cells are numbers or missing values."""
    cells = [cell for cell in cells_of(line, delimiter_of(line)) if cell]
    numbers = sum(cell[0].isdigit() or is_missing(cell) for cell in cells)
    return bool(numbers) and numbers >= len(cells) / 2


def _headings(line: str, delimiter: str) -> list[str]:
    return cells_of(line.lstrip("# "), delimiter)


def _is_of_processes(headings: list[str], columns: list[Column | None]) -> bool:
    """Return whether a table with these headings has a row for each process.

    A script may log a GPU's readings beside a process id, and that still counts as a GPU's row.
    """
    names = {re.sub(r"\W+", "_", heading.lower()) for heading in headings}
    has_readings = any(column and column.is_reading for column in columns)
    return len(headings) > 1 and not names.isdisjoint(_PROCESS_HEADINGS) and not has_readings
