"""Answers for all of a pipeline's `kafka` sources, to the rest of the runtime.

A pipeline without one has this too, with nothing in it, and then never loads aiokafka's consumer.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import anyio

from gpustream.alerts.engine import RuleEngine
from gpustream.alerts.record import resolution
from gpustream.alerts.silences import Silence
from gpustream.node import now_us
from gpustream.records import Record, is_firing
from gpustream.runtime.pipeline import Pipeline
from gpustream.sources.base import Source
from gpustream.storage.store import Store
from gpustream.timings import Timings

if TYPE_CHECKING:
    from gpustream.runtime.fleet.partition import Partition
    from gpustream.runtime.fleet.share import Share
    from gpustream.runtime.fleet.task import Task


class FleetCopy:
    """This holds the share of each `kafka` source that has been opened."""

    def __init__(
        self, pipeline: Pipeline, store: Store, timings: Timings, stopping: anyio.Event
    ) -> None:
        self.report_lost_state: Callable[[str], None] = lambda message: None
        """The agent sets this, to raise `records_lost`."""
        self._pipeline, self._store, self._timings = pipeline, store, timings
        self._stopping = stopping
        self._shares: dict[str, Share] = {}
        pipeline.alert_log.add_listener(self._note_own_alert)
        pipeline.agent_alerts.may_have_been_resolved = lambda alert: any(
            share.may_have_lost_note_of(alert) for share in self._shares.values()
        )
        pipeline.sinks.are_held = lambda: any(
            share.holds_sinks() for share in self._shares.values()
        )

    def share_of(self, source: Any) -> Share:
        """Return the share of a `kafka` source, which is new if a reload has replaced it."""
        from gpustream.runtime.fleet.share import Share

        share = self._shares.get(name := str(source.options.name))
        if not share or share.source is not source:
            if share:
                share.close()
            share = self._shares[name] = Share(
                source,
                self._pipeline,
                self._store,
                self._timings,
                self._stopping,
                self.report_lost_state,
                self._queued_hosts,
            )
        next(iter(self._shares.values())).keeps_own_notes = True
        return share

    def keep_sources(self, sources: Collection[Source]) -> None:
        """Forget the partitions of every source but these."""
        for name, share in list(self._shares.items()):
            if share.source not in sources:
                self._shares.pop(name).close()

    def reconfigure(self) -> None:
        """Switch to the pipeline that a reload has just put in place."""
        for share in self._shares.values():
            share.reconfigure()

    def alerts(self) -> list[Record]:
        """Return the alerts that are firing on the copy's hosts, with their present values."""
        alerts = {}
        for partition, task in self._tasks():
            for entry in task.pipeline.log.entries(task.pipeline.raised()):
                if partition.is_lead(task) or entry.sink_of_rule:
                    alerts[entry.alert.values["alert_id"]] = entry.alert
        return list(alerts.values())

    def history(self) -> list[Record]:
        """Return the recent firings and resolutions on the copy's hosts, in no particular order."""
        firing = {alert.values["alert_id"]: alert for alert in self.alerts()}
        # An alert that was taken over has no firing on record. One whose host has moved is on
        # record in both partitions, and the one that it has left may have wrongly ended it.
        past = {
            (record.values["alert_id"], is_firing(record)): record
            for partition in self._partitions()
            for record in partition.history.records()
            if is_firing(record) or record.values["alert_id"] not in firing
        }
        on_record = {alert_id for alert_id, _ in past}
        return [*past.values(), *(firing[alert_id] for alert_id in firing.keys() - on_record)]

    def silences(self) -> list[Silence]:
        """Return the silences that the copy's hosts have announced."""
        return [
            silence for each in self._partitions() for silence in each.lead.pipeline.log.silences
        ]

    def rule_engines(self) -> list[RuleEngine]:
        """Return the rule engines of the leads."""
        return [engine for each in self._partitions() for engine in each.lead.pipeline.engines()]

    def left_out(self) -> int:
        """Return how many records the leads' transforms have had to discard."""
        chains = (chain for each in self._partitions() for chain in each.lead.pipeline.chains())
        return sum(transform.left_out for chain in chains for transform in chain.transforms)

    def storage_problem(self) -> str | None:
        """Return why the state of any source is not safe."""
        return next(
            filter(None, (share.storage_problem() for share in self._shares.values())), None
        )

    def lag_of(self, sink: str) -> int | None:
        """Return how many messages are waiting in Kafka for a sink, if that is known."""
        if not self._shares:
            return None
        from gpustream.runtime.fleet.share_status import lag

        lags = [lag(share.owned, sink) for share in self._shares.values()]
        return None if None in lags else sum(filter(None, lags))

    def holds(self, alert: Record) -> bool:
        """Return whether this is an alert on one of the copy's hosts."""
        return any(task.pipeline.log.entry(alert) for _, task in self._tasks())

    def clear(self, alert: Record, event: Record) -> str | None:
        """End an alert that the copy `holds`, as this `clear` event asks. Return why that failed.

        Another agent's alert can be cleared here only if no heartbeat is going to say how it ends.
        """
        from gpustream.runtime.fleet.relayed_alerts import is_origin_silent
        from gpustream.runtime.fleet.saved_forms import Note, SavedAlert

        partition, task = next(pair for pair in self._tasks() if pair[1].pipeline.log.entry(alert))
        pipeline, host = task.pipeline, alert.tags["host"]
        if pipeline.is_own(alert):
            engines = [
                each for each in pipeline.engines() if each.has_rule(alert.tags.get("rule", ""))
            ]
            if not engines:
                return "it ends by itself, once its cause has gone"
            for engine in engines:
                if fault := engine.why_not_clearable(alert, event.time_us):
                    return f"this still holds: {fault}"
            note = Note("inject", SavedAlert(event), task.offsets())
        elif is_origin_silent(alert, task.hosts.by_name[host], now_us()):
            ending = resolution(alert, event.time_us, "cleared", str(event.values["message"]))
            note = Note("resolve", SavedAlert(ending), task.offsets())
        else:
            return f"the agent on {host} raised it; clear it there"
        partition.notes.act_for_operator(task, note)
        return (
            "a transform kept the `clear` event from its rule"
            if pipeline.log.entry(alert)
            else None
        )

    def _partitions(self) -> list[Partition]:
        return [each for share in self._shares.values() for each in share.owned.started.values()]

    def _queued_hosts(self) -> set[str]:
        own_host = {self._pipeline.config.host}
        return own_host.union(*(partition.queued_hosts() for partition in self._partitions()))

    def _tasks(self) -> list[tuple[Partition, Task]]:
        return [(partition, task) for partition in self._partitions() for task in partition.tasks]

    def _note_own_alert(self, alert: Record, sink: str) -> None:
        for share in self._shares.values():
            share.note_own_alert(alert)
