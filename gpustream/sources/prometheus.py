"""Implements the `prometheus` source, which reads a range of a Prometheus server's history.

It asks for the stored samples, and does not use a range query. A range query resamples, which
repeats or skips values and can make up a cycle that is not there.

The range is read in pieces. Each piece's length is chosen from the size of the last answer, and is
cut to a quarter if the answer is too large.
"""

import logging
import re
import time
from datetime import datetime
from typing import Annotated

import aiohttp
import anyio.to_thread
import msgspec

from gpustream.component import Check
from gpustream.errors import GpustreamError
from gpustream.fields import lookup
from gpustream.formats.prometheus import series
from gpustream.net.http import Answer, Credentials, cause, server_url
from gpustream.options import FromText, OptionError, Span, not_empty
from gpustream.records import Record, Series, Value
from gpustream.sources.base import Batch, Source, SourceContext, SourceOptions
from gpustream.sources.gpu import Fields, Selectors
from gpustream.units import parse_past
from gpustream.watch.selectors import parse_selection, selects
from gpustream.wording import shorten

logger = logging.getLogger(__name__)

_FIRST_PIECE_MS = 30_000
_LONGEST_PIECE_MS = 6 * 3600_000
_USUAL_POINTS = 100_000
_LARGEST_ANSWER = 64 << 20
_BATCH_RECORDS = 1000

Past = Annotated[float | datetime, FromText(parse_past)]
"""This is a time in the past, given as a date or as a number of seconds ago."""


def server(url: str) -> str:
    """Return a Prometheus server's base URL, or raise ValueError if the text is not one."""
    return server_url(url, "http://prometheus:9090", r"api/v1.*|graph")


class PrometheusOptions(SourceOptions, Credentials):
    """These are the options of the `prometheus` source."""

    url: Annotated[str, server]
    """The server's URL, with any path prefix."""
    since: Past = 3600.0
    """The start of the range: a duration ago, or a time such as `2025-03-28 15:02`."""
    until: Past = 0.0
    """The end of the range, written as `since` is. Default: `now`."""
    instances: Annotated[tuple[str, ...], not_empty] | None = None
    """The values of the label `instance` to read, with or without the port. Default: all."""
    gpus: Selectors = ("all",)
    """The GPUs to read, by index, UUID or PCI address."""
    fields: Fields | None = None
    """The fields and sets to read, under any of their names. Default: all."""
    timeout: Span = 60.0
    """The time limit for each request."""

    def __post_init__(self) -> None:
        self.check_against([self.url])
        if (span := self.span_ms())[0] >= span[1]:
            raise OptionError("must be before `until`, which is now unless it is given", "since")

    def span_ms(self) -> tuple[int, int]:
        """Return the range's start and end, in milliseconds since 1970. The end is at most now."""
        now = time.time()
        since, until = (
            moment.timestamp() if isinstance(moment, datetime) else now - moment
            for moment in (self.since, self.until)
        )
        return round(since * 1000), round(min(until, now) * 1000)


class _StoredSeries(msgspec.Struct):
    """This is one series of an answer: its labels, and its pairs of time and value."""

    metric: dict[str, str]
    values: list[tuple[float, str]] = []


class _QueryData(msgspec.Struct):
    """This is the `data` member of the server's answer."""

    result: list[_StoredSeries]


class _QueryAnswer(msgspec.Struct):
    """This is the JSON body of the server's answer to a query."""

    data: _QueryData
    warnings: list[str] = []


class _QueryTooLarge(Exception):
    """This is raised when a query asks for more than the server, or this source, will handle."""


