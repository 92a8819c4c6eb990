"""Implements the `simulated` source, which makes up GPUs for demos and for rehearsing alerts."""

import math
from dataclasses import field
from typing import Annotated, Any, Literal

import anyio

from gpustream.fields import lookup
from gpustream.fields.node import NODE_FIELDS
from gpustream.options import Duration, OptionError, Options, Span, between
from gpustream.records import Record, Value
from gpustream.sources.base import Batch, SourceContext
from gpustream.sources.gpu import GpuOptions, GpuSource

_LASTING = ("lost", "hang", "slow", "stall", "link", "port")
_MOST_GPUS = 1024


class Fault(Options):
    """This schedules one fault, or a burst of them, on a simulated GPU."""

    at: Duration = 0.0
    """The time from the source's start until the fault."""
    gpu: Annotated[int, between(0)] = 0
    """The index of the GPU that has the fault."""
    xid: Annotated[int, between(1, 999)] | None = None
    """The code of an Xid event to emit. After Xid 79 the GPU is also lost."""
    lost: bool | Span = False
    """Whether the GPU reports `up: 0`. Give `true` to lose it for good, or a duration."""
    hang: bool | Span = False
    """Whether reads of the GPU block. Give `true` to hang it for good, or a duration."""
    ecc: Annotated[int, between(0, 10**9)] | bool = 0
    """The number of errors to add to `ecc_uncorrectable_errors`."""
    slow: bool | Span = False
    """Whether the GPU runs hot and slowly. This and the next three are given like `lost`."""
    stall: bool | Span = False
    """Whether the GPU goes idle, while the host's other GPUs wait for it as in a hung job."""
    link: bool | Span = False
    """Whether one of the GPU's NVLinks or XGMI links is down."""
    port: bool | Span = False
    """Whether the RDMA port that serves the GPU is down. With such a fault, each GPU has a port."""
    host: Annotated[int, between(0)] = 0
    """With `hosts`: the host that has the fault, counting from 0."""
    count: Annotated[int, between(1, 1000)] = 1
    """The number of times that the fault happens."""
    every: Span = 0.1
    """The time between two repeats of the fault."""

    def __post_init__(self) -> None:
        if not (self.xid or self.ecc or any(getattr(self, name) for name in _LASTING)):
            raise OptionError(
                "a fault needs one of xid, lost, hang, ecc, slow, stall, link and port"
            )


class SimulatedOptions(GpuOptions):
    """These are the options of the `simulated` source."""

    count: Annotated[int, between(1, _MOST_GPUS)] = 8
    """The number of GPUs on each host."""
    hosts: Annotated[int, between(1, _MOST_GPUS)] = 1
    """The number of hosts. The first is the pipeline's own, and the others are named after it, such
    as `n1-02`. They can have 1,024 GPUs in all."""
    vendor: Literal["nvidia", "amd"] = "nvidia"
    """The GPUs' vendor, which decides their model and their fields. Each GPU has links and one
    process."""
    seed: int = 0
    """The random seed. The same seed gives the same values at the same time since the start."""
    values: dict[str, int | float] = field(default_factory=dict)
    """The fields to pin to a constant, with their numbers. Energy is still the integral of
    power."""
    faults: tuple[Fault, ...] = ()
    """The faults to inject."""
    duration: Span | None = None
    """The time after which the source ends. Default: it never ends."""

    def __post_init__(self) -> None:
        self.pinned()
        if self.count * self.hosts > _MOST_GPUS:
            raise OptionError(f"the hosts can have at most {_MOST_GPUS:,} GPUs in all", "hosts")
        for number, fault in enumerate(self.faults):
            if fault.host >= self.hosts:
                raise OptionError(f"the hosts are 0 to {self.hosts - 1}", "faults", number, "host")
            if fault.gpu >= self.count:
                raise OptionError(f"the GPUs are 0 to {self.count - 1}", "faults", number, "gpu")

    def pinned(self) -> dict[str, Value]:
        """Return `values` under the fields' standard names and types, or raise OptionError."""
        pinned: dict[str, Value] = {}
        for name, value in self.values.items():
            if not (found := lookup.find(name)):
                raise OptionError(f"unknown field; {lookup.suggestion(name)}", "values", name)
            known, alias = found
            if known.name == "up":
                raise OptionError("to take a GPU down, use a fault with `lost`", "values", name)
            if known.type is str:
                raise OptionError("only numbers can be pinned", "values", name)
            if alias and alias.unit:
                raise OptionError(f"that name has another unit; use {known.name}", "values", name)
            if known.type is int and not (value == int(value) and 0 <= value < 2**64):
                raise OptionError("must be a whole number from 0 to 2^64-1", "values", name)
            pinned[known.name] = known.type(value)
        return pinned


