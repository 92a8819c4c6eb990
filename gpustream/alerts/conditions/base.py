"""Each kind of rule, applied to the records of any series."""

import math
from abc import ABC, abstractmethod

from gpustream.alerts import counter_growth, reset_detection
from gpustream.alerts.lifecycle import FLAPPING_FACTOR, AlertLifecycle, note_relapse
from gpustream.alerts.rules import SHARE_SPAN, Number, Rule, show
from gpustream.alerts.state import Alert, RuleState, SeriesState, Until
from gpustream.fields import lookup
from gpustream.fields.catalog import CLOCK_EVENT_BITS
from gpustream.records import SEVERITIES, Record, Value
from gpustream.units import format_duration, microseconds

QUIET_SECONDS = 900.0
# Growth closer together than this share of `within` is stored as one entry.
_MOST_GROWTH_ENTRIES = 1000
# The driver does not say why a GPU is unavailable, so this event's action is only a guess.
_VAGUE_EVENT = ("gpu_unavailable", "driver")
_FROM_THE_EVENT = ("action", "detail", "pid", "process", "link", "gpu_instance", "compute_instance")


class FieldCondition(ABC):
    absent_value: Number | None = None
    """What stands for its field in a sample that lacks it. With None, that is skipped."""

    def __init__(self, rule: Rule, lifecycle: AlertLifecycle) -> None:
        self.rule = rule
        self.name, self.field, self.entities = rule.name, rule.own_field, rule.entity
        self._lifecycle = lifecycle
        self._keep_us = microseconds(rule.keep_for or 0)
        self._when_field = lookup.canonical(rule.when.field) if rule.when else ""

    @abstractmethod
    def observe(
        self, state: SeriesState, rule_state: RuleState, sample: Record, value: Number
    ) -> None:
        """`track` still holds the value before."""

    def _note_when(self, rule_state: RuleState, sample: Record) -> None:
        when = self.rule.when
        if when and isinstance(other := sample.values.get(self._when_field), Number):
            rule_state.applies = (
                other < (when.below or 0) if when.above is None else other > when.above
            )
            rule_state.is_told = True

    def _recover(
        self, state: SeriesState, rule_state: RuleState, key: str, now: int, how: str
    ) -> None:
        if self._keep_us and state.alerts[key].fired_us is not None:
            rule_state.recovered_us = now
        self._lifecycle.recover(state, key, now, how, self._keep_us)

    def _note_if_it_has_come_back(self, rule_state: RuleState, alert: Alert, since_us: int) -> None:
        """An alert that fires soon after it resolved is flapping too, and is kept for longer."""
        if (
            rule_state.recovered_us
            and since_us - rule_state.recovered_us < FLAPPING_FACTOR * self._keep_us
        ):
            note_relapse(alert)

    def _tags(self, state: SeriesState) -> dict[str, str]:
        return state.tags | {"rule": self.rule.name, "severity": self.rule.severity or "warning"}

    def _values(self, since_us: int, message: str, value: Number) -> dict[str, Value]:
        rule = self.rule
        values: dict[str, Value] = {"since_us": since_us, "message": rule.message or message}
        values |= {"field": self.field, "value": float(value)}
        return values | {"action": rule.action} if rule.action else values


