"""The `health` transform: the rules that every GPU node should have."""

import dataclasses
from typing import Annotated, Any

from gpustream.component import Check
from gpustream.options import OptionError, between
from gpustream.records import OF_ONE_DEVICE, SOURCE_DOWN, STORAGE_DOWN, Record, Severity
from gpustream.transforms.alerting.census import SECOND_US, Census
from gpustream.transforms.alerting.defaults import DEFAULT_RULES, HUNG, MISSING, NOT_ANSWERING
from gpustream.transforms.alerting.judges import FieldJudge
from gpustream.transforms.alerting.rules import PerCode, Rule, RuleSettings, response
from gpustream.transforms.alerting.subjects import Subject
from gpustream.transforms.alerting.transform import RuleTransform, check_codes
from gpustream.transforms.base import TransformOptions
from gpustream.units import microseconds
from gpustream.wording import hint

_NOT_THE_NODES = OF_ONE_DEVICE | {"rule", "severity"}


class HealthOptions(TransformOptions):
    expect_gpus: Annotated[int, between(1, 1024)] | None = None
    """How many GPUs each host should give samples of."""
    rules: dict[str, RuleSettings | bool | Severity] = dataclasses.field(default_factory=dict)
    """By a default rule's name: `off`, a severity, or the settings to change."""
    xids: PerCode = dataclasses.field(default_factory=dict)
    """The `per_code` of the rule `xid`. Naming a code that has no alert by default gives it one."""
    sxids: PerCode = dataclasses.field(default_factory=dict)
    """The `per_code` of the rule `sxid`, as `xids` is of `xid`."""

    def __post_init__(self) -> None:
        self.tuned()

    def tuned(self) -> tuple[Rule, ...]:
        rules = {rule.name: rule for rule in (*DEFAULT_RULES, HUNG, MISSING)}
        for name, setting in self.rules.items():
            if name in (SOURCE_DOWN, STORAGE_DOWN):
                raise OptionError("the agent raises this itself; see `required`", "rules", name)
            if name == MISSING.name and getattr(setting, "below", None) is not None:
                raise OptionError("its limit is `expect_gpus`", "rules", name, "below")
            if name not in rules:
                raise OptionError(f"unknown rule {name!r}; {hint(name, rules)}", "rules", name)
            rules[name] = _tune(rules[name], response(setting).given(), "rules", name)
        for name in ("xid", "sxid"):
            rules[name] = _tune(rules[name], {"per_code": getattr(self, name + "s")}, name + "s")
        rules[MISSING.name] = dataclasses.replace(rules[MISSING.name], below=self.expect_gpus or 0)
        unwanted = {name for name, setting in self.rules.items() if setting is False}
        if not self.expect_gpus:
            unwanted.add(MISSING.name)
        return tuple(rule for name, rule in rules.items() if name not in unwanted)


def _tune(rule: Rule, changes: dict[str, object], *place: str) -> Rule:
    if isinstance(own := changes.get("per_code"), dict):
        per_code = dict(rule.per_code or {})
        for code, setting in own.items():
            if setting is not False and (default := per_code.get(code)):
                setting = dataclasses.replace(response(default), **response(setting).given())
            per_code[code] = setting
        changes = changes | {"per_code": per_code}
    try:
        return dataclasses.replace(rule, **changes)  # type: ignore[arg-type]
    except OptionError as error:
        within = error.place[1:] if len(place) == 1 else error.place
        raise OptionError(str(error), *place, *within) from None


