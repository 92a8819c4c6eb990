"""Raises `sink_down` for a sink that keeps failing, and resolves it when the sink works."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass

from gpustream.alerts.agent_alerts import AgentAlerts
from gpustream.records import SINK_DOWN, Severity
from gpustream.runtime.running_sink import RunningSink
from gpustream.timings import Timings
from gpustream.wording import counted, shorten

RELAPSE_SECONDS = 600.0
"""A `sink_down` that fires again within this long ends only once the sink has worked as long."""


@dataclass(slots=True)
class _History:
    failed_at: float = -math.inf
    recovered_at: float = -math.inf
    is_flapping: bool = False


class SinkDownCheck:
    """This remembers each sink's last failure and recovery, to hold the alert of one that flaps."""

    def __init__(self, alerts: AgentAlerts, timings: Timings) -> None:
        self._alerts, self._timings = alerts, timings
        self._histories: dict[str, _History] = defaultdict(_History)

    def review(self, sink: RunningSink) -> None:
        """Bring the sink's alert up to date."""
        history, now = self._histories[sink.name], time.monotonic()
        if sink.delivery:
            sink.delivery.health.check_backlog()
        is_firing = self._alerts.firing(SINK_DOWN, sink.name) is not None
        if problem := sink.problem():
            if not is_firing:
                history.is_flapping = now - history.recovered_at < RELAPSE_SECONDS
            history.failed_at = now
            self._report(sink, problem, history.is_flapping)
            return
        is_on_probation = history.is_flapping and now - history.failed_at < RELAPSE_SECONDS
        # Unless the sink has worked, each restart would resolve the alert of one that is down.
        if is_firing and sink.has_worked() and not is_on_probation:
            history.recovered_at = now
            self._alerts.recover(SINK_DOWN, sink.name)
        self._alerts.withdraw(SINK_DOWN, sink.name)

    def _report(self, sink: RunningSink, problem: str, is_flapping: bool) -> None:
        queued = sink.delivery.queue.counts.queued if sink.delivery else 0
        backlog = f" ({counted(queued, 'record')} queued)" if queued else ""
        state = "keeps failing and recovering" if is_flapping else "is failing"
        message = f"the sink {sink.name} {state}: {shorten(problem, 400)}{backlog}"
        # While a pager is down, no fault would wake anybody. So this is critical, to page through
        # another sink.
        is_pager = sink.sink.kinds() == ("alert",) and not sink.is_local
        severity: Severity = "critical" if is_pager else "warning"
        self._alerts.report(SINK_DOWN, sink.name, message, severity, self._timings.sink_down_after)
