"""Chooses, for each source, the input that commits its batches."""

from collections.abc import Callable
from typing import Protocol

from gpustream.runtime.inputs.live import LiveInput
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
        self.live = LiveInput(pipeline)
        self.recorded = RecordedInput(pipeline)

    def for_source(self, source: Source) -> Input:
        """Return the input that commits this source's batches. A `kafka` source gives none."""
        return self.live if source.live else self.recorded
