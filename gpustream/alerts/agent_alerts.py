"""Fires and resolves the alerts that the agent raises about itself, such as `source_down`.

These do not come from rules on records. The runtime reports each problem of a source, a sink or the
disk, and this module waits until the problem has lasted, by the real clock. Each alert is known by
its rule and by the name of the component that it is about.
"""

import hashlib
import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from gpustream.alerts.kernel_log_rules import UNUSABLE_DRIVER, UNUSABLE_GPU
from gpustream.alerts.presentation import fill
from gpustream.alerts.record import SUPERSEDED, resolution
from gpustream.alerts.rules import RuleSettings
from gpustream.node import now_us
from gpustream.records import AGENT_RULES, FIRING, SINK_DOWN, SOURCE_DOWN, Record, Severity, Value

# Each of these alerts says why the GPUs cannot be read, which is more use than `source_down`.
_EXPLAINS_UNREADABLE_GPUS = {*UNUSABLE_DRIVER, *UNUSABLE_GPU, "xid/79"}

# A copy that was frozen is back in its group within this time, if the brokers answer.
_LONGEST_HOLD_SECONDS = 30.0


class _Problem(NamedTuple):
    since: float
    """The problem began at this monotonic time. `since_us` is the same moment by the wall clock."""
    since_us: int
    message: str
    severity: Severity
    grace_seconds: float
    total: int = 0


class _HeldResolution(NamedTuple):
    until: float
    reason: str
    how: str


