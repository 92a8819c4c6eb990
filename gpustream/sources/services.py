"""Defines what built-in sources get from the agent, beyond what the plugin API offers."""

from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from gpustream.faults.dedup import FaultDeduplicator
from gpustream.records import Record, Value
from gpustream.watch.pool import EnginePool


class SourceTraits(NamedTuple):
    """These flags ask the runtime to treat a built-in source in a special way."""

    reads_first: bool = False
    """It is opened after the other sources but read before them, because it says whose job their
    samples belong to."""
    is_partitioned: bool = False
    """It shares Kafka partitions with other consumers, and its records reach the pipeline through a
    `PartitionShare`."""
    is_server: bool = False
    """It serves a whole cluster, and its records reach the sinks through a `RunningServer`."""


class PartitionShare(Protocol):
    """This is the part of the runtime that reads a `kafka` source's partitions for it.

    Its last three methods are those of `Source`.
    """

    async def serve(self, connection: Any) -> None:
        """Read through the source's open `Connection`, until that fails or this is cancelled."""

    def blind_spot(self) -> str | None: ...

    def outage(self) -> str | None: ...

    def figures(self) -> dict[str, Value]: ...


class RunningServer(Protocol):
    """This is the cluster's server, which the runtime runs for a `server` source.

    Its last four methods are those of `Source`.
    """

    async def serve(self) -> None:
        """Serve until that fails or this is cancelled."""

    def blind_spot(self) -> str | None: ...

    def outage(self) -> str | None: ...

    def figures(self) -> dict[str, Value]: ...

    async def close(self) -> None: ...


@dataclass(frozen=True)
class AgentServices:
    """These are the parts of the agent that its built-in sources share."""

    engines: EnginePool
    """This opens each GPU driver once, however many sources use it."""
    deduplicator: FaultDeduplicator = field(default_factory=FaultDeduplicator)
    """This makes one event of a fault that both a driver and the kernel log report."""
    self_metrics: Callable[[], list[Record]] = list
    """This returns the agent's samples about itself."""
    partition_share: Callable[[Any], PartitionShare] | None = None
    """This returns the share of a `kafka` source, which outlasts the source's connections."""
    open_server: Callable[[Any], Awaitable[RunningServer]] | None = None
    """This opens the server that a `server` source's options describe."""
    kernel_lines: deque[tuple[int, bytes]] = field(default_factory=lambda: deque(maxlen=0))
    """The flight recorder keeps these lines of the kernel's log, each with when it was read."""
    is_state_lost: bool = False
    """This is true if an earlier run's positions and alerts were lost with its state."""
