"""`gpustream export`: a CSV file for each host and GPU, with a column for each field."""

import csv
import signal
import sqlite3
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import click
import msgspec

from gpustream import places
from gpustream.cli.history import History
from gpustream.errors import GpustreamError, UnknownName, describe
from gpustream.fields import lookup
from gpustream.formats.csv import cell, time_text
from gpustream.formats.text import part_name
from gpustream.records import Record, Series, Value
from gpustream.wording import counted, printable

_MOST_BUFFERED = 4 << 20
_MOST_COLUMNS = 2000

_Row = tuple[int, dict[str, Value]]


@dataclass
class _Sheet:
    """Its rows wait in a file of their own, since the columns are known only at the end."""

    name: str
    spool: Path
    columns: dict[str, None] = field(default_factory=dict)
    buffer: bytearray = field(default_factory=bytearray)
    last_us: int = 0
    is_in_order: bool = True

    def flush(self) -> None:
        with self.spool.open("ab") as file:
            file.write(self.buffer)
        self.buffer = bytearray()

    def rows(self) -> Iterator[_Row]:
        """Samples of one time are joined."""
        decode, last = msgspec.json.Decoder(_Row).decode, None
        with self.spool.open("rb") as file:
            for row in map(decode, file if self.is_in_order else self._sorted(file)):
                if last and last[0] == row[0]:
                    last[1].update(row[1])
                    continue
                if last:
                    yield last
                last = row
        if last:
            yield last

    def _sorted(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """On disk, so that memory stays flat. Those of one time keep their order."""
        timed = ((int(line[1 : line.index(b",")]), place, line) for place, line in enumerate(lines))
        with closing(sqlite3.connect(self.spool.with_suffix(".db"))) as db:
            db.execute("CREATE TABLE rows (time, place, line, UNIQUE (time, place))")
            db.executemany("INSERT INTO rows VALUES (?, ?, ?)", timed)
            yield from (
                line for (line,) in db.execute("SELECT line FROM rows ORDER BY time, place")
            )

    def save(self, path: Path) -> int:
        count, draft = 0, self.spool.with_suffix(".csv")
        with draft.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["time", *map(cell, self.columns)])
            for time_us, values in self.rows():
                writer.writerow(
                    [time_text(time_us), *(cell(values.get(n, "")) for n in self.columns)]
                )
                count += 1
        self.spool.unlink()
        draft.replace(path)  # which replaces a link, and does not follow it
        return count


class _Sheets:
    def __init__(self, scratch: Path, fields: tuple[str, ...] | None) -> None:
        self.by_series: dict[Series, _Sheet] = {}
        self._scratch, self._fields = scratch, fields and {"up", *fields}
        self._names: set[str] = set()
        self._buffered = 0

    def add(self, sample: Record) -> None:
        if not (sheet := self.by_series.get(sample.series)):
            spool = self._scratch / str(len(self.by_series))
            sheet = self.by_series[sample.series] = _Sheet(self._name(sample.tags), spool)
        values = sample.values
        if self._fields:
            values = {name: value for name, value in values.items() if name in self._fields}
        if not values.keys() <= sheet.columns.keys():
            sheet.columns.update(dict.fromkeys(values))
            if len(sheet.columns) > _MOST_COLUMNS:
                raise GpustreamError(
                    f"a GPU has over {_MOST_COLUMNS:,} fields; choose with --field"
                )
        sheet.is_in_order &= sample.time_us >= sheet.last_us
        sheet.last_us = sample.time_us
        sheet.buffer += (line := msgspec.json.encode((sample.time_us, values)) + b"\n")
        self._buffered += len(line)
        if self._buffered > _MOST_BUFFERED:
            self.flush()

    def flush(self) -> None:
        self._buffered = 0
        for sheet in (sheet for sheet in self.by_series.values() if sheet.buffer):
            sheet.flush()

    def _name(self, tags: dict[str, str]) -> str:
        own = (
            part_name(tags).replace("/", ".") if "parent" in tags else tags.get("index", tags["id"])
        )
        stem = name = f"{places.file_name(tags['host']).lstrip('-')}_gpu{places.file_name(own)}"
        number = 1
        while name.lower() in self._names:  # as when a GPU was replaced
            number += 1
            name = f"{stem}-{number}"
        self._names.add(name.lower())
        return f"{name}.csv"


def write(history: History, names: tuple[str, ...], folder: Path) -> None:
    try:
        added = tuple(name for name in names if lookup.value_type(name) and not lookup.find(name))
        fields = (*lookup.expand([n for n in names if n not in added], str), *added) or None
    except UnknownName as error:
        raise click.BadParameter(str(error), param_hint="--field") from None
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to tidy up first
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
            history.read(None if added else fields, (sheets := _Sheets(Path(scratch), fields)).add)
            sheets.flush()
            if fields and all(one.columns.keys() <= {"up"} for one in sheets.by_series.values()):
                raise GpustreamError(f"no sample has {' or '.join(names)}")
            for sheet in sheets.by_series.values():
                path = folder / sheet.name
                if history.file and path.exists() and path.resolve() == history.file.resolve():
                    raise GpustreamError(f"{path} is the file that was read; choose another --out")
                click.echo(printable(f"{path}: {counted(sheet.save(path), 'row')}"))
    except (OSError, sqlite3.Error) as error:
        raise GpustreamError(describe(error)) from None
    history.require_nothing_lost()
