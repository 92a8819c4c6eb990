"""Defines what the server knows of one host, and works out that host's status from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpustream.hostlist import compress, natural_key
from gpustream.node import now_us
from gpustream.records import HOST_SILENT, Record, Value, action_rank, is_fault_of_node
from gpustream.server.readings import Reading, Readings
from gpustream.units import format_span
from gpustream.wording import shorten

Status = Literal["critical", "silent", "warning", "unknown", "ok", "stopped"]
STATUSES: tuple[Status, ...] = ("critical", "silent", "warning", "unknown", "ok", "stopped")
"""These are in the order in which they need attention."""
STATUS_OF_RANK: tuple[Status, ...] = ("ok", "warning", "critical")
MISSED_HEARTBEATS = 3
ORIGIN = "gpustream-server"
"""This is the `origin` of the alerts that the server raises."""

AlertKey = tuple[str, str]
"""An alert's `host` tag and its id identify it."""


class Acknowledgement(NamedTuple):
    """This says who is dealing with an alert. The order of its fields is stored."""

    by: str
    note: str
    time_us: int

    def values(self) -> dict[str, Value]:
        """Return the values with which a listed alert shows this."""
        values: dict[str, Value] = {"acknowledged_by": self.by, "acknowledged_us": self.time_us}
        return values | {"acknowledged_note": self.note} if self.note else values


@dataclass(slots=True, eq=False)
class Firing:
    """This is an alert that is firing."""

    alert: Record
    hosts: set[str]
    """The alert is about these hosts. Only the server's own alerts are about several."""
    acknowledgement: Acknowledgement | None = None
    listed_us: int = field(default_factory=now_us)
    """The server began to list it at this time. The alert's own time is by its node's clock."""

    @property
    def key(self) -> AlertKey:
        return key_of(self.alert)

    def current(self) -> Record:
        """Return the alert as it stands, naming only the hosts that it is still about."""
        values = self.alert.values
        if len(self.hosts) == values.get("grouped_alerts", len(self.hosts)):
            return self.alert
        left = compress(self.hosts)
        message = f"{values['message']}; {len(self.hosts):,} still silent: {shorten(left, 200)}"
        return self.alert.with_values(values | {"hostlist": left, "message": message})


def key_of(alert: Record) -> AlertKey:
    """Return what identifies the alert of a firing or a resolution."""
    return alert.tags["host"], str(alert.values["alert_id"])


def urgency(alert: Record) -> tuple[int, int]:
    """Return a sort key by which a more severe alert, or else a stronger action, is larger."""
    return alert.rank, action_rank(alert.values)


def is_host_silent(alert: Record) -> bool:
    """Return whether this is the server's own alert about hosts that have fallen silent."""
    return alert.tags["rule"] == HOST_SILENT and alert.values.get("origin") == ORIGIN


@dataclass(slots=True)
class Sender:
    """This is one pipeline that sends heartbeats about a host."""

    origin: str
    is_agent: bool
    """It runs on the host. Otherwise it only lists the alerts that it has raised there."""
    interval: float = 30.0
    channel: str = ""
    """Its last heartbeat came through this channel."""
    version: str = ""
    gpus: int = 0
    pages: bool = False
    """It has a pager of its own."""
    is_stopped: bool = False
    is_silent: bool = False
    first_heard_at: float = -math.inf
    heard_at: float = -math.inf
    """These are monotonic times. They are minus infinity for what an earlier run has heard."""
    blind: str = ""
    unlisted_rank: int = 0
    """This is the severity that it reported, if no alert that it sent is as severe, or else 0."""
    recent_heartbeats: tuple[int, ...] = ()
    """These are hashes, by which a heartbeat that is delivered twice is recognised."""

    @property
    def patience(self) -> float:
        """After this many seconds with no heartbeat, it has missed three."""
        return MISSED_HEARTBEATS * self.interval + min(max(self.interval / 2, 1.0), 5.0)

    def is_current(self, now: float) -> bool:
        """Return whether its last heartbeat can still be taken for the present."""
        return not self.is_stopped and now - self.heard_at <= self.patience


