"""The sinks of a running pipeline, each behind its own transforms and its own queue."""

import logging
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup

from gpustream.errors import describe
from gpustream.pipeline.chain import Chain, Then
from gpustream.pipeline.config import Branch
from gpustream.pipeline.delivery import LONGEST_PAUSE_SECONDS, Delivery
from gpustream.pipeline.ledger import Ledger
from gpustream.pipeline.queue import Counts, Queue
from gpustream.pipeline.store import Position, Store
from gpustream.pipeline.throttle import Throttle
from gpustream.records import SEVERITIES, Record
from gpustream.sinks.base import ReaderGone, Sink, View
from gpustream.sinks.current import CurrentState
from gpustream.wakeup import Signal

logger = logging.getLogger(__name__)


class _Route:
    """Which records one sink gets."""

    def __init__(self, branch: Branch, lag_us: int, ledger: Ledger) -> None:
        self.name = str(branch.sink.options.name)
        self.chain = Chain(branch.transforms, f"sink/{self.name}/", lag_us)
        self.delivery: Delivery | None = None
        self.current: CurrentState | None = None
        self._ledger = ledger
        self._kinds = branch.sink.kinds()
        self._too_mild = SEVERITIES[: SEVERITIES.index(branch.sink.options.min_severity)]

    def apply(self, records: list[Record], then: Then) -> list[Record]:
        if self.chain.transforms:
            records = self.chain.process(records, then)
            self._ledger.note(records, self.name)
        return [
            record
            for record in records
            if record.kind in self._kinds and record.tags.get("severity") not in self._too_mild
        ]


class Outlets:
    def __init__(
        self,
        branches: list[Branch],
        lag_us: int,
        store: Store,
        ledger: Ledger,
        on_reader_gone: Callable[[], None],
    ) -> None:
        self._on_reader_gone = on_reader_gone
        self._store, self._ledger = store, ledger
        self._progress = Signal()
        self._routes: list[_Route] = []
        self._streams: list[Delivery] = []
        self._views: list[tuple[View, CurrentState]] = []
        store.on_release = self._on_release
        for branch in branches:
            sink = branch.sink
            self._routes.append(route := _Route(branch, lag_us, ledger))
            if view := sink if isinstance(sink, View) else sink.view():
                route.current = CurrentState(view.options.stale_after)
                self._views.append((view, route.current))
            if isinstance(sink, Sink):
                buffer = sink.options.buffer
                queue = Queue(buffer.max_size, is_durable=buffer.type != "memory")
                route.delivery = Delivery(sink, queue, self._on_progress)
                self._streams.append(route.delivery)

    def chains(self) -> list[Chain]:
        return [route.chain for route in self._routes]

    def restore(self) -> None:
        """From the store and the ledger, once those have been."""
        self._store.attach({str(delivery.name): delivery.queue for delivery in self._streams})
        active, origin = self._ledger.active(), self._ledger.origin
        for route in self._routes:
            if route.current:
                alerts = [alert for alert in active if origin(alert) in ("", route.name)]
                route.current.update(route.apply(alerts, None))

    def refresh(self, alerts: Callable[[], list[Record]]) -> None:
        """Counts grow with no record to say so."""
        if any(current.alerts() for _, current in self._views):
            now = alerts()
            for _, current in self._views:
                current.refresh(now)

    def start(self, tasks: TaskGroup) -> None:
        for delivery in self._streams:
            tasks.start_soon(self._deliver, delivery)
        for view, current in self._views:
            tasks.start_soon(_serve, view, current)

    def commit(
        self,
        records: list[Record],
        then: Then,
        position: Position | None,
        may_drop: bool = False,
        only: str = "",
    ) -> None:
        """Never waits. `only` is the one sink that the records are for."""
        self._ledger.note(records)
        entries = []
        for route in self._routes:
            own = route.apply(records, then) if only in ("", route.name) else []
            if route.delivery and route.delivery in self._streams:
                entries.append((route.delivery.queue, own))
            if route.current:
                route.current.update(own)
        self._store.commit(entries, position, anyio.current_time())
        for delivery in self._streams:
            delivery.on_commit(may_drop)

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
        self._store.on_progress()
        self._progress.notify()

    def _on_release(self) -> None:
        for delivery in self._streams:
            delivery.look_again()

    async def _deliver(self, delivery: Delivery) -> None:
        try:
            await delivery.run()
        except ReaderGone:
            self._streams.remove(delivery)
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
