"""The sinks of a running pipeline, each behind its own transforms and its own queue."""

import logging
import math
from collections import deque
from collections.abc import Callable, Collection
from contextlib import ExitStack

import anyio
from anyio.abc import TaskGroup

from gpustream import places
from gpustream.alerts.log import AlertLog
from gpustream.config.loader import PipelineConfig
from gpustream.delivery.loop import Delivery
from gpustream.node import now_us
from gpustream.records import Kind, Record, Value
from gpustream.runtime.chain import Then, TransformChain
from gpustream.runtime.running_sink import RunningSink
from gpustream.sinks.base import ReaderGone
from gpustream.sinks.current import CurrentState
from gpustream.sinks.sampling_health import SLACK_SECONDS, SamplingHealth
from gpustream.sources.partitions import HandedAlert
from gpustream.storage.queue import Counts, Queue
from gpustream.storage.store import Position, Store
from gpustream.wakeup import Signal
from gpustream.wording import counted

logger = logging.getLogger(__name__)

_PRESENT_SECONDS = 60.0
_MOST_RECENT = 128
_MOST_LOCAL_FAILURES = 6


class SinkSet:
    def __init__(self, store: Store, ledger: AlertLog, on_reader_gone: Callable[[], None]) -> None:
        self.routes: list[RunningSink] = []
        self.deliveries: list[Delivery] = []
        self.current: CurrentState | None = None
        """Of the pipeline's own records, while an API or `top` shows them."""
        self._current_until = 0.0
        self._recent: deque[Record] = deque(maxlen=_MOST_RECENT)
        self._on_reader_gone = on_reader_gone
        self._store, self._ledger = store, ledger
        self._progress, self._pulse = Signal(), SamplingHealth()
        self._tasks: TaskGroup | None = None
        self._retired: dict[str, RunningSink] = {}
        store.on_release = self._on_release

    def configure(self, pipeline: PipelineConfig, chains: list[TransformChain]) -> None:
        """At the start, or in place of the sinks that there were."""
        for route in self.routes:
            route.retire()
            self._retired[route.name] = route
        self._pulse.interval = max(s.intervals().get("up", 0.0) for s in pipeline.sources)
        self.routes = [
            RunningSink(
                branch,
                chain,
                pipeline.transforms,
                self._ledger,
                pipeline.intervals(branch.transforms),
                self._pulse,
            )
            for branch, chain in zip(pipeline.branches, chains, strict=True)
        ]
        self._intervals = pipeline.intervals([])
        if pipeline.api:
            self._current_until = math.inf
        if pipeline.api or self.current:
            old, self.current = self.current, CurrentState(None, self._intervals, self._pulse)
            self.current.inherit(old or self.current)
        for route in self.routes:
            if route.name in self._retired:
                route.inherit(self._retired[route.name])
            route.connect(self._store, self._on_progress, pipeline.is_fleet)
        self.deliveries = [route.delivery for route in self.routes if route.delivery]
        self._store.use([delivery.queue for delivery in self.deliveries])
        self._progress.notify()
        if self._tasks:
            self.review()
            self.start(self._tasks)

    def present(self) -> CurrentState:
        """It costs each sample a little, so it is kept only for a while after it was asked for."""
        self._current_until = max(self._current_until, anyio.current_time() + _PRESENT_SECONDS)
        if not self.current:
            self.current = CurrentState(None, self._intervals, self._pulse)
            oldest_us = now_us() - 1e6 * (self._intervals.get("up", 0) + SLACK_SECONDS)
            self.current.update([one for one in self._recent if one.time_us >= oldest_us])
        return self.current

    def claim(self, stack: ExitStack) -> None:
        for route in self.routes:
            route.claim(stack)

    def review(self) -> None:
        """Shows views what is firing, and says what waits for sinks that have gone."""
        for route in self.routes:
            route.show_active_alerts()
        for name, queue in self._store.queues.orphans().items():
            logger.warning("%s", self.describe_orphan(name, queue))

    def describe_orphan(self, name: str, queue: Queue) -> str:
        folder = self._store.folder
        place = (
            folder / "spool" / places.distinct_name(name)
            if folder and queue.is_on_disk
            else "memory, until the agent stops"
        )
        alerts = f" ({counted(count, 'alert')})" if (count := queue.alerts.count()) else ""
        return (
            f"the pipeline has no sink called {name!r}, for which "
            f"{counted(queue.counts.queued, 'record')}{alerts} wait in {place}; "
            "give a sink that name to send them"
        )

    def refresh(self, alerts: Callable[[], list[Record]]) -> None:
        """Counts grow with no record to say so."""
        if anyio.current_time() > self._current_until:
            self.current = None
        views = [route.current for route in self.routes if route.current and route.current.alerts()]
        now = alerts() if views else []
        for current in views:
            current.refresh(now)

    def start(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        for route in self.routes:
            tasks.start_soon(self._run, route)

    def note_input(self, records: list[Record]) -> None:
        """They are about to enter the transforms."""
        if self._current_until == math.inf or any(route.current for route in self.routes):
            self._pulse.note(records)

    def commit(
        self,
        records: list[Record],
        then: Then,
        position: Position | None,
        may_drop: bool = False,
        only: str = "",
        muted: tuple[Kind, ...] = (),
        age: float = 0.0,
        withheld: list[Record] | None = None,
    ) -> None:
        """Never waits. `only` is the one sink that the records are for.

        They count as having waited for `age` seconds already. `withheld` are the alerts that the
        transforms did not pass on, which are still listed as firing.
        """
        if "alert" not in muted:
            self._ledger.note_with_withheld(records, withheld or [], "")
        entries = []
        for route in self.routes:
            own = route.apply(records, then, muted) if only in ("", route.name) else []
            if route.delivery and route.delivery in self.deliveries:
                entries.append((route.delivery.queue, own))
            route.show(own)
        self._ledger.changes.clear()
        if self.current:
            self.current.update([record for record in records if record.kind not in muted])
        if not muted:
            self._recent += records[-_MOST_RECENT:]
        self._store.commit(entries, position, anyio.current_time(), age)
        for delivery in self.deliveries:
            delivery.on_commit(may_drop)

    def end_alert(self, resolution: Record) -> None:
        """Give out a resolution that no transform has made, where its firing has gone."""
        entry = self._ledger.entry(resolution)
        if entry and entry.is_withheld and not entry.origin:
            self.commit([], None, None, withheld=[resolution])
        else:
            self.commit([resolution], None, None, only=entry.origin if entry else "")

    def note_position(self, position: Position) -> None:
        """It is safe once all that has been committed so far is."""
        self._store.commit([], position, anyio.current_time())

    def inherit(self, firing: list[HandedAlert], is_withheld: Callable[[Record], bool]) -> None:
        """Another copy has given these out. Views show them, and nothing is queued."""
        for one in firing:
            self._ledger.inherit(*one, is_withheld(one.alert))
        for route in self.routes if firing else ():
            route.show_active_alerts()
        if self.current:
            self.current.update([one.alert for one in firing if not one.sink])

    def forget(self, hosts: Collection[str], alert_ids: Collection[Value]) -> None:
        self._ledger.forget(alert_ids)
        for current in filter(None, [self.current, *(route.current for route in self.routes)]):
            current.forget(hosts, alert_ids)

    def withdraw(self, hosts: Collection[str]) -> None:
        for delivery in self.deliveries if hosts else ():
            delivery.queue.withdraw(hosts)
            delivery.look_again()
        self._on_progress()

    def flush(self) -> bool:
        for delivery in self.deliveries:
            delivery.flush()
        return self._store.is_acknowledged

    async def wait_for_room(self) -> None:
        # Such a source can be far quicker than a second's worth of memory.
        if any(delivery.queue.has_much_unfiled for delivery in self.deliveries):
            await self._store.flush()
        while not all(delivery.queue.has_room for delivery in self.deliveries):
            await self._progress.wait()

    async def drain(self, waits_until_empty: bool) -> None:
        for delivery in self.deliveries:
            delivery.hurry(waits_until_empty)
        while any(map(self._is_worth_waiting_for, self.routes)):
            with anyio.move_on_after(1):  # a sink that cannot be opened makes no progress
                await self._progress.wait()

    def _is_worth_waiting_for(self, route: RunningSink) -> bool:
        """A server may come back, but a file that cannot be written needs a person."""
        if not (delivery := route.delivery) or delivery not in self.deliveries:
            return False
        has_given_up = route.is_local and delivery.health.failures >= _MOST_LOCAL_FAILURES
        return bool(delivery.queue.counts.queued) and not has_given_up

    def counts(self) -> dict[str, Counts]:
        return {str(delivery.name): delivery.queue.counts for delivery in self.deliveries}

    def _on_progress(self) -> None:
        self._store.on_progress()
        self._progress.notify()

    def _on_release(self) -> None:
        self._progress.notify()
        for delivery in self.deliveries:
            delivery.look_again()

    async def _run(self, route: RunningSink) -> None:
        try:
            await route.run(self._retired.get(route.name))
        except* ReaderGone:
            if route.delivery:
                route.delivery.queue.discard_samples()
            self.deliveries = [one for one in self.deliveries if one is not route.delivery]
            self._progress.notify()
            self._on_reader_gone()