class AgentAlerts:
    """This turns reports of problems into alerts, which it hands to `emit`."""

    def __init__(
        self,
        host: str,
        tags: dict[str, str],
        emit: Callable[[list[Record]], None],
        all_firing: Callable[[], list[Record]],
    ) -> None:
        """`all_firing` must return every alert that is firing, including those of rules."""
        self._host, self._emit, self._all_firing = host, emit, all_firing
        self._tags = tags
        self._settings: dict[str, RuleSettings | None] = {}
        self._firing: dict[tuple[str, str], Record] = {}
        self._problems: dict[tuple[str, str], _Problem] = {}
        self._last_us = 0
        self.may_have_been_resolved: Callable[[Record], bool] = lambda alert: False
        """A Kafka consumer sets this, since another that takes it for dead resolves its alerts."""
        self._held: dict[tuple[str, str], _HeldResolution] = {}

    def restore(self, alerts: Iterable[Record]) -> None:
        """Pick the agent's own alerts out of those that an earlier run left firing."""
        for alert in alerts:
            # A user's rule on `internal` samples may have one of these names, but adds `role`.
            is_own = alert.tags["entity"] == "component" and "role" not in alert.tags
            if is_own and (rule := alert.tags.get("rule", "")) in AGENT_RULES:
                self._firing.setdefault((rule, alert.tags["id"]), alert)

    def configure(
        self,
        settings: dict[str, RuleSettings | None],
        tags: dict[str, str],
        sources: set[str],
        sinks: set[str],
    ) -> None:
        """Take a pipeline's settings and tags. A setting of None turns its rule off.

        An alert whose rule is off, or whose source or sink has gone, is dropped here. The pipeline
        then resolves it, as it does for any rule that was removed.
        """
        components = {SOURCE_DOWN: sources, SINK_DOWN: sinks}

        def is_kept(rule: str, component: str) -> bool:
            return self._is_on(rule) and (rule not in components or component in components[rule])

        self._settings, self._tags = settings, tags
        self._firing = {key: alert for key, alert in self._firing.items() if is_kept(*key)}
        self._problems = {key: problem for key, problem in self._problems.items() if is_kept(*key)}

    def alerts(self) -> list[Record]:
        """Return the agent's alerts that are firing."""
        return list(self._firing.values())

    @property
    def has_problems(self) -> bool:
        """This is true while any of the agent's alerts is firing, or waiting to fire."""
        return bool(self._firing or self._problems)

    def firing(self, rule: str, component: str) -> Record | None:
        """Return this rule's alert on this component, if it is firing."""
        return self._firing.get((rule, component))

    def is_reported(self, rule: str, component: str) -> bool:
        """Return whether a problem has been reported, whether or not its alert has fired yet."""
        return (rule, component) in self._problems

    def report(
        self,
        rule: str,
        component: str,
        message: str,
        severity: Severity = "warning",
        grace_seconds: float = 0.0,
        count: int = 0,
    ) -> None:
        """Report that a component has a problem. The alert fires once that has lasted the grace.

        The pipeline's own settings override `severity` and `grace_seconds`. A `count` updates an
        alert that is already firing, together with its message.
        """
        if not self._is_on(rule):
            return
        key = rule, component
        self._held.pop(key, None)
        first = self._problems.get(key) or _Problem(
            time.monotonic(), now_us(), message, severity, grace_seconds
        )
        self._problems[key] = first._replace(message=message, severity=severity, total=count)
        if count and (alert := self._firing.get(key)):
            shown = self._settings_of(rule).message or message
            self._firing[key] = alert.with_values(alert.values | {"count": count, "message": shown})
        self.fire_due()

    def withdraw(self, rule: str, component: str) -> None:
        """Forget a reported problem, so that its grace starts again. A firing alert stays."""
        self._problems.pop((rule, component), None)

    def recover(self, rule: str, component: str) -> None:
        """Report that a component works, which resolves its alert if that has fired."""
        self.resolve(rule, component, "recovered", "it works again")

    def resolve(self, rule: str, component: str, reason: str, how: str) -> None:
        """Forget a problem, and resolve its alert if that has fired.

        If another copy may have resolved the alert already, this waits a while to find that out.
        """
        self.withdraw(rule, component)
        key, now = (rule, component), time.monotonic()
        held = self._held.pop(key, _HeldResolution(now + _LONGEST_HOLD_SECONDS, reason, how))
        if not (alert := self._firing.get(key)):
            return
        if reason != "cleared" and now < held.until and self.may_have_been_resolved(alert):
            self._held[key] = held
        else:
            del self._firing[key]
            self._emit([resolution(alert, self._next_time(), reason, how)])

    def resolve_all(self, how: str) -> None:
        """Resolve every alert, because the agent is stopping and will not remember them."""
        firing, self._firing, self._problems = self._firing, {}, {}
        self._emit([resolution(alert, now_us(), "removed", how) for alert in firing.values()])

    def fire_again(self, alert_ids: Collection[Value], how: str) -> None:
        """Resolve these alerts as another Kafka consumer has, and fire anew if they still hold."""
        for key, alert in list(self._firing.items()):
            if alert.values["alert_id"] in alert_ids:
                del self._firing[key]
                self._emit([resolution(alert, self._next_time(), "removed", how)])
        self.fire_due()

    def fire_due(self) -> None:
        """Fire the alerts whose problems have lasted long enough, or have changed in severity.

        Also send the resolutions that no longer need to be held.
        """
        for key, held in list(self._held.items()):
            self.resolve(*key, held.reason, held.how)
        for (rule, component), problem in list(self._problems.items()):
            settings = self._settings_of(rule)
            grace = problem.grace_seconds if settings.for_ is None else settings.for_
            severity, old = settings.severity or problem.severity, self.firing(rule, component)
            if time.monotonic() - problem.since < grace:
                continue
            if old and old.tags["severity"] == severity:
                continue
            if rule == SOURCE_DOWN and problem.severity == "critical" and self._is_explained():
                continue
            alert = self._new_alert(rule, component, problem, severity)
            self._firing[rule, component] = alert
            ended = [resolution(old, alert.time_us, "superseded", SUPERSEDED)] if old else []
            self._emit([alert, *ended])

    def _new_alert(self, rule: str, component: str, problem: _Problem, severity: str) -> Record:
        settings, now = self._settings_of(rule), self._next_time()
        tags = {"host": self._host, "entity": "component", "id": component, "rule": rule}
        alert_id = hashlib.blake2b(repr((tags, now)).encode(), digest_size=8).hexdigest()
        values: dict[str, Value] = {"alert_id": alert_id, "state": FIRING}
        tags |= {"severity": severity} | (settings.labels or {})
        message = settings.message and fill(settings.message, self._tags | tags)
        values |= {"since_us": problem.since_us, "message": message or problem.message}
        if settings.runbook_url:
            values["runbook_url"] = settings.runbook_url
        if settings.action:
            values["action"] = settings.action
        if problem.total:
            values["count"] = problem.total
        return Record("alert", now, tags, values).with_tags(self._tags)

    def _is_explained(self) -> bool:
        """Return whether an alert from the kernel log has said why the GPUs cannot be read."""
        return any(
            alert.tags["host"] == self._host and alert.tags.get("severity") == "critical"
            for alert in self._all_firing()
            if (rule := alert.tags.get("rule")) in _EXPLAINS_UNREADABLE_GPUS
            or f"{rule}/{alert.tags.get('code')}" in _EXPLAINS_UNREADABLE_GPUS
        )

    def _settings_of(self, rule: str) -> RuleSettings:
        return self._settings.get(rule) or RuleSettings()

    def _is_on(self, rule: str) -> bool:
        return self._settings.get(rule, True) is not None

    def _next_time(self) -> int:
        """Return the present time, but never the same microsecond twice."""
        self._last_us = max(now_us(), self._last_us + 1)
        return self._last_us
