"""Reads a recording from a file, however it was saved: compressed, with a BOM, in UTF-16."""

import io
import logging
import os
import select
from pathlib import Path
from typing import Any

from gpustream.errors import GpustreamError, describe
from gpustream.files import UNREADABLE, encoding_of, unpacked
from gpustream.formats.jsonl import BadRecord
from gpustream.recordings.detect import JsonLines, detect, is_headless, why_no_table
from gpustream.recordings.table import Hints, Table, Unusable
from gpustream.records import Record, Series
from gpustream.wording import counted

logger = logging.getLogger(__name__)

LONGEST_LINE = 1 << 20
_BATCH_CHARACTERS = 1 << 18
_BATCH_RECORDS = 1000
_BAD_LINES_NAMED = 20
_MOST_TITLES = 100
_MOST_ODD_TITLES = 10
_MOST_QUIET_TITLES = 5
_MOST_SERIES = 100_000
_FORMATS = (
    "gpustream's JSON lines or CSV, nor a log of `nvidia-smi --query-gpu`, `nvidia-smi dmon`, "
    "`dcgmi dmon`, `amd-smi monitor` or `amd-smi metric --csv`"
)


class Recording:
    """Every call blocks."""

    def __init__(self, path: Path, hints: Hints) -> None:
        self.path = path
        self.lines = self.good = self.bad = self._backward = 0
        self.lost = 0
        """The bad lines that held a record. A title, a driver's message and the last line of a file
        that is still being written are skipped too, but nothing is lost with them."""
        self._hints = hints._replace(warn=lambda text: logger.warning("%s: %s", path, text))
        self._table: Table | None = None
        self._titles: list[int] = []
        self._has_json_in_titles = False
        self._rows = 0
        """Those of the titles that look like rows."""
        self._other_output: str | None = None
        """What one of the titles shows the file to be, should no table follow."""
        self._first_fault = ""
        self._newest: dict[Series, int] = {}
        self._file = path.open("rb")
        self._is_pipe = not self._file.seekable()
        self._text: io.TextIOWrapper | None = None
        self._damage: GpustreamError | None = None

    def read(self) -> list[Record]:
        """Some more records; none at the end."""
        records: list[Record] = []
        characters = 0
        try:
            while not self._damage and (line := self._next_line()):
                characters += len(line)
                records += self._decode(line)
                is_enough = characters > _BATCH_CHARACTERS or len(records) >= _BATCH_RECORDS
                if records and (is_enough or self._may_wait()):
                    return records
        except (*UNREADABLE, UnicodeError) as error:
            where = f"{self.path} cannot be read past line {self.lines}"
            self._damage = GpustreamError(f"{where}: {describe(error)}")
        except Unusable as error:
            self._damage = GpustreamError(f"{self.path}: line {self.lines}: {error}")
        records += self._counted(self._table.finish() if self._table else [])
        if not records:
            self._conclude()
        return records

    def progress(self) -> float | None:
        if self._is_pipe or self._file.closed:
            return None
        number = self._file.fileno()
        return os.lseek(number, 0, os.SEEK_CUR) / (os.fstat(number).st_size or 1)

    def close(self) -> None:
        if self.bad:
            skipped = counted(self.bad, "bad line")
            logger.warning("%s: skipped %s of %s", self.path, skipped, f"{self.lines:,}")
        if self._backward:
            logger.warning(
                "%s: %s came after newer ones, which a pipeline's transforms would ignore; "
                "for those, join files oldest first",
                self.path,
                counted(self._backward, "sample"),
            )
        if not self._is_pipe:  # closing one would wait for the thread that is blocked reading it
            self._file.close()

    def _conclude(self) -> None:
        if self._damage:
            raise self._damage
        if self.good:
            return
        if self._titles and not self._table:
            raise self._unknown()
        if isinstance(self._table, JsonLines):
            raise GpustreamError(
                f"{self.path} holds none of gpustream's JSON lines "
                "(one whole record on each, as `format: json` and `jq -c` write them)"
            )
        if self.bad:
            raise GpustreamError(f"{self.path} has no line that can be read: {self._first_fault}")
        logger.warning("%s is empty", self.path)

    def _unknown(self) -> GpustreamError:
        if self._other_output:
            return GpustreamError(f"{self.path} is {self._other_output}")
        if self._rows < len(self._titles) / 2:
            return GpustreamError(f"{self.path} is not {_FORMATS}")
        lack = "no header" if self._rows == len(self._titles) else "no header that gpustream knows"
        return GpustreamError(
            f"{self.path} has {lack}; give its `columns` by nvidia-smi's or amd-smi's names, "
            "such as timestamp,utilization.gpu,memory.used"
        )

    def _may_wait(self) -> bool:
        return self._is_pipe and not select.select([self._file], [], [], 0)[0]

    def _next_line(self) -> str:
        if self._text is None:
            stream: Any = unpacked(self._file, self._file.peek(8))
            self._text = io.TextIOWrapper(stream, encoding_of(stream.peek(2)), "surrogateescape")
        line = rest = self._text.readline(LONGEST_LINE + 1)
        while len(rest) > LONGEST_LINE and not rest.endswith("\n"):
            rest = self._text.readline(LONGEST_LINE + 1)
        self.lines += bool(line)
        return line

    def _decode(self, line: str) -> list[Record]:
        if len(line) > LONGEST_LINE:
            why = f"the line is longer than {LONGEST_LINE:,} characters"
            self._skip(self.lines, why, is_loss=True)
            return []
        # A BOM can be on any line of files that were joined, and NULs follow a truncation.
        text = line.strip(" \r\n").lstrip("\ufeff\0")
        if not text.strip(' \t,;"\x1a'):
            return []
        try:
            if not (table := self._table or self._choose(text)):
                return []
            if not (text.isascii() or isinstance(table, JsonLines)):  # a title in a code page
                text = text.encode(errors="surrogateescape").decode(errors="replace")
            return self._counted(table.read(text, line.endswith("\n")))
        except BadRecord as error:
            is_message = self._table is not None and self._table.is_message(text)
            self._skip(self.lines, str(error), is_loss=line.endswith("\n") and not is_message)
            return []

    def _choose(self, line: str) -> Table | None:
        self._table = detect(line.strip(), self._hints)
        if not self._table:
            self._titles.append(self.lines)
            self._other_output = self._other_output or why_no_table(line.strip())
            self._rows += is_headless(line)
            self._has_json_in_titles |= "}" in line or '":' in line
            if len(self._titles) > _MOST_TITLES or self._rows > _MOST_ODD_TITLES:
                raise self._unknown()
        # JSON lines have no title, but nohup or a shell may have put one line of its own first.
        is_loss = len(self._titles) > 1 or self._has_json_in_titles
        for number in self._titles if isinstance(self._table, JsonLines) else ():
            self._skip(number, "it is not a record", is_loss)
        if self._table and len(self._titles) > _MOST_QUIET_TITLES and not self.bad:
            self._hints.warn(f"the {len(self._titles)} lines before its header are left out")
        return self._table

    def _skip(self, number: int, why: str, is_loss: bool) -> None:
        self.bad += 1
        self.lost += is_loss
        self._first_fault = self._first_fault or why
        is_hopeless = not self.good and why == self._first_fault and self.bad > 3
        if self.bad <= _BAD_LINES_NAMED and not is_hopeless:
            logger.warning("%s: line %d skipped: %s", self.path, number, why)

    def _counted(self, records: list[Record]) -> list[Record]:
        self.good += len(records)
        if len(self._newest) > _MOST_SERIES:  # processes come and go without end
            self._newest.clear()
        for record in records:
            if record.kind != "sample":
                continue
            if record.time_us >= self._newest.get(series := record.series, 0):
                self._newest[series] = record.time_us
                continue
            self._backward += 1
            if self._backward == 1:
                logger.warning("%s: line %d goes back in time", self.path, self.lines)
        return records
