"""Resolves the alerts that were raised on a job's samples, when those samples end with the job.

Behind a filter on `job_id` or `user`, a GPU gives no sample once its job has ended, so nothing
would ever show that the alert's condition is over. If the GPU's samples do go on, the alert is
about the GPU, and stays.
"""

from gpustream import events
from gpustream.alerts.external_resolutions import restart_waits
from gpustream.alerts.lifecycle import AlertLifecycle
from gpustream.alerts.state import SeriesState
from gpustream.records import Record, Series

_LEAST_WAIT_US = 2_000_000
_FIRST_WAIT_US = 15_000_000


class EndedJobs:
    """This watches each series for a few intervals after the job that it names has ended."""

    def __init__(self, lifecycle: AlertLifecycle) -> None:
        self._lifecycle = lifecycle
        self.awaited: set[Series] = set()
        """These series have a `job_ended_us`, and it is not yet known whether their samples go
        on."""

    def note_job_change(self, record: Record) -> None:
        """Start watching the series of any job that this event or `job` record shows to be over."""
        what = record.values.get("state") if record.kind == "job" else record.tags.get("event")
        if what not in (events.JOB_STOP, "ended", events.BOOT):
            return
        host, job_id = record.tags["host"], record.tags.get("job_id")
        for state in self._lifecycle.states.of(host):
            named_job = state.tags.get("job_id")
            is_concerned = named_job and (named_job == job_id or what == events.BOOT)
            if is_concerned and state.is_sampled and not state.job_ended_us:
                state.job_ended_us = record.time_us
                self.awaited.add((host, state.tags["entity"], state.tags["id"]))

    def advance(self, time_us: int, host: str) -> None:
        """Decide on each of the host's watched series whose wait is over."""
        for series in sorted(series for series in self.awaited if series[0] == host):
            state = self._lifecycle.states.get(series)
            if not state or self._decide(state, time_us):
                self.awaited.remove(series)

    def _decide(self, state: SeriesState, time_us: int) -> bool:
        """Resolve the series' alerts if its samples have stopped. Return False if it is too
        soon."""
        standing = {key: alert for key, alert in state.alerts.items() if alert.until == "recovered"}
        gap_us = max((alert.gap_us for alert in standing.values()), default=0)
        wait_us = 3 * gap_us + _LEAST_WAIT_US if gap_us else _FIRST_WAIT_US
        sampled_us = max(
            [
                state.within_limits_us,
                *(rule_state.time_us for rule_state in state.rule_states.values()),
            ]
        )
        # The samples go on if they no longer name a job, or if they still come after the wait.
        if "job_id" in state.tags and sampled_us <= state.job_ended_us + wait_us:
            if time_us < (due_us := max(sampled_us, state.job_ended_us) + wait_us):
                return False
            how = "the job has ended, and no sample has come since"
            self._lifecycle.resolve_all(state, list(standing), due_us, "expired", how)
            restart_waits(state)
        state.job_ended_us = 0
        return True
