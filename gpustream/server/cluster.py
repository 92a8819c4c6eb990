"""Takes each record into the server's picture of the cluster. Nothing here waits."""

from collections.abc import Callable
from sqlite3 import Connection
from typing import NamedTuple

from gpustream import events
from gpustream.alerts.selection import hosts_of
from gpustream.alerts.silences import Silence, Silences, marked
from gpustream.node import now_us
from gpustream.records import Record, is_firing, origin_of
from gpustream.server.alert_table import AlertTable, board_in
from gpustream.server.changes import Changes
from gpustream.server.host_table import HostTable
from gpustream.server.hosts import Firing, Host, is_host_silent
from gpustream.server.intake import Heartbeat
from gpustream.server.job_watch.watch import JobWatch
from gpustream.server.store import history, inventory, jobs
from gpustream.server.store.database import Database
from gpustream.server.store.history import Entry

DIRECT = "direct"
"""This is the channel of the records that agents post to the server."""
_NOT_LISTED = "its agent no longer lists it, as after the node was reinstalled"


class SavedCluster(NamedTuple):
    """This is the present as the last run left it."""

    hosts: dict[str, Host]
    alerts: list[Entry]
    silences: list[Silence]

    @classmethod
    def load(cls, db: Connection) -> "SavedCluster":
        """Read it from the database. This blocks."""
        return cls(inventory.hosts(db), history.firing(db), inventory.silences(db))


