"""Decides which alerts one sink is sent, when, and whether singly or together.

A sink that pages gets no silenced alert. If it sends a message for each alert, as a webhook does,
then alerts of one cause *gather* until no more have come for a moment, and are sent as one *page*.
A page is an alert of its own, which is resolved when the last of its alerts has ended. Each further
page of the same cause waits twice as long as the one before, so a fault that spreads slowly is
still only a few messages.
"""

import math
import time
from collections import Counter
from dataclasses import dataclass, field

from gpustream.node import now_us
from gpustream.records import Record
from gpustream.server.cluster import Cluster, per_host
from gpustream.server.grouping import Cause, cause_of, page_for, resolution_of_page
from gpustream.server.hosts import AlertKey, Firing, key_of, urgency
from gpustream.server.link import SinkInfo
from gpustream.server.outbox import Outbox
from gpustream.server.store import sending
from gpustream.server.store.database import Database
from gpustream.server.store.sending import SavedOutlet

# Alerts gather for at most this many times `group_wait`, however steadily they keep coming.
_LONGEST_GATHERING = 5
_LONGEST_GAP_SECONDS = 120.0
# A cause that has had no page for this long starts again with the shortest wait.
_FORGET_CAUSE_SECONDS = 300.0


@dataclass
class _Gathering:
    """These are the alerts of one cause that wait to be paged for."""

    first_at: float
    last_at: float
    alerts: dict[AlertKey, Firing] = field(default_factory=dict)
    endings: dict[AlertKey, Record] = field(default_factory=dict)
    """These alerts have ended while they waited. They were real, so they are still sent."""


@dataclass
class _GroupedAlert:
    """This is an alert that the sink has been sent in place of several."""

    record: Record
    members: set[AlertKey] = field(default_factory=set)
    reasons: Counter[str] = field(default_factory=Counter)
    """The other members have ended for these reasons."""


