"""One sink of a running pipeline: which records it gets, and the tasks that serve it."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import anyio

from gpustream import places
from gpustream.alerts.log import AlertLog
from gpustream.config.loader import SinkConfig
from gpustream.delivery.dead_letters import DeadLetters
from gpustream.delivery.loop import LONGEST_PAUSE_SECONDS, Delivery
from gpustream.errors import GpustreamError, describe
from gpustream.records import SEVERITIES, Kind, Record
from gpustream.runtime.chain import Then, TransformChain
from gpustream.sinks.base import Sink, View
from gpustream.sinks.current import CurrentState
from gpustream.sinks.file import File
from gpustream.sinks.sampling_health import SamplingHealth
from gpustream.storage.queue import DISK_BYTES, MEMORY_BYTES, TRANSIT_BYTES
from gpustream.storage.store import Store
from gpustream.throttle import Throttle
from gpustream.transforms.base import Transform
from gpustream.transforms.filter import Filter
from gpustream.wording import still_trying

logger = logging.getLogger(__name__)

# A view that has raised counts as working again once it has run for this long.
_VIEW_PROBATION_SECONDS = 15.0


class RunningSink:
    def __init__(
        self,
        branch: SinkConfig,
        chain: TransformChain,
        trunk: list[Transform],
        ledger: AlertLog,
        intervals: dict[str, float],
        pulse: SamplingHealth,
    ) -> None:
        self.sink, self.chain = branch.sink, chain
        self.name = str(self.sink.options.name)
        self.delivery: Delivery | None = None
        self._view = self.sink if isinstance(self.sink, View) else self.sink.view()
        self.current = (
            CurrentState(self._view.options.stale_after, intervals, pulse) if self._view else None
        )
        self._ledger = ledger
        filters = (one for one in (*trunk, *chain.transforms) if isinstance(one, Filter))
        self._job_filters = [one for one in filters if one.chooses_jobs()]
        self._kinds = frozenset(self.sink.kinds())
        self._too_mild = SEVERITIES[: SEVERITIES.index(self.sink.options.min_severity)]
        self._viewing = anyio.CancelScope()
        self._ended = anyio.Event()
        self._throttle = Throttle()
        self.records_shown = 0
        self._view_error = ""
        self._view_started = time.monotonic()

    @property
    def is_local(self) -> bool:
        return isinstance(self.sink, Sink) and not self.sink.is_remote

    def problem(self) -> str | None:
        """Return why the sink is failing, if it is."""
        if self.delivery and (problem := self.delivery.health.problem()):
            return problem
        if self._view_error and time.monotonic() - self._view_started < _VIEW_PROBATION_SECONDS:
            return self._view_error
        return self._view.problem if self._view else None

    def is_failing(self) -> bool:
        """Return whether it has a problem, or its server has rejected the last record."""
        return bool(self.problem() or (self.delivery and self.delivery.health.is_rejecting))

    def has_worked(self) -> bool:
        """Return whether the sink has succeeded once.

        Until then, having no problem does not show that it works.
        """
        if self.delivery and not self.delivery.health.has_worked:
            return False
        return not self._view or time.monotonic() - self._view_started >= _VIEW_PROBATION_SECONDS

    def claim(self, stack: ExitStack) -> None:
        try:
            if self._view:
                self._view.claim(stack)
        except Exception as error:
            raise GpustreamError(f"{self.name}: {describe(error)}") from None

    def inherit(self, old: "RunningSink") -> None:
        if self._view and self.current and old._view and old.current:
            self.records_shown = old.records_shown
            self.current.inherit(old.current)
            self._guarded(self._view.inherit, old._view)

    def connect(self, store: Store, on_progress: Callable[[], None], is_fleet: bool) -> None:
        """To the queue of its name, with whatever that holds."""
        if not isinstance(sink := self.sink, Sink):
            return
        buffer, letters, folder = sink.options.buffer, sink.options.dead_letter, store.folder
        kind = buffer.type or ("memory" if is_fleet else None)
        # Not stdout, where the next run would begin by printing this one's samples.
        is_usually_spooled = sink.is_remote or isinstance(sink, File)
        is_spooled = bool(folder) and (kind == "disk" if kind else is_usually_spooled)
        queue = store.queues.get(self.name)
        usual = DISK_BYTES if is_spooled else TRANSIT_BYTES if is_fleet else MEMORY_BYTES
        has_disk = bool(folder) and kind != "memory"
        queue.configure(buffer.max_size or usual, is_spooled, has_disk, not buffer.max_size)
        queue.is_read_again = is_fleet
        queue.holds_samples_until_saved = bool(self.chain.lag_us) and not is_fleet
        queue.samples.is_transit = is_fleet and not is_spooled
        if folder and not letters.path:
            letters = replace(
                letters, path=folder / f"rejected/{places.distinct_name(self.name)}.jsonl"
            )
        kept = DeadLetters(letters.path, letters.max_size) if letters.path else None
        self.delivery = Delivery(sink, queue, on_progress, kept)

    def apply(
        self, records: list[Record], then: Then, muted: tuple[Kind, ...] = ()
    ) -> list[Record]:
        """Return the records that are for this sink."""
        if self.chain.transforms:
            records = self.chain.process(records, then)
            if "alert" not in muted:
                self._ledger.note_with_withheld(records, self.chain.withheld, self.name)
        kinds = self._kinds.difference(muted) if muted else self._kinds
        own = [
            record
            for record in records
            if record.kind in kinds and record.tags.get("severity") not in self._too_mild
        ]
        # The start and stop of a job pass every filter, but only for the sake of the transforms.
        for chooser in self._job_filters:
            own = [r for r in own if r.tags["entity"] != "job" or not chooser.excludes_job(r.tags)]
        if self._ledger.changes and "alert" in kinds:
            self._ledger.note_sent(self.name, own)
            own += self._ledger.missing_resolutions(self.name, own)
        return own

    def show(self, records: list[Record]) -> None:
        if self._view and self.current and records:
            self.records_shown += len(records)
            self.current.update(records)
            self._guarded(self._view.observe, records)

    def _guarded(self, call: Callable[[Any], None], argument: object) -> None:
        try:
            call(argument)
        except Exception as error:
            if self._throttle.allows():
                logger.error("%s: %s", self.name, describe(error))

    def show_active_alerts(self) -> None:
        if self.current:
            shown = self.apply(self._ledger.active_for(self.name), None)
            self._ledger.note_sent(self.name, shown)
            self.current.update(shown)

    async def run(self, predecessor: "RunningSink | None") -> None:
        """Until it is retired. Raises ReaderGone, in a group."""
        try:
            if predecessor:  # it may be in the middle of a write, or hold a port
                await predecessor._ended.wait()
            del predecessor
            async with anyio.create_task_group() as tasks:
                if self._view and self.current:
                    tasks.start_soon(self._serve, self._view, self.current)
                if self.delivery:
                    await self.delivery.run()
        finally:
            self._ended.set()

    def retire(self) -> None:
        self._viewing.cancel()
        if self.delivery:
            self.delivery.retire()

    async def _serve(self, view: View, current: CurrentState) -> None:
        throttle = Throttle()
        with self._viewing:
            while True:
                try:
                    await view.serve(current)
                except Exception as error:
                    self._view_error = describe(error)
                    self._view_started = time.monotonic() + LONGEST_PAUSE_SECONDS
                    if throttle.allows():
                        logger.warning("%s: %s", self.name, still_trying(describe(error)))
                await anyio.sleep(LONGEST_PAUSE_SECONDS)
