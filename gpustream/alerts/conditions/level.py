"""Evaluates the conditions on a field's present value: `above`, `below`, `bits` and `unchanged`."""

from gpustream.alerts.conditions.base import FieldCondition
from gpustream.alerts.lifecycle import AlertLifecycle
from gpustream.alerts.record import NO_LONGER_THE_CASE
from gpustream.alerts.rules import SHARE_SPAN, Number, Rule, show
from gpustream.alerts.state import Alert, RuleState, SeriesState
from gpustream.fields.catalog import CLOCK_EVENT_BITS
from gpustream.fields.quantities import Quantity
from gpustream.records import Record, Value
from gpustream.units import format_duration, format_size, microseconds


class LevelCondition(FieldCondition):
    """This fires once the value has been bad for the rule's `for`, and resolves when it is not."""

    def __init__(self, rule: Rule, lifecycle: AlertLifecycle) -> None:
        super().__init__(rule, lifecycle)
        self._mask = rule.mask
        self._limit = rule.limit
        self._hold_us = microseconds(rule.for_ or 0)

    def observe(
        self, state: SeriesState, rule_state: RuleState, sample: Record, value: Number
    ) -> None:
        rule, now = self.rule, sample.time_us
        self._note_when(rule_state, sample)
        fallback = rule.when.otherwise if rule.when and not rule_state.is_when_known else None
        alert = state.alerts.get(rule.name)
        holds = self._holds(rule_state, sample, value, rule.clear if alert else None)
        if alert:
            alert.values["value"] = float(value)
            if holds:
                self._lifecycle.renew(state, rule.name, now)
            elif holds is not None:
                self._recover(state, rule_state, rule.name, now, self._describe_recovery(value))
            return
        holds = bool(holds) and (not rule.when or rule_state.when_holds or bool(fallback))
        if rule.share and (share := self._share_of_window(rule_state, now, holds)):
            message = self._message(rule_state, value).removesuffix(self._for_how_long())
            window = format_duration(round((now - rule_state.window_us) / 1e6))
            message += f" for {share:.0%} of {window}"
            self._fire(state, rule_state, rule_state.window_us, now, message, value)
        elif not holds:
            rule_state.since_us, rule_state.repeats, rule_state.low = None, 0, None
        else:
            if rule_state.since_us is None:
                rule_state.since_us = now
            since_us = rule_state.since_us
            rule_state.repeats += 1
            if fallback and not _has_risen(
                rule_state, sample.values.get(fallback.field), fallback.by
            ):
                return
            # The alert fires on a sample and never on a timer, because one spike followed by
            # silence does not show that the condition has held.
            if now - since_us >= self._hold_us and rule_state.repeats + 1 >= (rule.unchanged or 0):
                self._fire(
                    state, rule_state, since_us, now, self._message(rule_state, value), value
                )

    def _holds(
        self, rule_state: RuleState, sample: Record, value: Number, clear: Number | None
    ) -> bool | None:
        """Return whether the value is bad, or None if the limit is a field that has not come."""
        limit = self._limit if clear is None else clear
        if isinstance(limit, str):
            if isinstance(other := sample.values.get(limit), Number):
                rule_state.limit = other
            if (limit := rule_state.limit) is None:
                return None
        if limit is not None:
            return value < limit if self.rule.above is None else value > limit
        if self._mask:
            return bool(int(value) & self._mask)
        return rule_state.time_us >= 0 and value == rule_state.value

    def _fire(
        self,
        state: SeriesState,
        rule_state: RuleState,
        since_us: int,
        now: int,
        message: str,
        value: Number,
    ) -> None:
        alert = self._new_alert(state, self._values(since_us, message, value), now)
        alert.gap_us = now - rule_state.time_us if rule_state.time_us >= 0 else 0
        self._note_if_flapping(rule_state, alert, since_us)
        rule_state.since_us = rule_state.low = None
        rule_state.repeats = rule_state.window_us = 0
        self._lifecycle.begin(state, self.name, alert, self.rule.unless)

    def _new_alert(self, state: SeriesState, values: dict[str, Value], time_us: int) -> Alert:
        return Alert(self._tags(state), values, "recovered", time_us)

    def _share_of_window(self, rule_state: RuleState, now: int, holds: bool) -> float:
        """Return the share of a whole window for which the condition has held, if that is enough.

        A window begins and ends with a sample in which the condition holds. Each sample stands for
        half of the time to the one before, and half of the time to the next.
        """
        began_us = rule_state.window_us
        if began_us:
            halves = [holds, rule_state.since_us is not None].count(True)
            rule_state.held_us += min(now - rule_state.time_us, self._hold_us) * halves // 2
        if not holds or (began_us and now - began_us < SHARE_SPAN * self._hold_us):
            return 0.0
        share = rule_state.held_us / (now - began_us) if began_us else 0.0
        if share >= (self.rule.share or 1):
            return share
        rule_state.window_us, rule_state.held_us = now, 0
        return 0.0

    def _message(self, rule_state: RuleState, value: Number) -> str:
        rule, limit = self.rule, self._limit
        if rule.bits:
            bits = self._name_bits(int(value) & self._mask)
            return f"{self.field} has {bits} set{self._for_how_long()}"
        if limit is None:
            return f"{self.field} has stayed at {show(value)} for {rule_state.repeats + 1} samples"
        shown = (
            f"{limit} ({show(rule_state.limit or 0)})" if isinstance(limit, str) else show(limit)
        )
        return (
            f"{self.field} is {self._show(value)}, {rule.condition} {shown}{self._for_how_long()}"
        )

    def _describe_recovery(self, value: Number) -> str:
        if self.rule.message and self._limit in (0, 1) and value in (0, 1):
            return NO_LONGER_THE_CASE  # The field is a flag, whose value would tell people nothing.
        if self.rule.bits:
            return f"{self.field} no longer has {self._name_bits(self._mask, ' or ')} set"
        if self.rule.unchanged:
            return f"{self.field} is changing again, and is now {show(value)}"
        return f"{self.field} is back at {self._show(value)}"

    def _show(self, value: Number) -> str:
        """Format a value so that it can be compared with the limit at a glance."""
        is_size = isinstance(self._limit, Quantity) and self._limit.unit == "bytes"
        return format_size(value) if is_size else show(value)

    def _for_how_long(self) -> str:
        return f" for {format_duration(self.rule.for_)}" if self.rule.for_ else ""

    def _name_bits(self, bits: int, separator: str = ", ") -> str:
        if self.field != "clock_event_reasons":
            return hex(bits)
        names = (name for name, bit in CLOCK_EVENT_BITS.items() if bits & bit)
        return separator.join(names) or hex(bits)


def _has_risen(rule_state: RuleState, value: Value | None, by: Number) -> bool:
    """Return whether the `when.otherwise` field has risen enough while the condition has held."""
    if not isinstance(value, Number):
        return False
    rule_state.low = value if rule_state.low is None else min(rule_state.low, value)
    return value - rule_state.low >= by
