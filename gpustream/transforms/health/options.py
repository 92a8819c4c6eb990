"""Defines the options of `health`, and applies them to the default rules."""

import dataclasses
from typing import Annotated

from gpustream.alerts.defaults import DEFAULT_RULES, HUNG, MISSING
from gpustream.alerts.port_rules import RDMA_SOURCE_RULES
from gpustream.alerts.rules import PerCode, Rule, RuleSettings, as_settings
from gpustream.options import OptionError, between
from gpustream.records import AGENT_RULES, Severity
from gpustream.transforms.base import TransformOptions
from gpustream.wording import hint

_AGENT_SETTINGS = ("severity", "action", "message", "for_", "labels", "runbook_url")


class HealthOptions(TransformOptions):
    expect_gpus: Annotated[int, between(1, 1024)] | None = None
    """How many GPUs each host should give samples of. Default: as many as it last had."""
    rules: dict[str, RuleSettings | bool | Severity] = dataclasses.field(default_factory=dict)
    """Changes to the default rules. Each key is a rule's name, and its value is `off`, a severity,
    or the settings to change."""
    xids: PerCode = dataclasses.field(default_factory=dict)
    """Settings for single Xid codes, written as in a rule's `per_code`. Naming a code that has no
    alert by default gives it one."""
    sxids: PerCode = dataclasses.field(default_factory=dict)
    """Settings for single SXid codes, written in the same way as `xids`."""

    def __post_init__(self) -> None:
        self.tuned()  # This raises OptionError for a setting that does not fit its rule.

    def tuned(self) -> tuple[Rule, ...]:
        """Return the default rules with the user's changes, leaving out those that are off."""
        rules = {rule.name: rule for rule in (*DEFAULT_RULES, *RDMA_SOURCE_RULES, HUNG, MISSING)}
        for name, setting in self.rules.items():
            if name in AGENT_RULES:
                for key in as_settings(setting).given().keys() - _AGENT_SETTINGS:
                    message = "the agent's own rules take severity, action, message, for, labels "
                    message += "and runbook_url"
                    raise OptionError(message, "rules", name, key)
                continue
            if name == MISSING.name and getattr(setting, "below", None) is not None:
                raise OptionError("its limit is `expect_gpus`", "rules", name, "below")
            if name not in rules:
                advice = hint(name, [*rules, *AGENT_RULES])
                raise OptionError(f"unknown rule {name!r}; {advice}", "rules", name)
            rules[name] = _tune(rules[name], as_settings(setting).given(), "rules", name)
        for name in ("xid", "sxid"):
            rules[name] = _tune(rules[name], {"per_code": getattr(self, name + "s")}, name + "s")
        rules[MISSING.name] = dataclasses.replace(rules[MISSING.name], below=self.expect_gpus or 0)
        unwanted = {name for name, setting in self.rules.items() if setting is False}
        return tuple(rule for name, rule in rules.items() if name not in unwanted)

    def agent_rules(self) -> dict[str, RuleSettings | None]:
        """Return the settings of the alerts that the agent raises itself. None turns one off."""
        return {
            name: None if setting is False else RuleSettings(**as_settings(setting).given())
            for name, setting in self.rules.items()
            if name in AGENT_RULES
        }


def _tune(rule: Rule, changes: dict[str, object], *place: str) -> Rule:
    """Return the rule with these changes. An error names the user's option, which is at `place`."""
    if isinstance(given := changes.get("per_code"), dict):
        per_code = dict(rule.per_code or {})
        for code, setting in given.items():
            if setting is not False and (default := per_code.get(code)):
                setting = dataclasses.replace(as_settings(default), **as_settings(setting).given())
            per_code[code] = setting
        changes = changes | {"per_code": per_code}
    try:
        return dataclasses.replace(rule, **changes)  # type: ignore[arg-type]
    except OptionError as error:
        within = error.place[1:] if len(place) == 1 else error.place
        raise OptionError(str(error), *place, *within) from None
