"""The `threshold` transform raises alerts on rules that the user writes."""

from typing import Annotated

from gpustream.alerts.engine import RuleEngine
from gpustream.alerts.limit_precheck import LimitPrecheck
from gpustream.alerts.rule_checks import check_references
from gpustream.alerts.rules import Rule
from gpustream.component import Check
from gpustream.options import not_empty
from gpustream.records import Record
from gpustream.transforms.base import TransformOptions
from gpustream.transforms.capabilities import RuleTransform


class ThresholdOptions(TransformOptions):
    rules: Annotated[tuple[Rule, ...], not_empty]
    """The rules. Each has exactly one of the conditions `above`, `below`, `bits`, `unchanged`,
    `increase`, `event`, `absent` and `outlier`."""


class Threshold(RuleTransform):
    """This passes every record on, and adds the alerts of its rules."""

    options: ThresholdOptions
    stored_as = "Threshold"
    takes_compact = True

    def __init__(self, options: ThresholdOptions) -> None:
        super().__init__(options)
        self.rule_engine = engine = RuleEngine(options.rules)
        engine.quick_path = LimitPrecheck(engine.field_conditions)

    def check(self, check: Check) -> None:
        for number, rule in enumerate(self.options.rules):
            taken = "another rule has this name, here or in `health`"
            check.claim(("rule", rule.name), taken, "rules", number, "name")
            for place, name in rule.fields().items():
                check.require_field(name, "rules", number, *place)
            check_references(check, rule, self.options.rules, "rules", number)

    def process(self, records: list[Record]) -> list[Record]:
        engine = self.rule_engine
        for record in records:
            # Nearly every record is a sample, and this saves a call for each.
            if record.kind == "sample":
                engine.add_sample(record)
            else:
                engine.add(record)
        return engine.take_output()

    def advance(self, time_us: int, host: str) -> list[Record]:
        self.rule_engine.advance(time_us, host)
        return self.rule_engine.take_output()
