"""Defines `Transform`, the contract of the components that stand between sources and sinks."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from gpustream.component import Component
from gpustream.options import Options
from gpustream.records import Record


class TransformOptions(Options):
    name: str | None = None
    """The transform's name, which must be unique within its list. Its state is saved under this
    name. Default: the type."""


class Transform(Component, ABC):
    """A transform turns each batch of records into another batch.

    It must be synchronous, do no I/O and read no clock. Its output then depends on the records
    alone, so a replay gives the same result as the live run. Only `process` is required. The
    other methods are for transforms that hold records back, keep state or raise alerts.

    Behind a `kafka` source each partition has instances of its own, and `snapshot` is how their
    state follows the partition to another consumer.
    """

    options: TransformOptions

    stored_as: ClassVar[str]
    """The state is saved with this type name, which defaults to the name of the class.

    State saved with another name is not restored, so set this to the old name when you rename
    the class.
    """

    lag_us: int = 0
    """The transform may hold a record back for this long after the record's time. The transforms
    that follow it see time advance that much later."""

    interval: float = 0.0
    """If the transform emits samples on a schedule of its own, they are this many seconds apart."""

    left_out: int = 0
    """This counts the records that the transform had to discard. A rise raises `records_lost`."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # A subclass may keep other state than its parent does, so it does not inherit the name.
        if "stored_as" not in vars(cls):
            cls.stored_as = cls.__name__

    def fields(self, incoming: set[str]) -> set[str]:
        """Return the fields that samples can hold after this transform, given those before it."""
        return incoming

    def intervals(self) -> dict[str, float]:
        """Return the seconds between two values of each field that is not added to every sample."""
        return {}

    @abstractmethod
    def process(self, records: list[Record]) -> list[Record]:
        """Return the records to pass on. The given records are shared, so do not change them."""

    def advance(self, time_us: int, host: str) -> list[Record]:
        """Return what has become due, now that `host` will send no sample older than `time_us`.

        Stamp each result with the time at which it became due, not with `time_us`. The output is
        then the same however often this is called.
        """
        return []

    def finish(self) -> list[Record]:
        """Return whatever is still held back, because the run is ending for good."""
        return []

    def suspend(self, time_us: int) -> list[Record]:
        """Return what must be emitted before a restart at `time_us`, or a reload, for which it is
        0.

        A new instance will carry on from `snapshot`, so anything in the snapshot may stay back.
        """
        return self.finish()

    def alerts(self) -> list[Record]:
        """Return the firing record of each unresolved alert that this transform has raised."""
        return []

    def forget(self, host: str) -> None:
        """Drop all state about a host, and emit nothing.

        Behind Kafka, the host has been silent for a day or has moved to another partition.
        """

    def snapshot(self) -> Any:
        """Return the state to save, as data that JSON can hold."""
        return None

    def restore(self, snapshot: Any) -> None:
        """Carry on from a `snapshot` that an earlier instance of this transform returned."""