class LevelCondition(FieldCondition):
    """`above`, `below`, `bits` and `unchanged`."""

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
        stand_in = rule.when.otherwise if rule.when and not rule_state.is_told else None
        alert = state.alerts.get(rule.name)
        holds = self._holds(rule_state, sample, value, rule.clear if alert else None)
        if alert:
            alert.values["value"] = float(value)
            if holds:
                self._lifecycle.renew(state, rule.name, now)
            elif holds is not None:
                shown = hex(int(value)) if rule.bits else show(value)
                self._recover(state, rule_state, rule.name, now, f"is back at {shown}")
            return
        holds = bool(holds) and (not rule.when or rule_state.applies or bool(stand_in))
        if rule.share and (share := self._share_of_span(rule_state, now, holds)):
            message = self._message(rule_state, value).removesuffix(self._held())
            span = format_duration(round((now - rule_state.window_us) / 1e6))
            self._fire(
                state,
                rule_state,
                rule_state.window_us,
                now,
                f"{message} for {share:.0%} of {span}",
                value,
            )
        elif not holds:
            rule_state.since_us, rule_state.repeats, rule_state.low = None, 0, None
        else:
            since_us = rule_state.since_us = (
                now if rule_state.since_us is None else rule_state.since_us
            )
            rule_state.repeats += 1
            if stand_in and not _has_risen(
                rule_state, sample.values.get(stand_in.field), stand_in.by
            ):
                return
            # Only a sample can show that it held that long: one spike and then silence has not.
            if now - since_us >= self._hold_us and rule_state.repeats + 1 >= (rule.unchanged or 0):
                self._fire(
                    state, rule_state, since_us, now, self._message(rule_state, value), value
                )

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
        self._note_if_it_has_come_back(rule_state, alert, since_us)
        rule_state.since_us, rule_state.repeats, rule_state.low, rule_state.window_us = (
            None,
            0,
            None,
            0,
        )
        self._lifecycle.begin(state, self.name, alert, self.rule.unless)

    def _new_alert(self, state: SeriesState, values: dict[str, Value], time_us: int) -> Alert:
        return Alert(self._tags(state), values, "recovered", time_us)

    def _share_of_span(self, rule_state: RuleState, now: int, holds: bool) -> float:
        """Return the share of a whole span for which the condition has held, if that is enough.

        A span begins and ends with a sample in which the condition holds. Each sample stands for
        half of the time to the one before, and half of the time to the next.
        """
        if rule_state.window_us:
            halves = holds + (rule_state.since_us is not None)
            rule_state.held_us += min(now - rule_state.time_us, self._hold_us) * halves // 2
        if not holds or (
            rule_state.window_us and now - rule_state.window_us < SHARE_SPAN * self._hold_us
        ):
            return 0.0
        share = rule_state.held_us / (now - rule_state.window_us) if rule_state.window_us else 0.0
        if share >= (self.rule.share or 1):
            return share
        rule_state.window_us, rule_state.held_us = now, 0
        return 0.0

    def _held(self) -> str:
        return f" for {format_duration(self.rule.for_)}" if self.rule.for_ else ""

    def _holds(
        self, rule_state: RuleState, sample: Record, value: Number, clear: Number | None
    ) -> bool | None:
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

    def _message(self, rule_state: RuleState, value: Number) -> str:
        rule, limit = self.rule, self._limit
        held = self._held()
        if rule.bits:
            return f"{self.field} has {self._name_bits(int(value) & self._mask)} set{held}"
        if limit is None:
            return f"{self.field} has stayed at {show(value)} for {rule_state.repeats + 1} samples"
        shown = (
            f"{limit} ({show(rule_state.limit or 0)})" if isinstance(limit, str) else show(limit)
        )
        return f"{self.field} is {show(value)}, {rule.condition} {shown}{held}"

    def _name_bits(self, bits: int) -> str:
        if self.field != "clock_event_reasons":
            return hex(bits)
        return ", ".join(name for name, bit in CLOCK_EVENT_BITS.items() if bits & bit) or hex(bits)


class IncreaseCondition(FieldCondition):
    """`increase`."""

    may_restart_unseen = True
    """Whether a deep fall of the counter is by itself a sign that it has started again."""

    def observe(
        self, state: SeriesState, rule_state: RuleState, sample: Record, value: Number
    ) -> None:
        rule, now = self.rule, sample.time_us
        if rule_state.time_us < 0 or (value == rule_state.value and not rule_state.fall):
            return
        amount, has_restarted = counter_growth.growth(
            state, rule_state, now, value, self.may_restart_unseen
        )
        if has_restarted:
            self._on_restart(state, now, value)
        elif rule.until == "reset" and rule_state.time_us < state.reset_us:
            return  # from before the reset that has dealt with it
        if amount > 0:
            self._grow(state, rule_state, now, value, amount)

    def _grow(
        self, state: SeriesState, rule_state: RuleState, now: int, value: Number, amount: Number
    ) -> None:
        rule = self.rule
        if alert := state.alerts.get(rule.name):
            alert.values["value"] = float(value)
            self._lifecycle.renew(state, rule.name, now, amount, quiet_us(rule))
        elif reached := gather(rule_state, now, amount, rule, rule.increase or 0):
            since_us, total = reached
            # The time since the value before is all that is known of when.
            gap, within = (now - rule_state.time_us) / 1e6, rule.within or 0
            span = format_duration(within if gap <= within else math.ceil(gap))
            message = f"{self.field} rose by {show(total)} within {span}"
            self._fire(state, self._values(since_us, message, value), now, total)

    def _fire(self, state: SeriesState, values: dict[str, Value], now: int, count: Number) -> None:
        rule = self.rule
        alert = Alert(self._tags(state), values, rule.until or "quiet", now, count=count)
        self._lifecycle.begin(state, rule.name, alert, rule.unless, quiet_us(rule))

    def _on_restart(self, state: SeriesState, time_us: int, value: Number) -> None:
        """The counter has started again, which is a reset unless the GPU still asks for one."""
        for key, alert in list(state.alerts.items()):
            if alert.tags["rule"] == self.name:
                alert.values["value"] = float(value)
                if alert.until == "reset" and not reset_detection.awaits_reset(state, self.field):
                    self._lifecycle.end(state, key, time_us, "reset", "has started again")


