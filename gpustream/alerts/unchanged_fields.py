"""Lets `health` skip the rules whose fields have not changed since the last sample.

Most default rules are on error counters and states that stay the same for months. While all of a
GPU's are as they were, and none of those rules is waiting or firing, evaluating the rules would
only move their times on. So that is all that is done here. Any change on any GPU, and any event,
makes every rule see every GPU once more, because some rules compare a GPU with its peers.
"""

from dataclasses import dataclass

from gpustream.alerts.conditions.base import FieldCondition
from gpustream.alerts.state import RuleState, SeriesState
from gpustream.fields.catalog import SETS
from gpustream.records import Record, Series

_STEADY_FIELDS = ("up", *SETS["errors"])


@dataclass(slots=True)
class _Evaluated:
    """This describes the last sample of a GPU that every rule has seen."""

    state: SeriesState
    values: tuple[object, ...]
    time_us: int
    generation: int
    idle_states: list[RuleState] | None = None
    """These are the skipped rules' states, once it is known that only their time would change."""


class UnchangedFields:
    """This is the `QuickPath` of the `health` transform."""

    def __init__(self, conditions: list[FieldCondition]) -> None:
        self._all = conditions
        self._skippable = [
            condition
            for condition in conditions
            if all(name in _STEADY_FIELDS for name in condition.rule.fields().values())
        ]
        of_gpus = (each for each in conditions if "gpu" in (each.entities or ("gpu",)))
        self._others = [condition for condition in of_gpus if condition not in self._skippable]
        self._evaluated: dict[Series, _Evaluated] = {}
        self._generation = 0
        """This rises whenever a steady field changes on any GPU."""

    def forget(self) -> None:
        """Make every rule see the next samples, after an event or a restore has changed state."""
        self._evaluated.clear()

    def conditions(self, state: SeriesState, sample: Record) -> list[FieldCondition]:
        if sample.tags["entity"] != "gpu":
            return self._all
        values = (state.restarted_us, state.tags, *map(sample.values.get, _STEADY_FIELDS))
        last, now = self._evaluated.get(sample.series), sample.time_us
        if not last or last.state is not state or last.values != values:
            self._generation += 1
        elif last.generation == self._generation and not state.alerts:
            last.idle_states = last.idle_states or self._idle_states(last, sample)
            if last.idle_states and now > last.idle_states[0].time_us:
                for rule_state in last.idle_states:
                    rule_state.time_us = now
                return self._others
        self._evaluated[sample.series] = _Evaluated(state, values, now, self._generation)
        return self._all

    def _idle_states(self, last: _Evaluated, sample: Record) -> list[RuleState] | None:
        """Return the states of the skippable rules, or None if any is in the middle of a wait."""
        idle = []
        for condition in self._skippable:
            has_field = sample.values.get(condition.field, condition.absent_value) is not None
            if not has_field or "gpu" not in (condition.entities or ("gpu",)):
                continue
            seen = last.state.rule_states.get(condition.name)
            if not seen or seen.time_us != last.time_us or seen.since_us is not None:
                return None
            if seen.fall or seen.window_us or seen.were_links_starting:
                return None
            idle.append(seen)
        return idle
