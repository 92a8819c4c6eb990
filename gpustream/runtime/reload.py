"""Has a running agent take up its pipeline file again."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import anyio
import anyio.to_thread

from gpustream.config.loader import PipelineConfig
from gpustream.errors import GpustreamError, describe
from gpustream.runtime import state_owner
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.source_set import SourceSet
from gpustream.sinks.base import View
from gpustream.wakeup import Signal

logger = logging.getLogger(__name__)

_FOLLOW_SECONDS = 3.0


class Reloader:
    def __init__(self, flow: Pipeline, inlets: SourceSet) -> None:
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

    async def note_owner(self) -> None:
        pipeline = self._flow.pipeline
        await anyio.to_thread.run_sync(state_owner.record, pipeline, abandon_on_cancel=True)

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
            await self.note_owner()

    async def follow(self) -> None:
        """Reloads when the file has changed, and then stood still."""
        if not (origin := self._flow.pipeline.origin) or not origin.is_followed:
            return
        loaded = seen = await anyio.to_thread.run_sync(_stamp, origin.path, abandon_on_cancel=True)
        while True:
            await anyio.sleep(_FOLLOW_SECONDS if seen == loaded else _FOLLOW_SECONDS / 10)
            now = await anyio.to_thread.run_sync(_stamp, origin.path, abandon_on_cancel=True)
            if now == seen != loaded:
                loaded = now
                self.ask()
            seen = now

    async def _load(self) -> PipelineConfig:
        old = self._flow.pipeline
        if not old.origin:
            raise GpustreamError("this agent was not started from a pipeline file")
        # In a thread, since a new kind of sink can take half a second to import.
        new = await anyio.to_thread.run_sync(old.origin.load, abandon_on_cancel=True)
        if change := next(_lasting_changes(old, new), None):
            raise GpustreamError(f"{old.origin.path}: {change}, which takes a restart")
        return new

    async def _take_over(self, pipeline: PipelineConfig) -> None:
        with ExitStack() as claims:
            for view in (b.sink for b in pipeline.branches if isinstance(b.sink, View)):
                try:
                    view.reclaim(claims)
                except Exception as error:
                    raise GpustreamError(f"{view.options.name}: {describe(error)}") from None
            claims.pop_all()
        for warning in pipeline.warnings:
            logger.warning("%s", warning)
        self._flow.reconfigure(pipeline)
        self.problems = await self._inlets.replace(pipeline.sources)
        self.count, self.error = self.count + 1, None
        logger.info("reloaded %s", pipeline.origin and pipeline.origin.path)


def _lasting_changes(old: PipelineConfig, new: PipelineConfig) -> Iterator[str]:
    """Those that a running agent cannot make."""
    for key in ("name", "host", "state_dir", "socket"):
        if (before := getattr(old, key)) != (after := getattr(new, key)):
            yield f"`{key}` would change from {before} to {after}"
    if old.is_fleet != new.is_fleet:
        yield "a `kafka` source would come or go"
    if old.api != new.api:
        yield "`api` would change"
    if old.is_fleet:
        if old.tags != new.tags:
            yield "`tags` would change behind Kafka"
        kept = {branch.sink.options.name for branch in new.branches}
        for branch in old.branches:
            if (name := branch.sink.options.name) not in kept:  # its queue would never be read
                yield f"the sink {name!r} would go from behind Kafka"


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
