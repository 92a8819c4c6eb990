"""Connects the cluster's server to the pipeline that it runs in.

A pipeline without a `server` source has this too, and then never loads the server's modules.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from gpustream.alerts.silences import Silence
from gpustream.records import STORAGE_DOWN, Record
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.sink_route import SinkRoute
from gpustream.storage.store import State, Store

if TYPE_CHECKING:
    from gpustream.server.link import SinkInfo
    from gpustream.server.service import ClusterServer

_OUTBOX_KEY = "server_outbox"
# An alert about the server's database has this as its `id`.
_DATABASE = "cluster.db"


class ServerLink:
    """This implements `server.link.PipelineLink`, which describes its methods."""

    def __init__(self, pipeline: Pipeline, store: Store) -> None:
        self.status_samples: Callable[[], list[Record]] = list
        """The agent sets this."""
        self._pipeline, self._store = pipeline, store
        self._server: ClusterServer | None = None
        self._last_number = 0

    async def open_server(self, options: Any) -> ClusterServer:
        """Open the server of a `server` source. Raise GpustreamError if that fails."""
        from gpustream.server.service import ClusterServer

        self._server, server = None, ClusterServer(options, self)
        await server.open(self._store.folder)
        self._server = server
        return server

    def reconfigure(self) -> None:
        """Switch to the pipeline that a reload has just put in place."""
        if self._server:
            self._server.reconfigure()

    def state(self) -> State:
        """Return what must be saved together with the sinks' queues."""
        return {_OUTBOX_KEY: self.last_number or None}

    @property
    def host(self) -> str:
        return self._pipeline.config.host

    @property
    def last_number(self) -> int:
        return max(self._last_number, int(self._store.saved.get(_OUTBOX_KEY, 0)))

    def on_call_guide(self) -> str:
        return self._pipeline.config.on_call_guide

    def sinks(self) -> list[SinkInfo]:
        from gpustream.server.link import SinkInfo

        return [
            SinkInfo(
                route.name,
                route.kinds,
                route.sink.pages,
                route.sink.sends_message_per_alert,
                partial(self._accepts, route),
            )
            for route in (sink.route for sink in self._pipeline.sinks.running)
        ]

    async def queue(self, records: Mapping[str, list[Record]], last_number: int) -> bool:
        self._last_number = last_number
        self._pipeline.sinks.deliver(self._with_tags(records))
        await self._store.flush()
        return not self._store.problem

    def show_firing(self, alerts: Mapping[str, list[Record]]) -> None:
        self._pipeline.sinks.show_alerts(self._with_tags(alerts), [])

    def own_alerts(self) -> list[Record]:
        return self._pipeline.alerts()

    def resolution_of(self, own_alert: Record) -> Record | None:
        history = self._pipeline.alert_log.history
        return history.resolution_of(own_alert) if history else None

    def silence_own_alerts(self, silences: Iterable[Silence]) -> None:
        covering = (silence for silence in silences if silence.covers_host(self.host))
        own = [msgspec.structs.replace(silence, node=self.host) for silence in covering]
        self._pipeline.alert_log.set_silences(self.host, own)
        self._pipeline.commit([])  # This pages for any alert that has outlasted its silence.

    def report_storage(self, problem: str | None) -> None:
        alerts = self._pipeline.agent_alerts
        if problem:
            message = f"{problem}; until that is mended, no fault of the cluster can page"
            alerts.report(STORAGE_DOWN, _DATABASE, message, "critical")
        else:
            alerts.recover(STORAGE_DOWN, _DATABASE)

    def _accepts(self, route: SinkRoute, record: Record) -> bool:
        return route.accepts(record.with_tags(self._pipeline.config.tags))

    def _with_tags(self, records: Mapping[str, list[Record]]) -> dict[str, list[Record]]:
        return {sink: self._pipeline.add_tags(of_sink) for sink, of_sink in records.items()}
