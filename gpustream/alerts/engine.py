"""Applies a list of rules to a stream of records.

The `threshold`, `health` and `jobs` transforms each hold one `RuleEngine`. The engine gives each
sample and event to the conditions of its rules. They report faults to `AlertLifecycle`, which fires
and resolves the alerts. Each record is passed on to the engine's output, followed by any alert that
it caused.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

from gpustream import events
from gpustream.alerts import external_resolutions
from gpustream.alerts.conditions.absent import AbsentCondition
from gpustream.alerts.conditions.base import Condition, FieldCondition
from gpustream.alerts.conditions.event import EventCondition
from gpustream.alerts.conditions.outlier import OutlierCondition
from gpustream.alerts.conditions.registry import CONDITIONS
from gpustream.alerts.ended_jobs import EndedJobs
from gpustream.alerts.external_resolutions import SWEEP_US
from gpustream.alerts.lifecycle import AlertLifecycle
from gpustream.alerts.presentation import apply_rule_settings
from gpustream.alerts.rules import Rule
from gpustream.alerts.state import Alert, RuleState, SeriesState, location_of
from gpustream.records import PartitionTime, Record, is_firing
from gpustream.series import SeriesMap


class QuickPath(Protocol):
    """This spares most samples the rules that they cannot affect. It never changes an alert."""

    def conditions(self, state: SeriesState, sample: Record) -> list[FieldCondition]:
        """Return the conditions that must see this sample."""


class RuleEngine:
    """Feed this with `add` and `advance`, and then collect its records with `take_output`."""

    def __init__(
        self,
        rules: tuple[Rule, ...],
        special_conditions: Mapping[str, type[Condition]] | None = None,
        expires_alerts_with_jobs: bool = True,
    ) -> None:
        """Build a condition for each rule.

        `special_conditions` maps a rule's name to a class that replaces the usual one for its kind
        of condition. `EndedJobs` explains `expires_alerts_with_jobs`.
        """
        self.rules = rules
        self._signatures = {
            rule.name: f"{rule.condition} {rule.event or rule.own_field}" for rule in rules
        }
        """This says what each rule watches. The texts are saved, so their form must not change."""
        self._output: list[Record] = []
        self.lifecycle = AlertLifecycle(self._output)
        self.lifecycle.apply_rule_settings = self._apply_rule_settings
        self.states = self.lifecycle.states
        self.jobs_of: Callable[[Record], list[dict[str, str]]] = lambda record: []
        """If the pipeline has a `jobs` transform, this gives the tags of a record's jobs."""
        self._has_scopes = any(rule.tags for rule in rules)
        self._conditions: dict[str, Condition] = {}
        for rule in rules:
            kind = (special_conditions or {}).get(rule.name, CONDITIONS[rule.condition])
            self._conditions[rule.name] = kind(rule, self.lifecycle)
        conditions = self._conditions.values()
        self.field_conditions = [each for each in conditions if isinstance(each, FieldCondition)]
        self._outliers = [each for each in conditions if isinstance(each, OutlierCondition)]
        self._absences = [each for each in conditions if isinstance(each, AbsentCondition)]
        for absence in self._absences:
            absence.tags_in_scope = self._tags_in_scope
        self._by_event: dict[str | None, list[EventCondition]] = defaultdict(list)
        for condition in conditions:
            if isinstance(condition, EventCondition):
                self._by_event[condition.rule.event].append(condition)
        self.quick_path: QuickPath | None = None
        """With None, every sample goes to every condition."""
        self._ended_jobs = EndedJobs(self.lifecycle)
        self._expires_alerts_with_jobs = expires_alerts_with_jobs
        self._released_hosts: set[str] = set()
        """An operator has taken these hosts' GPUs, to reset them. This is not saved, because a
        restart of the agent takes the GPUs back."""
        self._swept_us: dict[str, int] = {}
        self._hosts_with_gpus: set[str] = set()

    def has_rule(self, name: str) -> bool:
        """Return whether one of the engine's rules has this name."""
        return name in self._conditions

    def add(self, record: Record) -> None:
        """Apply the rules to a record of any kind, and pass it on."""
        if record.kind == "sample":
            self.add_sample(record)
            return
        for outlier in self._outliers:
            outlier.note_job_change(record)
        if self._expires_alerts_with_jobs:
            self._ended_jobs.note_job_change(record)
        self._output.append(record)
        if record.kind == "event":
            self._on_event(record)

    def add_sample(self, sample: Record) -> None:
        """Apply the rules to a sample, and pass it on. Its time becomes its host's time."""
        lifecycle, series = self.lifecycle, sample.series
        # Time stops just short of the sample, so growth at the very deadline keeps an alert firing.
        lifecycle.advance(sample.time_us - 1, series[0])
        self._output.append(sample)
        state = self.states[series]
        if sample.tags is not state.tags:
            state.note_tags(sample.tags)
        external_resolutions.on_sample(lifecycle, state, sample)
        for absence in self._absences:
            absence.on_sample(state, sample)
        quick_path = self.quick_path
        conditions = quick_path.conditions(state, sample) if quick_path else self.field_conditions
        if conditions and self._has_scopes:
            conditions = self._in_scope(state, sample, conditions)
        if conditions:
            _evaluate(state, sample, conditions)
        # If a host has GPUs, only their samples show that its devices are being watched, and so
        # that a device which gives none has gone.
        if series[1] == "gpu":
            self._hosts_with_gpus.add(series[0])
        elif series[0] in self._hosts_with_gpus:
            return
        if not 0 <= sample.time_us - self._swept_us.get(series[0], -1) < SWEEP_US:
            self._sweep(series[0], sample.time_us)

    def pass_on(self, record: Record) -> None:
        """Put a record in the output, in its place among the alerts, without applying any rule."""
        self._output.append(record)

    def evaluate(self, rule_name: str, record: Record) -> None:
        """Apply one rule to a sample or event that the caller has derived, and do not pass it on.

        Nothing happens if the engine has no rule of that name.
        """
        condition = self._conditions.get(rule_name)
        if isinstance(condition, FieldCondition):
            state = self.states[record.series]
            state.tags = record.tags
            _evaluate(state, record, [condition])
        elif isinstance(condition, EventCondition):
            condition.observe(self.states[record.series], record)

    def advance(self, time_us: int, host: str) -> None:
        """Act on whatever has become due for a host by this time."""
        self.lifecycle.advance(time_us, host)
        if self._ended_jobs.awaited:
            self._ended_jobs.advance(time_us, host)
        if host not in self._hosts_with_gpus and host not in self._released_hosts:
            self._sweep(host, time_us)

    def take_output(self) -> list[Record]:
        """Return the records and alerts that have gathered since the last call."""
        output = self._output.copy()
        self._output.clear()
        return output

    def firing(self) -> list[Record]:
        """Return the firing record of each unresolved alert, with its present count and value."""
        return list(self.lifecycle.firing())

    def suppressed(self) -> list[Record]:
        """Return the alerts that would be firing if another did not suppress them."""
        return list(self.lifecycle.suppressed())

    def why_not_clearable(self, firing: Record, time_us: int) -> str | None:
        """Return the message of the fault that is still there, if the alert may not be cleared."""
        state = self.states[firing.series]
        condition = self._conditions.get(firing.tags["rule"])
        if isinstance(condition, AbsentCondition) and firing.tags["entity"] == "node":
            # Nothing would raise the alert again, and the host would be dead unnoticed.
            return "the host is silent; the alert ends when it is back, or after a day"
        for alert in state.alerts.values():
            if alert.values.get("alert_id") == firing.values["alert_id"]:
                return self.lifecycle.why_not_clearable(state, alert, time_us)
        return None

    def forget(self, host: str) -> None:
        """Drop all state about a host, and emit no resolutions."""
        self.lifecycle.forget(host)
        self._swept_us.pop(host, None)
        self._released_hosts.discard(host)
        self._hosts_with_gpus.discard(host)
        for condition in self._conditions.values():
            condition.forget(host)

    def follow_partition(self, clock: PartitionTime, moving_hosts: Collection[str]) -> None:
        """Note the time that the engine's Kafka partition will reach with the next records."""
        for absence in self._absences:
            absence.follow_partition(clock, moving_hosts)

    def advance_partition(self) -> None:
        """Look for silent hosts in that partition, now that its batch has been added."""
        for absence in self._absences:
            absence.advance_partition()

    def adopt(self, alert: Record, replaces: bool = False) -> bool:
        """Take over an alert that another Kafka consumer has fired, or drop one that it cleared.

        Return False if no rule here could have raised it. Also return False if the rule has already
        fired for the same fault, unless `replaces` is set.
        """
        condition = self._conditions.get(alert.tags.get("rule", ""))
        if not condition or not (ending := condition.how_alert_ends(alert)):
            return False
        rival = self.states[alert.series].alerts.get(ending.key)
        if rival and rival.fired_us is not None and not replaces:
            return False
        if is_firing(alert):
            now_us = self._swept_us.get(alert.tags["host"], 0) + SWEEP_US
            self.lifecycle.adopt(ending.key, alert, ending.until, ending.quiet_us, now_us)
        else:
            self.lifecycle.drop_cleared(ending.key, alert)
        if isinstance(condition, AbsentCondition):
            condition.stop_waiting_for(alert.series, alert.time_us)
        return True

    def inherit(self, old: "RuleEngine") -> None:
        """Take over, at a reload, what is true only while the agent runs and so is not saved."""
        self._released_hosts = old._released_hosts
        for absence in self._absences:
            if isinstance(same_rule := old._conditions.get(absence.name), AbsentCondition):
                absence.inherit(same_rule)
        if old._outliers:  # Each of them knows the same jobs.
            for outlier in self._outliers:
                outlier.inherit(old._outliers[0])

    def snapshot(self) -> dict[str, Any]:
        """Return the state of every series, and what each rule was about."""
        return self.states.snapshot() | {"rules": self._signatures}

    def snapshot_host(self, host: str) -> dict[str, Any] | None:
        """Return all that is known of one host, including what a node does not save."""
        if not (snapshot := self.states.snapshot_host(host)):
            return None
        conditions = {
            name: state
            for name, condition in self._conditions.items()
            if (state := condition.snapshot_host(host))
        }
        of_host = {"name": host, "conditions": conditions, "swept_us": self._swept_us.get(host)}
        of_host |= {"has_gpus": host in self._hosts_with_gpus}
        of_host |= {"is_released": host in self._released_hosts}
        return snapshot | {"rules": self._signatures, "host": of_host}

    def restore(self, snapshot: Any) -> None:
        """Carry on from a snapshot, except for rules that have gone or now watch something else."""
        saved: SeriesMap[SeriesState] = SeriesMap(SeriesState, SeriesState)
        saved.restore(snapshot)
        signatures = self._signatures
        kept = {name for name in signatures if snapshot["rules"].get(name) == signatures[name]}
        for series, old in saved.items():
            old.rule_states = {
                key: rule_state
                for key, rule_state in old.rule_states.items()
                if key in kept or key.rsplit("/", 2)[0] in kept
            }
            old.alerts = {
                key: alert
                for key, alert in old.alerts.items()
                if alert.tags["rule"] in kept and self._is_still_wanted(alert)
            }
            # If the disk could not be read at the start, the saved state joins what has come since.
            state = self.states.setdefault(series, old)
            state.alerts, state.past = old.alerts | state.alerts, old.past | state.past
            if state.job_ended_us:
                self._ended_jobs.awaited.add(series)
            for key, alert in state.alerts.items():
                self.lifecycle.schedule(key, alert)
        if of_host := snapshot.get("host"):
            self._restore_host(of_host, kept)

    def _restore_host(self, saved: dict[str, Any], kept_rules: set[str]) -> None:
        host = saved["name"]
        if saved["swept_us"] is not None:
            self._swept_us[host] = saved["swept_us"]
        if saved["has_gpus"]:
            self._hosts_with_gpus.add(host)
        if saved["is_released"]:
            self._released_hosts.add(host)
        for name in kept_rules.intersection(saved["conditions"]):
            self._conditions[name].restore_host(host, saved["conditions"][name])

    def _apply_rule_settings(self, alert: Alert) -> None:
        rule = self._conditions[alert.tags["rule"]].rule
        if rule.event:
            rule = rule.for_code(alert.tags.get("code", "")) or rule
        if rule.labels or rule.runbook_url or rule.message or rule.tags:
            about = Record("alert", alert.last_us, alert.tags, alert.values)
            apply_rule_settings(alert, rule, self._tags_in_scope(rule, about) or {})

    def _tags_in_scope(self, rule: Rule, record: Record) -> dict[str, str] | None:
        """Return the record's tags with those of its first job that the rule applies to, if any."""
        jobs = self.jobs_of(record) if rule.names_job_tags else []
        return next(filter(rule.is_in_scope, (job | record.tags for job in jobs or [{}])), None)

    def _in_scope(
        self, state: SeriesState, sample: Record, conditions: list[FieldCondition]
    ) -> list[FieldCondition]:
        """Return the conditions whose rules apply to a sample, and end the alerts of the others."""
        applying = []
        for condition in conditions:
            if not condition.rule.tags or self._tags_in_scope(condition.rule, sample):
                applying.append(condition)
                continue
            state.rule_states.pop(condition.name, None)
            if condition.name in state.alerts:
                how = "the rule's `tags` no longer match"
                self.lifecycle.resolve_all(state, [condition.name], sample.time_us, "expired", how)
        return applying

    def _is_still_wanted(self, alert: Alert) -> bool:
        """Return whether a saved alert's rule still covers its entity and its code."""
        rule = self._conditions[alert.tags["rule"]].rule
        if rule.entity and alert.tags["entity"] not in rule.entity:
            return False
        return not rule.event or rule.for_code(alert.tags.get("code", "")) is not None

    def _sweep(self, host: str, time_us: int) -> None:
        """Look for parts of GPUs that have gone, once in each period of SWEEP_US."""
        if (due_us := time_us // SWEEP_US * SWEEP_US) != self._swept_us.get(host):
            self._swept_us[host] = due_us
            external_resolutions.sweep(self.lifecycle, host, due_us)

    def _on_event(self, event: Record) -> None:
        # An event does not advance time, because events overtake samples and a log's can be old.
        state = self.states[event.series]
        state.tags = state.tags | location_of(event.tags)
        for absence in self._absences:
            absence.on_event(event)
        name, host = event.tags.get("event"), event.tags["host"]
        if name == events.RELEASE:
            self._released_hosts.add(host)
        elif name == events.RESUME:
            self._released_hosts.discard(host)
        is_operators_reset = host in self._released_hosts and name == "gpu_reset"
        if not is_operators_reset or event.tags.get("severity") == "critical":
            for condition in self._by_event.get(name, ()):
                rule = condition.rule
                if rule.entity and event.tags["entity"] not in rule.entity:
                    continue
                if not rule.tags or self._tags_in_scope(rule, event):
                    condition.observe(state, event)
        external_resolutions.on_event(self.lifecycle, state, event)
        if event.tags["entity"] == "job":
            state.tags = state.tags or event.tags
            if external_resolutions.is_finished_job(state):
                self.states.remove(event.series)


def _evaluate(state: SeriesState, sample: Record, conditions: list[FieldCondition]) -> None:
    """Give each condition its field's value, unless the sample is a repeat or out of order."""
    rule_states, now, values = state.rule_states, sample.time_us, sample.values
    for condition in conditions:
        value = values.get(condition.field, condition.absent_value)
        if value is None or isinstance(value, str):
            continue
        if condition.entities and sample.tags["entity"] not in condition.entities:
            continue
        name = condition.name
        rule_state = rule_states.get(name) or rule_states.setdefault(name, RuleState())
        if now > rule_state.time_us:
            condition.observe(state, rule_state, sample, value)
            rule_state.time_us, rule_state.value = now, value
