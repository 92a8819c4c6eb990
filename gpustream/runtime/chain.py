"""Runs transforms one after another, and keeps a plugin's mistakes from spreading."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import msgspec

from gpustream.component import Component
from gpustream.config.registry import is_built_in
from gpustream.errors import describe
from gpustream.formats import jsonl
from gpustream.records import PartitionTime, Record
from gpustream.sources.base import Source
from gpustream.throttle import Throttle
from gpustream.transforms.base import DurableTotals, Transform
from gpustream.transforms.filter import Filter

logger = logging.getLogger(__name__)

Then = Callable[[Transform, int], list[Record]] | None
"""What to ask of each transform after a batch, given the lag before it: to advance, or finish."""


def advance_to(times: dict[str, int]) -> Then:
    """Each host's time has come this far."""
    return lambda transform, lag_us: [
        record
        for host, time_us in times.items()
        for record in transform.advance(time_us - lag_us, host)
    ]


def is_same(old: Component, new: Component) -> bool:
    return type(old) is type(new) and old.options == new.options


class TransformErrors(NamedTuple):
    """What has gone wrong in one transform."""

    transform: Transform
    key: str
    left_out: int
    bypassed: int
    failed_at: float


class PluginGuard:
    """Checks what a plugin makes, since one bad record could spoil a batch for every sink."""

    def __init__(self, component: Source | Transform) -> None:
        self._name = component.options.name
        self._trusted = is_built_in(component)
        self._throttle = Throttle()
        self._count = 0
        self.left_out = 0
        """How many bad records it has made."""
        self.bypassed = 0
        """This counts the records that went on unchanged because the transform raised."""
        self.failed_at = -math.inf
        self.may_drop_alerts = isinstance(component, Filter) or not self._trusted

    def admit(self, records: list[Record], known: Iterable[Record] = ()) -> list[Record]:
        if self._trusted:
            return records
        unchanged = set(map(id, known))
        admitted = []
        for record in records:
            try:
                admitted.append(record if id(record) in unchanged else jsonl.checked(record))
            except jsonl.BadRecord as error:
                self.left_out += 1
                self.complain(f"made a bad record, which is left out: {error}")
        return admitted

    def complain(self, message: str) -> None:
        self._count += 1
        if self._throttle.allows():
            logger.error("%s: %s (%d so far)", self._name, message, self._count)


class TransformChain:
    def __init__(self, transforms: list[Transform], key: str = "", lag_us: int = 0) -> None:
        """`key` begins the keys that its transforms' state is stored under."""
        self.transforms = transforms
        self.lag_us = lag_us
        self.key = key
        self.withheld: list[Record] = []
        """The alerts that a transform did not pass on in the last call of `process`."""
        self.upstream: TransformChain | None = None
        """For a sink's chain, the pipeline's own, whose jobs its alerts should name too."""
        self._stages = []
        for transform in transforms:
            self._stages.append((transform, PluginGuard(transform), self.lag_us))
            self.lag_us += transform.lag_us

    def process(self, records: list[Record], then: Then = None) -> list[Record]:
        self.withheld = []
        for transform, guard, lag_us in self._stages:
            try:
                output = transform.process(records) if records else []
                if then:
                    output = output + then(transform, lag_us)
                output = guard.admit(output, records)
                if guard.may_drop_alerts:
                    self.withheld += _alerts_left_out(records, output)
                records = output
            except Exception as error:
                guard.bypassed += sum(record.kind != "alert" for record in records)
                guard.failed_at = time.monotonic()
                guard.complain(f"failed, so a batch passes it by: {describe(error)}")
        for transform in self.transforms + (self.upstream.transforms if self.upstream else []):
            if isinstance(transform, DurableTotals):
                records = transform.label(records)
                self.withheld = self.withheld and transform.label(self.withheld)
        return records

    def filters_out(self, alert: Record) -> bool:
        return any(isinstance(one, Filter) and not one.process([alert]) for one in self.transforms)

    def transform_errors(self) -> list[TransformErrors]:
        return [
            TransformErrors(
                one,
                self.key_of(one),
                guard.left_out + one.left_out,
                guard.bypassed,
                guard.failed_at,
            )
            for one, guard, _ in self._stages
        ]

    def turn_to(self, clock: PartitionTime) -> None:
        for transform in self.transforms:
            transform.turn_to(clock)

    def forget(self, hosts: Collection[str]) -> None:
        for transform, guard, _ in self._stages:
            try:
                for host in hosts:
                    transform.forget(host)
            except Exception as error:
                guard.complain(f"failed to forget a host: {describe(error)}")

    def alerts(self) -> list[Record]:
        alerts = []
        for transform, guard, _ in self._stages:
            try:
                alerts += [a for a in guard.admit(transform.alerts()) if "alert_id" in a.values]
            except Exception as error:
                guard.complain(f"failed to list its alerts: {describe(error)}")
        return alerts

    def state(self, only_pressing: bool = False) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for transform, guard, _ in self._stages:
            if only_pressing and not (isinstance(transform, DurableTotals) and transform.is_busy()):
                continue
            if isinstance(transform, DurableTotals) and not only_pressing:
                key = self.key_of(transform)
                state |= {f"{key}#{slot}": data for slot, data in transform.archive().items()}
            try:
                if (snapshot := transform.snapshot()) is not None:
                    saved = {"type": transform.stored_as, "state": snapshot}
                    state[self.key_of(transform)] = msgspec.Raw(msgspec.json.encode(saved))
            except Exception as error:
                guard.complain(f"its state cannot be saved: {describe(error)}")
        return state

    def restore(self, state: dict[str, Any], keys: dict[Transform, list[str]]) -> None:
        """Give each transform in `keys` the state that was saved under those keys."""
        for transform, guard, _ in self._stages:
            for key in keys.get(transform, ()):
                try:
                    if (saved := state.get(key)) and saved["type"] == transform.stored_as:
                        transform.restore(saved["state"])
                    if isinstance(transform, DurableTotals):
                        items = [v for k, v in state.items() if k.startswith(f"{key}#")]
                        transform.restore_archive(items)
                except Exception as error:
                    why = describe(error)
                    guard.complain(f"starts afresh, as its saved state is of no use: {why}")

    def carry_over(self, old: "TransformChain") -> list[Transform]:
        """Takes those of `old` that have not changed in place of its own, and returns them."""
        kept = []
        for number, (transform, _, lag_us) in enumerate(self._stages):
            if same := next((s for s in old._stages if is_same(s[0], transform)), None):
                self._stages[number] = same[0], same[1], lag_us
                kept.append(same[0])
        self.transforms = [stage[0] for stage in self._stages]
        return kept

    def key_of(self, transform: Transform) -> str:
        return f"{self.key}{transform.options.name}"


def _alerts_left_out(before: list[Record], after: list[Record]) -> list[Record]:
    if not (alerts := [one for one in before if one.kind == "alert"]):
        return []
    passed = {(r.values.get("alert_id"), r.values.get("state")) for r in after if r.kind == "alert"}
    return [a for a in alerts if (a.values.get("alert_id"), a.values.get("state")) not in passed]
