"""Defines silences, which keep matching alerts from the sinks that page.

A silenced alert still fires, is stored, is listed and fails `alerts --check`. Only its firing is
withheld from the pagers, and therefore its resolution. If it is still firing when the silence ends,
it pages then. An alert that has paged already is resolved as usual.

A node's silence travels as a `silence` event, is repeated in the node's heartbeats, and ends with a
`silence_end` event. So every pager further down honours it, but only for that node's alerts.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec

from gpustream import events
from gpustream.alerts.selection import hosts_of, is_on_gpu, missing_gpus, select_hosts
from gpustream.errors import GpustreamError
from gpustream.records import Record, Value
from gpustream.units import format_duration, microseconds
from gpustream.watch.selectors import names_gpu, selects

LONGEST_SECONDS = 400 * 86400
MOST_ON_A_NODE = 100
LONGEST_TEXT = 1000
_SHORTEST_ID_PREFIX = 4

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
_Names = Annotated[tuple[_Name, ...], msgspec.Meta(max_length=64)]


class Silence(msgspec.Struct, frozen=True):
    """This is one silence. An empty tuple matches anything. Its attribute names are stored."""

    id: str
    since_us: int
    until_us: int
    reason: str
    by: str
    hosts: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    node: str = ""
    """The agent on this host has made the silence. It is empty if the server has."""
    origin: str = ""
    """This is the name of that agent's pipeline."""

    def covers(self, alert: Record) -> bool:
        """Return whether the silence applies to all that this alert is about."""
        tags = alert.tags
        if self.rules and tags.get("rule") not in self.rules:
            return False
        if self.gpus:
            missing = missing_gpus(alert)
            is_missing = missing and all(
                any(names_gpu(name, gpu) for name in self.gpus) for gpu in missing
            )
            is_part = "parent" in tags and selects(self.gpus, tags)
            if not (is_missing or is_part or any(is_on_gpu(tags, name) for name in self.gpus)):
                return False
        return all(map(self.covers_host, hosts_of(alert)))

    def covers_host(self, host: str) -> bool:
        """Return whether the silence applies to any alerts of this host."""
        if self.node:
            return host == self.node
        return not self.hosts or select_hosts(self.hosts).includes(host)

    def event(self) -> Record:
        """Return the event that begins a node's silence."""
        span = format_duration(round((self.until_us - self.since_us) / 1e6))
        values: dict[str, Value] = {"silence_id": self.id, "silenced_until_us": self.until_us}
        values |= {"silenced_by": self.by, "reason": self.reason, "origin": self.origin}
        for name, names in (("silenced_gpus", self.gpus), ("silenced_rules", self.rules)):
            if names:
                values[name] = ",".join(names)
        message = f"{self.by} has silenced pages for {span}: {self.reason}"
        return events.info_event(self.since_us, events.SILENCE, self._tags(), message, values)

    def end_event(self, time_us: int, how: str) -> Record:
        """Return the event that ends a node's silence."""
        message = f"the silence ({self.reason}) {how}"
        values: dict[str, Value] = {"silence_id": self.id}
        return events.info_event(time_us, events.SILENCE_END, self._tags(), message, values)

    @classmethod
    def of_event(cls, event: Record) -> "Silence | None":
        """Return the silence that this record begins, if it is such an event."""
        values, host = event.values, event.tags["host"]
        until_us = values.get("silenced_until_us")
        if event.tags.get("event") != events.SILENCE or not isinstance(until_us, int):
            return None
        gpus, rules = (
            tuple(filter(None, str(values.get(name, "")).split(",")))
            for name in ("silenced_gpus", "silenced_rules")
        )
        name, reason, by, origin = (
            str(values.get(key, "")) for key in ("silence_id", "reason", "silenced_by", "origin")
        )
        return cls(name, event.time_us, until_us, reason, by, (host,), gpus, rules, host, origin)

    def _tags(self) -> dict[str, str]:
        return {"host": self.node, "entity": "node", "id": self.node}


