"""The `replay` source: a recording of gpustream's, or a log of nvidia-smi, dcgmi or amd-smi."""

import re
from collections import deque
from collections.abc import Container, Hashable
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Annotated, Literal

import anyio
import anyio.to_thread

from gpustream.component import Check
from gpustream.errors import describe
from gpustream.options import FromText, OptionError, Span, between, not_empty
from gpustream.recordings import csv_log, smi_dmon
from gpustream.recordings.reader import Recording
from gpustream.recordings.table import Hints
from gpustream.records import Kind, Record, Value
from gpustream.sources.base import Batch, Source, SourceContext, SourceOptions
from gpustream.sources.recorded_alerts import RecordedAlerts
from gpustream.units import microseconds, parse_moment, parse_zone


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
    """A file, which may be compressed (gzip, bzip2, xz) or UTF-16, with a BOM or CRLF; or a pipe
    such as `/dev/stdin`."""
    speed: Annotated[float | Literal["max"], FromText(_speed)] = "max"
    """A factor: 1 is real time."""
    records: Annotated[tuple[Kind, ...], not_empty] | None = None
    """The kinds to read. Default: all, except the recorded alerts that the pipeline's rules raise
    again."""
    columns: Annotated[tuple[str, ...], not_empty] | None = None
    """For a CSV log with no header, or with a header of its own: the name of each column, as
    nvidia-smi, amd-smi or gpustream has it."""
    timezone: Annotated[tzinfo, FromText(parse_zone)] | None = None
    """For times that have none. Default: this machine's."""
    interval: Span | None = None
    """For a log with no times: between its polls. Default: none, or `1s` for either dmon."""
    start: Annotated[datetime, FromText(parse_moment)] | None = None
    """For a log with no times: when its first poll was. Default: 1970."""
    gpu_count: Annotated[int, between(1, 1024)] | None = None
    """For a log with no index, UUID or bus id: how many GPUs' rows take turns. Default: told from
    the times."""

    def __post_init__(self) -> None:
        names = list(self.hints("").columns or ())
        if names and not any(csv_log.columns_of(names)) and not smi_dmon.is_header(" ".join(names)):
            raise OptionError(
                "expected nvidia-smi's names, such as timestamp,power.draw", "columns"
            )

    def hints(self, host: str) -> Hints:
        columns = self.columns and tuple(re.split(r"\s*,\s*", ",".join(self.columns).strip()))
        start = self.start and self.start.replace(tzinfo=self.start.tzinfo or self.timezone)
        start_us = max(microseconds(start.timestamp()), 0) if start else 0
        return Hints(host, columns, self.timezone, self.interval, start_us, self.gpu_count)


class ReplaySource(Source):
    options: ReplayOptions
    live = False
    _recording: Recording | None = None
    _claimed: Container[Hashable] = ()

    def check(self, check: Check) -> None:
        # The transforms are checked later, and claim the names of their rules in this same set.
        self._claimed = check.claimed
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
            Recording, self.options.path, self.options.hints(context.host), abandon_on_cancel=True
        )
        self._pending: deque[Record] = deque()
        self._alerts = RecordedAlerts(lambda name: ("rule", name) in self._claimed)
        self._count = 0
        self._origin: tuple[int, float] | None = None
        self._paced_by_samples = False

    async def read(self) -> Batch | None:
        recording, pending = self._recording, self._pending
        assert recording
        while not pending:
            if not (
                records := await anyio.to_thread.run_sync(recording.read, abandon_on_cancel=True)
            ):
                return None
            if kinds := self.options.records:
                pending.extend(record for record in records if record.kind in kinds)
            else:
                pending.extend(self._alerts.without_repeats(records))
        await anyio.sleep(max(0, self._due(pending[0]) - anyio.current_time()))
        now = anyio.current_time()
        taken = [pending.popleft()]
        while pending and self._due(pending[0]) <= now:
            taken.append(pending.popleft())
        self._count += len(taken)
        return Batch(taken, position=self._count)

    def progress(self) -> float | None:
        return self._recording.progress() if self._recording else None

    def figures(self) -> dict[str, Value]:
        return {"records_skipped": self._recording.lost if self._recording else 0}

    async def close(self) -> None:
        assert self._recording
        self._recording.close()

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
