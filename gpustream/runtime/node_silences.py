"""Begins and ends the silences that an operator, or a cordon, sets on a node's own agent."""

import contextlib
from collections.abc import Callable

import anyio
import msgspec

from gpustream.alerts.selection import is_on_gpu, select_hosts
from gpustream.alerts.silences import MOST_ON_A_NODE, Silence, SilenceRequest
from gpustream.errors import GpustreamError
from gpustream.node import now_us
from gpustream.records import Record
from gpustream.runtime.open_drivers import OpenDrivers
from gpustream.runtime.pipeline import Pipeline
from gpustream.storage.store import Store

_KUBERNETES = "Kubernetes"
# The silence expires after a week, so a node that is left cordoned pages again.
_CORDON_SECONDS = 7 * 86400
_CORDON_CHECK_SECONDS = 2.0


class NodeSilences:
    """This only emits the events. The alert log follows them, as it does behind Kafka."""

    def __init__(self, pipeline: Pipeline, store: Store, drivers: OpenDrivers) -> None:
        self.on_change: Callable[[], None] = lambda: None
        """The agent sets this, to send a heartbeat for the sinks that take no events."""
        self._pipeline, self._store, self._drivers = pipeline, store, drivers
        self._silences = pipeline.alert_log.silences

    def in_force(self) -> list[Silence]:
        """Return the silences, the oldest first."""
        return sorted(self._silences, key=lambda silence: silence.since_us)

    async def begin(self, request: SilenceRequest, user: str) -> Silence:
        """Put a silence in force, and return it once it is saved."""
        config, silence = self._pipeline.config, request.silence(now_us(), user)
        if not config.is_live_agent:
            raise GpustreamError(
                "this pipeline watches no node; set the silence on the node, or with --server"
            )
        if silence.hosts and not select_hosts(silence.hosts).includes(config.host):
            raise GpustreamError(
                f"this agent can silence only its own host, {config.host}; for others, use --server"
            )
        if len(self._silences.of_node(config.host)) >= MOST_ON_A_NODE:
            raise GpustreamError(f"a node can have at most {MOST_ON_A_NODE} silences; end some")
        # A GPU that the driver has lost has no index in its alerts, so its id is added.
        gpus = self._drivers.gpus()
        ids = [gpu["id"] for gpu in gpus if any(is_on_gpu(gpu, name) for name in silence.gpus)]
        silence = msgspec.structs.replace(
            silence,
            hosts=(config.host,),
            gpus=tuple(dict.fromkeys([*silence.gpus, *ids])),
            node=config.host,
            origin=config.name,
        )
        await self._emit(silence.event())
        return silence

    async def end(self, name: str, user: str) -> Silence:
        """End the silence whose id begins with `name`, and return it."""
        silence = self._silences.named(name)
        await self._emit(silence.end_event(now_us(), f"was ended by {user}"))
        return silence

    def end_expired(self) -> None:
        """End each silence whose time is over."""
        is_live = self._silences and self._pipeline.config.is_live_agent
        if is_live and (expired := self._silences.expired(now := now_us())):
            self._pipeline.inject([silence.end_event(now, "has expired") for silence in expired])
            self.on_change()

    async def check_for_cordon(self) -> None:
        """Find out at the start whether the node is cordoned, before any fault can page."""
        with anyio.move_on_after(_CORDON_CHECK_SECONDS), contextlib.suppress(GpustreamError):
            for running in self._pipeline.sinks.running:
                if running.sink.wants_node_silenced is None:
                    await running.sink.check_for_cordon()

    def follow_cordon(self) -> None:
        """Silence the node while a `kubernetes` sink says that it is cordoned, and no longer."""
        config, now = self._pipeline.config, now_us()
        states = {running.sink.wants_node_silenced for running in self._pipeline.sinks.running}
        own = [each for each in self._silences.of_node(config.host) if each.by == _KUBERNETES]
        if not config.is_live_agent or None in states or (True in states) == bool(own):
            return
        if own:
            events = [each.end_event(now, "has ended with the cordon") for each in own]
        else:
            silence = SilenceRequest(_CORDON_SECONDS, "the node is cordoned").silence(
                now, _KUBERNETES
            )
            of_node = {"hosts": (config.host,), "node": config.host, "origin": config.name}
            events = [msgspec.structs.replace(silence, **of_node).event()]
        self._pipeline.inject(events)
        self.on_change()

    async def _emit(self, event: Record) -> None:
        before = list(self._silences)
        self._pipeline.inject([event])
        if list(self._silences) == before:
            raise GpustreamError(f"a transform has dropped the `{event.tags['event']}` event")
        self.on_change()
        await self._store.flush()
