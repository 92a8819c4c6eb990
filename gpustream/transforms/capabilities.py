"""Defines the extras that some built-in transforms have. They are not part of the plugin API."""

from abc import abstractmethod
from typing import Any, ClassVar

import msgspec

from gpustream.alerts.engine import RuleEngine
from gpustream.records import Record
from gpustream.transforms.base import Transform


class StateByHost(Transform):
    """This is a transform whose state can be saved one host at a time, as it is behind Kafka."""

    @abstractmethod
    def snapshot_host(self, host: str) -> Any:
        """Return one host's state as data that msgspec can encode, or None if it has none.

        `restore` adds it to the state of the other hosts. It may share objects with the transform,
        so it must be encoded before the next record is processed.
        """


class RuleTransform(StateByHost):
    """This is a transform that holds a `RuleEngine`, which raises all of its alerts.

    The runtime goes to `rule_engine` to list suppressed alerts, to clear an alert, and to have it
    adopt an alert that another Kafka consumer has fired.
    """

    rule_engine: RuleEngine

    watches_health: ClassVar[bool] = True
    """This is true if the rules are about the node, so that their silence says it is healthy."""

    def alerts(self) -> list[Record]:
        return self.rule_engine.firing()

    def forget(self, host: str) -> None:
        self.rule_engine.forget(host)

    def snapshot(self) -> Any:
        return self.rule_engine.snapshot()

    def snapshot_host(self, host: str) -> Any:
        return self.rule_engine.snapshot_host(host)

    def restore(self, snapshot: Any) -> None:
        self.rule_engine.restore(snapshot)

    def inherit(self, old: "RuleTransform") -> None:
        """Take over, at a reload, what the old transform knew that no snapshot holds."""
        self.rule_engine.inherit(old.rule_engine)

    def blind_spots(self) -> list[str]:
        """Return the reasons why the rules cannot yet say that the node is healthy."""
        return []


class DurableTotals(Transform):
    """This is a transform whose totals could not be worked out again after a crash."""

    @abstractmethod
    def must_save_each_second(self) -> bool:
        """Return whether every sample is now changing totals that a crash must not lose."""

    @abstractmethod
    def archive(self) -> dict[str, msgspec.Raw]:
        """Return the state that seldom changes, under a bounded set of keys.

        Each key is stored by itself, so an unchanged one is not written again.
        """

    @abstractmethod
    def restore_archive(self, items: list[Any]) -> None:
        """Carry on from the values that `archive` returned. This is called after `restore`."""

    @abstractmethod
    def jobs_of(self, record: Record) -> list[dict[str, str]]:
        """Return the tags of each job that held a record's device at the record's time."""

    @abstractmethod
    def remember_jobs_of_samples(self) -> None:
        """Make `jobs_of` exact for each sample of the last batch, which costs a little."""

    @abstractmethod
    def add_tags(self, records: list[Record]) -> list[Record]:
        """Add this transform's tags to the output of the whole chain that it stands in."""

    @abstractmethod
    def end_all_totals(self) -> list[Record]:
        """Return the final record of every open total, as a reload has removed the transform."""
