"""Raises `records_lost` for each sink, source or transform that loses records."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gpustream.records import RECORDS_LOST
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.self_checks.run_counts import RunCounts
from gpustream.runtime.source_set import SourceSet
from gpustream.storage.queue_set import QueueSet
from gpustream.timings import Timings
from gpustream.wording import counted, shorten


class _Skipped(NamedTuple):
    """These are the records that one source or transform has not dealt with."""

    component: str
    records: int
    message: str
    are_gone: bool = True
    """This is false if the records reached the sinks, but without what a transform adds."""


class _LossPeriod(NamedTuple):
    records: int
    last_loss: float


class RecordsLostCheck:
    """This keeps one alert for each component, with a running count, until the losses stop."""

    def __init__(
        self,
        pipeline: Pipeline,
        sources: SourceSet,
        queues: QueueSet,
        run_counts: RunCounts,
        timings: Timings,
    ) -> None:
        self._pipeline, self._sources, self._queues = pipeline, sources, queues
        self._run_counts, self._timings = run_counts, timings
        self._last_totals: dict[tuple[str, bool], int] = {}
        self._skipped_in_run: Counter[str] = Counter()
        """This counts what each source or transform has skipped in this run, across reloads."""
        self._periods: dict[str, _LossPeriod] = {}
        self._orphans_since: dict[str, float] = {}

    def review(self) -> None:
        """Report the losses since the last call, and resolve the alerts that have gone quiet."""
        alerts, now = self._pipeline.agent_alerts, time.monotonic()
        for name, queue in self._queues.by_name.items():
            if (count := queue.counts.lost - queue.announced) > 0:
                queue.announced += count
                self.report(name, count, f"the sink {name} has lost {{}}: {self._explain(name)}")
        for skipped in self._take_new_skips():
            self.report(skipped.component, skipped.records, skipped.message)
        self._review_orphans(now)
        for alert in alerts.alerts():
            if alert.tags["rule"] != RECORDS_LOST:
                continue
            # An earlier run may have raised the alert. Its quiet time then starts now.
            restored = _LossPeriod(int(alert.values.get("count", 0)), now)
            period = self._periods.setdefault(alert.tags["id"], restored)
            if now - period.last_loss > self._timings.records_lost_quiet:
                alerts.resolve(
                    RECORDS_LOST, alert.tags["id"], "quiet", "nothing more has been lost"
                )

    def report(self, component: str, count: int, message: str) -> None:
        """Raise or prolong the alert. The first `{}` in `message` stands for the count so far."""
        alerts, period = self._pipeline.agent_alerts, self._periods.get(component)
        if firing := alerts.firing(RECORDS_LOST, component):
            count += int(firing.values.get("count", 0))
        elif period and alerts.is_reported(RECORDS_LOST, component):
            count += period.records
        self._periods[component] = _LossPeriod(count, time.monotonic())
        text = message.replace("{}", counted(count, "record"), 1) if count else message
        alerts.report(RECORDS_LOST, component, text, count=count)
        self._pipeline.note_unrecorded_change()

    def losses_of_run(self) -> list[str]:
        """Describe each component that lost records in this run, or left them unwritten."""
        self._take_new_skips()
        skips = self._skipped_in_run.items()
        losses = [f"{name} skipped {counted(count, 'record')}" for name, count in skips if count]
        for sink in self._pipeline.sinks.running:
            if not sink.delivery or sink.delivery not in self._pipeline.sinks.deliveries:
                continue
            count, queue = self._run_counts.of(sink.name).lost, sink.delivery.queue
            if not self._pipeline.config.policy.rereads_input:
                # A server gets its backlog at the next start, but whoever ran this expects a
                # file to be complete now.
                count += queue.counts.queued if sink.is_local else queue.count_in_memory_only()
            if count:
                losses.append(f"the sink {sink.name} did not get {counted(count, 'record')}")
        return losses

    def _review_orphans(self, now: float) -> None:
        """Report, once in a run, each backlog whose sink has been gone for a while."""
        orphans = self._queues.orphans()
        self._orphans_since = {name: self._orphans_since.get(name, now) for name in orphans}
        for name, since in self._orphans_since.items():
            if now - since >= self._timings.sink_down_after:
                self._orphans_since[name] = math.inf
                message = self._pipeline.sinks.describe_orphan(name, orphans[name])
                self.report(name, orphans[name].counts.queued, message)

    def _explain(self, name: str) -> str:
        """Say why a sink's records were lost, and what can be done."""
        counts, causes = self._run_counts.of(name), []
        sink = next((each for each in self._pipeline.sinks.running if each.name == name), None)
        if self._queues.by_name[name].limit_reached:
            if why := sink and sink.problem():
                causes.append(f"its queue is full, as it is failing ({shorten(why, 300)})")
            else:
                causes.append(
                    "its queue is full, as it cannot keep up; see `buffer` in its options"
                )
        if counts.damaged:
            causes.append("its spool was damaged; check the disk")
        if counts.rejected and sink and sink.delivery:
            dead_letters, health = sink.delivery.dead_letters, sink.delivery.health
            kept = f"; they are in {dead_letters.path}, for `replay`" if dead_letters else ""
            if counts.deleted:
                kept += f", except {counts.deleted:,} that did not fit"
            if alert := health.last_lost_alert:
                said = shorten(str(alert.values.get("message", "")), 200)
                kept += f"; one was the alert {said!r} on {alert.tags['id']}"
            causes.append(f"they were rejected ({shorten(health.last_rejection, 300)}){kept}")
        return "; ".join(causes) or "they were lost as the agent stopped, or while it was down"

    def _take_new_skips(self) -> list[_Skipped]:
        """Return what the sources and transforms have skipped since the last call."""
        new = []
        for total in self._total_skips():
            key = total.component, total.are_gone
            known, self._last_totals[key] = self._last_totals.get(key, 0), total.records
            # A total starts again when a reload replaces its component.
            if count := total.records - known if total.records >= known else total.records:
                new.append(total._replace(records=count))
                if total.are_gone:
                    self._skipped_in_run[total.component] += count
        return new

    def _total_skips(self) -> Iterator[_Skipped]:
        for source in self._sources.running:
            message = f"the source {source.name} has skipped {{}}; the log says why"
            yield _Skipped(f"source/{source.name}", source.skipped(), message)
        for _, key, left_out, bypassed, _ in self._pipeline.transform_errors():
            # Behind Kafka, the late samples may be repeats that an agent has sent again.
            if not self._pipeline.config.policy.rereads_input:
                yield _Skipped(key, left_out, f"{key} has left out {{}}; the log says why")
            message = f"{key} has failed on {{}}, which went on unchanged; the log says why"
            yield _Skipped(key, bypassed, message, are_gone=False)
