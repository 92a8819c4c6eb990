"""Reads one partition for some of the sinks: it decodes messages, and lets time pass. No I/O."""

import logging
from collections.abc import Collection
from typing import Any, Protocol

import anyio

from gpustream.alerts.record import resolution
from gpustream.formats import heartbeat
from gpustream.formats.jsonl import BadRecord, UnknownKind
from gpustream.formats.jsonl_stream import StreamDecoder
from gpustream.node import now_us
from gpustream.records import Kind, PartitionTime, Record, is_firing, is_from, origin_of
from gpustream.runtime.alert_lists import list_alerts
from gpustream.runtime.fleet import relayed_alerts
from gpustream.runtime.fleet.context import Context
from gpustream.runtime.fleet.hosts import SILENT_AFTER_US, Hosts
from gpustream.runtime.fleet.saved_forms import Offsets
from gpustream.runtime.fleet.task_pipeline import TaskPipeline
from gpustream.runtime.steps import Advance, AdvancePartition, CloseWindows
from gpustream.sources.kafka.clock import PartitionClock
from gpustream.sources.kafka.log_position import LogPosition
from gpustream.units import microseconds

logger = logging.getLogger(__name__)

_SWEEP_US = 1_000_000
# A silent host's own alerts are kept this long, since it may be away for repair.
_KEPT_FOR_AGENT_US = 30 * 86_400_000_000
# A host that is this new here may still have alerts in the partition that it has come from.
_SETTLED_US = 60_000_000


class TaskOwner(Protocol):
    """This is the partition that a task belongs to."""

    number: int

    def is_lead(self, task: "Task") -> bool:
        """Return whether no other task of the partition is ahead of this one."""

    def note_alert(self, task: "Task", alert: Record) -> None:
        """Take note of a firing or a resolution, before any sink has it."""

    def note_departure(self, task: "Task", host: str) -> None:
        """Send a host's state to its new partition, before the task forgets the host."""

    def note_forgotten(self, task: "Task", host: str) -> None:
        """Take note that a host has been silent for so long that the task has forgotten it."""


