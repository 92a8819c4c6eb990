"""Has a running agent take up its pipeline file again."""

import logging

import anyio
import anyio.to_thread

from gpustream.errors import GpustreamError
from gpustream.pipeline import config
from gpustream.pipeline.config import Pipeline
from gpustream.pipeline.flow import Flow
from gpustream.pipeline.inlets import Inlets
from gpustream.wakeup import Signal

logger = logging.getLogger(__name__)


class Reloader:
    def __init__(self, flow: Flow, inlets: Inlets) -> None:
        self.count = 0
        self.error: str | None = None
        """Why the file that was last read is not the one that runs."""
        self.problems: list[str] = []
        """The sources that the last reload could not open."""
        self._flow, self._inlets = flow, inlets
        self._asked = self._answered = 0
        self._changed = Signal()

    def ask(self) -> None:
        self._asked += 1
        self._changed.notify()

    async def reload(self) -> str | None:
        """Returns `error`."""
        self.ask()
        asked = self._asked
        while self._answered < asked:
            await self._changed.wait()
        return self.error

    async def run(self) -> None:
        while True:
            while self._answered == (asked := self._asked):
                await self._changed.wait()
            try:
                await self._take_over(await self._load())
            except GpustreamError as error:
                self.error = str(error)
                for line in ("not reloaded; the old pipeline runs on", *self.error.splitlines()):
                    logger.error("%s", line)
            self._answered = asked
            self._changed.notify()

    async def _load(self) -> Pipeline:
        old = self._flow.pipeline
        if not old.path:
            raise GpustreamError("this agent was not started from a pipeline file")
        # In a thread, since a new kind of sink can take half a second to import.
        new = await anyio.to_thread.run_sync(config.load, old.path, abandon_on_cancel=True)
        for key in ("name", "host", "state_dir", "socket"):
            if (before := getattr(old, key)) != (after := getattr(new, key)):
                change = f"`{key}` would change from {before} to {after}"
                raise GpustreamError(f"{old.path}: {change}, which takes a restart")
        return new

    async def _take_over(self, pipeline: Pipeline) -> None:
        for warning in pipeline.warnings:
            logger.warning("%s", warning)
        self._flow.reconfigure(pipeline)
        self.problems = await self._inlets.replace(pipeline.sources)
        self.count, self.error = self.count + 1, None
        logger.info("reloaded %s", pipeline.path)
