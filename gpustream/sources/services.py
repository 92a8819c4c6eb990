"""Defines what built-in sources get from the agent, beyond what the plugin API offers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from gpustream.faults.dedup import FaultDeduplicator
from gpustream.records import Record, Value
from gpustream.watch.pool import EnginePool


class SourceTraits(NamedTuple):
    """These flags ask the runtime to treat a built-in source in a special way."""

    is_simulated: bool = False
    """Its GPUs are made up, so the pipeline's state is kept apart from that of real runs."""
    reads_first: bool = False
    """It is opened after the other sources but read before them, because it says whose job their
    samples belong to."""
    is_partitioned: bool = False
    """It shares Kafka partitions with other consumers, and its records reach the pipeline through a
    `PartitionShare`."""


class PartitionShare(Protocol):
    """This is the part of the runtime that reads a `kafka` source's partitions for it.

    Its last three methods are those of `Source`.
    """

    async def serve(self, connection: Any) -> None:
        """Read through the source's open `Connection`, until that fails or this is cancelled."""

    def blind_spot(self) -> str | None: ...

    def outage(self) -> str | None: ...

    def figures(self) -> dict[str, Value]: ...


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
    is_state_lost: bool = False
    """This is true if an earlier run's positions and alerts were lost with its state."""