class SimulatedSource(GpuSource):
    """This polls simulated GPUs, through the same driver process and watches as real ones."""

    options: SimulatedOptions
    driver = "simulated"

    def is_simulated(self) -> bool:
        return True

    def driver_options(self) -> dict[str, Any]:
        options = self.options
        faults = [
            {"at": fault.at + number * fault.every, "xid": fault.xid, "ecc": int(fault.ecc)}
            | {"gpu": fault.host * options.count + fault.gpu}
            | {name: _seconds(getattr(fault, name)) for name in _LASTING}
            for fault in options.faults
            for number in range(fault.count)
        ]
        return {
            "count": options.count * options.hosts,
            "on_a_host": options.count,
            "vendor": options.vendor,
            "seed": options.seed,
            "values": options.pinned(),
            "faults": faults,
        }

    def fields(self) -> set[str] | None:
        fields = super().fields()
        return fields | NODE_FIELDS.keys() if fields and self._port_faults() else fields

    def other_hosts(self, host: str) -> dict[str, int]:
        """Return how many GPUs each simulated host has, but for the first, which is `host`."""
        return {_host_name(host, n): self.options.count for n in range(1, self.options.hosts)}

    def blind_spot(self) -> str | None:
        # A GPU that is down may be another host's, and each host's own alerts report it.
        return None if self.options.hosts > 1 else super().blind_spot()

    def is_endless(self) -> bool:
        return not self.options.duration

    async def open(self, context: SourceContext) -> None:
        await super().open(context)
        self._began = anyio.current_time()
        self._ends = self._began + (self.options.duration or math.inf)

    async def read(self) -> Batch | None:
        with anyio.CancelScope(deadline=self._ends):
            return self._extended(await super().read())
        return None

    def remaining(self) -> Batch:
        return self._extended(super().remaining()) or Batch([])

    def _extended(self, batch: Batch | None) -> Batch | None:
        """Divide the driver's GPUs among the hosts, and add the samples of their ports."""
        if not batch or (self.options.hosts == 1 and not self._port_faults()):
            return batch
        records = []
        for record in batch.records:
            records.append(moved := self._on_its_host(record))
            is_poll = record.kind == "sample" and record.tags["entity"] == "gpu"
            if is_poll and self._port_faults():
                records.append(self._port_of(moved, int(record.tags["index"])))
        return Batch(records)

    def _on_its_host(self, record: Record) -> Record:
        host, index = divmod(int(record.tags.get("index", 0)), self.options.count)
        if not host:
            return record
        tags = record.tags | {"host": _host_name(record.tags["host"], host), "index": str(index)}
        return Record(record.kind, record.time_us, tags, record.values)

    def _port_faults(self) -> list[Fault]:
        return [fault for fault in self.options.faults if fault.port]

    def _port_of(self, gpu: Record, position: int) -> Record:
        elapsed, index = anyio.current_time() - self._began, gpu.tags["index"]
        starts = [
            (fault.at + number * fault.every, _seconds(fault.port))
            for fault in self._port_faults()
            if fault.host * self.options.count + fault.gpu == position
            for number in range(fault.count)
        ]
        is_down = any(start <= elapsed < start + seconds for start, seconds in starts)
        values: dict[str, Value] = {
            "port_active": int(not is_down),
            "port_state": 1 if is_down else 4,
        }
        values["port_link_downs"] = sum(start <= elapsed for start, _ in starts)
        if not is_down:
            values["port_rate_gbps"] = 400.0
        tags = {
            "host": gpu.tags["host"],
            "entity": "port",
            "id": f"sim_{index}/1",
            "role": "compute",
        }
        tags |= {"serves": gpu.tags["id"], "serves_index": index, "simulated": "true"}
        return Record("sample", gpu.time_us, tags, values)


def _host_name(first: str, number: int) -> str:
    return f"{first}-{number + 1:02}"


def _seconds(lasting: bool | float) -> float:
    """Return how long a fault lasts: forever for True, no time for False, or the given seconds."""
    return math.inf if lasting is True else float(lasting)
