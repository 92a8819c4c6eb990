"""The sources of a running pipeline: which are read, and what a failure of one means."""

import logging
from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import TaskGroup

from gpustream.config.registry import is_built_in
from gpustream.errors import GpustreamError
from gpustream.records import SOURCE_DOWN
from gpustream.runtime.chain import is_same
from gpustream.runtime.gpu_presence import GpuPresence
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.running_source import RunningSource
from gpustream.sources.base import Source, SourceContext
from gpustream.storage.store import State
from gpustream.wakeup import Signal
from gpustream.wording import still_trying

logger = logging.getLogger(__name__)

# Within the time that `gpustream reload` waits for its answer.
_OPEN_PATIENCE_SECONDS = 2.0
# The kernel log may say why a driver does not open, and that is the better page.
_LOG_FIRST_SECONDS = 0.5
_TYPES = "source_types"


def _will_end(source: Source) -> bool:
    """Whether it reads a recording, which is not tried again."""
    return not source.live and not source.is_partitioned


class SourceSet:
    def __init__(self, flow: Pipeline, presence: GpuPresence) -> None:
        self._presence = presence
        self.intakes: list[RunningSource] = []
        self.failure: GpustreamError | None = None
        self.before_batch: Callable[[], Awaitable[None]] | None = None
        self._flow = flow
        self._readers: dict[RunningSource, anyio.CancelScope] = {}
        self._changed = Signal()
        self._positions: State = {}
        self._renamed: set[str] = set()
        self._is_replacing = self._must_stop = self._has_unused_engines = False
        self._running: tuple[TaskGroup, SourceContext] | None = None

    def restore(self, sources: list[Source], saved: State) -> None:
        self._positions = {key: value for key, value in saved.items() if key.startswith("source/")}
        self._follow_renames(sources, saved.get(_TYPES, {}))
        self.intakes = [self._intake(source) for source in sources]

    def state(self) -> State:
        state: State = dict.fromkeys(self._renamed)
        state |= {f"source/{intake.name}": intake.position for intake in self.intakes}
        return state | {_TYPES: self._types()}

    def _types(self) -> dict[str, str]:
        return {intake.name: type(intake.source).__name__ for intake in self.intakes}

    def _follow_renames(self, sources: list[Source], types: dict[str, str]) -> None:
        """Give a new source the position of a built-in one of its type that has gone.

        A log that was read again would raise the alerts that have been dealt with. A position has
        the path of its log, so one that is of no use is ignored.
        """
        names = {str(source.options.name) for source in sources}
        gone = {kind: f"source/{name}" for name, kind in types.items() if name not in names}
        for source in filter(is_built_in, sources):
            if source.options.name not in types and (old := gone.pop(type(source).__name__, None)):
                self._positions.setdefault(
                    f"source/{source.options.name}", self._positions.pop(old, None)
                )
                self._renamed.add(old)

    async def open(self, context: SourceContext) -> bool:
        """Whether the run can begin. If not, `failure` says why."""
        context.engines.let_gather(self._flow.pipeline.all_sinks_batch)
        for intake in sorted(self.intakes, key=lambda one: one.source.reads_first):
            await intake.open(context)
            if intake.problem and (intake.source.options.required or _will_end(intake.source)):
                break
        if failed := next(filter(self._is_fatal, self.intakes), None):
            self._fail(failed)
        return not failed

    async def read(self, context: SourceContext) -> bool:
        """Until all have ended, or one has failed that the run cannot do without; then False."""
        async with anyio.create_task_group() as tasks:
            self._running = tasks, context
            for intake in sorted(self.intakes, key=lambda one: not one.source.reads_first):
                self._start(intake)
            while self._has_work() and not self._must_stop:
                await self._changed.wait()
            tasks.cancel_scope.cancel()
        return not self._must_stop

    async def replace(self, sources: list[Source]) -> list[str]:
        """Those that have not changed read on undisturbed. Returns why others could not open."""
        assert self._running
        context, old = self._running[1], {intake.name: intake for intake in self.intakes}
        context.engines.let_gather(self._flow.pipeline.all_sinks_batch)
        kept = [
            old[n] for s in sources if (n := s.options.name) in old and is_same(old[n].source, s)
        ]
        going = set(self.intakes).difference(kept)
        self._is_replacing = True
        try:
            for intake in going & self._readers.keys():
                self._readers[intake].cancel()
            while going & self._readers.keys():
                await self._changed.wait()
            for name in old.keys() - {source.options.name for source in sources}:
                self._flow.troubles.report(SOURCE_DOWN, name, None)  # if it failed meanwhile
            self._positions |= self.state()
            self._follow_renames(sources, self._types())
            context.engines.close_unused(only_simulated=True)
            by_name = {intake.name: intake for intake in kept}
            self.intakes = [by_name.get(str(s.options.name)) or self._intake(s) for s in sources]
            new = [intake for intake in self.intakes if intake not in kept]
            self._has_unused_engines = True
            for intake in new:
                self._start(intake, is_new=True)
            with anyio.move_on_after(_OPEN_PATIENCE_SECONDS):
                while any(intake.is_starting for intake in new):
                    await self._changed.wait()
            self._close_unused_engines()
            return [f"{intake.name}: {intake.summary()}" for intake in new if intake.problem]
        finally:
            self._is_replacing = False
            self._changed.notify()

    def _close_unused_engines(self) -> None:
        """Not while a source is opening, which may be about to use one."""
        is_starting = any(intake.is_starting for intake in self.intakes)
        if self._running and self._has_unused_engines and not is_starting:
            self._has_unused_engines = False
            self._running[1].engines.close_unused()

    def note_recoveries(self) -> None:
        self._close_unused_engines()
        for intake in self.intakes:
            if intake.has_recovered:
                if intake.is_news(""):
                    logger.info("%s: working again", intake.name)
                self._flow.troubles.report(SOURCE_DOWN, intake.name, None)

    async def close(self) -> None:
        for intake in reversed(self.intakes):
            await intake.close()

    def _has_work(self) -> bool:
        needed = [one for one in self.intakes if not one.source.is_auxiliary] or self.intakes
        return self._is_replacing or any(intake in self._readers for intake in needed)

    def _is_any_open(self) -> bool:
        return any(intake.is_open and not intake.source.is_auxiliary for intake in self.intakes)

    def _intake(self, source: Source) -> RunningSource:
        return RunningSource(source, self._positions.get(f"source/{source.options.name}"))

    def _start(self, intake: RunningSource, is_new: bool = False) -> None:
        assert self._running
        tasks, context = self._running
        scope = self._readers[intake] = anyio.CancelScope()

        async def read() -> None:
            try:
                with scope:
                    if is_new:
                        await intake.open(context)
                        # The old file has gone, and to end the run would be worse than any alert.
                        intake.is_dispensable = bool(intake.problem)
                        self._changed.notify()
                    await self._read(intake, context)
            finally:
                del self._readers[intake]
                self._changed.notify()

        tasks.start_soon(read)

    async def _read(self, intake: RunningSource, context: SourceContext) -> None:
        flow, source = self._flow, intake.source
        while True:
            if intake.is_open:
                await intake.read(flow.take, flow.outlets.wait_for_room, self.before_batch)
            if _will_end(source):
                flow.catch_up()
            if intake.has_ended:
                if source.is_endless() and self._is_any_open():
                    intake.problem = "its input has ended"
                    self._report_down(intake, is_final=True)
                return
            if context.engines.is_released and not intake.is_open:  # which may be all that is wrong
                while context.engines.is_released:  # noqa: ASYNC110
                    await anyio.sleep(0.2)
                await intake.open(context)
                continue
            if self._is_fatal(intake):
                self._fail(intake)
                self._must_stop |= not _will_end(source)
                if _will_end(source) and len(self.intakes) > 1:  # the exit may be far off
                    logger.error("%s", self.failure)
                return
            self._report_down(intake)
            await intake.reopen(context)

    def _is_fatal(self, intake: RunningSource) -> bool:
        if not intake.problem or intake.is_dispensable:
            return False
        if _will_end(intake.source):
            return True
        if (required := intake.source.options.required) is None:
            return not self._is_any_open() and not self._flow.pipeline.is_fleet
        return required

    def _fail(self, intake: RunningSource) -> None:
        is_a_page = "\n" in str(intake.problem)  # and so names what it is about
        self.failure = GpustreamError(
            intake.problem if is_a_page else f"{intake.name}: {intake.problem}"
        )

    def _report_down(self, intake: RunningSource, is_final: bool = False) -> None:
        problem = f"{intake.name}: {intake.summary()}"
        if intake.is_news(problem):
            logger.warning("%s", problem if is_final else still_trying(problem))
        if self._presence.has_had_gpus(intake.source):
            problem = f"this node has had GPUs, and they cannot be read; {problem}"
            grace = max(self._presence.driver_grace(), _LOG_FIRST_SECONDS)
            self._flow.troubles.report(SOURCE_DOWN, intake.name, problem, "critical", grace)
        else:
            self._flow.troubles.report(SOURCE_DOWN, intake.name, problem)
