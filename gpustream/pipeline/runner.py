"""Runs a pipeline: starts its parts, keeps its clock, and stops it in order."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext

import anyio
from anyio.abc import TaskGroup

from gpustream.errors import GpustreamError
from gpustream.health.twins import Twins
from gpustream.pipeline.config import Pipeline
from gpustream.pipeline.flow import Flow
from gpustream.pipeline.intake import Intake
from gpustream.pipeline.queue import Counts
from gpustream.pipeline.store import State, Store
from gpustream.pipeline.troubles import SOURCE_DOWN, STORAGE_DOWN
from gpustream.sources.base import SourceContext
from gpustream.watch.pool import EnginePool, open_pool

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 5.0
_LAST_SAVE_SECONDS = 1.0
_TICK_SECONDS = 1.0
# For the samples that were on their way when the clock was read.
_CLOCK_LAG_SECONDS = 0.5

Service = Callable[["Runner"], AbstractAsyncContextManager[object]]


class Runner:
    def __init__(self, pipeline: Pipeline) -> None:
        self.stopping = anyio.Event()
        self.pipeline = pipeline
        self.store = Store(pipeline.state_dir)
        self.flow = Flow(pipeline, self.store, on_reader_gone=self.stop)
        self.store.on_late_state = self.flow.restore
        self.intakes: list[Intake] = []
        self.engines: EnginePool | None = None
        self._reading = anyio.CancelScope()
        self._draining = anyio.CancelScope()
        self._has_begun = False
        self._failure: GpustreamError | None = None

    def stop(self) -> None:
        """Stop reading, and give the sinks DRAIN_SECONDS to take what is queued."""
        if not self.stopping.is_set():
            self.stopping.set()
            self._reading.cancel()
            self._draining.deadline = anyio.current_time() + DRAIN_SECONDS

    def counts(self) -> dict[str, Counts]:
        return self.flow.outlets.counts()

    async def run(self, duration: float | None = None, service: Service | None = None) -> None:
        """Until `stop`, the end of `duration`, or the end of every source and every queue.

        `service` is entered once the state is restored. Raises GpustreamError if the state cannot
        be used, or a source fails that the run cannot do without.
        """
        async with AsyncExitStack() as stack:
            stack.callback(self.store.abandon)
            await self.store.open()
            self._restore()
            await stack.enter_async_context(service(self) if service else nullcontext())
            async with anyio.create_task_group() as saving:
                await self._run_parts(saving, duration)
                self.store.close()
                saving.cancel_scope.deadline = anyio.current_time() + _LAST_SAVE_SECONDS
        self._log_counts()
        if self._failure:
            raise self._failure

    def _restore(self) -> None:
        self.flow.restore()
        saved = self.store.saved
        self.intakes = [
            Intake(s, saved.get(f"source/{s.options.name}")) for s in self.pipeline.sources
        ]

    def _state(self) -> State:
        state = self.flow.state() | {f"source/{i.name}": i.position for i in self.intakes}
        return state | {"gpus": self.engines.inventories()} if self.engines else state

    async def _run_parts(self, saving: TaskGroup, duration: float | None) -> None:
        async with anyio.create_task_group() as background:
            with self._reading:
                await self._read_all(saving, background, duration)
            if self._has_begun:
                self.flow.finish()
                with self._draining:
                    await self.flow.outlets.drain()
            background.cancel_scope.cancel()

    async def _read_all(
        self, saving: TaskGroup, background: TaskGroup, duration: float | None
    ) -> None:
        host = self.pipeline.host
        async with (
            open_pool(host, self.store.saved.get("gpus")) as engines,
            AsyncExitStack() as opened,
        ):
            self.engines, context = engines, SourceContext(host, engines, Twins())
            for intake in self.intakes:
                opened.push_async_callback(intake.close)
                await intake.open(context)
                if intake.problem and (intake.source.options.required or not intake.source.live):
                    break
            if failed := next(filter(self._is_fatal, self.intakes), None):
                self._fail(failed)
                return
            self._has_begun = True
            self.flow.outlets.start(background)
            self.flow.begin()
            saving.start_soon(self.store.run, self._state)
            background.start_soon(self._stop_after, math.inf if duration is None else duration)
            async with anyio.create_task_group() as clock:
                clock.start_soon(self._follow_clock)
                async with anyio.create_task_group() as readers:
                    for intake in self.intakes:
                        readers.start_soon(self._read, intake, context)
                clock.cancel_scope.cancel()

    async def _read(self, intake: Intake, context: SourceContext) -> None:
        while True:
            if intake.is_open:
                await intake.read(self.flow.take, self.flow.outlets.wait_for_room)
            if not intake.source.live:
                self.flow.catch_up()
            if intake.has_ended:
                if intake.source.is_endless() and any(other.is_open for other in self.intakes):
                    intake.problem = "its input has ended"
                    self._report_down(intake, "")
                return
            if self._is_fatal(intake):
                self._fail(intake)
                if intake.source.live:
                    self.stop()
                elif len(self.intakes) > 1:  # the exit, which says it too, may be far off
                    logger.error("%s", self._failure)
                return
            self._report_down(intake, "; will keep trying")
            await intake.reopen(context)

    def _is_fatal(self, intake: Intake) -> bool:
        if not intake.problem or not intake.source.live:
            return bool(intake.problem)
        if (required := intake.source.options.required) is None:
            return not any(other.is_open for other in self.intakes)
        return required

    def _fail(self, intake: Intake) -> None:
        self._failure = GpustreamError(
            # Such a message is a page of its own.
            intake.problem if "\n" in str(intake.problem) else f"{intake.name}: {intake.problem}"
        )

    def _report_down(self, intake: Intake, prospect: str) -> None:
        problem = f"{intake.name}: {intake.summary()}"
        if intake.is_news(problem):
            logger.warning("%s%s", problem, prospect)
        self.flow.troubles.report(SOURCE_DOWN, intake.name, problem)

    async def _follow_clock(self) -> None:
        troubles = self.flow.troubles
        while True:
            # Read before the sleep: if the agent stalls in it, what piles up is from later.
            before = anyio.current_time()
            await anyio.sleep(_TICK_SECONDS)
            self.flow.tick(anyio.current_time() - before + _CLOCK_LAG_SECONDS)
            troubles.report(STORAGE_DOWN, "state", self.store.problem)
            for intake in self.intakes:
                if intake.has_recovered:
                    if intake.is_news(""):
                        logger.info("%s: working again", intake.name)
                    troubles.report(SOURCE_DOWN, intake.name, None)

    async def _stop_after(self, seconds: float) -> None:
        await anyio.sleep(seconds)
        self.stop()

    def _log_counts(self) -> None:
        for name, counts in self.counts().items() if self._has_begun else ():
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
