"""The `health` transform: the rules that every GPU node should have."""

import dataclasses
from typing import Annotated, Any

from gpustream.alerts import external_resolutions
from gpustream.alerts.conditions.diagnosis import DiagnosisCondition
from gpustream.alerts.conditions.gpu_specific import GPU_CONDITIONS
from gpustream.alerts.defaults import DEFAULT_RULES, HUNG, MISSING, NOT_ANSWERING
from gpustream.alerts.engine import RuleTransform, check_codes
from gpustream.alerts.rules import PerCode, Rule, RuleSettings, as_settings
from gpustream.alerts.state import SeriesState
from gpustream.alerts.unchanged_fields import UnchangedFields
from gpustream.component import Check
from gpustream.options import OptionError, between
from gpustream.records import AGENT_RULES, INVENTORY, OF_ONE_DEVICE, SOURCE_DOWN, Record, Severity
from gpustream.transforms.base import TransformOptions
from gpustream.transforms.health.missing_gpus import MissingGpus
from gpustream.transforms.health.sampled_gpus import SECOND_US, SampledGpus
from gpustream.units import microseconds
from gpustream.wording import hint, listed

_NOT_THE_NODES = OF_ONE_DEVICE | {"rule", "severity", "event", "code"}
_STATE_VERSION = 2
# Version 1 has no number. On Hopper it holds 0 for these counters, whatever they had counted, so
# their true values would look like growth.
_READ_AS_ZERO = ["nvlink_crc_flit_errors", "nvlink_replay_errors", "nvlink_recovery_errors"]
_AGENT_SETTINGS = ("severity", "action", "message", "for_")


