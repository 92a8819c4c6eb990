"""Runs the agent's checks on its own delivery, and raises `storage_down` for its state."""

import logging
import time

from gpustream.records import STORAGE_DOWN
from gpustream.runtime.fleet.copy import FleetCopy
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.self_checks.records_lost import RecordsLostCheck
from gpustream.runtime.self_checks.run_counts import RunCounts
from gpustream.runtime.self_checks.sink_down import SinkDownCheck
from gpustream.runtime.source_set import SourceSet
from gpustream.storage.store import Store
from gpustream.timings import Timings

logger = logging.getLogger(__name__)

# A review on every tick would add a fortieth to the CPU time of a healthy node's agent.
_TICKS_A_REVIEW = 5
# Alerts about the state folder have this as their `id`.
_STATE = "state"


class SelfMonitor:
    """This keeps `storage_down`, `sink_down` and `records_lost` up to date."""

    def __init__(
        self,
        pipeline: Pipeline,
        store: Store,
        sources: SourceSet,
        fleet: FleetCopy,
        timings: Timings,
    ) -> None:
        self.run_counts = RunCounts(store.queues, pipeline.sinks)
        self.records_lost = RecordsLostCheck(
            pipeline, sources, store.queues, self.run_counts, timings
        )
        self._sink_down = SinkDownCheck(pipeline.agent_alerts, timings)
        self._pipeline, self._store, self._timings = pipeline, store, timings
        self._fleet = fleet
        self._logged_problem: str | None = None
        self._state_loss_seen_at: float | None = None
        self._ticks = 0

    def tick(self) -> None:
        """Review at once if anything is known to be wrong, and otherwise at every fifth tick."""
        self._ticks += 1
        if self._ticks % _TICKS_A_REVIEW == 1 or self._is_anything_wrong():
            self.review()

    def review(self) -> None:
        """Bring the alerts up to date."""
        self._review_storage()
        # A recording's alerts are of its own time and hosts. Its losses show in the exit status.
        if self._pipeline.config.has_live_or_kafka_source:
            for sink in self._pipeline.sinks.running:
                self._sink_down.review(sink)
            self.records_lost.review()

    def report_lost_state(self, message: str) -> None:
        """Raise `records_lost` for saved state that this run cannot carry on from."""
        self.records_lost.report(_STATE, 0, message)

    def _is_anything_wrong(self) -> bool:
        if self._store.problem or self._store.loss or self._pipeline.agent_alerts.has_problems:
            return True
        if self._fleet.storage_problem():
            return True
        return any(
            delivery.health.failures or delivery.queue.counts.lost > delivery.queue.announced
            for delivery in self._pipeline.sinks.deliveries
        )

    def _review_storage(self) -> None:
        if (in_kafka := self._fleet.storage_problem()) and in_kafka != self._logged_problem:
            logger.error("%s", in_kafka)
        self._logged_problem = in_kafka
        problem, now = self._store.problem or in_kafka, time.monotonic()
        if loss := self._store.loss:
            if self._state_loss_seen_at is None:
                self._state_loss_seen_at = now
                if not loss.is_restored:
                    self.report_lost_state(loss.message)
            is_recent = now - self._state_loss_seen_at < self._timings.restored_state_warning
            if loss.is_restored and is_recent:
                problem = problem or loss.message
        if problem:
            self._pipeline.agent_alerts.report(STORAGE_DOWN, _STATE, problem)
        else:
            self._pipeline.agent_alerts.recover(STORAGE_DOWN, _STATE)