class PrometheusSource(Source):
    """This emits the stored GPU series of a time range as samples, oldest first, and then ends."""

    options: PrometheusOptions
    live = False
    _skipped = 0

    def check(self, check: Check) -> None:
        self.options.check_tls(check)

    async def open(self, context: SourceContext) -> None:
        options = self.options
        self._since_ms, self._until_ms = options.span_ms()
        self._read_ms, self._piece_ms = self._since_ms - 1, _FIRST_PIECE_MS
        self._pending: list[Record] = []
        self._found = 0
        self._warnings: set[str] = set()
        self._gpus = parse_selection(options.gpus)
        fields = options.fields and lookup.expand(["up", *options.fields], str)
        matchers = {"__name__": series.name_pattern(fields)}
        if options.instances:
            names = (re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", name) for name in options.instances)
            matchers["instance"] = f"({'|'.join(names)})(:[0-9]+)?"
        quoted = (f"{key}=~{msgspec.json.encode(text).decode()}" for key, text in matchers.items())
        self._selector = f"{{{','.join(quoted)}}}"
        self._session = options.session(options.url, options.request_headers(), options.timeout)

    async def read(self) -> Batch | None:
        while not self._pending:
            if self._read_ms >= self._until_ms:
                if not self._found:
                    logger.warning("%s has no GPU's series in that time", self.options.url)
                return None
            await self._read_piece()
        records, self._pending = self._pending[:_BATCH_RECORDS], self._pending[_BATCH_RECORDS:]
        self._found += len(records)
        return Batch(records)

    def progress(self) -> float:
        return (self._read_ms - self._since_ms + 1) / (self._until_ms - self._since_ms + 1)

    def figures(self) -> dict[str, Value]:
        return {"records_skipped": self._skipped}

    async def close(self) -> None:
        await self._session.close()

    async def _read_piece(self) -> None:
        """Read the next piece of the range into `_pending`, or shorten the piece if it is too
        large.
        """
        after_ms, last_ms = self._read_ms, min(self._read_ms + self._piece_ms, self._until_ms)
        try:
            body = await self._query(f"{self._selector}[{last_ms - after_ms}ms]", last_ms)
        except _QueryTooLarge as error:
            if self._piece_ms <= 1000:
                raise GpustreamError(
                    f"{self.options.url}: {error}; ask for fewer `fields`"
                ) from None
            self._piece_ms //= 4
            return
        for warning in set(body.warnings) - self._warnings:
            self._warnings.add(warning)
            logger.warning("%s: %s", self.options.url, shorten(self.options.redact(warning), 300))
        self._pending = await anyio.to_thread.run_sync(self._records, body, after_ms, last_ms)
        points = sum(len(stored.values) for stored in body.data.result)
        growth = min(_USUAL_POINTS / (points or 1), 4)
        self._piece_ms = min(max(round(self._piece_ms * growth), 1000), _LONGEST_PIECE_MS)
        self._read_ms = last_ms

    async def _query(self, query: str, time_ms: int) -> _QueryAnswer:
        """Run an instant query at the given time, and return the decoded answer."""
        options, data = self.options, bytearray()
        url, form = f"{options.url}/api/v1/query", {"query": query, "time": f"{time_ms / 1000:.3f}"}
        try:
            async with self._session.post(url, data=form, allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    data += chunk
                    if len(data) > _LARGEST_ANSWER:
                        raise _QueryTooLarge("its answer is larger than 64 MiB")
        except TimeoutError:
            raise GpustreamError(f"{options.url} does not answer within its `timeout`") from None
        except (aiohttp.ClientError, OSError) as error:
            raise GpustreamError(f"{options.url}: {options.redact(cause(error))}") from None
        if response.status != 200:
            said = shorten(options.redact(Answer(response.status, {}, bytes(data)).message()), 300)
            if response.status == 422:
                raise _QueryTooLarge(said)
            raise GpustreamError(f"{options.url}: HTTP {response.status}: {said}")
        try:
            return msgspec.json.decode(data, type=_QueryAnswer)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            raise GpustreamError(
                f"{options.url} does not answer as Prometheus does: {options.redact(str(error))}"
            ) from None

    def _records(self, body: _QueryAnswer, after_ms: int, last_ms: int) -> list[Record]:
        """Merge an answer's series into one sample for each device and time, in order of time."""
        samples: dict[tuple[int, Series], tuple[dict[str, str], dict[str, Value]]] = {}
        for stored in body.data.result:
            if not (meaning := series.meaning(stored.metric)):
                continue
            if not selects(self._gpus, tags := meaning.tags):
                continue
            key = tags["host"], tags["entity"], tags["id"]
            for seconds, text in stored.values:
                try:
                    time_ms, value = round(seconds * 1000), meaning.value(text)
                except (ValueError, OverflowError):
                    self._skipped += 1
                    continue
                # Prometheus 2 includes a range's start, and 3 does not.
                if after_ms < time_ms <= last_ms and value is not None:
                    samples.setdefault((time_ms, key), (tags, {"up": 1}))[1][meaning.field] = value
        return [Record("sample", key[0] * 1000, *samples[key]) for key in sorted(samples)]
