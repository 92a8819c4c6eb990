"""What a source does."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from gpustream.component import Component
from gpustream.faults.dedup import FaultDeduplicator
from gpustream.options import Options
from gpustream.records import Record, Value
from gpustream.sources.partitions import PartitionBatchInfo, PartitionOwner
from gpustream.watch.pool import EnginePool


class SourceOptions(Options):
    name: str | None = None
    """Unique among the sources; it keys what is stored. Default: the type."""
    required: bool | None = None
    """Whether its failure ends the run. Default: if no other source is running, and none is
    `kafka`."""


class Batch(NamedTuple):
    records: list[Record]
    position: object = None
    """Where reading would resume after these records, as JSON can hold it."""
    turn: PartitionBatchInfo | None = None
    """In place of a position, from a source that `is_partitioned`."""


@dataclass(frozen=True)
class SourceContext:
    host: str
    engines: EnginePool
    twins: FaultDeduplicator
    figures: Callable[[], list[Record]] = list
    """The agent's samples of itself."""
    position: Any = None
    """That of the last batch which an earlier run, or an earlier `open`, committed."""
    tags: dict[str, str] = field(default_factory=dict)
    """The pipeline's, which it adds to any record that lacks them."""
    custodian: PartitionOwner | None = None
    is_state_lost: bool = False
    """Whether an earlier run's position and alerts have been lost with its state."""


class Source(Component, ABC):
    """Calls come in order: `open`, `read` until it ends or the run stops, `close`.

    After a failure, a live source is opened again.
    """

    options: SourceOptions

    live: ClassVar[bool] = True
    """A live source is never made to wait, and its records are taken to be of the present.

    Any other waits while a sink's queue is full, and time moves with its records.
    """

    is_simulated: ClassVar[bool] = False
    is_auxiliary: ClassVar[bool] = False
    """It keeps no run going whose other sources have ended or failed."""

    reads_first: ClassVar[bool] = False
    """It opens after the other sources, and its first batch comes before theirs."""

    is_partitioned: ClassVar[bool] = False
    """Other copies share its input, which stands in for the pipeline's state and spool."""

    def is_endless(self) -> bool:
        """Whether it runs until it is stopped. A pipeline with no such source keeps no state."""
        return self.live

    def intervals(self) -> dict[str, float]:
        """The most seconds between two values of each field, as far as it knows."""
        return {}

    def fields(self) -> set[str] | None:
        """The fields that its samples can hold, or None if it cannot tell."""
        return None

    async def probe(self, context: SourceContext) -> str:
        """For `validate --connect`: raises what `open` would, or says what it found."""
        await self.open(context)
        try:
            if not self.live:  # what is wrong with a recording shows when it is read
                await self.read()
        finally:
            await self.close()
        return ""

    async def open(self, context: SourceContext) -> None:
        """Get ready to read. The first call comes before any source is read."""

    @abstractmethod
    async def read(self) -> Batch | None:
        """Wait for the next records; None when there will be no more. Cancelled at a stop."""

    def remaining(self) -> Batch:
        """Reading is over: whatever it was still holding back."""
        return Batch([])

    def progress(self) -> float | None:
        """From 0 to 1, if it will end and can tell."""
        return None

    def blind_spot(self) -> str | None:
        """Why a fault could go unseen just now, though the source has not failed."""
        return None

    def figures(self) -> dict[str, Value]:
        """More values for its sample in `status` and `internal`."""
        return {}

    def acknowledge(self, position: object) -> None:
        """No record up to this position is waiting for a sink any more."""

    async def close(self) -> None:
        """Called once after any `open` that returned."""
