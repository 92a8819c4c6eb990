"""The `health` transform: the rules that every GPU node should have."""

import dataclasses
from collections import defaultdict
from typing import Annotated, Any

from gpustream.component import Check
from gpustream.options import OptionError, between
from gpustream.records import Record, Severity
from gpustream.transforms.alerting.defaults import DEFAULT_RULES, MISSING
from gpustream.transforms.alerting.judges import GPU_COUNT
from gpustream.transforms.alerting.rules import PerCode, Rule, RuleSettings, response
from gpustream.transforms.alerting.transform import RuleTransform, check_codes
from gpustream.transforms.base import TransformOptions
from gpustream.wording import hint

_SECOND_US = 1_000_000
# Until a GPU's second sample, its interval is not known.
_FIRST_GAP_US = 100 * _SECOND_US
_NOT_THE_NODES = ("index", "vendor", "model", "pci", "serial", "rule", "severity")


class HealthOptions(TransformOptions):
    expect_gpus: Annotated[int, between(1, 1024)] | None = None
    rules: dict[str, RuleSettings | bool | Severity] = dataclasses.field(default_factory=dict)
    xids: PerCode = dataclasses.field(default_factory=dict)
    sxids: PerCode = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tuned()

    def tuned(self) -> tuple[Rule, ...]:
        rules = {rule.name: rule for rule in (*DEFAULT_RULES, MISSING)}
        for name, setting in self.rules.items():
            if name in ("source_down", "storage_down"):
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


class _Census:
    """Which GPUs of one host are giving samples. It is not stored: a restart counts afresh."""

    def __init__(self) -> None:
        self.tags: dict[str, str] = {}
        self.counted_us = 0
        self._seen: dict[str, tuple[int, int]] = {}

    def note(self, sample: Record) -> None:
        now, gpu = sample.time_us, sample.tags["id"]
        then_us = self._seen.get(gpu, (now - _FIRST_GAP_US,))[0]
        if now > then_us:
            self._seen[gpu] = now, now - then_us

    def present(self) -> set[str]:
        """By the newest sample and not the clock, so that a pause of the agent loses none."""
        newest_us = max((seen_us for seen_us, _ in self._seen.values()), default=0)
        return {
            gpu
            for gpu, (seen_us, gap_us) in self._seen.items()
            if newest_us - seen_us <= 3 * gap_us + 10 * _SECOND_US
        }


class Health(RuleTransform):
    options: HealthOptions

    def __init__(self, options: HealthOptions) -> None:
        super().__init__(options, options.tuned())
        self._counting = [j for j in self._field_judges if j.rule.name == MISSING.name]
        self._censuses: dict[str, _Census] = defaultdict(_Census)

    def check(self, check: Check) -> None:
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
        rules = (rule for rule in self.rules if rule.name != MISSING.name)
        idle = [rule.name for rule in rules if not fields.issuperset(rule.fields().values())]
        if idle:
            message = f"these rules lack fields, so they cannot fire: {', '.join(idle)}"
            check.warn(f"{message}; watch the `default` fields, or turn the rules off", "type")

    def process(self, records: list[Record]) -> list[Record]:
        for record in records if self._counting else ():
            # With no GPU source running, none will ever give a sample.
            if record.kind == "alert" and record.tags.get("rule") == "source_down":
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

    def _on_event(self, event: Record) -> None:
        if event.tags.get("event") == "clock_step":
            self._censuses.pop(event.tags["host"], None)
        super()._on_event(event)

    def advance(self, time_us: int, host: str) -> list[Record]:
        if host in self._censuses:
            self._count(host, time_us)
        return super().advance(time_us, host)

    def _on_sample(self, sample: Record) -> None:
        if self._counting and sample.tags["entity"] == "gpu":
            self._enrol(sample).note(sample)
            self._count(sample.tags["host"], sample.time_us)
        super()._on_sample(sample)

    def _enrol(self, record: Record) -> _Census:
        census = self._censuses[host := record.tags["host"]]
        if not census.tags:
            shared = {tag: text for tag, text in record.tags.items() if tag not in _NOT_THE_NODES}
            census.tags = shared | {"entity": "node", "id": host}
        return census

    def _count(self, host: str, time_us: int) -> None:
        census, time_us = self._censuses[host], time_us // _SECOND_US * _SECOND_US
        if time_us <= census.counted_us:
            return
        census.counted_us = time_us
        # A GPU that has paged already is accounted for, though it gives no samples.
        paged = {
            alert.tags["id"]
            for subject in self._life.subjects.of(host)
            for alert in subject.alerts.values()
            if alert.tags["entity"] == "gpu" and alert.tags["severity"] == "critical"
        }
        subject = self._life.subjects[host, "node", host]
        count = len(census.present() | (set() if MISSING.name in subject.alerts else paged))
        sample = Record("sample", time_us, census.tags, {GPU_COUNT: count})
        subject.tags = census.tags
        self._judge(subject, sample, self._counting)
