"""Turns the rows of a vendor tool's log into samples. Each tool's reader builds on this.

Such a log has a header, and then a row for each GPU at each poll. A row may lack the time, the
GPU's name, or both. Times are then counted from `start` by the interval, and GPUs are told apart by
the order of their rows (see `gpu_guess`).
"""

import re
from abc import abstractmethod

from gpustream.drivers.protocol import pci_address
from gpustream.formats.jsonl import BadRecord
from gpustream.recordings.columns import (
    CLOCK,
    DATE,
    TAGS,
    TIME,
    Column,
    is_a_remark,
    is_missing,
    is_unreadable,
    value_of,
)
from gpustream.recordings.gpu_guess import GpuIndexGuesser, Row
from gpustream.recordings.table import Hints, Table, Unusable
from gpustream.recordings.times import Times
from gpustream.records import Record, Value
from gpustream.units import microseconds
from gpustream.wording import shorten

_MOST_NAMED = 12
_NAMES = ("id", "pci", "index")
_MOST_KNOWN = 4096
_ROWS_TO_JUDGE = 128
_FINISHED_CELL = re.compile(r".*[A-Za-z%\]]|[0-9]+[.,][0-9]{2}")
# A data frame writes 0.0 for 0.
_INDEX = re.compile(r"(\d{1,9})(?:[.,]0+)?")
_PCI = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", re.I)

# A line is a row if it has a cell that begins with a number or with N/A.
_CELL_OF_A_ROW = re.compile(r'(?:^|[,;\t]|\s\s) ?"?(?:-?[0-9]|\[?N/A)')

_Names = tuple[tuple[str, str], ...]