class Health(RuleTransform):
    options: HealthOptions
    stored_as = "Health"

    def __init__(self, options: HealthOptions) -> None:
        super().__init__(options, options.tuned())
        self._counting = [j for j in self._field_judges if j.rule.name == MISSING.name]
        self._stalling = [j for j in self._field_judges if j.rule.name == HUNG.name]
        # A stall is judged just before `gpu_lost` would fire, so that it speaks for all.
        lost = next(rule for rule in (*self.rules, *DEFAULT_RULES) if rule.name == "gpu_lost")
        self._lost_after_us = microseconds(lost.for_ or 0)
        self._censuses: dict[str, Census] = {}

    def check(self, check: Check) -> None:
        check.refuse_in_a_fleet("their alerts pass through here")
        for rule in self.rules:
            message = (
                f"an earlier rule is called {rule.name!r}, as one of these is; rename it, "
                f"or write `rules: {{{rule.name}: off}}` here"
            )
            check.claim(("rule", rule.name), message, "type")
            if isinstance(setting := self.options.rules.get(rule.name), RuleSettings):
                given = dataclasses.replace(rule, unless=setting.unless)
                self._check_references(check, given, "rules", rule.name)
        for name in ("xid", "sxid"):
            check_codes(check, name, getattr(self.options, name + "s"), name + "s")
        if check.fields is not None:
            self._check_fields(check, check.fields)

    def _check_fields(self, check: Check, fields: set[str]) -> None:
        if self._counting:
            check.require_field("up", "expect_gpus")
        rules = (rule for rule in self.rules if rule.name not in (HUNG.name, MISSING.name))
        idle = [rule.name for rule in rules if not fields.issuperset(rule.fields().values())]
        if idle:
            message = f"these rules lack fields, so they cannot fire: {', '.join(idle)}"
            check.warn(f"{message}; watch the `default` fields, or turn the rules off", "type")

    def process(self, records: list[Record]) -> list[Record]:
        for record in records if self._counting else ():
            # With no GPU source running, none will ever give a sample.
            if record.kind == "alert" and record.tags.get("rule") == SOURCE_DOWN:
                self._enrol(record)
        return super().process(records)

    def blind_spots(self) -> list[str]:
        expected = self.options.expect_gpus or 0
        counts = (len(census.present()) for census in self._censuses.values())
        return [f"only {n} of {expected} GPUs give samples" for n in counts if n < expected]

    def restore(self, snapshot: Any) -> None:
        super().restore(snapshot)
        for _, subject in self._life.subjects.items():
            subject.tracks.pop(MISSING.name, None)  # the GPUs are counted afresh

    def advance(self, time_us: int, host: str) -> list[Record]:
        if self._counting and host in self._censuses:
            self._count(self._censuses[host], time_us)
        return super().advance(time_us, host)

    def inherit(self, old: RuleTransform) -> None:
        super().inherit(old)
        if isinstance(old, Health):
            self._censuses = old._censuses

    def _on_event(self, event: Record) -> None:
        name, host = event.tags.get("event"), event.tags["host"]
        if name in ("release", "resume"):
            self._censuses.pop(host, None)
            self._life.subjects[host, "node", host].tracks.pop(MISSING.name, None)
        elif (census := self._censuses.get(host)) and name == "driver_crash":
            census.note_crash(event.time_us)
        elif (
            census and name == "clock_step" and isinstance(step := event.values.get("step_us"), int)
        ):
            census.shift(step)
        super()._on_event(event)

    def _on_sample(self, sample: Record) -> None:
        if sample.tags["entity"] == "gpu":
            census = self._enrol(sample)
            census.note(sample)
            if self._counting:
                self._count(census, sample.time_us)
            if self._stalling and not self._look_for_stall(census, sample):
                self._life.output.append(sample)
                return
        super()._on_sample(sample)

    def _enrol(self, record: Record) -> Census:
        if (host := record.tags["host"]) not in self._censuses:
            shared = {tag: text for tag, text in record.tags.items() if tag not in _NOT_THE_NODES}
            self._censuses[host] = Census(shared | {"entity": "node", "id": host})
        return self._censuses[host]

    def _count(self, census: Census, time_us: int) -> None:
        if (time_us := time_us // SECOND_US * SECOND_US) > census.counted_us:
            census.counted_us = time_us
            # A GPU that has paged already is accounted for, though it gives no samples.
            paged = set() if MISSING.name in self._node(census).alerts else self._paged(census)
            self._judge_node(census, time_us, self._counting, len(census.present() | paged))

    def _look_for_stall(self, census: Census, sample: Record) -> bool:
        """Whether the GPU can be judged by this sample. Until then, it may be one of many."""
        gpu, is_down, node = sample.tags["id"], sample.values.get("up") == 0, self._node(census)
        if HUNG.name in node.alerts:
            has_returned = census.has_returned(gpu, self._paged(census, NOT_ANSWERING))
            if has_returned or is_down:
                self._judge_node(census, sample.time_us, self._stalling, int(has_returned))
            return True
        if not is_down:
            node.tracks.pop(HUNG.name, None)
            return True
        track = self._life.subjects[sample.series].tracks.get("gpu_lost")
        if gpu in (lost := self._paged(census, NOT_ANSWERING)):
            return True
        verdict = census.verdict(gpu, self._lost_after_us, lost)
        if verdict == "together":
            self._judge_node(census, sample.time_us, self._stalling, 0)
        # The first such sample only starts the wait of `gpu_lost`.
        return verdict != "too soon" or not track or track.since_us is None

    def _node(self, census: Census) -> Subject:
        host = census.tags["host"]
        return self._life.subjects[host, "node", host]

    def _paged(self, census: Census, only: tuple[str, ...] = ()) -> set[str]:
        return {
            alert.tags["id"]
            for subject in self._life.subjects.of(census.tags["host"])
            for alert in subject.alerts.values()
            if alert.tags["entity"] == "gpu" and alert.tags["severity"] == "critical"
            if alert.fired_us is not None
            if not only or not alert.names().isdisjoint(only)
        }

    def _judge_node(
        self, census: Census, time_us: int, judges: list[FieldJudge], value: int
    ) -> None:
        subject = self._node(census)
        subject.tags = census.tags
        self._judge(
            subject, Record("sample", time_us, census.tags, {judges[0].field: value}), judges
        )
