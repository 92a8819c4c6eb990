"""Evaluates the default rules whose severity and advice depend on what the GPU reports.

Such a rule has a function in place of a limit (see `alerts/diagnoses.py`). The function looks at a
sample and returns a diagnosis, or None if all is well. The condition waits until the diagnosis has
lasted, fires its alert, and resolves that when the diagnosis has gone. While it waits, the node's
health is unknown.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpustream.alerts.baselines import Baselines
from gpustream.alerts.conditions.base import FieldCondition
from gpustream.alerts.lifecycle import AlertLifecycle
from gpustream.alerts.record import NO_LONGER_THE_CASE
from gpustream.alerts.rules import Number, Rule
from gpustream.alerts.state import Alert, RuleState, SeriesState
from gpustream.options import OptionError
from gpustream.records import Action, Entity, Record, Severity, Value
from gpustream.units import microseconds
from gpustream.wording import listed

_SETTINGS = ("severity", "action", "message", "unless", "for_", "keep_for")
# GPUs whose equal diagnoses begin within this time are taken to have one cause.
_TOGETHER_US = 60_000_000
# A diagnosis whose field the GPU has not given for this long is no longer waited for.
_FIELD_GONE_US = 300_000_000


class Diagnosis(NamedTuple):
    """This says what is wrong with a GPU, how bad that is, what to do, and which field shows it."""

    message: str
    severity: Severity
    action: Action
    field: str
    max_wait_seconds: float | None = None
    """If a start-up cannot explain the fault, this cuts the rule's `for` short."""
    can_be_accepted: bool = False
    """This is true if the machine may be built this way, so that `clear` can accept the state."""


class Evidence(NamedTuple):
    """This is what a diagnosis function may look at: a sample's values, and the GPU's past."""

    values: Mapping[str, Value]
    state: SeriesState
    rule_state: RuleState
    baselines: Baselines
    lifecycle: AlertLifecycle

    def other_gpus(self) -> list[SeriesState]:
        """Return the states of the host's other GPUs."""
        states = self.lifecycle.states.of(self.state.tags["host"])
        return [
            other
            for other in states
            if other is not self.state and other.tags.get("entity") == "gpu"
        ]


class DiagnosisRule(Rule):
    """This is a default rule that has a function in place of a limit. Users cannot write one."""

    diagnose: Callable[[Evidence], Diagnosis | None]
    any_of: tuple[str, ...]
    """The function looks at these fields. A GPU needs only one of them for the rule to work."""
    on: Entity = "gpu"
    """The rule applies to this entity."""
    is_shared: bool = False
    """This is true if one cause often gives several GPUs the same diagnosis, which is then one
    alert."""

    def __post_init__(self) -> None:
        for key in self.given().keys() - {*_SETTINGS, "name", *DiagnosisRule.__annotations__}:
            key = key.removesuffix("_")
            allowed = ", ".join(name.removesuffix("_") for name in _SETTINGS)
            raise OptionError(f"this rule has no `{key}`; it takes {allowed}", key)

    @property
    def condition(self) -> str:
        return "state"

    def fields(self) -> dict[tuple[str, ...], str]:
        return {("field",): self.any_of[0]}

    def can_judge(self, fields: set[str]) -> bool:
        return not fields.isdisjoint(self.any_of)


class DiagnosisCondition(FieldCondition):
    """This keeps one alert on each GPU, and replaces it if its severity or action changes."""

    rule: DiagnosisRule
    absent_value = 0

    def __init__(self, rule: DiagnosisRule, lifecycle: AlertLifecycle) -> None:
        super().__init__(rule, lifecycle)
        self.entities = (rule.on,)
        self._baselines = Baselines(rule.name, lifecycle)
        self._fields = frozenset(rule.any_of)

    def observe(
        self, state: SeriesState, rule_state: RuleState, sample: Record, value: Number
    ) -> None:
        rule, now = self.rule, sample.time_us
        if state.is_down:  # Its links start again when it comes back.
            rule_state.since_us, rule_state.was_healthy = None, False
        if self._fields.isdisjoint(sample.values):
            return
        rule_state.compared_us = now
        diagnosis = rule.diagnose(
            Evidence(sample.values, state, rule_state, self._baselines, self._lifecycle)
        )
        if diagnosis is None:
            # A field that is absent from this sample says nothing about the alert that it raised.
            for key in self._keys(state):
                if state.alerts[key].values["field"] in sample.values:
                    self._recover(state, rule_state, key, now, NO_LONGER_THE_CASE)
            rule_state.since_us, rule_state.finding, rule_state.was_healthy = None, "", True
            return
        severity, action = rule.severity or diagnosis.severity, rule.action or diagnosis.action
        key = f"{rule.name}/{action}/{severity}"
        value = float(sample.values[diagnosis.field])
        rule_state.finding = diagnosis.message
        if alert := state.alerts.get(key):
            if alert.cause != diagnosis.message:
                alert.cause = diagnosis.message
                alert.values["message"] = rule.message or diagnosis.message
                self._lifecycle.apply_rule_settings(alert)
            alert.values |= {"field": diagnosis.field, "value": value}
            self._lifecycle.renew(state, key, now)
            return
        since_us = rule_state.since_us = now if rule_state.since_us is None else rule_state.since_us
        wait = rule.for_ or 0
        wait = wait if diagnosis.max_wait_seconds is None else min(wait, diagnosis.max_wait_seconds)
        if now - since_us < microseconds(wait):
            return
        rule_state.since_us = None
        values: dict[str, Value] = {"since_us": since_us, "action": action}
        values["message"] = rule.message or diagnosis.message + self._other_gpus_text(
            state, since_us
        )
        values |= {"field": diagnosis.field, "value": value}
        tags = state.tags | {"rule": rule.name, "severity": severity}
        alert = Alert(tags, values, "recovered", now)
        alert.gap_us = now - rule_state.time_us if rule_state.time_us >= 0 else 0
        alert.cause, alert.can_be_accepted = diagnosis.message, diagnosis.can_be_accepted
        alert.is_action_firm = True
        alert.shared_within_us = _TOGETHER_US if rule.is_shared else 0
        self._note_if_flapping(rule_state, alert, since_us)
        earlier = self._keys(state)
        self._lifecycle.supersede(state, earlier, key, alert, rule.unless)

    def waiting_for(self, state: SeriesState) -> str | None:
        """Return the message of a diagnosis that this GPU has, but that has not lasted long
        enough."""
        rule_state = state.rule_states.get(self.rule.name)
        if not rule_state or rule_state.since_us is None:
            return None
        return (
            rule_state.finding
            if rule_state.time_us - rule_state.compared_us < _FIELD_GONE_US
            else None
        )

    def _keys(self, state: SeriesState) -> list[str]:
        """Return the keys of this rule's alerts on the series."""
        return [key for key, alert in state.alerts.items() if alert.tags["rule"] == self.rule.name]

    def _other_gpus_text(self, state: SeriesState, since_us: int) -> str:
        """Name the GPUs that are about to get the same diagnosis, whose alerts this one
        suppresses."""
        message, name = state.rule_states[self.rule.name].finding, self.rule.name
        indexes = [
            other.tags.get("index", other.tags.get("id", "?"))
            for other in self._lifecycle.states.of(state.tags["host"])
            if (rule_state := other.rule_states.get(name)) and rule_state.since_us is not None
            if rule_state.finding == message and abs(rule_state.since_us - since_us) <= _TOGETHER_US
        ]
        if not indexes or not self.rule.is_shared:
            return ""
        return f" (the same on {'GPUs' if len(indexes) > 1 else 'GPU'} {listed(indexes, ', ')})"