class SilenceRequest(msgspec.Struct):
    """This is an operator's request for a silence."""

    seconds: float
    reason: str
    hosts: tuple[str, ...] = ()
    gpus: _Names = ()
    rules: _Names = ()

    def silence(self, time_us: int, by: str) -> Silence:
        """Return the silence that begins now. Raise GpustreamError if the request is invalid."""
        if not 0 < self.seconds <= LONGEST_SECONDS:
            longest = format_duration(LONGEST_SECONDS)
            raise GpustreamError(f"a silence must last more than 0 and at most {longest}")
        if not 0 < len(reason := self.reason.strip()) <= LONGEST_TEXT:
            raise GpustreamError(f"a silence needs a reason of up to {LONGEST_TEXT:,} characters")
        try:
            if self.hosts:
                select_hosts(self.hosts)
        except ValueError as error:
            raise GpustreamError(f"the hosts cannot be read: {error}") from None
        until_us = time_us + microseconds(self.seconds)
        matchers = self.hosts, self.gpus, self.rules
        return Silence(os.urandom(4).hex(), time_us, until_us, reason, by, *matchers)


class Silences:
    """This holds the silences that are in force. One stays until it is removed."""

    def __init__(self) -> None:
        self._by_node: dict[str, dict[str, Silence]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_node)

    def __iter__(self) -> Iterator[Silence]:
        return (each for of_node in self._by_node.values() for each in of_node.values())

    def of_node(self, node: str) -> list[Silence]:
        """Return the silences that this host's agent has made."""
        return list(self._by_node.get(node, {}).values())

    def expired(self, time_us: int) -> list[Silence]:
        """Return the silences whose time is over."""
        return [silence for silence in self if silence.until_us <= time_us]

    def named(self, name: str) -> Silence:
        """Return the silence whose id begins with `name`, or raise GpustreamError."""
        is_long_enough = len(name) >= _SHORTEST_ID_PREFIX
        found = [each for each in self if is_long_enough and each.id.startswith(name.lower())]
        if len(found) != 1:
            how_many = "more than one silence" if found else "no silence"
            raise GpustreamError(
                f"{how_many} has the id {name!r}; `gpustream silence --list` lists them"
            )
        return found[0]

    def add(self, silence: Silence) -> None:
        """Put a silence in force. Those of a node beyond its limit are ignored."""
        if not silence.node or len(self._by_node.get(silence.node, ())) < MOST_ON_A_NODE:
            self._by_node.setdefault(silence.node, {})[silence.id] = silence

    def remove(self, node: str, silence_id: str) -> Silence | None:
        """End a silence, and return it if it was in force."""
        silence = self._by_node.get(node, {}).pop(silence_id, None)
        if not self._by_node.get(node, True):
            del self._by_node[node]
        return silence

    def replace(self, node: str, silences: Iterable[Silence]) -> None:
        """Make these the only silences of a node."""
        self._by_node.pop(node, None)
        for silence in silences:
            self.add(silence)

    def after_event(self, event: Record) -> list[Silence]:
        """Return a host's silences, given its event `silence` or `silence_end`."""
        host, silence_id = event.tags["host"], event.values.get("silence_id")
        others = [each for each in self.of_node(host) if each.id != silence_id]
        return [*others, *filter(None, [Silence.of_event(event)])]

    def after_heartbeat(self, host: str, origin: str, listed: Iterable[Record]) -> list[Silence]:
        """Return a host's silences, given the events in a heartbeat of one of its pipelines."""
        own = (each for each in map(Silence.of_event, listed) if each and each.node == host)
        return [*(each for each in self.of_node(host) if each.origin != origin), *own]

    def covering(self, alert: Record) -> Silence | None:
        """Return the silence of this alert that lasts longest, if it has any."""
        if not self._by_node:
            return None
        candidates = (*self.of_node(alert.tags["host"]), *self.of_node(""))
        found = (silence for silence in candidates if silence.covers(alert))
        return max(found, key=lambda silence: silence.until_us, default=None)


def marked(alert: Record, silence: Silence | None) -> Record:
    """Return a firing alert as commands list it, with the silence that covers it, if one does."""
    if not silence:
        return alert
    marks: dict[str, Value] = {"silenced": 1, "silence_id": silence.id}
    return alert.with_values(alert.values | marks | {"silenced_until_us": silence.until_us})
