"""Evaluates the `absent` condition: a host or a GPU has stopped giving samples.

Silence needs some other clock to be measured by. A host's silence is measured by the time of its
Kafka partition, which the other hosts keep moving. A GPU's is measured by its host's other samples.
So an outage of Kafka makes no host absent, and a silent host is one alert, not one for each GPU.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gpustream import events
from gpustream.alerts.conditions.base import Condition
from gpustream.alerts.lifecycle import AlertLifecycle
from gpustream.alerts.rules import Rule
from gpustream.alerts.state import Alert, SeriesState
from gpustream.records import PartitionTime, Record, Series, Value, node_tags_in
from gpustream.units import format_duration, microseconds

_DEVICES = ("gpu", "nvswitch")
# Outside Kafka, all hosts count as one partition, whose time is that of its newest sample.
_ONE_STREAM = PartitionTime(2**63, 0)
# A host whose GPUs were released is not reported as silent for this long.
_RELEASE_US = 3_600_000_000
_EXPIRY_US = 86_400_000_000


class _Host(msgspec.Struct):
    """This is what is known of one host. Behind Kafka, the names of its attributes are stored."""

    tags: dict[str, str]
    """These are the tags of the host's latest sample."""
    time_us: int
    since_us: int
    """A device's silence counts only from this time, by the host's own clock."""
    checked_us: int = 0
    released_us: int = 0
    devices: dict[tuple[str, str], int] = {}
    """This is when each device last gave a sample. A device whose alert is firing is left out."""


@dataclass(slots=True)
class _Partition:
    time_us: int = 0
    since_us: int = 0
    heard: OrderedDict[str, int] = field(default_factory=OrderedDict)
    """This is when each host was last heard, earliest first. One whose alert is firing is left
    out."""


