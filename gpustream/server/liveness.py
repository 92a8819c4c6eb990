"""Raises `host_silent` for hosts that have missed three heartbeats.

A heartbeat has been missed only if the server would have got it. So silence is measured on the
*channel* that the host's last heartbeat came through, which is the server's own port or one Kafka
partition, and only for the time in which that channel was read to its end without a break.

Hosts that fail together miss their third heartbeats up to an interval apart. If others are about to
follow the first, the alert waits for them, so that they are one alert.
"""

import math
import os
from collections import defaultdict
from dataclasses import dataclass

from gpustream import hostlist
from gpustream.node import now_us
from gpustream.records import FIRING, HOST_SILENT, Record, Value, origin_of
from gpustream.server.cluster import Cluster
from gpustream.server.grouping import common_tags, naming_hosts
from gpustream.server.hosts import MISSED_HEARTBEATS, ORIGIN, Host, Sender
from gpustream.server.store import jobs
from gpustream.server.store.database import Database
from gpustream.wording import shorten

MANY_HOSTS = 5
"""This many hosts that fall silent together are one alert."""
# A channel that has given no answer for longer than this has had an outage.
_LONGEST_GAP_SECONDS = 2.5
# After an outage, every agent should have connected again within this time.
_RECONNECT_SECONDS = 15.0
_HOSTS_PER_SECOND = 3000


@dataclass(slots=True)
class Channel:
    """This is one way by which heartbeats come. Its times are monotonic."""

    since: float = math.inf
    until: float = -math.inf
    """Everything that was sent between these two times has been read."""
    answered_at: float = -math.inf

    def note_answer(self, time: float, is_at_end: bool) -> None:
        """Note that the channel worked at this time, and whether it had nothing more to give."""
        if time - self.answered_at > _LONGEST_GAP_SECONDS:
            self.since = math.inf
        self.answered_at = time
        if is_at_end:
            self.since, self.until = min(self.since, time), time


class Liveness:
    """This holds the channels, and looks for silent hosts whenever `review` is called."""

    def __init__(self, cluster: Cluster, db: Database) -> None:
        self.channels: dict[str, Channel] = defaultdict(Channel)
        self._cluster, self._db = cluster, db
        self._next_review_at = -math.inf
        self._waits_until = math.inf

    def review(self, now: float) -> None:
        """Raise `host_silent` for the hosts that are overdue, unless others are about to be."""
        if now < self._next_review_at:
            return
        # Each review looks at every host, so a large cluster has one only every few seconds.
        self._next_review_at = now + len(self._cluster.hosts.by_name) // _HOSTS_PER_SECOND
        overdue: list[tuple[Host, Sender]] = []
        will_follow = False
        for host in self._cluster.hosts.by_name.values():
            for sender in host.senders.values():
                is_late = now - sender.heard_at > (MISSED_HEARTBEATS - 1) * sender.interval
                if is_late and not sender.is_stopped and not sender.is_silent:
                    if (left := self._seconds_left(sender)) <= 0:
                        overdue.append((host, sender))
                    will_follow |= sender.is_agent and 0 < left <= sender.patience / 2
        for host, sender in overdue:
            if not sender.is_agent:
                self._drop(host, sender)
        if not (agents := [(host, sender) for host, sender in overdue if sender.is_agent]):
            self._waits_until = math.inf
            return
        self._waits_until = min(self._waits_until, now + agents[0][1].patience / 2)
        if not will_follow or now >= self._waits_until:
            self._waits_until = math.inf
            self._report(agents)

    def _seconds_left(self, sender: Sender) -> float:
        """Return how much longer a sender may stay silent. Infinity means that none can tell."""
        # The channel is unknown if the server has been set up differently since the last heartbeat.
        own = self.channels.get(sender.channel)
        channels = [own] if own else self.channels.values()
        since = max((channel.since for channel in channels), default=math.inf)
        until = min((channel.until for channel in channels), default=-math.inf)
        deadline = sender.heard_at + sender.patience
        if sender.first_heard_at < since:
            deadline = max(deadline, since + max(sender.patience, _RECONNECT_SECONDS))
        return deadline - until

    def _drop(self, host: Host, sender: Sender) -> None:
        """Forget a pipeline that only listed its alerts about this host."""
        del host.senders[sender.origin]
        self._cluster.hosts.save(host)
        # A fleet's copy has a new origin at each start, so nobody else will list this one's alerts.
        if sender.origin.startswith("fleet:") and "/" in sender.origin:
            for firing in list(host.alerts.values()):
                if origin_of(firing.alert) == sender.origin:
                    self._cluster.alerts.conclude(firing, "lost", "the copy has stopped or died")

    def _report(self, silent: list[tuple[Host, Sender]]) -> None:
        cluster = self._cluster
        for _, sender in silent:
            sender.is_silent = True
        # The hosts of a planned outage are kept apart, so that its silence covers their alert.
        groups: dict[bool, list[Host]] = defaultdict(list)
        for host in dict.fromkeys(host for host, _ in silent):
            cluster.hosts.save(host)
            if all(agent.is_silent or agent.is_stopped for agent in host.agents()):
                self._db.write(jobs.end_lost, host.name, now_us() + 1)
            if host.silent_alert():
                continue
            if hostlist.is_plain_name(host.name):
                groups[bool(cluster.silences.covering(_alert([host])))].append(host)
            else:
                cluster.alerts.begin(_alert([host]), [host.name])
        for hosts in groups.values():
            for of_alert in [hosts] if len(hosts) >= MANY_HOSTS else [[each] for each in hosts]:
                cluster.alerts.begin(_alert(of_alert), (host.name for host in of_alert))


def _alert(hosts: list[Host]) -> Record:
    """Return a new `host_silent` alert about these hosts."""
    tags = common_tags([host.tags for host in hosts]) | {"entity": "node", "rule": HOST_SILENT}
    tags |= {"severity": "critical"} | ({"simulated": "true"} if hosts[0].is_simulated else {})
    values: dict[str, Value] = {"alert_id": os.urandom(8).hex(), "state": FIRING}
    values |= {"since_us": min(host.last_seen_us for host in hosts), "origin": ORIGIN}
    if len(hosts) > 1:
        message = f"{len(hosts):,} hosts have stopped sending heartbeats at about the same time"
        values |= {"message": message, "grouped_alerts": len(hosts)}
        return naming_hosts(Record("alert", now_us(), tags, values), [host.name for host in hosts])
    [host] = hosts
    values["message"] = "the host has missed three heartbeats, without saying that it was stopping"
    if any(not agent.is_silent and not agent.is_stopped for agent in host.agents()):
        names = shorten(", ".join(each.origin for each in host.agents() if each.is_silent), 200)
        values["message"] = f"the host is up, but its pipeline {names} has missed three heartbeats"
    return Record("alert", now_us(), tags | {"host": host.name, "id": host.name}, values)
