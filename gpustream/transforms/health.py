"""The `health` transform: the rules that every GPU node should have."""

import dataclasses
from typing import Annotated, Any

from gpustream.component import Check
from gpustream.options import OptionError, between
from gpustream.records import AGENT_RULES, INVENTORY, OF_ONE_DEVICE, SOURCE_DOWN, Record, Severity
from gpustream.transforms.alerting import endings
from gpustream.transforms.alerting.census import SECOND_US, Census
from gpustream.transforms.alerting.defaults import DEFAULT_RULES, HUNG, MISSING, NOT_ANSWERING
from gpustream.transforms.alerting.gpu_judges import JUDGES
from gpustream.transforms.alerting.missing import MissingGpuJudge
from gpustream.transforms.alerting.rules import PerCode, Rule, RuleSettings, response
from gpustream.transforms.alerting.states import StateJudge
from gpustream.transforms.alerting.steady import SteadyFields
from gpustream.transforms.alerting.subjects import Subject
from gpustream.transforms.alerting.transform import RuleTransform, check_codes
from gpustream.transforms.base import TransformOptions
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
                for key in response(setting).given().keys() - _AGENT_SETTINGS:
                    message = "the agent's own rules take severity, action, message and for"
                    raise OptionError(message, "rules", name, key)
                continue
            if name == MISSING.name and getattr(setting, "below", None) is not None:
                raise OptionError("its limit is `expect_gpus`", "rules", name, "below")
            if name not in rules:
                advice = hint(name, [*rules, *AGENT_RULES])
                raise OptionError(f"unknown rule {name!r}; {advice}", "rules", name)
            rules[name] = _tune(rules[name], response(setting).given(), "rules", name)
        for name in ("xid", "sxid"):
            rules[name] = _tune(rules[name], {"per_code": getattr(self, name + "s")}, name + "s")
        rules[MISSING.name] = dataclasses.replace(rules[MISSING.name], below=self.expect_gpus or 0)
        unwanted = {name for name, setting in self.rules.items() if setting is False}
        return tuple(rule for name, rule in rules.items() if name not in unwanted)

    def agent_rules(self) -> dict[str, RuleSettings | None]:
        """Return the settings of the alerts that the agent raises itself. None turns one off."""
        return {
            name: None if setting is False else RuleSettings(**response(setting).given())
            for name, setting in self.rules.items()
            if name in AGENT_RULES
        }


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
    own_judges = JUDGES

    def __init__(self, options: HealthOptions) -> None:
        rules = options.tuned()
        super().__init__(options, rules)
        # No sample has the fields of the two rules on the node.
        self._stalling = [j for j in self._field_judges if j.name == HUNG.name]
        self._missing = next(
            (MissingGpuJudge(rule, self._life) for rule in rules if rule.name == MISSING.name), None
        )
        self._states = [one for one in self._field_judges if isinstance(one, StateJudge)]
        self._quick_path = self._steady = SteadyFields(self._field_judges)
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
        for (host, entity, _), subject in self._life.subjects.items():
            if entity == "node" and self._missing:
                spots += filter(None, [self._missing.blind_spot(subject, self._censuses.get(host))])
        return spots + self._findings_that_wait()

    def snapshot(self) -> Any:
        return super().snapshot() | {"health": _STATE_VERSION}

    def restore(self, snapshot: Any) -> None:
        super().restore(snapshot)
        self._steady.forget()
        # The GPUs are counted afresh, and their driver may have been loaded again meanwhile.
        names = [MISSING.name, *(judge.name for judge in self._states)]
        for name in names + (_READ_AS_ZERO if "health" not in snapshot else []):
            for _, subject in self._life.subjects.items():
                subject.tracks.pop(name, None)
        for _, subject in self._life.subjects.items():
            alerts = subject.alerts.items()
            subject.alerts = {k: a for k, a in alerts if a.fired_us is not None or not a.cause}

    def advance(self, time_us: int, host: str) -> list[Record]:
        if host in self._censuses:
            self._count(self._censuses[host], time_us)
        return super().advance(time_us, host)

    def inherit(self, old: RuleTransform) -> None:
        super().inherit(old)
        if isinstance(old, Health):
            self._censuses = old._censuses

    def _findings_that_wait(self) -> list[str]:
        """A bad state is given time to pass, as after a boot. The node is not well meanwhile."""
        waiting: dict[str, list[str]] = {}
        for judge in self._states:
            for _, subject in self._life.subjects.items():
                if finding := judge.waiting_for(subject):
                    name = subject.tags.get("index", subject.tags["id"])
                    waiting.setdefault(finding, []).append(name)
        return [
            f"waiting to see whether this passes on GPU {listed(gpus)}: {finding}"
            for finding, gpus in waiting.items()
        ]

    def _on_event(self, event: Record) -> None:
        name, host = event.tags.get("event"), event.tags["host"]
        census = self._censuses.get(host)
        self._steady.forget()
        if name in ("release", "resume"):
            self._censuses.pop(host, None)
            self._node(host).tracks.pop(MISSING.name, None)
        elif name == "boot":
            self._before_boot(event)
        elif name == "gpu_reset":
            self._enrol(event, is_counted=False).note_reset(event)
        elif census and name == "driver_crash":
            census.note_crash(event.time_us)
        elif (
            census and name == "clock_step" and isinstance(step := event.values.get("step_us"), int)
        ):
            census.shift(step)
        super()._on_event(event)
        if name == INVENTORY:
            self._on_inventory(event)

    def _before_boot(self, event: Record) -> None:
        """Note the GPUs that the reboot should have mended, before it ends their alerts."""
        host, before_us = event.tags["host"], endings.time_before_boot(event)
        gpus = [one for one in self._life.subjects.of(host) if one.tags.get("entity") == "gpu"]
        if any(track.time_us > before_us for gpu in gpus for track in gpu.tracks.values()):
            return  # this is an old banner in a log, as the GPUs have been sampled since
        self._censuses.pop(host, None)
        unusable = []
        for gpu in (gpu for gpu in gpus if gpu.is_sampled):
            gpu.tracks.pop("ecc_uncorrectable", None)  # so that its count is judged afresh
            if any(not alert.names().isdisjoint(NOT_ANSWERING) for alert in gpu.alerts.values()):
                gpu.reboot_did_not_help = True
                unusable.append(gpu)
        if self._missing:
            self._missing.note_boot(self._node(host), unusable)
        # The reboot ends each alert that asked for one. If its fault is still there, it pages
        # again with new advice. If its GPU has gone, `gpu_missing` does.
        for subject in self._life.subjects.of(host):
            for alert in subject.alerts.values():
                rule, asked = alert.tags["rule"], alert.values.get("action") == "reboot_node"
                if (
                    alert.until == "recovered"
                    and rule != MISSING.name
                    and (asked or rule == "gpu_lost")
                ):
                    subject.rebooted_for[rule] = event.time_us
                    if self._missing or rule != "gpu_lost":
                        alert.until = "reset"

    def _on_inventory(self, event: Record) -> None:
        host, node = event.tags["host"], self._node(event.tags["host"])
        if event.tags.get("code") == "forgotten":
            node.missing.pop(event.tags["id"], None)
            gpu = self._life.subjects[event.series]
            gpu.tags = event.tags
            why = str(event.values.get("message", "the GPU is no longer expected here"))
            endings.remove(self._life, gpu, event.time_us, why)
        elif self._missing:
            self._missing.note_missing(node, event.tags, is_confirmed=True)
            census = self._enrol(event)
            if not census.present():
                census.listed = int(event.values.get("gpus", 0))
            # The reboot has just ended the GPU's own alert, so this one fires without a wait.
            unheard = int(event.values.get("expected_gpus", 0)) - census.listed - len(node.missing)
            if node.reboot_did_not_help and census.listed and unheard <= 0:
                self._missing.judge(
                    node, census, event.time_us, self._paged(host, NOT_ANSWERING), at_once=True
                )

    def _on_sample(self, sample: Record) -> None:
        if sample.tags["entity"] == "gpu":
            census = self._enrol(sample)
            census.note(sample)
            if self._missing and (node := self._node(sample.tags["host"])).missing:
                self._missing.note_sample(node, sample)
            self._count(census, sample.time_us)
            gpu, is_down = self._life.subjects[sample.series], sample.values.get("up") == 0
            gpu.reboot_did_not_help &= is_down
            gpu.is_mig_enabled = bool(sample.values.get("mig_enabled", gpu.is_mig_enabled))
            is_resetting = is_down and census.is_resetting(sample)
            if is_resetting or (self._stalling and not self._look_for_stall(census, sample)):
                self._life.output.append(sample)
                return
        super()._on_sample(sample)

    def _enrol(self, record: Record, is_counted: bool = True) -> Census:
        """Return the census of the record's host. A fault in a log is no reason to count GPUs."""
        if (host := record.tags["host"]) not in self._censuses:
            shared = {tag: text for tag, text in record.tags.items() if tag not in _NOT_THE_NODES}
            self._censuses[host] = Census(shared | {"entity": "node", "id": host})
        self._censuses[host].is_counted |= is_counted
        return self._censuses[host]

    def _count(self, census: Census, time_us: int) -> None:
        time_us, host = time_us // SECOND_US * SECOND_US, census.tags["host"]
        if self._missing and census.is_counted and time_us > census.counted_us:
            census.counted_us = time_us
            if self._missing.needs_judging(node := self._node(host)):
                self._missing.judge(
                    node, census, time_us, self._paged(host, NOT_ANSWERING), at_once=False
                )

    def _look_for_stall(self, census: Census, sample: Record) -> bool:
        """Whether the GPU can be judged by this sample. Until then, it may be one of many."""
        host, gpu, is_down = sample.tags["host"], sample.tags["id"], sample.values.get("up") == 0
        node = self._node(host)
        hung = node.alerts.get(HUNG.name)
        if hung and not hung.recovery:
            has_returned = census.has_returned(gpu, self._paged(host, NOT_ANSWERING))
            if has_returned or is_down:
                self._judge_stall(census, sample.time_us, int(has_returned))
            return True
        if not is_down:
            if track := node.tracks.get(HUNG.name):
                track.since_us = None
            return True
        track = self._life.subjects[sample.series].tracks.get("gpu_lost")
        if gpu in (lost := self._paged(host, NOT_ANSWERING)):
            return True
        verdict = census.verdict(gpu, self._lost_after_us, lost)
        if verdict == "together":
            self._judge_stall(census, sample.time_us, 0)
        # The first such sample only starts the wait of `gpu_lost`.
        return verdict != "too soon" or not track or track.since_us is None

    def _node(self, host: str) -> Subject:
        return self._life.subjects[host, "node", host]

    def _paged(self, host: str, names: tuple[str, ...]) -> set[str]:
        """Return the ids of the GPUs on which one of these alerts is firing as critical."""
        return {
            alert.tags["id"]
            for subject in self._life.subjects.of(host)
            for alert in subject.alerts.values()
            if alert.tags["entity"] == "gpu" and alert.tags["severity"] == "critical"
            if alert.fired_us is not None
            if not alert.names().isdisjoint(names)
        }

    def _judge_stall(self, census: Census, time_us: int, is_up: int) -> None:
        node = self._node(census.tags["host"])
        node.tags = census.tags
        sample = Record("sample", time_us, census.tags, {HUNG.own_field: is_up})
        self._judge(node, sample, self._stalling)
