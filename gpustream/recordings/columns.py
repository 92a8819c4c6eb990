"""Describes what a column of a log holds, and converts its cells to values."""

import re
from fractions import Fraction
from typing import NamedTuple

from gpustream.fields import lookup
from gpustream.formats.jsonl import BadRecord
from gpustream.records import Value
from gpustream.wording import shorten

TIME, DATE, CLOCK = "time", "date", "clock"
TAGS = ("host", "index", "id", "model", "pci", "serial")


class Column(NamedTuple):
    """This says which field, tag or part of the time a column holds, and in what unit."""

    name: str
    """This is a field's name, one of TAGS, or TIME, DATE or CLOCK."""
    unit: str = ""
    """This unit, in lower case, may follow the number in a cell."""
    size: Fraction = Fraction(1)
    """A cell's number is multiplied by this to give the field's unit."""

    @property
    def is_reading(self) -> bool:
        """This is true if the column holds a field's value, and not a tag or a time."""
        return self.name not in (*TAGS, TIME, DATE, CLOCK)


_SPELLINGS = {"mib": "MiB", "mhz": "MHz", "us": "us"}
_MISSING = re.compile(
    r"|-+|\[.*\]|#?n/?a|nan|none|null|err!?|not (supported|available)|unknown error|#\w+[!?]"
    r"|insufficient permissions|no permission",
    re.I,
)
_LOST = re.compile(r"gpu is lost|gpu requires reset", re.I)
_FAILING = re.compile(r"unknown error|err!", re.I)
_NUMBER = re.compile(r"([-+]?[0-9][0-9.,'\s]{0,30}(?:e[-+]?[0-9]{1,2})?)\s*°?([a-z%]*)", re.ASCII)
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([.,][0-9]{3})+")
_WORDS = {"yes": 1, "no": 0, "enabled": 1, "disabled": 0} | {f"p{n}": n for n in range(16)}
_COMPUTE_MODES = {"default": 0, "prohibited": 1, "exclusive_process": 2}


def _words_of(column: Column) -> dict[str, int]:
    """Return the words that stand for numbers in this column, such as `Enabled`."""
    return _COMPUTE_MODES if column.name == "compute_mode" else _WORDS


def is_missing(cell: str) -> bool:
    """Return whether the cell is one of the many ways to write that there is no value."""
    return bool(_MISSING.fullmatch(cell))


def is_a_remark(column: Column, cell: str) -> bool:
    """Return whether the cell has unknown words where a number belongs."""
    is_words = cell[0].isalpha() and cell.lower() not in _words_of(column)
    return is_words and lookup.value_type(column.name) is not str


def is_unreadable(line: str, values: dict[str, Value]) -> bool:
    """Return whether a row shows that the GPU is lost or failing, so that `up` should be 0.

    The driver may still remember a lost GPU's memory and clocks, so integers do not prove that it
    works. One error is not enough either, since a single sensor can fail.
    """
    kinds = [type(value) for name, value in values.items() if name != "up"]
    is_failing = int not in kinds and len(_FAILING.findall(line)) > 1
    return float not in kinds and (is_failing or bool(_LOST.search(line)))


def value_of(column: Column, cell: str) -> Value:
    """Convert a cell to its field's type and unit, or raise BadRecord.

    The number may have a unit after it, a decimal comma, or marks between its thousands.
    """
    kind = lookup.value_type(column.name)
    if kind is str:
        return cell
    text = cell.lower().replace("\xa0", " ").replace("\u202f", " ").replace("°", "")
    words = _words_of(column)
    if kind is int and (text in words or re.fullmatch(r"0x[0-9a-f]{1,16}", text)):
        return words[text] if text in words else int(text, 16)
    found = _NUMBER.fullmatch(text)
    if not found or found[2] not in ("", column.unit):
        unit = f" in {_SPELLINGS.get(column.unit, column.unit.upper())}" if column.unit else ""
        raise BadRecord(f"{column.name}: expected a number{unit}, not {shorten(cell, 40)!r}")
    digits = re.sub(r"['\s]", "", found[1])
    # nvidia-smi writes these as whole numbers, so a mark before three digits separates thousands.
    if (kind is int or column.unit == "us") and _GROUPED.fullmatch(digits):
        digits = re.sub(r"[.,]", "", digits)
    whole, mark, fraction = digits.replace(",", ".").rpartition(".")
    try:
        number = (
            Fraction(whole.replace(".", "") + mark + fraction)
            if mark or "e" in digits
            else int(digits)
        )
    except ValueError:
        raise BadRecord(f"{column.name}: {shorten(cell, 40)!r} is not a number") from None
    exact = number if column.size == 1 else number * column.size
    is_bad_percentage = column.name.endswith("util_percent") and not 0 <= exact <= 100
    if is_bad_percentage or (kind is int and not 0 <= exact < 2**64):
        raise BadRecord(f"{column.name}: {shorten(cell, 40)!r} is out of range")
    return round(exact) if kind is int else float(exact)
