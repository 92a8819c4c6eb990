"""Implements `gpustream export`, which writes a CSV file for each host and GPU.

A file has a column for each field, and the fields are known only when all samples have been read.
So each device's rows wait in a scratch file, as JSON lines, and memory does not grow with them.
"""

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
from gpustream.cli.history import HistoryQuery
from gpustream.errors import GpustreamError, UnknownName, describe
from gpustream.fields import lookup
from gpustream.formats.csv import cell, time_text
from gpustream.formats.text import part_name
from gpustream.records import Record, Series, Value
from gpustream.wording import counted, printable

_MOST_BUFFERED_BYTES = 4 << 20
_MOST_COLUMNS = 2000

_Row = tuple[int, dict[str, Value]]


@dataclass
class _DeviceTable:
    """This collects the rows and the columns of one device's CSV file."""

    name: str
    scratch_file: Path
    columns: dict[str, None] = field(default_factory=dict)
    buffer: bytearray = field(default_factory=bytearray)
    last_us: int = 0
    is_in_order: bool = True

    def flush(self) -> None:
        """Append the buffered rows to the scratch file."""
        with self.scratch_file.open("ab") as file:
            file.write(self.buffer)
        self.buffer = bytearray()

    def rows(self) -> Iterator[_Row]:
        """Yield the rows in order of time, merging the samples that have the same time."""
        decode = msgspec.json.Decoder(_Row).decode
        last = None
        with self.scratch_file.open("rb") as file:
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
        """Yield the lines in order of time. Lines with the same time keep their order.

        SQLite does the sorting on disk, so that a long recording does not have to fit in memory.
        """
        timed = ((int(line[1 : line.index(b",")]), place, line) for place, line in enumerate(lines))
        with closing(sqlite3.connect(self.scratch_file.with_suffix(".db"))) as db:
            db.execute("CREATE TABLE rows (time, place, line, UNIQUE (time, place))")
            db.executemany("INSERT INTO rows VALUES (?, ?, ?)", timed)
            yield from (
                line for (line,) in db.execute("SELECT line FROM rows ORDER BY time, place")
            )

    def save(self, path: Path) -> int:
        """Write the CSV file, replacing any old one in one step, and return its number of rows."""
        draft = self.scratch_file.with_suffix(".csv")
        count = 0
        with draft.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["time", *map(cell, self.columns)])
            for time_us, values in self.rows():
                writer.writerow(
                    [time_text(time_us), *(cell(values.get(name, "")) for name in self.columns)]
                )
                count += 1
        self.scratch_file.unlink()
        # If `path` is a symbolic link, this replaces it and does not follow it.
        draft.replace(path)
        return count


class _DeviceTables:
    """This sorts samples into a table for each device, and limits how much they buffer in all."""

    def __init__(self, scratch: Path, fields: tuple[str, ...] | None) -> None:
        self.by_series: dict[Series, _DeviceTable] = {}
        self._scratch = scratch
        self._fields = {"up", *fields} if fields else None
        self._names: set[str] = set()
        self._buffered = 0

    def add(self, sample: Record) -> None:
        """Add a sample to its device's table, keeping only the chosen fields."""
        if not (table := self.by_series.get(sample.series)):
            scratch_file = self._scratch / str(len(self.by_series))
            table = self.by_series[sample.series] = _DeviceTable(
                self._file_name(sample.tags), scratch_file
            )
        values = sample.values
        if self._fields:
            values = {name: value for name, value in values.items() if name in self._fields}
        if not values.keys() <= table.columns.keys():
            table.columns.update(dict.fromkeys(values))
            if len(table.columns) > _MOST_COLUMNS:
                raise GpustreamError(
                    f"a GPU has over {_MOST_COLUMNS:,} fields; choose with --field"
                )
        table.is_in_order &= sample.time_us >= table.last_us
        table.last_us = sample.time_us
        line = msgspec.json.encode((sample.time_us, values)) + b"\n"
        table.buffer += line
        self._buffered += len(line)
        if self._buffered > _MOST_BUFFERED_BYTES:
            self.flush()

    def flush(self) -> None:
        """Append every table's buffered rows to its scratch file."""
        self._buffered = 0
        for table in self.by_series.values():
            if table.buffer:
                table.flush()

    def _file_name(self, tags: dict[str, str]) -> str:
        """Choose a name for a device's file that is unique even if case is ignored."""
        device = (
            part_name(tags).replace("/", ".") if "parent" in tags else tags.get("index", tags["id"])
        )
        stem = name = f"{places.file_name(tags['host']).lstrip('-')}_gpu{places.file_name(device)}"
        number = 1
        while name.lower() in self._names:  # Two GPUs share an index if one replaced the other.
            number += 1
            name = f"{stem}-{number}"
        self._names.add(name.lower())
        return f"{name}.csv"


def write(history: HistoryQuery, names: tuple[str, ...], folder: Path) -> None:
    """Export the chosen samples into `folder`. `names` are the fields and sets of `--field`."""
    try:
        # Transforms add fields, such as rates, that are not in the catalog.
        added = tuple(name for name in names if lookup.value_type(name) and not lookup.find(name))
        fields = (
            *lookup.expand([name for name in names if name not in added], str),
            *added,
        ) or None
    except UnknownName as error:
        raise click.BadParameter(str(error), param_hint="--field") from None
    # Turn SIGTERM into an exception, so that the scratch folder is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
            tables = _DeviceTables(Path(scratch), fields)
            history.read(None if added else fields, tables.add)
            tables.flush()
            if fields and all(
                table.columns.keys() <= {"up"} for table in tables.by_series.values()
            ):
                raise GpustreamError(f"no sample has {' or '.join(names)}")
            for table in tables.by_series.values():
                path = folder / table.name
                if history.file and path.exists() and path.resolve() == history.file.resolve():
                    raise GpustreamError(f"{path} is the file that was read; choose another --out")
                click.echo(printable(f"{path}: {counted(table.save(path), 'row')}"))
    except (OSError, sqlite3.Error) as error:
        raise GpustreamError(describe(error)) from None
    history.require_nothing_lost()
