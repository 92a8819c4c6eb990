"""Reads the samples that `profile` and `export` work on, from a file or from Prometheus."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from pathlib import Path

import anyio
import click

from gpustream.cli.logs import logging_to_stderr
from gpustream.cli.usage import note
from gpustream.errors import GpustreamError, describe
from gpustream.files import read_small_text
from gpustream.node import default_host
from gpustream.options import OptionError, Secret
from gpustream.records import SLICES, Record
from gpustream.sources.base import Source, SourceContext
from gpustream.sources.replay import ReplayOptions, ReplaySource
from gpustream.sources.services import AgentServices
from gpustream.units import past_time_us
from gpustream.watch.pool import open_pool
from gpustream.watch.selectors import parse_selection, selects
from gpustream.wording import counted, printable

# The sources' errors name options of a pipeline file, which the user of a command knows as flags.
_FLAGS_BY_OPTION = {
    "`columns`": "--columns",
    "`interval`": "--interval",
    "`until`": "--until",
    "`fields`": "--field",
}


@dataclass
class HistoryQuery:
    """This holds the flags that choose the samples, checks them, and reads those samples.

    `since` and `until` are each a date and time, or a number of seconds before now.
    """

    file: Path | None
    prometheus: str | None
    since: float | datetime | None
    until: float | datetime | None
    instances: tuple[str, ...]
    gpus: tuple[str, ...]
    token_file: Path | None
    columns: str | None
    interval: float | None
    gpu_count: int | None
    timezone: tzinfo | None
    host: str | None

    def __post_init__(self) -> None:
        if bool(self.file) == bool(self.prometheus):
            raise click.UsageError("give either a FILE or --prometheus")
        if self.interval == 0:
            raise click.BadParameter("must be more than 0", param_hint="--interval")
        for_files = {"--columns": self.columns, "--interval": self.interval}
        for flag, value in (for_files | {"--gpu-count": self.gpu_count}).items():
            if self.prometheus and value:
                note(f"warning: {flag} is not used, because it is only for a FILE")
        try:
            self._selection = parse_selection(self.gpus or ["all"])
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--gpu") from None
        self._skipped = 0
        self.since = self._with_zone(self.since)
        self.until = self._with_zone(self.until)

    def _with_zone(self, moment: float | datetime | None) -> float | datetime | None:
        """Apply `--timezone` to a date and time that has no zone of its own."""
        if isinstance(moment, datetime):
            return moment.replace(tzinfo=moment.tzinfo or self.timezone)
        return moment

    def read(self, fields: tuple[str, ...] | None, take: Callable[[Record], None]) -> None:
        """Call `take` with each chosen sample of a GPU, a MIG instance or a partition.

        Prometheus is asked only for `fields`, unless that is None. Finding no sample is an error.
        """
        source = self._make_source(fields)
        try:
            with logging_to_stderr("warning"), _progress_bar() as show:
                count = anyio.run(self._read, source, take, show)
        except OSError as error:
            raise GpustreamError(describe(error)) from None
        except GpustreamError as error:
            raise GpustreamError(_with_flag_names(error)) from None
        self._skipped = int(source.figures().get("records_skipped", 0))
        if not count:
            is_narrowed = self.prometheus or self.since or self.until or self.instances or self.gpus
            which = " that match the times and filters given" if is_narrowed else ""
            raise GpustreamError(f"{self.file or self.prometheus} has no samples of a GPU{which}")

    def require_nothing_lost(self) -> None:
        """Raise GpustreamError if some of the input was unreadable. Call this after the output."""
        if self._skipped:
            lost = counted(self._skipped, "line" if self.file else "value")
            raise GpustreamError(
                f"the result is incomplete: {lost} of {self.file or self.prometheus} "
                "could not be read"
            )

    async def _read(
        self, source: Source, take: Callable[[Record], None], show: Callable[[float | None], None]
    ) -> int:
        """Read the source to its end, report progress to `show`, and return the samples' count."""
        host = printable(self.host or default_host())
        count = 0
        since_us, until_us = _time_us(self.since, -math.inf), _time_us(self.until, math.inf)
        async with open_pool(host) as engines:
            await source.open(SourceContext(host, _services=AgentServices(engines)))
            try:
                while batch := await source.read():
                    for record in batch.records:
                        # Prometheus has already been asked for the right times.
                        is_in_range = self.prometheus or since_us <= record.time_us <= until_us
                        if is_in_range and self._wants(record):
                            take(record)
                            count += 1
                    show(source.progress())
            finally:
                await source.close()
        return count

    def _wants(self, record: Record) -> bool:
        """Return whether the record is a sample of one of the chosen hosts and GPUs."""
        tags = record.tags
        if record.kind != "sample" or tags["entity"] not in ("gpu", *SLICES):
            return False
        if self.file and self.instances and tags["host"] not in self.instances:
            return False
        return selects(self._selection, tags)

    def _make_source(self, fields: tuple[str, ...] | None) -> Source:
        try:
            if self.prometheus:
                return self._prometheus_source(self.prometheus, fields)
            options = ReplayOptions(
                path=Path("/dev/stdin") if not self.file or str(self.file) == "-" else self.file,
                columns=(self.columns,) if self.columns else None,
                interval=self.interval,
                gpu_count=self.gpu_count,
                timezone=self.timezone,
            )
        except OptionError as error:
            raise click.BadParameter(
                _with_flag_names(error), param_hint=f"--{error.place[0]}"
            ) from None
        return ReplaySource(options)

    def _prometheus_source(self, url: str, fields: tuple[str, ...] | None) -> Source:
        """Build the source for `--prometheus`. Without `--since`, it reads one hour."""
        from gpustream.net.http import header_text
        from gpustream.sources.prometheus import PrometheusOptions, PrometheusSource, server

        try:
            token = header_text(read_small_text(self.token_file)) if self.token_file else None
            if token == "":
                raise ValueError("the file is empty")
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--token-file") from None
        try:
            url = server(url)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--prometheus") from None
        until = self.until or 0.0
        hour_before = until - timedelta(hours=1) if isinstance(until, datetime) else until + 3600
        options = PrometheusOptions(
            url=url,
            since=hour_before if self.since is None else self.since,
            until=until,
            instances=self.instances or None,
            fields=fields,
            token=Secret(token) if token else None,
        )
        return PrometheusSource(options)


def _with_flag_names(error: Exception) -> str:
    """Return a source's error message, with flags in place of the names of its options."""
    text = str(error)
    for key, flag in _FLAGS_BY_OPTION.items():
        text = text.replace(key, flag)
    return text


def _time_us(moment: float | datetime | None, otherwise: float) -> float:
    """Return `--since` or `--until` in microseconds since 1970, or `otherwise` if it is unset."""
    return otherwise if moment is None else past_time_us(moment)


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[float | None], None]]:
    """Yield a function that shows the share read so far, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda share: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Reading", total=None)
        yield lambda share: bar.update(task, completed=share, total=None if share is None else 1)
