"""Keeps the sources open and read. One that fails raises an alert and is tried again."""

import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace

import anyio
import anyio.lowlevel

from gpustream.delivery.sink_caller import CLOSE_SECONDS
from gpustream.errors import GpustreamError, describe
from gpustream.runtime.chain import PluginGuard
from gpustream.sources.base import Batch, Source, SourceContext

logger = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 30.0
# A source that opens and then fails at once has not recovered.
PROBATION_SECONDS = 2.0

Commit = Callable[[Source, Batch, Callable[[object], None]], None]
"""The last is told of the batch's position once that is safe."""


class RunningSource:
    """One source."""

    def __init__(self, source: Source, position: object) -> None:
        self.source = source
        self.name = str(source.options.name)
        self.position = position
        self.problem: str | None = None
        self.records = 0
        self.is_open = self.has_ended = self.is_dispensable = False
        self._guard = PluginGuard(source)
        self._opened_at = math.inf
        self._pause = FIRST_PAUSE_SECONDS
        self._logged = ""

    @property
    def has_recovered(self) -> bool:
        return self.is_open and anyio.current_time() - self._opened_at >= PROBATION_SECONDS

    @property
    def is_starting(self) -> bool:
        return self._opened_at == math.inf and not self.problem

    def is_news(self, problem: str) -> bool:
        logged, self._logged = self._logged, problem
        return problem != logged

    def blind_spot(self) -> str | None:
        if self.is_open:
            return self.source.blind_spot()
        return self.summary() or (None if self.has_ended else "it is starting")

    def skipped(self) -> int:
        """Return how many records the source skipped, plus the invalid ones that it produced."""
        return int(self.source.figures().get("records_skipped", 0)) + self._guard.left_out

    def summary(self) -> str:
        """The problem on one line: its indented details, but no advice that follows them."""
        first, *rest = (self.problem or "").split("\n")
        return f"{first} {'; '.join(line.strip() for line in rest if line[:1] == ' ')}".strip()

    async def open(self, context: SourceContext) -> None:
        try:
            await self.source.open(replace(context, position=self.position))
        except Exception as error:
            self.problem = str(error) if isinstance(error, GpustreamError) else describe(error)
        else:
            self.is_open, self.problem, self._opened_at = True, None, anyio.current_time()

    async def reopen(self, context: SourceContext) -> None:
        while not self.is_open:
            await anyio.sleep(self._pause)
            self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
            await self.open(context)

    async def read(
        self,
        commit: Commit,
        wait_for_room: Callable[[], Awaitable[None]],
        before_batch: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Until it ends, fails or is cancelled. It is closed afterwards."""
        try:
            try:
                while batch := await self.source.read():
                    try:
                        if before_batch:
                            await before_batch()
                    finally:  # a stop in that wait must not lose the batch
                        self._commit(batch, commit)
                    if not self.source.live:
                        await wait_for_room()
                    await anyio.lowlevel.checkpoint()
                self.has_ended = True
            finally:
                self._commit(self.source.remaining(), commit)
        except Exception as error:
            self.problem = describe(error)
        finally:
            if anyio.current_time() - self._opened_at > LONGEST_PAUSE_SECONDS:
                self._pause = FIRST_PAUSE_SECONDS
            await self.close()

    async def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        with anyio.move_on_after(CLOSE_SECONDS, shield=True):
            try:
                await self.source.close()
            except Exception as error:
                logger.warning("%s: closing failed: %s", self.name, describe(error))

    def _commit(self, batch: Batch, commit: Commit) -> None:
        self.records += len(batch.records)
        if batch.position is not None:
            self.position = batch.position
        if batch.records or batch.position is not None or batch.turn:
            admitted = batch._replace(records=self._guard.admit(batch.records))
            commit(self.source, admitted, self._acknowledge)

    def _acknowledge(self, position: object) -> None:
        try:
            self.source.acknowledge(position)
        except Exception as error:
            self._guard.complain(f"failed to acknowledge a position: {describe(error)}")
