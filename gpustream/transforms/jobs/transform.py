"""Feeds samples and events to the job accounting, and emits what comes of it.

`gpustream.jobs` does the arithmetic, `lifecycle` starts and ends the jobs, and `alerts` raises
their alerts.
"""

import logging
from typing import Any

import msgspec

from gpustream import events
from gpustream.component import Check
from gpustream.errors import describe
from gpustream.jobs.accounting import JobReport
from gpustream.records import SLICES, Record, Series, is_firing, job_tags_in
from gpustream.transforms.capabilities import DurableTotals, RuleTransform
from gpustream.transforms.jobs.alerts import JobAlerts
from gpustream.transforms.jobs.lifecycle import JobLifecycle, is_shown
from gpustream.transforms.jobs.options import JobsOptions
from gpustream.transforms.jobs.stalls import Stalls

logger = logging.getLogger(__name__)

_MOST_JOBS_IN_A_TAG = 8
_TIDY_US = 10_000_000
# A job's figures need one field of each group.
_NEEDED_FIELDS = (("gpu_util_percent",), ("energy_joules", "power_watts"), ("memory_used_bytes",))


class Jobs(RuleTransform, DurableTotals):
    """This adds `job` records to the stream, and tags each fault with the job that it hit."""

    options: JobsOptions
    stored_as = "Jobs"
    watches_health = False

    def __init__(self, options: JobsOptions) -> None:
        super().__init__(options)
        self._alerts = JobAlerts(options)
        self.rule_engine = self._alerts.engine
        self._stalls = Stalls(self.rule_engine, options)
        self._lifecycle = JobLifecycle(options, self._alerts)
        self.accounting = self._lifecycle.accounting
        self._history, self._saved = self._lifecycle.history, self._lifecycle.saved
        self._tidied: dict[str, int] = {}
        self._jobs_of_batch: dict[tuple[Series, int], list[dict[str, str]]] | None = None
        """A job can end within a batch, before a later transform sees its samples."""

    def check(self, check: Check) -> None:
        check.refuse_in_a_fleet("their job records pass through here")
        for rule in self.rule_engine.rules:
            check.claim(("rule", rule.name), f"an earlier rule is called {rule.name!r}", "type")
        check.claim("jobs", "there is a `jobs` transform before this one", "type")
        if check.is_aggregated:
            check.error("put `jobs` before `aggregate`, whose samples come too late for it", "type")
        if (fields := check.fields) is None:
            return
        if lacking := [names[0] for names in _NEEDED_FIELDS if fields.isdisjoint(names)]:
            check.warn(f"jobs will lack figures, as no source watches {', '.join(lacking)}", "type")

    def process(self, records: list[Record]) -> list[Record]:
        of_batch = self._jobs_of_batch = None if self._jobs_of_batch is None else {}
        for record in records:
            if record.kind == "sample":
                self._on_sample(record)
                if of_batch is not None:
                    of_batch[record.series, record.time_us] = self.jobs_of(record)
            elif record.kind == "event":
                self._on_event(record)
            elif not self._is_recomputed(record):
                self.rule_engine.add(record)
        return self._take_output()

    def remember_jobs_of_samples(self) -> None:
        self._jobs_of_batch = {}

    def jobs_of(self, record: Record) -> list[dict[str, str]]:
        known = (self._jobs_of_batch or {}).get((record.series, record.time_us))
        if known is not None or not (accounting := self.accounting.get(record.tags["host"])):
            return known or []
        jobs = {job.id: job for job, _ in accounting.holders(record)}
        return [job_tags_in(job.tags) for job in jobs.values()]

    def add_tags(self, records: list[Record]) -> list[Record]:
        return [
            self.with_job_tags(record) if record.kind == "alert" and is_firing(record) else record
            for record in records
        ]

    def advance(self, time_us: int, host: str) -> list[Record]:
        if accounting := self.accounting.get(host):
            self._saved.discard_snapshot()
            self._lifecycle.report_due(accounting, host, time_us)
            for job in list(accounting.saved.jobs):
                self._lifecycle.follow_up(accounting, job, time_us)
            if time_us // _TIDY_US != self._tidied.get(host):
                self._tidied[host] = time_us // _TIDY_US
                accounting.forget_stale(time_us)
                accounting.processes.forget_stale(time_us)
        self.rule_engine.advance(time_us, host)
        return self._take_output()

    def finish(self) -> list[Record]:
        for job in (job for accounting in self.accounting.values() for job in accounting.stopped):
            job.resumable_us = None  # No later run will see another step of it.
        return self.suspend(0)

    def suspend(self, time_us: int) -> list[Record]:
        self._saved.discard_snapshot()
        for accounting in self.accounting.values():
            for job in list(accounting.saved.jobs):
                if job.stop_us is not None and not job.resumable_us:
                    self._lifecycle.close(accounting, job)
                elif accounting.reached_us(job) > job.reported_us:
                    self._lifecycle.report(accounting, job, accounting.reached_us(job))
        return self._take_output()

    def end_all_totals(self) -> list[Record]:
        for accounting in self.accounting.values():
            self._lifecycle.stop_all(accounting, "removed", accounting.saved.jobs)
        return self._take_output()

    def reports(self, time_us: int, job_id: str | None = None) -> list[JobReport]:
        """Return a report for each job, or each of this id: ended ones first, oldest first."""
        found = list(self._history.reports(job_id))
        for accounting in self.accounting.values():
            jobs = accounting.saved.jobs if job_id is None else accounting.open_jobs(job_id)
            found += accounting.reports([job for job in jobs if is_shown(job)], time_us)
        return found

    def running(self, time_us: int) -> list[Record]:
        """Return a record for each running job, with its totals up to this time."""
        return [
            report.job
            for accounting in self.accounting.values()
            for report in accounting.reports(
                list(filter(is_shown, accounting.running.values())), time_us
            )
        ]

    def must_save_each_second(self) -> bool:
        return any(accounting.saved.jobs for accounting in self.accounting.values())

    def snapshot(self) -> Any:
        return self._saved.snapshot()

    def restore(self, snapshot: Any) -> None:
        self._saved.restore(snapshot["jobs"])
        self._alerts.restore(snapshot)

    def archive(self) -> dict[str, msgspec.Raw]:
        return self._history.slots() | self._saved.slots()

    def restore_archive(self, items: list[Any]) -> None:
        self._history.restore(self._saved.restore_slots(items))
        for accounting in self.accounting.values():  # The rules' state can predate a job's stop.
            for job in (job for job in accounting.stopped if job.id not in accounting.running):
                self._alerts.resolve_for(job, job.stop_us or 0)

    def _take_output(self) -> list[Record]:
        output = self.rule_engine.take_output()
        if any(record.kind == "alert" for record in output):
            self._saved.discard_snapshot()  # The rules' state is saved together with the jobs.
        return output

    def _is_recomputed(self, record: Record) -> bool:
        """Return whether this is a replayed `job` record that the transform will emit again
        itself."""
        if record.kind != "job":
            return False
        host, job_id = record.tags["host"], record.tags["id"]
        is_open = bool(self.accounting[host].open_jobs(job_id))
        return is_open or self._history.end_us(host, job_id) >= int(
            record.values.get("start_us", 0)
        )

    def _on_sample(self, sample: Record) -> None:
        host, entity, device = sample.series
        accounting, now = self.accounting[host], sample.time_us
        if entity == "process":
            if job_id := accounting.aliases.get(sample.tags.get("job_id", "")):
                sample = msgspec.structs.replace(sample, tags=sample.tags | {"job_id": job_id})
            accounting.processes.note(sample)
        elif entity == "port":
            accounting.network.note(sample)
        elif entity == "gpu" or entity in SLICES:
            self._saved.discard_snapshot()
            self._lifecycle.report_due(accounting, host, now - 1)
            accounting.read(sample)
            for job in accounting.saved.jobs:
                if job.stop_us is None and job.holdings and job.holdings[-1].id == device:
                    self._alerts.evaluate_idleness(job, now)
                    self._stalls.evaluate(job, now)
                elif accounting.is_complete(job):
                    self._lifecycle.close(accounting, job)
        self.rule_engine.pass_on(self.with_job_tags(sample) if self.options.tag_samples else sample)

    def _on_event(self, event: Record) -> None:
        name, accounting = event.tags.get("event"), self.accounting[host := event.tags["host"]]
        self.rule_engine.add(event := self.with_job_tags(event))
        if name not in (events.JOB_START, events.JOB_STOP):
            self._saved.discard_snapshot()
        if name == events.JOB_START:
            self._lifecycle.on_start(accounting, event)
        elif name == events.JOB_STOP:
            self._lifecycle.on_stop(accounting, event)
        elif name == "xid":
            count = given if isinstance(given := event.values.get("count"), int) else 1
            hit = {job.id: holding for job, holding in accounting.holders(event)}
            for holding in hit.values():
                holding.xids = (holding.xids or 0) + count
            if len(hit) == 1:
                self._alerts.evaluate_xid(event)
        elif name == events.BOOT:
            # A new boot id is proof, whatever the clock says. A log's banner may be an old one.
            since_us, is_proof = (
                event.values.get("since_us", event.time_us),
                "boot_id" in event.values,
            )
            older = [
                job for job in accounting.saved.jobs if is_proof or job.since_us < int(since_us)
            ]
            self._lifecycle.stop_all(accounting, "reboot", older)
            if is_proof:  # The counters have restarted, and indexes may have changed.
                accounting.saved.meters.clear()
                accounting.rebuild_indexes()
        elif name == events.RESTART:
            accounting.breaks.append(int(event.values.get("since_us", event.time_us)))
        elif name == events.RELEASE:
            for meter in accounting.saved.meters.values():
                meter.interrupt()
        elif step_us := events.clock_step_of(event):
            self._lifecycle.shift(host, step_us)

    def with_job_tags(self, record: Record) -> Record:
        """Return the record with the tags of the job that held its device at its time.

        If several jobs shared the device, it gets only their ids, in `job_ids`.
        """
        tags, accounting = record.tags, self.accounting.get(record.tags["host"])
        if not accounting or "job_id" in tags or "job_ids" in tags:
            return record
        jobs = {job.id: job for job, _ in accounting.holders(record)}
        if tags["entity"] == "process" and len(jobs) != 1:
            return record
        if len(jobs) > 1:
            return record.with_tags({"job_ids": ",".join(sorted(jobs)[:_MOST_JOBS_IN_A_TAG])})
        for job in jobs.values():
            return record.with_tags(job_tags_in(job.tags))
        return record


def final_records(state: dict[str, Any], key: str) -> list[Record]:
    """Return the `ended` records of the jobs stored under `key`, whose transform has gone."""
    if state[key]["type"] != Jobs.stored_as:
        return []
    jobs = Jobs(JobsOptions())
    try:
        jobs.restore(state[key]["state"])
        jobs.restore_archive([item for name, item in state.items() if name.startswith(f"{key}#")])
    except (KeyError, TypeError, ValueError) as error:
        logger.error("the stored jobs cannot be ended: %s", describe(error))
        return []
    # Its alerts are resolved elsewhere, as those of any rule that has gone.
    return [record for record in jobs.end_all_totals() if record.kind == "job"]
