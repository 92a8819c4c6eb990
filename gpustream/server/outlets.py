"""Gives every change of the cluster to an `Outlet` for each of the pipeline's sinks."""

from gpustream.formats import jsonl
from gpustream.records import Record, origin_of
from gpustream.server.cluster import Cluster
from gpustream.server.hosts import AlertKey, Firing
from gpustream.server.link import PipelineLink
from gpustream.server.outbox import Outbox
from gpustream.server.outlet import Outlet
from gpustream.server.store import history, jobs, sending
from gpustream.server.store.database import Database
from gpustream.server.store.sending import SavedOutlet


class Outlets:
    """This listens to the cluster. Call `connect` once the pipeline's sinks exist."""

    def __init__(
        self, cluster: Cluster, db: Database, link: PipelineLink, outbox: Outbox, created_us: int
    ) -> None:
        """Nobody is paged for an alert that ended before `created_us`, when the history began."""
        self._cluster, self._db, self._link, self._outbox = cluster, db, link, outbox
        self._created_us = created_us
        self._uncommitted: dict[bytes, int] = {}
        """This maps each record that was lately passed on to the change that will store it."""
        self._by_sink: dict[str, Outlet] = {}
        cluster.alerts.listeners.append(self)
        cluster.on_event_or_job = self._pass_on

    def connect(self, saved: dict[str, SavedOutlet] | None = None) -> None:
        """Follow the pipeline's sinks as they are now. A new one is sent what is firing."""
        old, self._by_sink, saved = self._by_sink, {}, saved or {}
        for sink in self._link.sinks():
            outlet = old.get(sink.name) or Outlet(sink, self._cluster, self._db, self._outbox)
            outlet.sink, self._by_sink[sink.name] = sink, outlet
            if sink.name in saved:
                outlet.restore(saved[sink.name])
        for name in (old.keys() | saved.keys()) - self._by_sink.keys():
            self._db.write(sending.forget_sink, name)
        self._link.show_firing({name: each.firing() for name, each in self._by_sink.items()})
        self.offer_all()

    def offer_all(self) -> None:
        """Send each sink the firing alerts that it lacks, as after a silence has ended."""
        for firing in self._cluster.alerts.firing.values():
            self.on_firing(firing)

    def send_due(self, now: float, group_wait: float) -> None:
        """Send the pages whose alerts have gathered for long enough."""
        for outlet in self._by_sink.values():
            outlet.send_due(now, group_wait)

    def members_of_pages(self, id_prefix: str) -> dict[str, set[AlertKey]]:
        """Return the firing alerts of each page whose id begins with this."""
        found = (outlet.members_of_pages(id_prefix) for outlet in self._by_sink.values())
        return {page_id: members for pages in found for page_id, members in pages.items()}

    def is_servers_own(self, firing: Firing) -> bool:
        """Return whether this is an alert of the server's pipeline about itself."""
        tags = firing.alert.tags
        is_here = tags["host"] == self._link.host and tags["entity"] == "component"
        return is_here and not origin_of(firing.alert)

    def on_firing(self, firing: Firing) -> None:
        # The pipeline sends its alerts about itself directly, since they may be about the database.
        if not self.is_servers_own(firing):
            for outlet in self._by_sink.values():
                outlet.offer(firing)

    def on_resolution(self, firing: Firing, ending: Record) -> None:
        for outlet in self._by_sink.values():
            outlet.resolve(firing, ending, is_news=ending.time_us >= self._created_us)

    def _pass_on(self, record: Record) -> None:
        """Send an event or a job's record to the sinks that take it, unless it is a repeat."""
        sinks = (outlet.sink for outlet in self._by_sink.values())
        names = [sink.name for sink in sinks if record.kind in sink.kinds and sink.accepts(record)]
        if not names:
            return
        # The database shows a repeat only once its first copy has been committed.
        recent = self._uncommitted
        while recent and recent[oldest := next(iter(recent))] <= self._db.committed:
            del recent[oldest]
        if (data := jsonl.encode(record)) not in recent and self._is_new(record):
            recent[data] = self._db.requested + len(names) + 1
            for name in names:
                self._outbox.put(name, record)

    def _is_new(self, record: Record) -> bool:
        if record.kind == "job":
            return self._db.read_now(jobs.is_new, record)
        return not self._db.read_now(history.has_event, history.identity_of_event(record))
