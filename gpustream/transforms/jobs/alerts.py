"""The alerts that take a knowledge of jobs."""

import logging
from typing import Annotated, Any

import msgspec

from gpustream.alerts.engine import RuleTransform
from gpustream.alerts.rules import Rule
from gpustream.component import Check
from gpustream.faults.catalog import fault_info
from gpustream.jobs.job_events import UNCOUNTED, jobs_uncounted
from gpustream.jobs.totals import Job
from gpustream.options import Duration, Span, between
from gpustream.records import OF_ONE_DEVICE, Record
from gpustream.throttle import Throttle
from gpustream.transforms.base import TransformOptions
from gpustream.units import format_duration, microseconds
from gpustream.wording import shorten

logger = logging.getLogger(__name__)

_IDLE, _ACROSS = "job_idle", "xid_across_jobs"
_UNKNOWN_GPU = "job_gpu_unknown"
_MOST_REMEMBERED = 100
_QUIET_SECONDS = 3600.0


class JobRuleOptions(TransformOptions):
    idle_below: Annotated[float, between(0, 100)] = 1.0
    """The utilisation, in percent, under which a GPU is idle."""
    idle_for: Duration = 1800.0
    """Before `job_idle` fires; `0` for never."""
    xid_jobs: Annotated[int, between(0, _MOST_REMEMBERED)] = 2
    """How many jobs must have application Xids on one GPU for `xid_across_jobs`; `0` for never."""
    xid_within: Span = 86400.0
    """The span for `xid_jobs`, and the quiet time that resolves its alert."""


def _rules(options: JobRuleOptions) -> tuple[Rule, ...]:
    idle = Rule(
        name=_IDLE,
        field="gpu_util_percent",
        below=options.idle_below,
        for_=options.idle_for,
        severity="info",
        message=f"the job has held its GPUs idle for {format_duration(options.idle_for)}",
    )
    across = Rule(name=_ACROSS, event=_ACROSS, severity="warning", quiet=options.xid_within)
    losses = (
        Rule(name=UNCOUNTED, event=UNCOUNTED, severity="warning", quiet=_QUIET_SECONDS),
        # Only info, since a pipeline that watches some of the GPUs has such jobs all the time.
        Rule(name=_UNKNOWN_GPU, event=_UNKNOWN_GPU, severity="info", quiet=_QUIET_SECONDS),
    )
    return (idle,) * bool(options.idle_for) + (across,) * bool(options.xid_jobs) + losses


class JobRules(RuleTransform):
    """Its rules are not applied to the stream's own records, but to what `jobs` makes of them."""

    options: JobRuleOptions
    watches_health = False

    def __init__(self, options: JobRuleOptions) -> None:
        super().__init__(options, _rules(options))
        self._throttle = Throttle()
        self._faulted: dict[str, dict[str, dict[str, int]]] = {}
        """By host and GPU: when each job last had an application's Xid there."""

    def check(self, check: Check) -> None:
        check.refuse_in_a_fleet("their job records pass through here")
        for rule in self.rules:
            check.claim(("rule", rule.name), f"an earlier rule is called {rule.name!r}", "type")

    def snapshot(self) -> Any:
        return super().snapshot() | {"faulted": self._faulted}

    def restore(self, snapshot: Any) -> None:
        super().restore(snapshot)
        saved = msgspec.convert(snapshot["faulted"], dict[str, dict[str, dict[str, int]]])
        self._faulted = saved | self._faulted

    def _judge_idleness(self, job: Job, time_us: int) -> None:
        """By its busiest device. One that cannot be read may be that one."""
        loads = [one.util for one in job.holdings if one.util is not None]
        if self._field_conditions and len(loads) == len(job.holdings):
            state = self._lifecycle.states[job.tags["host"], "job", job.id]
            state.tags = job.tags
            sample = Record("sample", time_us, job.tags, {"gpu_util_percent": max(loads)})
            self._judge(state, sample, self._field_conditions)

    def _forget_job(self, job: Job, time_us: int) -> None:
        if state := self._lifecycle.states.get(series := (job.tags["host"], "job", job.id)):
            self._lifecycle.end_all(state, list(state.alerts), time_us, "expired", "it has ended")
            self._lifecycle.states.remove(series)

    def _report_refusal(self, start: Record, most: int) -> None:
        name = shorten(start.tags["id"], 80)
        message = (
            f"the job {name!r} is not counted, as {most:,} jobs are running, which is the most; "
            "end those that are over with `gpustream job stop`"
        )
        self._raise(UNCOUNTED, start.tags, start.time_us, message)

    def _report_unknown_devices(self, job: Job, names: list[str], time_us: int) -> None:
        message = (
            f"the job {shorten(job.id, 80)!r} is not billed for {shorten(', '.join(names), 200)}, "
            "as no such GPU gives samples; compare the scheduler's GPUs with `gpustream devices`"
        )
        self._raise(_UNKNOWN_GPU, job.tags, time_us, message)

    def _raise(self, rule: str, tags: dict[str, str], time_us: int, message: str) -> None:
        """Run the rules on an event without emitting it, since a replay would produce it again."""
        if self._throttle.allows():
            logger.warning("%s: %s", tags["host"], message)
        common = {tag: text for tag, text in tags.items() if tag not in OF_ONE_DEVICE}
        finding = jobs_uncounted(time_us, tags["host"], message).with_tags(common)
        state = self._lifecycle.states[finding.series]
        state.tags = state.tags or finding.tags
        for judge in self._event_conditions[rule]:
            judge.observe(state, finding)

    def _judge_xid(self, event: Record) -> None:
        """Programs cause these. When they do so whatever the program, it may be the GPU."""
        tags, options = event.tags, self.options
        if "job_id" not in tags or fault_info("xid", tags.get("code", "")).cause != "app":
            return
        gpus = self._faulted.setdefault(tags["host"], {})
        since_us = event.time_us - microseconds(options.xid_within)
        jobs = {job: at for job, at in gpus.get(tags["id"], {}).items() if at >= since_us}
        jobs.pop(tags["job_id"], None)
        jobs[tags["job_id"]] = event.time_us
        gpus[tags["id"]] = dict(list(jobs.items())[-_MOST_REMEMBERED:])
        if len(jobs) < options.xid_jobs:
            return
        within, named = format_duration(options.xid_within), ", ".join(list(jobs)[-4:])
        message = f"{len(jobs)} jobs have had application Xids on this GPU within {within}: {named}"
        own = {tag: text for tag, text in tags.items() if tag != "code"} | {"event": _ACROSS}
        for judge in self._event_conditions[_ACROSS]:
            finding = Record("event", event.time_us, own, {"message": message})
            judge.observe(self._lifecycle.states[event.series], finding)
