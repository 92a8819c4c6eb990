"""Sends alerts to Alertmanager, and keeps its picture of them true through outages and restarts.

Four facts about Alertmanager shape this sink:

- It knows an alert only by its labels, so one of its alerts stands for every firing of a rule on a
  device. Each batch is therefore reduced to one update for each set of labels.
- It forgets all alerts when it restarts. So firings and resolutions go through the sink's queue,
  and `_Resender` also posts everything that is firing at regular intervals.
- It ends an alert by itself at the time given in the last post. Each resend puts that time off.
- It notifies nobody of an alert that has ended before it first hears of it. So an alert that began
  and ended during an outage *lingers*: it is posted with an end that is `linger` in the future.
"""

import logging
import time
from collections.abc import Collection

import anyio

from gpustream.alerts.record import resolution
from gpustream.component import Check
from gpustream.errors import GpustreamError
from gpustream.node import now_us
from gpustream.records import Kind, Record, Value, is_firing
from gpustream.sinks.alertmanager.cluster import AlertmanagerCluster, ClusterMember
from gpustream.sinks.alertmanager.options import AlertmanagerOptions
from gpustream.sinks.alertmanager.updates import ENDED, Labels, Update, labels_of
from gpustream.sinks.base import Sink, View, ViewOptions
from gpustream.sinks.current import CurrentState
from gpustream.throttle import Throttle
from gpustream.wording import still_trying

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 5.0


class Alertmanager(Sink):
    """This sink posts each firing and resolution to every member of an Alertmanager cluster."""

    options: AlertmanagerOptions
    pages = True

    def __init__(self, options: AlertmanagerOptions) -> None:
        super().__init__(options)
        self._resender = _Resender(options)
        self._cluster: AlertmanagerCluster | None = None

    def kinds(self) -> tuple[Kind, ...]:
        return ("alert",)

    def view(self) -> View:
        return self._resender

    def check(self, check: Check) -> None:
        self.options.check_tls(check)

    async def probe(self, host: str) -> str:
        try:
            await self._connected().probe()
        finally:
            await self.close()
        return "it takes an empty list of alerts"

    async def write(self, records: list[Record]) -> None:
        resender = self._resender
        async with resender.post_lock:
            now = time.monotonic()
            lingering = {
                labels: update for labels, update in resender.lingering.items() if update.ends > now
            }
            updates = self._updates(records, lingering, now)
            await self._connected().write(updates)
            resender.lingering = lingering

    def _updates(
        self, records: list[Record], lingering: dict[Labels, Update], now: float
    ) -> list[Update]:
        """Return one update for each set of labels in the batch.

        Any alert that was over before it could be sent is added to `lingering`.
        """
        live = self._resender.firing()
        changes: dict[Labels, dict[Value | None, Record]] = {}
        for record in records:
            labels, alert_id = labels_of(record), record.values.get("alert_id")
            of_labels = changes.setdefault(labels, {})
            earlier = of_labels.pop(alert_id, None)
            of_labels[alert_id] = record
            if is_firing(record):
                # If the alert is no longer firing, its resolution is further back in the queue.
                if self._resender.current and labels not in live:
                    lingering[labels] = Update(record, now + self.options.linger)
            elif earlier and is_firing(earlier):
                lingering[labels] = Update(record, now + self.options.linger)
            elif (known := lingering.get(labels)) and (
                is_firing(known.record) or known.record.time_us <= record.time_us
            ):
                lingering[labels] = Update(record, known.ends)
        updates = []
        for labels, of_labels in changes.items():
            latest = list(of_labels.values())
            if labels in live:  # A resolution here is that of an earlier alert.
                updates.append(live[labels])
            elif firing := next(filter(is_firing, reversed(latest)), None):
                updates.append(Update(firing, now + self.options.lifetime(firing)))
            else:
                updates.append(lingering.get(labels) or Update(latest[-1], ENDED))
        return updates

    def _connected(self) -> AlertmanagerCluster:
        """Return the sink's connections to the cluster, which are made at their first use."""
        self._cluster = self._cluster or AlertmanagerCluster(self.options, self._resender.members)
        return self._cluster

    async def close(self) -> None:
        cluster, self._cluster = self._cluster, None
        if cluster:
            await cluster.close()


class _Resender(View):
    """This view posts the firing alerts again and again, which also detects an outage."""

    def __init__(self, options: AlertmanagerOptions) -> None:
        super().__init__(ViewOptions(name=options.name))
        self.members = {url: ClusterMember() for url in options.url}
        self.lingering: dict[Labels, Update] = {}
        """These alerts were over before Alertmanager heard of them."""
        self.post_lock = anyio.Lock()
        """This keeps a resend and a write apart. A resend that began before a resolution, but
        arrived after it, would undo it."""
        self._settings = options
        self.current: CurrentState | None = None
        self._before_reload: dict[Labels, Update] = {}
        self._log = Throttle()

    def inherit(self, old: View) -> None:
        if isinstance(old, _Resender):
            self.members = {url: old.members.get(url, new) for url, new in self.members.items()}
            self.lingering, self.problem = old.lingering, old.problem
            self._before_reload = old._before_reload | old.firing()

    def forget(self, hosts: Collection[str]) -> None:
        # A resolution repeated from here would end the next firing that the new owner sends.
        for member in self.members.values():
            for labels, repeat in list(member.repeats.items()):
                if repeat.resolution.record.tags["host"] in hosts:
                    del member.repeats[labels]
        self.lingering = {
            labels: update
            for labels, update in self.lingering.items()
            if update.record.tags["host"] not in hosts
        }

    def firing(self) -> dict[Labels, Update]:
        """Return an update for each alert that is firing now. This can be ahead of the queue."""
        now, lifetime = time.monotonic(), self._settings.lifetime
        alerts = self.current.alerts() if self.current else []
        return {labels_of(alert): Update(alert, now + lifetime(alert)) for alert in alerts}

    async def serve(self, current: CurrentState) -> None:
        self.current = current
        self._resolve_alerts_dropped_by_reload()
        cluster, interval = (
            AlertmanagerCluster(self._settings, self.members),
            self._settings.resend_interval,
        )
        try:
            while True:
                await self._resend(cluster)
                await anyio.sleep(min(interval, _RETRY_SECONDS) if self.problem else interval)
        finally:
            with anyio.CancelScope(shield=True):
                await cluster.close()

    def _resolve_alerts_dropped_by_reload(self) -> None:
        """Resolve the alerts that the sink was sent before a reload, but no longer gets.

        A new filter or `min_severity` would keep their resolutions from the sink too, so they would
        go on firing in Alertmanager.
        """
        before, self._before_reload, firing = self._before_reload, {}, self.firing()
        how = "after a reload it is no longer sent here"
        endings = [
            Update(resolution(update.record, now_us(), "removed", how), ENDED)
            for labels, update in before.items()
            if labels not in firing
        ]
        for member in self.members.values():
            member.note_written(endings)

    async def _resend(self, cluster: AlertmanagerCluster) -> None:
        """Resend the firing alerts once, and record in `problem` whether that failed."""
        try:
            async with self.post_lock:
                await cluster.resend(self.firing())
        except GpustreamError as error:
            self.problem = str(error)
            if self._log.allows():
                logger.warning("%s: %s", self.options.name, still_trying(self.problem))
        else:
            if self.problem:
                logger.info("%s: Alertmanager answers again", self.options.name)
                self._log.note_recovery(_RETRY_SECONDS)
            self.problem = None
