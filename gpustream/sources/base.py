"""Defines `Source`, the contract of the components that bring records into a pipeline."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from gpustream.component import Component
from gpustream.options import Options
from gpustream.records import Record, Value
from gpustream.sources.services import AgentServices, SourceTraits


class SourceOptions(Options):
    name: str | None = None
    """The source's name, which must be unique among the sources. Its position is saved under this
    name. Default: the type."""
    required: bool | None = None
    """Whether a failure of this source ends the run. Default: it does if no other source is
    running, unless the pipeline reads from Kafka."""


class Batch(NamedTuple):
    """This is what one call of `Source.read` returns."""

    records: list[Record]
    position: object = None
    """Reading would resume here after these records. It must be data that JSON can hold."""


@dataclass(frozen=True)
class SourceContext:
    """This is what a source is told when it is opened."""

    host: str
    """This is the `host` tag for records about this node."""
    position: Any = None
    """This is the position of the last batch that an earlier run, or an earlier `open`, read."""
    tags: dict[str, str] = field(default_factory=dict)
    """These are the pipeline's own tags, which it adds to any record that lacks them."""
    _services: AgentServices | None = field(default=None, repr=False)


def services_of(context: SourceContext) -> AgentServices:
    """Return the parts of the agent that built-in sources share. Plugins must not use them."""
    assert context._services
    return context._services


class Source(Component, ABC):
    """A source produces batches of records.

    The agent calls `open`, then `read` until the source ends or the run stops, and then `close`.
    If a live source raises, the agent closes it, raises `source_down` and opens it again.
    """

    options: SourceOptions

    live: ClassVar[bool] = True
    """A live source reports the present. It never waits for a sink, and time follows the clock.

    A source that is not live waits while a sink's queue is full, and time follows its records.
    """

    is_auxiliary: ClassVar[bool] = False
    """An auxiliary source does not keep a run going once all the others have ended or failed."""

    traits: ClassVar[SourceTraits] = SourceTraits()
    """Only built-in sources set these."""

    def is_endless(self) -> bool:
        """Return whether it runs until it is stopped. A pipeline with none such keeps no state."""
        return self.live

    def is_simulated(self) -> bool:
        """Return whether its GPUs are made up, so that its state is kept apart from real runs'."""
        return False

    def intervals(self) -> dict[str, float]:
        """Return the most seconds between two values of each field, as far as that is known."""
        return {}

    def fields(self) -> set[str] | None:
        """Return the fields that its samples can hold, or None if that is unknown."""
        return None

    async def probe(self, context: SourceContext) -> str:
        """Try the source for `validate --connect`. Raise what is wrong, or say what was found."""
        await self.open(context)
        try:
            if not self.live:  # What is wrong with a recording only shows when it is read.
                await self.read()
        finally:
            await self.close()
        return ""

    async def open(self, context: SourceContext) -> None:
        """Get ready to read. At the start, every source is opened before any is read."""

    @abstractmethod
    async def read(self) -> Batch | None:
        """Wait for the next records, or return None at the end. A stop cancels this call."""

    def remaining(self) -> Batch:
        """Return the records that the source was still holding back when reading stopped."""
        return Batch([])

    def progress(self) -> float | None:
        """Return the share of the input that has been read, from 0 to 1, if that is known."""
        return None

    def blind_spot(self) -> str | None:
        """Return why a fault could go unseen just now, although the source has not failed."""
        return None

    def outage(self) -> str | None:
        """Return why part of the input cannot be read, while the rest can. It raises
        `source_down`."""
        return None

    def origin(self) -> str:
        """Return the `origin` of the alerts that a pipeline with this source raises, if the source
        decides that. Only built-in sources override this."""
        return ""

    def figures(self) -> dict[str, Value]:
        """Return more values for this source's row in `gpustream status`."""
        return {}

    def acknowledge(self, position: object) -> None:
        """Take note that no record up to this position is waiting for a sink any more."""

    async def close(self) -> None:
        """Release what `open` took. This is called once after each `open` that succeeded."""
