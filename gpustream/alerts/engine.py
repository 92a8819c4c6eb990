"""Applies a list of rules to a stream."""

from collections import defaultdict
from collections.abc import Collection
from fnmatch import fnmatchcase
from itertools import product
from typing import Any, ClassVar

from gpustream.alerts import external_resolutions
from gpustream.alerts.conditions.absent import AbsentCondition
from gpustream.alerts.conditions.base import (
    EventCondition,
    FieldCondition,
    IncreaseCondition,
    LevelCondition,
    event_key,
    event_until,
    memory_us,
    note_tags,
    quiet_us,
)
from gpustream.alerts.conditions.diagnosis import DiagnosisCondition, DiagnosisRule
from gpustream.alerts.conditions.outlier import OutlierCondition
from gpustream.alerts.ended_jobs import EndedJobs
from gpustream.alerts.lifecycle import AlertLifecycle, split_scope
from gpustream.alerts.limit_precheck import LimitPrecheck
from gpustream.alerts.rules import Rule
from gpustream.alerts.state import Alert, RuleState, SeriesState, Until
from gpustream.alerts.unchanged_fields import UnchangedFields
from gpustream.component import Check
from gpustream.faults.catalog import event_names, table
from gpustream.records import PartitionTime, Record
from gpustream.series import SeriesMap
from gpustream.transforms.base import Transform, TransformOptions
from gpustream.wording import closest, hint


