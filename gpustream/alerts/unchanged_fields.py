"""A quick path for `health`: rules whose fields have not changed need not be judged again.

Most default rules are on error counters and states that stay the same for months. While all of a
GPU's are as they were, and none of those rules is waiting or firing, only their time moves on. Any
change, on any GPU, or any event, sends every GPU through the careful path once, because some rules
compare a GPU with its peers.
"""

from dataclasses import dataclass

from gpustream.alerts.conditions.base import FieldCondition
from gpustream.alerts.state import RuleState, SeriesState
from gpustream.fields.catalog import SETS
from gpustream.records import Record, Series

_SLOW_FIELDS = ("up", *SETS["errors"])


@dataclass(slots=True)
class _Judged:
    """The last sample of a GPU that went through the careful path."""

    state: SeriesState
    values: tuple[object, ...]
    time_us: int
    generation: int
    rule_states: list[RuleState] | None = None
    """Those whose time moves on, once it is known that nothing else about them would."""


class UnchangedFields:
    def __init__(self, conditions: list[FieldCondition]) -> None:
        self._all = conditions
        self._slow = [one for one in conditions if {*one.rule.fields().values()} <= {*_SLOW_FIELDS}]
        self._others = [one for one in conditions if one not in self._slow]
        self._judged: dict[Series, _Judged] = {}
        self._generation = 0

    def forget(self) -> None:
        """Something other than a sample may have changed the rules' state."""
        self._judged.clear()

    def conditions(self, state: SeriesState, sample: Record) -> list[FieldCondition]:
        """Return those that have to see this sample."""
        if sample.tags["entity"] != "gpu":
            return self._all
        values = (state.restarted_us, state.tags, *map(sample.values.get, _SLOW_FIELDS))
        last, now = self._judged.get(sample.series), sample.time_us
        if not last or last.state is not state or last.values != values:
            self._generation += 1
        elif last.generation == self._generation and not state.alerts:
            last.rule_states = last.rule_states or self._idle_rule_states(last, sample)
            if last.rule_states and now > last.rule_states[0].time_us:
                for rule_state in last.rule_states:
                    rule_state.time_us = now
                return self._others
        self._judged[sample.series] = _Judged(state, values, now, self._generation)
        return self._all

    def _idle_rule_states(self, last: _Judged, sample: Record) -> list[RuleState] | None:
        rule_states = []
        for judge in self._slow:
            is_read = sample.values.get(judge.field, judge.absent_value) is not None
            if not is_read or "gpu" not in (judge.entities or ("gpu",)):
                continue
            rule_state = last.state.rule_states.get(judge.name)
            if (
                not rule_state
                or rule_state.time_us != last.time_us
                or rule_state.since_us is not None
            ):
                return None
            if rule_state.fall or rule_state.window_us or rule_state.were_links_starting:
                return None
            rule_states.append(rule_state)
        return rule_states
