"""The alerts that the agent raises about itself, such as `source_down`."""

import hashlib
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpustream.alerts.kernel_log_rules import UNUSABLE_DRIVER, UNUSABLE_GPU
from gpustream.alerts.rules import RuleSettings
from gpustream.node import now_us
from gpustream.records import AGENT_RULES, SINK_DOWN, SOURCE_DOWN, Record, Severity, Value

_REASONS = {*UNUSABLE_DRIVER, *UNUSABLE_GPU, "xid/79"}


class _Waiting(NamedTuple):
    since: float
    since_us: int
    problem: str
    severity: Severity
    grace: float
    total: int = 0


class AgentAlerts:
    def __init__(
        self,
        host: str,
        tags: dict[str, str],
        emit: Callable[[list[Record]], None],
        active: Callable[[], list[Record]],
    ) -> None:
        """`active` returns every alert that is firing."""
        self._active = active
        self._host, self.tags, self._emit = host, tags, emit
        self._firing: dict[tuple[str, str], Record] = {}
        self._settings: dict[str, RuleSettings | None] = {}
        self._waiting: dict[tuple[str, str], _Waiting] = {}
        self._last_us = 0

    def restore(self, alerts: Iterable[Record]) -> None:
        for alert in alerts:
            # A user's own rule may have one of these names, or another host's agent raised it.
            is_own = alert.tags["entity"] == "component" and "role" not in alert.tags
            if is_own and (rule := alert.tags.get("rule", "")) in AGENT_RULES:
                self._firing.setdefault((rule, alert.tags["id"]), alert)

    def configure(
        self, settings: dict[str, RuleSettings | None], sources: set[str], sinks: set[str]
    ) -> None:
        """Take a pipeline's settings, and drop the alerts whose rule is off or part has gone."""
        parts = {SOURCE_DOWN: sources, SINK_DOWN: sinks}

        def is_kept(rule: str, component: str) -> bool:
            return self._is_on(rule) and (rule not in parts or component in parts[rule])

        self._settings = settings
        self._firing = {key: alert for key, alert in self._firing.items() if is_kept(*key)}
        self._waiting = {key: one for key, one in self._waiting.items() if is_kept(*key)}

    def end_all(self, how: str) -> None:
        firing, self._firing, self._waiting = self._firing, {}, {}
        self._emit([resolution(alert, now_us(), "removed", how) for alert in firing.values()])

    def alerts(self) -> list[Record]:
        return list(self._firing.values())

    @property
    def is_any_pending(self) -> bool:
        return bool(self._firing or self._waiting)

    def firing(self, rule: str, component: str) -> Record | None:
        return self._firing.get((rule, component))

    def is_waiting(self, rule: str, component: str) -> bool:
        return (rule, component) in self._waiting

    def stop_waiting(self, rule: str, component: str) -> None:
        self._waiting.pop((rule, component), None)

    def end(self, rule: str, component: str, reason: str, how: str) -> None:
        self.stop_waiting(rule, component)
        if alert := self._firing.pop((rule, component), None):
            self._emit([resolution(alert, self._next_time(), reason, how)])

    def report(
        self,
        rule: str,
        component: str,
        problem: str | None,
        severity: Severity = "warning",
        grace: float = 0.0,
        count: int = 0,
    ) -> None:
        """Say that a component has a problem, or with None that it works.

        `severity`, and the `grace` in seconds before the alert fires, apply unless the pipeline
        sets its own. A `count` brings an alert that is firing up to date, with its message.
        """
        key = rule, component
        if not problem:
            self.end(rule, component, "recovered", "it works again")
        elif self._is_on(rule):
            first = self._waiting.get(key) or _Waiting(
                time.monotonic(), now_us(), "", severity, grace
            )
            self._waiting[key] = first._replace(problem=problem, severity=severity, total=count)
            if count and (alert := self._firing.get(key)):
                message = (self._settings.get(rule) or RuleSettings()).message or problem
                self._firing[key] = alert.with_values(
                    alert.values | {"count": count, "message": message}
                )
            self.fire_due()

    def fire_due(self) -> None:
        """Raise the alerts whose problems have lasted long enough."""
        for key, waiting in list(self._waiting.items()):
            settings = self._settings.get(key[0]) or RuleSettings()
            wait = waiting.grace if settings.for_ is None else settings.for_
            severity, old = settings.severity or waiting.severity, self._firing.get(key)
            if time.monotonic() - waiting.since < wait or (
                old and old.tags["severity"] == severity
            ):
                continue
            if key[0] == SOURCE_DOWN and waiting.severity == "critical" and self._is_explained():
                continue
            now = self._next_time()
            tags = {"host": self._host, "entity": "component", "id": key[1], "rule": key[0]}
            digest = hashlib.blake2b(repr((tags, now)).encode(), digest_size=8).hexdigest()
            values: dict[str, Value] = {"alert_id": digest, "state": "firing"}
            values |= {"since_us": waiting.since_us, "message": settings.message or waiting.problem}
            values |= {"action": settings.action} if settings.action else {}
            values |= {"count": waiting.total} if waiting.total else {}
            alert = Record("alert", now, tags | {"severity": severity}, values).with_tags(self.tags)
            self._firing[key] = alert
            ended = [resolution(old, now, "superseded", "a new alert replaces this")] if old else []
            self._emit([alert, *ended])

    def _is_explained(self) -> bool:
        """Return whether an alert from the kernel log has said why the GPUs cannot be read."""
        return any(
            alert.tags["host"] == self._host and alert.tags.get("severity") == "critical"
            for alert in self._active()
            if (rule := alert.tags.get("rule")) in _REASONS
            or f"{rule}/{alert.tags.get('code')}" in _REASONS
        )

    def _is_on(self, rule: str) -> bool:
        return self._settings.get(rule, True) is not None

    def _next_time(self) -> int:
        self._last_us = max(now_us(), self._last_us + 1)
        return self._last_us


def resolution(alert: Record, time_us: int, reason: str, how: str) -> Record:
    message = f"{alert.values.get('message', '')}; {how}"
    values = alert.values | {"state": "resolved", "message": message, "reason": reason}
    return Record("alert", max(time_us, alert.time_us + 1), alert.tags, values)
