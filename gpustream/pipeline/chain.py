"""Runs transforms one after another, and keeps a plugin's mistakes from spreading."""

import logging
from collections.abc import Callable, Iterable

from gpustream.errors import describe
from gpustream.formats import jsonl
from gpustream.pipeline.registry import is_built_in
from gpustream.pipeline.throttle import Throttle
from gpustream.records import Record
from gpustream.sources.base import Source
from gpustream.transforms.base import Transform

logger = logging.getLogger(__name__)

Then = Callable[[Transform, int], list[Record]] | None
"""What to ask of each transform after a batch, given the lag before it: to advance, or finish."""


class Guard:
    """Checks what a plugin makes, since one bad record could spoil a batch for every sink."""

    def __init__(self, component: Source | Transform) -> None:
        self._name = component.options.name
        self._trusted = is_built_in(component)
        self._throttle = Throttle()
        self._count = 0

    def admit(self, records: list[Record], known: Iterable[Record] = ()) -> list[Record]:
        if self._trusted:
            return records
        unchanged = set(map(id, known))
        admitted = []
        for record in records:
            try:
                admitted.append(record if id(record) in unchanged else jsonl.checked(record))
            except jsonl.BadRecord as error:
                self.complain(f"made a bad record, which is left out: {error}")
        return admitted

    def complain(self, message: str) -> None:
        self._count += 1
        if self._throttle.allows():
            logger.error("%s: %s (%d so far)", self._name, message, self._count)


class Chain:
    def __init__(self, transforms: list[Transform], lag_us: int = 0) -> None:
        self.lag_us = lag_us
        self._stages = []
        for transform in transforms:
            self._stages.append((transform, Guard(transform), self.lag_us))
            self.lag_us += transform.lag_us

    def process(self, records: list[Record], then: Then = None) -> list[Record]:
        for transform, guard, lag_us in self._stages:
            try:
                output = transform.process(records) if records else []
                if then:
                    output = output + then(transform, lag_us)
                records = guard.admit(output, records)
            except Exception as error:
                guard.complain(f"failed, so a batch passes it by: {describe(error)}")
        return records