class AbsentCondition(Condition):
    """This keeps its own state. A node does not save that, or a restart would count as silence."""

    def __init__(self, rule: Rule, lifecycle: AlertLifecycle) -> None:
        super().__init__(rule, lifecycle)
        self.tags_in_scope: Callable[[Rule, Record], object] = lambda rule, sample: True
        """The engine sets this, to say whether the rule's `tags` match a sample or its job."""
        self._span_us = microseconds(rule.absent or 0)
        self._covers_hosts = not rule.entity or "node" in rule.entity
        self._entities = [kind for kind in _DEVICES if not rule.entity or kind in rule.entity]
        self._hosts: dict[str, _Host] = {}
        self._clock, self._partition = _ONE_STREAM, _Partition()
        self._moving_hosts: Collection[str] = ()
        self._overdue: dict[str, int] = {}
        """These silent hosts are moving, so their new partition will judge when they were heard."""
        self._is_sorted = True

    def inherit(self, old: "AbsentCondition") -> None:
        """Take over, at a reload, when each host and device was last heard."""
        self._hosts, self._partition = old._hosts, old._partition

    def follow_partition(self, clock: PartitionTime, moving_hosts: Collection[str]) -> None:
        """Note how far the Kafka partition's time will come with the next samples.

        `moving_hosts` belong in another partition, so their silence in this one means nothing.
        """
        self._clock, self._moving_hosts = clock, moving_hosts
        self._partition.since_us = max(self._partition.since_us, clock.watched_since_us)

    def advance_partition(self) -> None:
        """Fire for the hosts that have been silent too long by the partition's time."""
        self._pass_time(self._clock.time_us)

    def forget(self, host: str) -> None:
        self._hosts.pop(host, None)
        self._overdue.pop(host, None)
        self._partition.heard.pop(host, None)

    def snapshot_host(self, host: str) -> Any:
        if not (known := self._hosts.get(host)):
            return None
        return {
            "host": msgspec.structs.replace(known, devices={}),
            "devices": list(known.devices.items()),
            "heard_us": self._partition.heard.get(host, self._overdue.get(host)),
        }

    def restore_host(self, host: str, snapshot: Any) -> None:
        known = self._hosts[host] = msgspec.convert(snapshot["host"], _Host)
        known.devices = {(entity, name): time_us for (entity, name), time_us in snapshot["devices"]}
        if snapshot["heard_us"] is not None:
            self._partition.heard[host], self._is_sorted = snapshot["heard_us"], False

    def stop_waiting_for(self, series: Series, time_us: int) -> None:
        """Stop timing a series for which another consumer has fired, unless it has been heard
        since.
        """
        name, entity, identity = series
        if not (host := self._hosts.get(name)):
            return
        if entity == "node" and host.time_us < time_us:
            self._partition.heard.pop(name, None)
        elif host.devices.get((entity, identity), time_us) < time_us:
            del host.devices[entity, identity]

    def on_event(self, event: Record) -> None:
        """Pause or restart the timing after a release, a resume, a reboot or a step of the
        clock."""
        name, host = event.tags.get("event"), self._hosts.get(event.tags["host"])
        if host and name == events.RELEASE:
            host.released_us = event.time_us
        elif host and name in (events.RESUME, events.BOOT, events.CLOCK_STEP):
            host.released_us = host.checked_us = 0
            host.time_us = host.since_us = event.time_us
            if name == events.CLOCK_STEP and self._clock is _ONE_STREAM:
                self._partition.since_us = event.time_us

    def on_sample(self, state: SeriesState, sample: Record) -> None:
        """Note that a host and its device are there, and resolve their alerts."""
        name, entity, identity = sample.series
        if entity == "component":  # The agent's samples of itself are from no partition.
            return
        now, partition = sample.time_us, self._partition
        if now > partition.time_us:
            self._pass_time(min(now, self._clock.time_us))
        if (host := self._hosts.get(name)) is None:
            host = self._hosts[name] = _Host(sample.tags, now, now)
        partition.heard[name] = partition.time_us
        partition.heard.move_to_end(name)
        if self._overdue:
            self._overdue.pop(name, None)
        if (node := self._lifecycle.states.get((name, "node", name))) and node.alerts:
            self._resolve(node, now)
        if now > host.time_us:
            if now - host.time_us > self._span_us // 2:
                # The whole host was silent, and this device is merely the first to be back.
                host.since_us = now
            host.time_us, host.tags = now, sample.tags
        if entity in self._entities:
            host.devices[entity, identity] = max(now, host.devices.get((entity, identity), 0))
            if state.alerts:
                self._resolve(state, now)
            if host.released_us and now > host.released_us:
                # A sample shows that the GPUs are back, though a restart sends no `resume`.
                host.released_us, host.since_us = 0, now
        if now - host.checked_us >= self._span_us // 10 and not host.released_us:
            self._check_devices(name, host, now)

    def _pass_time(self, time_us: int) -> None:
        """Advance the partition's time, and fire for each host that has now been silent too
        long."""
        partition = self._partition
        now = partition.time_us = max(partition.time_us, time_us)
        if not self._is_sorted:
            partition.heard = OrderedDict(sorted(partition.heard.items(), key=lambda pair: pair[1]))
            self._is_sorted = True
        heard, limit_us = partition.heard, now - self._span_us
        while heard and max(next(iter(heard.values())), partition.since_us) < limit_us:
            name, heard_us = heard.popitem(last=False)
            host = self._hosts[name]
            if host.released_us and now - host.released_us < _RELEASE_US:
                heard[name] = now
            elif name in self._moving_hosts:
                self._overdue[name] = heard_us
            elif self._covers_hosts:
                tags = node_tags_in(host.tags)
                state = self._lifecycle.states[name, "node", name]
                state.tags = tags | {"entity": "node", "id": name}
                self._fire(state, host.time_us, "the host")

    def _check_devices(self, name: str, host: _Host, now: int) -> None:
        """Fire for each of the host's silent devices, and expire alerts that are a day old."""
        host.checked_us = now
        for key, seen_us in list(host.devices.items()):
            if now - max(seen_us, host.since_us) > self._span_us:
                del host.devices[key]
                # A GPU that another has replaced has no state any more.
                if state := self._lifecycle.states.get((name, *key)):
                    self._fire(state, seen_us, "the GPU" if key[0] == "gpu" else "the switch")
        for state in self._lifecycle.states.of(name):
            if (alert := state.alerts.get(self.rule.name)) and now - alert.last_us > _EXPIRY_US:
                how = "it has been gone for a day"
                self._lifecycle.resolve_all(state, [self.rule.name], now, "expired", how)

    def _fire(self, state: SeriesState, since_us: int, what: str) -> None:
        rule = self.rule
        last_sample = Record("sample", since_us, state.tags, {})
        if rule.name in state.alerts or (rule.tags and not self.tags_in_scope(rule, last_sample)):
            return
        message = f"{what} has given no sample for {format_duration(rule.absent or 0)}"
        values: dict[str, Value] = {"since_us": since_us, "message": rule.message or message}
        tags = state.tags | {"rule": rule.name, "severity": rule.severity or "warning"}
        values |= {"action": rule.action} if rule.action else {}
        # The time comes from the last sample, so another consumer would make the very same alert.
        alert = Alert(tags, values, "recovered", since_us + self._span_us)
        self._lifecycle.begin(state, rule.name, alert, rule.unless)

    def _resolve(self, state: SeriesState, time_us: int) -> None:
        if self.rule.name in state.alerts:
            self._lifecycle.resolve_all(
                state, [self.rule.name], time_us, "recovered", "its samples are coming again"
            )
