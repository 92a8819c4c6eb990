"""Fans the pipeline's output out to all its sinks, each behind its own transforms and queue."""

import logging
import math
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup

from gpustream import places
from gpustream.alerts.log import AlertLog
from gpustream.config.model import PipelineConfig
from gpustream.delivery.loop import Delivery
from gpustream.node import now_us
from gpustream.records import Record, Value
from gpustream.runtime.chain import TransformChain
from gpustream.runtime.running_sink import RunningSink
from gpustream.runtime.steps import Step
from gpustream.sinks.base import ReaderGone
from gpustream.sinks.current import CurrentState
from gpustream.sinks.sampling_health import SLACK_SECONDS, SamplingHealth
from gpustream.storage.queue import Counts, Queue
from gpustream.storage.store import Position, Store
from gpustream.timings import Timings
from gpustream.wakeup import Signal
from gpustream.wording import counted

logger = logging.getLogger(__name__)

_CURRENT_STATE_SECONDS = 60.0
# This many of the latest records are kept, so that `gpustream top` has something to show at once.
_MOST_RECENT = 128
_MOST_LOCAL_FAILURES = 6


class CommitOptions(NamedTuple):
    """These say how one batch is to be queued, which depends on the kind of its source."""

    position: Position | None = None
    """The source is told of this once no sink is waiting for the batch."""
    may_drop: bool = False
    """If this is true, a full queue drops its oldest samples. Otherwise the source waits."""
    age: float = 0.0
    """The records count as having waited this many seconds already."""


PLAIN = CommitOptions()


