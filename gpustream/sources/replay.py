"""The `replay` source: a recording of gpustream's own JSON lines."""

import codecs
import gzip
import io
import logging
import select
import zlib
from collections import deque
from pathlib import Path
from typing import Annotated, Any, Literal

import anyio
import anyio.to_thread

from gpustream.component import Check
from gpustream.errors import GpustreamError, describe
from gpustream.formats import jsonl
from gpustream.options import FromText, not_empty
from gpustream.records import KINDS, Kind, Record, Series
from gpustream.sources.base import Batch, Source, SourceContext, SourceOptions
from gpustream.wording import counted

logger = logging.getLogger(__name__)

LONGEST_LINE = 1 << 20
_BATCH_CHARACTERS = 1 << 18
_BAD_LINES_NAMED = 20


def _speed(text: str) -> float | Literal["max"]:
    if text.lower() == "max":
        return "max"
    try:
        if 0 < (factor := float(text.removesuffix("x"))) < float("inf"):
            return factor
    except ValueError:
        pass
    raise ValueError("expected max, or a factor above 0 such as 1 or 60")


class ReplayOptions(SourceOptions):
    path: Path
    speed: Annotated[float | Literal["max"], FromText(_speed)] = "max"
    records: Annotated[tuple[Kind, ...], not_empty] = KINDS


class Recording:
    """Blocking. Reads a file however it was saved: gzipped, with a BOM, in UTF-16, with CRLF."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines = self.good = self.bad = self.backward = 0
        self._newest: dict[Series, int] = {}
        self._file = path.open("rb")
        self._is_pipe = not self._file.seekable()
        self._text: io.TextIOWrapper | None = None
        self._damage: GpustreamError | None = None

    def read(self) -> list[tuple[int, Record]]:
        """Some more records, each with its line number; none at the end."""
        records: list[tuple[int, Record]] = []
        characters = 0
        try:
            while not self._damage and (line := self._next_line()):
                characters += len(line)
                if record := self._decode(line):
                    records.append((self.lines, record))
                if records and (characters > _BATCH_CHARACTERS or self._may_wait()):
                    break
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            where = f"{self.path} cannot be read past line {self.lines}"
            self._damage = GpustreamError(f"{where}: {describe(error)}")
        if self._damage and not records:
            raise self._damage
        return records

    def close(self) -> None:
        if not self._is_pipe:  # closing one would wait for the thread that is blocked reading it
            self._file.close()

    def _may_wait(self) -> bool:
        return self._is_pipe and not select.select([self._file], [], [], 0)[0]

    def _next_line(self) -> str:
        if self._text is None:
            stream: Any = self._file
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=stream)
            wide = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            self._text = io.TextIOWrapper(stream, "utf-16" if wide else "utf-8", "surrogateescape")
        line = rest = self._text.readline(LONGEST_LINE + 1)
        while len(rest) > LONGEST_LINE and not rest.endswith("\n"):
            rest = self._text.readline(LONGEST_LINE + 1)
        self.lines += bool(line)
        return line

    def _decode(self, line: str) -> Record | None:
        try:
            if len(line) > LONGEST_LINE:
                raise jsonl.BadRecord(f"the line is longer than {LONGEST_LINE:,} characters")
            # A BOM can be on any line of files that were joined, and NULs follow a truncation.
            if not (line := line.strip().lstrip("\ufeff\0")):
                return None
            record = jsonl.decode(line.encode("utf-8", "surrogateescape"))
        except jsonl.BadRecord as error:
            self.bad += 1
            if self.bad <= _BAD_LINES_NAMED:
                logger.warning("%s: line %d skipped: %s", self.path, self.lines, error)
            return None
        self.good += 1
        if record.kind == "sample":
            self._check_order(record.series, record.time_us)
        return record

    def _check_order(self, series: Series, time_us: int) -> None:
        if time_us >= self._newest.get(series, 0):
            self._newest[series] = time_us
            return
        self.backward += 1
        if self.backward == 1:
            logger.warning("%s: line %d goes back in time", self.path, self.lines)


class ReplaySource(Source):
    options: ReplayOptions
    live = False

    def check(self, check: Check) -> None:
        path = self.options.path
        try:
            if path.is_dir():
                check.error("this is a folder, not a recording", "path")
            path.stat()
        except OSError as error:
            check.error(describe(error), "path")
        else:
            check.claim(path.resolve(), "another component uses this file", "path")

    async def open(self, context: SourceContext) -> None:
        self._recording = await anyio.to_thread.run_sync(
            Recording, self.options.path, abandon_on_cancel=True
        )
        self._pending: deque[tuple[int, Record]] = deque()
        self._origin: tuple[int, float] | None = None
        self._paced_by_samples = False

    async def read(self) -> Batch | None:
        recording, pending = self._recording, self._pending
        while not pending:
            lines = await anyio.to_thread.run_sync(recording.read, abandon_on_cancel=True)
            if not lines:
                if recording.bad and not recording.good:
                    raise GpustreamError(
                        f"{recording.path} holds none of gpustream's JSON lines "
                        "(one whole record on each, as `format: json` and `jq -c` write them)"
                    )
                if not recording.good:
                    logger.warning("%s is empty", recording.path)
                return None
            pending.extend(line for line in lines if line[1].kind in self.options.records)
        await anyio.sleep(max(0, self._due(pending[0][1]) - anyio.current_time()))
        now = anyio.current_time()
        taken = [pending.popleft()]
        while pending and self._due(pending[0][1]) <= now:
            taken.append(pending.popleft())
        return Batch([record for _, record in taken], position=taken[-1][0])

    async def close(self) -> None:
        recording = self._recording
        if recording.bad:
            skipped = counted(recording.bad, "bad line")
            logger.warning("%s: skipped %s of %s", recording.path, skipped, f"{recording.lines:,}")
        if recording.backward:
            logger.warning(
                "%s: transforms ignore the %s that came after newer ones; join files oldest first",
                recording.path,
                counted(recording.backward, "sample"),
            )
        recording.close()

    def _due(self, record: Record) -> float:
        if self.options.speed == "max":
            return 0.0
        # Alerts may have overtaken samples, so they set the pace only until a sample comes.
        is_sample = record.kind == "sample"
        if self._origin is None or (is_sample and not self._paced_by_samples):
            self._origin, self._paced_by_samples = (record.time_us, anyio.current_time()), is_sample
        if self._paced_by_samples and not is_sample:
            return 0.0
        first_us, started = self._origin
        return started + (record.time_us - first_us) / 1e6 / self.options.speed
