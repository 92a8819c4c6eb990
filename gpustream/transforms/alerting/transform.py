"""Applies a list of rules to a stream."""

from collections import defaultdict
from collections.abc import Collection
from fnmatch import fnmatchcase
from itertools import product
from typing import Any, ClassVar

from gpustream.component import Check
from gpustream.health.meanings import event_names, table
from gpustream.records import PartitionTime, Record
from gpustream.transforms.alerting import endings
from gpustream.transforms.alerting.absence import AbsenceJudge
from gpustream.transforms.alerting.calm import Calm
from gpustream.transforms.alerting.ended_jobs import EndedJobs
from gpustream.transforms.alerting.judges import (
    EventJudge,
    FieldJudge,
    GrowthJudge,
    LevelJudge,
    event_key,
    event_until,
    memory_us,
    note_tags,
    quiet_us,
)
from gpustream.transforms.alerting.life import Life, split_scope
from gpustream.transforms.alerting.outliers import OutlierJudge
from gpustream.transforms.alerting.rules import Rule
from gpustream.transforms.alerting.states import StateJudge, StateRule
from gpustream.transforms.alerting.steady import SteadyFields
from gpustream.transforms.alerting.subjects import Alert, Subject, Track, Until
from gpustream.transforms.base import Transform, TransformOptions
from gpustream.transforms.state import SeriesStates
from gpustream.wording import closest, hint


