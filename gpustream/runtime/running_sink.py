"""Runs one sink: it connects the sink to its queue or its view, and runs their tasks."""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import anyio

from gpustream import places
from gpustream.alerts.log import AlertLog
from gpustream.config.model import PipelineConfig, SinkConfig
from gpustream.delivery.dead_letters import DeadLetters
from gpustream.delivery.loop import Delivery
from gpustream.errors import GpustreamError, describe
from gpustream.records import Record, Value
from gpustream.runtime.chain import TransformChain
from gpustream.runtime.heartbeat_samples import HeartbeatSamples
from gpustream.runtime.sink_route import SinkRoute
from gpustream.sinks.base import Sink, View
from gpustream.sinks.current import CurrentState
from gpustream.sinks.file import File
from gpustream.sinks.sampling_health import SamplingHealth
from gpustream.storage.queue import DISK_BYTES, MEMORY_BYTES, TRANSIT_BYTES
from gpustream.storage.store import Store
from gpustream.throttle import Throttle
from gpustream.timings import Timings
from gpustream.wording import still_trying

logger = logging.getLogger(__name__)

# A view that has raised counts as working again once it has run for this long.
_VIEW_PROBATION_SECONDS = 15.0


class RunningSink:
    """This is one sink of a running pipeline, with its own transforms.

    A `Sink` has a `delivery`, which writes its queue. A `View` has `current`, the latest values
    that it serves. A sink with a companion view, such as `alertmanager`, has both.
    """

    def __init__(
        self,
        config: PipelineConfig,
        entry: SinkConfig,
        chain: TransformChain,
        alert_log: AlertLog,
        sampling: SamplingHealth,
        timings: Timings,
    ) -> None:
        self.sink, self.name = entry.sink, entry.name
        self.delivery: Delivery | None = None
        self.current: CurrentState | None = None
        self.records_shown = 0
        self.route = SinkRoute(entry.sink, chain, alert_log)
        if "heartbeat" in self.route.kinds and config.is_live_agent:
            self.route.heartbeat_samples = HeartbeatSamples(config.host, *config.simulated_hosts)
        self._alert_log = alert_log
        self._policy, self._timings = config.policy, timings
        self._view = self.sink if isinstance(self.sink, View) else self.sink.view()
        if self._view:
            intervals = config.intervals(entry.transforms)
            self.current = CurrentState(self._view.options.stale_after, intervals, sampling)
            self.current.is_silenced = lambda alert: bool(alert_log.silences.covering(alert))
        self._serving = anyio.CancelScope()
        self._ended = anyio.Event()
        self._throttle = Throttle()
        self._view_error = ""
        self._view_started = time.monotonic()

    @property
    def is_local(self) -> bool:
        """This is true for a sink that writes on this machine, such as a file."""
        return isinstance(self.sink, Sink) and not self.sink.is_remote

    @property
    def takes_compact(self) -> bool:
        """This is true if the sink accepts `CompactValues`, or gets no samples at all."""
        return self.sink.takes_compact or "sample" not in self.route.kinds

    def problem(self) -> str | None:
        """Return why the sink is failing, if it is."""
        if self.delivery and (problem := self.delivery.health.problem()):
            return problem
        if self._view_error and time.monotonic() - self._view_started < _VIEW_PROBATION_SECONDS:
            return self._view_error
        return self._view.problem if self._view else None

    def is_failing(self) -> bool:
        """Return whether it has a problem, or its server has rejected the last record."""
        return bool(self.problem() or (self.delivery and self.delivery.health.is_rejecting))

    def has_worked(self) -> bool:
        """Return whether the sink has succeeded once.

        Until then, having no problem does not show that it works.
        """
        if self.delivery and not self.delivery.health.has_worked:
            return False
        return not self._view or time.monotonic() - self._view_started >= _VIEW_PROBATION_SECONDS

    def claim(self, stack: ExitStack) -> None:
        """Let a view take its port. Raise GpustreamError, which ends the run, if it cannot."""
        try:
            if self._view:
                self._view.claim(stack)
        except Exception as error:
            raise GpustreamError(f"{self.name}: {describe(error)}") from None

    def inherit(self, old: "RunningSink") -> None:
        """At a reload, take over the values and counts of the sink that had this name."""
        if self.route.heartbeat_samples and old.route.heartbeat_samples:
            old.route.heartbeat_samples.hosts = self.route.heartbeat_samples.hosts
            self.route.heartbeat_samples = old.route.heartbeat_samples
        if self._view and self.current and old._view and old.current:
            self.records_shown = old.records_shown
            self.current.inherit(old.current)
            self._call_view(self._view.inherit, old._view)

    def connect(self, store: Store, on_progress: Callable[[], None]) -> None:
        """Attach the sink to the queue of its name, with whatever backlog that holds."""
        if not isinstance(sink := self.sink, Sink):
            return
        policy, buffer, folder = self._policy, sink.options.buffer, store.folder
        kind = buffer.type or policy.default_buffer
        # Samples for stdout are not spooled, or the next run would begin by printing them.
        is_usually_spooled = sink.is_remote or isinstance(sink, File)
        is_spooled = bool(folder) and (kind == "disk" if kind else is_usually_spooled)
        memory_bytes = TRANSIT_BYTES if policy.sources_wait_for_sinks else MEMORY_BYTES
        size = buffer.max_size or (DISK_BYTES if is_spooled else memory_bytes)
        has_disk = bool(folder) and kind != "memory"
        queue = store.queues.get(self.name)
        queue.configure(size, is_spooled, has_disk, not buffer.max_size)
        queue.is_read_again = policy.rereads_input
        queue.holds_samples_until_saved = bool(self.route.chain.lag_us) and policy.saves_state
        queue.samples.is_transit = policy.sources_wait_for_sinks and not is_spooled
        path = sink.options.dead_letter.path
        if folder and not path:
            path = folder / f"rejected/{places.distinct_name(self.name)}.jsonl"
        dead_letters = DeadLetters(path, sink.options.dead_letter.max_size) if path else None
        self.delivery = Delivery(sink, queue, on_progress, dead_letters, self._timings)

    def show(self, records: list[Record]) -> None:
        """Update the sink's view, if it has one, with records that a route has selected."""
        if self._view and self.current and records:
            self.records_shown += len(records)
            self.current.update(records)
            self._call_view(self._view.observe, records)

    def show_firing_alerts(self) -> None:
        """Give a new view the alerts that were firing before it existed."""
        if self.current:
            self.current.update(self.route.select_firing(self._alert_log.firing_for(self.name)))

    def forget(self, hosts: Collection[str], alert_ids: Collection[Value]) -> None:
        """Remove these hosts and alerts from the sink's view, if it has one."""
        if self._view and self.current:
            self.current.forget(hosts, alert_ids)
            self._call_view(self._view.forget, hosts)

    async def run(self, predecessor: "RunningSink | None") -> None:
        """Serve the sink until it is retired. ReaderGone comes out in an exception group."""
        try:
            if predecessor:  # It may be in the middle of a write, or still hold a port.
                await predecessor._ended.wait()
            del predecessor  # Otherwise each reload would keep all earlier sinks in memory.
            async with anyio.create_task_group() as tasks:
                if self._view and self.current:
                    tasks.start_soon(self._serve, self._view, self.current)
                if self.delivery:
                    await self.delivery.run()
        finally:
            self._ended.set()

    def retire(self) -> None:
        """Make `run` return, because a reload has replaced or removed the sink."""
        self._serving.cancel()
        if self.delivery:
            self.delivery.retire()

    def _call_view(self, method: Callable[[Any], None], argument: object) -> None:
        """Call a method of the view. If it raises, log that and let the pipeline go on."""
        try:
            method(argument)
        except Exception as error:
            if self._throttle.allows():
                logger.error("%s: %s", self.name, describe(error))

    async def _serve(self, view: View, current: CurrentState) -> None:
        throttle, pause = Throttle(), self._timings.sink_backoff.longest
        with self._serving:
            while True:
                try:
                    await view.serve(current)
                except Exception as error:
                    self._view_error = describe(error)
                    self._view_started = time.monotonic() + pause
                    if throttle.allows():
                        logger.warning("%s: %s", self.name, still_trying(describe(error)))
                await anyio.sleep(pause)
