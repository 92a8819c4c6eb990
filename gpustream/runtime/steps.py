"""Defines the steps that can follow a batch through a chain of transforms.

After a transform has processed a batch, the step makes one more call to it, such as `advance`. What
that call returns joins the batch and goes on to the next transform. A window that closes in one
transform is therefore seen by the rules after it in the same commit.
"""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from gpustream.records import Record
from gpustream.transforms.base import Transform
from gpustream.transforms.capabilities import DurableTotals, RuleTransform


class Step(Protocol):
    """A step is one extra call that is made to each transform after it has processed a batch."""

    def apply(self, transform: Transform, lag_us: int) -> list[Record]:
        """Make the call. Earlier transforms may still hold back records up to `lag_us` old."""


def uses_time(transform: Transform) -> bool:
    """Return whether the transform has an `advance` of its own."""
    return type(transform).advance is not Transform.advance


class Advance(NamedTuple):
    """This step tells the transforms how far each host's time has come."""

    times: dict[str, int]

    def apply(self, transform: Transform, lag_us: int) -> list[Record]:
        output: list[Record] = []
        # A batch can have thousands of hosts, and most transforms have no use for time.
        if uses_time(transform):
            for host, time_us in self.times.items():
                output += transform.advance(time_us - lag_us, host)
        return output


class AdvancePartition(NamedTuple):
    """This step first advances the time of a Kafka partition, and then its hosts'."""

    hosts: Advance

    def apply(self, transform: Transform, lag_us: int) -> list[Record]:
        output = []
        if isinstance(transform, RuleTransform):
            transform.rule_engine.advance_partition()
            output = transform.rule_engine.take_output()
        return output + self.hosts.apply(transform, lag_us)


class Finish(NamedTuple):
    """This step makes the transforms give up what they hold back, because the run is ending."""

    resumes_after_us: int | None = None
    """If a later run will carry on from the saved state, this is the time of the stop."""

    def apply(self, transform: Transform, lag_us: int) -> list[Record]:
        if self.resumes_after_us is None:
            return transform.finish()
        return transform.suspend(self.resumes_after_us)


class Retire(NamedTuple):
    """This step winds up the old pipeline's transforms at a reload."""

    unchanged: Collection[Transform]
    """These run on in the new pipeline."""
    have_successors: Collection[Transform]
    """A transform of the new pipeline takes over the state of each of these."""

    def apply(self, transform: Transform, lag_us: int) -> list[Record]:
        if transform in self.have_successors:
            return [] if transform in self.unchanged else transform.suspend(0)
        return (
            transform.end_all_totals()
            if isinstance(transform, DurableTotals)
            else transform.finish()
        )


class CloseWindows(NamedTuple):
    """This step makes the transforms give up what they hold back of a host that is leaving.

    The rules are left as they are, since their alerts leave with the host.
    """

    host: str
    time_us: int

    def apply(self, transform: Transform, lag_us: int) -> list[Record]:
        if isinstance(transform, RuleTransform):
            return []
        return transform.advance(self.time_us, self.host)
