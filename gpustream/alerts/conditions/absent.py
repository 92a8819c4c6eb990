"""The `absent` rule: a host or a GPU that has gone silent."""

from collections import OrderedDict
from dataclasses import dataclass, field

from gpustream.alerts.conditions.base import Condition
from gpustream.alerts.lifecycle import AlertLifecycle
from gpustream.alerts.rules import Rule
from gpustream.alerts.state import Alert, SeriesState
from gpustream.records import OF_ONE_DEVICE, PartitionTime, Record, Series, Value
from gpustream.units import format_duration, microseconds

_DEVICES = ("gpu", "nvswitch")
_ONE_STREAM = PartitionTime("", 2**63, 0)
_RELEASE_US = 3_600_000_000
_EXPIRY_US = 86_400_000_000


@dataclass(slots=True)
class _Host:
    tags: dict[str, str]
    """Of its latest sample."""
    time_us: int
    since_us: int
    """From when, by its own clock, a device's silence counts."""
    checked_us: int = 0
    released_us: int = 0
    devices: dict[tuple[str, str], int] = field(default_factory=dict)
    """When each last gave a sample. One that is firing is not here."""


@dataclass(slots=True)
class _Partition:
    time_us: int = 0
    since_us: int = 0
    heard: OrderedDict[str, int] = field(default_factory=OrderedDict)
    """The longest silent first. A host that is firing is not here."""


class AbsentCondition(Condition):
    """A host is judged by its partition's time, and a GPU by its host's."""

    def __init__(self, rule: Rule, lifecycle: AlertLifecycle) -> None:
        super().__init__(rule, lifecycle)
        self._span_us = microseconds(rule.absent or 0)
        self._judges_hosts = not rule.entity or "node" in rule.entity
        self._entities = [one for one in _DEVICES if not rule.entity or one in rule.entity]
        self._hosts: dict[str, _Host] = {}
        self._clock, self._partition = _ONE_STREAM, _Partition()
        self._partitions = {_ONE_STREAM.partition: self._partition}

    def look_back_us(self) -> int:
        return self._span_us

    def inherit(self, old: "AbsentCondition") -> None:
        self._hosts, self._partitions = old._hosts, old._partitions
        self.enter_partition(_ONE_STREAM)

    def enter_partition(self, clock: PartitionTime) -> None:
        self._clock = clock
        partition = self._partition = self._partitions.setdefault(clock.partition, _Partition())
        partition.since_us = max(partition.since_us, clock.watched_since_us)

    def advance_partition(self) -> None:
        if self._clock is not _ONE_STREAM:
            self._pass_time(self._clock.time_us)

    def leave_partition(self, partition: str) -> None:
        self._partitions.pop(partition, None)

    def forget(self, host: str) -> None:
        self._hosts.pop(host, None)
        for partition in self._partitions.values():
            partition.heard.pop(host, None)

    def stop_waiting_for(self, series: Series, time_us: int) -> None:
        """Another copy found it silent at this time. Unless it is back, it is not waited for."""
        name, entity, identity = series
        if not (host := self._hosts.get(name)):
            return
        if entity == "node" and host.time_us < time_us:
            for partition in self._partitions.values():
                partition.heard.pop(name, None)
        elif host.devices.get((entity, identity), time_us) < time_us:
            del host.devices[entity, identity]

    def on_event(self, event: Record) -> None:
        name, host = event.tags.get("event"), self._hosts.get(event.tags["host"])
        if host and name == "release":
            host.released_us = event.time_us
        elif host and name in ("resume", "boot", "clock_step"):
            host.released_us = host.checked_us = 0
            host.time_us = host.since_us = event.time_us
            if name == "clock_step" and self._clock is _ONE_STREAM:
                self._partition.since_us = event.time_us

    def on_sample(self, state: SeriesState, sample: Record) -> None:
        name, entity, identity = sample.series
        if entity == "component":  # a copy's samples of itself are from no partition
            return
        now, partition = sample.time_us, self._partition
        if now > partition.time_us:
            self._pass_time(min(now, self._clock.time_us))
        if (host := self._hosts.get(name)) is None:
            host = self._hosts[name] = _Host(sample.tags, now, now)
        partition.heard[name] = partition.time_us
        partition.heard.move_to_end(name)
        if (node := self._lifecycle.states.get((name, "node", name))) and node.alerts:
            self._end(node, now)
        if now > host.time_us:
            if now - host.time_us > self._span_us // 2:  # all were silent, and one is first back
                host.since_us = now
            host.time_us, host.tags = now, sample.tags
        if entity in self._entities:
            host.devices[entity, identity] = max(now, host.devices.get((entity, identity), 0))
            if state.alerts:
                self._end(state, now)
            if host.released_us and now > host.released_us:  # a restart takes them back
                host.released_us, host.since_us = 0, now
        if now - host.checked_us >= self._span_us // 10 and not host.released_us:
            self._check_devices(name, host, now)

    def _pass_time(self, time_us: int) -> None:
        partition = self._partition
        now = partition.time_us = max(partition.time_us, time_us)
        heard, limit_us = partition.heard, now - self._span_us
        while heard and max(next(iter(heard.values())), partition.since_us) < limit_us:
            name, _ = heard.popitem(last=False)
            host = self._hosts[name]
            if host.released_us and now - host.released_us < _RELEASE_US:
                heard[name] = now
            elif self._judges_hosts:
                tags = {tag: text for tag, text in host.tags.items() if tag not in OF_ONE_DEVICE}
                state = self._lifecycle.states[name, "node", name]
                state.tags = tags | {"entity": "node", "id": name}
                self._begin(state, host.time_us, "the host")

    def _check_devices(self, name: str, host: _Host, now: int) -> None:
        host.checked_us = now
        for key, seen_us in list(host.devices.items()):
            if now - max(seen_us, host.since_us) > self._span_us:
                del host.devices[key]
                # One that another has replaced has no subject any more.
                if state := self._lifecycle.states.get((name, *key)):
                    self._begin(state, seen_us, "the GPU" if key[0] == "gpu" else "the switch")
        for state in self._lifecycle.states.of(name):
            if (alert := state.alerts.get(self.rule.name)) and now - alert.last_us > _EXPIRY_US:
                how = "it has been gone for a day"
                self._lifecycle.resolve_all(state, [self.rule.name], now, "expired", how)

    def _begin(self, state: SeriesState, since_us: int, what: str) -> None:
        rule = self.rule
        if rule.name in state.alerts:
            return
        message = f"{what} has given no sample for {format_duration(rule.absent or 0)}"
        values: dict[str, Value] = {"since_us": since_us, "message": rule.message or message}
        tags = state.tags | {"rule": rule.name, "severity": rule.severity or "warning"}
        values |= {"action": rule.action} if rule.action else {}
        # Timed by its own last sample, so that whoever reads these again makes the same alert.
        alert = Alert(tags, values, "recovered", since_us + self._span_us)
        self._lifecycle.begin(state, rule.name, alert, rule.unless)

    def _end(self, state: SeriesState, time_us: int) -> None:
        if self.rule.name in state.alerts:
            self._lifecycle.resolve_all(state, [self.rule.name], time_us, "recovered", "it is back")