class RuleTransform(Transform):
    watches_health = True
    own_judges: ClassVar[dict[str, type[FieldCondition]]] = {}
    """By a rule's name: the judge to use in place of the usual one for its condition."""

    def __init__(self, options: TransformOptions, rules: tuple[Rule, ...]) -> None:
        super().__init__(options)
        self.rules = rules
        self._lifecycle = lifecycle = AlertLifecycle()
        self._ended_jobs = EndedJobs(lifecycle)
        self._released: set[str] = set()
        """Hosts whose GPUs an operator has taken, to reset them. A restart takes them back."""
        self._sweeps: dict[str, int] = {}
        self._hosts_with_gpus: set[str] = set()
        self._field_conditions: list[FieldCondition] = []
        self._event_conditions: dict[str | None, list[EventCondition]] = defaultdict(list)
        for rule in rules:
            if rule.event:
                self._event_conditions[rule.event].append(EventCondition(rule, lifecycle))
            elif rule.outlier:
                self._field_conditions.append(OutlierCondition(rule, lifecycle))
            elif isinstance(rule, DiagnosisRule):
                self._field_conditions.append(DiagnosisCondition(rule, lifecycle))
            elif rule.field:
                usual = IncreaseCondition if rule.increase else LevelCondition
                self._field_conditions.append(
                    self.own_judges.get(rule.name, usual)(rule, lifecycle)
                )
        self._outliers = [
            one for one in self._field_conditions if isinstance(one, OutlierCondition)
        ]
        self._quick_path: LimitPrecheck | UnchangedFields = LimitPrecheck(self._field_conditions)
        self._absences = [AbsentCondition(rule, lifecycle) for rule in rules if rule.absent]
        self.memory_us = max(map(memory_us, rules), default=0)

    def process(self, records: list[Record]) -> list[Record]:
        for record in records:
            if record.kind == "sample":
                self._on_sample(record)
                continue
            for outlier in self._outliers:
                outlier.on_news(record)
            if self.watches_health:
                self._ended_jobs.on_news(record)
            if record.kind == "event":
                self._on_event(record)
            elif not self._supersedes(record):
                self._lifecycle.output.append(record)
        return self._take()

    def advance(self, time_us: int, host: str) -> list[Record]:
        self._lifecycle.advance(time_us, host)
        if self._ended_jobs.awaited:
            self._ended_jobs.advance(time_us, host)
        # Where its GPUs' samples come too, their silence means that nothing is being watched.
        if host not in self._hosts_with_gpus and host not in self._released:
            self._sweep(host, time_us)
        return self._take()

    def alerts(self) -> list[Record]:
        return list(self._lifecycle.firing())

    def suppressed(self) -> list[Record]:
        """Return the alerts that would be firing if another did not speak for them."""
        return list(self._lifecycle.suppressed())

    def forget(self, host: str) -> None:
        self._lifecycle.forget(host)
        self._sweeps.pop(host, None)
        self._released.discard(host)
        self._hosts_with_gpus.discard(host)
        for outlier in self._outliers:
            outlier.forget(host)
        for absence in self._absences:
            absence.forget(host)

    def take_over(self, hosts: Collection[str], alerts: list[Record]) -> list[Record]:
        rules = {rule.name: rule for rule in self.rules}
        for alert in alerts:
            rule, code = rules.get(alert.tags.get("rule", "")), alert.tags.get("code", "")
            rule = rule.for_code(code) if rule and rule.event else rule
            if rule and alert.values.get("field", "") == rule.own_field:
                self._adopt(rule, alert)
        return super().take_over(hosts, alerts)

    def turn_to(self, clock: PartitionTime) -> None:
        for absence in self._absences:
            absence.turn_to(clock)

    def catch_up(self) -> list[Record]:
        for absence in self._absences:
            absence.catch_up()
        return self._take()

    def leave(self, partition: str) -> None:
        for absence in self._absences:
            absence.leave(partition)

    def why_not_clearable(self, alert: Record, time_us: int) -> str | None:
        """Why one of its alerts cannot be cleared."""
        state = self._lifecycle.states[alert.series]
        for own in state.alerts.values():
            if own.values.get("alert_id") == alert.values["alert_id"]:
                return self._lifecycle.why_not_clearable(state, own, time_us)
        return None

    def blind_spots(self) -> list[str]:
        return []

    def inherit(self, old: "RuleTransform") -> None:
        """At a reload: what is true only while the agent runs, and so is in no snapshot."""
        self._released = old._released
        for absence, elder in product(self._absences, old._absences):
            if absence.rule.name == elder.rule.name:
                absence.inherit(elder)
        for outlier, other in product(self._outliers, old._outliers[:1]):
            outlier.inherit(other)

    def snapshot(self) -> Any:
        return self._lifecycle.states.snapshot() | {"rules": self._signatures()}

    def restore(self, snapshot: Any) -> None:
        """What belongs to a rule that has gone, or is about something else now, is dropped."""
        saved: SeriesMap[SeriesState] = SeriesMap(SeriesState, SeriesState)
        saved.restore(snapshot)
        kept = {
            name for name, now in self._signatures().items() if snapshot["rules"].get(name) == now
        }
        for series, state in saved.items():
            rule_states, alerts = state.rule_states.items(), state.alerts.items()
            state.rule_states = {k: t for k, t in rule_states if {k, k.rsplit("/", 2)[0]} & kept}
            state.alerts = {k: a for k, a in alerts if a.tags["rule"] in kept and self._wants(a)}
            # A state that could only be read late adds to what has happened since.
            own = self._lifecycle.states.setdefault(series, state)
            own.alerts, own.past = state.alerts | own.alerts, state.past | own.past
            if own.job_ended_us:
                self._ended_jobs.awaited.add(series)
            for key, alert in own.alerts.items():
                self._lifecycle.await_due(key, alert)

    def _adopt(self, rule: Rule, alert: Record) -> None:
        key, severity = rule.name, alert.tags["severity"]
        until: Until = (rule.until or "quiet") if rule.increase else "recovered"
        if rule.event:
            key = event_key(rule, alert.tags.get("code", ""), severity)
            until = event_until(rule, severity)
        if alert.values.get("state") == "firing":
            now_us = self._sweeps.get(alert.tags["host"], 0) + external_resolutions.SWEEP_US
            self._lifecycle.adopt(key, alert, until, quiet_us(rule), now_us)
        else:
            self._lifecycle.dismiss(key, alert)
        for absence in (one for one in self._absences if one.rule is rule):
            absence.give_up(alert.series, alert.time_us)

    def _supersedes(self, record: Record) -> bool:
        """Whether it makes this alert or job record itself, so that a recorded one is dropped."""
        return False

    def _signatures(self) -> dict[str, str]:
        return {
            rule.name: f"{rule.condition} {rule.event or rule.own_field}" for rule in self.rules
        }

    def _wants(self, alert: Alert) -> bool:
        rule = next(rule for rule in self.rules if rule.name == alert.tags["rule"])
        if rule.entity and alert.tags["entity"] not in rule.entity:
            return False
        return not rule.event or rule.for_code(alert.tags.get("code", "")) is not None

    def _take(self) -> list[Record]:
        output, self._lifecycle.output = self._lifecycle.output, []
        return output

    def _on_sample(self, sample: Record) -> None:
        lifecycle, series = self._lifecycle, sample.series
        # Up to just before it: growth at the very deadline keeps its alert firing.
        lifecycle.advance(sample.time_us - 1, series[0])
        lifecycle.output.append(sample)
        state = lifecycle.states[series]
        if sample.tags is not state.tags:
            note_tags(state, sample.tags)
        external_resolutions.on_sample(lifecycle, state, sample)
        for absence in self._absences:
            absence.on_sample(state, sample)
        if conditions := self._quick_path.conditions(state, sample):
            self._judge(state, sample, conditions)
        if series[1] == "gpu":
            self._hosts_with_gpus.add(series[0])
        elif series[0] in self._hosts_with_gpus:
            return
        if (
            not 0
            <= sample.time_us - self._sweeps.get(series[0], -1)
            < external_resolutions.SWEEP_US
        ):
            self._sweep(series[0], sample.time_us)

    def _sweep(self, host: str, time_us: int) -> None:
        if (
            due_us := time_us // external_resolutions.SWEEP_US * external_resolutions.SWEEP_US
        ) != self._sweeps.get(host):
            self._sweeps[host] = due_us
            external_resolutions.sweep(self._lifecycle, host, due_us)

    @staticmethod
    def _judge(state: SeriesState, sample: Record, conditions: list[FieldCondition]) -> None:
        rule_states, now, values = state.rule_states, sample.time_us, sample.values
        for judge in conditions:
            value = values.get(judge.field, judge.absent_value)
            if value is None or isinstance(value, str):
                continue
            if judge.entities and sample.tags["entity"] not in judge.entities:
                continue
            rule_state = rule_states.get(judge.name) or rule_states.setdefault(
                judge.name, RuleState()
            )
            if now > rule_state.time_us:
                judge.observe(state, rule_state, sample, value)
                rule_state.time_us, rule_state.value = now, value

    def _on_event(self, event: Record) -> None:
        # Time does not move with events: they overtake samples, and a log's can be of any age.
        lifecycle = self._lifecycle
        lifecycle.output.append(event)
        state = lifecycle.states[event.series]
        place = {tag: event.tags[tag] for tag in ("pci", "serial") if tag in event.tags}
        state.tags = state.tags | place
        for absence in self._absences:
            absence.on_event(event)
        name, host = event.tags.get("event"), event.tags["host"]
        if name == "release":
            self._released.add(host)
        elif name == "resume":
            self._released.discard(host)
        is_intended = host in self._released and name == "gpu_reset"
        if not is_intended or event.tags.get("severity") == "critical":
            for judge in self._event_conditions.get(name, ()):
                if not judge.rule.entity or event.tags["entity"] in judge.rule.entity:
                    judge.observe(state, event)
        external_resolutions.on_event(lifecycle, state, event)
        if event.tags["entity"] == "job":
            state.tags = state.tags or event.tags
            if external_resolutions.is_spent(state):
                lifecycle.states.remove(event.series)

    def _check_references(self, check: Check, rule: Rule, *place: str | int) -> None:
        """Warns of names that are probably mistyped. A plugin may make any event."""
        events = event_names()
        if rule.event and rule.event not in events and (match := closest(rule.event, events)):
            check.warn(f"not an event of gpustream's; did you mean {match!r}?", *place, "event")
        check_codes(check, rule.event, rule.codes or (), *place, "codes")
        check_codes(check, rule.event, rule.per_code or (), *place, "per_code")
        names = [other.name for other in self.rules]
        for number, pattern in enumerate(rule.unless or ()):
            pattern = split_scope(pattern)[1]
            if not any(fnmatchcase(n, p) for n in names for p in (pattern, pattern.split("/")[0])):
                message = f"no rule of this transform has this name; {hint(pattern, names)}"
                check.error(message, *place, "unless", number)


def check_codes(check: Check, event: str | None, codes: Any, *place: str | int) -> None:
    known = table().get(event or "", {})
    for number, code in enumerate(codes if known else ()):
        spot = code if isinstance(codes, dict) else number
        if event in ("xid", "sxid"):
            if not code.isdigit():
                check.error(f"{code!r} is not a number, as the codes of {event} are", *place, spot)
        elif code not in known:
            check.error(f"{event} has no code {code!r}; {hint(code, known)}", *place, spot)
