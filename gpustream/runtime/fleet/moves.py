"""Carries a host's state from one partition to another, when the number of partitions changes.

The state leaves as a *departure*, and is written to the new partition as an *arrival*. A host can
move again before its state has followed it, so a partition may get several states of one host, in
any order. Two things keep an older state from ending an alert for a second time:

- Each state carries the recent resolutions that the sending partition has seen.
- A host that has just moved is *settling* for a while. While it is moving or settling, its
  heartbeats end no alert as `lost`, so that those resolutions have time to arrive.
"""

import zlib
from collections.abc import Callable

from gpustream.alerts.history import AlertHistory
from gpustream.node import now_us
from gpustream.records import is_firing
from gpustream.runtime.fleet import saved_forms, task_state
from gpustream.runtime.fleet.relayed_alerts import note_ended
from gpustream.runtime.fleet.saved_forms import ARRIVAL, DEPARTURE, HOST, Key, SavedHost
from gpustream.runtime.fleet.saved_partition import SavedPartition
from gpustream.runtime.fleet.task import Task

_MOST_RESOLUTIONS = 64


def departure_of(sink: str, name: str, data: bytes, history: AlertHistory) -> tuple[Key, bytes]:
    """Return the state topic's entry that sends a host's saved state to its new partition."""
    saved = saved_forms.decode(data, SavedHost)
    endings = (each for each in history.records_of_host(name) if not is_firing(each))
    saved.resolutions = sorted(endings, key=lambda each: each.time_us)[-_MOST_RESOLUTIONS:]
    data = saved_forms.encode(saved)
    # The checksum keeps two states of one host apart, and gives a repeat the same key again.
    return Key(DEPARTURE, sink, f"{name}/{zlib.crc32(data):08x}"), data


def host_of(key: Key) -> str:
    """Return the name of the host in the key of a departure or an arrival."""
    return key.name.rpartition("/")[0]


def inherit_hosts(
    vanished: SavedPartition, heir: SavedPartition, report_lost_state: Callable[[str], None]
) -> None:
    """Have `heir` send on the hosts of a partition that the topic no longer has."""
    history = AlertHistory()
    history.restore(vanished.history())
    for key, data in vanished.entries.items():
        if key.kind in (DEPARTURE, ARRIVAL):
            heir.put(key._replace(kind=DEPARTURE), data)
        elif key.kind == HOST:
            try:
                heir.put(*departure_of(key.sink, key.name, data, history))
            except saved_forms.Undecodable as error:
                report_lost_state(f"the saved state of {key.name} cannot be read: {error}")


def take_in_host(task: Task, sink: str, name: str, saved: SavedHost, history: AlertHistory) -> None:
    """Give a task a host that has come from another partition, as one sink knew it there.

    Usually the host's records are here already, and the task then needs only its alerts. `history`
    is that of the task's partition.
    """
    restorer, pipeline = task_state.Restorer(task, sink, sink), task.pipeline
    listed_before = {entry.alert.values["alert_id"] for entry in pipeline.firing_on(name)}
    for ending in saved.resolutions:
        history.add(ending)
    is_pager = pipeline.routes[sink].sink.pages
    if host := task.hosts.by_name.get(name):
        # A consumer that has missed a resolution depends on the pipeline's heartbeats for the host.
        host.has_raised |= saved.host.has_raised
        for alert_id, is_resolved in saved.host.ended.items():
            if entry := pipeline.log.entry_of(alert_id):
                if is_resolved and is_pager and not pipeline.is_own(entry.alert):
                    entry.sinks.discard(sink)  # It has been sent the resolution from there.
            elif not host.ended.get(alert_id):
                note_ended(host, alert_id, is_conclusion=not is_resolved)
        task_state.adopt_alerts(task, restorer.entries_of(saved.alerts), history.resolution_of)
    else:
        saved.host.first_sent_us = now_us()
        restorer.restore_host(name, saved)
        pipeline.resolve_orphans()
    for entry in pipeline.firing_on(name):
        # An alert that the copy has raised is ended by its rule.
        if not pipeline.is_own(entry.alert) and (known := history.resolution_of(entry.alert)):
            task.conclude(known)
    if any(each.alert.values["alert_id"] not in listed_before for each in pipeline.firing_on(name)):
        task.hosts.begin_settling(name)
    task.changed_hosts.add(name)
    task.has_changed = True
    pipeline.show([name])
