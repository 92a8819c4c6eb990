"""CSV logs: those of `nvidia-smi --query-gpu`, of `amd-smi --csv`, and of people's own scripts."""

import re

from gpustream.recordings import amd_columns, smi_columns
from gpustream.recordings.columns import TAGS, TIME, Column, is_missing
from gpustream.recordings.table import Hints, cells_of, delimiter_of
from gpustream.recordings.vendor_log import VendorLog
from gpustream.wording import shorten

_PROCESS_HEADINGS = {"pid", "process_info"}
_ADVICE = "log the GPUs with `nvidia-smi --query-gpu` or `amd-smi metric --csv`"


class CsvLog(VendorLog):
    """The `columns` that the user gives take the place of any header that the log has."""

    def __init__(self, hints: Hints, first_line: str) -> None:
        super().__init__(hints)
        self._delimiter = delimiter_of(first_line)
        self._header = ""
        self._repeats = amd_columns.RepeatedRows([])
        if hints.columns:
            self._take_up_headings(list(hints.columns))

    def _cells(self, line: str) -> list[str] | None:
        cells = cells_of(line, self._delimiter)
        # A row begins with a digit, which few headings do, so most lines are spared the search.
        if cells[0][:1].isdigit() and self._columns:
            if self._vendor != "amd" or self._is_in_other_table:
                return cells
            return None if self._repeats.has(cells) else amd_columns.tidied(cells, self._columns)
        if amd_columns.is_notice(line):
            return None
        if self._hints.columns:
            if not self._is_replaced_header(line, cells):
                return cells
        elif line == self._header:  # amd-smi repeats hundreds of headings at each poll.
            self._is_in_other_table = False
        elif is_header(line):
            self._take_up_headings(_headings(line, self._delimiter))
            self._header = self._header if self._is_in_other_table else line
        else:
            return cells
        return None

    def _take_up_headings(self, headings: list[str]) -> None:
        columns = columns_of(headings)
        if _is_of_processes(headings, columns):
            self._pass_over_table("a table with a row for each process, not each GPU", _ADVICE)
            return
        self._vendor = "amd" if amd_columns.are_amds(headings) else "nvidia"
        self._repeats = amd_columns.RepeatedRows(headings)
        self._take_up(headings, columns)

    def _is_replaced_header(self, line: str, cells: list[str]) -> bool:
        has_only_words = not any(cell[:1].isdigit() or is_missing(cell) for cell in cells)
        if not (is_header(line) or (has_only_words and len(cells) == len(self._columns) > 1)):
            return False
        headings = _headings(line, self._delimiter)
        if amd_columns.are_amds(headings):
            self._vendor = "amd"
        stated = zip(headings, columns_of(headings), self._headings, self._columns, strict=False)
        for heading, own, name, given in stated:
            if own and given and own.name != given.name:
                shown = shorten(heading, 60)
                self._warn_once(f"the column headed {shown} is read as {name}, as `columns` says")
        return True

    def _why_nothing_is_read(self) -> str:
        advice = "`columns` can name them as nvidia-smi does, such as timestamp,utilization.gpu"
        return f"{super()._why_nothing_is_read()}; {advice}"


def columns_of(headings: list[str]) -> list[Column | None]:
    if amd_columns.are_amds(headings):
        return amd_columns.of_csv(headings)
    return list(map(smi_columns.find, headings))


def is_header(line: str) -> bool:
    cells = [cell for cell in _headings(line, delimiter_of(line)) if cell]
    if any(cell[0].isdigit() for cell in cells):
        return False
    columns = columns_of(cells)
    known = [column for column in columns if column]
    has_values = any(column.name not in TAGS for column in known)
    is_no_title = len(known) > 1 or len(known) == len(cells) or TIME in (one.name for one in known)
    return (has_values and is_no_title) or _is_of_processes(cells, columns)


def is_row(line: str) -> bool:
    """Whether the line is mostly numbers, as opposed to a title."""
    cells = [cell for cell in cells_of(line, delimiter_of(line)) if cell]
    numbers = sum(cell[0].isdigit() or is_missing(cell) for cell in cells)
    return bool(numbers) and numbers >= len(cells) / 2


def _headings(line: str, delimiter: str) -> list[str]:
    return cells_of(line.lstrip("# "), delimiter)


def _is_of_processes(headings: list[str], columns: list[Column | None]) -> bool:
    """A script may log a GPU's readings beside a process id, and that is still a GPU's row."""
    names = {re.sub(r"\W+", "_", heading.lower()) for heading in headings}
    has_readings = any(column and column.is_reading for column in columns)
    return len(headings) > 1 and not names.isdisjoint(_PROCESS_HEADINGS) and not has_readings
