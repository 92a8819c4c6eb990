"""The logs of `nvidia-smi --query-gpu=... --format=csv` and of `nvidia-smi dmon`."""

import re
from abc import abstractmethod
from datetime import datetime
from itertools import pairwise
from statistics import median

from gpustream.drivers.protocol import pci_address
from gpustream.formats.jsonl import BadRecord
from gpustream.formats.tables import smi_columns
from gpustream.formats.tables.smi_columns import CLOCK, DATE, TAGS, TIME, Column
from gpustream.formats.tables.table import Hints, Table, Unusable, cells_of, delimiter_of
from gpustream.formats.tables.times import Times
from gpustream.records import Record, Value
from gpustream.units import microseconds
from gpustream.wording import shorten

_MOST_NAMED = 12
_MOST_GPUS = 16
_ROWS_TO_JUDGE = 8 * _MOST_GPUS
_FINISHED_CELL = re.compile(r".*[A-Za-z%\]]|[0-9]+[.,][0-9]{2}")
_PCI = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", re.I)

_Row = tuple[int | None, dict[str, str], dict[str, Value]]


class _Log(Table):
    def __init__(self, hints: Hints) -> None:
        self._hints = hints
        self._columns: list[Column | None] = []
        self._named: set[str] = set()
        self._times = Times(hints.zone)
        self._gpu_count = hints.gpu_count
        self._waiting: list[_Row] = []
        """Until it is known how many GPUs take turns."""
        self._turn = 0
        self._last_us: dict[tuple[str, str], tuple[int, int]] = {}
        """Each GPU's last time as the log has it, and as it was given out."""

    @abstractmethod
    def _cells(self, line: str) -> list[str] | None:
        """None for a header, which it takes up."""

    def read(self, line: str, is_whole: bool) -> list[Record]:
        if (cells := self._cells(line)) is None:
            return []
        while len(cells) > len(self._columns) and not cells[-1]:
            cells.pop()
        if len(cells) != len(self._columns):
            cause = "it is cut off: it has" if not is_whole else "it has"
            raise BadRecord(f"{cause} {len(cells)} cells for {len(self._columns)} columns")
        if not is_whole and self._columns[-1] and not _FINISHED_CELL.fullmatch(cells[-1]):
            self._hints.warn(
                "the last line has no end, so its last cell may be cut off and is left out"
            )
            cells[-1] = ""
        row = self._row(cells, smi_columns.says_lost(line))
        if not row[1].keys().isdisjoint(("id", "pci", "index")):
            return [self._record(*row)]
        self._waiting.append(row)
        is_known = self._gpu_count or len(self._waiting) >= _ROWS_TO_JUDGE
        return self.finish() if is_known else []

    def finish(self) -> list[Record]:
        rows, self._waiting, records = self._waiting, [], []
        if rows and not self._gpu_count:
            self._gpu_count = _gpus_taking_turns(rows)
            if self._gpu_count > 1:
                self._hints.warn(
                    f"no column names the GPU, and the rows seem to be of {self._gpu_count} in turn"
                )
        for time_us, tags, values in rows:
            index, self._turn = self._turn % (self._gpu_count or 1), self._turn + 1
            records.append(self._record(time_us, tags | {"index": str(index)}, values))
        return records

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

    def _row(self, cells: list[str], is_lost: bool) -> _Row:
        texts: dict[str, str] = {}
        values: dict[str, Value] = {"up": 1}
        for column, cell in zip(self._columns, cells, strict=True):
            if not column or (smi_columns.is_missing(cell) and column.name != TIME):
                continue
            if column.name in TAGS or column.name in (TIME, DATE, CLOCK):
                texts[column.name] = cell
            elif column.name not in values or column.name == "up":
                values[column.name] = smi_columns.value_of(column, cell)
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
        self._day += clock < self._last_clock
        self._last_clock = clock
        day = max(self._hints.start_us // 10**6, 366 * 86400) + self._day * 86400
        return f"{datetime.fromtimestamp(day, self._hints.zone):%Y-%m-%d} {clock}"


def is_query_header(line: str) -> bool:
    cells = [cell for cell in cells_of(line.lstrip("# "), delimiter_of(line)) if cell]
    known = [column for cell in cells if (column := smi_columns.find(cell))]
    has_values = any(column.name not in TAGS for column in known)
    return has_values and not any(cell[0].isdigit() for cell in cells)


def is_dmon_header(line: str) -> bool:
    words = re.findall(r"[^\s,;#]+", line.lower())
    own = smi_columns.DMON.keys() - {"gpu", "date", "time", "temp"}
    return "gpu" in words[:3] and words[0] in ("gpu", "date", "time") and not own.isdisjoint(words)


def is_row(line: str) -> bool:
    """Of numbers, as opposed to a title."""
    cells = [cell for cell in cells_of(line, delimiter_of(line)) if cell]
    numbers = sum(cell[0].isdigit() or smi_columns.is_missing(cell) for cell in cells)
    return bool(numbers) and numbers >= len(cells) / 2


def _gpus_taking_turns(rows: list[_Row]) -> int:
    """By the `count` column, or else by rows that come in even bursts."""
    if isinstance(count := rows[0][2].get("node_gpus"), int) and count == 1:
        return 1
    times = [time_us for time_us, _, _ in rows if time_us is not None]
    gaps = [after - before for before, after in pairwise(times)]
    for count in range(2, min(_MOST_GPUS, len(gaps)) + 1):
        between = gaps[count - 1 :: count]
        within = [gap for place, gap in enumerate(gaps, start=1) if place % count]
        if min(between) > max(within) and median(between) > 5 * median(within):
            return count
    return 1
