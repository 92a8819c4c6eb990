"""Reads a recording from a file or a pipe, in batches of records.

The lines before the first one that shows the format are *titles*, such as a note that someone has
put above a table. From that line on, a `Table` for the format turns lines into records. A line
that it refuses is skipped, counted and logged with its number. Damage to the file itself ends the
reading, but only after every record before the damage has been returned.

`Recording.read` is all that a caller needs. For JSON lines, the `replay` source splits that in two:
it calls `fetch` from a thread, and `decode_fetched` on the event loop. Records that were made in
another thread would be in another core's cache, which makes every later step slower.
"""

import io
import logging
import os
import select
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path

from gpustream.compact import SharedTags, series_key
from gpustream.errors import GpustreamError, describe
from gpustream.files import BOM, UNREADABLE, is_utf16, open_text, replace_undecodable
from gpustream.formats.jsonl import BadRecord, UnknownKind
from gpustream.recordings.detect import detect, is_headless, why_no_table
from gpustream.recordings.json_lines import JsonLines
from gpustream.recordings.table import Hints, Table, Unusable
from gpustream.records import Record
from gpustream.wording import counted

logger = logging.getLogger(__name__)

LONGEST_LINE = 1 << 20
_BATCH_CHARACTERS = 1 << 18
_BATCH_RECORDS = 1000
# JSON lines are decoded so quickly that the fixed cost of each batch, and of each switch of
# threads, would show. So their batches are larger, and several are fetched at once.
_FETCHED_CHARACTERS, _BATCHES_FETCHED = 3 << 18, 4
# Lines are decoded together in groups this small, so that one event or bad line slows few others.
_LINES_ALIKE = 50
_READ_BYTES = 1 << 17
_BAD_LINES_NAMED = 20
# A file is refused once it has more titles than this, or more of them that look like rows.
_MOST_TITLES, _MOST_ROWS_IN_TITLES = 100, 10
_MOST_TITLES_WITHOUT_WARNING = 5
_MOST_SERIES = 100_000
_FORMATS = (
    "gpustream's JSON lines or CSV, nor a log of `nvidia-smi --query-gpu`, `nvidia-smi dmon`, "
    "`dcgmi dmon`, `amd-smi monitor` or `amd-smi metric --csv`"
)


