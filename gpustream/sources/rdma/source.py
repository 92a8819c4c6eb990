"""Polls sysfs for the health of a node's RDMA ports, its GPUs' PCIe links and its memory."""

import math
from dataclasses import field
from pathlib import Path
from typing import Annotated

import anyio
import anyio.to_thread

from gpustream import events, node
from gpustream.fields.node import NODE_FIELDS
from gpustream.node import machine_identity, now_us
from gpustream.options import Duration, between
from gpustream.records import Record, Value
from gpustream.sources.base import Batch, Source, SourceContext, SourceOptions, services_of
from gpustream.sources.rdma.known_ports import KnownPorts
from gpustream.sources.rdma.sysfs import Port, Sysfs
from gpustream.units import format_duration
from gpustream.wording import counted

# The PCIe and memory counters are many, and hardly ever change.
_POLLS_BETWEEN_SLOW_READS = 6
# A read of a port's counter waits for the card's firmware, which may be dead.
_STUCK_SECONDS = 20.0

Tags = dict[str, str]


class RdmaOptions(SourceOptions):
    """These are the options of the `rdma` source."""

    sysfs: Path = field(default_factory=node.sysfs)
    """The folder at which sysfs is mounted. Default: `/sys`."""
    interval: Annotated[Duration, between(0.1, 3600, format_duration)] = 5.0
    """The time between two polls of the ports. The other counters are read at every sixth."""


class RdmaSource(Source):
    """This source emits nothing for hardware that the node does not have."""

    options: RdmaOptions
    is_auxiliary = True
    _reading_since = math.inf

    def fields(self) -> set[str]:
        return set(NODE_FIELDS)

    def intervals(self) -> dict[str, float]:
        fast = self.options.interval
        slow = fast * _POLLS_BETWEEN_SLOW_READS
        return {name: fast if name.startswith("port_") else slow for name in NODE_FIELDS}

    def is_endless(self) -> bool:
        return False

    async def probe(self, context: SourceContext) -> str:
        ports = await anyio.to_thread.run_sync(Sysfs(self.options.sysfs).ports)
        return f"found {counted(len(ports), 'port')}"

    async def open(self, context: SourceContext) -> None:
        self._host, self._engines = context.host, services_of(context).engines
        self._sysfs, self._known = (
            Sysfs(self.options.sysfs),
            KnownPorts(context.position, machine_identity()),
        )
        self._due, self._polls = anyio.current_time(), 0
        self._tags: dict[Port, Tags] = {}

    async def read(self) -> Batch:
        while True:
            await anyio.sleep_until(self._due)
            interval = self.options.interval
            self._due += interval * (1 + (anyio.current_time() - self._due) // interval)
            gpus = [gpu for gpu in self._engines.gpus() if "pci" in gpu and "simulated" not in gpu]
            self._reading_since = anyio.current_time()
            records = await anyio.to_thread.run_sync(self._poll, gpus, abandon_on_cancel=True)
            self._reading_since = math.inf
            if records:
                return Batch(records, self._known.new_position())

    def outage(self) -> str | None:
        if anyio.current_time() - self._reading_since > _STUCK_SECONDS:
            return "a read of sysfs does not return, so a network card's firmware may be dead"
        return None

    def blind_spot(self) -> str | None:
        return self.outage()

    def _poll(self, gpus: list[Tags]) -> list[Record]:
        """Read everything that is due. This blocks."""
        sysfs, is_slow_poll = self._sysfs, self._polls % _POLLS_BETWEEN_SLOW_READS == 0
        self._polls += 1
        ports = sysfs.ports()
        if is_slow_poll or self._tags.keys() != set(ports):
            paths = [(gpu, sysfs.pci_path(gpu["pci"])) for gpu in gpus] if ports else []
            self._tags = _tags_of_ports(self._host, ports, paths)
        read = [(self._tags[port], sysfs.read_port(port)) for port in ports]
        samples = [(tags, values) for tags, values in read if values]
        time_us = now_us()
        seen = [(tags, bool(values["port_active"])) for tags, values in samples]
        absent = self._known.update(seen, time_us)
        gone: dict[str, Value] = {"port_active": 0, "port_state": 0}
        samples += ((tags, gone) for tags in absent.vanished)
        if is_slow_poll:
            samples += ((_tags_of_link(gpu), sysfs.read_aer(gpu["pci"])) for gpu in gpus)
            node_tags = {"host": self._host, "entity": "node", "id": self._host}
            samples.append((node_tags, sysfs.read_host_memory()))
        message = "the port has been renamed, or is no longer expected here"
        return [
            events.info_event(time_us, events.INVENTORY, tags | {"code": "forgotten"}, message, {})
            for tags in absent.forgotten
        ] + [Record("sample", time_us, tags, values) for tags, values in samples if values]


def _tags_of_ports(
    host: str, ports: list[Port], gpus: list[tuple[Tags, tuple[str, ...]]]
) -> dict[Port, Tags]:
    """Return each port's tags, given each GPU's tags and its path on the PCI bus."""
    served = {port: _nearest(port.pci_path, gpus) for port in ports}
    found = {}
    for port, near in served.items():
        tags = {"host": host, "entity": "port", "id": port.name, "link_layer": port.link_layer}
        tags["pci"] = port.pci_path[-1] if port.pci_path else ""
        tags["serves"] = ",".join(gpu["id"] for gpu in near)
        tags["serves_index"] = ",".join(gpu["index"] for gpu in near)
        # On a machine with no PCIe switches, nothing shows what a port is for.
        if any(served.values()):
            tags["role"] = "compute" if near else "other"
        found[port] = {name: text for name, text in tags.items() if text}
    return found


def _nearest(path: tuple[str, ...], gpus: list[tuple[Tags, tuple[str, ...]]]) -> list[Tags]:
    """Return the GPUs that share the most PCIe bridges with a device, if any shares one."""
    shared = [len(set(path) & set(of_gpu)) for _, of_gpu in gpus]
    most = max(shared, default=0)
    return [gpu for (gpu, _), count in zip(gpus, shared, strict=True) if most and count == most]


def _tags_of_link(gpu: Tags) -> Tags:
    """Return the tags of a GPU's PCIe link, which is a part of that GPU."""
    return gpu | {"entity": "pcie", "id": f"{gpu['id']}/pcie", "parent": gpu["id"]}
