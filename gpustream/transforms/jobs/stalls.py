"""Raises `job_stalled` and `job_gpu_idle`, from what each of a job's GPUs is doing on this host."""

from statistics import median_low

from gpustream.alerts.engine import RuleEngine
from gpustream.alerts.state import Alert, SeriesState
from gpustream.jobs.activity import Activity
from gpustream.jobs.totals import DeviceUsage, Job
from gpustream.records import JOB_STALLED, Severity, Value
from gpustream.transforms.jobs.options import JobsOptions
from gpustream.units import format_duration, microseconds
from gpustream.wording import listed

GPU_IDLE = "job_gpu_idle"
_ACTIVE_SECONDS = 30.0
_ODD_SHARE_OF_POWER = 2.0

_Gpus = list[tuple[DeviceUsage, Activity]]


class Stalls:
    """This fires and resolves the two alerts. Their rules in the engine only give them names."""

    def __init__(self, engine: RuleEngine, options: JobsOptions) -> None:
        self._engine, self._options = engine, options

    def evaluate(self, job: Job, time_us: int) -> None:
        """Judge a job after a poll of its GPUs. One that shares a GPU is not judged."""
        gpus = [(holding, holding.activity) for holding in job.holdings if holding.activity]
        if len(gpus) == len(job.holdings):
            if self._options.stall_for:
                self._evaluate_stall(job, gpus, time_us)
            if self._options.idle_for and len(gpus) > 1:
                self._evaluate_idle_gpus(job, gpus, time_us)
            for rule in (JOB_STALLED, GPU_IDLE):
                if state := self._state_if_firing(job, rule):
                    self._engine.lifecycle.renew(state, rule, time_us)
        else:
            for rule in (JOB_STALLED, GPU_IDLE):
                self._resolve(
                    job, rule, time_us, "it now shares a GPU, and is not judged", "expired"
                )

    def _evaluate_stall(self, job: Job, gpus: _Gpus, time_us: int) -> None:
        """A job is stalled if none of its GPUs is working, and some are waiting."""
        quiet = min(activity.quiet_seconds for _, activity in gpus)
        states = {activity.state for _, activity in gpus}
        if quiet and "down" in states and "waiting" not in states:
            return  # A GPU that cannot be read is not known to have stopped waiting.
        if not quiet or "waiting" not in states:
            how = "its GPUs no longer wait" if quiet else "its GPUs are working again"
            self._resolve(job, JOB_STALLED, time_us, how)
            return
        seconds = min(quiet, max(activity.waiting_seconds for _, activity in gpus))
        is_firing = self._state_if_firing(job, JOB_STALLED)
        worked = max(activity.working_seconds for _, activity in gpus)
        is_known = worked >= min(_ACTIVE_SECONDS, self._options.stall_for)
        if not is_firing and not (is_known and seconds >= self._options.stall_for):
            return
        for holding, activity in gpus:
            holding.stalled_seconds += min(activity.uncounted_waiting_seconds, quiet)
            activity.uncounted_waiting_seconds = 0.0
        if not is_firing:
            values = _describe_stall(gpus, self._options.stall_for)
            self._fire(job, JOB_STALLED, "warning", time_us, seconds, values)

    def _evaluate_idle_gpus(self, job: Job, gpus: _Gpus, time_us: int) -> None:
        seconds = self._options.idle_for
        idle = [holding for holding, activity in gpus if activity.idle_seconds >= seconds]
        if not idle:
            self._resolve(job, GPU_IDLE, time_us, "it now uses all its GPUs")
        elif len(idle) == len(gpus):
            self._resolve(job, GPU_IDLE, time_us, "all its GPUs are idle now", "superseded")
        # After a pause of the whole job, its GPUs do not all start again in the same instant.
        elif not self._state_if_firing(job, GPU_IDLE) and any(
            activity.working_streak_seconds >= min(seconds, _ACTIVE_SECONDS) for _, activity in gpus
        ):
            message = (
                f"the job has left GPU {_indexes(idle)} idle for {format_duration(seconds)}, and "
                f"uses only {len(gpus) - len(idle)} of its {len(gpus)} GPUs here"
            )
            values: dict[str, Value] = {"message": message}
            values["devices"] = ",".join(holding.id for holding in idle)
            self._fire(job, GPU_IDLE, "info", time_us, seconds, values)

    def _state_if_firing(self, job: Job, rule: str) -> SeriesState | None:
        state = self._engine.states.get((job.tags["host"], "job", job.id))
        return state if state and rule in state.alerts else None

    def _fire(
        self,
        job: Job,
        rule: str,
        severity: Severity,
        time_us: int,
        seconds: float,
        values: dict[str, Value],
    ) -> None:
        state = self._engine.states[job.tags["host"], "job", job.id]
        state.tags, tags = job.tags, job.tags | {"rule": rule, "severity": severity}
        if any("simulated" in holding.tags for holding in job.holdings):
            tags["simulated"] = "true"
        values = {"since_us": time_us - microseconds(seconds), **values}
        self._engine.lifecycle.begin(state, rule, Alert(tags, values, "recovered", time_us), None)

    def _resolve(
        self, job: Job, rule: str, time_us: int, how: str, reason: str = "recovered"
    ) -> None:
        if state := self._state_if_firing(job, rule):
            self._engine.lifecycle.resolve(state, rule, time_us, reason, how)


def _describe_stall(gpus: _Gpus, seconds: float) -> dict[str, Value]:
    """Return the alert's values. A GPU that has worked, and is not waiting, is a suspect."""
    waiting = [activity for _, activity in gpus if activity.state == "waiting"]
    watts = median_low(each.waiting_watts for each in waiting)
    working_watts = sum(each.working_watts for each in waiting) / len(waiting)
    message = (
        f"the job has made no progress for {format_duration(seconds)}: its GPUs read busy, but "
        f"touch no memory, and draw {watts:.0f} W against {working_watts:.0f} W at work"
    )
    down = [holding for holding, activity in gpus if activity.state == "down"]
    idle = [holding for holding, each in gpus if each.state == "idle" and each.has_worked]
    hungry = [
        holding
        for holding, each in gpus
        if each.state == "waiting" and each.waiting_watts > _ODD_SHARE_OF_POWER * watts
    ]
    if not (odd := down or idle or hungry) or len(odd) > len(waiting):
        return {"message": f"{message}; no GPU on this node stands out"}
    what = "lost" if down else "idle" if idle else "drawing far more power"
    subject = f"GPUs {_indexes(odd)} are" if len(odd) > 1 else f"GPU {_indexes(odd)} is"
    reason = f"{subject} {what}, while the others wait"
    return {
        "message": f"{message}; the suspect: {reason}",
        "suspect": ",".join(holding.id for holding in odd),
        "suspect_host": odd[0].tags["host"],
        "suspect_reason": reason,
    }


def _indexes(holdings: list[DeviceUsage]) -> str:
    return listed([holding.tags.get("index", holding.id) for holding in holdings])
