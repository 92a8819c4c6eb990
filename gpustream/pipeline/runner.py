"""Runs a pipeline: from its sources, through its transforms, to the commit point."""

import logging
import math
import time
from contextlib import AsyncExitStack

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from gpustream.errors import GpustreamError, describe
from gpustream.pipeline.chain import Chain, Guard, Then
from gpustream.pipeline.config import Pipeline
from gpustream.pipeline.delivery import CLOSE_SECONDS
from gpustream.pipeline.outlets import Outlets
from gpustream.pipeline.queue import Counts
from gpustream.pipeline.store import Position
from gpustream.records import Record
from gpustream.sources.base import Source, SourceContext
from gpustream.watch.pool import open_pool

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 5.0
_TICK_SECONDS = 1.0
# For the samples that were on their way when the clock was read.
_CLOCK_LAG_US = 500_000


class Runner:
    def __init__(self, pipeline: Pipeline) -> None:
        self.stopping = anyio.Event()
        self._pipeline = pipeline
        self._chain = Chain(pipeline.transforms)
        self._outlets = Outlets(pipeline.branches, self._chain.lag_us, on_reader_gone=self.stop)
        self._reading = anyio.CancelScope()
        self._draining = anyio.CancelScope()
        self._live_hosts: set[str] = set()
        self._failure: GpustreamError | None = None

    def stop(self) -> None:
        """Stop reading, and give the sinks DRAIN_SECONDS to take what is queued."""
        if not self.stopping.is_set():
            self.stopping.set()
            self._reading.cancel()
            self._draining.deadline = anyio.current_time() + DRAIN_SECONDS

    def counts(self) -> dict[str, Counts]:
        return self._outlets.counts()

    async def run(self, duration: float | None = None) -> None:
        """Until `stop`, the end of `duration`, or the end of every source and every queue.

        Raises GpustreamError if a source cannot be opened, or fails.
        """
        async with anyio.create_task_group() as background:
            try:
                with self._reading:
                    await self._read_all(background, duration)
            except GpustreamError as error:
                self._failure = error
            else:
                self._commit([], lambda transform, _: transform.finish())
                with self._draining:
                    await self._outlets.drain()
            background.cancel_scope.cancel()
        self._log_counts()
        if self._failure:
            raise self._failure

    async def _read_all(self, background: TaskGroup, duration: float | None) -> None:
        pipeline = self._pipeline
        async with open_pool(pipeline.host) as engines, AsyncExitStack() as opened:
            for source in pipeline.sources:
                try:
                    await source.open(SourceContext(pipeline.host, engines))
                except GpustreamError:
                    raise
                except Exception as error:
                    raise GpustreamError(f"{source.options.name}: {describe(error)}") from error
                opened.push_async_callback(_close, source)
            self._outlets.start(background)
            background.start_soon(self._stop_after, math.inf if duration is None else duration)
            async with anyio.create_task_group() as clock:
                clock.start_soon(self._follow_clock)
                async with anyio.create_task_group() as readers:
                    for source in pipeline.sources:
                        readers.start_soon(self._read, source)
                clock.cancel_scope.cancel()

    async def _read(self, source: Source) -> None:
        guard = Guard(source)
        reached: dict[str, int] = {}

        def acknowledge(position: object) -> None:
            try:
                source.acknowledge(position)
            except Exception as error:
                guard.complain(f"failed to acknowledge a position: {describe(error)}")

        try:
            while batch := await source.read():
                records = self._tag(guard.admit(batch.records))
                times = {r.tags["host"]: r.time_us for r in records if r.kind == "sample"}
                position = None
                if batch.position is not None:
                    position = Position(batch.position, acknowledge)
                if source.live:
                    self._live_hosts.update(times)
                    self._commit(records, None, position, may_drop=True)
                else:
                    # Not the last microsecond itself, which the next batch may have more of.
                    before = {host: time_us - 1 for host, time_us in times.items()}
                    self._commit(records, _advance(before), position)
                    reached |= times
                    await self._outlets.wait_for_room()
                await anyio.lowlevel.checkpoint()
        except Exception as error:
            self._failure = GpustreamError(f"{source.options.name}: {describe(error)}")
            if source.live:  # running on without it would look healthy
                self.stop()
            elif len(self._pipeline.sources) > 1:  # the exit, which says it too, may be far off
                logger.error("%s", self._failure)
        self._commit([], _advance(reached))

    async def _follow_clock(self) -> None:
        while True:
            # Read before the sleep: if the agent stalls in it, what piles up is from later.
            time_us = time.time_ns() // 1000 - _CLOCK_LAG_US
            await anyio.sleep(_TICK_SECONDS)
            self._commit([], _advance(dict.fromkeys(self._live_hosts, time_us)))

    async def _stop_after(self, seconds: float) -> None:
        await anyio.sleep(seconds)
        self.stop()

    def _tag(self, records: list[Record]) -> list[Record]:
        if not (tags := self._pipeline.tags):
            return records
        return [Record(r.kind, r.time_us, r.tags | tags | r.tags, r.values) for r in records]

    def _commit(
        self,
        records: list[Record],
        then: Then,
        position: Position | None = None,
        may_drop: bool = False,
    ) -> None:
        self._outlets.commit(self._chain.process(records, then), then, position, may_drop)

    def _log_counts(self) -> None:
        for name, counts in self.counts().items():
            logger.log(
                logging.DEBUG if counts.written == counts.received else logging.WARNING,
                "%s: of %d records, %d were written, %d dropped, %d rejected and %d left unsent",
                name,
                counts.received,
                counts.written,
                counts.dropped,
                counts.rejected,
                counts.queued,
            )


def _advance(times: dict[str, int]) -> Then:
    return lambda transform, lag_us: [
        record
        for host, time_us in times.items()
        for record in transform.advance(time_us - lag_us, host)
    ]


async def _close(source: Source) -> None:
    with anyio.move_on_after(CLOSE_SECONDS, shield=True):
        try:
            await source.close()
        except Exception as error:
            logger.warning("%s: closing failed: %s", source.options.name, describe(error))
