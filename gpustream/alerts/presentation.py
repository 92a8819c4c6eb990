"""Gives a new alert what its rule's owner has asked for: labels, a runbook and a message."""

import re
from collections.abc import Mapping

from gpustream.alerts.rules import Rule, show
from gpustream.alerts.state import Alert
from gpustream.fields.quantities import Quantity
from gpustream.records import BUILT_IN_TAGS, Value, is_job_tag
from gpustream.units import format_size

# Only these forms are replaced, so any other braces in a message stay as they were written.
_PLACEHOLDER = re.compile(r"\{(\w+)(?::\.([0-9])f)?\}")
FIGURES = ("value", "limit", "count")
_UNKNOWN = "unknown"


def placeholders(message: str) -> list[str]:
    """Return the names that a message has in braces."""
    return [found[1] for found in _PLACEHOLDER.finditer(message)]


def apply_rule_settings(alert: Alert, rule: Rule, job_tags: Mapping[str, str]) -> None:
    """Add the rule's labels and runbook to an alert, and fill in the names in its message."""
    if rule.labels:
        alert.tags = alert.tags | rule.labels
    if rule.is_about_jobs:
        alert.values["about_job"] = 1
    if rule.runbook_url:
        alert.values["runbook_url"] = rule.runbook_url
    message = str(alert.values["message"])
    if rule.message and message.startswith(rule.message):
        figures = {"value": alert.values.get("value"), "count": alert.count}
        figures["limit"] = rule.increase or rule.count if rule.limit is None else rule.limit
        if isinstance(rule.limit, Quantity) and rule.limit.unit == "bytes":
            figures["value"] = format_size(float(alert.values["value"]))
        filled = fill(rule.message, {**job_tags, **alert.tags, **figures})
        alert.values["message"] = filled + message.removeprefix(rule.message)


def fill(message: str, known: Mapping[str, Value | None]) -> str:
    """Replace each `{name}` in a message. What is put in is text, and is not looked at again."""

    def replacement(found: re.Match[str]) -> str:
        name, decimals = found[1], found[2]
        if (value := known.get(name)) is None:
            is_ours = name in FIGURES or name in BUILT_IN_TAGS or is_job_tag(name)
            return _UNKNOWN if is_ours else found[0]
        if isinstance(value, str):
            return value
        return f"{value:.{decimals}f}" if decimals else show(value)

    return _PLACEHOLDER.sub(replacement, message)
