"""Evaluates the `event` condition: an event, such as an Xid, comes once or several times."""

from gpustream.alerts.conditions.base import AlertEnding, Condition
from gpustream.alerts.conditions.counting import add_to_window, quiet_us
from gpustream.alerts.lifecycle import AlertLifecycle
from gpustream.alerts.rules import Rule
from gpustream.alerts.state import Alert, RuleState, SeriesState, location_of
from gpustream.records import SEVERITIES, Record, Value
from gpustream.units import format_duration

# The driver does not say why a GPU is unavailable, so this event's action is only a guess.
_VAGUE_EVENT = ("gpu_unavailable", "driver")
_COPIED_VALUES = ("action", "detail", "pid", "process", "link", "gpu_instance", "compute_instance")


class EventCondition(Condition):
    """This keeps one alert for each code and severity of an event, and counts its repeats."""

    def __init__(self, rule: Rule, lifecycle: AlertLifecycle) -> None:
        super().__init__(rule, lifecycle)
        self._rules_by_code = {code: rule.for_code(code) for code in rule.per_code or ()}

    def how_alert_ends(self, alert: Record) -> AlertEnding | None:
        code = alert.tags.get("code", "")
        if not super().how_alert_ends(alert) or not (rule := self._rule_for(code)):
            return None
        return _ending(rule, code, alert.tags["severity"])

    def observe(self, state: SeriesState, event: Record) -> None:
        """Count an event of the rule's name, and fire or renew its alert."""
        code, now = event.tags.get("code", ""), event.time_us
        rule = self._rule_for(code)
        if not rule or event.rank < SEVERITIES.index(rule.min_severity or "info"):
            return
        amount = count if isinstance(count := event.values.get("count"), int) and count > 0 else 1
        severity = rule.severity or SEVERITIES[event.rank]
        key, until, quiet = _ending(rule, code, severity)
        self._lifecycle.resolve_if_quiet(state, key, now - 1)
        if key in state.alerts:
            self._lifecycle.renew(state, key, now, amount, quiet)
            return
        rule_state = state.rule_states.setdefault(key, RuleState())
        if not (reached := add_to_window(rule_state, now, amount, rule, rule.count or 1)):
            return
        del state.rule_states[key]
        since_us, total = reached
        message = str(event.values.get("message", f"{rule.event} {code}".strip()))
        if (rule.count or 1) > 1:
            message += f" ({total} times within {format_duration(rule.within or 0)})"
        values: dict[str, Value] = {"since_us": since_us, "message": rule.message or message}
        values |= {name: event.values[name] for name in _COPIED_VALUES if name in event.values}
        if rule.action:
            values["action"] = rule.action
        tags = event.tags | location_of(state.tags) | {"rule": rule.name, "severity": severity}
        del tags["event"]
        alert = Alert(tags, values, until, now, count=total)
        if (rule.event, code) == _VAGUE_EVENT:
            alert.is_action_firm = False
        self._lifecycle.begin(state, key, alert, rule.unless, quiet)

    def _rule_for(self, code: str) -> Rule | None:
        """Return the rule as it applies to one code, or None if that code is not wanted."""
        if code in self._rules_by_code:
            return self._rules_by_code[code]
        return self.rule.for_code(code)


def _ending(rule: Rule, code: str, severity: str) -> AlertEnding:
    # One code can be mild and later fatal, and an alert's tags never change. So the severity is
    # part of the key, and the fatal event gets an alert of its own.
    until = rule.until or ("reset" if severity == "critical" else "quiet")
    return AlertEnding(f"{rule.name}/{code}/{severity}", until, quiet_us(rule))
