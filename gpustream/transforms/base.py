"""What a transform does."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Annotated, Any, ClassVar

import msgspec

from gpustream.component import Component
from gpustream.fields.lookup import canonical
from gpustream.options import Options
from gpustream.records import PartitionTime, Record

FieldName = Annotated[str, canonical]
"""A field under any of its names, which becomes gpustream's own."""

AGGREGATED = "aggregated"
"""In `Check.claimed` once the samples stand for windows."""


class TransformOptions(Options):
    name: str | None = None
    """Unique within its list; it keys what is stored. Default: the type."""


class Transform(Component, ABC):
    """Synchronous, and a function of the records alone, so that a replay gives the same result."""

    options: TransformOptions

    stored_as: ClassVar[str]
    """The name that its state is saved under. The default is the name of the class.

    State saved under another name is not restored, so set this to the old name when you rename
    the class.
    """

    lag_us: int = 0
    """How long after a record's time it may still give it out. Time after it runs that late."""

    interval: float = 0.0
    """The seconds between its samples, if it sets them."""

    memory_us: int = 0
    """How long a record can bear on its results. That much is read again after a rebalance."""

    left_out: int = 0
    """How many records it has had to give up, which raises `records_lost`."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # A subclass may keep other state than its parent does, so it does not inherit the name.
        if "stored_as" not in vars(cls):
            cls.stored_as = cls.__name__

    def fields(self, incoming: set[str]) -> set[str]:
        """The fields that samples can hold after this transform, given those before it."""
        return incoming

    def intervals(self) -> dict[str, float]:
        """The seconds between two values of each field that it adds only now and then."""
        return {}

    @abstractmethod
    def process(self, records: list[Record]) -> list[Record]:
        """The records to pass on. Those given are shared, and must not be changed."""

    def advance(self, time_us: int, host: str) -> list[Record]:
        """Time has come this far for `host`. Results carry their deadline's time, not this one."""
        return []

    def finish(self) -> list[Record]:
        """The run is ending: whatever is still held back."""
        return []

    def suspend(self, time_us: int) -> list[Record]:
        """As `finish`, but another instance will carry on from `snapshot` after this time."""
        return self.finish()

    def alerts(self) -> list[Record]:
        """The firing record of each alert of its own that has not resolved, as it stands now."""
        return []

    def forget(self, host: str) -> None:
        """Drop all that is known of it, without a word. It has gone, or to another copy."""

    def take_over(self, hosts: Collection[str], alerts: list[Record]) -> list[Record]:
        """It has been warmed up on these hosts, and another copy left `alerts` firing, or cleared.

        Returns the firings that nobody has been told of.
        """
        known = {alert.values["alert_id"] for alert in alerts}
        own = (alert for alert in self.alerts() if alert.tags["host"] in hosts)
        return [alert for alert in own if alert.values["alert_id"] not in known]

    def turn_to(self, clock: PartitionTime) -> None:
        """The records up to the next `catch_up` are from this partition."""

    def catch_up(self) -> list[Record]:
        """That partition's time has come as far as was said."""
        return []

    def leave(self, partition: str) -> None:
        """No more will come from it."""

    def snapshot(self) -> Any:
        """The state, as JSON can hold it."""
        return None

    def restore(self, snapshot: Any) -> None:
        """On a new instance of the same type and name: carry on from `snapshot`."""


class DurableTotals(Transform):
    """One whose totals could not be worked out again. Plugins do not have this."""

    @abstractmethod
    def is_busy(self) -> bool:
        """Whether samples alone change its state so that it must be saved each second."""

    @abstractmethod
    def archive(self) -> dict[str, msgspec.Raw]:
        """State that seldom changes, under a bounded set of keys, each stored by itself."""

    @abstractmethod
    def restore_archive(self, items: list[Any]) -> None: ...

    @abstractmethod
    def label(self, records: list[Record]) -> list[Record]:
        """Adds its tags to what has come out of its chain, wherever it stands in that."""

    @abstractmethod
    def dismiss(self) -> list[Record]:
        """A reload has taken it out of the pipeline: the end of all that it has begun."""
