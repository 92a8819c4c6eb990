"""The `jobs` transform: what each job has used, and whose job a fault has hit."""

import logging
from typing import Any

import msgspec

from gpustream.component import Check
from gpustream.errors import describe
from gpustream.jobs.accounting import JobReport
from gpustream.records import JOB_TAGS, SLICES, Record
from gpustream.transforms.base import AGGREGATED, DurableTotals
from gpustream.transforms.jobs.lifecycle import JobLifecycle, JobsOptions, is_shown

logger = logging.getLogger(__name__)

_MOST_NAMED = 8
_TIDY_US = 10_000_000
_NEEDED = (("gpu_util_percent",), ("energy_joules", "power_watts"), ("memory_used_bytes",))


class Jobs(JobLifecycle, DurableTotals):
    options: JobsOptions
    stored_as = "Jobs"

    def __init__(self, options: JobsOptions) -> None:
        super().__init__(options)
        self._tidied: dict[str, int] = {}

    def check(self, check: Check) -> None:
        super().check(check)
        check.claim("jobs", "there is a `jobs` transform before this one", "type")
        if AGGREGATED in check.claimed:
            check.error("put `jobs` before `aggregate`, whose samples come too late for it", "type")
        fields = check.fields
        if fields is not None and (lacking := [n[0] for n in _NEEDED if fields.isdisjoint(n)]):
            check.warn(f"jobs will lack figures, as no source watches {', '.join(lacking)}", "type")

    def label(self, records: list[Record]) -> list[Record]:
        return [
            self._named(r) if r.kind == "alert" and r.values.get("state") == "firing" else r
            for r in records
        ]

    def advance(self, time_us: int, host: str) -> list[Record]:
        if accounting := self.accounting.get(host):
            self._saved.outdate()
            self._report_due(accounting, host, time_us)
            for job in list(accounting.pages.jobs):
                self._follow_up(accounting, job, time_us)
            if time_us // _TIDY_US != self._tidied.get(host):
                self._tidied[host] = time_us // _TIDY_US
                accounting.tidy(time_us)
                accounting.processes.tidy(time_us)
        return super().advance(time_us, host)

    def finish(self) -> list[Record]:
        for job in (job for accounting in self.accounting.values() for job in accounting.stopped):
            job.resumable_us = None  # no later run will see another step of it
        return self.suspend(0)

    def suspend(self, time_us: int) -> list[Record]:
        self._saved.outdate()
        for accounting in self.accounting.values():
            for job in list(accounting.pages.jobs):
                if job.stop_us is not None and not job.resumable_us:
                    self._close(accounting, job)
                elif accounting.reached_us(job) > job.reported_us:
                    self._report(accounting, job, accounting.reached_us(job))
        return self._take()

    def dismiss(self) -> list[Record]:
        for accounting in self.accounting.values():
            self._stop_all(accounting, "removed", accounting.pages.jobs)
        return self._take()

    def reports(self, time_us: int, job_id: str | None = None) -> list[JobReport]:
        """Those that have ended, oldest first, and then the others."""
        found = list(self.history.reports(job_id))
        for accounting in self.accounting.values():
            jobs = accounting.pages.jobs if job_id is None else accounting.open_jobs(job_id)
            found += accounting.reports([job for job in jobs if is_shown(job)], time_us)
        return found

    def running(self, time_us: int) -> list[Record]:
        return [
            report.job
            for accounting in self.accounting.values()
            for report in accounting.reports(
                list(filter(is_shown, accounting.running.values())), time_us
            )
        ]

    def is_busy(self) -> bool:
        return any(accounting.pages.jobs for accounting in self.accounting.values())

    def snapshot(self) -> Any:
        return self._saved.whole()

    def restore(self, snapshot: Any) -> None:
        self._saved.restore(snapshot["jobs"])
        super().restore(snapshot)

    def archive(self) -> dict[str, msgspec.Raw]:
        return self.history.slots() | self._saved.slots()

    def restore_archive(self, items: list[Any]) -> None:
        self.history.restore(self._saved.restore_slots(items))
        for (
            accounting
        ) in self.accounting.values():  # the rules' state can be from before a job's stop
            for job in (job for job in accounting.stopped if job.id not in accounting.running):
                self._forget_job(job, job.stop_us or 0)

    def _supersedes(self, record: Record) -> bool:
        if record.kind != "job":
            return False
        host, job_id = record.tags["host"], record.tags["id"]
        is_open = bool(self.accounting[host].open_jobs(job_id))
        return is_open or self.history.end_us(host, job_id) >= int(record.values.get("start_us", 0))

    def _on_sample(self, sample: Record) -> None:
        host, entity, device = sample.series
        accounting, now = self.accounting[host], sample.time_us
        if entity == "process":
            if job_id := accounting.aliases.get(sample.tags.get("job_id", "")):
                sample = msgspec.structs.replace(sample, tags=sample.tags | {"job_id": job_id})
            accounting.processes.note(sample)
        elif entity == "gpu" or entity in SLICES:
            self._saved.outdate()
            self._report_due(accounting, host, now - 1)
            accounting.read(sample)
            for job in accounting.pages.jobs:
                if job.stop_us is None and job.holdings and job.holdings[-1].id == device:
                    self._judge_idleness(job, now)
                elif accounting.is_complete(job):
                    self._close(accounting, job)
        self._lifecycle.output.append(self._named(sample) if self.options.tag_samples else sample)

    def _on_event(self, event: Record) -> None:
        name, accounting = event.tags.get("event"), self.accounting[host := event.tags["host"]]
        super()._on_event(event := self._named(event))
        if name not in ("job_start", "job_stop"):
            self._saved.outdate()
        if name == "job_start":
            self._on_start(accounting, event)
        elif name == "job_stop":
            self._on_stop(accounting, event)
        elif name == "xid":
            count = given if isinstance(given := event.values.get("count"), int) else 1
            hit = {job.id: holding for job, holding in accounting.holders(event)}
            for holding in hit.values():
                holding.xids = (holding.xids or 0) + count
            if len(hit) == 1:
                self._judge_xid(event)
        elif name == "boot":
            # A new boot id is proof, whatever the clock says. A log's banner may be an old one.
            since_us, is_proof = (
                event.values.get("since_us", event.time_us),
                "boot_id" in event.values,
            )
            older = [
                job for job in accounting.pages.jobs if is_proof or job.since_us < int(since_us)
            ]
            self._stop_all(accounting, "reboot", older)
            if is_proof:  # the counters have started again, and the indexes may have changed
                accounting.pages.meters.clear()
                accounting.review()
        elif name == "restart":
            accounting.breaks.append(int(event.values.get("since_us", event.time_us)))
        elif name == "release":
            for meter in accounting.pages.meters.values():
                meter.interrupt()
        elif name == "clock_step" and isinstance(step_us := event.values.get("step_us"), int):
            accounting.shift(step_us)
            self.history.shift(host, step_us)
            self._due.pop(host, None)

    def _named(self, record: Record) -> Record:
        tags, accounting = record.tags, self.accounting.get(record.tags["host"])
        if not accounting or "job_id" in tags or "job_ids" in tags:
            return record
        jobs = {job.id: job for job, _ in accounting.holders(record)}
        if tags["entity"] == "process" and len(jobs) != 1:
            return record
        if len(jobs) > 1:
            return record.with_tags({"job_ids": ",".join(sorted(jobs)[:_MOST_NAMED])})
        for job in jobs.values():
            return record.with_tags({tag: job.tags[tag] for tag in JOB_TAGS if tag in job.tags})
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
    return [record for record in jobs.dismiss() if record.kind == "job"]
