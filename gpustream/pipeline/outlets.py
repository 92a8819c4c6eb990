"""The sinks of a running pipeline, each behind its own transforms and its own queue."""

import logging
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup

from gpustream.errors import describe
from gpustream.pipeline.chain import Chain, Then
from gpustream.pipeline.config import Branch
from gpustream.pipeline.delivery import LONGEST_PAUSE_SECONDS, Delivery, Signal
from gpustream.pipeline.queue import Counts
from gpustream.pipeline.store import MemoryStore, Position
from gpustream.pipeline.throttle import Throttle
from gpustream.records import SEVERITIES, Record
from gpustream.sinks.base import ReaderGone, View
from gpustream.sinks.current import CurrentState

logger = logging.getLogger(__name__)


class _Route:
    """Which records one sink gets."""

    def __init__(self, branch: Branch, lag_us: int) -> None:
        self._chain = Chain(branch.transforms, lag_us)
        self._kinds = branch.sink.kinds()
        self._too_mild = SEVERITIES[: SEVERITIES.index(branch.sink.options.min_severity)]

    def apply(self, records: list[Record], then: Then) -> list[Record]:
        return [
            record
            for record in self._chain.process(records, then)
            if record.kind in self._kinds and record.tags.get("severity") not in self._too_mild
        ]


class Outlets:
    def __init__(
        self, branches: list[Branch], lag_us: int, on_reader_gone: Callable[[], None]
    ) -> None:
        self._on_reader_gone = on_reader_gone
        self._store = MemoryStore()
        self._progress = Signal()
        self._streams: dict[Delivery, _Route] = {}
        self._views: list[tuple[View, CurrentState, _Route]] = []
        for branch in branches:
            sink, route = branch.sink, _Route(branch, lag_us)
            if isinstance(sink, View):
                self._views.append((sink, CurrentState(sink.options.stale_after), route))
            else:
                queue = self._store.queue(sink.options.buffer.max_size)
                self._streams[Delivery(sink, queue, self._on_progress)] = route

    def start(self, tasks: TaskGroup) -> None:
        for delivery in self._streams:
            tasks.start_soon(self._deliver, delivery)
        for view, current, _ in self._views:
            tasks.start_soon(_serve, view, current)

    def commit(
        self, records: list[Record], then: Then, position: Position | None, may_drop: bool
    ) -> None:
        """Never waits."""
        entries = [
            (delivery.queue, route.apply(records, then))
            for delivery, route in self._streams.items()
        ]
        self._store.commit(entries, position, anyio.current_time())
        for delivery in self._streams:
            delivery.on_commit(may_drop)
        for _, current, route in self._views:
            current.update(route.apply(records, then))

    async def wait_for_room(self) -> None:
        while any(delivery.queue.size > delivery.queue.max_size // 2 for delivery in self._streams):
            await self._progress.wait()

    async def drain(self) -> None:
        for delivery in self._streams:
            delivery.hurry()
        while any(delivery.queue.counts.queued for delivery in self._streams):
            await self._progress.wait()

    def counts(self) -> dict[str, Counts]:
        return {str(delivery.name): delivery.queue.counts for delivery in self._streams}

    def _on_progress(self) -> None:
        self._store.acknowledge()
        self._progress.notify()

    async def _deliver(self, delivery: Delivery) -> None:
        try:
            await delivery.run()
        except ReaderGone:
            del self._streams[delivery]
            self._progress.notify()
            self._on_reader_gone()


async def _serve(view: View, current: CurrentState) -> None:
    throttle = Throttle()
    while True:
        try:
            await view.serve(current)
        except Exception as error:
            if throttle.allows():
                logger.warning("%s: %s; will keep trying", view.options.name, describe(error))
        await anyio.sleep(LONGEST_PAUSE_SECONDS)