@dataclass(slots=True)
class Gpu:
    """This is one of a host's GPUs."""

    tags: dict[str, str]
    """These are the tags of its last sample, which name its job too."""
    origin: str
    """That sample came from this pipeline."""
    is_listed: bool = False
    """That pipeline's last heartbeat had a sample of it."""
    memory_total_bytes: float | None = None
    power_limit_watts: float | None = None
    readings: Readings = field(default_factory=Readings)

    @property
    def job_ids(self) -> list[str]:
        """These jobs held the GPU at its last sample."""
        if "job_id" in self.tags:
            return [self.tags["job_id"]]
        return self.tags["job_ids"].split(",") if "job_ids" in self.tags else []

    def has(self, alert: Record) -> bool:
        """Return whether an alert or event is on this GPU or a part of it, or says it is gone."""
        tags, gpu_id = alert.tags, self.tags["id"]
        if tags["entity"] == "node":
            return gpu_id in str(alert.values.get("devices", "")).split(",")
        return gpu_id in (tags["id"], tags.get("parent")) or tags["id"] == self.tags.get("pci")


def board_of(tags: dict[str, str]) -> str:
    """Return the name under which a GPU is followed from slot to slot, or else nothing.

    That is its serial number, or its UUID if it has none. An id that is only an address or an index
    names a slot.
    """
    serial = tags.get("serial", "").strip()
    if serial.strip("0") and serial.upper() != "N/A":
        return serial
    gpu_id = tags["id"] if tags["entity"] == "gpu" else tags.get("parent", "")
    return "" if gpu_id.isdigit() or ":" in gpu_id else gpu_id


def slot_of(tags: dict[str, str]) -> str:
    """Return the place of a GPU in its host."""
    return tags.get("pci") or tags.get("index") or tags["id"]


@dataclass(slots=True)
class Port:
    """This is one of a host's RDMA ports, as its last heartbeat has described it."""

    tags: dict[str, str]
    is_active: bool = False
    rate_gbps: float = 0.0
    link_downs: int | None = None
    drops_us: tuple[int, ...] = ()
    """The server has learnt of its last few losses of the link at these times."""

    def note(self, values: Mapping[str, Value | None], time_us: int) -> None:
        """Take in the values of a heartbeat's sample."""
        is_active, rate = values.get("port_active") == 1, values.get("port_rate_gbps")
        downs = count if isinstance(count := values.get("port_link_downs"), int) else None
        has_counted = downs is not None and self.link_downs is not None and downs > self.link_downs
        if has_counted or (self.is_active and not is_active):
            self.drops_us = (*self.drops_us[-3:], time_us)
        self.is_active, self.link_downs = is_active, downs
        self.rate_gbps = float(rate) if isinstance(rate, int | float) and 0 < rate < 1e6 else 0.0


