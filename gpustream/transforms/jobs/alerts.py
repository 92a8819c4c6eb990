"""Raises the alerts that are about jobs, such as `job_idle` and `xid_across_jobs`.

Their rules do not apply to the stream's own records. This module derives a sample or an event from
what is known of the jobs, and has the rule engine evaluate that.
"""

import logging
from typing import Any

import msgspec

from gpustream.alerts.engine import RuleEngine
from gpustream.alerts.rules import Rule
from gpustream.faults.catalog import fault_info
from gpustream.jobs.job_events import UNCOUNTED, jobs_uncounted
from gpustream.jobs.totals import Job
from gpustream.records import JOB_STALLED, Record, node_tags_in
from gpustream.throttle import Throttle
from gpustream.transforms.jobs.options import MOST_XID_JOBS, JobsOptions
from gpustream.transforms.jobs.stalls import GPU_IDLE
from gpustream.units import format_duration, microseconds
from gpustream.wording import shorten

logger = logging.getLogger(__name__)

_IDLE = "job_idle"
_XID_ACROSS_JOBS = "xid_across_jobs"
_UNKNOWN_GPU = "job_gpu_unknown"
_QUIET_SECONDS = 3600.0


class JobAlerts:
    """This holds the rule engine of the `jobs` transform."""

    def __init__(self, options: JobsOptions) -> None:
        # A job's own alerts are ended by `resolve_for`, and a GPU's outlast the job.
        self.engine = RuleEngine(_rules(options), expires_alerts_with_jobs=False)
        self._options = options
        self._throttle = Throttle()
        self._last_xids: dict[str, dict[str, dict[str, int]]] = {}
        """For each host, GPU and job, this is the time of the job's last application Xid there."""

    def snapshot(self) -> dict[str, Any]:
        """Return the rules' state, and the recent application Xids of each GPU."""
        return self.engine.snapshot() | {"faulted": self._last_xids}

    def restore(self, snapshot: Any) -> None:
        """Carry on from what `snapshot` returned in an earlier run."""
        self.engine.restore(snapshot)
        saved = msgspec.convert(snapshot["faulted"], dict[str, dict[str, dict[str, int]]])
        self._last_xids = saved | self._last_xids

    def evaluate_idleness(self, job: Job, time_us: int) -> None:
        """Evaluate `job_idle` on the utilisation of the job's busiest device.

        Nothing is evaluated while a device's utilisation is unknown, as that may be the busy one.
        """
        loads = [usage.util for usage in job.holdings if usage.util is not None]
        if len(loads) == len(job.holdings):
            sample = Record("sample", time_us, job.tags, {"gpu_util_percent": max(loads)})
            self.engine.evaluate(_IDLE, sample)

    def evaluate_xid(self, event: Record) -> None:
        """Evaluate `xid_across_jobs` on an Xid that has hit exactly one job.

        Programs cause these Xids. If different jobs get them on one GPU, the GPU may be at fault.
        """
        tags, options = event.tags, self._options
        if "job_id" not in tags or fault_info("xid", tags.get("code", "")).cause != "app":
            return
        gpus = self._last_xids.setdefault(tags["host"], {})
        since_us = event.time_us - microseconds(options.xid_within)
        jobs = {job: at for job, at in gpus.get(tags["id"], {}).items() if at >= since_us}
        jobs.pop(tags["job_id"], None)  # The job moves to the end, among the most recent.
        jobs[tags["job_id"]] = event.time_us
        gpus[tags["id"]] = dict(list(jobs.items())[-MOST_XID_JOBS:])
        if len(jobs) < options.xid_jobs:
            return
        within, named = format_duration(options.xid_within), ", ".join(list(jobs)[-4:])
        message = f"{len(jobs)} jobs have had application Xids on this GPU within {within}: {named}"
        tags = {tag: text for tag, text in tags.items() if tag != "code"}
        tags["event"] = _XID_ACROSS_JOBS
        derived = Record("event", event.time_us, tags, {"message": message})
        self.engine.evaluate(_XID_ACROSS_JOBS, derived)

    def resolve_for(self, job: Job, time_us: int) -> None:
        """Resolve the alerts of a job that has stopped, and drop its state."""
        states, series = self.engine.states, (job.tags["host"], "job", job.id)
        if state := states.get(series):
            keys, how = list(state.alerts), "the job has ended"
            self.engine.lifecycle.resolve_all(state, keys, time_us, "expired", how)
            states.remove(series)

    def report_too_many_jobs(self, start: Record, most: int) -> None:
        """Raise `jobs_uncounted` for a job whose start found no room."""
        name = shorten(start.tags["id"], 80)
        message = (
            f"the job {name!r} is not counted, as {most:,} jobs are running, which is the limit; "
            "end those that are over with `gpustream job stop`"
        )
        self._raise_on_node(UNCOUNTED, start.tags, start.time_us, message)

    def report_unknown_devices(self, job: Job, names: list[str], time_us: int) -> None:
        """Raise `job_gpu_unknown` for a job that was given GPUs which give no samples."""
        message = (
            f"the job {shorten(job.id, 80)!r} is not billed for {shorten(', '.join(names), 200)}, "
            "as no such GPU gives samples; compare the scheduler's GPUs with `gpustream devices`"
        )
        self._raise_on_node(_UNKNOWN_GPU, job.tags, time_us, message)

    def _raise_on_node(self, rule: str, tags: dict[str, str], time_us: int, message: str) -> None:
        """Raise a rule's alert. Its event is not emitted, since a replay would derive it again."""
        if self._throttle.allows():
            logger.warning("%s: %s", tags["host"], message)
        node_tags = node_tags_in(tags)
        derived = jobs_uncounted(time_us, tags["host"], message).with_tags(node_tags)
        node = self.engine.states[derived.series]
        node.tags = node.tags or derived.tags
        self.engine.evaluate(rule, derived)


def _rules(options: JobsOptions) -> tuple[Rule, ...]:
    rules = []
    if options.idle_for:
        idle = Rule(
            name=_IDLE,
            field="gpu_util_percent",
            below=options.idle_below,
            for_=options.idle_for,
            severity="info",
            message=f"the job has held its GPUs idle for {format_duration(options.idle_for)}",
        )
        rules += [idle, Rule(name=GPU_IDLE, event=GPU_IDLE, severity="info")]
    if options.stall_for:
        rules.append(Rule(name=JOB_STALLED, event=JOB_STALLED, severity="warning"))
    if options.xid_jobs:
        name = _XID_ACROSS_JOBS
        rules.append(Rule(name=name, event=name, severity="warning", quiet=options.xid_within))
    return (
        *rules,
        Rule(name=UNCOUNTED, event=UNCOUNTED, severity="warning", quiet=_QUIET_SECONDS),
        # This is only info, since a pipeline that watches some of the GPUs often has such jobs.
        Rule(name=_UNKNOWN_GPU, event=_UNKNOWN_GPU, severity="info", quiet=_QUIET_SECONDS),
    )
