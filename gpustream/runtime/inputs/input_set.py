"""Chooses, for each source, the input that commits its batches."""

from collections.abc import Callable
from typing import Protocol

from gpustream.runtime.inputs.live import LiveInput
from gpustream.runtime.inputs.partitioned import PartitionedInput
from gpustream.runtime.inputs.recorded import RecordedInput
from gpustream.runtime.pipeline import Pipeline
from gpustream.sources.base import Batch, Source


class Input(Protocol):
    """This is what all the kinds of input have in common."""

    def take(self, source: str, batch: Batch, acknowledge: Callable[[object], None]) -> None:
        """Commit a batch of the named source, and advance the transforms' time to suit it.

        `acknowledge` is called with the batch's position once no sink is waiting for its records.
        """


class InputSet:
    """This holds one input of each kind, which all the sources of that kind share."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.partitioned = PartitionedInput(pipeline)
        self.live = LiveInput(pipeline, is_timed_elsewhere=self.partitioned.is_sampled)
        self.recorded = RecordedInput(pipeline)

    def for_source(self, source: Source) -> Input:
        """Return the input that commits this source's batches."""
        if source.traits.is_partitioned:
            return self.partitioned
        return self.live if source.live else self.recorded
