"""The part of the `jobs` transform that starts, reports and ends jobs.

A job is running, then stopped, then closed. A stopped job stays open until the samples
that cover its end have come, since events overtake samples. Closing gives its `ended` record.
"""

from collections import defaultdict
from typing import Annotated

from gpustream.jobs import pbs
from gpustream.jobs.accounting import HostAccounting
from gpustream.jobs.history import JobHistory
from gpustream.jobs.saving import SavedJobs
from gpustream.jobs.totals import Job
from gpustream.options import Duration, between
from gpustream.records import Record
from gpustream.transforms.jobs.alerts import JobRuleOptions, JobRules
from gpustream.units import format_duration, microseconds

MOST_JOBS = 1024
"""Running at once on one host."""
_MOST_WAITING = 256
_CHECK_AFTER_US = 15_000_000


class JobsOptions(JobRuleOptions):
    every: Annotated[Duration, between(0.1, 86400, format_duration)] = 60.0
    """Between a running job's records."""
    tag_samples: bool = False
    """Gives samples their job's tags, at a cost in series."""
    expire_after: Annotated[Duration, between(1, show=format_duration)] = 60 * 86400.0
    """Ends a job that a command or hook has started, and nothing else sees."""
    step_gap: Annotated[Duration, between(0, 86400, format_duration)] = 600.0
    """How long a Slurm job that only its cgroup shows may have no step here, and stay one job."""
    history: Annotated[int, between(1, 10_000)] = 500
    """How many ended jobs `job list` and `job show` know."""


