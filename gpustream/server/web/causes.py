"""Groups alerts by their cause, for the lists on the pages."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gpustream import hostlist
from gpustream.alerts.selection import hosts_of
from gpustream.records import Record
from gpustream.server.cluster import Cluster
from gpustream.server.grouping import Cause, cause_of, extent_of
from gpustream.server.hosts import Firing, urgency
from gpustream.server.store.history import Entry

_MOST_LISTED = 25
_BURST_US = 60_000_000


class Group(NamedTuple):
    """These alerts have one cause."""

    key: str
    """This names the cause in forms and addresses."""
    members: list[Firing]
    listed: list[Record]
    """These are the first few of the alerts, as commands list them."""
    extent: str
    hosts: str
    since_us: int
    silenced: int
    acknowledged: int
    last_listed_us: int
    """A form that gives this acts on no alert that has come since the page was made."""

    @property
    def example(self) -> Record:
        return self.listed[0]

    @property
    def is_handled(self) -> bool:
        """This is true if every alert is silenced, or if someone is on them all."""
        return len(self.members) in (self.silenced, self.acknowledged)


class Burst(NamedTuple):
    """This is one line of the latest faults."""

    latest: Entry
    extent: str
    """This says how far the cause has reached, if the line stands for several alerts."""
    is_firing: bool


def groups(cluster: Cluster, alerts: Iterable[Firing]) -> list[Group]:
    """Return the groups, the worst first. Among equals, those that nobody is on come first."""
    by_cause = defaultdict(list)
    for firing in dict.fromkeys(alerts):
        # What nobody has silenced must not hide among what is planned.
        by_cause[cause_of(firing.alert), bool(cluster.silence_of(firing))].append(firing)
    found = [_group(cluster, repr(cause), members) for cause, members in by_cause.items()]
    return sorted(found, key=_order, reverse=True)


def bursts(entries: list[Entry]) -> list[Burst]:
    """Join the entries of one cause that came within a minute of each other. Keep their order."""
    found: list[list[Entry]] = []
    latest: dict[Cause, list[Entry]] = {}
    for entry in entries:
        same = latest.get(cause := cause_of(entry.record))
        if not same or abs(same[-1].record.time_us - entry.record.time_us) > _BURST_US:
            found.append(same := [])
        same.append(entry)
        latest[cause] = same
    return [
        Burst(
            each[0],
            extent_of([entry.record for entry in each]) if len(each) > 1 else "",
            any(not entry.resolution for entry in each),
        )
        for each in found
    ]


def _order(group: Group) -> tuple[int, bool, int, int]:
    rank, action = urgency(group.example)
    return rank, not group.is_handled, action, group.since_us


def _group(cluster: Cluster, cause: str, members: list[Firing]) -> Group:
    alerts = [firing.current() for firing in members]
    return Group(
        hashlib.blake2b(cause.encode(), digest_size=6).hexdigest(),
        members,
        list(map(cluster.listed, members[:_MOST_LISTED])),
        extent_of(alerts),
        hostlist.compress(host for alert in alerts for host in hosts_of(alert)),
        min(int(alert.values.get("since_us", alert.time_us)) for alert in alerts),
        sum(bool(cluster.silence_of(firing)) for firing in members),
        sum(bool(firing.acknowledgement) for firing in members),
        max(firing.listed_us for firing in members),
    )
