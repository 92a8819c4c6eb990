"""Runs all of a pipeline's sources, and decides what the failure of one means for the run.

A source that the run can do without raises `source_down`, and is opened again. One that is
`required`, or that was the last one working, ends the run. So does a recording that cannot be read,
once the other sources have ended.
"""

import logging
from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import TaskGroup

from gpustream.config.registry import is_built_in
from gpustream.errors import GpustreamError
from gpustream.records import SOURCE_DOWN
from gpustream.runtime.chain import is_same
from gpustream.runtime.gpu_presence import GpuPresence
from gpustream.runtime.inputs.input_set import InputSet
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.running_source import RunningSource
from gpustream.sources.base import Source, SourceContext, services_of
from gpustream.storage.store import State
from gpustream.timings import Timings
from gpustream.wakeup import Signal
from gpustream.wording import still_trying

logger = logging.getLogger(__name__)

# This is shorter than the time that `gpustream reload` waits for its answer.
_OPEN_WAIT_SECONDS = 2.0
# The kernel log may say why a driver does not open, which makes a better page, so it gets this
# long.
_LOG_FIRST_SECONDS = 0.5
# These are keys of the saved state. The types are saved as the names of the sources' classes.
_POSITION_PREFIX, _TYPES_KEY = "source/", "source_types"


