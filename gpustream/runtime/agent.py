"""Runs a pipeline: starts its parts, keeps its clock, and stops it in order."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, nullcontext

import anyio
import anyio.to_thread
from anyio.abc import TaskGroup

from gpustream.config.loader import PipelineConfig
from gpustream.errors import GpustreamError
from gpustream.faults.dedup import FaultDeduplicator
from gpustream.runtime import state_owner
from gpustream.runtime.downtime import Downtime
from gpustream.runtime.gpu_presence import GpuPresence
from gpustream.runtime.gpu_release import GpuRelease
from gpustream.runtime.job_requests import JobRequests
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.reload import Reloader
from gpustream.runtime.self_metrics import SelfMetrics
from gpustream.runtime.sink_alerts import SinkAlerts
from gpustream.runtime.source_set import SourceSet
from gpustream.sources.base import SourceContext
from gpustream.storage.queue import Counts
from gpustream.storage.store import State, Store
from gpustream.watch.pool import EnginePool, open_pool
from gpustream.wording import counted

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 5.0
_LAST_SAVE_SECONDS = 1.0
_TICK_SECONDS = 1.0
_STATE_SECONDS = 10.0
# For the samples that were on their way when the clock was read.
_CLOCK_LAG_SECONDS = 0.5

Service = Callable[["Agent"], AbstractAsyncContextManager[object]]


class Agent:
    def __init__(self, pipeline: PipelineConfig) -> None:
        self.started, self.stopping = anyio.Event(), anyio.Event()
        self.store = Store(pipeline.state_dir)
        self.flow = Pipeline(pipeline, self.store, on_reader_gone=self.stop)
        self.store.on_late_state = self.flow.restore
        self.store.is_state_due = self._is_state_due
        self.presence = GpuPresence(self.flow, self.store, lambda: self.inlets.intakes)
        self.inlets: SourceSet = SourceSet(self.flow, self.presence)
        self.reloader = Reloader(self.flow, self.inlets)
        self.release = GpuRelease(self.flow)
        self.desk = JobRequests(self.flow, self.store)
        self.downtime = Downtime()
        self.figures = SelfMetrics(self.flow, self.store, self.inlets, self.reloader, self.downtime)
        self.sink_alerts = SinkAlerts(self.flow, self.store, self.inlets)
        self.inlets.before_batch = self.desk.catch_up
        self.engines: EnginePool | None = None
        self._reading = anyio.CancelScope()
        self._draining = anyio.CancelScope()
        self._state_times: tuple[float, float] | None = None
        self._left_behind: str | None = None
        self._has_opened = self._is_interrupted = False

    @property
    def pipeline(self) -> PipelineConfig:
        return self.flow.pipeline

    def stop(self) -> None:
        """Stop the run on request. Records that stay unsent do not make it exit 1."""
        self._is_interrupted = True
        self._wind_down()

    def require_nothing_lost(self) -> None:
        """After `run`: raise GpustreamError if it ended by itself, having lost records."""
        if not self._is_interrupted and (loss_messages := self.sink_alerts.loss_messages()):
            raise GpustreamError(f"not every record was delivered: {'; '.join(loss_messages)}")

    def _wind_down(self) -> None:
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
            self._left_behind = await anyio.to_thread.run_sync(
                state_owner.prepare, self.pipeline, abandon_on_cancel=True
            )
            await self.store.open()
            self.flow.restore()
            self.inlets.restore(self.pipeline.sources, self.store.saved)
            self.flow.outlets.claim(stack.enter_context(ExitStack()))
            await stack.enter_async_context(service(self) if service else nullcontext())
            async with anyio.create_task_group() as saving:
                await self._run_parts(saving, duration)
                self.downtime.note_clean_stop()
                self.store.close()
                saving.cancel_scope.deadline = anyio.current_time() + _LAST_SAVE_SECONDS
        self._log_counts()
        if self.inlets.failure:
            raise self.inlets.failure

    def _state(self, is_routine: bool) -> State:
        """Little while only samples have changed it, and not for long. It is most of a save."""
        if self.pipeline.is_fleet:  # whose state is worked out again from Kafka
            return {}
        if is_routine and self._can_lag():
            return self.flow.pressing_state()
        now = anyio.current_time()
        self._state_times = self._state_times[0] if self._state_times else now, now
        state = self.flow.state() | self.inlets.state() | self.presence.state()
        state |= self.downtime.state() | self.desk.state()
        return state | {"gpus": self.engines.inventories()} if self.engines else state

    def _is_state_due(self) -> bool:
        return not self.pipeline.is_fleet and (self.flow.is_pressing() or not self._can_lag())

    def _can_lag(self) -> bool:
        if not self._state_times:
            return False
        first, last = self._state_times
        is_recent = anyio.current_time() - last < min(_STATE_SECONDS, last - first)
        return is_recent and self.flow.can_lag()

    async def _run_parts(self, saving: TaskGroup, duration: float | None) -> None:
        async with anyio.create_task_group() as background:
            with self._reading:
                await self._read_all(saving, background, duration)
            if self._has_opened:
                self.sink_alerts.review()
                self.flow.finish()
                with self._draining:
                    await self.flow.outlets.drain(waits_until_empty=not self.stopping.is_set())
            background.cancel_scope.cancel()

    async def _read_all(
        self, saving: TaskGroup, background: TaskGroup, duration: float | None
    ) -> None:
        host, remembered = self.pipeline.host, self.store.saved.get("gpus")
        async with open_pool(host, remembered) as engines, AsyncExitStack() as stack:
            stack.push_async_callback(self.inlets.close)
            self.engines = self.figures.engines = engines
            tags, fleet = self.pipeline.tags, self.flow.fleet
            is_state_lost = bool(self.store.loss and not self.store.loss.is_restored)
            context = SourceContext(
                host,
                engines,
                FaultDeduplicator(),
                self.figures.samples,
                None,
                tags,
                fleet,
                is_state_lost,
            )
            if not await self.inlets.open(context):
                return
            self._has_opened = True
            self.sink_alerts.begin()
            if any(source.live for source in self.pipeline.sources):
                self.downtime.begin(self.store.saved)
            self.flow.outlets.start(background)
            await self.desk.finish_earlier_boots()
            self.flow.begin()
            if self._left_behind:
                logger.warning("%s", self._left_behind)
                self.sink_alerts.note_abandoned_state(self._left_behind)
            self.presence.begin(engines)
            await self.desk.begin(engines)
            self.started.set()
            with anyio.CancelScope(shield=True):
                await saving.start(self.store.run, self._state)
            # Samples need no save, and would else overtake the news of a boot or a restart.
            await self.store.flush()
            background.start_soon(self._stop_after, math.inf if duration is None else duration)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._follow_clock)
                tasks.start_soon(self.reloader.note_owner)
                tasks.start_soon(self.presence.reopen_drivers)
                tasks.start_soon(self.desk.run)
                tasks.start_soon(self.reloader.run)
                tasks.start_soon(self.reloader.follow)
                tasks.start_soon(self.release.run, engines)
                if not await self.inlets.read(context):
                    self._wind_down()
                tasks.cancel_scope.cancel()

    async def _follow_clock(self) -> None:
        while True:
            # Read before the sleep: if the agent stalls in it, what piles up is from later.
            before = anyio.current_time()
            await anyio.sleep(_TICK_SECONDS)
            self.flow.tick(anyio.current_time() - before + _CLOCK_LAG_SECONDS)
            self.sink_alerts.tick()
            self.inlets.note_recoveries()
            self.flow.troubles.fire_due()
            self.presence.review()

    async def _stop_after(self, seconds: float) -> None:
        await anyio.sleep(seconds)
        self._wind_down()

    def _log_counts(self) -> None:
        if not self._has_opened:
            return
        for name, queue in self.store.queues.by_name.items():
            own = self.sink_alerts.counts_of_this_run(name)
            is_kept = queue.is_on_disk and not any(lane.count_unfiled() for lane in queue.lanes)
            if name not in self.counts() and (is_kept or queue in self.store.queues.in_use):
                continue
            fate = " (in the spool)" if is_kept else " (those in memory are lost)"
            logger.log(
                logging.WARNING if own.dropped or own.rejected or own.queued else logging.DEBUG,
                "%s: of %s, %s written, %s dropped, %s rejected and %s left unsent%s",
                name,
                counted(own.received, "record"),
                *(f"{count:,}" for count in (own.written, own.dropped, own.rejected, own.queued)),
                fate * bool(own.queued),
            )