@dataclass(slots=True, eq=False)
class Host:
    """This is one host that some record has been about."""

    name: str
    is_node: bool = False
    """This is false for a mere name under which a pipeline reports on itself, as a copy does."""
    is_simulated: bool = False
    last_seen_us: int = 0
    """The server last heard from the host's agent at this time, by its own clock."""
    tags: dict[str, str] = field(default_factory=dict)
    """These are the `tags` of its agent's pipeline, such as its rack."""
    senders: dict[str, Sender] = field(default_factory=dict)
    gpus: dict[str, Gpu] = field(default_factory=dict)
    ports: dict[str, Port] = field(default_factory=dict)
    alerts: dict[str, Firing] = field(default_factory=dict)
    recent_faults: tuple[Record, ...] = ()
    """These are the firings of its last few alerts that have ended."""
    order: tuple[list[object], str] = field(init=False)

    def __post_init__(self) -> None:
        self.order = natural_key(self.name)

    def agents(self) -> list[Sender]:
        """Return the pipelines that run on the host."""
        return [sender for sender in self.senders.values() if sender.is_agent]

    def silent_alert(self) -> Firing | None:
        """Return the `host_silent` alert that is about this host, if there is one."""
        alerts = self.alerts.values()
        return next((each for each in alerts if is_host_silent(each.alert)), None)

    def status(self, now: float) -> Status:
        """Return the host's status. It is `ok` only if each of its agents has just said so."""
        agents = self.agents()
        if any(agent.is_silent for agent in agents):
            return "silent"
        running = [agent for agent in agents if not agent.is_stopped]
        if agents and not running:
            return "stopped"
        ranks = [each.alert.rank for each in self.alerts.values() if is_fault_of_node(each.alert)]
        ranks += (agent.unlisted_rank for agent in running if agent.is_current(now))
        if rank := max(ranks, default=0):
            return STATUS_OF_RANK[rank]
        return "unknown" if self.blind_spot(now) else "ok"

    def blind_spot(self, now: float) -> str:
        """Return why a fault of the host could be going unnoticed, or else nothing."""
        if not (agents := self.agents()):
            return "it sends no heartbeats"
        if all(agent.is_stopped for agent in agents):
            return "its agent has stopped"
        for agent in agents:
            if agent.is_stopped:
                continue
            if agent.heard_at == -math.inf and not agent.is_silent:
                return "no heartbeat has come since the server started"
            if not agent.is_current(now):
                return f"no heartbeat has come for over {format_span(agent.patience)}"
            if agent.blind:
                return agent.blind
            if agent.unlisted_rank:
                status = STATUS_OF_RANK[agent.unlisted_rank]
                return f"its agent says {status}, but does not send the alert; check its filters"
        return ""

    def action(self) -> str:
        """Return the strongest action that any of the host's faults calls for."""
        faults = (each.alert for each in self.alerts.values() if is_fault_of_node(each.alert))
        strongest = max((alert.values for alert in faults), key=action_rank, default={})
        return str(strongest.get("action", "none"))

    def reason(self, now: float) -> str:
        """Return why the host's status is not `ok`, or else nothing."""
        faults = (each.alert for each in self.alerts.values() if is_fault_of_node(each.alert))
        worst = max(faults, key=urgency, default=None)
        if not worst or not worst.rank or self.status(now) == "silent":
            return self.blind_spot(now)
        place = f"GPU {worst.tags['index']}: " if "index" in worst.tags else ""
        return shorten(f"{place}{worst.values.get('message', worst.tags['rule'])}", 400)

    def needs_action(self, now: float) -> bool:
        """Return whether someone must do something about the host, such as draining it."""
        # Restarting an application is for its owner to do, and is no reason to drain its node.
        is_urgent = self.status(now) in ("critical", "silent")
        return is_urgent or self.action() not in ("none", "restart_app")

    def gpu_count(self) -> int:
        """Return how many GPUs the host has, even if its heartbeats hold no samples."""
        return max([len(self.gpus), *(sender.gpus for sender in self.senders.values())])

    def gpu_of(self, record: Record) -> Gpu | None:
        """Return the GPU that a record is on, if that is known."""
        is_device = record.tags["entity"] != "node"
        return next((gpu for gpu in self.gpus.values() if is_device and gpu.has(record)), None)

    def readings(self, now: float) -> dict[str, Reading | None]:
        """Return `reading_of` for every GPU, by its id. Each pipeline is checked only once."""
        current = [origin for origin, sender in self.senders.items() if sender.is_current(now)]
        return {
            gpu_id: gpu.readings.latest() if gpu.is_listed and gpu.origin in current else None
            for gpu_id, gpu in self.gpus.items()
        }

    def reading_of(self, gpu: Gpu, now: float) -> Reading | None:
        """Return a GPU's latest reading, unless that can no longer be taken for the present."""
        sender = self.senders.get(gpu.origin)
        is_current = gpu.is_listed and sender and sender.is_current(now)
        return gpu.readings.latest() if is_current else None
