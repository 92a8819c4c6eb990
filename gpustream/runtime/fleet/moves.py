"""Carries a host's state from one partition to another, when the number of partitions changes.

A host can move again before its state has followed it, so a partition may get several states of one
host, in any order. Each therefore comes with the resolutions that its partition has seen. An alert
that an older state still lists then ends with its real resolution, and never with a second one.
"""

import zlib

from gpustream.alerts.history import AlertHistory
from gpustream.node import now_us
from gpustream.records import is_firing
from gpustream.runtime.fleet import saved_forms, task_state
from gpustream.runtime.fleet.relayed_alerts import note_ended
from gpustream.runtime.fleet.saved_forms import ARRIVAL, DEPARTURE, HOST, Key, SavedHost
from gpustream.runtime.fleet.saved_partition import SavedPartition
from gpustream.runtime.fleet.task import Task


def departure_of(sink: str, name: str, data: bytes, history: AlertHistory) -> tuple[Key, bytes]:
    """Return the entry that sends a host's saved form on, with its recent resolutions."""
    saved = saved_forms.decode(data, SavedHost)
    saved.resolutions = [
        record
        for record in history.records_of_host(name)
        if record.values["alert_id"] in saved.host.ended and not is_firing(record)
    ]
    data = saved_forms.encode(saved)
    # Two states of one host must not overwrite each other, and one that is sent twice should.
    return Key(DEPARTURE, sink, f"{name}/{zlib.crc32(data):08x}"), data


def host_of(key: Key) -> str:
    """Return the name of the host in the key of a departure or an arrival."""
    return key.name.rpartition("/")[0]


def pass_on_hosts(vanished: SavedPartition, heir: SavedPartition) -> None:
    """Have `heir` send on the hosts of a partition that the topic no longer has."""
    history = AlertHistory()
    history.restore(vanished.history())
    for key, data in vanished.entries.items():
        if key.kind == HOST:
            heir.put(*departure_of(key.sink, key.name, data, history))
        elif key.kind in (DEPARTURE, ARRIVAL):
            heir.put(key._replace(kind=DEPARTURE), data)


def take_in_host(task: Task, sink: str, name: str, saved: SavedHost, history: AlertHistory) -> None:
    """Give a task a host that has come from another partition, as one sink knew it there.

    Usually the host's records are here already, and the task then needs only its alerts. `history`
    is that of the task's partition.
    """
    restorer, pipeline = task_state.Restorer(task, sink, sink), task.pipeline
    listed_before = {entry.alert.values["alert_id"] for entry in pipeline.firing_on(name)}
    for ending in saved.resolutions:
        history.add(ending)
    if host := task.hosts.by_name.get(name):
        for ending in saved.resolutions:
            if not pipeline.is_own(ending):
                task.conclude(ending)
        for alert_id, is_resolved in saved.host.ended.items():
            if not host.ended.get(alert_id) and not pipeline.log.entry_of(alert_id):
                note_ended(host, alert_id, is_conclusion=not is_resolved)
        task_state.adopt_alerts(task, restorer.entries_of(saved.alerts), history.resolution_of)
    else:
        host = saved.host
        host.first_sent_us = now_us()
        restorer.restore_host(name, saved)
        pipeline.resolve_orphans()
    if any(each.alert.values["alert_id"] not in listed_before for each in pipeline.firing_on(name)):
        host.moved_us = now_us()
    task.changed_hosts.add(name)
    task.has_changed = True
    pipeline.show([name])