class HealthOptions(TransformOptions):
    expect_gpus: Annotated[int, between(1, 1024)] | None = None
    """How many GPUs each host should give samples of. Default: as many as it last had."""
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
            if name in AGENT_RULES:
                for key in as_settings(setting).given().keys() - _AGENT_SETTINGS:
                    message = "the agent's own rules take severity, action, message and for"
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
    if isinstance(own := changes.get("per_code"), dict):
        per_code = dict(rule.per_code or {})
        for code, setting in own.items():
            if setting is not False and (default := per_code.get(code)):
                setting = dataclasses.replace(as_settings(default), **as_settings(setting).given())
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
    own_judges = GPU_CONDITIONS

    def __init__(self, options: HealthOptions) -> None:
        rules = options.tuned()
        super().__init__(options, rules)
        # No sample has the fields of the two rules on the node.
        self._stalling = [j for j in self._field_conditions if j.name == HUNG.name]
        self._missing = next(
            (MissingGpus(rule, self._lifecycle) for rule in rules if rule.name == MISSING.name),
            None,
        )
        self._states = [
            one for one in self._field_conditions if isinstance(one, DiagnosisCondition)
        ]
        self._quick_path = self._steady = UnchangedFields(self._field_conditions)
        # A stall is judged just before `gpu_lost` would fire, so that it speaks for all.
        lost = next(rule for rule in (*self.rules, *DEFAULT_RULES) if rule.name == "gpu_lost")
        self._lost_after_us = microseconds(lost.for_ or 0)
        self._sampled_gpus: dict[str, SampledGpus] = {}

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
        if self._missing and self.options.expect_gpus:
            check.require_field("up", "expect_gpus")
        rules = (rule for rule in self.rules if rule.name not in (HUNG.name, MISSING.name))
        idle = [rule.name for rule in rules if not rule.can_judge(fields)]
        if idle:
            message = f"these rules lack fields, so they cannot fire: {', '.join(idle)}"
            check.warn(f"{message}; watch the `default` fields, or turn the rules off", "type")

    def process(self, records: list[Record]) -> list[Record]:
        for record in records if self.options.expect_gpus else ():
            # With no GPU source running, none will ever give a sample. If the source's own alert is
            # critical, it has paged for that already.
            is_down = record.kind == "alert" and record.tags.get("rule") == SOURCE_DOWN
            if is_down and record.tags.get("severity") != "critical":
                self._enrol(record)
        return super().process(records)

    def blind_spots(self) -> list[str]:
        spots: list[str] = []
        for (host, entity, _), state in self._lifecycle.states.items():
            if entity == "node" and self._missing:
                spots += filter(
                    None, [self._missing.blind_spot(state, self._sampled_gpus.get(host))]
                )
        return spots + self._findings_that_wait()

    def snapshot(self) -> Any:
        return super().snapshot() | {"health": _STATE_VERSION}

    def restore(self, snapshot: Any) -> None:
        super().restore(snapshot)
        self._steady.forget()
        # The GPUs are counted afresh, and their driver may have been loaded again meanwhile.
        names = [MISSING.name, *(judge.name for judge in self._states)]
        for name in names + (_READ_AS_ZERO if "health" not in snapshot else []):
            for _, state in self._lifecycle.states.items():
                state.rule_states.pop(name, None)
        for _, state in self._lifecycle.states.items():
            alerts = state.alerts.items()
            state.alerts = {k: a for k, a in alerts if a.fired_us is not None or not a.cause}

    def advance(self, time_us: int, host: str) -> list[Record]:
        if host in self._sampled_gpus:
            self._count(self._sampled_gpus[host], time_us)
        return super().advance(time_us, host)

    def inherit(self, old: RuleTransform) -> None:
        super().inherit(old)
        if isinstance(old, Health):
            self._sampled_gpus = old._sampled_gpus

    def _findings_that_wait(self) -> list[str]:
        """A bad state is given time to pass, as after a boot. The node is not well meanwhile."""
        waiting: dict[str, list[str]] = {}
        for judge in self._states:
            for _, state in self._lifecycle.states.items():
                if finding := judge.waiting_for(state):
                    name = state.tags.get("index", state.tags["id"])
                    waiting.setdefault(finding, []).append(name)
        return [
            f"waiting to see whether this passes on GPU {listed(gpus)}: {finding}"
            for finding, gpus in waiting.items()
        ]

    def _on_event(self, event: Record) -> None:
        name, host = event.tags.get("event"), event.tags["host"]
        sampled = self._sampled_gpus.get(host)
        self._steady.forget()
        if name in ("release", "resume"):
            self._sampled_gpus.pop(host, None)
            self._node(host).rule_states.pop(MISSING.name, None)
        elif name == "boot":
            self._before_boot(event)
        elif name == "gpu_reset":
            self._enrol(event, is_counted=False).note_reset(event)
        elif sampled and name == "driver_crash":
            sampled.note_crash(event.time_us)
        elif (
            sampled
            and name == "clock_step"
            and isinstance(step := event.values.get("step_us"), int)
        ):
            sampled.shift(step)
        super()._on_event(event)
        if name == INVENTORY:
            self._on_inventory(event)

    def _before_boot(self, event: Record) -> None:
        """Note the GPUs that the reboot should have mended, before it ends their alerts."""
        host, before_us = event.tags["host"], external_resolutions.time_before_boot(event)
        gpus = [one for one in self._lifecycle.states.of(host) if one.tags.get("entity") == "gpu"]
        if any(
            rule_state.time_us > before_us
            for gpu in gpus
            for rule_state in gpu.rule_states.values()
        ):
            return  # this is an old banner in a log, as the GPUs have been sampled since
        self._sampled_gpus.pop(host, None)
        unusable = []
        for gpu in (gpu for gpu in gpus if gpu.is_sampled):
            gpu.rule_states.pop("ecc_uncorrectable", None)  # so that its count is judged afresh
            if any(not alert.names().isdisjoint(NOT_ANSWERING) for alert in gpu.alerts.values()):
                gpu.reboot_did_not_help = True
                unusable.append(gpu)
        if self._missing:
            self._missing.note_boot(self._node(host), unusable)
        # The reboot ends each alert that asked for one. If its fault is still there, it pages
        # again with new advice. If its GPU has gone, `gpu_missing` does.
        for state in self._lifecycle.states.of(host):
            for alert in state.alerts.values():
                rule, asked = alert.tags["rule"], alert.values.get("action") == "reboot_node"
                if (
                    alert.until == "recovered"
                    and rule != MISSING.name
                    and (asked or rule == "gpu_lost")
                ):
                    state.rebooted_for[rule] = event.time_us
                    if self._missing or rule != "gpu_lost":
                        alert.until = "reset"

    def _on_inventory(self, event: Record) -> None:
        host, node = event.tags["host"], self._node(event.tags["host"])
        if event.tags.get("code") == "forgotten":
            node.missing.pop(event.tags["id"], None)
            gpu = self._lifecycle.states[event.series]
            gpu.tags = event.tags
            why = str(event.values.get("message", "the GPU is no longer expected here"))
            external_resolutions.remove(self._lifecycle, gpu, event.time_us, why)
        elif self._missing:
            self._missing.note_missing(node, event.tags, is_confirmed=True)
            sampled = self._enrol(event)
            if not sampled.present():
                sampled.listed = int(event.values.get("gpus", 0))
            # The reboot has just ended the GPU's own alert, so this one fires without a wait.
            unheard = int(event.values.get("expected_gpus", 0)) - sampled.listed - len(node.missing)
            if node.reboot_did_not_help and sampled.listed and unheard <= 0:
                self._missing.judge(
                    node, sampled, event.time_us, self._paged(host, NOT_ANSWERING), at_once=True
                )

    def _on_sample(self, sample: Record) -> None:
        if sample.tags["entity"] == "gpu":
            sampled = self._enrol(sample)
            sampled.note(sample)
            if self._missing and (node := self._node(sample.tags["host"])).missing:
                self._missing.note_sample(node, sample)
            self._count(sampled, sample.time_us)
            gpu, is_down = self._lifecycle.states[sample.series], sample.values.get("up") == 0
            gpu.reboot_did_not_help &= is_down
            gpu.is_mig_enabled = bool(sample.values.get("mig_enabled", gpu.is_mig_enabled))
            is_resetting = is_down and sampled.is_resetting(sample)
            if is_resetting or (self._stalling and not self._look_for_stall(sampled, sample)):
                self._lifecycle.output.append(sample)
                return
        super()._on_sample(sample)

    def _enrol(self, record: Record, is_counted: bool = True) -> SampledGpus:
        """Return the census of the record's host. A fault in a log is no reason to count GPUs."""
        if (host := record.tags["host"]) not in self._sampled_gpus:
            shared = {tag: text for tag, text in record.tags.items() if tag not in _NOT_THE_NODES}
            self._sampled_gpus[host] = SampledGpus(shared | {"entity": "node", "id": host})
        self._sampled_gpus[host].is_counted |= is_counted
        return self._sampled_gpus[host]

    def _count(self, sampled: SampledGpus, time_us: int) -> None:
        time_us, host = time_us // SECOND_US * SECOND_US, sampled.tags["host"]
        if self._missing and sampled.is_counted and time_us > sampled.counted_us:
            sampled.counted_us = time_us
            if self._missing.needs_judging(node := self._node(host)):
                self._missing.judge(
                    node, sampled, time_us, self._paged(host, NOT_ANSWERING), at_once=False
                )

    def _look_for_stall(self, sampled: SampledGpus, sample: Record) -> bool:
        """Whether the GPU can be judged by this sample. Until then, it may be one of many."""
        host, gpu, is_down = sample.tags["host"], sample.tags["id"], sample.values.get("up") == 0
        node = self._node(host)
        hung = node.alerts.get(HUNG.name)
        if hung and not hung.recovery:
            has_returned = sampled.has_returned(gpu, self._paged(host, NOT_ANSWERING))
            if has_returned or is_down:
                self._judge_stall(sampled, sample.time_us, int(has_returned))
            return True
        if not is_down:
            if rule_state := node.rule_states.get(HUNG.name):
                rule_state.since_us = None
            return True
        rule_state = self._lifecycle.states[sample.series].rule_states.get("gpu_lost")
        if gpu in (lost := self._paged(host, NOT_ANSWERING)):
            return True
        verdict = sampled.verdict(gpu, self._lost_after_us, lost)
        if verdict == "together":
            self._judge_stall(sampled, sample.time_us, 0)
        # The first such sample only starts the wait of `gpu_lost`.
        return verdict != "too soon" or not rule_state or rule_state.since_us is None

    def _node(self, host: str) -> SeriesState:
        return self._lifecycle.states[host, "node", host]

    def _paged(self, host: str, names: tuple[str, ...]) -> set[str]:
        """Return the ids of the GPUs on which one of these alerts is firing as critical."""
        return {
            alert.tags["id"]
            for state in self._lifecycle.states.of(host)
            for alert in state.alerts.values()
            if alert.tags["entity"] == "gpu" and alert.tags["severity"] == "critical"
            if alert.fired_us is not None
            if not alert.names().isdisjoint(names)
        }

    def _judge_stall(self, sampled: SampledGpus, time_us: int, is_up: int) -> None:
        node = self._node(sampled.tags["host"])
        node.tags = sampled.tags
        sample = Record("sample", time_us, sampled.tags, {HUNG.own_field: is_up})
        self._judge(node, sample, self._stalling)
