"""Runs a list of transforms one after another, and saves and restores their state."""

import time
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

from gpustream.component import Component
from gpustream.errors import describe
from gpustream.records import Record
from gpustream.runtime.plugin_guard import PluginGuard
from gpustream.runtime.steps import Step
from gpustream.transforms.base import Transform
from gpustream.transforms.capabilities import DurableTotals, RuleTransform, StateByHost
from gpustream.transforms.filter import Filter


class TransformErrors(NamedTuple):
    """This sums up what has gone wrong in one transform. `PluginGuard` explains the figures."""

    transform: Transform
    key: str
    left_out: int
    bypassed: int
    failed_at: float


class _Stage(NamedTuple):
    transform: Transform
    guard: PluginGuard
    lag_us: int
    """The transforms before this one may hold a record back for this long."""


class TransformChain:
    """This is either the pipeline's own list of transforms, or the list of one sink.

    If a transform raises, the batch goes on without it, so that no record is lost.
    """

    def __init__(
        self, transforms: list[Transform], key: str = "", upstream: "TransformChain | None" = None
    ) -> None:
        """`key` is the prefix of the keys that the transforms' state is saved under.

        For a sink's chain, `upstream` is the pipeline's chain, which records pass through first.
        """
        self.transforms, self.key = transforms, key
        self.lag_us: int = upstream.lag_us if upstream else 0
        """A record can come out of the chain this long after its time."""
        self.withheld: list[Record] = []
        """These are the alerts that a transform did not pass on in the last call of `process`."""
        self._upstream = upstream
        self._stages = []
        for transform in transforms:
            self._stages.append(_Stage(transform, PluginGuard(transform), self.lag_us))
            self.lag_us += transform.lag_us
        # A rule can name a job's tags even if the samples do not carry them.
        for jobs in (each for each in self.with_upstream() if isinstance(each, DurableTotals)):
            for rules in (each for each in transforms if isinstance(each, RuleTransform)):
                rules.rule_engine.jobs_of = jobs.jobs_of
                if any(rule.names_job_tags for rule in rules.rule_engine.rules):
                    jobs.remember_jobs_of_samples()

    def process(self, records: list[Record], step: Step | None = None) -> list[Record]:
        """Return what comes out of the last transform, given these records and then `step`."""
        self.withheld = []
        for transform, guard, lag_us in self._stages:
            try:
                output = transform.process(records) if records else []
                if step:
                    output = output + step.apply(transform, lag_us)
                output = guard.admit(output, records)
                if not guard.is_trusted or isinstance(transform, Filter):
                    self.withheld += _alerts_left_out(records, output)
                records = output
            except Exception as error:
                guard.bypassed += sum(record.kind != "alert" for record in records)
                guard.failed_at = time.monotonic()
                guard.log_error(f"failed, so a batch goes on unchanged: {describe(error)}")
        # An alert names its job even if `jobs` stands before the rule that raised it.
        for transform in self.with_upstream():
            if isinstance(transform, DurableTotals):
                records = transform.add_tags(records)
                self.withheld = self.withheld and transform.add_tags(self.withheld)
        return records

    def with_upstream(self) -> list[Transform]:
        """Return every transform that a record passes on its way through this chain."""
        return (self._upstream.transforms if self._upstream else []) + self.transforms

    def fresh_copy(self, upstream: "TransformChain | None" = None) -> "TransformChain":
        """Return a chain of new transforms with the same options, which have seen no record.

        Their failures are counted and logged together with this chain's.
        """
        transforms = [type(transform)(transform.options) for transform in self.transforms]
        copy = TransformChain(transforms, self.key, upstream)
        pairs = zip(copy._stages, self._stages, strict=True)
        copy._stages = [new._replace(guard=old.guard) for new, old in pairs]
        return copy

    def filters_out(self, alert: Record) -> bool:
        """Return whether a `filter` in this chain would keep the alert back."""
        filters = (transform for transform in self.transforms if isinstance(transform, Filter))
        return any(not each.process([alert]) for each in filters)

    def transform_errors(self) -> list[TransformErrors]:
        """Return the counts of failures of each transform."""
        return [
            TransformErrors(
                transform,
                self.key_of(transform),
                guard.left_out + transform.left_out,
                guard.bypassed,
                guard.failed_at,
            )
            for transform, guard, _ in self._stages
        ]

    def forget(self, hosts: Collection[str]) -> None:
        """Make every transform drop its state about these hosts."""
        for transform, guard, _ in self._stages:
            try:
                for host in hosts:
                    transform.forget(host)
            except Exception as error:
                guard.log_error(f"failed to forget a host: {describe(error)}")

    def alerts(self) -> list[Record]:
        """Return the alerts that the transforms have raised and not yet resolved."""
        alerts: list[Record] = []
        for transform, guard, _ in self._stages:
            try:
                listed = guard.admit(transform.alerts())
                alerts += (alert for alert in listed if "alert_id" in alert.values)
            except Exception as error:
                guard.log_error(f"failed to list its alerts: {describe(error)}")
        return alerts

    def state(self) -> dict[str, Any]:
        """Return the whole state of every transform, under the keys that it is saved with."""
        state: dict[str, Any] = {}
        for transform, guard, _ in self._stages:
            if isinstance(transform, DurableTotals):
                key = self.key_of(transform)
                state |= {f"{key}#{slot}": data for slot, data in transform.archive().items()}
            state |= self._snapshot(transform, guard)
        return state

    def state_of_host(self, host: str) -> dict[str, Any]:
        """Return one host's part of `state`, from the transforms that keep theirs by host."""
        return {
            self.key_of(transform): {"type": transform.stored_as, "state": snapshot}
            for transform in self.transforms
            if isinstance(transform, StateByHost) and (snapshot := transform.snapshot_host(host))
        }

    def state_of_plugins(self) -> dict[str, Any]:
        """Return the part of `state` that `state_of_host` does not cover."""
        state: dict[str, Any] = {}
        for transform, guard, _ in self._stages:
            if not isinstance(transform, StateByHost):
                state |= self._snapshot(transform, guard)
        return state

    def running_totals(self) -> dict[str, Any]:
        """Return only the part of `state` that must be saved every second."""
        state: dict[str, Any] = {}
        for transform, guard, _ in self._stages:
            if isinstance(transform, DurableTotals) and transform.must_save_each_second():
                state |= self._snapshot(transform, guard)
        return state

    def restore(self, state: dict[str, Any], keys: dict[Transform, list[str]]) -> None:
        """Give each transform in `keys` the state that was saved under those keys."""
        for transform, guard, _ in self._stages:
            for key in keys.get(transform, ()):
                try:
                    if (saved := state.get(key)) and saved["type"] == transform.stored_as:
                        transform.restore(saved["state"])
                    if isinstance(transform, DurableTotals):
                        items = [item for name, item in state.items() if name.startswith(f"{key}#")]
                        transform.restore_archive(items)
                except Exception as error:
                    why = describe(error)
                    guard.log_error(f"starts afresh, as its saved state cannot be used: {why}")

    def reuse_unchanged(self, old: "TransformChain") -> list[Transform]:
        """At a reload, keep the old instance of each transform whose options are the same.

        Return those instances.
        """
        reused = []
        for number, stage in enumerate(self._stages):
            alike = (other for other in old._stages if is_same(other.transform, stage.transform))
            if same := next(alike, None):
                self._stages[number] = same._replace(lag_us=stage.lag_us)
                reused.append(same.transform)
        self.transforms = [stage.transform for stage in self._stages]
        return reused

    def key_of(self, transform: Transform) -> str:
        """Return the key that the transform's state is saved under."""
        return f"{self.key}{transform.options.name}"

    def _snapshot(self, transform: Transform, guard: PluginGuard) -> dict[str, Any]:
        try:
            if (snapshot := transform.snapshot()) is not None:
                saved = {"type": transform.stored_as, "state": snapshot}
                return {self.key_of(transform): msgspec.Raw(msgspec.json.encode(saved))}
        except Exception as error:
            guard.log_error(f"its state cannot be saved: {describe(error)}")
        return {}


def is_same(old: Component, new: Component) -> bool:
    """Return whether a reload has left a component's type and options as they were."""
    return type(old) is type(new) and old.options == new.options


def _alerts_left_out(before: list[Record], after: list[Record]) -> list[Record]:
    def identity(alert: Record) -> object:
        return alert.values.get("alert_id"), alert.values.get("state")

    if not (alerts := [record for record in before if record.kind == "alert"]):
        return []
    passed = {identity(record) for record in after if record.kind == "alert"}
    return [alert for alert in alerts if identity(alert) not in passed]