class SourceSet:
    """This reads each source in a task of its own, and swaps changed sources at a reload."""

    def __init__(
        self,
        pipeline: Pipeline,
        inputs: InputSet,
        presence: GpuPresence,
        timings: Timings,
        before_batch: Callable[[], Awaitable[None]],
    ) -> None:
        """`before_batch` is awaited before each batch of any source is committed."""
        self.running: list[RunningSource] = []
        self.failure: GpustreamError | None = None
        """This is the error that the run must end with, if a source has failed fatally."""
        self._pipeline, self._inputs, self._presence = pipeline, inputs, presence
        self._timings, self._before_batch = timings, before_batch
        self._readers: dict[RunningSource, anyio.CancelScope] = {}
        self._changed = Signal()
        self._positions: State = {}
        self._renamed_keys: set[str] = set()
        self._is_replacing = self._must_stop = self._may_have_unused_drivers = False
        self._tasks: TaskGroup | None = None
        self._context: SourceContext | None = None

    def restore(self, saved: State) -> None:
        """Set up the pipeline's sources, each at the position that an earlier run saved."""
        sources = self._pipeline.config.sources
        self._positions = {key: saved[key] for key in saved if key.startswith(_POSITION_PREFIX)}
        self._follow_renames(sources, saved.get(_TYPES_KEY, {}))
        self.running = [self._new_running_source(source) for source in sources]

    def state(self) -> State:
        """Return each source's position and type, for the caller to save."""
        state: State = dict.fromkeys(self._renamed_keys)
        state |= {_POSITION_PREFIX + each.name: each.position for each in self.running}
        return state | {_TYPES_KEY: self._types()}

    async def open(self, context: SourceContext) -> bool:
        """Open every source, and return whether the run can begin. If not, `failure` says why."""
        self._context = context
        services_of(context).engines.let_gather(self._pipeline.config.all_sinks_batch)
        for running in sorted(self.running, key=lambda each: each.source.traits.reads_first):
            await running.open(context)
            if running.problem and (running.source.options.required or running.reads_a_recording):
                break
        if failed := next(filter(self._is_fatal, self.running), None):
            self._fail(failed)
        return not failed

    async def read(self) -> bool:
        """Read until every source has ended. Return False at once if a failure must end the run
        now.
        """
        async with anyio.create_task_group() as self._tasks:
            for running in sorted(
                self.running, key=lambda each: not each.source.traits.reads_first
            ):
                self._start(running)
            while self._has_work() and not self._must_stop:
                await self._changed.wait()
            self._tasks.cancel_scope.cancel()
        return not self._must_stop

    async def replace(self, sources: list[Source]) -> list[str]:
        """Switch to a reloaded pipeline's sources, and return the errors of those that fail to
        open.

        A source whose options have not changed reads on undisturbed.
        """
        assert self._context
        engines = services_of(self._context).engines
        engines.let_gather(self._pipeline.config.all_sinks_batch)
        names = [str(source.options.name) for source in sources]
        kept = {
            running.name: running
            for running in self.running
            if any(is_same(running.source, source) for source in sources)
        }
        going = {running for running in self.running if running.name not in kept}
        self._is_replacing = True
        try:
            for running in going & self._readers.keys():
                self._readers[running].cancel()
            while going & self._readers.keys():
                await self._changed.wait()
            for running in going:
                if running.name not in names:  # It may have failed while it was being stopped.
                    self._pipeline.agent_alerts.recover(SOURCE_DOWN, running.name)
            self._positions |= self.state()
            self._follow_renames(sources, self._types())
            engines.close_unused(only_simulated=True)
            self.running = [
                kept.get(name) or self._new_running_source(source)
                for name, source in zip(names, sources, strict=True)
            ]
            new = [running for running in self.running if running.name not in kept]
            self._may_have_unused_drivers = True
            for running in new:
                self._start(running, is_new=True)
            with anyio.move_on_after(_OPEN_WAIT_SECONDS):
                while any(running.is_starting for running in new):
                    await self._changed.wait()
            self._close_unused_drivers()
            return [f"{running.name}: {running.summary()}" for running in new if running.problem]
        finally:
            self._is_replacing = False
            self._changed.notify()

    def tick(self) -> None:
        """Bring `source_down` up to date for each open source, and close unused drivers."""
        self._close_unused_drivers()
        for running in self.running:
            if running.is_open and (outage := running.source.outage()):
                if running.should_log(problem := f"{running.name}: {outage}"):
                    logger.warning("%s", still_trying(problem))
                self._pipeline.agent_alerts.report(SOURCE_DOWN, running.name, problem)
            elif running.has_recovered:
                if running.should_log(""):
                    logger.info("%s: working again", running.name)
                self._pipeline.agent_alerts.recover(SOURCE_DOWN, running.name)

    async def close(self) -> None:
        """Close every source that is still open."""
        for running in reversed(self.running):
            await running.close()

    def _types(self) -> dict[str, str]:
        return {running.name: type(running.source).__name__ for running in self.running}

    def _follow_renames(self, sources: list[Source], old_types: dict[str, str]) -> None:
        """Give a new source the position of a built-in one of its type that has gone.

        A log that was read again would raise the alerts that have been dealt with. A position has
        the path of its log, so one that is of no use is ignored.
        """
        names = {str(source.options.name) for source in sources}
        gone = {
            kind: _POSITION_PREFIX + name for name, kind in old_types.items() if name not in names
        }
        for source in filter(is_built_in, sources):
            is_new = source.options.name not in old_types
            if is_new and (old_key := gone.pop(type(source).__name__, None)):
                position = self._positions.pop(old_key, None)
                self._positions.setdefault(f"{_POSITION_PREFIX}{source.options.name}", position)
                self._renamed_keys.add(old_key)

    def _new_running_source(self, source: Source) -> RunningSource:
        position = self._positions.get(f"{_POSITION_PREFIX}{source.options.name}")
        return RunningSource(source, position, self._inputs.for_source(source), self._timings)

    def _close_unused_drivers(self) -> None:
        """Close the drivers that a reload has left unused, unless a source may be about to use
        one."""
        is_starting = any(running.is_starting for running in self.running)
        if self._context and self._may_have_unused_drivers and not is_starting:
            self._may_have_unused_drivers = False
            services_of(self._context).engines.close_unused()

    def _has_work(self) -> bool:
        """Return whether a source that keeps the run going is still being read."""
        main = [running for running in self.running if not running.source.is_auxiliary]
        return self._is_replacing or any(each in self._readers for each in main or self.running)

    def _is_any_open(self) -> bool:
        return any(each.is_open and not each.source.is_auxiliary for each in self.running)

    def _start(self, running: RunningSource, is_new: bool = False) -> None:
        """Start the task that reads a source. One that a reload has added is opened first."""
        assert self._tasks and self._context
        context = self._context
        scope = self._readers[running] = anyio.CancelScope()

        async def read() -> None:
            try:
                with scope:
                    if is_new:
                        await running.open(context)
                        # The old pipeline has gone, and ending the run is worse than any alert.
                        running.failure_is_never_fatal = bool(running.problem)
                        self._changed.notify()
                    await self._read(running, context)
            finally:
                del self._readers[running]
                self._changed.notify()

        self._tasks.start_soon(read)

    async def _read(self, running: RunningSource, context: SourceContext) -> None:
        """Read a source until it ends or fails fatally, and open it again after other failures."""
        engines = services_of(context).engines
        while True:
            if running.is_open:
                await running.read(self._before_batch, self._pipeline.sinks.wait_for_room)
            if running.reads_a_recording:
                self._inputs.recorded.end_recording()
            if running.has_ended:
                if running.source.is_endless() and self._is_any_open():
                    running.problem = "its input has ended"
                    self._report_down(running, is_final=True)
                return
            if engines.is_released:  # An operator has the GPUs, which may be all that is wrong.
                while engines.is_released:  # noqa: ASYNC110
                    await anyio.sleep(0.2)
                await running.open(context)
                continue
            if self._is_fatal(running):
                self._fail(running)
                if not running.reads_a_recording:
                    self._must_stop = True
                elif len(self.running) > 1:  # The other sources go on, so the exit may be far off.
                    logger.error("%s", self.failure)
                return
            self._report_down(running)
            await running.reopen(context)

    def _is_fatal(self, running: RunningSource) -> bool:
        if not running.problem or running.failure_is_never_fatal:
            return False
        if running.reads_a_recording:
            return True
        if (required := running.source.options.required) is None:
            return not self._is_any_open() and not self._pipeline.config.policy.waits_for_sources
        return required

    def _fail(self, running: RunningSource) -> None:
        # A problem of several lines already says what it is about.
        names_its_subject = "\n" in str(running.problem)
        message = running.problem if names_its_subject else f"{running.name}: {running.problem}"
        self.failure = GpustreamError(message)

    def _report_down(self, running: RunningSource, is_final: bool = False) -> None:
        """Raise `source_down`. It is critical if the source reads GPUs that this node has had."""
        problem, alerts = f"{running.name}: {running.summary()}", self._pipeline.agent_alerts
        if running.should_log(problem):
            logger.warning("%s", problem if is_final else still_trying(problem))
        if self._presence.has_had_gpus(running.source):
            problem = f"this node has had GPUs, and they cannot be read; {problem}"
            grace = max(self._presence.driver_grace(), _LOG_FIRST_SECONDS)
            alerts.report(SOURCE_DOWN, running.name, problem, "critical", grace)
        else:
            alerts.report(SOURCE_DOWN, running.name, problem)
