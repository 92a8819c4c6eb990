"""Encodes records as CSV, with one value in each row, so that the columns never change."""

import csv
import io
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta

import msgspec

from gpustream.records import Record, Value
from gpustream.wording import printable, printable_json

TAG_COLUMNS = ("host", "entity", "id", "index")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

COLUMNS = ("time", "kind", *TAG_COLUMNS, "field", "value", "tags")
HEADER = ",".join(COLUMNS).encode() + b"\n"


def encode_lines(records: Sequence[Record]) -> bytes:
    """Return a row for each value of each record, without the header."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    for record in records:
        time = time_text(record.time_us)
        others = dict(record.tags)
        start = [time, record.kind, *(cell(others.pop(tag, "")) for tag in TAG_COLUMNS)]
        tags = printable_json(msgspec.json.encode(others)).decode()
        writer.writerows(
            [*start, cell(name), cell(value), tags] for name, value in record.values.items()
        )
    return output.getvalue().encode()


def encode_table(heading: Sequence[str], rows: Iterable[Iterable[Value]]) -> bytes:
    """Return any table as CSV that is safe to open in a spreadsheet."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerows([heading, *(map(cell, row) for row in rows)])
    return output.getvalue().encode()


def time_text(time_us: int) -> str:
    """Return a time in ISO 8601 form, in UTC and with microseconds."""
    return (_EPOCH + timedelta(microseconds=time_us)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def cell(value: Value) -> Value:
    """Return the value in a form that is safe to open in a spreadsheet."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    # Without the apostrophe, a spreadsheet would run such text as a formula.
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
