"""Turns a task into its saved form and back, for checkpoints, splits and reloads."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from gpustream.alerts.log import LoggedAlert
from gpustream.alerts.record import SUPERSEDED, resolution
from gpustream.node import now_us
from gpustream.records import Record
from gpustream.runtime.fleet import saved_forms
from gpustream.runtime.fleet.context import Context
from gpustream.runtime.fleet.saved_forms import SavedAlert, SavedHost, SavedPosition
from gpustream.runtime.fleet.task import Task, TaskOwner
from gpustream.runtime.state_matching import SINK_PREFIX, inherited_keys, stored_types
from gpustream.sources.kafka.log_position import LogPosition
from gpustream.transforms.aggregate import open_windows


class Snapshot(NamedTuple):
    """This is all of a task's state, as far as it concerns one sink."""

    sink: str
    position: SavedPosition
    hosts: dict[str, bytes]


def snapshots_of(task: Task, partition_count: int) -> list[Snapshot]:
    """Return a snapshot for each of the task's sinks. Only hosts that have changed are encoded."""
    encoded = task.encoded_hosts
    if any(sink not in encoded for sink in task.sinks):
        task.changed_hosts.update(task.hosts.by_name)
        encoded = task.encoded_hosts = {sink: {} for sink in task.sinks}
    task.hosts_ahead = {h: at for h, at in task.hosts_ahead.items() if not task.has_reached(at)}
    for name in task.changed_hosts:
        if name in task.hosts.by_name:
            for sink, data in encode_host(task, name).items():
                encoded[sink][name] = data
        else:
            for of_sink in encoded.values():
                of_sink.pop(name, None)
    task.changed_hosts.clear()
    logs = {topic: position.saved() for topic, position in task.positions.items()}
    shared = task.pipeline.chain.state_of_plugins()
    return [
        Snapshot(
            sink,
            SavedPosition(
                sink_type=type(route.sink).__name__,
                logs=logs,
                clock=msgspec.structs.replace(task.clock),
                plugins=shared | route.chain.state_of_plugins(),
                partition_count=partition_count,
                missed_alerts_at_us=task.missed_alerts_at_us,
            ),
            dict(encoded[sink]),
        )
        for sink, route in task.pipeline.routes.items()
    ]


def encode_host(task: Task, name: str) -> dict[str, bytes]:
    """Return a host's saved form for each sink. Sinks with no transforms share the same bytes."""
    pipeline, ahead = task.pipeline, task.hosts_ahead.get(name, {})
    offsets = {topic: max(at, ahead.get(topic, 0)) for topic, at in task.offsets().items()}
    alerts = list(map(saved_alert, pipeline.firing_on(name)))
    transforms, silences = pipeline.chain.state_of_host(name), pipeline.log.silences.of_node(name)
    saved = SavedHost(offsets, task.hosts.by_name[name], transforms, alerts, silences)
    shared, encoded = saved_forms.encode(saved), {}
    for sink, route in pipeline.routes.items():
        encoded[sink] = shared
        if of_sink := route.chain.state_of_host(name):
            both = msgspec.structs.replace(saved, transforms=saved.transforms | of_sink)
            encoded[sink] = saved_forms.encode(both)
    return encoded


def saved_alert(entry: LoggedAlert) -> SavedAlert:
    """Return the saved form of an entry of the alert log."""
    return SavedAlert(entry.alert, sorted(entry.sinks), entry.sink_of_rule, entry.is_withheld)


