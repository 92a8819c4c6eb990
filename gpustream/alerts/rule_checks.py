"""Checks the names that a rule refers to: events, their codes, and the other rules in `unless`."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from gpustream.alerts.presentation import FIGURES, placeholders
from gpustream.alerts.rules import Rule
from gpustream.alerts.suppression import split_scope
from gpustream.component import Check
from gpustream.faults.catalog import event_names, table
from gpustream.wording import closest, hint


def check_references(check: Check, rule: Rule, rules: Sequence[Rule], *place: str | int) -> None:
    """Report the names in a rule that match nothing. `rules` are all those of its transform."""
    events = event_names()
    # An unknown event is only a warning, because a plugin may emit events of any name.
    if rule.event and rule.event not in events and (match := closest(rule.event, events)):
        check.warn(f"not an event of gpustream's; did you mean {match!r}?", *place, "event")
    check_codes(check, rule.event, rule.codes or (), *place, "codes")
    check_codes(check, rule.event, rule.per_code or (), *place, "per_code")
    _check_tags(check, rule, *place)
    names = [other.name for other in rules]
    for number, entry in enumerate(rule.unless or ()):
        pattern = split_scope(entry)[1]
        without_code = pattern.split("/")[0]
        if not any(fnmatchcase(name, pattern) or fnmatchcase(name, without_code) for name in names):
            message = f"no rule of this transform has this name; {hint(pattern, names)}"
            check.error(message, *place, "unless", number)


def _check_tags(check: Check, rule: Rule, *place: str | int) -> None:
    """Warn of the tags in a rule's `tags` and `message` that no record can have."""
    check.note_labels(rule.all_labels())
    known = sorted(check.tags or ())
    # Behind Kafka or a replay, the samples may have come with their jobs' tags.
    has_jobs = "jobs" in check.claimed or check.is_partitioned or check.is_recorded
    if rule.is_about_jobs and not has_jobs:
        check.error("a job's tags need a `jobs` transform before this one", *place, "tags")
    for tag in rule.tags or ():
        if not check.may_have_tag(tag):
            check.warn(
                f"no such tag, so the rule never fires; {hint(tag, known)}", *place, "tags", tag
            )
    for name in placeholders(rule.message or ""):
        if name not in FIGURES and not check.may_have_tag(name):
            advice = hint(name, [*FIGURES, *known])
            check.warn(
                f"{{{name}}} is not a known tag, so it is not filled in; {advice}",
                *place,
                "message",
            )


def check_codes(check: Check, event: str | None, codes: Collection[str], *place: str | int) -> None:
    """Report codes that the event cannot have. `codes` is a list, or a mapping keyed by code."""
    if not (known := table().get(event or "")):
        return
    for number, code in enumerate(codes):
        key = code if isinstance(codes, dict) else number
        if event in ("xid", "sxid"):
            # A newer driver may have codes that the catalog lacks, so any number is accepted.
            if not code.isdigit():
                check.error(f"{code!r} is not a number, as the codes of {event} are", *place, key)
        elif code not in known:
            check.error(f"{event} has no code {code!r}; {hint(code, known)}", *place, key)
