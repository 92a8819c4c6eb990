"""Makes a running agent read its pipeline file again.

The new file is checked in full before anything changes, so a bad edit leaves the old pipeline
running.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import anyio
import anyio.to_thread

from gpustream.config.model import PipelineConfig
from gpustream.errors import GpustreamError, describe
from gpustream.runtime import state_owner
from gpustream.runtime.fleet.copy import FleetCopy
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.server_link import ServerLink
from gpustream.runtime.source_set import SourceSet
from gpustream.sinks.base import View
from gpustream.wakeup import Signal

logger = logging.getLogger(__name__)

_FOLLOW_SECONDS = 3.0


class Reloader:
    """This carries out one reload at a time. Requests that come meanwhile share the next one."""

    def __init__(
        self, pipeline: Pipeline, sources: SourceSet, fleet: FleetCopy, server: ServerLink
    ) -> None:
        self.count = 0
        self.error: str | None = None
        """This says why the last reload was refused. It is None if that reload succeeded."""
        self.problems: list[str] = []
        """These are the errors of the sources that the last reload could not open."""
        self._pipeline, self._sources, self._fleet = pipeline, sources, fleet
        self._server = server
        self._asked = self._answered = 0
        self._changed = Signal()

    def request(self) -> None:
        """Ask for a reload, without waiting for it."""
        self._asked += 1
        self._changed.notify()

    async def reload(self) -> str | None:
        """Ask for a reload and wait for it. Return why it was refused, or None."""
        self.request()
        asked = self._asked
        while self._answered < asked:
            await self._changed.wait()
        return self.error

    async def note_owner(self) -> None:
        """Record in the state folder which pipeline file it belongs to."""
        config = self._pipeline.config
        await anyio.to_thread.run_sync(state_owner.record, config, abandon_on_cancel=True)

    async def run(self) -> None:
        """Carry out reloads as they are requested, until cancelled."""
        while True:
            while self._answered == (asked := self._asked):
                await self._changed.wait()
            try:
                await self._switch_to(await self._load())
            except GpustreamError as error:
                self.error = str(error)
                for line in ("not reloaded; the old pipeline runs on", *self.error.splitlines()):
                    logger.error("%s", line)
            self._answered = asked
            self._changed.notify()
            await self.note_owner()

    async def follow(self) -> None:
        """If the file is followed, ask for a reload whenever it has changed and then stayed the
        same.
        """
        if not (file := self._pipeline.config.file) or not file.is_followed:
            return
        loaded = seen = await anyio.to_thread.run_sync(_stamp, file.path, abandon_on_cancel=True)
        while True:
            await anyio.sleep(_FOLLOW_SECONDS if seen == loaded else _FOLLOW_SECONDS / 10)
            now = await anyio.to_thread.run_sync(_stamp, file.path, abandon_on_cancel=True)
            if now == seen != loaded:
                loaded = now
                self.request()
            seen = now

    async def _load(self) -> PipelineConfig:
        """Return the new pipeline. Raise GpustreamError if the agent cannot switch to it."""
        old = self._pipeline.config
        if not old.file:
            raise GpustreamError("this agent was not started from a pipeline file")
        # This runs in a thread, since a new kind of sink can take half a second to import.
        new = await anyio.to_thread.run_sync(old.file.load, abandon_on_cancel=True)
        if change := next(_changes_that_need_a_restart(old, new), None):
            raise GpustreamError(f"{old.file.path}: {change}, which takes a restart")
        return new

    async def _switch_to(self, config: PipelineConfig) -> None:
        """Take the new views' ports, which may still fail, and then swap the pipeline."""
        with ExitStack() as claims:
            for view in (entry.sink for entry in config.sinks if isinstance(entry.sink, View)):
                try:
                    view.reclaim(claims)
                except Exception as error:
                    raise GpustreamError(f"{view.options.name}: {describe(error)}") from None
            claims.pop_all()
        for warning in config.warnings:
            logger.warning("%s", warning)
        self._pipeline.reconfigure(config)
        self._fleet.reconfigure()
        self._server.reconfigure()
        self.problems = await self._sources.replace(config.sources)
        self._fleet.keep_sources([running.source for running in self._sources.running])
        self.count, self.error = self.count + 1, None
        logger.info("reloaded %s", config.file and config.file.path)


def _changes_that_need_a_restart(old: PipelineConfig, new: PipelineConfig) -> Iterator[str]:
    """Describe each difference that a running agent cannot apply."""
    for key in ("name", "host", "state_dir", "socket"):
        if (before := getattr(old, key)) != (after := getattr(new, key)):
            yield f"`{key}` would change from {before} to {after}"
    if old.policy.rereads_input != new.policy.rereads_input:
        yield "a `kafka` source would be added or removed"
    if old.is_server != new.is_server:
        yield "a `server` source would be added or removed"
    if old.api != new.api:
        yield "`api` would change"


def _stamp(path: Path) -> object:
    """Return a value that changes whenever the file is written or replaced."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