def restored(
    context: Context, owner: TaskOwner, sink: str, snapshot: Snapshot, is_new_sink: bool = False
) -> tuple[Task, list[Record]]:
    """Return a task for one sink, and the open windows of any `aggregate` that has been removed.

    The snapshot is another sink's if the sink has been renamed, or if it `is_new_sink` and so has
    been sent nothing.
    """
    # A plugin's state is still encoded if the snapshot has not been through the state topic.
    saved = saved_forms.decode(saved_forms.encode(snapshot.position), SavedPosition)
    positions = {topic: LogPosition(saved.logs[topic]) for topic in context.options.topic}
    task = Task(context, owner, [sink], positions, saved.clock)
    task.missed_alerts_at_us = saved.missed_alerts_at_us
    restorer = Restorer(task, sink, None if is_new_sink else snapshot.sink)
    restorer.restore_transforms(saved.plugins)
    for name, data in snapshot.hosts.items():
        try:
            host = saved_forms.decode(data, SavedHost)
        except ValueError as error:
            context.report_lost_state(f"the saved state of {name} cannot be read: {error}")
            continue
        restorer.restore_host(name, host)
        if not task.has_reached(host.offsets):
            task.hosts_ahead[name] = host.offsets
    return task, restorer.open_windows


def adopt_alerts(
    task: Task, entries: Iterable[LoggedAlert], ending_of: Callable[[Record], Record | None]
) -> None:
    """Have a task take over alerts that its sinks were sent elsewhere, or end them if it cannot."""
    pipeline = task.pipeline
    for entry in entries:
        alert, is_own = entry.alert, pipeline.is_own(entry.alert)
        host = task.hosts.ensure(alert.tags["host"], now_us())
        if known := pipeline.log.entry(alert):
            known.sinks |= entry.sinks
        elif alert.values["alert_id"] not in host.ended and (not is_own or pipeline.adopt(entry)):
            pipeline.list_alert(entry)
            host.has_raised |= is_own
        else:
            ending = ending_of(alert)
            if not ending and not is_own:
                continue  # It ended long ago, and its agent's resolution was passed on then.
            ending = ending or resolution(alert, now_us(), "superseded", SUPERSEDED)
            for sink in entry.sinks.intersection(task.sinks):
                pipeline.send_to(sink, ending)
        task.changed_hosts.add(alert.tags["host"])
        task.has_changed = True


class Restorer:
    """This puts saved hosts into a task, for one of its sinks."""

    def __init__(self, task: Task, sink: str, saved_as: str | None) -> None:
        """`saved_as` is the name that the sink had, or None if it is new."""
        self._task, self._sink, self._saved_as = task, sink, saved_as
        self._chains = [task.pipeline.chain, task.pipeline.routes[sink].chain]
        self._keys: dict[tuple[tuple[str, str], ...], Any] = {}
        """Nearly all hosts have state of the same transforms, so they are matched only once."""
        self.open_windows: list[Record] = []

    def restore_host(self, name: str, saved: SavedHost) -> None:
        """Restore a host that the task does not know."""
        self._task.hosts.add(name, saved.host)
        self._task.pipeline.log.silences.replace(name, saved.silences)
        self.restore_transforms(saved.transforms)
        for entry in self.entries_of(saved.alerts):
            self._task.pipeline.list_alert(entry)

    def restore_transforms(self, state: dict[str, Any]) -> None:
        """Give each transform the part of a saved state that is its own, or its predecessor's."""
        if self._saved_as is None:
            state = {key: each for key, each in state.items() if not key.startswith(SINK_PREFIX)}
        types = stored_types(state)
        if (keys := self._keys.get(signature := tuple(types.items()))) is None:
            keys = self._keys[signature] = inherited_keys(self._chains, types)
        for chain in self._chains:
            chain.restore(state, keys)
        for key in types.keys() - {key for inherited in keys.values() for key in inherited}:
            self.open_windows += open_windows(state[key])

    def entries_of(self, alerts: list[SavedAlert]) -> list[LoggedAlert]:
        """Return the log's entries for those of the saved alerts that concern the sink."""
        return [
            LoggedAlert(
                each.alert,
                self._sink if each.sink_of_rule else "",
                each.is_withheld,
                {self._sink} if self._saved_as in each.sinks else set(),
            )
            for each in alerts
            if each.sink_of_rule in ("", self._saved_as)
        ]