class Recording:
    """This is an open recording. Async code must open, read and fetch from a thread."""

    def __init__(self, path: Path, hints: Hints) -> None:
        self.path = path
        self.lines = self.good = self.bad = 0
        """These count the lines read, the records found, and the lines skipped."""
        self.lost = 0
        """This counts the skipped lines that held a record. A title, a driver's message and the
        last line of a file that is still being written are skipped too, but nothing is lost."""
        self._hints = hints._replace(warn=lambda text: logger.warning("%s: %s", path, text))
        self._table: Table | None = None
        self._title_numbers: list[int] = []
        self._has_json_in_titles = False
        self._rows_in_titles = 0
        self._other_output: str | None = None
        """This names the tool's output that a title showed the file to be, if no table follows."""
        self._first_fault = ""
        self._newest_us: dict[str, int] = {}
        self._late_samples = 0
        self._file = path.open("rb")
        self._is_pipe = not self._file.seekable()
        self._text: io.TextIOWrapper | None = None
        self._has_ended = False
        self._fetch_error: Exception | None = None
        self._damage: GpustreamError | None = None

    def read(self) -> list[Record]:
        """Return the next batch of records, or an empty list at the end.

        Raise GpustreamError instead of ending if the file is damaged, or has nothing readable.
        """
        records: list[Record] = []
        try:
            if not self._damage and self._read_into(records):
                assert self._table
                self._table.end_batch(records[-1].time_us)
                return records
        except (*UNREADABLE, UnicodeError) as error:
            where = f"{self.path} cannot be read past line {self.lines}"
            self._damage = GpustreamError(f"{where}: {describe(error)}")
        except Unusable as error:
            self._damage = GpustreamError(f"{self.path}: line {self.lines}: {error}")
        if self._table:
            records += self._counted(self._table.finish())
        if not records:
            self._check_at_end()
        return records

    @property
    def can_fetch(self) -> bool:
        """This is true while `fetch` and `decode_fetched` can be used in place of `read`."""
        return isinstance(self._table, JsonLines) and not (self._fetch_error or self._has_ended)

    def fetch(self) -> list[list[str]]:
        """Return the undecoded lines of the next few batches, for `decode_fetched`.

        Once `can_fetch` is false, and these lines have been decoded, `read` must be called again.
        It reports the end of the file, or the damage that stopped this method.
        """
        batches: list[list[str]] = []
        try:
            for _ in range(_BATCHES_FETCHED):
                lines: list[str] = []
                batches.append(lines)
                characters = 0
                while characters <= _FETCHED_CHARACTERS and len(lines) < _BATCH_RECORDS:
                    if not (line := self._read_line()):
                        return batches
                    lines.append(line)
                    characters += len(line)
                    if self._is_pipe and self._would_block():
                        return batches
        except (*UNREADABLE, UnicodeError) as error:
            self._fetch_error = error
        return batches

    def decode_fetched(self, lines: list[str]) -> list[Record]:
        """Return the records on one batch of lines from `fetch`. This does no I/O."""
        table = self._table
        assert isinstance(table, JsonLines)
        records: list[Record] = []
        for at in range(0, len(lines), _LINES_ALIKE):
            group, first_number = lines[at : at + _LINES_ALIKE], self.lines + 1
            if max(map(len, group)) <= LONGEST_LINE and (samples := table.read_alike(group)):
                self._count(samples, range(first_number, first_number + len(group)))
                self.lines += len(group)
                records += samples
                continue
            for line in group:
                self.lines += 1
                records += self._counted(self._decode(line))
        if records:
            table.end_batch(records[-1].time_us)
        return records

    def progress(self) -> float | None:
        """Return the share of the file that has been read, or None if its size is unknown."""
        if self._is_pipe or self._file.closed:
            return None
        number = self._file.fileno()
        return os.lseek(number, 0, os.SEEK_CUR) / (os.fstat(number).st_size or 1)

    def close(self) -> None:
        """Log how many lines were skipped or out of order, and close the file."""
        if self.bad:
            skipped = counted(self.bad, "bad line")
            logger.warning("%s: skipped %s of %s", self.path, skipped, f"{self.lines:,}")
        if self._late_samples:
            logger.warning(
                "%s: %s came after newer ones, and a pipeline's transforms ignore such samples; "
                "if you joined several files, put the oldest first",
                self.path,
                counted(self._late_samples, "sample"),
            )
        # Closing a pipe would wait for the thread that is blocked in reading it.
        if not self._is_pipe:
            self._file.close()

    def _read_into(self, records: list[Record]) -> bool:
        """Append a batch of records to the list. Return False if the file has ended."""
        if self._fetch_error:
            raise self._fetch_error
        characters = 0
        while not self._has_ended and (line := self._read_line()):
            self.lines += 1
            characters += len(line)
            records += self._counted(self._decode(line))
            is_enough = characters > _BATCH_CHARACTERS or len(records) >= _BATCH_RECORDS
            if records and (is_enough or (self._is_pipe and self._would_block())):
                return True
        return False

    def _read_line(self) -> str:
        """Return the next line, or "" at the end. Only the start of an overlong line is kept."""
        text = self._text or self._open_text()
        line = piece = text.readline(LONGEST_LINE + 1)
        while len(piece) > LONGEST_LINE and not piece.endswith("\n"):
            piece = text.readline(LONGEST_LINE + 1)
        if not line:
            self._has_ended = True
        return line

    def _open_text(self) -> io.TextIOWrapper:
        text = self._text = open_text(self._file)
        # Each read is a system call that hands the interpreter to another thread, so a plain file
        # is read in large pieces. Damage to an archive or to UTF-16 would lose a whole such piece.
        if text.buffer is self._file and not self._is_pipe and not is_utf16(self._file.peek(4)):
            text._CHUNK_SIZE = _READ_BYTES  # type: ignore[attr-defined]
        return text

    def _would_block(self) -> bool:
        return not select.select([self._file], [], [], 0)[0]

    def _decode(self, line: str) -> list[Record]:
        """Clean a line and return the records that it completes. Skip the line if it is bad."""
        if len(line) > LONGEST_LINE:
            why = f"the line is longer than {LONGEST_LINE:,} characters"
            self._skip(self.lines, why, is_loss=True)
            return []
        # Files that were joined can have a BOM on any line, and NULs follow a truncation.
        text = line.strip(" \r\n").lstrip(BOM + "\0")
        if not text.strip(' \t,;"\x1a'):
            return []
        is_whole = line.endswith("\n")
        try:
            if not (table := self._table or self._choose_table(text)):
                return []
            # A table's titles and units may be in a code page, but JSON must be UTF-8.
            if not (text.isascii() or isinstance(table, JsonLines)):
                text = replace_undecodable(text)
            return table.read(text, is_whole)
        except BadRecord as error:
            is_message = self._table is not None and self._table.is_message(text)
            is_harmless = is_message or isinstance(error, UnknownKind)
            self._skip(self.lines, str(error), is_loss=is_whole and not is_harmless)
            return []

    def _choose_table(self, line: str) -> Table | None:
        """Return the reader for the format that this line shows, or None if it is a title."""
        self._table, titles = detect(line.strip(), self._hints), self._title_numbers
        if not self._table:
            titles.append(self.lines)
            self._other_output = self._other_output or why_no_table(line.strip())
            if is_headless(line):
                self._rows_in_titles += 1
            self._has_json_in_titles |= "}" in line or '":' in line
            if len(titles) > _MOST_TITLES or self._rows_in_titles > _MOST_ROWS_IN_TITLES:
                raise self._unknown_format()
            return None
        if isinstance(self._table, JsonLines):
            # JSON lines have no title, but nohup or a shell may have put one line of its own first.
            is_loss = len(titles) > 1 or self._has_json_in_titles
            for number in titles:
                self._skip(number, "it is not a record", is_loss)
        if len(titles) > _MOST_TITLES_WITHOUT_WARNING and not self.bad:
            self._hints.warn(f"the {len(titles)} lines before its header are left out")
        return self._table

    def _skip(self, number: int, why: str, is_loss: bool) -> None:
        """Count a bad line, and log it unless many have been logged already."""
        self.bad += 1
        if is_loss:
            self.lost += 1
        self._first_fault = self._first_fault or why
        is_hopeless = not self.good and why == self._first_fault and self.bad > 3
        if self.bad <= _BAD_LINES_NAMED and not is_hopeless:
            logger.warning("%s: line %d skipped: %s", self.path, number, why)

    def _counted(self, records: list[Record]) -> list[Record]:
        """Count the records that the current line has completed, and return them."""
        self._count(records, repeat(self.lines))
        return records

    def _count(self, records: list[Record], line_numbers: Iterable[int]) -> None:
        """Count good records, and warn of the first sample that is older than its predecessor."""
        self.good += len(records)
        newest_us = self._newest_us
        if len(newest_us) > _MOST_SERIES:  # Processes come and go without end.
            newest_us.clear()
        for record, number in zip(records, line_numbers, strict=False):
            if record.kind != "sample":
                continue
            tags = record.tags
            series = tags.series_key if type(tags) is SharedTags else series_key(tags)
            if record.time_us >= newest_us.get(series, 0):
                newest_us[series] = record.time_us
                continue
            self._late_samples += 1
            if self._late_samples == 1:
                logger.warning("%s: line %d goes back in time", self.path, number)

    def _check_at_end(self) -> None:
        """Raise GpustreamError if the file broke off, or had lines but gave no record."""
        if self._damage:
            raise self._damage
        if self.good:
            return
        if self._title_numbers and not self._table:
            raise self._unknown_format()
        if isinstance(self._table, JsonLines):
            raise GpustreamError(
                f"{self.path} holds none of gpustream's JSON lines "
                "(one whole record on each, as `format: json` and `jq -c` write them)"
            )
        if self.bad:
            raise GpustreamError(f"{self.path} has no line that can be read: {self._first_fault}")
        logger.warning("%s is empty", self.path)

    def _unknown_format(self) -> GpustreamError:
        """Return the error for a file in which no line has shown a known format."""
        if self._other_output:
            return GpustreamError(f"{self.path} is {self._other_output}")
        rows, titles = self._rows_in_titles, len(self._title_numbers)
        if rows < titles / 2:
            return GpustreamError(f"{self.path} is not {_FORMATS}")
        lack = "no header" if rows == titles else "no header that gpustream knows"
        return GpustreamError(
            f"{self.path} has {lack}; give its `columns` by nvidia-smi's or amd-smi's names, "
            "such as timestamp,utilization.gpu,memory.used"
        )
