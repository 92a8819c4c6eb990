"""Lets go of the GPUs, for a reset or a driver's reload, and takes them back."""

import logging
import math

import anyio

from gpustream.errors import GpustreamError
from gpustream.runtime.pipeline import Pipeline, own_event
from gpustream.units import format_duration
from gpustream.wakeup import Signal
from gpustream.watch.pool import EnginePool

logger = logging.getLogger(__name__)

# Within the time that a command waits for its answer.
_PATIENCE_SECONDS = 3.0


class GpuRelease:
    def __init__(self, flow: Pipeline) -> None:
        self._flow = flow
        self._engines: EnginePool | None = None
        self._ends = math.inf
        self._changed = Signal()

    async def run(self, engines: EnginePool) -> None:
        """Resumes when the time is up, since a node that nobody watches must not be forgotten."""
        self._engines = engines
        while True:
            with anyio.CancelScope(deadline=self._ends):
                await self._changed.wait()
            if anyio.current_time() >= self._ends:
                self._resume(engines, "as the time is up")

    async def release(self, seconds: float, user: str) -> None:
        """Raises GpustreamError unless the GPUs are free."""
        engines = self._require_engines()
        self._ends = anyio.current_time() + seconds
        self._changed.notify()
        engines.set_released(True)
        self._tell(
            "release", f"the GPUs are released by {user}, for {format_duration(seconds)} at most"
        )
        with anyio.move_on_after(_PATIENCE_SECONDS):
            while engines.holds_gpus():  # noqa: ASYNC110 - a process's exit has no event
                await anyio.sleep(0.02)
            return
        raise GpustreamError("a driver process is stuck in the kernel, and still holds the GPUs")

    async def resume(self, user: str) -> bool:
        """Whether the drivers are open again. If not, they are being tried."""
        engines = self._require_engines()
        if engines.is_released:
            self._resume(engines, f"at the word of {user}")
        with anyio.move_on_after(_PATIENCE_SECONDS):
            while not engines.are_open():  # noqa: ASYNC110
                await anyio.sleep(0.02)
        return engines.are_open()

    def _resume(self, engines: EnginePool, why: str) -> None:
        self._ends = math.inf
        self._changed.notify()
        engines.set_released(False)
        self._tell("resume", f"taking the GPUs back, {why}")

    def _require_engines(self) -> EnginePool:
        if not self._engines:
            raise GpustreamError("the agent is still starting")
        return self._engines

    def _tell(self, event: str, message: str) -> None:
        logger.info("%s", message)
        self._flow.inject([own_event(event, self._flow.node_tags, message, {})])
