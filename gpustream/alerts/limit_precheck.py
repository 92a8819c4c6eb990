"""Lets `threshold` check all its simple limits in one pass, since nearly every sample is inside.

A rule is simple if it only compares a field with a fixed `above` or `below`. While a series is
within all such limits, none of those rules is waiting or firing, so all that they would remember is
the time of the last sample. That time is kept once, in `SeriesState.within_limits_us`, and the
rules are skipped. The first sample that fails the check gives each rule its state back.
"""

from collections.abc import Callable
from operator import attrgetter, ge, itemgetter, le
from typing import Any, NamedTuple

from gpustream.alerts.conditions.base import FieldCondition
from gpustream.alerts.conditions.level import LevelCondition
from gpustream.alerts.rules import Number
from gpustream.alerts.state import RuleState, SeriesState
from gpustream.compact import CompactValues, can_be_compact
from gpustream.records import Record


class _Limits(NamedTuple):
    """These are all the upper limits, or all the lower ones, with getters for their fields."""

    is_within: Callable[[Any, Any], bool]
    from_dict: Callable[[Any], Any]
    from_struct: Callable[[Any], Any]
    limits: list[Any]


class LimitPrecheck:
    """This is the `QuickPath` of the `threshold` transform."""

    def __init__(self, conditions: list[FieldCondition]) -> None:
        simple = [condition for condition in conditions if _is_simple(condition)]
        self._all = conditions
        self._others = [condition for condition in conditions if condition not in simple]
        self._names = [condition.name for condition in simple]
        self._checks: list[_Limits] = []
        for is_within, kind in ((le, "above"), (ge, "below")):
            if group := [condition for condition in simple if condition.rule.condition == kind]:
                # The first field is repeated, because a getter of only one would give no tuple.
                fields = [condition.field for condition in (*group, group[0])]
                limits = [condition.rule.limit for condition in group]
                self._checks.append(
                    _Limits(is_within, itemgetter(*fields), attrgetter(*fields), limits)
                )

    def conditions(self, state: SeriesState, sample: Record) -> list[FieldCondition]:
        if self._is_within_limits(sample) and (
            state.within_limits_us or self._drop_idle_states(state, sample.time_us)
        ):
            state.within_limits_us = max(state.within_limits_us, sample.time_us)
            return self._others
        if state.within_limits_us:
            state.rule_states |= {name: RuleState(state.within_limits_us) for name in self._names}
            state.within_limits_us = 0
        return self._all

    def _is_within_limits(self, sample: Record) -> bool:
        """Return whether the sample has every field as a number, and each is within its limit."""
        values: Any = sample.values
        is_compact = type(values) is CompactValues
        try:
            for is_within, from_dict, from_struct, limits in self._checks:
                found = from_struct(values.struct) if is_compact else from_dict(values)
                if not all(map(is_within, found, limits)):
                    return False
        except (KeyError, AttributeError, TypeError):
            return False
        return bool(self._checks)

    def _drop_idle_states(self, state: SeriesState, time_us: int) -> bool:
        """Drop the simple rules' states if none is waiting or firing. Return whether that was
        so."""
        for name in self._names:
            seen = state.rule_states.get(name) or RuleState()
            if name in state.alerts or seen.since_us is not None or seen.time_us >= time_us:
                return False
        for name in self._names:
            state.rule_states.pop(name, None)
        return True


def _is_simple(condition: FieldCondition) -> bool:
    rule = condition.rule
    has_fixed_limit = type(condition) is LevelCondition and isinstance(rule.limit, Number)
    has_other_options = rule.when or rule.entity or rule.share or rule.keep_for or rule.tags
    return has_fixed_limit and can_be_compact(condition.field) and not has_other_options
