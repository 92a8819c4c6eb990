"""Reads the names of the months, in the languages that logs are written in.

months.csv holds the full and short names of 44 locales of the GNU C Library, in lower case and
without full stops. A name that means different months in two of them is left out, so its lines get
no date rather than a wrong one.
"""

import csv
import re
from functools import cache
from pathlib import Path

_NUMBERED = re.compile(r"(?:Thg )?([0-9]{1,2}) ?[月월]?")


def month_number(name: str) -> int | None:
    """Return 1 to 12 for a month's name or number, and None for any other word."""
    if numbered := _NUMBERED.fullmatch(name):
        return int(numbered[1]) if 1 <= int(numbered[1]) <= 12 else None
    return _numbers_by_name().get(name.casefold().replace(".", ""))


@cache
def _numbers_by_name() -> dict[str, int]:
    with Path(__file__).with_name("months.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return {name: int(row["month"]) for row in rows for name in row["names"].split()}
