"""What an operator can ask of a running agent."""

import time
from itertools import takewhile
from typing import NamedTuple

from gpustream.alerts.defaults import MISSING
from gpustream.alerts.engine import RuleTransform
from gpustream.config.registry import is_built_in
from gpustream.records import AGENT_RULES, RECORDS_LOST, SINK_DOWN, Record
from gpustream.runtime.agent import Agent
from gpustream.runtime.pipeline import own_event
from gpustream.transforms.filter import Filter

_OF_THE_ALERT = ("rule", "severity", "code")
_BLIND_AFTER_FAILURE_SECONDS = 60.0


class ClearResult(NamedTuple):
    alert: Record
    """Its resolution, unless that was refused."""
    refused: str | None


def blind_spots(runner: Agent) -> list[str]:
    """Why a fault could be going unnoticed."""
    spots = [f"{i.name}: {spot}" for i in runner.inlets.intakes if (spot := i.blind_spot())]
    if runner.stopping.is_set():
        spots = ["the agent is stopping"]
    transforms = runner.flow.transforms()
    judging = [one for one in transforms if isinstance(one, RuleTransform) and one.watches_health]
    if not judging and all(map(is_built_in, transforms)) and not runner.pipeline.is_fleet:
        spots.append("the pipeline has no rules; add `health` to its transforms")
    spots += (spot for one in judging for spot in one.blind_spots())
    spots += (
        f"{one.key} has just failed on some records, so its rules have not judged them"
        for one in runner.flow.transform_errors()
        if one.transform in judging
        if time.monotonic() - one.failed_at < _BLIND_AFTER_FAILURE_SECONDS
    )
    before_rules = takewhile(lambda one: one not in judging, runner.pipeline.transforms)
    spots += (
        f"the filter {one.options.name!r} lets no GPU's samples through to the rules"
        for one in (before_rules if set(judging) & set(runner.pipeline.transforms) else ())
        if isinstance(one, Filter) and one.hides_every_gpu
    )
    spots += runner.presence.blind_spots()
    if runner.store.is_unread:
        spots.append(f"what was firing before the start is unknown, as {runner.store.problem}")
    return [" ".join(spot.split()) for spot in spots]


def suppressed(runner: Agent) -> list[Record]:
    """Return the alerts that are silent because another speaks for them."""
    transforms = runner.flow.transforms()
    return [a for one in transforms if isinstance(one, RuleTransform) for a in one.suppressed()]


def rule_names(runner: Agent) -> list[str] | None:
    """None if a plugin may have more."""
    transforms = runner.flow.transforms()
    if not all(map(is_built_in, transforms)):
        return None
    own = (one.rules for one in transforms if isinstance(one, RuleTransform))
    return [*AGENT_RULES, *(rule.name for rules in own for rule in rules)]


async def clear(runner: Agent, alert_ids: set[str], user: str) -> list[ClearResult]:
    """One outcome for each of these alerts that was firing."""
    flow, outcomes = runner.flow, []
    rule_transforms = [one for one in flow.transforms() if isinstance(one, RuleTransform)]
    owners = {alert.values["alert_id"]: one for one in rule_transforms for alert in one.alerts()}
    last_us = 0
    for alert in [alert for alert in flow.alerts() if alert.values["alert_id"] in alert_ids]:
        alert_id = alert.values["alert_id"]
        tags = {tag: text for tag, text in alert.tags.items() if tag not in _OF_THE_ALERT}
        event = own_event("clear", tags, f"cleared by {user}", {"alert_id": alert_id})
        last_us = max(event.time_us, last_us + 1)
        obstacle: str | None = None
        rule, part = alert.tags.get("rule", ""), alert.tags["id"]
        is_own = (own := flow.troubles.firing(rule, part)) and own.values["alert_id"] == alert_id
        working = (r.name for r in flow.outlets.routes if r.has_worked() and not r.problem())
        if is_own and (rule == RECORDS_LOST or (rule == SINK_DOWN and part in working)):
            flow.troubles.end(rule, part, "cleared", f"cleared by {user}")
        elif alert_id not in owners:
            obstacle = "it ends by itself, once its cause has gone"
            if runner.pipeline.is_fleet and alert.tags["host"] != runner.pipeline.host:
                obstacle = f"the agent on {alert.tags['host']} raised it; clear it there"
        elif holding := owners[alert_id].why_not_clearable(alert, last_us):
            obstacle = f"this still holds: {holding}"
        else:
            flow.inject([Record("event", last_us, event.tags, event.values)])
            is_firing = any(other.values["alert_id"] == alert_id for other in flow.alerts())
            if alert.tags["rule"] == MISSING.name and not is_firing:
                runner.presence.accept()
            obstacle = "a transform kept the `clear` event from its rule" if is_firing else None
        outcomes.append(ClearResult(alert, obstacle))
    latest = {record.values["alert_id"]: record for record in flow.ledger.history()}
    await runner.store.flush()
    return [
        ClearResult(alert if refused else latest.get(alert.values["alert_id"], alert), refused)
        for alert, refused in outcomes
    ]
