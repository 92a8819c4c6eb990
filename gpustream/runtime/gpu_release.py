"""Lets go of the GPUs for `gpustream release`, and takes them back.

A GPU cannot be reset, nor its driver reloaded, while any process has it open, and the agent's
driver processes do.
"""

import logging
import math

import anyio

from gpustream import events
from gpustream.errors import GpustreamError
from gpustream.runtime.open_drivers import OpenDrivers
from gpustream.runtime.pipeline import Pipeline
from gpustream.units import format_duration
from gpustream.wakeup import Signal
from gpustream.watch.pool import EnginePool

logger = logging.getLogger(__name__)

# This is shorter than the time that a command waits for its answer.
_WAIT_SECONDS = 3.0


class GpuRelease:
    """This closes the drivers on request, for a limited time."""

    def __init__(self, pipeline: Pipeline, drivers: OpenDrivers) -> None:
        self._pipeline, self._drivers = pipeline, drivers
        self._ends = math.inf
        self._changed = Signal()

    async def run(self) -> None:
        """Take the GPUs back when the time is up, so that a node is never left unwatched."""
        while True:
            with anyio.CancelScope(deadline=self._ends):
                await self._changed.wait()
            if anyio.current_time() >= self._ends:
                self._resume(self._require_engines(), "as the time is up")

    async def release(self, seconds: float, user: str) -> None:
        """Close the drivers for at most this long. Raise GpustreamError if they do not close."""
        engines = self._require_engines()
        self._ends = anyio.current_time() + seconds
        self._changed.notify()
        engines.set_released(True)
        self._announce(
            events.RELEASE,
            f"the GPUs are released by {user}, for {format_duration(seconds)} at most",
        )
        with anyio.move_on_after(_WAIT_SECONDS):
            while engines.holds_gpus():  # noqa: ASYNC110 - a process's exit has no event
                await anyio.sleep(0.02)
            return
        raise GpustreamError("a driver process is stuck in the kernel, and still holds the GPUs")

    async def resume(self, user: str) -> bool:
        """Take the GPUs back, and return whether the drivers are open yet. If not, they are
        retried.
        """
        engines = self._require_engines()
        if engines.is_released:
            self._resume(engines, f"at the request of {user}")
        with anyio.move_on_after(_WAIT_SECONDS):
            while not engines.are_open():  # noqa: ASYNC110
                await anyio.sleep(0.02)
        return engines.are_open()

    def _resume(self, engines: EnginePool, why: str) -> None:
        self._ends = math.inf
        self._changed.notify()
        engines.set_released(False)
        self._announce(events.RESUME, f"taking the GPUs back, {why}")

    def _require_engines(self) -> EnginePool:
        if not self._drivers.pool:
            raise GpustreamError("the agent is still starting")
        return self._drivers.pool

    def _announce(self, event: str, message: str) -> None:
        logger.info("%s", message)
        self._pipeline.inject(
            [events.event_now(event, self._pipeline.config.node_tags, message, {})]
        )