class VendorLog(Table):
    """This reads rows by their columns. A subclass splits the lines and finds the headers."""

    _vendor = "nvidia"

    def __init__(self, hints: Hints) -> None:
        self._hints = hints
        self._columns: list[Column | None] = []
        self._headings: list[str] = []
        self._has_readings = False
        self._is_in_other_table = False
        """This is true while the lines belong to a table that is not about GPUs."""
        self._named: set[str] = set()
        """A warning has named these headings and fields already."""
        self._warned: set[str] = set()
        self._times = Times(hints.zone)
        self._gpus: dict[_Names, None] = {}
        """These are the names of the GPUs seen so far, in the order of their rows."""
        self._last_gpu: _Names = ()
        self._guesser: GpuIndexGuesser | None = None
        self._waiting: list[Row | None] = []
        """These rows wait until it is known how many GPUs take turns. None is a bad row."""
        self._headers: set[int] = set()
        """These are the positions among the waiting rows at which a header came."""
        self._last_us: dict[tuple[str, str], tuple[int, int]] = {}
        """This has each GPU's last time as the log states it, and as its sample has it."""

    @abstractmethod
    def _cells(self, line: str) -> list[str] | None:
        """Return a row's cells, or None for any other line. Call `_use_columns` at each header."""

    def read(self, line: str, is_whole: bool) -> list[Record]:
        if (cells := self._cells(line)) is None:
            self._headers.add(len(self._waiting))
            return []
        if self._is_in_other_table:
            return []
        if not self._has_readings and len(cells) == len(self._columns):
            raise Unusable(self._why_nothing_is_read())
        if _names_the_gpu(self._columns):
            time_us, tags, values = self._row(cells, line, is_whole)
            return [self._record(time_us, self._identify(tags, values), values)]
        try:
            self._waiting.append(self._row(cells, line, is_whole))
        except BadRecord:
            self._waiting.append(None)  # A bad row still takes its GPU's turn.
            raise
        return self.finish() if self._guesser or len(self._waiting) >= _ROWS_TO_JUDGE else []

    def is_message(self, line: str) -> bool:
        """Return whether the line is printable text that has no cell with a number in it.

        The tools and the shell write their messages between the rows, as when a GPU has been lost.
        """
        is_text = line.replace("\t", "").isprintable() and "\ufffd" not in line
        return is_text and not _CELL_OF_A_ROW.search(line)

    def finish(self) -> list[Record]:
        if not self._waiting:
            return []
        rows, headers, records = self._waiting, self._headers, []
        self._waiting, self._headers = [], set()
        if not self._guesser:
            self._guesser = GpuIndexGuesser(
                [row for row in rows if row], sorted(headers), self._hints
            )
        for place, row in enumerate(rows):
            index = self._guesser.next(row and row[0], follows_a_header=place in headers)
            if row:
                records.append(self._record(row[0], row[1] | {"index": str(index)}, row[2]))
        return records

    def _identify(self, tags: dict[str, str], values: dict[str, Value]) -> dict[str, str]:
        """Return a row's tags, with any missing names of its GPU filled in from earlier rows.

        A lost GPU cannot report its UUID, but it keeps its index and its place among the rows.
        """
        names, known = {name: tags[name] for name in (*_NAMES, "host") if name in tags}, self._gpus
        if all(each.name in tags for each in self._columns if each and each.name in _NAMES):
            key = tuple(names.items())
            if len(known) >= _MOST_KNOWN:
                known.clear()
        elif names.keys() - {"host"}:
            alike = (key for key in known if names.items() <= dict(key).items())
            key = next(alike, tuple(names.items()))
        elif values["up"] == 0 and self._last_gpu in known:
            order = list(known)
            key = order[(order.index(self._last_gpu) + 1) % len(order)]
        else:
            raise BadRecord("it does not say which GPU it belongs to")
        known[key], self._last_gpu = None, key
        return tags | dict(key)

    def _use_columns(self, headings: list[str], columns: list[Column | None]) -> None:
        """Use these columns for the rows that follow. None is a column that has no field."""
        self._is_in_other_table = False
        if (headings, columns) == (self._headings, self._columns):
            return
        self._headings, self._columns = headings, columns
        self._has_readings = any(each and each.is_reading for each in columns)
        if not self._has_readings:  # The line may yet prove to be a title.
            return
        has_times = any(each and each.name in (TIME, CLOCK) for each in columns)
        if has_times and self._hints.interval:
            self._warn_once("`interval` is not used, because the log has its own times")
        elif not has_times and not self._hints.interval:
            self._assume_an_interval()
        if self._hints.gpu_count and _names_the_gpu(columns):
            self._warn_once("`gpu_count` is not used, because the log names each row's GPU")
        pairs = zip(headings, columns, strict=True)
        unknown = [name for name, column in pairs if name and not column]
        if unknown := [name for name in unknown if name not in self._named]:
            self._named.update(unknown)
            self._hints.warn(f"these columns are not read: {_listed(unknown)}")

    def _skip_table(self, what: str, advice: str) -> None:
        """Leave out a table whose rows are not GPUs', or refuse a log that begins with one."""
        if not self._has_readings:
            raise Unusable(f"it is {what}; {advice}")
        self._is_in_other_table = True
        self._warn_once(f"a part is left out, because it is {what}")

    def _warn_once(self, text: str) -> None:
        """Give a warning, unless it or a dozen others have been given already."""
        if text not in self._warned and len(self._warned) < _MOST_NAMED:
            self._warned.add(text)
            self._hints.warn(text)

    def _why_nothing_is_read(self) -> str:
        return f"gpustream has no field for any of its readings: {_listed(self._headings)}"

    def _assume_an_interval(self) -> None:
        """Refuse a log with no times. A subclass overrides this if its tool has a default pace."""
        raise Unusable("it has no timestamp column; give the `interval` at which it was taken")

    def _row(self, cells: list[str], line: str, is_whole: bool) -> Row:
        """Convert a row's cells to its time, tags and values, or raise BadRecord."""
        while len(cells) > len(self._columns) and not cells[-1]:
            cells.pop()
        if len(cells) != len(self._columns):
            cause = "it is cut off: it has" if not is_whole else "it has"
            raise BadRecord(f"{cause} {len(cells)} cells for {len(self._columns)} columns")
        last = None if is_whole else self._columns[-1]
        if last and (last.name in TAGS or not _FINISHED_CELL.fullmatch(cells[-1])):
            self._hints.warn("the last line has no end, so its last cell is left out")
            cells[-1] = ""
        texts: dict[str, str] = {}
        values: dict[str, Value] = {"up": 1}
        for column, cell in zip(self._columns, cells, strict=True):
            if not column or (is_missing(cell) and column.name != TIME):
                continue
            if column.name in TAGS or column.name in (TIME, DATE, CLOCK):
                texts[column.name] = cell
            elif is_a_remark(column, cell):
                if column.name not in self._named:
                    self._named.add(column.name)
                    self._hints.warn(f"{column.name}: {shorten(cell, 40)!r} is taken as missing")
            elif column.name not in values or column.name == "up":
                values[column.name] = value_of(column, cell)
        is_lost = is_unreadable(line, values)
        date, when = texts.pop(DATE, None), texts.pop(TIME, None)
        if clock := texts.pop(CLOCK, None):
            when = f"{date} {clock}" if date else self._dated(clock)
        if pci := texts.get("pci"):
            if not _PCI.fullmatch(pci):
                raise BadRecord(f"{shorten(pci, 40)!r} is not a PCI address")
            texts["pci"] = pci_address(pci)
        if index := texts.get("index"):
            if not (found := _INDEX.fullmatch(index)):
                raise BadRecord(f"{shorten(index, 40)!r} is not a GPU's index")
            texts["index"] = str(int(found[1]))
        return (
            None if when is None else self._times.parse(when),
            texts,
            {"up": 0} if is_lost else values,
        )

    def _dated(self, clock: str) -> str:
        """Return a time of day with a date before it. Only a subclass can know the date."""
        raise BadRecord("it has no date")

    def _record(
        self, time_us: int | None, tags: dict[str, str], values: dict[str, Value]
    ) -> Record:
        """Return a row's sample, with a counted time if the row has none.

        A row that has the same time as its GPU's previous one is moved a microsecond past that,
        since a database would otherwise keep only one of them.
        """
        name = tags.get("id") or tags.get("pci") or tags["index"]
        tags = {
            "host": self._hints.host,
            "entity": "gpu",
            "id": name,
            "vendor": self._vendor,
        } | tags
        stated_us, given_us = self._last_us.get(key := (tags["host"], name), (None, 0))
        if time_us is None:
            step_us = microseconds(self._hints.interval or 1)
            time_us = self._hints.start_us if stated_us is None else stated_us + step_us
        given_us = given_us + 1 if time_us == stated_us else time_us
        self._last_us[key] = time_us, given_us
        return Record("sample", given_us, tags, values)


def _names_the_gpu(columns: list[Column | None]) -> bool:
    """Return whether one of the columns is the GPU's UUID, PCI address or index."""
    return any(column and column.name in _NAMES for column in columns)


def _listed(headings: list[str]) -> str:
    more = f" and {len(headings) - _MOST_NAMED} more" if len(headings) > _MOST_NAMED else ""
    return ", ".join(shorten(name, 60) for name in headings[:_MOST_NAMED]) + more
