"""Keeps the present state that a view serves: the latest values, firing alerts and running jobs."""

import time
from collections.abc import Callable, Collection

from gpustream import events
from gpustream.fields.internal import CYCLE_FIELDS
from gpustream.records import Record, Series, Value, is_firing
from gpustream.sinks.sampling_health import SLACK_SECONDS, SamplingHealth

_SWEEP_SECONDS = 60.0

_LatestValue = tuple[Value, float, float]
"""This is a value, the time at which it came, and the usual gap between two updates. The gap is 0
until there have been two."""


class CurrentState:
    """The pipeline keeps one of these up to date for each view.

    A view reads it with `samples`, `alerts`, `jobs`, `stall` and `blind_spots`. The other methods
    are for the pipeline.
    """

    def __init__(
        self,
        stale_after: float | None,
        intervals: dict[str, float] | None = None,
        sampling: SamplingHealth | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        """A value is dropped when it has missed two updates, or is `stale_after` seconds old.

        `intervals` gives the seconds between updates of each field. A field that is not in it is
        taken to be as slow as the slowest that is. `clock` replaces the monotonic clock.
        """
        self._clock = clock or (lambda: time.monotonic())
        self._intervals, self._sampling = intervals or {}, sampling or SamplingHealth()
        self._slowest = max(self._intervals.values(), default=0.0)
        self.is_silenced: Callable[[Record], bool] = lambda alert: False
        """The pipeline sets this, to say whether a silence covers a firing alert."""
        self.version = 0
        """This grows with every batch, so that a view can cache its output. It does not grow when a
        value merely goes stale."""
        self._stale_after = stale_after or max(60.0, 3 * self._slowest)
        self._fresh_ages = {
            name: min(2 * interval + SLACK_SECONDS, self._stale_after)
            for name, interval in self._intervals.items()
        }
        """A field's value is certainly fresh up to this age, which spares a scrape most of its
        work."""
        self._series: dict[Series, tuple[Record, dict[str, _LatestValue]]] = {}
        self._alerts: dict[Value, Record] = {}
        self._jobs: dict[Series, Record] = {}
        self._released_us: dict[str, int] = {}
        """This holds when each host's GPUs were released. A sample from before that can still
        arrive, and is ignored."""
        self._swept = self._clock()

    def samples(self) -> list[Record]:
        """Return one sample for each series, with the latest value of each field that is not stale.

        The parts of a GPU that is down, such as its MIG instances, are left out.
        """
        now = self._swept = self._clock()
        samples, longest = [], self._stale_after
        limits, usual = self._fresh_ages, min(2 * self._slowest + SLACK_SECONDS, longest)
        for series, (newest, fields) in list(self._series.items()):
            values = {
                name: value
                for name, (value, seen, gap) in fields.items()
                if now - seen <= limits.get(name, usual) or self._is_fresh(name, now - seen, gap)
            }
            if values:
                samples.append(newest.with_values(values))
            elif all(now - seen > longest for _, seen, _ in fields.values()):
                del self._series[series]
        down = {(s.tags["host"], s.tags["id"]) for s in samples if s.values.get("up") == 0}
        return [s for s in samples if (s.tags["host"], s.tags.get("parent")) not in down]

    def alerts(self) -> list[Record]:
        """Return the firing record of each alert that has not resolved."""
        return list(self._alerts.values())

    def jobs(self) -> list[Record]:
        """Return the latest record of each running job."""
        return list(self._jobs.values())

    def stall(self) -> str | None:
        """Return why sampling has stalled, or None if it has not."""
        return self._sampling.stall()

    def blind_spots(self) -> list[str]:
        """Return why a fault could be going unnoticed, as `gpustream alerts --check` would."""
        return self._sampling.blind_spots()

    def inherit(self, old: "CurrentState") -> None:
        """Take over the values and jobs from before a reload, so that the reload leaves no gap."""
        self._series, self._jobs = old._series, old._jobs

    def forget(self, hosts: Collection[str], alert_ids: Collection[Value]) -> None:
        """Drop these hosts and alerts, which have expired or now belong to another consumer."""
        self.version += 1
        self._series = {s: entry for s, entry in self._series.items() if s[0] not in hosts}
        self._jobs = {s: entry for s, entry in self._jobs.items() if s[0] not in hosts}
        self._alerts = {key: entry for key, entry in self._alerts.items() if key not in alert_ids}

    def refresh(self, alerts: list[Record]) -> None:
        """Update the `count` and `value` of firing alerts, which can change without a new
        record."""
        for alert in alerts:
            if known := self._alerts.get(alert_id := alert.values["alert_id"]):
                figures = {
                    name: value
                    for name, value in alert.values.items()
                    if name in ("count", "value")
                }
                self._alerts[alert_id] = known.with_values(known.values | figures)

    def update(self, records: list[Record]) -> None:
        """Apply a batch of the view's records."""
        now = self._clock()
        if records:
            self.version += 1
        for record in records:
            values = record.values
            if record.kind == "sample":
                if record.time_us > self._released_us.get(record.tags["host"], -1):
                    self._note_sample(record, now)
            elif record.kind == "alert" and "alert_id" in values:
                if is_firing(record):
                    self._alerts[values["alert_id"]] = record
                else:
                    self._alerts.pop(values["alert_id"], None)
            elif record.kind == "job":
                self._note_job(record)
            elif record.tags.get("event") == events.RELEASE:
                self._note_release(record.tags["host"], record.time_us)
            elif record.tags.get("event") in (events.RESUME, events.CLOCK_STEP):
                self._released_us.pop(record.tags["host"], None)
        # `samples` drops stale series, which must happen even if the view never calls it.
        if now - self._swept > _SWEEP_SECONDS:
            self.samples()

    def _is_fresh(self, name: str, age: float, gap: float) -> bool:
        """Return whether a value of this age may be served, given the usual gap between updates."""
        # A poll out of turn, as at a reload, makes a gap that says nothing of the next one.
        interval = max(gap, self._intervals.get(name, self._slowest))
        return age <= self._stale_after and (not interval or age <= 2 * interval + SLACK_SECONDS)

    def _note_release(self, host: str, time_us: int) -> None:
        """Drop the values of a host whose GPUs were released, but keep the agent's own figures."""
        self._series = {
            series: entry
            for series, entry in self._series.items()
            if series[0] != host or series[1] == "component"
        }
        self._released_us[host] = time_us

    def _note_job(self, job: Record) -> None:
        """Keep the latest record of a running job, and drop that of one that has ended."""
        known = self._jobs.get(job.series, job)
        if job.values.get("state") == "running":
            self._jobs[job.series] = job
        # If the starts differ, the job was requeued, and this is the end of its earlier run.
        elif known.values.get("start_us") == job.values.get("start_us"):
            self._jobs.pop(job.series, None)

    def _note_sample(self, sample: Record, now: float) -> None:
        """Merge a sample into its series. One that says its GPU is down drops the older values."""
        known = self._series.get(series := sample.series)
        fields = known[1] if known else {}
        # The `cycle` transform now finds no cycle, so the figures of the last one no longer hold.
        if sample.values.get("cyclic") != 1 and "cycle_peak" in sample.values:
            fields = {name: seen for name, seen in fields.items() if name not in CYCLE_FIELDS}
        if sample.values.get("up") == 0:
            fields = {name: seen for name, seen in fields.items() if name == "up"}
        for name, value in sample.values.items():
            _, then, gap = fields.get(name) or (value, now, 0.0)
            # The usual gap shrinks slowly, as two watches of one field make gaps of every length.
            fields[name] = value, now, max(now - then, 0.9 * gap)
        self._series[series] = sample, fields
