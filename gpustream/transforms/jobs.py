"""The `jobs` transform: what each job has used, and whose job a fault has hit."""

import logging
from collections import defaultdict
from typing import Annotated, Any

import msgspec

from gpustream.component import Check
from gpustream.jobs.books import Books, Pages, Report
from gpustream.jobs.history import History
from gpustream.jobs.totals import Job
from gpustream.options import Duration, between
from gpustream.records import JOB_TAGS, SLICES, Record
from gpustream.transforms.alerting.job_rules import JobRuleOptions, JobRules
from gpustream.transforms.base import AGGREGATED, Keeper
from gpustream.units import format_duration, microseconds

logger = logging.getLogger(__name__)

MOST_JOBS = 1024
"""At once on one host."""
_MOST_NAMED = 8
_VERSION = 1
_TIDY_US = 10_000_000
_NEEDED = (("gpu_util_percent",), ("energy_joules", "power_watts"), ("memory_used_bytes",))


class JobsOptions(JobRuleOptions):
    every: Annotated[Duration, between(0.1, 86400, format_duration)] = 60.0
    """Between a running job's records."""
    tag_samples: bool = False
    """Gives samples their job's tags, at a cost in series."""
    expire_after: Annotated[Duration, between(1, show=format_duration)] = 60 * 86400.0
    """Ends a job that a command or hook has started, and nothing else sees."""
    history: Annotated[int, between(1, 10_000)] = 500
    """How many ended jobs `job list` and `job show` know."""


