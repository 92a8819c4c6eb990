"""The logs of `nvidia-smi --query-gpu=... --format=csv` and of `nvidia-smi dmon`."""

import re
from abc import abstractmethod
from datetime import datetime

from gpustream.drivers.protocol import pci_address
from gpustream.formats.jsonl import BadRecord
from gpustream.formats.tables import smi_columns
from gpustream.formats.tables.smi_columns import CLOCK, DATE, TAGS, TIME, Column
from gpustream.formats.tables.table import Hints, Table, Unusable, cells_of, delimiter_of
from gpustream.formats.tables.times import Times
from gpustream.formats.tables.turns import Row, Turns
from gpustream.records import Record, Value
from gpustream.units import microseconds
from gpustream.wording import shorten

_MOST_NAMED = 12
_NAMES = ("id", "pci", "index")
_MOST_KNOWN = 4096
_ROWS_TO_JUDGE = 128
_FINISHED_CELL = re.compile(r".*[A-Za-z%\]]|[0-9]+[.,][0-9]{2}")
_PCI = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", re.I)

_Names = tuple[tuple[str, str], ...]


class _Log(Table):
    def __init__(self, hints: Hints) -> None:
        self._hints = hints
        self._columns: list[Column | None] = []
        self._named: set[str] = set()
        self._times = Times(hints.zone)
        self._gpus: dict[_Names, None] = {}
        self._last_gpu: _Names = ()
        self._turns: Turns | None = None
        self._waiting: list[Row | None] = []
        """Until it is known how many GPUs take turns."""
        self._headers: set[int] = set()
        """After how many of those rows a header came."""
        self._last_us: dict[tuple[str, str], tuple[int, int]] = {}
        """Each GPU's last time as the log has it, and as it was given out."""

    @abstractmethod
    def _cells(self, line: str) -> list[str] | None:
        """None for a header, which it takes up."""

    def read(self, line: str, is_whole: bool) -> list[Record]:
        if (cells := self._cells(line)) is None:
            self._headers.add(len(self._waiting))
            return []
        if any(column and column.name in _NAMES for column in self._columns):
            time_us, tags, values = self._row(cells, line, is_whole)
            return [self._record(time_us, self._identify(tags, values), values)]
        try:
            self._waiting.append(self._row(cells, line, is_whole))
        except BadRecord:
            self._waiting.append(None)  # it has had its turn
            raise
        return self.finish() if self._turns or len(self._waiting) >= _ROWS_TO_JUDGE else []

    def finish(self) -> list[Record]:
        if not self._waiting:
            return []
        rows, headers, records = self._waiting, self._headers, []
        self._waiting, self._headers = [], set()
        if not self._turns:
            self._turns = Turns([row for row in rows if row], sorted(headers), self._hints)
        for place, row in enumerate(rows):
            index = self._turns.next(row and row[0], follows_a_header=place in headers)
            if row:
                records.append(self._record(row[0], row[1] | {"index": str(index)}, row[2]))
        return records

    def _identify(self, tags: dict[str, str], values: dict[str, Value]) -> dict[str, str]:
        """A GPU that is lost cannot say who it is, but it keeps its index and its place."""
        names, known = {name: tags[name] for name in (*_NAMES, "host") if name in tags}, self._gpus
        if all(one.name in tags for one in self._columns if one and one.name in _NAMES):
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
            raise BadRecord("it does not say which GPU it is of")
        known[key], self._last_gpu = None, key
        return tags | dict(key)

    def _take_up(self, headings: list[str], columns: list[Column | None]) -> None:
        if columns != self._columns and all(
            not one or one.name not in (TIME, CLOCK) for one in columns
        ):
            self._require_interval()
        self._columns = columns
        pairs = zip(headings, columns, strict=True)
        if unknown := [name for name, one in pairs if name and not one and name not in self._named]:
            self._named.update(unknown)
            more = f" and {len(unknown) - _MOST_NAMED} more" * (len(unknown) > _MOST_NAMED)
            names = ", ".join(shorten(name, 60) for name in unknown[:_MOST_NAMED])
            self._hints.warn(f"these columns are not read: {names}{more}")

    def _require_interval(self) -> None:
        if not self._hints.interval:
            raise Unusable("it has no timestamp column; give the `interval` at which it was taken")

    def _row(self, cells: list[str], line: str, is_whole: bool) -> Row:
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
            if not column or (smi_columns.is_missing(cell) and column.name != TIME):
                continue
            if column.name in TAGS or column.name in (TIME, DATE, CLOCK):
                texts[column.name] = cell
            elif smi_columns.is_a_remark(column, cell):
                if column.name not in self._named:
                    self._named.add(column.name)
                    self._hints.warn(f"{column.name}: {shorten(cell, 40)!r} is taken as missing")
            elif column.name not in values or column.name == "up":
                values[column.name] = smi_columns.value_of(column, cell)
        is_lost = smi_columns.is_unreadable(line, values)
        date, when = texts.pop(DATE, None), texts.pop(TIME, None)
        if clock := texts.pop(CLOCK, None):
            when = f"{date} {clock}" if date else self._dated(clock)
        if pci := texts.get("pci"):
            if not _PCI.fullmatch(pci):
                raise BadRecord(f"{shorten(pci, 40)!r} is not a PCI address")
            texts["pci"] = pci_address(pci)
        if not texts.get("index", "0").isdecimal():
            raise BadRecord(f"{shorten(texts['index'], 40)!r} is not a GPU's index")
        return (
            None if when is None else self._times.parse(when),
            texts,
            {"up": 0} if is_lost else values,
        )

    def _dated(self, clock: str) -> str:
        raise BadRecord("it has no date")

    def _record(self, time_us: int | None, own: dict[str, str], values: dict[str, Value]) -> Record:
        name = own.get("id") or own.get("pci") or own["index"]
        tags = {"host": self._hints.host, "entity": "gpu", "id": name, "vendor": "nvidia"} | own
        stated_us, given_us = self._last_us.get(key := (tags["host"], name), (None, 0))
        if time_us is None:
            step_us = microseconds(self._hints.interval or 1)
            time_us = self._hints.start_us if stated_us is None else stated_us + step_us
        self._last_us[key] = time_us, given_us + 1 if time_us == stated_us else time_us
        return Record("sample", self._last_us[key][1], tags, values)


