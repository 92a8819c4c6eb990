"""Checks all plain limits in one go, since nearly every sample is within them."""

from operator import attrgetter, ge, itemgetter, le
from typing import Any

from gpustream.alerts.conditions.base import FieldCondition
from gpustream.alerts.conditions.level import LevelCondition
from gpustream.alerts.rules import Number
from gpustream.alerts.state import RuleState, SeriesState
from gpustream.compact import CompactValues, can_be_compact
from gpustream.records import Record


class LimitPrecheck:
    def __init__(self, conditions: list[FieldCondition]) -> None:
        plain = [one for one in conditions if _is_plain(one)]
        self._all, self._others = conditions, [one for one in conditions if one not in plain]
        self._names = [one.name for one in plain]
        self._checks: list[tuple[Any, Any, Any, list[Any]]] = []
        for compare, condition in ((le, "above"), (ge, "below")):
            if own := [one for one in plain if one.rule.condition == condition]:
                fields = [one.field for one in (*own, own[0])]  # one alone would give no tuple
                picks = itemgetter(*fields), attrgetter(*fields)
                self._checks.append((compare, *picks, [one.rule.limit for one in own]))

    def conditions(self, state: SeriesState, sample: Record) -> list[FieldCondition]:
        """Those that have to see this sample."""
        if self._holds(sample) and (state.within_limits_us or self._settle(state, sample.time_us)):
            state.within_limits_us = max(state.within_limits_us, sample.time_us)
            return self._others
        if state.within_limits_us:
            state.rule_states |= {name: RuleState(state.within_limits_us) for name in self._names}
            state.within_limits_us = 0
        return self._all

    def _holds(self, sample: Record) -> bool:
        values: Any = sample.values
        try:
            for compare, by_key, by_name, limits in self._checks:
                own = by_name(values.struct) if type(values) is CompactValues else by_key(values)
                if not all(map(compare, own, limits)):
                    return False
        except (KeyError, AttributeError, TypeError):
            return False
        return bool(self._checks)

    def _settle(self, state: SeriesState, time_us: int) -> bool:
        """Whether their tracks held nothing but earlier times, and so could go."""
        for name in self._names:
            rule_state = state.rule_states.get(name) or RuleState()
            if (
                name in state.alerts
                or rule_state.since_us is not None
                or rule_state.time_us >= time_us
            ):
                return False
        state.rule_states = {n: one for n, one in state.rule_states.items() if n not in self._names}
        return True


def _is_plain(judge: FieldCondition) -> bool:
    rule = judge.rule
    is_level = type(judge) is LevelCondition and isinstance(rule.limit, Number)
    has_more = rule.when or rule.entity or rule.share or rule.keep_for
    return is_level and can_be_compact(judge.field) and not has_more