class SinkSet:
    """This holds the running sinks, and swaps them for new ones at a reload."""

    def __init__(
        self,
        store: Store,
        alert_log: AlertLog,
        timings: Timings,
        on_reader_gone: Callable[[], None],
    ) -> None:
        """`on_reader_gone` is called when nobody reads a sink any more, as after `| head`."""
        self.running: list[RunningSink] = []
        self.deliveries: list[Delivery] = []
        """These are the deliveries of the running sinks, except any whose reader has gone."""
        self.are_held: Callable[[], bool] = lambda: False
        """No sink is written to while this returns true. A Kafka consumer that was frozen uses it
        to keep back the records of partitions that it may have lost."""
        self._store, self._alert_log, self._timings = store, alert_log, timings
        self._on_reader_gone = on_reader_gone
        self._current: CurrentState | None = None
        self._current_until = 0.0
        self._intervals: dict[str, float] = {}
        self._recent: deque[Record] = deque(maxlen=_MOST_RECENT)
        self._progress, self._sampling = Signal(), SamplingHealth()
        self._tasks: TaskGroup | None = None
        self._retired: dict[str, RunningSink] = {}
        store.add_release_listener(self._on_release)

    def configure(self, config: PipelineConfig, chains: list[TransformChain]) -> None:
        """Set up a pipeline's sinks, each with its chain, in place of any that were running."""
        for sink in self.running:
            sink.retire()
            self._retired[sink.name] = sink
        self._sampling.interval = max(each.intervals().get("up", 0.0) for each in config.sources)
        self.running = [
            RunningSink(config, entry, chain, self._alert_log, self._sampling, self._timings)
            for entry, chain in zip(config.sinks, chains, strict=True)
        ]
        self._intervals = config.intervals([])
        if config.api:
            self._current_until = math.inf
        if config.api or self._current:
            old, self._current = self._current, CurrentState(None, self._intervals, self._sampling)
            self._current.inherit(old or self._current)
        for sink in self.running:
            if sink.name in self._retired:
                sink.inherit(self._retired[sink.name])
            sink.connect(self._store, self._on_progress)
        self.deliveries = [sink.delivery for sink in self.running if sink.delivery]
        for delivery in self.deliveries:
            delivery.is_held = lambda: self.are_held()  # `are_held` may be replaced later.
        self._store.use([delivery.queue for delivery in self.deliveries])
        self._progress.notify()
        if self._tasks:
            self.show_restored_state()
            self.start(self._tasks)

    def set_blind_spots(self, blind_spots: Callable[[], list[str]]) -> None:
        """Give the views the function that says why a fault could be going unnoticed."""
        self._sampling.blind_spots = blind_spots

    def claim(self, stack: ExitStack) -> None:
        """Let the views take their ports, so that one which is in use ends the run at once."""
        for sink in self.running:
            sink.claim(stack)

    def show_restored_state(self) -> None:
        """Give the views the firing alerts, and warn of any backlog whose sink has gone."""
        for sink in self.running:
            sink.show_firing_alerts()
        for name, queue in self._store.queues.orphans().items():
            if not queue.is_read_again:
                logger.warning("%s", self.describe_orphan(name, queue))

    def start(self, tasks: TaskGroup) -> None:
        """Start a task for each sink. Sinks that a reload adds later run in the same group."""
        self._tasks = tasks
        for sink in self.running:
            tasks.start_soon(self._run, sink)

    def takes_compact(self) -> bool:
        """Return whether samples may reach the sinks with `CompactValues`."""
        return not self._current and all(sink.takes_compact for sink in self.running)

    def note_input(self, records: list[Record]) -> None:
        """Note records before any filter has seen them, so that views can tell if sampling
        works."""
        if self._current_until == math.inf or any(sink.current for sink in self.running):
            self._sampling.note(records)

    def commit(
        self,
        records: list[Record],
        step: Step | None = None,
        options: CommitOptions = PLAIN,
        withheld: list[Record] | None = None,
        only_sink: str = "",
    ) -> None:
        """Put the records in every sink's queue and view, in one step that never waits.

        `withheld` are the alerts that a filter kept back, which are still listed as firing. If
        `only_sink` is given, no other sink gets the records.
        """
        records = self._alert_log.note(records, withheld or [])
        selected = {
            sink.name: sink.route.select(records, step)
            for sink in self.running
            if only_sink in ("", sink.name)
        }
        self._alert_log.changes.clear()
        self.deliver(selected, records, options)
        if self._alert_log.unsilenced:
            entries = self._alert_log.take_unsilenced()
            pagers = (sink.route for sink in self.running if sink.sink.pages)
            self.deliver({route.name: route.select_unsent(entries) for route in pagers})

    def deliver(
        self,
        selected: Mapping[str, list[Record]],
        output: list[Record] | None = None,
        options: CommitOptions = PLAIN,
    ) -> None:
        """Queue and show the records that have been selected for each sink, by its name.

        `output` is what came out of the shared transforms, for the HTTP API and `top` to show.
        """
        entries = []
        for sink in self.running:
            if records := selected.get(sink.name):
                if sink.delivery and sink.delivery in self.deliveries:
                    entries.append((sink.delivery.queue, records))
                sink.show(records)
        if output:
            if self._current:
                self._current.update(output)
            self._recent += output[-_MOST_RECENT:]
        self._store.commit(entries, options.position, anyio.current_time(), options.age)
        for delivery in self.deliveries:
            delivery.on_commit(options.may_drop)

    def send_resolution(self, resolution: Record) -> None:
        """Send a resolution that no transform has made, to wherever its firing went."""
        entry = self._alert_log.entry(resolution)
        if entry and entry.is_withheld and not entry.sink_of_rule:
            self.commit([], withheld=[resolution])
        else:
            self.commit([resolution], only_sink=entry.sink_of_rule if entry else "")

    def current_state(self) -> CurrentState:
        """Return the latest values of the pipeline's output, for the HTTP API and `top`.

        Keeping them costs each sample a little. Without an API, they are therefore kept only for a
        minute after each call.
        """
        until = anyio.current_time() + _CURRENT_STATE_SECONDS
        self._current_until = max(self._current_until, until)
        if not self._current:
            self._current = CurrentState(None, self._intervals, self._sampling)
            oldest_us = now_us() - 1e6 * (self._intervals.get("up", 0) + SLACK_SECONDS)
            self._current.update([record for record in self._recent if record.time_us >= oldest_us])
        return self._current

    def refresh_views(self, firing_alerts: Callable[[], list[Record]]) -> None:
        """Update the firing alerts that views show.

        An alert's `count` can rise without a new record, so this runs on every tick.
        """
        if anyio.current_time() > self._current_until:
            self._current = None
        views = [sink.current for sink in self.running if sink.current and sink.current.alerts()]
        alerts = firing_alerts() if views else []
        for current in views:
            current.refresh(alerts)

    def describe_orphan(self, name: str, queue: Queue) -> str:
        """Tell the user about a backlog whose sink is no longer in the pipeline."""
        place = "memory, until the agent stops"
        if self._store.folder and queue.is_on_disk:
            place = str(self._store.folder / "spool" / places.distinct_name(name))
        alerts = f" ({counted(count, 'alert')})" if (count := queue.alerts.count()) else ""
        return (
            f"the pipeline has no sink called {name!r}, for which "
            f"{counted(queue.counts.queued, 'record')}{alerts} wait in {place}; "
            "give a sink that name to send them"
        )

    def show_alerts(self, selected: Mapping[str, list[Record]], output: list[Record]) -> None:
        """Show alerts that another Kafka consumer has sent, without queueing them."""
        for sink in self.running:
            if sink.current:
                sink.current.update(selected.get(sink.name, []))
        if self._current:
            self._current.update(output)

    def forget(self, hosts: Collection[str], alert_ids: Collection[Value]) -> None:
        """Remove these hosts and alerts from every view."""
        for sink in self.running:
            sink.forget(hosts, alert_ids)
        if self._current:
            self._current.forget(hosts, alert_ids)

    def withdraw(self, hosts: Collection[str]) -> None:
        """Take these hosts' unsent records out of the queues, as another consumer will send
        them."""
        if hosts:
            for delivery in self.deliveries:
                delivery.withdraw(hosts)
        self._on_progress()

    def withdraw_from_orphans(self, hosts: Collection[str]) -> None:
        """Take these hosts' records out of the queues of removed sinks, as Kafka has them too."""
        for queue in self._store.queues.orphans().values():
            queue.withdraw(hosts)

    def is_reader_gone(self, name: str) -> bool:
        """Return whether nobody reads this sink any more, as after `| head`."""
        has_delivery = any(sink.delivery for sink in self.running if sink.name == name)
        return has_delivery and not self.queue_of(name)

    def has_room(self, name: str) -> bool:
        """Return whether a sink can take more records. A view always can."""
        queue = self.queue_of(name)
        return queue.has_room if queue else not self.is_reader_gone(name)

    def oldest_commit(self, name: str) -> float:
        """Return the earliest commit that a sink may not have taken, or else infinity."""
        if queue := self.queue_of(name):
            return queue.oldest_commit()
        return -math.inf if self.is_reader_gone(name) else math.inf

    def queue_of(self, name: str) -> Queue | None:
        """Return the queue of the sink with this name. A view has none."""
        return next((delivery.queue for delivery in self.deliveries if delivery.name == name), None)

    def flush(self) -> None:
        """Make the sinks write what they hold now, without waiting for fuller batches."""
        for delivery in self.deliveries:
            delivery.flush()

    async def wait_for_progress(self) -> None:
        """Wait until any sink has written something."""
        await self._progress.wait()

    async def wait_for_room(self) -> None:
        """Hold up a source that is not live until every queue has room for more."""
        # Such a source can fill far more memory in a second than a live one, so it saves early.
        if any(delivery.queue.has_much_unsaved for delivery in self.deliveries):
            await self._store.flush()
        while not all(delivery.queue.has_room for delivery in self.deliveries):
            await self._progress.wait()

    async def drain(self, waits_until_empty: bool) -> None:
        """Wait until the queues are empty. With `waits_until_empty`, no deadline will cancel
        this."""
        for delivery in self.deliveries:
            delivery.hurry(waits_until_empty)
        while any(map(self._is_worth_waiting_for, self.running)):
            with anyio.move_on_after(1):  # A sink that cannot be opened reports no progress.
                await self._progress.wait()

    def counts(self) -> dict[str, Counts]:
        """Return what has become of each sink's records, by the sink's name."""
        return {delivery.name: delivery.queue.counts for delivery in self.deliveries}

    def _is_worth_waiting_for(self, sink: RunningSink) -> bool:
        """Return whether the sink has a backlog that it may yet write.

        A server may come back, but a file that cannot be written needs a person.
        """
        if not (delivery := sink.delivery) or delivery not in self.deliveries:
            return False
        has_given_up = sink.is_local and delivery.health.failures >= _MOST_LOCAL_FAILURES
        # The last heartbeat alone is not worth waiting for a server that is away.
        has_heartbeat = delivery.queue.heartbeats and not sink.problem()
        return bool(delivery.queue.counts.queued or has_heartbeat) and not has_given_up

    def _on_progress(self) -> None:
        self._store.on_progress()
        self._progress.notify()

    def _on_release(self) -> None:
        self._progress.notify()
        for delivery in self.deliveries:
            delivery.wake_if_due()

    async def _run(self, sink: RunningSink) -> None:
        try:
            await sink.run(self._retired.get(sink.name))
        except* ReaderGone:
            if sink.delivery:
                sink.delivery.queue.discard_samples()
            self.deliveries = [other for other in self.deliveries if other is not sink.delivery]
            self._progress.notify()
            self._on_reader_gone()
