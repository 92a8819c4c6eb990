"""Adds up occurrences within a sliding window, for the `increase` and `event` conditions."""

from gpustream.alerts.rules import Number, Rule
from gpustream.alerts.state import RuleState
from gpustream.units import microseconds

QUIET_SECONDS = 900.0
# Occurrences that are very close together share an entry, so a window has at most this many.
_MOST_ENTRIES = 1000


def quiet_us(rule: Rule) -> int:
    """Return how long the rule's fault must stay away before its alert resolves."""
    return microseconds(rule.quiet or rule.within or QUIET_SECONDS)


def add_to_window(
    rule_state: RuleState, now: int, amount: Number, rule: Rule, enough: Number
) -> tuple[int, Number] | None:
    """Add `amount` to the rule's `within` window.

    Once the window holds `enough`, empty it, and return its first occurrence's time and its total.
    """
    within_us = microseconds(rule.within or 0)
    window = [entry for entry in rule_state.growth or () if entry[0] > now - within_us]
    if window and now - window[-1][0] < within_us // _MOST_ENTRIES:
        window[-1] = window[-1][0], window[-1][1] + amount
    else:
        window.append((now, amount))
    total = sum(amount for _, amount in window)
    if total < enough:
        rule_state.growth = window
        return None
    rule_state.growth = None
    return window[0][0], total