class Query(_Log):
    def __init__(self, hints: Hints, first_line: str) -> None:
        super().__init__(hints)
        self._delimiter = delimiter_of(first_line)
        if hints.columns and not is_query_header(first_line):
            self._take_up(list(hints.columns), list(map(smi_columns.find, hints.columns)))

    def _cells(self, line: str) -> list[str] | None:
        cells = cells_of(line, self._delimiter)
        # A row has digits, which few headings have, so most lines are spared the search.
        if (cells[0][:1].isdigit() and self._columns) or not is_query_header(line):
            return cells
        cells = cells_of(line.lstrip("# "), self._delimiter)
        self._take_up(cells, list(map(smi_columns.find, cells)))
        return None


class Dmon(_Log):
    _day = 0
    _last_clock = ""

    def _cells(self, line: str) -> list[str] | None:
        cells = re.findall(r"[^\s,;#]+", line.lower())
        if is_dmon_header(line):
            self._take_up(cells, list(map(smi_columns.DMON.get, cells)))
            return None
        return None if line.startswith("#") or "idx" in cells else cells

    def _require_interval(self) -> None:
        if not self._hints.interval and not self._columns:
            self._hints.warn("it has no times; taking dmon's usual 1s as the `interval`")

    def _dated(self, clock: str) -> str:
        """With `-o T` alone, the days count from that of `start`."""
        self._day += clock.zfill(8) < self._last_clock
        self._last_clock = clock.zfill(8)
        day = max(self._hints.start_us // 10**6, 86400) + self._day * 86400
        return f"{datetime.fromtimestamp(day, self._hints.zone):%Y-%m-%d} {clock}"


def is_query_header(line: str) -> bool:
    cells = [cell for cell in cells_of(line.lstrip("# "), delimiter_of(line)) if cell]
    known = [column for cell in cells if (column := smi_columns.find(cell))]
    has_values = any(column.name not in TAGS for column in known)
    is_no_title = len(known) > 1 or len(known) == len(cells) or TIME in (one.name for one in known)
    return has_values and is_no_title and not any(cell[0].isdigit() for cell in cells)


def is_dmon_header(line: str) -> bool:
    words = re.findall(r"[^\s,;#]+", line.lower())
    own = smi_columns.DMON.keys() - {"gpu", "date", "time", "temp"}
    return "gpu" in words[:3] and words[0] in ("gpu", "date", "time") and not own.isdisjoint(words)


def is_row(line: str) -> bool:
    """Of numbers, as opposed to a title."""
    cells = [cell for cell in cells_of(line, delimiter_of(line)) if cell]
    numbers = sum(cell[0].isdigit() or smi_columns.is_missing(cell) for cell in cells)
    return bool(numbers) and numbers >= len(cells) / 2
