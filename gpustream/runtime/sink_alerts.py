"""Raises `sink_down` for a sink that fails, and `records_lost` for each part that loses records."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpustream.records import RECORDS_LOST, SINK_DOWN, STORAGE_DOWN, Severity
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.running_sink import RunningSink
from gpustream.runtime.source_set import SourceSet
from gpustream.storage.queue import Counts, Queue
from gpustream.storage.store import Store
from gpustream.wording import counted, shorten

SINK_DOWN_SECONDS = 60.0
RELAPSE_SECONDS = 600.0
"""A `sink_down` that fires again within this long ends only once the sink has worked as long."""
QUIET_SECONDS = 900.0
"""`records_lost` ends when nothing more has been lost for this long."""
# `storage_down` fires for this long after a restore from the backup. It is brief, so that a healthy
# node is not left drained.
_RESTORED_SECONDS = 3.0
# A review each second would be a fortieth of what a healthy node's agent costs.
_TICKS_A_REVIEW = 5


class Loss(NamedTuple):
    component: str
    records: int
    cause: str
    is_gone: bool = True
    """False if the records have reached the sinks, but without what a transform adds."""


@dataclass
class _LossPeriod:
    count: int
    last_loss: float


class SinkAlerts:
    def __init__(self, flow: Pipeline, store: Store, inlets: SourceSet) -> None:
        self._flow, self._store, self._inlets = flow, store, inlets
        self._announced: dict[tuple[str, bool], int] = {}
        self._skipped: Counter[str] = Counter()
        """This counts the records that each source or transform has skipped in this run, across
        reloads."""
        self._periods: dict[str, _LossPeriod] = {}
        self._orphans_since: dict[str, float] = {}
        self._failed_at: dict[str, float] = {}
        self._recovered_at: dict[str, float] = {}
        self._relapses: dict[str, bool] = {}
        self._loss_seen_at: float | None = None
        self._ticks = 0
        self._before: dict[str, Counts] = {}

    def note_abandoned_state(self, message: str) -> None:
        self._announce("state", 0, message)

    def begin(self) -> None:
        self._before = {n: Counts(**vars(q.counts)) for n, q in self._store.queues.by_name.items()}

    def counts_of_this_run(self, name: str) -> Counts:
        now, before = self._store.queues.by_name[name].counts, self._before.get(name, Counts())
        own = Counts(**{key: count - getattr(before, key) for key, count in vars(now).items()})
        own.received, own.queued = own.received + before.queued, now.queued
        return own

    def tick(self) -> None:
        """Review at once if anything is known to be amiss, and otherwise at every fifth tick."""
        self._ticks += 1
        is_amiss: object = (
            self._store.problem or self._store.loss or self._flow.troubles.is_any_pending
        )
        for delivery in self._flow.outlets.deliveries:
            queue = delivery.queue
            is_amiss = is_amiss or delivery.health.failures or queue.counts.lost > queue.announced
        if is_amiss or self._ticks % _TICKS_A_REVIEW == 1:
            self.review()

    def review(self) -> None:
        """Bring the alerts up to date."""
        self._review_storage()
        # A recording's alerts are of its own time and hosts. Its losses show in the exit status.
        if any(source.live or source.is_partitioned for source in self._flow.pipeline.sources):
            for route in self._flow.outlets.routes:
                self._review_sink(route)
            self._review_losses()

    def loss_messages(self) -> list[str]:
        """Return a message for each component that lost records or left them unwritten in this
        run."""
        self._new_skips()
        found = [f"{name} skipped {counted(n, 'record')}" for name, n in self._skipped.items() if n]
        for route in self._flow.outlets.routes:
            if route.delivery not in self._flow.outlets.deliveries or not route.delivery:
                continue
            queue, own = route.delivery.queue, self.counts_of_this_run(route.name)
            # A server gets its backlog at the next start, but whoever ran this wants the file now.
            unsent = queue.counts.queued if route.is_local else queue.count_in_memory_only()
            is_kept_in_kafka = self._flow.pipeline.is_fleet
            if count := own.lost + (0 if is_kept_in_kafka else unsent):
                found.append(f"the sink {route.name} did not get {counted(count, 'record')}")
        return found

    def _review_storage(self) -> None:
        problem, now = self._store.problem, time.monotonic()
        if loss := self._store.loss:
            if self._loss_seen_at is None:
                self._loss_seen_at = now
                if not loss.is_restored:
                    self._announce("state", 0, loss.message)
            if loss.is_restored and now - self._loss_seen_at < _RESTORED_SECONDS:
                problem = problem or loss.message
        self._flow.troubles.report(STORAGE_DOWN, "state", problem)

    def _review_sink(self, route: RunningSink) -> None:
        troubles, name, now = self._flow.troubles, route.name, time.monotonic()
        if route.delivery:
            route.delivery.health.look_at_backlog()
        is_firing = troubles.firing(SINK_DOWN, name) is not None
        if problem := route.problem():
            if not is_firing:
                ended_at = self._recovered_at.get(name, -math.inf)
                self._relapses[name] = now - ended_at < RELAPSE_SECONDS
            self._failed_at[name] = now
            queued = route.delivery.queue.counts.queued if route.delivery else 0
            waiting = f" ({counted(queued, 'record')} queued)" if queued else ""
            state = "keeps failing and recovering" if self._relapses.get(name) else "is failing"
            message = f"the sink {name} {state}: {shorten(problem, 400)}{waiting}"
            # While a pager is down, no fault would wake anybody, so another must.
            is_pager = route.sink.kinds() == ("alert",) and not route.is_local
            severity: Severity = "critical" if is_pager else "warning"
            troubles.report(SINK_DOWN, name, message, severity, SINK_DOWN_SECONDS)
            return
        is_held = self._relapses.get(name) and now - self._failed_at[name] < RELAPSE_SECONDS
        # Unless it has worked, each restart would resolve the alert of a sink that is down.
        if is_firing and route.has_worked() and not is_held:
            self._recovered_at[name] = now
            troubles.report(SINK_DOWN, name, None)
        troubles.stop_waiting(SINK_DOWN, name)

    def _review_losses(self) -> None:
        troubles, now = self._flow.troubles, time.monotonic()
        for name, queue in self._store.queues.by_name.items():
            if (count := queue.counts.lost - queue.announced) > 0:
                queue.announced += count
                self._announce(name, count, f"the sink {name} has lost {{}}: {self._cause(name)}")
        for loss in self._new_skips():
            self._announce(loss.component, loss.records, loss.cause)
        self._review_orphans(self._store.queues.orphans(), now)
        for alert in troubles.alerts():
            if alert.tags["rule"] == RECORDS_LOST:  # which an earlier run may have raised
                first = _LossPeriod(int(alert.values.get("count", 0)), now)
                if (
                    now - self._periods.setdefault(alert.tags["id"], first).last_loss
                    > QUIET_SECONDS
                ):
                    how = "nothing more has been lost"
                    troubles.end(RECORDS_LOST, alert.tags["id"], "quiet", how)

    def _review_orphans(self, orphans: dict[str, Queue], now: float) -> None:
        self._orphans_since = {name: self._orphans_since.get(name, now) for name in orphans}
        for name, since in self._orphans_since.items():
            if now - since >= SINK_DOWN_SECONDS:
                self._orphans_since[name] = float("inf")  # once a run is enough
                message = self._flow.outlets.describe_orphan(name, orphans[name])
                self._announce(name, orphans[name].counts.queued, message)

    def _announce(self, component: str, count: int, message: str) -> None:
        """Raise or prolong the alert. The first `{}` in `message` stands for the count so far."""
        troubles = self._flow.troubles
        firing = troubles.firing(RECORDS_LOST, component)
        period = self._periods.get(component)
        if firing:
            count += int(firing.values.get("count", 0))
        elif period and troubles.is_waiting(RECORDS_LOST, component):
            count += period.count
        self._periods[component] = _LossPeriod(count, time.monotonic())
        text = message.replace("{}", counted(count, "record"), 1) if count else message
        troubles.report(RECORDS_LOST, component, text, count=count)
        self._flow.note_unrecorded_change()

    def _cause(self, name: str) -> str:
        """Say why a sink's records were lost, and what can be done."""
        own, causes = self.counts_of_this_run(name), []
        route = next((one for one in self._flow.outlets.routes if one.name == name), None)
        queue = self._store.queues.by_name[name]
        if queue.limit_reached:
            why = route and route.problem()
            causes.append(
                f"its queue is full, as it is failing ({shorten(why, 300)})"
                if why
                else "its queue is full, as it cannot keep up; see `buffer` in its options"
            )
        if own.damaged:
            causes.append("its spool was damaged; check the disk")
        if own.rejected and route and route.delivery:
            letters, why = route.delivery.letters, route.delivery.health.last_rejection
            kept = f"; they are in {letters.path}, for `replay`" if letters else ""
            if own.deleted:
                kept += f", except {own.deleted:,} that did not fit"
            if alert := route.delivery.health.last_lost_alert:
                said = shorten(str(alert.values.get("message", "")), 200)
                kept += f"; one was the alert {said!r} on {alert.tags['id']}"
            causes.append(f"they were rejected ({shorten(why, 300)}){kept}")
        return "; ".join(causes) or "they were lost as the agent stopped, or while it was down"

    def _new_skips(self) -> list[Loss]:
        """Return what the sources and transforms have skipped since the last call."""
        news = []
        for loss in self._skips():
            key, total = (loss.component, loss.is_gone), loss.records
            known, self._announced[key] = self._announced.get(key, 0), total
            # A count starts again when its component does.
            if count := total - known if total >= known else total:
                news.append(loss._replace(records=count))
                self._skipped[loss.component] += count * loss.is_gone
        return news

    def _skips(self) -> Iterator[Loss]:
        for intake in self._inlets.intakes:
            cause = f"the source {intake.name} has skipped {{}}; the log says why"
            yield Loss(f"source/{intake.name}", intake.skipped(), cause)
        for _, key, left_out, bypassed, _ in self._flow.transform_errors():
            # Behind Kafka, the late samples may be repeats that an agent has sent again.
            if not self._flow.pipeline.is_fleet:
                yield Loss(key, left_out, f"{key} has left out {{}}; the log says why")
            cause = f"{key} has failed on {{}}, which went on unchanged; the log says why"
            yield Loss(key, bypassed, cause, is_gone=False)
