"""Keeps the table of hosts, with their pipelines and their GPUs, up to date from heartbeats."""

import math
import time

from gpustream.formats.jsonl import BadRecord
from gpustream.node import now_us
from gpustream.records import BUILT_IN_TAGS, is_fault_of_node
from gpustream.server.hosts import STATUS_OF_RANK, Gpu, Host, Port, Sender, slot_of
from gpustream.server.intake import MOST_GPUS_ON_A_HOST, Heartbeat, Sample
from gpustream.server.readings import KEPT_SECONDS
from gpustream.server.store import inventory
from gpustream.server.store.database import Database
from gpustream.server.store.inventory import IDENTITY_TAGS, SavedHost
from gpustream.units import microseconds
from gpustream.wording import shorten

MOST_SENDERS_ON_A_HOST = 32
_MOST_HOST_TAGS = 32
_REMEMBERED_HEARTBEATS = 8
# A refusal is reported for this long after the last one, which is longer than any heartbeat's wait.
_REFUSAL_SECONDS = 660.0
_FULL_SECONDS = 10.0


class HostTable:
    """This holds every host that has not been forgotten."""

    def __init__(self, db: Database, most_hosts: int, hosts: dict[str, Host]) -> None:
        self.by_name = hosts
        self._db, self._most_hosts = db, most_hosts
        self._sorted: list[Host] | None = None
        self._last_seen_saved_us = now_us()
        self._refused_at = self._full_at = -math.inf
        self._refused_host = ""

    def nodes(self) -> list[Host]:
        """Return the hosts that are nodes, in the order of their names."""
        if self._sorted is None:
            self._sorted = sorted(self.by_name.values(), key=lambda host: host.order)
        return [host for host in self._sorted if host.is_node]

    def refusal(self) -> str | None:
        """Say that hosts are being refused, if any has been lately."""
        if time.monotonic() - self._refused_at > _REFUSAL_SECONDS:
            return None
        return f"it refuses hosts such as {self._refused_host}: {self._why_full()}"

    def admit(self, name: str, is_node: bool, is_own: bool = False) -> Host:
        """Return a host, which is added if it is new. Raise BadRecord if there is no room.

        There is always room for the name under which the server reports on itself.
        """
        if (host := self.by_name.get(name)) is None:
            if len(self.by_name) >= self._most_hosts and not is_own and not self._make_room():
                self._refused_at, self._refused_host = time.monotonic(), shorten(name, 80)
                raise BadRecord(self._why_full())
            host = self.by_name[name] = Host(name, is_node, last_seen_us=now_us())
            self._sorted = None
            self.save(host)
        elif is_node and not host.is_node:
            host.is_node = True
            self.save(host)
        return host

    def hear(self, host: Host, beat: Heartbeat, channel: str, age: float) -> Sender | None:
        """Take in a heartbeat that was sent `age` seconds ago, and return its sender.

        The result is None if the heartbeat says nothing new.
        """
        origin, values, is_agent = beat.tags["origin"], beat.values, beat.tags["entity"] == "node"
        heard_at, before = time.monotonic() - age, SavedHost.of(host)
        if (sender := host.senders.get(origin)) is None:
            if len(host.senders) >= MOST_SENDERS_ON_A_HOST:
                raise BadRecord(f"a host can have at most {MOST_SENDERS_ON_A_HOST} pipelines")
            sender = host.senders[origin] = Sender(origin, is_agent, first_heard_at=heard_at)
        # A repeat can come after a later alert, and would then seem to end that alert.
        mark = hash((beat.time_us, values.status, beat.alert_ids, len(beat.silence_events)))
        if sender.is_agent and not is_agent:
            return None
        is_repeat = mark in sender.recent_heartbeats
        sender.heard_at, sender.is_silent = max(sender.heard_at, heard_at), False
        sender.channel = channel
        if not is_repeat:
            sender.recent_heartbeats = (mark, *sender.recent_heartbeats)[:_REMEMBERED_HEARTBEATS]
            sender.is_agent, sender.interval = is_agent, values.interval_seconds
            sender.version, sender.pages = values.version, bool(values.pages)
            if is_agent:
                self._hear_agent(host, sender, beat, now_us() - microseconds(age))
        if SavedHost.of(host) != before:
            self.save(host)
        return None if is_repeat else sender

    def save(self, host: Host) -> None:
        """Store a host that has changed."""
        self._db.write(inventory.save_host, host.name, host.last_seen_us, SavedHost.of(host))

    def save_last_seen(self) -> None:
        """Store the times of the heartbeats since the last call, which changed nothing else."""
        since_us, self._last_seen_saved_us = self._last_seen_saved_us, now_us()
        hosts = (host for host in self.by_name.values() if host.last_seen_us >= since_us)
        if rows := [(host.last_seen_us, host.name) for host in hosts]:
            self._db.write_soon(inventory.save_last_seen, rows)

    def remove(self, host: Host) -> None:
        """Forget a host that has no alerts. Its history stays."""
        del self.by_name[host.name]
        self._sorted = None
        self._db.write(inventory.delete_host, host.name, now_us())

    def stopped_without_alerts(self) -> list[Host]:
        """Return the hosts of which nothing is expected any more, and that have no alert."""
        return [
            host
            for host in self.by_name.values()
            if not host.alerts and all(sender.is_stopped for sender in host.senders.values())
        ]

    def _hear_agent(self, host: Host, sender: Sender, beat: Heartbeat, time_us: int) -> None:
        values, status = beat.values, beat.values.status
        host.last_seen_us, sender.gpus = time_us, values.gpus
        sender.is_stopped, sender.blind = status == "stopped", values.blind
        if status not in (*STATUS_OF_RANK, "stopped") and not sender.blind:
            sender.blind = "its agent does not know whether the node is healthy"
        rank = STATUS_OF_RANK.index(status) if status in STATUS_OF_RANK else 0
        known = (host.alerts[each].alert for each in beat.alert_ids if each in host.alerts)
        ranks = [alert.rank for alert in (*beat.alerts, *known) if is_fault_of_node(alert)]
        sender.unlisted_rank = rank if rank > max(ranks, default=0) else 0
        names = [name for name in beat.tags if name not in BUILT_IN_TAGS and name != "origin"]
        tags = {name: shorten(beat.tags[name], 1024) for name in names[:_MOST_HOST_TAGS]}
        # Two pipelines with different tags must not make every heartbeat a change to be stored.
        host.tags = tags if len(host.senders) == 1 else tags | host.tags
        if beat.samples:
            host.is_simulated = "simulated" in beat.samples[0].tags
        self._hear_gpus(host, sender, beat, time_us)
        if beat.ports or len(host.senders) == 1:
            before, host.ports = host.ports, {}
            for sample in beat.ports:
                port = before.get(sample.tags["id"]) or Port(sample.tags)
                host.ports[sample.tags["id"]] = port
                port.tags = sample.tags
                port.note(sample.values, time_us)

    def _hear_gpus(self, host: Host, sender: Sender, beat: Heartbeat, time_us: int) -> None:
        listed = set()
        for sample in beat.samples:
            if gpu := self._gpu_of(host, sender, sample, time_us):
                listed.add(sample.tags["id"])
                # With two pipelines, the one that has more to say provides the readings.
                if gpu.origin == sender.origin or _should_take_over(host, gpu, sample):
                    self._read(gpu, sender, sample, time_us)
        for gpu_id in host.gpus.keys() - listed:
            if (gpu := host.gpus[gpu_id]).origin == sender.origin:
                gpu.is_listed = False
                # If the agent says ok, and lists all the GPUs that it counts, this one was removed.
                if beat.values.status == "ok" and 0 < beat.values.gpus <= len(listed):
                    self._remove_gpu(host, gpu_id, time_us)

    def _gpu_of(self, host: Host, sender: Sender, sample: Sample, time_us: int) -> Gpu | None:
        """Return the GPU of a sample. A new one takes the place of any that had its slot."""
        tags = sample.tags
        if gpu := host.gpus.get(tags["id"]):
            return gpu
        for other_id, other in list(host.gpus.items()):
            if "pci" in tags and slot_of(other.tags) == tags["pci"]:
                if sample.values.get("up") == 0:  # A lost GPU may not be able to tell its UUID.
                    tags["id"] = other_id
                    return other
                self._remove_gpu(host, other_id, time_us)
        if len(host.gpus) >= MOST_GPUS_ON_A_HOST:
            return None
        tags["host"] = host.name
        gpu = host.gpus[tags["id"]] = Gpu(tags, sender.origin)
        self._db.write(inventory.begin_stay, tags, sender.origin, time_us)
        return gpu

    def _read(self, gpu: Gpu, sender: Sender, sample: Sample, time_us: int) -> None:
        tags, values = sample.tags, sample.values
        if tags != gpu.tags:
            # A lost GPU keeps the identity that it had.
            tags = {tag: gpu.tags[tag] for tag in IDENTITY_TAGS if tag in gpu.tags} | tags
            tags["host"] = gpu.tags["host"]
            if any(tags.get(tag) != gpu.tags.get(tag) for tag in IDENTITY_TAGS):
                self._db.write(inventory.begin_stay, tags, sender.origin, time_us)
            gpu.tags = tags
        gpu.origin, gpu.is_listed = sender.origin, True
        if isinstance(total := values.get("memory_total_bytes"), int | float):
            gpu.memory_total_bytes = total if 0 < total < 2**64 else None
        if isinstance(limit := values.get("power_limit_watts"), int | float):
            gpu.power_limit_watts = limit if 0 < limit < 1e6 else None
        if time_us > now_us() - microseconds(KEPT_SECONDS):
            gpu.readings.add(time_us // 1_000_000, values)

    def _remove_gpu(self, host: Host, gpu_id: str, time_us: int) -> None:
        del host.gpus[gpu_id]
        self._db.write(inventory.end_stay, host.name, gpu_id, time_us)

    def _make_room(self) -> bool:
        """Forget the host that stopped longest ago, and return whether there was one."""
        if time.monotonic() - self._full_at < _FULL_SECONDS:
            return False
        stopped = (host for host in self.stopped_without_alerts() if host.senders)
        if oldest := min(stopped, key=lambda host: host.last_seen_us, default=None):
            self.remove(oldest)
        else:
            self._full_at = time.monotonic()
        return bool(oldest)

    def _why_full(self) -> str:
        return (
            f"the server has its limit of {self._most_hosts:,} hosts; forget retired ones with "
            "`gpustream nodes --forget`, or raise `max_hosts`"
        )


def _should_take_over(host: Host, gpu: Gpu, sample: Sample) -> bool:
    """Return whether another pipeline's sample is better than the readings that a GPU has."""
    reading = host.reading_of(gpu, time.monotonic())
    return not reading or (math.isnan(reading.util_percent) and "gpu_util_percent" in sample.values)