class EventCondition:
    def __init__(self, rule: Rule, lifecycle: AlertLifecycle) -> None:
        self.rule = rule
        self._lifecycle = lifecycle
        self._own_rules = {code: rule.for_code(code) for code in rule.per_code or ()}

    def rule_for(self, code: str) -> Rule | None:
        return self._own_rules[code] if code in self._own_rules else self.rule.for_code(code)

    def observe(self, state: SeriesState, event: Record) -> None:
        code, now = event.tags.get("code", ""), event.time_us
        stated = event.tags.get("severity", "")
        stated = stated if stated in SEVERITIES else "warning"
        rule = self.rule_for(code)
        if not rule or stated in SEVERITIES[: SEVERITIES.index(rule.min_severity or "info")]:
            return
        amount = count if isinstance(count := event.values.get("count"), int) and count > 0 else 1
        # One code can be mild and then fatal, and an alert's tags never change.
        severity = rule.severity or stated
        key = event_key(rule, code, severity)
        self._lifecycle.end_if_quiet(state, key, now - 1)
        if key in state.alerts:
            self._lifecycle.renew(state, key, now, amount, quiet_us(rule))
            return
        rule_state = state.rule_states.setdefault(key, RuleState())
        if not (reached := gather(rule_state, now, amount, rule, rule.count or 1)):
            return
        del state.rule_states[key]
        since_us, total = reached
        message = str(event.values.get("message", f"{rule.event} {code}".strip()))
        if (rule.count or 1) > 1:
            message += f" ({total} times within {format_duration(rule.within or 0)})"
        values: dict[str, Value] = {"since_us": since_us, "message": rule.message or message}
        values |= {name: event.values[name] for name in _FROM_THE_EVENT if name in event.values}
        if rule.action:
            values["action"] = rule.action
        tags = event.tags | _whereabouts(state) | {"rule": rule.name, "severity": severity}
        del tags["event"]
        alert = Alert(tags, values, event_until(rule, severity), now, count=total)
        if (rule.event, code) == _VAGUE_EVENT:
            alert.is_action_firm = False
        self._lifecycle.begin(state, key, alert, rule.unless, quiet_us(rule))


def event_key(rule: Rule, code: str, severity: str) -> str:
    return f"{rule.name}/{code}/{severity}"


def event_until(rule: Rule, severity: str) -> Until:
    return rule.until or ("reset" if severity == "critical" else "quiet")


def _has_risen(rule_state: RuleState, value: Value | None, by: Number) -> bool:
    if not isinstance(value, Number):
        return False
    rule_state.low = value if rule_state.low is None else min(rule_state.low, value)
    return value - rule_state.low >= by


def note_tags(state: SeriesState, tags: dict[str, str]) -> None:
    """A GPU that is lost cannot say where it is, and that is when people need to know."""
    if tags != state.tags and not tags.keys() >= (place := _whereabouts(state)).keys():
        tags = tags | place | tags
    state.tags = tags


def _whereabouts(state: SeriesState) -> dict[str, str]:
    return {tag: state.tags[tag] for tag in ("pci", "serial") if tag in state.tags}


def quiet_us(rule: Rule) -> int:
    return microseconds(rule.quiet or rule.within or QUIET_SECONDS)


def memory_us(rule: Rule) -> int:
    """How long a record can bear on the rule's alerts."""
    variants = [rule, *filter(None, map(rule.for_code, rule.per_code or ()))]
    spans = (max(quiet_us(one), microseconds(one.within or 0)) for one in variants)
    # Twice the usual time between a job's records, which say whose peer a GPU is.
    level = rule.held_for + (rule.absent or 0) + 120 * bool(rule.outlier) + (rule.unchanged or 0)
    level += SHARE_SPAN * rule.held_for * bool(rule.share) + FLAPPING_FACTOR * (rule.keep_for or 0)
    return max(spans) if rule.event or rule.increase else microseconds(level)


def gather(
    rule_state: RuleState, now: int, amount: Number, rule: Rule, enough: Number
) -> tuple[int, Number] | None:
    """Once the rule's span holds enough: when that began, and how much it is."""
    within_us = microseconds(rule.within or 0)
    growth = [entry for entry in rule_state.growth or () if entry[0] > now - within_us]
    if growth and now - growth[-1][0] < within_us // _MOST_GROWTH_ENTRIES:
        growth[-1] = growth[-1][0], growth[-1][1] + amount
    else:
        growth.append((now, amount))
    total = sum(amount for _, amount in growth)
    rule_state.growth = growth if total < enough else None
    return None if rule_state.growth else (growth[0][0], total)
