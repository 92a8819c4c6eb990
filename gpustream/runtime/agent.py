"""Builds the parts of a running pipeline, starts them, and stops them in order.

    SourceSet -> inputs/ -> Pipeline -> SinkSet -> Store (queues) -> Delivery -> each sink

A `kafka` source's records take another way to the same `SinkSet`, which `fleet/` describes,
and so do a `server` source's, through `server_link`.
Everything runs on one event loop. Each source and each sink has a task, the store has one that
saves, and a tick once a second advances time and runs the agent's checks on itself. Commands reach
the agent only through `Operations`.
"""

import logging
import math
import os
from collections import deque
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, nullcontext

import anyio
import anyio.to_thread
from anyio.abc import TaskGroup

from gpustream.alerts.history import AlertHistory
from gpustream.alerts.log import AlertLog
from gpustream.config.model import PipelineConfig
from gpustream.errors import GpustreamError
from gpustream.node import now_us
from gpustream.recorder.folder import FOLDER_NAME
from gpustream.runtime import state_owner
from gpustream.runtime.checkpoint import GPUS_KEY, Checkpointer
from gpustream.runtime.downtime import Downtime
from gpustream.runtime.fleet.copy import FleetCopy
from gpustream.runtime.gpu_presence import GpuPresence
from gpustream.runtime.gpu_release import GpuRelease
from gpustream.runtime.heartbeats import Heartbeats
from gpustream.runtime.inputs.input_set import InputSet
from gpustream.runtime.job_requests import JobRequests
from gpustream.runtime.node_silences import NodeSilences
from gpustream.runtime.open_drivers import OpenDrivers
from gpustream.runtime.operations import Operations
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.reload import Reloader
from gpustream.runtime.self_checks.monitor import SelfMonitor
from gpustream.runtime.self_metrics import SelfMetrics
from gpustream.runtime.server_link import ServerLink
from gpustream.runtime.sink_set import SinkSet
from gpustream.runtime.source_set import SourceSet
from gpustream.runtime.steps import Finish
from gpustream.sources.base import SourceContext
from gpustream.sources.services import AgentServices
from gpustream.storage.queue import Counts
from gpustream.storage.store import Store
from gpustream.timings import Timings
from gpustream.watch.pool import EnginePool, open_pool

logger = logging.getLogger(__name__)

_LAST_SAVE_SECONDS = 1.0
# Time is advanced to this long before a tick began, since samples from then may still be coming.
_CLOCK_LAG_SECONDS = 0.5

Service = Callable[[Operations], AbstractAsyncContextManager[object]]
"""A service, such as the control socket, runs beside the pipeline for as long as it is entered."""