class Outlet:
    """This knows what one sink has been sent, and stores that together with each record for it."""

    def __init__(self, sink: SinkInfo, cluster: Cluster, db: Database, outbox: Outbox) -> None:
        self.sink = sink
        """A reload replaces this."""
        self._cluster, self._db, self._outbox = cluster, db, outbox
        self._sent: dict[AlertKey, str] = {}
        self._pages: dict[str, _GroupedAlert] = {}
        self._gatherings: dict[Cause, _Gathering] = {}
        self._last_pages: dict[Cause, tuple[float, float]] = {}
        """For each cause, this is when it last paged, and how long the next page must wait."""

    def restore(self, saved: SavedOutlet) -> None:
        """Carry on from what an earlier run has stored."""
        self._sent = saved.sent
        self._pages = {page_id: _GroupedAlert(record) for page_id, record in saved.pages.items()}
        for key, page_id in saved.sent.items():
            if page_id:
                self._pages[page_id].members.add(key)
        for entry in saved.waiting:
            key, hosts = key_of(entry.record), {entry.record.tags["host"]}
            firing = self._cluster.alerts.firing.get(key) or Firing(entry.record, hosts)
            gathering = self._gather(firing)
            if entry.resolution:
                gathering.endings[key] = entry.resolution

    def firing(self) -> list[Record]:
        """Return the alerts and pages that the sink has been sent, and that have not ended."""
        table = self._cluster.alerts.firing
        single = (table.get(key) for key, page_id in self._sent.items() if not page_id)
        return [each.alert for each in single if each] + [p.record for p in self._pages.values()]

    def members_of_pages(self, id_prefix: str) -> dict[str, set[AlertKey]]:
        """Return the firing alerts of each page whose id begins with this."""
        pages = self._pages.items()
        return {page_id: page.members for page_id, page in pages if page_id.startswith(id_prefix)}

    def offer(self, firing: Firing) -> None:
        """Send a firing alert, or let it gather, unless the sink has it or must not have it."""
        sink, key = self.sink, firing.key
        gathering = self._gatherings.get(cause_of(firing.alert))
        if gathering and key in gathering.alerts:
            gathering.alerts[key] = firing
            gathering.endings.pop(key, None)  # A heartbeat has shown that it is not over after all.
        elif key not in self._sent and "alert" in sink.kinds and self._is_wanted(firing):
            if sink.pages:
                self._gather(firing)
                self._db.write(sending.note_alerts, sink.name, [key], None)
            else:
                self._send([firing])

    def resolve(self, firing: Firing, ending: Record, is_news: bool) -> None:
        """Tell the sink of an alert's end, if it had the alert.

        An alert that is still waiting is dropped if it is silenced, or if it ended before this
        server's first start, in which case `is_news` is false.
        """
        key, gathering = firing.key, self._gatherings.get(cause := cause_of(firing.alert))
        if gathering and key in gathering.alerts:
            if is_news and not self._cluster.silence_of(firing):
                gathering.endings[key] = ending
                return
            del gathering.alerts[key]
            self._db.write(sending.forget_alert, self.sink.name, key)
            if not gathering.alerts:
                del self._gatherings[cause]
        elif key in self._sent:
            self._end(key, ending)

    def send_due(self, now: float, wait: float) -> None:
        """Send the alerts that have gathered for long enough, the most serious first."""
        if not self.sink.sends_message_per_alert:
            wait = 0.0
        self._last_pages = {
            cause: last
            for cause, last in self._last_pages.items()
            if now - last[0] < _FORGET_CAUSE_SECONDS
        }
        due = [cause for cause in self._gatherings if self._due_at(cause, wait) <= now]
        for cause in sorted(due, key=self._urgency, reverse=True):
            if self._send_gathering(self._gatherings.pop(cause), are_grouped=wait > 0):
                _, gap = self._last_pages.get(cause, (now, wait))
                self._last_pages[cause] = now, min(2 * gap, _LONGEST_GAP_SECONDS) if wait else 0.0

    def _is_wanted(self, firing: Firing) -> bool:
        if self.sink.pages and self._cluster.silence_of(firing):
            return False
        return any(map(self.sink.accepts, per_host(firing)))

    def _gather(self, firing: Firing) -> _Gathering:
        now = time.monotonic()
        gathering = self._gatherings.setdefault(cause_of(firing.alert), _Gathering(now, now))
        gathering.alerts[firing.key], gathering.last_at = firing, now
        return gathering

    def _due_at(self, cause: Cause, wait: float) -> float:
        gathering, (paged_at, gap) = (
            self._gatherings[cause],
            self._last_pages.get(cause, (-math.inf, 0.0)),
        )
        settled_at = min(gathering.last_at + wait, gathering.first_at + _LONGEST_GATHERING * wait)
        return max(settled_at, paged_at + gap)

    def _urgency(self, cause: Cause) -> tuple[int, int]:
        return urgency(next(iter(self._gatherings[cause].alerts.values())).alert)

    def _send_gathering(self, gathering: _Gathering, are_grouped: bool) -> bool:
        """Send the alerts that a silence has not covered meanwhile. Return whether any were."""
        wanted = []
        for key, firing in gathering.alerts.items():
            if key in gathering.endings or not self._cluster.silence_of(firing):
                wanted.append(firing)
            else:
                self._db.write(sending.forget_alert, self.sink.name, key)
        for together in [wanted] if are_grouped and wanted else [[firing] for firing in wanted]:
            self._send(together)
            for firing in together:
                if ending := gathering.endings.get(firing.key):
                    self._end(firing.key, ending)
        return bool(wanted)

    def _send(self, alerts: list[Firing]) -> None:
        """Send one alert as itself, or several as a page."""
        name, keys, page_id = self.sink.name, [firing.key for firing in alerts], ""
        record = alerts[0].current()
        if len(alerts) > 1:
            record = page_for([firing.current() for firing in alerts], now_us())
            page_id = str(record.values["alert_id"])
            self._pages[page_id] = _GroupedAlert(record, set(keys))
            self._db.write(sending.add_page, name, record)
        self._sent.update(dict.fromkeys(keys, page_id))
        self._db.write(sending.note_alerts, name, keys, page_id)
        self._outbox.put(name, record)

    def _end(self, key: AlertKey, ending: Record) -> None:
        name, page_id = self.sink.name, self._sent.pop(key)
        self._db.write(sending.forget_alert, name, key)
        if page := self._pages.get(page_id):
            page.members.discard(key)
            page.reasons[str(ending.values.get("reason", "recovered"))] += 1
            if page.members:
                return
            del self._pages[page_id]
            self._db.write(sending.forget_page, name, page_id)
            ending = resolution_of_page(page.record, page.reasons, now_us())
        self._outbox.put(name, ending)
