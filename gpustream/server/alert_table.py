"""Keeps the table of firing alerts, in which each alert fires once and ends once.

An alert normally ends by its own resolution. The server may also *conclude* that it is over, as
when its agent no longer lists it. Only a heartbeat can bring such an alert back, since any other
firing that comes after an alert's end is a repeat.
"""

from collections.abc import Callable, Iterable
from typing import Protocol

import msgspec

from gpustream.alerts.followers import Followers
from gpustream.alerts.record import resolution
from gpustream.alerts.runbooks import DEFAULT_GUIDE, with_runbook
from gpustream.formats.jsonl import LAST_TIME_US, BadRecord
from gpustream.node import now_us
from gpustream.records import Record, is_firing, origin_of
from gpustream.server.host_table import HostTable
from gpustream.server.hosts import ORIGIN, Acknowledgement, AlertKey, Firing, Host, board_of, key_of
from gpustream.server.store import history
from gpustream.server.store.database import Database

_RECENT_FAULTS = 8
MOST_ON_A_HOST, MOST_IN_ALL = 2000, 250_000


class AlertListener(Protocol):
    """This is told of each change to the table, as it is made."""

    def on_firing(self, firing: Firing) -> None: ...

    def on_resolution(self, firing: Firing, ending: Record) -> None: ...


class AlertTable:
    """This holds the alerts that are firing, and stores each change in the history."""

    def __init__(self, db: Database, hosts: HostTable) -> None:
        self.firing: dict[AlertKey, Firing] = {}
        self.followers = Followers()
        self.listeners: list[AlertListener] = []
        self.on_call_guide: Callable[[], str] = lambda: DEFAULT_GUIDE
        self._db, self._hosts = db, hosts
        self._uncommitted_ends: dict[AlertKey, tuple[int, bool]] = {}
        """For each end that the database may not show yet, this has the number of its change, and
        whether it was a conclusion."""

    def restore(self, firing: Firing) -> None:
        """List an alert without storing it or telling anyone."""
        self.firing[firing.key] = firing
        for name in firing.hosts:
            self._hosts.by_name[name].alerts[firing.key[1]] = firing

    def take(self, host: Host, record: Record) -> None:
        """Take in a firing or a resolution that has come from the alert's origin."""
        known = self.firing.get(key := key_of(record))
        if is_firing(record):
            if not known and self._is_concluded(key) is None:
                self._admit(host, record)
        elif known:
            self.end(known, record)
        elif (is_concluded := self._is_concluded(key)) is not False:
            # The sinks have had the server's conclusion, or never had the firing.
            if is_concluded is None:
                self._db.write(history.add_firing, record, board_in(host, record), now_us())
            self._store_end(record, is_concluded=False)

    def confirm(self, host: Host, alert: Record) -> None:
        """Take in an alert that a heartbeat lists as firing, with its present count and value."""
        if known := self.firing.get(key := key_of(alert)):
            # The action is part of the cause, under which the alert may be waiting to be paged for.
            news = {name: value for name, value in alert.values.items() if name != "action"}
            known.alert = known.alert.with_values(known.alert.values | news)
        elif self._is_concluded(key) is not False:
            self._admit(host, alert)

    def begin(self, alert: Record, hosts: Iterable[str], board: str = "") -> Firing:
        """List a new alert that is about these hosts, store it, and tell the listeners."""
        if origin_of(alert) == ORIGIN:
            alert = with_runbook(alert, self.on_call_guide())
        self.restore(firing := Firing(alert, set(hosts)))
        self._uncommitted_ends.pop(firing.key, None)
        self._db.write(history.add_firing, alert, board, now_us())
        self.followers.tell(alert)
        for listener in self.listeners:
            listener.on_firing(firing)
        return firing

    def end(self, firing: Firing, ending: Record, is_concluded: bool = False) -> None:
        """End an alert with this resolution, and tell the listeners."""
        # Pagers match a resolution with its firing by their tags.
        ending = Record("alert", ending.time_us, firing.alert.tags, ending.values, ending.extra)
        self._store_end(ending, is_concluded)
        self.followers.tell(ending)
        for listener in self.listeners:
            listener.on_resolution(firing, ending)
        del self.firing[firing.key]
        for host in map(self._hosts.by_name.__getitem__, firing.hosts):
            del host.alerts[firing.key[1]]
            host.recent_faults = (*host.recent_faults, firing.alert)[-_RECENT_FAULTS:]

    def conclude(self, firing: Firing, reason: str, how: str, time_us: int | None = None) -> Record:
        """End an alert, although its own resolution has not come. Return the one made for it."""
        ending = resolution(firing.alert, time_us or now_us(), reason, how)
        ending = msgspec.structs.replace(ending, time_us=min(ending.time_us, LAST_TIME_US))
        self.end(firing, ending, is_concluded=True)
        return ending

    def detach_host(self, host: Host, firing: Firing, reason: str, how: str) -> None:
        """Note that an alert no longer concerns a host. It ends if it concerns no other."""
        if len(firing.hosts) == 1:
            self.conclude(firing, reason, how)
        else:
            firing.hosts.remove(host.name)
            del host.alerts[firing.key[1]]

    def acknowledge(self, firing: Firing, acknowledgement: Acknowledgement) -> None:
        """Note who is dealing with an alert."""
        firing.acknowledgement = acknowledgement
        self._db.write(history.acknowledge, firing.key, acknowledgement)

    def note_commit(self) -> None:
        """Forget the ends that can now be looked up in the database."""
        ends, committed = self._uncommitted_ends.items(), self._db.committed
        self._uncommitted_ends = {key: end for key, end in ends if end[0] > committed}

    def _admit(self, host: Host, alert: Record) -> None:
        if len(host.alerts) >= MOST_ON_A_HOST or len(self.firing) >= MOST_IN_ALL:
            raise BadRecord(
                f"at most {MOST_ON_A_HOST:,} alerts can fire on a host, and {MOST_IN_ALL:,} in all"
            )
        if key_of(alert)[1] in host.alerts:
            raise BadRecord("one of the server's own alerts has this id")
        self.begin(alert, [host.name], board_in(host, alert))

    def _store_end(self, ending: Record, is_concluded: bool) -> None:
        self._db.write(history.add_resolution, ending, is_concluded)
        self._uncommitted_ends[key_of(ending)] = self._db.requested, is_concluded

    def _is_concluded(self, key: AlertKey) -> bool | None:
        """Return whether an alert has ended by a conclusion, or None if it has not ended."""
        if end := self._uncommitted_ends.get(key):
            return end[1]
        return self._db.read_now(history.is_concluded, key)


def board_in(host: Host, record: Record) -> str:
    """Return the board that a record is on. A lost GPU's own record may not name it."""
    gpu = None if "serial" in record.tags else host.gpu_of(record)
    return board_of(gpu.tags if gpu else record.tags)
