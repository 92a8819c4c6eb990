"""Defines what every kind of condition has in common.

A condition object applies one rule to every series. It decides when the rule's fault is there, and
leaves firing, suppression and resolving to `AlertLifecycle`. What it must remember about a series
goes into that series' `RuleState`, which is saved across restarts.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from gpustream.alerts.lifecycle import FLAPPING_FACTOR, AlertLifecycle, note_relapse
from gpustream.alerts.rules import Number, Rule
from gpustream.alerts.state import Alert, RuleState, SeriesState, Until
from gpustream.fields import lookup
from gpustream.records import Record, Value
from gpustream.units import microseconds


class AlertEnding(NamedTuple):
    """This says under which key an alert is kept, and how it resolves."""

    key: str
    until: Until
    quiet_us: int = 0


class Condition:
    """This is the base class of all conditions."""

    def __init__(self, rule: Rule, lifecycle: AlertLifecycle) -> None:
        self.rule, self.name = rule, rule.name
        self._lifecycle = lifecycle

    def how_alert_ends(self, alert: Record) -> AlertEnding | None:
        """Return how an alert that another consumer fired under this rule's name will end.

        Return None if the rule has changed since, so that the alert is no longer its own.
        """
        if alert.values.get("field", "") != self.rule.own_field:
            return None
        return AlertEnding(self.name, "recovered")

    def forget(self, host: str) -> None:
        """Drop what the condition knows about a host outside the series' states."""

    def snapshot_host(self, host: str) -> Any:
        """Return what `forget` would drop, for a Kafka partition's next owner, or None."""
        return None

    def restore_host(self, host: str, snapshot: Any) -> None:
        """Carry on from what `snapshot_host` returned, once the series' states are restored."""


class FieldCondition(Condition, ABC):
    """This is a condition on one field of the samples."""

    absent_value: Number | None = None
    """This stands in for the field in a sample that lacks it. With None, the sample is skipped."""

    def __init__(self, rule: Rule, lifecycle: AlertLifecycle) -> None:
        super().__init__(rule, lifecycle)
        self.field, self.entities = rule.own_field, rule.entity
        self._keep_us = microseconds(rule.keep_for or 0)
        self._when_field = lookup.canonical(rule.when.field) if rule.when else ""

    @abstractmethod
    def observe(
        self, state: SeriesState, rule_state: RuleState, sample: Record, value: Number
    ) -> None:
        """Evaluate the field's new value. `rule_state` still holds the previous value and time."""

    def _note_when(self, rule_state: RuleState, sample: Record) -> None:
        """Evaluate the rule's `when`, if this sample has its field."""
        when = self.rule.when
        if when and isinstance(other := sample.values.get(self._when_field), Number):
            is_met = other < (when.below or 0) if when.above is None else other > when.above
            rule_state.when_holds, rule_state.is_when_known = is_met, True

    def _recover(
        self, state: SeriesState, rule_state: RuleState, key: str, now: int, how: str
    ) -> None:
        """Report that the condition has ended, and note when, in case it comes back."""
        if self._keep_us and state.alerts[key].fired_us is not None:
            rule_state.recovered_us = now
        self._lifecycle.recover(state, key, now, how, self._keep_us)

    def _note_if_flapping(self, rule_state: RuleState, alert: Alert, since_us: int) -> None:
        """Count a new alert as a relapse if the last one resolved only a short time ago."""
        recovered_us = rule_state.recovered_us
        if recovered_us and since_us - recovered_us < FLAPPING_FACTOR * self._keep_us:
            note_relapse(alert)

    def _tags(self, state: SeriesState) -> dict[str, str]:
        """Return the tags of a new alert."""
        return state.tags | {"rule": self.name, "severity": self.rule.severity or "warning"}

    def _values(self, since_us: int, message: str, value: Number) -> dict[str, Value]:
        """Return the values of a new alert. `message` is used if the rule has none of its own."""
        rule = self.rule
        values: dict[str, Value] = {"since_us": since_us, "message": rule.message or message}
        values |= {"field": self.field, "value": float(value)}
        return values | {"action": rule.action} if rule.action else values
