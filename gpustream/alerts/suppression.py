"""Decides whether one alert suppresses another, so that one fault pages only once.

A fault usually shows in several ways. A GPU that falls off the bus logs Xid 79, and then reports
`up: 0`. Each rule lists in `unless` the alerts that explain its own, and whichever fires first
suppresses the others. An alert never suppresses a more severe one. Nor does it suppress an alert
for which the vendor advises a stronger action.
"""

from fnmatch import fnmatchcase

from gpustream.alerts.state import Alert, SeriesState
from gpustream.records import SEVERITIES, action_rank

ON_THE_NODE = "node:"
"""In `unless`, this prefix matches an alert on the node, or any alert that calls for a reboot."""
ON_ANY_DEVICE = "any:"
"""In `unless`, this prefix matches an alert on any device of the host."""


def is_suppressed(alert: Alert, state: SeriesState, host_states: list[SeriesState]) -> bool:
    """Return whether any alert that is firing on the host suppresses this alert of `state`."""
    return any(
        suppresses(firing, alert, neighbour is state or _has_same_fault(state, firing))
        for neighbour in host_states
        for firing in neighbour.alerts.values()
        if firing.fired_us is not None
    )


def suppresses(firing: Alert, alert: Alert, is_same_series: bool) -> bool:
    """Return whether the alert `firing` keeps `alert` from firing."""
    firing_rank = SEVERITIES.index(firing.tags["severity"])
    if firing is alert or firing_rank < SEVERITIES.index(alert.tags["severity"]):
        return False
    is_firm = "field" not in alert.values if alert.is_action_firm is None else alert.is_action_firm
    if is_firm and action_rank(firing.values) < action_rank(alert.values):
        return False
    if share_a_cause(alert, firing):
        return True
    is_node_wide = firing.values.get("action") == "reboot_node" or firing.tags["entity"] == "node"
    names_the_device = alert.tags["id"] in str(firing.values.get("devices")).split(",")
    in_scope = {
        ON_THE_NODE: is_node_wide,
        ON_ANY_DEVICE: True,
        "": is_same_series or names_the_device,
    }
    return any(
        fnmatchcase(name, pattern)
        for scope, pattern in map(split_scope, alert.unless)
        if in_scope[scope]
        for name in firing.names()
    )


def share_a_cause(alert: Alert, other: Alert) -> bool:
    """Return whether two devices' alerts have the same diagnosis, and began at about one time."""
    if not alert.shared_within_us or alert.cause != other.cause:
        return False
    apart_us = abs(int(alert.values["since_us"]) - int(other.values["since_us"]))
    return alert.tags["rule"] == other.tags["rule"] and apart_us <= alert.shared_within_us


def split_scope(pattern: str) -> tuple[str, str]:
    """Split an entry of `unless` into its prefix, if it has one, and the names that it matches."""
    for scope in (ON_THE_NODE, ON_ANY_DEVICE):
        if pattern.startswith(scope):
            return scope, pattern.removeprefix(scope)
    return "", pattern


def _has_same_fault(state: SeriesState, firing: Alert) -> bool:
    """Return whether another GPU's alert stands for a fault that this GPU has too."""
    return any(share_a_cause(alert, firing) for alert in state.alerts.values())
