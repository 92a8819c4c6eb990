"""The `threshold` transform: alerts on rules of the user's own."""

from typing import Annotated

from gpustream.alerts.engine import RuleTransform
from gpustream.alerts.rules import Rule
from gpustream.component import Check
from gpustream.options import not_empty
from gpustream.transforms.base import TransformOptions


class ThresholdOptions(TransformOptions):
    rules: Annotated[tuple[Rule, ...], not_empty]
    """Each has exactly one of the conditions `above`, `below`, `bits`, `unchanged`, `increase`,
    `event`, `absent` and `outlier`."""


class Threshold(RuleTransform):
    options: ThresholdOptions
    stored_as = "Threshold"
    takes_compact = True

    def __init__(self, options: ThresholdOptions) -> None:
        super().__init__(options, options.rules)

    def check(self, check: Check) -> None:
        for number, rule in enumerate(self.rules):
            taken = "another rule has this name, here or in `health`"
            check.claim(("rule", rule.name), taken, "rules", number, "name")
            for place, name in rule.fields().items():
                check.require_field(name, "rules", number, *place)
            self._check_references(check, rule, "rules", number)
