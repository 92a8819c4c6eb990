"""Opens, reads and closes one source, and keeps track of whether it works."""

import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace

import anyio
import anyio.lowlevel

from gpustream.delivery.sink_caller import CLOSE_SECONDS
from gpustream.errors import GpustreamError, describe
from gpustream.runtime.inputs.input_set import Input
from gpustream.runtime.plugin_guard import PluginGuard
from gpustream.sources.base import Batch, Source, SourceContext
from gpustream.timings import Timings

logger = logging.getLogger(__name__)


class RunningSource:
    """This is one source of a running pipeline. A failure sets `problem`, and is never raised."""

    def __init__(self, source: Source, position: object, input_: Input, timings: Timings) -> None:
        self.source = source
        self.name = str(source.options.name)
        self.position = position
        self.problem: str | None = None
        self.records = 0
        self.is_open = self.has_ended = False
        self.failure_is_never_fatal = False
        """If this is true, no failure of the source ends the run, even if it is `required`."""
        self._input, self._timings = input_, timings
        self._guard = PluginGuard(source)
        self._opened_at = math.inf
        self._failures = 0
        self._logged_problem = ""

    @property
    def has_recovered(self) -> bool:
        """This is true once the source has stayed open long enough to count as working."""
        open_for = anyio.current_time() - self._opened_at
        return self.is_open and open_for >= self._timings.source_probation

    @property
    def is_starting(self) -> bool:
        """This is true until the first attempt to open the source has succeeded or failed."""
        return self._opened_at == math.inf and not self.problem

    @property
    def reads_a_recording(self) -> bool:
        """This is true for a source that comes to an end, and is not opened again if it fails."""
        return not self.source.live and not self.source.traits.is_partitioned

    def should_log(self, problem: str) -> bool:
        """Return whether this differs from the last problem logged. An empty text means none."""
        logged, self._logged_problem = self._logged_problem, problem
        return problem != logged

    def blind_spot(self) -> str | None:
        """Return why a fault could be going unseen by this source just now."""
        if self.is_open:
            return self.source.blind_spot()
        return self.summary() or (None if self.has_ended else "it is starting")

    def skipped(self) -> int:
        """Return how many records the source skipped, plus the invalid ones that it produced."""
        return int(self.source.figures().get("records_skipped", 0)) + self._guard.left_out

    def summary(self) -> str:
        """Return the problem on one line, with its indented details but without its advice."""
        first, *rest = (self.problem or "").split("\n")
        return f"{first} {'; '.join(line.strip() for line in rest if line[:1] == ' ')}".strip()

    async def open(self, context: SourceContext) -> None:
        """Try once to open the source, at the position that it has reached."""
        try:
            await self.source.open(replace(context, position=self.position))
        except Exception as error:
            self.problem = str(error) if isinstance(error, GpustreamError) else describe(error)
        else:
            self.is_open, self.problem, self._opened_at = True, None, anyio.current_time()

    async def reopen(self, context: SourceContext) -> None:
        """Keep trying to open the source, with growing pauses, until it is open."""
        # Every page of a fleet waits for its source, so that is tried as often as a sink is.
        is_fleet, timings = self.source.traits.is_partitioned, self._timings
        longest = timings.sink_backoff.longest if is_fleet else math.inf
        while not self.is_open:
            self._failures += 1
            await anyio.sleep(min(timings.source_backoff.pause(self._failures), longest))
            await self.open(context)

    async def read(
        self,
        before_batch: Callable[[], Awaitable[None]],
        wait_for_room: Callable[[], Awaitable[None]],
    ) -> None:
        """Commit the source's batches until it ends, fails or is cancelled. Then close it."""
        try:
            try:
                while batch := await self.source.read():
                    try:
                        await before_batch()
                    finally:  # A stop during that wait must not lose the batch.
                        self._commit(batch)
                    del batch  # It is cheapest to free while it is still in the CPU's cache.
                    if not self.source.live:
                        await wait_for_room()
                    await anyio.lowlevel.checkpoint()
                self.has_ended = True
            finally:
                self._commit(self.source.remaining())
        except Exception as error:
            self.problem = describe(error)
        finally:
            if anyio.current_time() - self._opened_at > self._timings.source_backoff.longest:
                self._failures = 0
            await self.close()

    async def close(self) -> None:
        """Close the source if it is open, even while the run is being cancelled."""
        if not self.is_open:
            return
        self.is_open = False
        with anyio.move_on_after(CLOSE_SECONDS, shield=True):
            try:
                await self.source.close()
            except Exception as error:
                logger.warning("%s: closing failed: %s", self.name, describe(error))

    def _commit(self, batch: Batch) -> None:
        self.records += len(batch.records)
        if batch.position is not None:
            self.position = batch.position
        if batch.records or batch.position is not None:
            admitted = Batch(self._guard.admit(batch.records), batch.position)
            self._input.take(self.name, admitted, self._acknowledge)

    def _acknowledge(self, position: object) -> None:
        try:
            self.source.acknowledge(position)
        except Exception as error:
            self._guard.log_error(f"failed to acknowledge a position: {describe(error)}")
