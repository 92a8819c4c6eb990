"""How a source whose partitions move among copies of gpustream deals with the pipeline."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from gpustream.records import Kind, PartitionTime, Record


class HandedAlert(NamedTuple):
    alert: Record
    is_own: bool
    """Whether the pipeline raised it, and not an agent."""
    sink: str = ""
    """The one whose own transforms raised it."""

    @property
    def is_firing(self) -> bool:
        """If not, it has lately been cleared."""
        return self.alert.values.get("state") == "firing"


class PartitionBatchInfo(NamedTuple):
    """Where a batch is from."""

    clock: PartitionTime
    end: int
    """The offset after it."""
    muted: tuple[Kind, ...] = ()
    """What an earlier owner has delivered of all that comes of it."""
    inherited: list[HandedAlert] | None = None
    """Once, after the last muted batch: what was firing there."""
    is_compact: bool = False


class SafeOffsets(NamedTuple):
    """A partition's position, as the source is told it once it is safe."""

    partition: str
    closed: int | None
    """Nothing before this offset is in an open window. None until that is true of any."""
    delivered: int
    alerts: list[HandedAlert]


class PartitionOwner(Protocol):
    def warm_up_us(self) -> int:
        """How far back the transforms look."""

    def takes_compact(self) -> bool:
        """Whether all that samples pass through takes `CompactValues`."""

    def keep(self, source: str, partitions: Collection[str]) -> None:
        """The source's other partitions are gone, with all that is known of their hosts."""

    def flush(self) -> bool:
        """Has the sinks write what they hold at once. True if every position is safe already."""