class Jobs(JobRules, Keeper):
    options: JobsOptions
    stored_as = "Jobs"

    def __init__(self, options: JobsOptions) -> None:
        super().__init__(options)
        self.history = History(options.history)
        self.books: dict[str, Books] = defaultdict(lambda: Books(options.idle_below))
        self._every_us = microseconds(options.every)
        self._due: dict[str, int] = {}
        """When each host's running jobs are next reported."""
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
        if books := self.books.get(host):
            self._report_due(books, host, time_us)
            for job in list(books.pages.jobs):
                self._follow_up(books, job, time_us)
            if time_us // _TIDY_US != self._tidied.get(host):
                self._tidied[host] = time_us // _TIDY_US
                books.tidy(time_us)
                books.processes.tidy(time_us)
        return super().advance(time_us, host)

    def finish(self) -> list[Record]:
        for books in self.books.values():
            for job in list(books.pages.jobs):
                if job.stop_us is not None:
                    self._close(books, job)
                elif books.reached_us(job) > job.reported_us:
                    self._report(books, job, books.reached_us(job))
        return self._take()

    def dismiss(self) -> list[Record]:
        for books in self.books.values():
            self._stop_all(books, "removed", books.pages.jobs)
        return self._take()

    def reports(self, time_us: int, job_id: str | None = None) -> list[Report]:
        """Those that have ended, oldest first, and then the others."""
        return [
            *self.history.reports(job_id),
            *(
                books.report(job, time_us)
                for books in self.books.values()
                for job in books.pages.jobs
                if job_id in (None, job.id)
            ),
        ]

    def running(self, time_us: int) -> list[Record]:
        return [
            books.report(job, time_us).job
            for books in self.books.values()
            for job in books.pages.jobs
            if job.stop_us is None
        ]

    def is_busy(self) -> bool:
        return any(books.pages.jobs for books in self.books.values())

    def snapshot(self) -> Any:
        pages = {host: books.pages for host, books in self.books.items()}
        return super().snapshot() | {"jobs": {"v": _VERSION, "hosts": pages}}

    def restore(self, snapshot: Any) -> None:
        if (version := snapshot["jobs"]["v"]) != _VERSION:
            raise ValueError(f"the state has version {version}, not {_VERSION}")
        super().restore(snapshot)
        saved = msgspec.convert(snapshot["jobs"]["hosts"], dict[str, Pages], str_keys=True)
        for host, pages in saved.items():
            books = self.books[host]
            for meter in pages.meters.values():
                meter.interrupt()
            for job in pages.jobs:
                job.awaited_us, job.has_news = None, True
                # A state that could only be read late meets what has happened since.
                if job.stop_us is None and books.running(job.id):
                    books.stop(job, 0, "replaced")
            books.pages = Pages(pages.meters | books.pages.meters, pages.jobs + books.pages.jobs)
            books.review()

    def archive(self) -> dict[str, msgspec.Raw]:
        return self.history.slots()

    def restore_archive(self, items: list[Any]) -> None:
        self.history.restore(items)

    def _supersedes(self, record: Record) -> bool:
        if record.kind != "job":
            return False
        host, job_id = record.tags["host"], record.tags["id"]
        is_open = any(job.id == job_id for job in self.books[host].pages.jobs)
        return is_open or self.history.end_us(host, job_id) >= int(record.values.get("start_us", 0))

    def _on_sample(self, sample: Record) -> None:
        host, entity, device = sample.series
        books, now = self.books[host], sample.time_us
        if entity == "process":
            books.processes.note(sample)
        elif entity == "gpu" or entity in SLICES:
            self._report_due(books, host, now - 1)
            books.read(sample)
            for job in books.pages.jobs:
                if job.stop_us is None and job.holdings and job.holdings[-1].id == device:
                    self._judge_idleness(job, now)
                elif books.is_complete(job):
                    self._close(books, job)
        self._life.output.append(self._named(sample) if self.options.tag_samples else sample)

    def _on_event(self, event: Record) -> None:
        name, books = event.tags.get("event"), self.books[host := event.tags["host"]]
        super()._on_event(event := self._named(event))
        if name == "job_start":
            self._on_start(books, event)
        elif name == "job_stop":
            self._on_stop(books, event)
        elif name == "xid":
            count = given if isinstance(given := event.values.get("count"), int) else 1
            hit = {job.id: holding for job, holding in books.holders(event)}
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
            older = [job for job in books.pages.jobs if is_proof or job.since_us < int(since_us)]
            self._stop_all(books, "reboot", older)
            if is_proof:  # the counters have started again, and the indexes may have changed
                books.pages.meters.clear()
                books.review()
        elif name == "restart":
            books.breaks.append(int(event.values.get("since_us", event.time_us)))
        elif name == "release":
            for meter in books.pages.meters.values():
                meter.interrupt()
        elif name == "clock_step" and isinstance(step_us := event.values.get("step_us"), int):
            books.shift(step_us)
            self.history.shift(host, step_us)
            self._due.pop(host, None)

    def _on_start(self, books: Books, event: Record) -> None:
        host, job_id, now = event.tags["host"], _job_id(event), event.time_us
        origin, attempt = str(event.values.get("origin", "command")), _attempt(event)
        stops = [j.stop_us for j in books.pages.jobs if j.id == job_id and j.stop_us is not None]
        if now <= max([self.history.end_us(host, job_id), *stops]):
            return  # a copy, or news of a job that is over
        job = books.running(job_id)
        if job and attempt is not None and job.attempt not in (None, attempt):
            self._stop(books, job, now - 1, "replaced")
            job = None
        tags = {tag: text for tag, text in event.tags.items() if tag not in ("event", "severity")}
        if is_new := job is None:
            if len(books.pages.jobs) >= MOST_JOBS:
                logger.error(
                    "%s: job %r is not counted, as %d are running", host, job_id, MOST_JOBS
                )
                return
            books.pages.jobs.append(job := Job({}, now, now))
        assert job
        job.tags = tags | {"entity": "job", "id": job_id, "job_id": job_id} | job.tags
        job.attempt = job.attempt if attempt is None else attempt
        # The scheduler knows what it gave. A stray process on another GPU does not add to that.
        is_heeded = origin == "command" or "command" not in job.origins
        job.origins = sorted({*job.origins, origin})
        names = [name.strip() for name in str(event.values.get("devices", "all")).split(",")]
        if (is_heeded and books.give(job, names, now)) or is_new:
            self._report(books, job, now)

    def _on_stop(self, books: Books, event: Record) -> None:
        job, attempt = books.running(_job_id(event)), _attempt(event)
        # Slurm has raised the count already when it runs the epilog of a job that it requeues.
        if not job or (attempt is not None and attempt < (job.attempt or 0)):
            return
        if event.time_us < job.since_us:
            return  # it is about an earlier job of this id
        # A cgroup can go between two steps of a job, so only a command has the last word.
        if (origin := event.values.get("origin", "command")) != "command":
            job.origins = [one for one in job.origins if one != origin]
            if job.origins:
                return
        self._stop(books, job, event.time_us, str(event.values.get("reason", "stopped")))

    def _stop(self, books: Books, job: Job, time_us: int, reason: str) -> None:
        books.stop(job, time_us, reason)
        self._forget_job(job, job.stop_us or time_us)
        if books.is_complete(job):
            self._close(books, job)

    def _stop_all(self, books: Books, reason: str, jobs: list[Job]) -> None:
        """Each ends where it was last seen, and waits for no sample."""
        for job in (job for job in jobs if job.stop_us is None):
            books.stop(job, 0, reason)
            self._forget_job(job, job.stop_us or 0)
        for job in list(jobs):
            self._close(books, job)

    def _follow_up(self, books: Books, job: Job, time_us: int) -> None:
        if job.stop_us is None:
            end_us = job.since_us + microseconds(self.options.expire_after)
            if job.origins == ["command"] and time_us >= end_us:
                self._stop(books, job, end_us, "expired")
            elif job.has_news:
                self._report(books, job, max(time_us, books.reached_us(job)))
        elif time_us >= job.stop_us:
            job.awaited_us = job.awaited_us or time_us
            if time_us - job.awaited_us >= books.patience_us(job):
                self._close(books, job)

    def _close(self, books: Books, job: Job) -> None:
        report = books.close(job)
        self.history.add(report)
        self._life.output.append(report.job)

    def _report_due(self, books: Books, host: str, time_us: int) -> None:
        if time_us < self._due.get(host, 0):
            return
        is_first, time_us = host not in self._due, time_us // self._every_us * self._every_us
        self._due[host] = time_us + self._every_us
        for job in () if is_first else books.pages.jobs:
            if job.reported_us < time_us < (job.stop_us or time_us + 1):
                self._report(books, job, time_us)

    def _report(self, books: Books, job: Job, time_us: int) -> None:
        self._life.output.append(record := books.report(job, time_us).job)
        job.reported_us, job.has_news = record.time_us, False

    def _named(self, record: Record) -> Record:
        tags, books = record.tags, self.books.get(record.tags["host"])
        if not books or "job_id" in tags or "job_ids" in tags:
            return record
        jobs = {job.id: job for job, _ in books.holders(record)}
        if tags["entity"] == "process" and len(jobs) != 1:
            return record
        if len(jobs) > 1:
            return record.with_tags({"job_ids": ",".join(sorted(jobs)[:_MOST_NAMED])})
        for job in jobs.values():
            return record.with_tags({tag: job.tags[tag] for tag in JOB_TAGS if tag in job.tags})
        return record


def _job_id(event: Record) -> str:
    return event.tags.get("job_id") or event.tags["id"]


def _attempt(event: Record) -> int | None:
    return attempt if isinstance(attempt := event.values.get("attempt"), int) else None