class Agent:
    """This runs one pipeline, once."""

    def __init__(self, config: PipelineConfig, timings: Timings | None = None) -> None:
        self.started = anyio.Event()
        """This is set once the sources are open and the saved state has been dealt with."""
        self.stopping = anyio.Event()
        self._timings = timings = timings or Timings()
        self._store = store = Store(config.state_dir, timings)
        alert_log = AlertLog(_origin_of(config), AlertHistory())
        sinks = SinkSet(store, alert_log, timings, on_reader_gone=self.stop)
        self.pipeline = pipeline = Pipeline(config, sinks, alert_log)
        self._inputs = inputs = InputSet(pipeline)
        self._fleet = fleet = FleetCopy(pipeline, store, timings, self.stopping)
        self._server = server = ServerLink(pipeline, store)
        self._drivers = drivers = OpenDrivers()
        self._downtime = downtime = Downtime()
        self._presence = presence = GpuPresence(pipeline, store, drivers)
        self._jobs = jobs = JobRequests(pipeline, store, inputs.live, drivers)
        self._sources = sources = SourceSet(pipeline, inputs, presence, timings, jobs.catch_up)
        self._reloader = reloader = Reloader(pipeline, sources, fleet, server)
        self._gpu_release = gpu_release = GpuRelease(pipeline, drivers)
        self._metrics = metrics = SelfMetrics(
            pipeline, store, sources, drivers, reloader, downtime, fleet
        )
        server.status_samples = metrics.samples
        self.monitor = SelfMonitor(pipeline, store, sources, fleet, timings)
        fleet.report_lost_state = self.monitor.report_lost_state
        self._checkpointer = Checkpointer(
            store, pipeline, inputs.live, sources, drivers, (presence, downtime, jobs, server)
        )
        self._silences = silences = NodeSilences(pipeline, store, drivers)
        self.operations = Operations(
            pipeline,
            store,
            sources,
            drivers,
            presence,
            metrics,
            reloader,
            gpu_release,
            jobs,
            silences,
            fleet,
            self.stopping,
        )
        self._heartbeats = Heartbeats(pipeline, store, drivers, self.operations.blind_spots)
        sinks.set_blind_spots(self.operations.blind_spots)
        silences.on_change = self._heartbeats.send
        self._reading = anyio.CancelScope()
        self._draining = anyio.CancelScope()
        self._abandoned_state: str | None = None
        self._has_opened = self._is_interrupted = False

    async def run(self, duration: float | None = None, service: Service | None = None) -> None:
        """Run until `stop` is called, `duration` has passed, or every source and queue has ended.

        `service` is entered once the state is restored. This raises GpustreamError if the state
        folder cannot be used, or if a source fails that the run cannot do without.
        """
        async with AsyncExitStack() as stack:
            stack.callback(self._store.abandon)
            self._abandoned_state = await anyio.to_thread.run_sync(
                state_owner.prepare, self.pipeline.config, abandon_on_cancel=True
            )
            await self._store.open()
            self._checkpointer.restore()
            self.pipeline.sinks.claim(stack.enter_context(ExitStack()))
            await stack.enter_async_context(service(self.operations) if service else nullcontext())
            # The store has a task group of its own, so that it saves after all else has stopped.
            async with anyio.create_task_group() as saving:
                await self._read_and_drain(saving, duration)
                self._downtime.note_clean_stop()
                self._store.close()
                saving.cancel_scope.deadline = self._last_save_deadline()
        if self._has_opened:
            self.monitor.run_counts.log_summary()
        if self._sources.failure:
            raise self._sources.failure

    def stop(self) -> None:
        """Stop the run on request. Records that stay unsent do not make it exit 1."""
        self._is_interrupted = True
        self._wind_down()

    def require_nothing_lost(self) -> None:
        """Raise GpustreamError if a run that ended by itself did not deliver every record."""
        if not self._is_interrupted and (losses := self.monitor.records_lost.losses_of_run()):
            raise GpustreamError(f"not every record was delivered: {'; '.join(losses)}")

    def counts(self) -> dict[str, Counts]:
        """Return what has become of each sink's records, by the sink's name."""
        return self.pipeline.sinks.counts()

    def _last_save_deadline(self) -> float:
        """Return when to give up the last save, which also gets the sinks' unused drain time."""
        now = anyio.current_time()
        unused = min(max(self._draining.deadline - now, 0.0), self._timings.drain)
        return now + unused + _LAST_SAVE_SECONDS

    def _wind_down(self) -> None:
        """Stop reading, and give the sinks a few seconds to take what is queued."""
        if not self.stopping.is_set():
            self.stopping.set()
            self._reading.cancel()
            self._draining.deadline = anyio.current_time() + self._timings.drain

    async def _read_and_drain(self, saving: TaskGroup, duration: float | None) -> None:
        async with anyio.create_task_group() as background:
            with self._reading:
                await self._read(saving, background, duration)
            if self._has_opened:
                self._fleet.keep_sources(())
                self.monitor.review()
                self._finish_transforms()
                self._heartbeats.send(is_last=True)
                with self._draining:
                    await self.pipeline.sinks.drain(waits_until_empty=not self.stopping.is_set())
            background.cancel_scope.cancel()

    async def _read(self, saving: TaskGroup, background: TaskGroup, duration: float | None) -> None:
        """Open the drivers and the sources, and read until the sources end."""
        host, gpu_ids = self.pipeline.config.host, self._store.saved.get(GPUS_KEY)
        async with open_pool(host, gpu_ids) as pool, AsyncExitStack() as stack:
            stack.push_async_callback(self._sources.close)
            self._drivers.pool = pool
            await self._silences.check_for_cordon()
            if not await self._sources.open(self._source_context(pool)):
                return
            self._has_opened = True
            await self._begin(background)
            with anyio.CancelScope(shield=True):
                await saving.start(self._store.run, self._checkpointer)
            # Samples are sent without waiting for a save, so they would otherwise reach the sinks
            # before the `boot` or `restart` event.
            await self._store.flush()
            background.start_soon(self._stop_after, math.inf if duration is None else duration)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._tick)
                tasks.start_soon(self._heartbeats.run)
                if self.pipeline.recorder:
                    tasks.start_soon(self.pipeline.recorder.run)
                tasks.start_soon(self._reloader.note_owner)
                tasks.start_soon(self._presence.reopen_drivers)
                tasks.start_soon(self._jobs.run)
                tasks.start_soon(self._reloader.run)
                tasks.start_soon(self._reloader.follow)
                tasks.start_soon(self._gpu_release.run)
                if not await self._sources.read():
                    self._wind_down()
                tasks.cancel_scope.cancel()

    def _source_context(self, pool: EnginePool) -> SourceContext:
        config, loss = self.pipeline.config, self._store.loss
        services = AgentServices(
            pool,
            self_metrics=self._metrics.samples,
            partition_share=self._fleet.share_of,
            open_server=self._server.open_server,
            kernel_lines=recorder.kernel_lines
            if (recorder := self.pipeline.recorder)
            else deque(maxlen=0),
            is_state_lost=bool(loss and not loss.is_restored),
        )
        return SourceContext(config.host, tags=config.tags, _services=services)

    async def _begin(self, background: TaskGroup) -> None:
        """Start the sinks, and emit what has happened since the last run, before any sample."""
        self.monitor.run_counts.begin()
        self._review_recorder()
        if self.pipeline.config.has_live_source:
            self._downtime.begin(self._store.saved)
        self.pipeline.sinks.start(background)
        await self._jobs.finish_earlier_boots()
        self._checkpointer.begin()
        self._silences.follow_cordon()
        if self._abandoned_state:
            logger.warning("%s", self._abandoned_state)
            self.monitor.report_lost_state(self._abandoned_state)
        self._presence.review(self._sources.running)
        await self._jobs.begin()
        self.started.set()

    def _finish_transforms(self) -> None:
        """Flush the transforms. They may keep something back only if a later run will resume."""
        config = self.pipeline.config
        if not config.policy.saves_state:  # No later run would know to resolve these.
            self.pipeline.agent_alerts.resolve_all("this copy has stopped")
        is_live = any(source.live and not source.is_auxiliary for source in config.sources)
        will_resume = is_live and self._store.folder and not self._store.problem
        self.pipeline.commit([], Finish(now_us() if will_resume else None))

    async def _tick(self) -> None:
        while True:
            # The clock is read before the sleep. If the agent stalls in it, the samples that pile
            # up are from later, so time does not run ahead of them.
            before = anyio.current_time()
            await anyio.sleep(self._timings.tick)
            self._inputs.live.tick(anyio.current_time() - before + _CLOCK_LAG_SECONDS)
            self.pipeline.sinks.refresh_views(self.operations.firing_alerts)
            self.monitor.tick()
            self._sources.tick()
            self._silences.end_expired()
            self._silences.follow_cordon()
            self._review_recorder()
            self.pipeline.agent_alerts.fire_due()
            self._presence.review(self._sources.running)

    def _review_recorder(self) -> None:
        if recorder := self.pipeline.recorder:
            recorder.folder = self._store.folder and self._store.folder / FOLDER_NAME
            recorder.most_bytes = self.pipeline.config.recordings_size
            if not self._drivers.are_released:
                recorder.facts.review(self._drivers.engines())

    async def _stop_after(self, seconds: float) -> None:
        await anyio.sleep(seconds)
        self._wind_down()


def _origin_of(config: PipelineConfig) -> str:
    """Return the name by which consumers tell this agent's alerts from those of other pipelines."""
    if of_group := next(filter(None, (source.origin() for source in config.sources)), None):
        # Several copies can run on one machine, and each speaks only for its own alerts.
        return f"{of_group}/{os.urandom(4).hex()}"
    return config.name if config.is_live_agent else ""
