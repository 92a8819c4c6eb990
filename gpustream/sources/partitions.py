"""Defines what the `kafka` source and the runtime tell each other about partitions.

Several consumers share a topic, and Kafka moves partitions among them. The source says where each
batch is from. The runtime answers with the offsets that are safe to commit, and with the alerts
that the partition's next owner must take over.
"""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from gpustream.records import Kind, PartitionTime, Record


class HandedAlert(NamedTuple):
    """This is an alert that goes to a partition's next owner. Its field order is stored."""

    alert: Record
    """This is the firing record, or the resolution of an alert that was recently cleared."""
    is_own: bool
    """This is true if this pipeline raised the alert, and false if it only relayed it."""
    sink: str = ""
    """This names the sink whose transforms raised the alert, if it was not the pipeline's own."""


class PartitionBatchInfo(NamedTuple):
    """This says which partition a batch is from, and what to do with the batch's output."""

    clock: PartitionTime
    end: int
    """This is the offset that follows the batch."""
    muted: tuple[Kind, ...] = ()
    """Records of these kinds are discarded from the batch's output, because the partition's
    previous owner has delivered them."""
    inherited: list[HandedAlert] | None = None
    """These are the previous owner's alerts. They come once, after the last muted batch."""


class SafeOffsets(NamedTuple):
    """The source is given this once the sinks have taken a partition's records."""

    partition: str
    closed: int | None
    """No record before this offset is in a window that is still open. It is None at first."""
    delivered: int
    """The sinks have taken everything that has come of the records before this offset."""
    alerts: list[HandedAlert]


class PartitionOwner(Protocol):
    """This is the part of the runtime that the `kafka` source talks to."""

    def warm_up_us(self) -> int:
        """Return how much of a new partition must be read again to rebuild the transforms'
        state."""

    def keep(self, source: str, partitions: Collection[str]) -> None:
        """Forget this source's other partitions, and all that is known of their hosts."""

    def flush(self) -> bool:
        """Make the sinks write what they hold now. Return whether they have taken everything."""
