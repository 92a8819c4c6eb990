"""The present, as a view sees it: the latest values, and the alerts that are firing."""

import time
from collections.abc import Collection

from gpustream.fields.internal import CYCLE_FIELDS
from gpustream.records import Record, Series, Value
from gpustream.sinks.sampling_health import SLACK_SECONDS, SamplingHealth

_SWEEP_SECONDS = 60.0

_Seen = tuple[Value, float, float]
"""A value, when it came, and the usual time between two; 0 until there have been two."""


class CurrentState:
    def __init__(
        self,
        stale_after: float | None,
        intervals: dict[str, float] | None = None,
        pulse: SamplingHealth | None = None,
    ) -> None:
        """A value goes when it has missed two updates, or is `stale_after` old.

        A field that is not in `intervals` is taken to be as slow as any that is.
        """
        self._intervals, self._pulse = intervals or {}, pulse or SamplingHealth()
        self._slowest = max(self._intervals.values(), default=0.0)
        self.version = 0
        """It grows with every change, but for the passing of time."""
        self._stale_after = stale_after or max(60.0, 3 * self._slowest)
        self._limits = {
            name: min(2 * interval + SLACK_SECONDS, self._stale_after)
            for name, interval in self._intervals.items()
        }
        """Up to these ages a value is sure to be fresh, which spares a scrape most of its work."""
        self._series: dict[Series, tuple[Record, dict[str, _Seen]]] = {}
        self._alerts: dict[Value, Record] = {}
        self._jobs: dict[Series, Record] = {}
        self._released_us: dict[str, int] = {}
        """By host. A sample can still be on its way when the GPUs are let go."""
        self._swept = time.monotonic()

    def samples(self) -> list[Record]:
        """One per series, with the latest value of each field that is not stale."""
        now = self._swept = time.monotonic()
        samples, longest = [], self._stale_after
        limits, usual = self._limits, min(2 * self._slowest + SLACK_SECONDS, longest)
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
        """The firing record of each alert that has not resolved."""
        return list(self._alerts.values())

    def jobs(self) -> list[Record]:
        """The latest record of each job that runs."""
        return list(self._jobs.values())

    def stall(self) -> str | None:
        """Why sampling counts as stalled, if it does."""
        return self._pulse.stall()

    def inherit(self, old: "CurrentState") -> None:
        """Called by the pipeline, so that a reload leaves no gap."""
        self._series, self._jobs = old._series, old._jobs

    def forget(self, hosts: Collection[str], alert_ids: Collection[Value]) -> None:
        """Called by the pipeline, when another copy takes them."""
        self.version += 1
        self._series = {s: one for s, one in self._series.items() if s[0] not in hosts}
        self._jobs = {s: one for s, one in self._jobs.items() if s[0] not in hosts}
        self._alerts = {key: one for key, one in self._alerts.items() if key not in alert_ids}

    def refresh(self, alerts: list[Record]) -> None:
        """Called by the pipeline."""
        for alert in alerts:
            if own := self._alerts.get(alert_id := alert.values["alert_id"]):
                figures = {k: v for k, v in alert.values.items() if k in ("count", "value")}
                self._alerts[alert_id] = own.with_values(own.values | figures)

    def update(self, records: list[Record]) -> None:
        """Called by the pipeline."""
        now = time.monotonic()
        self.version += bool(records)
        for record in records:
            values = record.values
            if record.kind == "sample":
                if record.time_us > self._released_us.get(record.tags["host"], -1):
                    self._note(record, now)
            elif record.kind == "alert" and "alert_id" in values:
                if values.get("state") == "firing":
                    self._alerts[values["alert_id"]] = record
                else:
                    self._alerts.pop(values["alert_id"], None)
            elif record.kind == "job":
                self._note_job(record)
            elif record.tags.get("event") == "release":
                host, known = record.tags["host"], self._series.items()
                self._series = {s: one for s, one in known if s[0] != host or s[1] == "component"}
                self._released_us[host] = record.time_us
            elif record.tags.get("event") in ("resume", "clock_step"):
                self._released_us.pop(record.tags["host"], None)
        if now - self._swept > _SWEEP_SECONDS:  # though nobody looks
            self.samples()

    def _is_fresh(self, name: str, age: float, gap: float) -> bool:
        # A poll out of turn, as at a reload, makes a gap that says nothing of the next one.
        interval = max(gap, self._intervals.get(name, self._slowest))
        return age <= self._stale_after and (not interval or age <= 2 * interval + SLACK_SECONDS)

    def _note_job(self, job: Record) -> None:
        known = self._jobs.get(job.series, job)
        if job.values.get("state") == "running":
            self._jobs[job.series] = job
        elif known.values.get("start_us") == job.values.get("start_us"):  # else it was requeued
            self._jobs.pop(job.series, None)

    def _note(self, sample: Record, now: float) -> None:
        known = self._series.get(series := sample.series)
        fields = known[1] if known else {}
        if sample.values.get("cyclic") != 1 and "cycle_peak" in sample.values:  # a new verdict
            fields = {name: seen for name, seen in fields.items() if name not in CYCLE_FIELDS}
        if sample.values.get("up") == 0:
            fields = {name: seen for name, seen in fields.items() if name == "up"}
        for name, value in sample.values.items():
            _, then, gap = fields.get(name) or (value, now, 0.0)
            # It shrinks slowly, as two watches of one field make gaps of every length.
            fields[name] = value, now, max(now - then, 0.9 * gap)
        self._series[series] = sample, fields
