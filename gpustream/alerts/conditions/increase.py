"""Evaluates the `increase` condition: a counter grows by some amount within a span of time."""

import math

from gpustream.alerts import counter_growth, reset_detection
from gpustream.alerts.conditions.base import AlertEnding, FieldCondition
from gpustream.alerts.conditions.counting import add_to_window, quiet_us
from gpustream.alerts.rules import Number, show
from gpustream.alerts.state import Alert, RuleState, SeriesState
from gpustream.records import Record, Value
from gpustream.units import format_duration


class IncreaseCondition(FieldCondition):
    """This fires when a counter grows enough. Its alert resolves when quiet, or at a reset."""

    drop_means_restart = True
    """If this is true, a deep drop of the counter is by itself proof that it has restarted."""

    def how_alert_ends(self, alert: Record) -> AlertEnding | None:
        if not super().how_alert_ends(alert):
            return None
        return AlertEnding(self.name, self.rule.until or "quiet", quiet_us(self.rule))

    def observe(
        self, state: SeriesState, rule_state: RuleState, sample: Record, value: Number
    ) -> None:
        rule, now = self.rule, sample.time_us
        if rule_state.time_us < 0 or (value == rule_state.value and not rule_state.fall):
            return
        amount, has_restarted = counter_growth.growth(
            state, rule_state, now, value, self.drop_means_restart
        )
        if has_restarted:
            self._on_restart(state, now, value)
        elif rule.until == "reset" and rule_state.time_us < state.reset_us:
            return  # These errors came before a reset, which has dealt with them.
        if amount > 0:
            self._grow(state, rule_state, now, value, amount)

    def _grow(
        self, state: SeriesState, rule_state: RuleState, now: int, value: Number, amount: Number
    ) -> None:
        """Add the counter's growth to its alert, or fire one if it has now grown enough."""
        rule = self.rule
        if alert := state.alerts.get(rule.name):
            alert.values["value"] = float(value)
            self._lifecycle.renew(state, rule.name, now, amount, quiet_us(rule))
        elif reached := add_to_window(rule_state, now, amount, rule, rule.increase or 0):
            since_us, total = reached
            # After a gap in the samples, the growth may have come at any time within that gap.
            gap, within = (now - rule_state.time_us) / 1e6, rule.within or 0
            span = format_duration(within if gap <= within else math.ceil(gap))
            message = f"{self.field} rose by {show(total)} within {span}"
            self._fire(state, self._values(since_us, message, value), now, total)

    def _fire(self, state: SeriesState, values: dict[str, Value], now: int, count: Number) -> None:
        rule = self.rule
        alert = Alert(self._tags(state), values, rule.until or "quiet", now, count=count)
        self._lifecycle.begin(state, rule.name, alert, rule.unless, quiet_us(rule))

    def _on_restart(self, state: SeriesState, time_us: int, value: Number) -> None:
        """Take a restarted counter as a reset of the GPU, unless the GPU still asks for one."""
        for key, alert in list(state.alerts.items()):
            if alert.tags["rule"] == self.name:
                alert.values["value"] = float(value)
                is_of_a_gpu = alert.tags["entity"] != "node"  # Anyone can zero the host's counters.
                if (
                    is_of_a_gpu
                    and alert.until == "reset"
                    and not reset_detection.awaits_reset(state, self.field)
                ):
                    how = f"{self.field} has started again from 0, so the GPU was reset"
                    self._lifecycle.resolve(state, key, time_us, "reset", how)