class RuleTransform(Transform):
    watches_health = True
    own_judges: ClassVar[dict[str, type[FieldJudge]]] = {}
    """By a rule's name: the judge to use in place of the usual one for its condition."""

    def __init__(self, options: TransformOptions, rules: tuple[Rule, ...]) -> None:
        super().__init__(options)
        self.rules = rules
        self._life = life = Life()
        self._ended_jobs = EndedJobs(life)
        self._released: set[str] = set()
        """Hosts whose GPUs an operator has taken, to reset them. A restart takes them back."""
        self._sweeps: dict[str, int] = {}
        self._hosts_with_gpus: set[str] = set()
        self._field_judges: list[FieldJudge] = []
        self._event_judges: dict[str | None, list[EventJudge]] = defaultdict(list)
        for rule in rules:
            if rule.event:
                self._event_judges[rule.event].append(EventJudge(rule, life))
            elif rule.outlier:
                self._field_judges.append(OutlierJudge(rule, life))
            elif isinstance(rule, StateRule):
                self._field_judges.append(StateJudge(rule, life))
            elif rule.field:
                usual = GrowthJudge if rule.increase else LevelJudge
                self._field_judges.append(self.own_judges.get(rule.name, usual)(rule, life))
        self._outliers = [one for one in self._field_judges if isinstance(one, OutlierJudge)]
        self._quick_path: Calm | SteadyFields = Calm(self._field_judges)
        self._absences = [AbsenceJudge(rule, life) for rule in rules if rule.absent]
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
                self._life.output.append(record)
        return self._take()

    def advance(self, time_us: int, host: str) -> list[Record]:
        self._life.advance(time_us, host)
        if self._ended_jobs.awaited:
            self._ended_jobs.advance(time_us, host)
        # Where its GPUs' samples come too, their silence means that nothing is being watched.
        if host not in self._hosts_with_gpus and host not in self._released:
            self._sweep(host, time_us)
        return self._take()

    def alerts(self) -> list[Record]:
        return list(self._life.firing())

    def suppressed(self) -> list[Record]:
        """Return the alerts that would be firing if another did not speak for them."""
        return list(self._life.suppressed())

    def forget(self, host: str) -> None:
        self._life.forget(host)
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

    def obstacle(self, alert: Record, time_us: int) -> str | None:
        """Why one of its alerts cannot be cleared."""
        subject = self._life.subjects[alert.series]
        for own in subject.alerts.values():
            if own.values.get("alert_id") == alert.values["alert_id"]:
                return self._life.obstacle(subject, own, time_us)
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
        return self._life.subjects.snapshot() | {"rules": self._signatures()}

    def restore(self, snapshot: Any) -> None:
        """What belongs to a rule that has gone, or is about something else now, is dropped."""
        saved: SeriesStates[Subject] = SeriesStates(Subject, Subject)
        saved.restore(snapshot)
        kept = {
            name for name, now in self._signatures().items() if snapshot["rules"].get(name) == now
        }
        for series, subject in saved.items():
            tracks, alerts = subject.tracks.items(), subject.alerts.items()
            subject.tracks = {k: t for k, t in tracks if {k, k.rsplit("/", 2)[0]} & kept}
            subject.alerts = {k: a for k, a in alerts if a.tags["rule"] in kept and self._wants(a)}
            # A state that could only be read late adds to what has happened since.
            own = self._life.subjects.setdefault(series, subject)
            own.alerts, own.past = subject.alerts | own.alerts, subject.past | own.past
            if own.job_ended_us:
                self._ended_jobs.awaited.add(series)
            for key, alert in own.alerts.items():
                self._life.await_due(key, alert)

    def _adopt(self, rule: Rule, alert: Record) -> None:
        key, severity = rule.name, alert.tags["severity"]
        until: Until = (rule.until or "quiet") if rule.increase else "recovered"
        if rule.event:
            key = event_key(rule, alert.tags.get("code", ""), severity)
            until = event_until(rule, severity)
        if alert.values.get("state") == "firing":
            now_us = self._sweeps.get(alert.tags["host"], 0) + endings.SWEEP_US
            self._life.adopt(key, alert, until, quiet_us(rule), now_us)
        else:
            self._life.dismiss(key, alert)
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
        output, self._life.output = self._life.output, []
        return output

    def _on_sample(self, sample: Record) -> None:
        life, series = self._life, sample.series
        # Up to just before it: growth at the very deadline keeps its alert firing.
        life.advance(sample.time_us - 1, series[0])
        life.output.append(sample)
        subject = life.subjects[series]
        if sample.tags is not subject.tags:
            note_tags(subject, sample.tags)
        endings.on_sample(life, subject, sample)
        for absence in self._absences:
            absence.on_sample(subject, sample)
        if judges := self._quick_path.judges(subject, sample):
            self._judge(subject, sample, judges)
        if series[1] == "gpu":
            self._hosts_with_gpus.add(series[0])
        elif series[0] in self._hosts_with_gpus:
            return
        if not 0 <= sample.time_us - self._sweeps.get(series[0], -1) < endings.SWEEP_US:
            self._sweep(series[0], sample.time_us)

    def _sweep(self, host: str, time_us: int) -> None:
        if (due_us := time_us // endings.SWEEP_US * endings.SWEEP_US) != self._sweeps.get(host):
            self._sweeps[host] = due_us
            endings.sweep(self._life, host, due_us)

    @staticmethod
    def _judge(subject: Subject, sample: Record, judges: list[FieldJudge]) -> None:
        tracks, now, values = subject.tracks, sample.time_us, sample.values
        for judge in judges:
            value = values.get(judge.field, judge.absent_value)
            if value is None or isinstance(value, str):
                continue
            if judge.entities and sample.tags["entity"] not in judge.entities:
                continue
            track = tracks.get(judge.name) or tracks.setdefault(judge.name, Track())
            if now > track.time_us:
                judge.observe(subject, track, sample, value)
                track.time_us, track.value = now, value

    def _on_event(self, event: Record) -> None:
        # Time does not move with events: they overtake samples, and a log's can be of any age.
        life = self._life
        life.output.append(event)
        subject = life.subjects[event.series]
        place = {tag: event.tags[tag] for tag in ("pci", "serial") if tag in event.tags}
        subject.tags = subject.tags | place
        for absence in self._absences:
            absence.on_event(event)
        name, host = event.tags.get("event"), event.tags["host"]
        if name == "release":
            self._released.add(host)
        elif name == "resume":
            self._released.discard(host)
        is_intended = host in self._released and name == "gpu_reset"
        if not is_intended or event.tags.get("severity") == "critical":
            for judge in self._event_judges.get(name, ()):
                if not judge.rule.entity or event.tags["entity"] in judge.rule.entity:
                    judge.observe(subject, event)
        endings.on_event(life, subject, event)
        if event.tags["entity"] == "job":
            subject.tags = subject.tags or event.tags
            if endings.is_spent(subject):
                life.subjects.remove(event.series)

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