class JobLifecycle(JobRules):
    options: JobsOptions

    def __init__(self, options: JobsOptions) -> None:
        super().__init__(options)
        self.history = JobHistory(options.history)
        self.accounting: dict[str, HostAccounting] = defaultdict(
            lambda: HostAccounting(options.idle_below)
        )
        self._saved = SavedJobs(self.accounting, super().snapshot)
        self._every_us = microseconds(options.every)
        self._due: dict[str, int] = {}
        """When each host's running jobs are next reported."""

    def _take(self) -> list[Record]:
        output = super()._take()
        if any(record.kind == "alert" for record in output):
            self._saved.outdate()
        return output

    def _on_start(self, accounting: HostAccounting, event: Record) -> None:
        host, job_id, now = event.tags["host"], _job_id(accounting, event), event.time_us
        origin, attempt = str(event.values.get("origin", "command")), _attempt(event)
        names = [name.strip() for name in str(event.values.get("devices", "all")).split(",")]
        if event.tags.get("scheduler") == "pbs" and not accounting.open_jobs(job_id):
            job_id = self._unite_pbs_ids(accounting, job_id, names, origin, now)
        known = accounting.open_jobs(job_id)
        if now <= max([self.history.end_us(host, job_id), *(job.stop_us or -1 for job in known)]):
            return  # the event is a duplicate, or its job has ended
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
                self._report_refusal(event, MOST_JOBS)
                return
            self._shed_stopped(accounting, now)
            accounting.add(job := Job(tags, now, now))
            job.alias = next((old for old, new in accounting.aliases.items() if new == job_id), "")
        assert job
        self._saved.note_change(job)
        job.tags, job.attempt = tags | job.tags, job.attempt if attempt is None else attempt
        # The scheduler knows what it gave. A stray process on another GPU does not add to that.
        is_heeded = origin == "command" or "command" not in job.origins
        job.origins = sorted({*job.origins, origin})
        if (is_heeded and accounting.give(job, names, now)) or is_new:
            self._report(accounting, job, now)
        if event.values.get("exclusive") or accounting.paused():
            self._end_predecessors(accounting, job, event)

    def _unite_pbs_ids(
        self, accounting: HostAccounting, job_id: str, names: list[str], origin: str, time_us: int
    ) -> str:
        """Return the id to count the job under, which is the hook's once that is known."""
        if not (other := pbs.same_job_by_other_id(job_id, names, accounting.pages.jobs)):
            return job_id
        if origin == "cgroup":
            other.alias, accounting.aliases[job_id] = job_id, other.id
            self._saved.note_change(other)
            return other.id
        if other.stop_us is None:  # its records have the other id, so it cannot be renamed
            self._stop(accounting, other, time_us - 1, "replaced")
        accounting.aliases[other.id] = job_id
        return job_id

    def _end_predecessors(self, accounting: HostAccounting, job: Job, start: Record) -> None:
        """End the jobs that must be over, now that this one has been given their devices."""
        for other in accounting.jobs_sharing_devices(job):
            is_alike = other.tags.get("scheduler") == job.tags.get("scheduler")
            if is_alike and other.resumable_us:
                self._release(accounting, other)
            elif is_alike and other.stop_us is None and start.values.get("exclusive"):
                is_older = other.since_us < job.since_us
                if is_older and "command" in other.origins:
                    self._stop(accounting, other, job.since_us - 1, "abandoned")

    def _shed_stopped(self, accounting: HostAccounting, time_us: int) -> None:
        """Close the jobs whose samples are overdue, as in an inbox that has filled for days.

        However close together they stopped, no more of them wait than can run at once.
        """
        while len(accounting.stopped) > _MOST_WAITING:
            job = accounting.stopped[0]
            waited_us = time_us - (job.resumable_us or job.stop_us or 0)
            if waited_us <= accounting.patience_us(job) and len(accounting.stopped) <= MOST_JOBS:
                return
            self._close(accounting, job)

    def _on_stop(self, accounting: HostAccounting, event: Record) -> None:
        job_id, attempt = _job_id(accounting, event), _attempt(event)
        origin = event.values.get("origin", "command")
        reason = str(event.values.get("reason", "stopped"))
        for paused in accounting.open_jobs(job_id) if origin == "command" else ():
            if paused.resumable_us:
                self._release(accounting, paused)
        # For a requeued job, Slurm increments the restart count before the epilog, so a stop may
        # carry a higher attempt.
        job = accounting.running.get(job_id)
        if not job or (attempt is not None and attempt < (job.attempt or 0)):
            return
        if event.time_us < job.since_us:
            return  # it is about an earlier job of this id
        self._saved.note_change(job)
        # A cgroup can go between two steps of a job, so only a command has the last word.
        if origin != "command":
            job.origins = [one for one in job.origins if one != origin]
            if job.origins:
                return
        if reason == "step_ended":
            accounting.pause(job, event.time_us + microseconds(self.options.step_gap))
        self._stop(accounting, job, event.time_us, "stopped" if reason == "step_ended" else reason)

    def _stop(self, accounting: HostAccounting, job: Job, time_us: int, reason: str) -> None:
        self._saved.note_change(job)
        accounting.stop(job, time_us, reason)
        self._forget_job(job, job.stop_us or time_us)
        if accounting.is_complete(job):
            self._close(accounting, job)

    def _release(self, accounting: HostAccounting, job: Job) -> None:
        """Stop waiting for another step of the job."""
        self._saved.note_change(job)
        job.resumable_us = None
        if accounting.is_complete(job):
            self._close(accounting, job)

    def _stop_all(self, accounting: HostAccounting, reason: str, jobs: list[Job]) -> None:
        """Each ends where it was last seen, and waits for no sample."""
        for job in [job for job in jobs if job.stop_us is None]:
            accounting.stop(job, 0, reason)
            self._forget_job(job, job.stop_us or 0)
        for job in list(jobs):
            self._close(accounting, job)

    def _follow_up(self, accounting: HostAccounting, job: Job, time_us: int) -> None:
        if (
            not job.is_checked
            and accounting.sampled_us() > max(job.wanted.values(), default=0) + _CHECK_AFTER_US
        ):
            self._check_devices(accounting, job, accounting.sampled_us())
        if job.resumable_us:
            if time_us >= job.resumable_us:
                self._release(accounting, job)
        elif job.stop_us is None:
            end_us = job.since_us + microseconds(self.options.expire_after)
            if job.origins == ["command"] and time_us >= end_us:
                self._stop(accounting, job, end_us, "expired")
            elif job.has_news:
                self._report(accounting, job, max(time_us, accounting.reached_us(job)))
        elif time_us >= job.stop_us:
            job.awaited_us = job.awaited_us or time_us
            if time_us - job.awaited_us >= accounting.patience_us(job):
                self._close(accounting, job)

    def _close(self, accounting: HostAccounting, job: Job) -> None:
        self._saved.outdate()
        if not job.is_checked and (accounting.sampled_us() > job.since_us or not job.holdings):
            self._check_devices(accounting, job, job.stop_us or 0)
        report = accounting.close(job)
        if is_shown(job):
            self.history.add(report)
            self._lifecycle.output.append(report.job)

    def _check_devices(self, accounting: HostAccounting, job: Job, time_us: int) -> None:
        job.is_checked = True
        if names := accounting.unknown_devices(job):
            self._report_unknown_devices(job, names, time_us)

    def _report_due(self, accounting: HostAccounting, host: str, time_us: int) -> None:
        if time_us < self._due.get(host, 0):
            return
        is_first, time_us = host not in self._due, time_us // self._every_us * self._every_us
        self._due[host] = time_us + self._every_us
        due = [
            job
            for job in (() if is_first else accounting.pages.jobs)
            if job.reported_us < time_us < (job.stop_us or time_us + 1) and is_shown(job)
        ]
        for job, report in zip(due, accounting.reports(due, time_us), strict=True):
            self._give_out(job, report.job)

    def _report(self, accounting: HostAccounting, job: Job, time_us: int) -> None:
        if is_shown(job):
            self._give_out(job, accounting.report(job, time_us).job)

    def _give_out(self, job: Job, record: Record) -> None:
        self._lifecycle.output.append(record)
        job.reported_us, job.has_news = record.time_us, False


def is_shown(job: Job) -> bool:
    """Return False for a job that a source found on GPUs that are not here, which has no bill."""
    return bool(job.holdings) or job.reported_us >= 0 or "command" in job.origins


def _job_id(accounting: HostAccounting, event: Record) -> str:
    job_id = event.tags.get("job_id") or event.tags["id"]
    return accounting.aliases.get(job_id, job_id)


def _attempt(event: Record) -> int | None:
    return attempt if isinstance(attempt := event.values.get("attempt"), int) else None
