"""The `alertmanager` sink. Changes go through the queue, and what is firing is resent besides.

Alertmanager knows an alert only by its labels, so one of its alerts stands for every firing of a
rule on a device. It forgets all alerts at a restart, ends one by itself at the time given in the
last post, and tells nobody of one that has ended before it first hears of it.
"""

import logging
import time

import anyio

from gpustream.component import Check
from gpustream.errors import GpustreamError
from gpustream.node import now_us
from gpustream.records import Kind, Record, Value
from gpustream.sinks.alertmanager.cluster import Cluster, Member
from gpustream.sinks.alertmanager.options import AlertmanagerOptions
from gpustream.sinks.alertmanager.updates import ENDED, Labels, Update, is_firing, labels_of
from gpustream.sinks.base import Sink, View, ViewOptions
from gpustream.sinks.current import CurrentState
from gpustream.throttle import Throttle
from gpustream.wording import still_trying

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 5.0


class Alertmanager(Sink):
    options: AlertmanagerOptions

    def __init__(self, options: AlertmanagerOptions) -> None:
        super().__init__(options)
        self._resender = _Resender(options)
        self._cluster: Cluster | None = None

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
        async with resender.turn:
            now = time.monotonic()
            lingering = {
                labels: one for labels, one in resender.lingering.items() if one.ends > now
            }
            updates = self._updates(records, lingering, now)
            await self._connected().write(updates)
            resender.lingering = lingering

    def _updates(
        self, records: list[Record], lingering: dict[Labels, Update], now: float
    ) -> list[Update]:
        """Return one update for each set of labels, and add to `lingering`."""
        live = self._resender.firing()
        changes: dict[Labels, dict[Value | None, Record]] = {}
        for record in records:
            labels, alert_id = labels_of(record), record.values.get("alert_id")
            of_labels = changes.setdefault(labels, {})
            earlier = of_labels.pop(alert_id, None)
            of_labels[alert_id] = record
            if is_firing(record):
                # One that is not firing now is over already, and its resolution is in the queue.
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

    def _connected(self) -> Cluster:
        self._cluster = self._cluster or Cluster(self.options, self._resender.members)
        return self._cluster

    async def close(self) -> None:
        cluster, self._cluster = self._cluster, None
        if cluster:
            await cluster.close()


class _Resender(View):
    """Reminds Alertmanager of what is firing, and so also finds out when it is away."""

    def __init__(self, options: AlertmanagerOptions) -> None:
        super().__init__(ViewOptions(name=options.name))
        self.members = {url: Member() for url in options.url}
        self.lingering: dict[Labels, Update] = {}
        """The alerts that were over before Alertmanager heard of them."""
        self.turn = anyio.Lock()
        """A resend that overtook a resolution would undo it."""
        self._settings = options
        self.current: CurrentState | None = None
        self._before_reload: dict[Labels, Update] = {}
        self._log = Throttle()

    def inherit(self, old: View) -> None:
        if isinstance(old, _Resender):
            self.members = {url: old.members.get(url, new) for url, new in self.members.items()}
            self.lingering, self.problem = old.lingering, old.problem
            self._before_reload = old._before_reload | old.firing()

    def firing(self) -> dict[Labels, Update]:
        """Return what is firing now, which can be ahead of the sink's queue."""
        now, lifetime = time.monotonic(), self._settings.lifetime
        alerts = self.current.alerts() if self.current else []
        return {labels_of(alert): Update(alert, now + lifetime(alert)) for alert in alerts}

    async def serve(self, current: CurrentState) -> None:
        self.current = current
        self._end_what_a_reload_left_out()
        cluster, interval = Cluster(self._settings, self.members), self._settings.resend_interval
        try:
            while True:
                await self._resend(cluster)
                await anyio.sleep(min(interval, _RETRY_SECONDS) if self.problem else interval)
        finally:
            with anyio.CancelScope(shield=True):
                await cluster.close()

    def _end_what_a_reload_left_out(self) -> None:
        """A new filter or `min_severity` keeps an alert's resolution from the sink as well."""
        before, self._before_reload, firing = self._before_reload, {}, self.firing()
        endings = []
        for alert in (update.record for labels, update in before.items() if labels not in firing):
            message = f"{alert.values.get('message', '')}; after a reload it is no longer sent here"
            values = alert.values | {"state": "resolved", "reason": "removed", "message": message}
            endings.append(Update(Record("alert", now_us(), alert.tags, values), ENDED))
        for member in self.members.values():
            member.note_written(endings)

    async def _resend(self, cluster: Cluster) -> None:
        try:
            async with self.turn:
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
