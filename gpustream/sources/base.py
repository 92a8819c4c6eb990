"""What a source does."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gpustream.component import Component
from gpustream.options import Options
from gpustream.records import Record
from gpustream.watch.pool import EnginePool


class SourceOptions(Options):
    name: str | None = None


class Batch(NamedTuple):
    records: list[Record]
    position: object = None
    """Where reading would resume after these records, as JSON can hold it."""


@dataclass(frozen=True)
class SourceContext:
    host: str
    engines: EnginePool


class Source(Component, ABC):
    """Calls come in order: `open`, `read` until it ends or the run stops, `close`."""

    options: SourceOptions

    live: ClassVar[bool] = True
    """A live source is never made to wait, and its records are taken to be of the present.

    Any other waits while a sink's queue is full, and time moves with its records.
    """

    def fields(self) -> set[str] | None:
        """The fields that its samples can hold, or None if it cannot tell."""
        return None

    async def open(self, context: SourceContext) -> None:
        """An exception here stops the agent before anything is read."""

    @abstractmethod
    async def read(self) -> Batch | None:
        """Wait for the next records; None when there will be no more. Cancelled at a stop."""

    def acknowledge(self, position: object) -> None:
        """No record up to this position is waiting for a sink any more."""

    async def close(self) -> None:
        """Called once after any `open` that returned."""
