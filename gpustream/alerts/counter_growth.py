"""Works out how much a counter has really grown, though it sometimes falls.

A counter falls for three reasons. It has started again, as at a reset. One reading was wrong. Or
it is a sum, and one of its parts has stopped answering. Only after the first is all that it holds
new, so a fall is watched for a while before it is believed.
"""

from typing import NamedTuple

from gpustream.alerts.rules import Number
from gpustream.alerts.state import CounterDrop, RuleState, SeriesState

_CONFIRMATION_US = 30_000_000


class Growth(NamedTuple):
    """This is how much a counter has newly counted, and whether it has started again from 0."""

    amount: Number
    has_restarted: bool = False


def growth(
    state: SeriesState, rule_state: RuleState, time_us: int, value: Number, drop_means_restart: bool
) -> Growth:
    """Return how much of `value` is new. `rule_state` still holds the value before it."""
    if (fall := rule_state.fall) is None:
        if value >= rule_state.value:
            return Growth(value - rule_state.value)
        fall = rule_state.fall = CounterDrop(rule_state.time_us, time_us, rule_state.value, value)
    fall.low = min(fall.low, value)
    # The driver is known to have started afresh, or the counter is plainly counting up from 0.
    if state.restarted_us > fall.high_us or (drop_means_restart and 0 < value <= fall.high / 10):
        rule_state.fall = None
        return Growth(value, has_restarted=True)
    if value >= fall.high:
        rule_state.fall = None
        return Growth(value - fall.high)
    if time_us - fall.since_us < _CONFIRMATION_US:
        return Growth(0)
    if drop_means_restart and fall.low <= fall.high / 2:
        rule_state.fall = None
        return Growth(value, has_restarted=True)
    # The parts that still answer go on counting, and the absent part may come back on top.
    amount, fall.low = value - fall.low, value
    fall.high += amount
    return Growth(amount)
