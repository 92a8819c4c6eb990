"""Reads gpustream's own CSV, which has one value in each row."""

import re

import msgspec

from gpustream.fields.lookup import value_type
from gpustream.formats import jsonl
from gpustream.formats.csv import COLUMNS, TAG_COLUMNS
from gpustream.formats.jsonl import BadRecord
from gpustream.recordings.table import Hints, Table, cells_of, delimiter_of
from gpustream.recordings.times import Times
from gpustream.records import VALUE_TYPES, Record, Value
from gpustream.wording import shorten

# The encoder puts an apostrophe before text that a spreadsheet would run as a formula.
_FORMULA_GUARD = re.compile(r"'(?=\s*[=+@-])")
_NUMBER = re.compile(r"-?[0-9]{1,20}([.,][0-9]{1,30})?(e[-+]?[0-9]{1,3})?", re.I)


def is_gpustream_header(line: str) -> bool:
    """Return whether the line has all the headings of gpustream's CSV, in any order."""
    return set(cells_of(line.lower(), delimiter_of(line))).issuperset(COLUMNS)


class GpustreamCsv(Table):
    """This joins successive rows that have the same time, kind and tags into one record."""

    def __init__(self, hints: Hints) -> None:
        self._delimiter = ","
        self._times = Times(hints.zone)
        self._places: list[int] = []
        self._current: tuple[list[str], Record] | None = None
        """This has the cells that the current record's rows share, and that record so far."""

    def read(self, line: str, is_whole: bool) -> list[Record]:
        cells = cells_of(line, self._delimiter) if self._places else [""]
        if not cells[0][:1].isdigit() and is_gpustream_header(line):
            self._delimiter = delimiter_of(line)  # Joined files need not agree on it.
            self._places = list(map(cells_of(line.lower(), self._delimiter).index, COLUMNS))
            return []
        if len(cells) <= max(self._places):
            raise BadRecord(f"it has {len(cells)} cells for {len(COLUMNS)} columns")
        time, kind, *tag_cells, name, text, others = (cells[place] for place in self._places)
        common, name = [time, kind, *tag_cells, others], _text(name)
        value = _value(text, (value_type if kind == "sample" else VALUE_TYPES.get)(name))
        if self._current and self._current[0] == common:
            record = self._current[1]
            record.values.update(jsonl.checked(record.with_values({name: value})).values)
            return []
        try:
            tags = msgspec.json.decode(others, type=dict[str, str])
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise BadRecord(f"its tags: {error}") from None
        tags = {
            tag: _text(cell) for tag, cell in zip(TAG_COLUMNS, tag_cells, strict=True) if cell
        } | tags
        record = jsonl.checked(Record(kind, self._times.parse(time), tags, {name: value}))  # type: ignore[arg-type]
        finished, self._current = self.finish(), (common, record)
        return finished

    def finish(self) -> list[Record]:
        last, self._current = self._current, None
        return [last[1]] if last else []


def _text(cell: str) -> str:
    """Return a cell's text without the apostrophe that guards it from spreadsheets."""
    return cell[1:] if _FORMULA_GUARD.match(cell) else cell


def _value(cell: str, kind: type[Value] | None) -> Value:
    """Convert a cell to a value. `kind` is the value's declared type, if it has one."""
    if kind is str or not (found := _NUMBER.fullmatch(cell)):
        return _text(cell)
    if kind is int and found[2]:
        raise BadRecord(
            f"{shorten(cell, 40)!r} has been rounded, as a spreadsheet does to long numbers"
        )
    return float(cell.replace(",", ".")) if found[1] or found[2] else int(cell)