class Task:
    """This is one position in a partition, with all the state that belongs to that position."""

    def __init__(
        self,
        context: Context,
        owner: TaskOwner,
        sinks: Collection[str],
        positions: dict[str, LogPosition],
        clock: PartitionClock,
    ) -> None:
        """`positions` has the task's place in this partition of each topic."""
        self.context, self._owner = context, owner
        self.positions, self.clock = positions, clock
        self.pipeline = TaskPipeline(context, sinks, self._note_alert, lambda: owner.is_lead(self))
        self.has_changed = True
        """This is true if a checkpoint now would differ from the last one."""
        self.changed_hosts: set[str] = set()
        self.hosts = Hosts(owner.number)
        self.hosts.set_partition_count(context.partition_count)
        self.encoded_hosts: dict[str, dict[str, bytes]] = {}
        """This holds each unchanged host's saved form, for each sink."""
        self.hosts_ahead: dict[str, Offsets] = {}
        """The last owner saved these hosts, and then stopped before it saved the position. Their
        messages before these offsets have been dealt with."""
        self.missed_alerts_at_us = 0
        """Firings from before this time may have been missed, until heartbeats have listed them."""
        self.muted: tuple[Kind, ...] = ()
        self.asked_since_us = now_us()
        """The brokers have been asked for the task's messages without a pause since this time."""
        self.processed_at = anyio.current_time()
        self.caught_up_us = 0
        """The brokers last said at this time that the task had every message."""
        self._decoder = StreamDecoder(
            context.options.max_message_size, context.pipeline.config.tags
        )
        self._swept_us = self._ended_us = 0
        self._sent_us = 0
        """The batch that is being processed was sent at this time."""
        self._has_transforms = bool(context.pipeline.transforms())
        self._needs_time = context.pipeline.needs_time()
        spans = [rule.absent or 0 for engine in self.pipeline.engines() for rule in engine.rules]
        shortest = min(filter(None, spans), default=0)
        self._moved_after_us = max(SILENT_AFTER_US, microseconds(shortest))

    @property
    def sinks(self) -> Collection[str]:
        """These are the names of the sinks that the task serves."""
        return self.pipeline.routes.keys()

    def offsets(self) -> Offsets:
        """Return the offset of the next message in each topic."""
        return {topic: position.offset for topic, position in self.positions.items()}

    def has_reached(self, offsets: Offsets) -> bool:
        """Return whether the task has processed every message before these offsets."""
        return all(each.offset >= offsets.get(topic, 0) for topic, each in self.positions.items())

    def is_at_end(self) -> bool:
        """Return whether the brokers had no more messages when they last answered."""
        return all(position.is_at_end for position in self.positions.values())

    def polled_us(self) -> int:
        """Return the time by which the brokers had last answered for every topic."""
        return 1000 * min(position.polled_ms for position in self.positions.values())

    def process(self, topic: str, messages: list[Any]) -> None:
        """Run the next messages of one topic through the transforms, and queue what comes out."""
        records = self._decode(topic, messages)
        sent_ms = {message.timestamp or 0 for message in messages}
        self.positions[topic].advance(messages, min(sent_ms), max(sent_ms))
        times = {each.tags["host"]: each.time_us for each in records if each.kind == "sample"}
        not_samples = [each for each in records if each.kind != "sample"]
        # The group's own alerts are in the topic if a sink publishes them there.
        others = [each for each in not_samples if not is_from(each, self.context.origin)]
        # A topic of only alerts can be far ahead of the samples, whose time this clock keeps.
        if times or len(self.positions) == 1:
            sent_us = [ms * 1000 for ms in sent_ms]
            self.clock.hear(sent_us, max(times.values(), default=0), now_us())
        latest_us = min(max(sent_ms) * 1000, now_us()) if max(sent_ms) > 0 else now_us()
        self._sent_us = latest_us
        is_from_agent = bool(messages[0].headers)
        times = self.hosts.hear(times, others, latest_us, self.clock.time_us, is_from_agent)
        self._decoder.age(self.clock.time_us)
        self.has_changed, self.processed_at = True, anyio.current_time()
        if self._has_transforms:
            self.changed_hosts.update(times)
        if self._owner.is_lead(self):
            self.context.pipeline.sinks.note_input(records)
        self._follow_clock()
        if not_samples:
            records = self._relay_alerts(records)
        self._commit(records, times)

    def reach_end(self) -> None:
        """Let time pass, given that the brokers had no more messages when they last answered."""
        if self._ended_us == (time_us := self.polled_us()):
            return
        self._ended_us = time_us
        self.clock.reach_end(time_us)
        self._follow_clock()
        self._commit([], {})

    def send_off_hosts_of_old_log(self) -> None:
        """Send hosts to their new partitions at once, after the topic has been created again."""
        if self.is_at_end():
            for name in self.hosts.moving & self.hosts.only_in_old_log:
                self._depart(name)

    def review_moves(self, seconds: float) -> None:
        """Follow the number of partitions, and let these seconds count for the settling hosts."""
        self.hosts.set_partition_count(self.context.partition_count)
        # A departure waits for its sink, so no arrival can be expected while every sink is down.
        running = (sink for sink in self.context.pipeline.sinks.running if sink.name in self.sinks)
        if self.is_at_end() and not all(sink.problem() for sink in running):
            self.hosts.settle(seconds, (self._moved_after_us + _SETTLED_US) / 1e6)
        if changed := self.hosts.take_changed():
            self.changed_hosts |= changed
            self.has_changed = True

    def advance_hosts(self, times: dict[str, int]) -> None:
        """Advance the transforms' time for these hosts, as another task has."""
        if times and self.pipeline.commit([], Advance(times)):
            self.changed_hosts.update(times)

    def send_heartbeats(self) -> None:
        """List the alerts that this pipeline has raised on each host, for the sinks that ask."""
        pipeline, config = self.pipeline, self.context.pipeline.config
        routes = [route for route in pipeline.routes.values() if "heartbeat" in route.kinds]
        if not routes:
            return
        entries: dict[str, list[Any]] = {
            name: []
            for name, host in self.hosts.by_name.items()
            if host.has_raised and name not in self.hosts.moving
        }
        for entry in pipeline.log.entries(pipeline.raised()):
            if pipeline.is_own(entry.alert):
                entries.get(entry.alert.tags["host"], []).append(entry)
        # With several sources, another task may have raised alerts on the same host.
        is_only_task = sum(source.traits.is_partitioned for source in config.sources) == 1
        selected: dict[str, list[Record]] = {route.name: [] for route in routes}
        for name, of_host in entries.items():
            is_settled = now_us() - self.hosts.by_name[name].first_sent_us > _SETTLED_US
            for route in routes:
                origin, is_complete = self.context.origin, is_settled and is_only_task
                beat = list_alerts(route, config, name, origin, of_host, is_complete)
                selected[route.name] += filter(None, [route.filter(beat)])
        self.context.pipeline.sinks.deliver(selected)

    def _decode(self, topic: str, messages: list[Any]) -> list[Record]:
        """Return the records in the messages. Count those that are bad, unless the lead has."""
        records: list[Record] = []
        decode, ahead = self._decoder.decode, self.hosts_ahead
        is_counted = self._owner.is_lead(self) and not self.muted
        for message in messages:
            try:
                record = decode(message.value or b"")
            except UnknownKind as error:
                logger.debug("%s: %s", self.context.options.name, error)
            except BadRecord as error:
                if is_counted:
                    place = f"{topic}/{self._owner.number} at offset {message.offset}"
                    self.context.skip(place, error)
            else:
                if not ahead or message.offset >= ahead.get(record.tags["host"], {}).get(topic, 0):
                    records.append(record)
        self.context.records_read += len(records) * is_counted
        return self.context.pipeline.expand_if_needed(records)

    def _relay_alerts(self, records: list[Record]) -> list[Record]:
        """Commit each alert and heartbeat in its turn, and return the records after the last."""
        waiting: list[Record] = []
        for record in records:
            if record.kind == "sample":
                waiting.append(record)
            elif not is_from(record, self.context.origin):
                self.changed_hosts.add(record.tags["host"])
                if record.kind == "heartbeat":
                    self._on_heartbeat(record)
                elif record.kind != "alert":
                    waiting.append(record)
                elif self._relay(record, waiting):
                    waiting = []
            elif record.kind == "alert" and origin_of(record) == self.context.origin:
                # If the state has been deleted since, only a heartbeat can end this for consumers.
                host = self.hosts.by_name.get(record.tags["host"])
                if host and host.is_sampled:
                    host.has_raised = True
                    self.changed_hosts.add(record.tags["host"])
        return waiting

    def _relay(self, alert: Record, before: list[Record]) -> bool:
        """Commit another agent's alert after these records, or return False if it is a repeat."""
        pipeline, host = self.pipeline, self.hosts.by_name[alert.tags["host"]]
        if relayed_alerts.is_repeat(alert, host, pipeline.log):
            return False
        alert_id = alert.values.get("alert_id")
        if alert_id in host.ended and not is_firing(alert) and not pipeline.log.entry(alert):
            # The pagers have been told the copy's own conclusion.
            relayed_alerts.note_ended(host, alert_id)
            pipeline.commit(before, None, self.muted)
            pipeline.send_to_other_pipelines(alert)
            return True
        if alert_id and not is_firing(alert) and not pipeline.log.entry(alert) and not self.muted:
            self._note_alert(alert)  # The log passes over it, and the firing may yet turn up.
        pipeline.log.relayed_ids = {alert_id} if alert_id else set()
        pipeline.commit([*before, alert], None, self.muted)
        return True

    def _on_heartbeat(self, beat: Record) -> None:
        """Correct the list of firing alerts by a heartbeat, and relay that."""
        pipeline, context, name = self.pipeline, self.context, beat.tags["host"]
        host = self.hosts.by_name[name]
        if self.muted or not relayed_alerts.note_heartbeat(beat, host, self._sent_us):
            return
        interval = relayed_alerts.interval_of(beat)
        context.longest_heartbeat_seconds = max(context.longest_heartbeat_seconds, interval)
        contents, tags = heartbeat.contents_of(beat), context.pipeline.config.tags
        missed, lost = relayed_alerts.corrections(beat, contents, pipeline.firing_on(name), tags)
        if not self.hosts.may_have_state_elsewhere(name):  # The real resolution may be there.
            for ending in lost:
                self.conclude(ending)
        if contents.is_complete and (contents.events or pipeline.log.silences):
            silences = pipeline.log.silences
            listed = silences.after_heartbeat(name, origin_of(beat), contents.events)
            if listed != silences.of_node(name):
                pipeline.set_silences(name, listed)
        for alert in missed:
            host.ended.pop(str(alert.values["alert_id"]), None)
            self._relay(alert, [])
        selected = {sink: route.relay(beat) for sink, route in pipeline.routes.items()}
        if any(selected.values()):
            context.pipeline.sinks.deliver(selected)

    def conclude(self, ending: Record) -> None:
        """End another agent's alert, although its own resolution has not come."""
        if self.pipeline.log.entry(ending):
            self.pipeline.log.relayed_ids = {alert_id := ending.values["alert_id"]}
            self.pipeline.resolve(ending)
            host = self.hosts.by_name[ending.tags["host"]]
            relayed_alerts.note_ended(host, alert_id, is_conclusion=True)

    def _follow_clock(self) -> None:
        if self._needs_time:
            time = PartitionTime(self.clock.time_us, self.clock.watched_since_us)
            for engine in self.pipeline.engines():
                engine.follow_partition(time, self.hosts.moving)

    def _commit(self, records: list[Record], times: dict[str, int]) -> None:
        """Commit records, advance their hosts' time, and act on the hosts that are silent."""
        sweep = None
        if self.clock.time_us - self._swept_us >= _SWEEP_US and not self.muted:
            self._swept_us = self.clock.time_us
            sweep = self.hosts.sweep(self.clock, self._moved_after_us)
            times |= sweep.times
        step = AdvancePartition(Advance(times)) if self._needs_time else None
        if (records or step) and self.pipeline.commit(records, step, self.muted):
            self.has_changed = True
        if sweep:
            if self._needs_time:
                self.changed_hosts.update(sweep.times)
            for name in sweep.moved:
                self._depart(name)
            for name in sweep.expired:
                self._expire(name)
            self._end_expired_silences()

    def _end_expired_silences(self) -> None:
        """End each silence whose time is over, in case its node is not there to say so."""
        silences = self.pipeline.log.silences
        for silence in silences.expired(self.clock.time_us):
            others = [each for each in silences.of_node(silence.node) if each is not silence]
            self.pipeline.set_silences(silence.node, others)
            self.changed_hosts.add(silence.node)
            self.has_changed = True

    def _depart(self, name: str) -> None:
        """Hand a host to the partition that it has moved to."""
        until_us = self.hosts.by_name[name].time_us + self.context.pipeline.hold_us()
        self.pipeline.commit([], CloseWindows(name, until_us))
        self._owner.note_departure(self, name)
        self._forget(name)

    def _expire(self, name: str) -> None:
        """Forget a host that has been silent for a day, except for its agent's own alerts."""
        pipeline, now = self.pipeline, self.clock.time_us
        host = self.hosts.by_name[name]
        for alert in [entry.alert for entry in pipeline.firing_on(name)]:
            if pipeline.is_own(alert):
                how = "its host has been silent for a day"
                pipeline.resolve(resolution(alert, now, "expired", how))
            elif (
                origin_of(alert)
                and now - host.sent_us > _KEPT_FOR_AGENT_US
                and relayed_alerts.is_origin_silent(alert, host, now)
            ):
                self.conclude(
                    resolution(alert, now, "expired", "its host has been silent for 30 days")
                )
        if not pipeline.firing_on(name):
            self._forget(name)
            self._owner.note_forgotten(self, name)
        elif host.time_us:
            host.time_us = 0
            self.changed_hosts.add(name)
            self.has_changed = True
            for chain in pipeline.chains():
                chain.forget([name])

    def _forget(self, name: str) -> None:
        alert_ids = self.pipeline.forget(name)
        self.hosts.remove(name)
        self.changed_hosts.add(name)
        self.has_changed = True
        self.context.forget_in_views([name], alert_ids)

    def _note_alert(self, alert: Record) -> None:
        host = self.hosts.ensure(name := alert.tags["host"], self.clock.sent_us or now_us())
        host.has_raised |= self.pipeline.is_own(alert)
        if not is_firing(alert):
            relayed_alerts.note_ended(host, alert.values["alert_id"])
        self.changed_hosts.add(name)
        self.has_changed = True
        self._owner.note_alert(self, alert)