class Cluster:
    """This holds the hosts, the firing alerts and the silences."""

    def __init__(self, db: Database, most_hosts: int, saved: SavedCluster) -> None:
        self.hosts = HostTable(db, most_hosts, saved.hosts)
        self.alerts = AlertTable(db, self.hosts)
        self.silences = Silences()
        self.changes = Changes(db)
        self.jobs = JobWatch(self.hosts, self.alerts)
        self.alerts.listeners.append(self.changes)
        self.have_silences_changed = True
        """The server's tick acts on this, and resets it."""
        self.on_event_or_job: Callable[[Record], None] = lambda record: None
        """This is called before the record is stored, and also for a repeat."""
        self._db = db
        for silence in saved.silences:
            self.silences.add(silence)
        for entry in saved.alerts:
            self._restore(entry)
        self.jobs.restore()

    def take(self, record: Record | Heartbeat, channel: str = DIRECT, age: float = 0.0) -> None:
        """Take in a record that was sent `age` seconds ago. Raise BadRecord past a limit."""
        if isinstance(record, Heartbeat):
            return self._take_heartbeat(record, channel, age)
        if record.kind == "sample":
            return None
        host = self.hosts.admit(record.tags["host"], record.tags["entity"] != "component")
        if not host.senders:  # An agent of 0.1.0 shows in no other way that it is there.
            host.last_seen_us = now_us()
        if record.kind == "alert":
            return (self.jobs if JobWatch.is_member(record) else self.alerts).take(host, record)
        self.on_event_or_job(record)
        if record.kind == "job":
            return self._db.write(jobs.add, record, now_us())
        self._db.write(history.add_event, record, board_in(host, record), now_us())
        if record.tags["entity"] != "job":
            self.changes.mark()
        if silence := Silence.of_event(record):
            self.begin_silence(silence)
        elif record.tags.get("event") == events.SILENCE_END:
            self.end_silence(host.name, str(record.values.get("silence_id")))
        return None

    def begin_silence(self, silence: Silence) -> None:
        """Put a silence in force."""
        self.silences.add(silence)
        if silence in self.silences.of_node(silence.node):
            self._db.write(inventory.save_silence, silence, None)
            self._note_silence_change()

    def end_silence(self, node: str, silence_id: str) -> None:
        """End a silence, if it is in force."""
        if silence := self.silences.remove(node, silence_id):
            self._db.write(inventory.save_silence, silence, min(now_us(), silence.until_us))
            self._note_silence_change()

    def silence_of(self, firing: Firing) -> Silence | None:
        """Return the silence that covers an alert, if any does."""
        if not self.silences:
            return None
        if "hostlist" not in firing.alert.values:
            return self.silences.covering(firing.alert) or self._silence_of_its_gpu(firing)
        # Each host may be covered by a silence of its own, and the first to end counts.
        found = []
        for alert in per_host(firing):
            if not (silence := self.silences.covering(alert)):
                return None
            found.append(silence)
        return min(found, key=lambda silence: silence.until_us)

    def forget(self, host: Host, how: str) -> None:
        """Remove a host, and end its alerts, its silences and its jobs. Its history stays."""
        for firing in list(host.alerts.values()):
            self.alerts.detach_host(host, firing, "removed", how)
        for silence in self.silences.of_node(host.name):
            self.end_silence(host.name, silence.id)
        self._db.write(jobs.end_lost, host.name, now_us() + 1)
        self.hosts.remove(host)
        self.changes.mark()

    def forget_silent_pipelines(self, host: Host, how: str) -> None:
        """Forget the pipelines that have died on a host where another is still running."""
        for origin in [each.origin for each in host.agents() if each.is_silent]:
            del host.senders[origin]
            for firing in list(host.alerts.values()):
                if origin_of(firing.alert) == origin or is_host_silent(firing.alert):
                    self.alerts.detach_host(host, firing, "removed", how)
        self.hosts.save(host)

    def listed(self, firing: Firing) -> Record:
        """Return a firing alert as it is listed, with its silence and its acknowledgement."""
        alert = marked(firing.current(), self.silence_of(firing))
        if firing.acknowledgement:
            return alert.with_values(alert.values | firing.acknowledgement.values())
        return alert

    def _silence_of_its_gpu(self, firing: Firing) -> Silence | None:
        """Match an alert by what the server knows of its GPU. A lost GPU's alert says little."""
        host = self.hosts.by_name.get(firing.alert.tags["host"])
        gpus = [gpu for gpu in host.gpus.values() if gpu.has(firing.alert)] if host else []
        found = [
            self.silences.covering(Record("alert", 0, firing.alert.tags | gpu.tags, {}))
            for gpu in gpus
        ]
        return found[0] if found and all(found) else None

    def _note_silence_change(self) -> None:
        self.have_silences_changed = True
        self.changes.mark()

    def _take_heartbeat(self, beat: Heartbeat, channel: str, age: float) -> None:
        host = self.hosts.admit(beat.tags["host"], beat.tags["entity"] == "node")
        sender = self.hosts.hear(host, beat, channel, age)
        is_back = host.alerts and not any(each.is_silent for each in host.senders.values())
        if is_back and (silent := host.silent_alert()):
            self.alerts.detach_host(host, silent, "recovered", "heartbeats are coming again")
        if not sender:
            return
        if beat.is_complete:
            self.jobs.note_heartbeat(host, sender.origin, beat.alert_ids)
            for alert_id, firing in list(host.alerts.items()):
                if alert_id not in beat.alert_ids and origin_of(firing.alert) == sender.origin:
                    self.alerts.conclude(firing, "lost", _NOT_LISTED, beat.time_us)
            if beat.silence_events or self.silences:
                self._take_silences(host, sender.origin, beat.silence_events)
        for alert in filter(is_firing, beat.alerts):
            (self.jobs.take if JobWatch.is_member(alert) else self.alerts.confirm)(host, alert)

    def _take_silences(self, host: Host, origin: str, listed: list[Record]) -> None:
        """Make a pipeline's silences those that its heartbeat lists."""
        known = self.silences.of_node(host.name)
        wanted = self.silences.after_heartbeat(host.name, origin, listed)
        for silence in known:
            if silence not in wanted:
                self.end_silence(host.name, silence.id)
        for silence in wanted:
            if silence not in known and silence.until_us > now_us():
                self.begin_silence(silence)

    def _restore(self, entry: Entry) -> None:
        hosts = self.hosts.by_name
        names = {name for name in hosts_of(entry.record) if name in hosts}
        if is_host_silent(entry.record) and "hostlist" in entry.record.values:
            # Some of its hosts have come back, and may have fallen silent again in a later alert.
            names = {n for n in names if any(agent.is_silent for agent in hosts[n].agents())}
        if is_host_silent(entry.record):
            for name in names:
                if earlier := hosts[name].silent_alert():
                    earlier.hosts.remove(name)
                    del hosts[name].alerts[earlier.key[1]]
        self.alerts.restore(Firing(entry.record, names, entry.acknowledgement))


def per_host(firing: Firing) -> list[Record]:
    """Return an alert as each of its hosts would have it, for silences and filters to judge."""
    alert = firing.alert
    if "hostlist" not in alert.values:
        return [alert]
    values = {name: value for name, value in alert.values.items() if name != "hostlist"}
    names = ("host", "id") if alert.tags["entity"] == "node" else ("host",)
    return [
        Record("alert", alert.time_us, alert.tags | dict.fromkeys(names, host), values)
        for host in firing.hosts
    ]
