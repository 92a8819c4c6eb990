"""Replays a recording of gpustream's, or a log of nvidia-smi, dcgmi or amd-smi."""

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


def _parse_speed(text: str) -> float | Literal["max"]:
    if text.lower() == "max":
        return "max"
    try:
        if 0 < (factor := float(text.removesuffix("x"))) < float("inf"):
            return factor
    except ValueError:
        pass
    raise ValueError("expected max, or a factor above 0 such as 1 or 60")


class ReplayOptions(SourceOptions):
    """These are the options of the `replay` source."""

    path: Path
    """The recording: a file, or a pipe such as `/dev/stdin`. It may be compressed (gzip, bzip2,
    xz) or in UTF-16, and may have a BOM or CRLF line ends."""
    speed: Annotated[float | Literal["max"], FromText(_parse_speed)] = "max"
    """The speed of the replay, as a multiple of real time, or `max` for no waiting."""
    records: Annotated[tuple[Kind, ...], not_empty] | None = None
    """The kinds of record to read. Default: all, except heartbeats and the recorded alerts that the
    pipeline's rules raise again."""
    columns: Annotated[tuple[str, ...], not_empty] | None = None
    """The name of each column, as nvidia-smi, amd-smi or gpustream spells it. This is for a CSV log
    that has no header, or one that gpustream does not know."""
    timezone: Annotated[tzinfo, FromText(parse_zone)] | None = None
    """The time zone of times that do not state one. Default: this machine's."""
    interval: Span | None = None
    """The time between two polls, for a log that has no times. Default: `1s` for `nvidia-smi dmon`
    and `dcgmi dmon`, and none for other logs."""
    start: Annotated[datetime, FromText(parse_moment)] | None = None
    """The time of the first poll, for a log that has no times. Default: 1970."""
    gpu_count: Annotated[int, between(1, 1024)] | None = None
    """The number of GPUs whose rows take turns, for a log that has no index, UUID or bus id.
    Default: worked out from the times."""

    def __post_init__(self) -> None:
        names = list(self.hints("").columns or ())
        if names and not any(csv_log.columns_of(names)) and not smi_dmon.is_header(" ".join(names)):
            raise OptionError(
                "expected nvidia-smi's names, such as timestamp,power.draw", "columns"
            )

    def hints(self, host: str) -> Hints:
        """Return what these options tell the recording's reader, for records of this host."""
        columns = self.columns and tuple(re.split(r"\s*,\s*", ",".join(self.columns).strip()))
        start = self.start and self.start.replace(tzinfo=self.start.tzinfo or self.timezone)
        start_us = max(microseconds(start.timestamp()), 0) if start else 0
        return Hints(host, columns, self.timezone, self.interval, start_us, self.gpu_count)


class ReplaySource(Source):
    """This source reads a recording once, and gives its records with their original times."""

    options: ReplayOptions
    live = False
    _recording: Recording | None = None
    _claimed: Container[Hashable] = ()
    _is_in_pipeline = False
    """Only a pipeline expands `CompactValues` for the components that need dicts. `profile` and
    `export` read this source without one, and never call `check`."""

    def check(self, check: Check) -> None:
        # The transforms are checked later, and claim the names of their rules in this same set.
        self._claimed = check.claimed
        self._is_in_pipeline = True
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
        hints = self.options.hints(context.host)._replace(gives_compact=self._is_in_pipeline)
        self._recording = await anyio.to_thread.run_sync(
            Recording, self.options.path, hints, abandon_on_cancel=True
        )
        self._fetched: deque[list[str]] = deque()
        self._pending: deque[Record] = deque()
        """These are the records of the current batch that are not yet due."""
        self._alerts = RecordedAlerts(lambda name: ("rule", name) in self._claimed)
        self._count = 0
        self._origin: tuple[int, float] | None = None
        """This pairs the time of the first record with the time at which it was replayed."""
        self._paced_by_samples = False

    async def read(self) -> Batch | None:
        pending = self._pending
        while not pending:
            if (records := await self._read_recording()) is None:
                return None
            if kinds := self.options.records:
                pending.extend(record for record in records if record.kind in kinds)
            else:
                pending.extend(self._alerts.without_repeats(records))
        if self.options.speed == "max":
            taken = list(pending)
            pending.clear()
        else:
            taken = await self._take_when_due(self.options.speed)
        self._count += len(taken)
        return Batch(taken, position=self._count)

    def progress(self) -> float | None:
        return self._recording.progress() if self._recording else None

    def figures(self) -> dict[str, Value]:
        return {"records_skipped": self._recording.lost if self._recording else 0}

    async def close(self) -> None:
        assert self._recording
        self._recording.close()

    async def _read_recording(self) -> list[Record] | None:
        """Return the recording's next records, which may be none, or None at its end."""
        recording = self._recording
        assert recording
        if not self._fetched and recording.can_fetch:
            self._fetched += await anyio.to_thread.run_sync(recording.fetch, abandon_on_cancel=True)
        if self._fetched:
            return recording.decode_fetched(self._fetched.popleft())
        return await anyio.to_thread.run_sync(recording.read, abandon_on_cancel=True) or None

    async def _take_when_due(self, speed: float) -> list[Record]:
        """Wait until the first pending record is due, and take all that are due by then."""
        pending = self._pending
        await anyio.sleep(max(0, self._due(pending[0], speed) - anyio.current_time()))
        now = anyio.current_time()
        taken = [pending.popleft()]
        while pending and self._due(pending[0], speed) <= now:
            taken.append(pending.popleft())
        return taken

    def _due(self, record: Record, speed: float) -> float:
        """Return the time on the event loop's clock at which the record is to be replayed."""
        # Alerts may have overtaken samples, so they set the pace only until a sample comes.
        is_sample = record.kind == "sample"
        if self._origin is None or (is_sample and not self._paced_by_samples):
            self._origin, self._paced_by_samples = (record.time_us, anyio.current_time()), is_sample
        if self._paced_by_samples and not is_sample:
            return 0.0
        first_us, started = self._origin
        return started + (record.time_us - first_us) / 1e6 / speed
