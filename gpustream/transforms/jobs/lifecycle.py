"""Starts, reports and ends the jobs of the `jobs` transform.

A job is running, then stopped, then closed. Events overtake samples, so a stopped job stays open
until the samples that cover its end have come. Closing it emits its `ended` record.

A job can be known from several origins at once: a command or hook, its cgroup, the kubelet. It
stops when a command says so, or when no origin sees it any more.
"""

from collections import defaultdict

from gpustream.jobs import pbs
from gpustream.jobs.accounting import HostAccounting
from gpustream.jobs.history import JobHistory
from gpustream.jobs.job_events import MOST_JOBS
from gpustream.jobs.saving import SavedJobs
from gpustream.jobs.totals import Job
from gpustream.records import Record
from gpustream.transforms.jobs.alerts import JobAlerts
from gpustream.transforms.jobs.options import JobsOptions
from gpustream.units import microseconds

_MOST_WAITING = 256
_CHECK_AFTER_US = 15_000_000


class JobLifecycle:
    """This holds each host's open jobs and the ended ones, and emits their `job` records."""

    def __init__(self, options: JobsOptions, alerts: JobAlerts) -> None:
        self.history = JobHistory(options.history)
        self.accounting: dict[str, HostAccounting] = defaultdict(
            lambda: HostAccounting(options.idle_below)
        )
        self.saved = SavedJobs(self.accounting, alerts.snapshot)
        self._options, self._alerts = options, alerts
        # Job records go through the engine's output, to keep their order among samples and alerts.
        self._emit = alerts.engine.pass_on
        self._every_us = microseconds(options.every)
        self._next_report_us: dict[str, int] = {}

    def shift(self, host: str, step_us: int) -> None:
        """Move every time of a host's jobs by the amount that its clock was set."""
        self.accounting[host].shift(step_us)
        self.history.shift(host, step_us)
        self._next_report_us.pop(host, None)

    def on_start(self, accounting: HostAccounting, event: Record) -> None:
        """Handle a `job_start` event, which may be news, a repeat, or a job's next step."""
        host, job_id, now = event.tags["host"], _job_id(accounting, event), event.time_us
        origin, attempt = str(event.values.get("origin", "command")), _attempt(event)
        names = [name.strip() for name in str(event.values.get("devices", "all")).split(",")]
        if event.tags.get("scheduler") == "pbs" and not accounting.open_jobs(job_id):
            job_id = self._unite_pbs_ids(accounting, job_id, names, origin, now)
        known = accounting.open_jobs(job_id)
        if now <= max([self.history.end_us(host, job_id), *(job.stop_us or -1 for job in known)]):
            return  # The event is a duplicate, or its job has ended.
        if origin == "cgroup" and known and now <= (known[-1].resumable_us or 0):
            accounting.resume(known[-1])
        job = accounting.running.get(job_id)
        if job and attempt is not None and job.attempt not in (None, attempt):
            self._stop(accounting, job, now - 1, "replaced")
            job = None
        tags = {tag: text for tag, text in event.tags.items() if tag not in ("event", "severity")}
        tags |= {"entity": "job", "id": job_id, "job_id": job_id}
        if is_new := job is None:
            if len(accounting.running) >= MOST_JOBS:
                self._alerts.report_too_many_jobs(event, MOST_JOBS)
                return
            self._close_overdue(accounting, now)
            accounting.add(job := Job(tags, now, now))
            job.alias = next((old for old, new in accounting.aliases.items() if new == job_id), "")
        assert job
        self.saved.note_change(job)
        job.tags, job.attempt = tags | job.tags, job.attempt if attempt is None else attempt
        # The scheduler knows which GPUs it gave, so a stray process on another GPU adds none.
        is_heeded = origin == "command" or "command" not in job.origins
        job.origins = sorted({*job.origins, origin})
        if (is_heeded and accounting.assign_devices(job, names, now)) or is_new:
            self.report(accounting, job, now)
        if event.values.get("exclusive") or accounting.paused():
            self._end_predecessors(accounting, job, event)

    def _unite_pbs_ids(
        self, accounting: HostAccounting, job_id: str, names: list[str], origin: str, time_us: int
    ) -> str:
        """Return the id to count the job under, which is the hook's once that is known."""
        if not (other := pbs.same_job_by_other_id(job_id, names, accounting.saved.jobs)):
            return job_id
        if origin == "cgroup":
            other.alias, accounting.aliases[job_id] = job_id, other.id
            self.saved.note_change(other)
            return other.id
        if other.stop_us is None:  # Its records have the other id, so it cannot be renamed.
            self._stop(accounting, other, time_us - 1, "replaced")
        accounting.aliases[other.id] = job_id
        return job_id

    def _end_predecessors(self, accounting: HostAccounting, job: Job, start: Record) -> None:
        """End the jobs that must be over, now that this one has been given their devices."""
        for other in accounting.jobs_sharing_devices(job):
            is_alike = other.tags.get("scheduler") == job.tags.get("scheduler")
            if is_alike and other.resumable_us:
                self._stop_awaiting_step(accounting, other)
            elif is_alike and other.stop_us is None and start.values.get("exclusive"):
                is_older = other.since_us < job.since_us
                if is_older and "command" in other.origins:
                    self._stop(accounting, other, job.since_us - 1, "abandoned")

    def _close_overdue(self, accounting: HostAccounting, time_us: int) -> None:
        """Close the stopped jobs whose samples are overdue, if very many are waiting.

        That happens when days of queued job requests are read at once. However close together they
        stopped, no more of them wait than can run at once.
        """
        while len(accounting.stopped) > _MOST_WAITING:
            job = accounting.stopped[0]
            waited_us = time_us - (job.resumable_us or job.stop_us or 0)
            if (
                waited_us <= accounting.sample_timeout_us(job)
                and len(accounting.stopped) <= MOST_JOBS
            ):
                return
            self.close(accounting, job)

    def on_stop(self, accounting: HostAccounting, event: Record) -> None:
        """Handle a `job_stop` event.

        A command always stops the job. Any other origin does so only if no other still sees the
        job.
        """
        job_id, attempt = _job_id(accounting, event), _attempt(event)
        origin = event.values.get("origin", "command")
        reason = str(event.values.get("reason", "stopped"))
        if origin == "command":
            for paused in accounting.open_jobs(job_id):
                if paused.resumable_us:
                    self._stop_awaiting_step(accounting, paused)
        # For a requeued job, Slurm increments the restart count before the epilog, so a stop may
        # carry a higher attempt.
        job = accounting.running.get(job_id)
        if not job or (attempt is not None and attempt < (job.attempt or 0)):
            return
        if event.time_us < job.since_us:
            return  # The event is about an earlier job of this id.
        self.saved.note_change(job)
        # A cgroup can go between two steps of a job, so only a command has the last word.
        if origin != "command":
            job.origins = [other for other in job.origins if other != origin]
            if job.origins:
                return
        if reason == "step_ended":
            accounting.pause(job, event.time_us + microseconds(self._options.step_gap))
        self._stop(accounting, job, event.time_us, "stopped" if reason == "step_ended" else reason)

    def _stop(self, accounting: HostAccounting, job: Job, time_us: int, reason: str) -> None:
        """Mark a job as stopped, and close it if its last samples have already come."""
        self.saved.note_change(job)
        accounting.stop(job, time_us, reason)
        self._alerts.resolve_for(job, job.stop_us or time_us)
        if accounting.is_complete(job):
            self.close(accounting, job)

    def _stop_awaiting_step(self, accounting: HostAccounting, job: Job) -> None:
        """Stop waiting for another step of the job."""
        self.saved.note_change(job)
        job.resumable_us = None
        if accounting.is_complete(job):
            self.close(accounting, job)

    def stop_all(self, accounting: HostAccounting, reason: str, jobs: list[Job]) -> None:
        """Stop and close these jobs where they were last seen, without waiting for samples."""
        for job in [job for job in jobs if job.stop_us is None]:
            accounting.stop(job, 0, reason)
            self._alerts.resolve_for(job, job.stop_us or 0)
        for job in list(jobs):
            self.close(accounting, job)

    def follow_up(self, accounting: HostAccounting, job: Job, time_us: int) -> None:
        """Do what time alone calls for: check a job's devices, expire it, or close it."""
        if (
            not job.is_checked
            and accounting.sampled_us() > max(job.wanted.values(), default=0) + _CHECK_AFTER_US
        ):
            self._check_devices(accounting, job, accounting.sampled_us())
        if job.resumable_us:
            if time_us >= job.resumable_us:
                self._stop_awaiting_step(accounting, job)
        elif job.stop_us is None:
            end_us = job.since_us + microseconds(self._options.expire_after)
            if job.origins == ["command"] and time_us >= end_us:
                self._stop(accounting, job, end_us, "expired")
            elif job.has_news:
                self.report(accounting, job, max(time_us, accounting.reached_us(job)))
        elif time_us >= job.stop_us:
            job.awaited_us = job.awaited_us or time_us
            if time_us - job.awaited_us >= accounting.sample_timeout_us(job):
                self.close(accounting, job)

    def close(self, accounting: HostAccounting, job: Job) -> None:
        """Take a stopped job out of the accounting, and emit its `ended` record."""
        self.saved.discard_snapshot()
        if not job.is_checked and (accounting.sampled_us() > job.since_us or not job.holdings):
            self._check_devices(accounting, job, job.stop_us or 0)
        report = accounting.close(job)
        if is_shown(job):
            self.history.add(report)
            self._emit(report.job)

    def _check_devices(self, accounting: HostAccounting, job: Job, time_us: int) -> None:
        """Raise an alert if the job was given a GPU that gives no samples."""
        job.is_checked = True
        if names := accounting.unknown_devices(job):
            self._alerts.report_unknown_devices(job, names, time_us)

    def report_due(self, accounting: HostAccounting, host: str, time_us: int) -> None:
        """Emit a record for each running job, if a multiple of `every` has passed."""
        if time_us < self._next_report_us.get(host, 0):
            return
        is_first = host not in self._next_report_us
        time_us = time_us // self._every_us * self._every_us
        self._next_report_us[host] = time_us + self._every_us
        if is_first:
            return
        due = [
            job
            for job in accounting.saved.jobs
            if job.reported_us < time_us < (job.stop_us or time_us + 1) and is_shown(job)
        ]
        for job, report in zip(due, accounting.reports(due, time_us), strict=True):
            self._emit_running(job, report.job)

    def report(self, accounting: HostAccounting, job: Job, time_us: int) -> None:
        """Emit a record of the job's totals up to this time."""
        if is_shown(job):
            self._emit_running(job, accounting.report(job, time_us).job)

    def _emit_running(self, job: Job, record: Record) -> None:
        self._emit(record)
        job.reported_us, job.has_news = record.time_us, False


def is_shown(job: Job) -> bool:
    """Return whether the job gets records. One that was found only on other GPUs gets none."""
    return bool(job.holdings) or job.reported_us >= 0 or "command" in job.origins


def _job_id(accounting: HostAccounting, event: Record) -> str:
    """Return the id under which the event's job is counted."""
    job_id = event.tags.get("job_id") or event.tags["id"]
    return accounting.aliases.get(job_id, job_id)


def _attempt(event: Record) -> int | None:
    return attempt if isinstance(attempt := event.values.get("attempt"), int) else None
