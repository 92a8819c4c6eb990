"""Implements the `internal` source, which emits the figures of `gpustream status` as samples."""

from typing import Annotated

import anyio

from gpustream.fields.internal import INTERNAL_FIELDS
from gpustream.options import Duration, between
from gpustream.sources.base import Batch, Source, SourceContext, SourceOptions, services_of
from gpustream.units import format_duration


class InternalOptions(SourceOptions):
    """These are the options of the `internal` source."""

    interval: Annotated[Duration, between(0.1, 86400, format_duration)] = 10.0
    """The time between two samples."""


class InternalSource(Source):
    """This samples the agent's own metrics at a fixed interval, and skips any missed ticks."""

    options: InternalOptions
    is_auxiliary = True

    def fields(self) -> set[str]:
        return set(INTERNAL_FIELDS)

    def intervals(self) -> dict[str, float]:
        return dict.fromkeys(INTERNAL_FIELDS.keys() - {"up"}, self.options.interval)

    def is_endless(self) -> bool:
        return False

    async def open(self, context: SourceContext) -> None:
        self._self_metrics = services_of(context).self_metrics
        self._due = anyio.current_time()

    async def read(self) -> Batch:
        await anyio.sleep_until(self._due)
        interval = self.options.interval
        self._due += interval * (1 + (anyio.current_time() - self._due) // interval)
        return Batch(self._self_metrics())
