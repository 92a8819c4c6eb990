"""Applies the default rules of `alerts/defaults.py`, and the two that are about a whole node.

Most default rules need only one GPU's records, so the rule engine evaluates them. `gpu_missing`
and `driver_hung` need to see all of a host's GPUs together. This module gathers that view in
`SampledGpus`, and evaluates those two before it hands each record to the engine.
"""

import dataclasses
from typing import Any

from gpustream import events
from gpustream.alerts import external_resolutions
from gpustream.alerts.conditions.diagnosis import DiagnosisCondition
from gpustream.alerts.conditions.gpu_specific import GPU_CONDITIONS
from gpustream.alerts.defaults import HUNG, MISSING, NOT_ANSWERING
from gpustream.alerts.engine import RuleEngine
from gpustream.alerts.port_rules import RDMA_SOURCE_RULES, WINDOWED_RULES
from gpustream.alerts.rule_checks import check_codes, check_references
from gpustream.alerts.rules import RuleSettings
from gpustream.alerts.state import SeriesState
from gpustream.alerts.unchanged_fields import UnchangedFields
from gpustream.component import Check
from gpustream.records import SOURCE_DOWN, Record, node_tags_in
from gpustream.transforms.capabilities import RuleTransform
from gpustream.transforms.health.hung_driver import HungDriver, gpus_reported_lost
from gpustream.transforms.health.missing_gpus import MissingGpus
from gpustream.transforms.health.options import HealthOptions
from gpustream.transforms.health.sampled_gpus import SECOND_US, SampledGpus
from gpustream.wording import listed

_NOT_NODE_TAGS = ("rule", "severity", "event", "code")
_STATE_VERSION = 2
# State of version 1 has no version number. On Hopper it holds 0 for these counters, whatever they
# had counted, so their true values would look like growth.
_SAVED_AS_ZERO = ["nvlink_crc_flit_errors", "nvlink_replay_errors", "nvlink_recovery_errors"]


class Health(RuleTransform):
    """This passes every record on, and adds the alerts of the default rules."""

    options: HealthOptions
    stored_as = "Health"

    def __init__(self, options: HealthOptions) -> None:
        super().__init__(options)
        self.rule_engine = engine = RuleEngine(options.tuned(), GPU_CONDITIONS)
        engine.quick_path = self._unchanged = UnchangedFields(engine.field_conditions)
        self._states = engine.states
        rules = {rule.name: rule for rule in engine.rules}
        self._hung_driver = HungDriver(engine) if HUNG.name in rules else None
        missing = rules.get(MISSING.name)
        self._missing = MissingGpus(missing, engine.lifecycle) if missing else None
        self._diagnoses = [
            condition
            for condition in engine.field_conditions
            if isinstance(condition, DiagnosisCondition)
        ]
        self._sampled_gpus: dict[str, SampledGpus] = {}

    @property
    def reports_missing_gpus(self) -> bool:
        """This is true unless the rule `gpu_missing` is off."""
        return self._missing is not None

    def check(self, check: Check) -> None:
        check.refuse_in_a_fleet("their alerts pass through here")
        rules = self.rule_engine.rules
        for rule in rules:
            message = (
                f"an earlier rule is called {rule.name!r}, as one of these is; rename it, "
                f"or write `rules: {{{rule.name}: off}}` here"
            )
            check.claim(("rule", rule.name), message, "type")
            check.note_labels(rule.all_labels())
            if isinstance(setting := self.options.rules.get(rule.name), RuleSettings):
                # The default `unless` may name rules that are off, so only the user's is checked.
                given = dataclasses.replace(rule, unless=setting.unless)
                check_references(check, given, rules, "rules", rule.name)
        check_codes(check, "xid", self.options.xids, "xids")
        check_codes(check, "sxid", self.options.sxids, "sxids")
        if check.fields is not None:
            self._check_fields(check, check.fields)

    def process(self, records: list[Record]) -> list[Record]:
        if self.options.expect_gpus:
            self._expect_gpus_of_failed_sources(records)
        for record in records:
            if record.kind == "sample":
                self._on_sample(record)
            elif record.kind == "event":
                self._on_event(record)
            else:
                self.rule_engine.add(record)
        return self.rule_engine.take_output()

    def advance(self, time_us: int, host: str) -> list[Record]:
        if host in self._sampled_gpus:
            self._count_gpus(self._sampled_gpus[host], time_us)
        self.rule_engine.advance(time_us, host)
        return self.rule_engine.take_output()

    def blind_spots(self) -> list[str]:
        spots = []
        for (host, entity, _), state in self._states.items():
            if entity == "node" and self._missing:
                spots.append(self._missing.blind_spot(state, self._sampled_gpus.get(host)))
        return [*filter(None, spots), *self._pending_diagnoses()]

    def snapshot(self) -> Any:
        return super().snapshot() | {"health": _STATE_VERSION}

    def restore(self, snapshot: Any) -> None:
        super().restore(snapshot)
        self._unchanged.forget()
        # These rules wait afresh, because the driver may have been loaded again meanwhile.
        waiting = (each.name for each in self._diagnoses if each.name not in WINDOWED_RULES)
        restarted_rules = [MISSING.name, *waiting]
        if "health" not in snapshot:
            restarted_rules += _SAVED_AS_ZERO
        for _, state in self._states.items():
            for name in restarted_rules:
                state.rule_states.pop(name, None)
            state.alerts = {
                key: alert
                for key, alert in state.alerts.items()
                if alert.fired_us is not None or not alert.cause
            }

    def inherit(self, old: RuleTransform) -> None:
        super().inherit(old)
        if isinstance(old, Health):
            self._sampled_gpus = old._sampled_gpus

    def _check_fields(self, check: Check, fields: set[str]) -> None:
        """Warn of the rules that can never fire, because no source watches their fields."""
        if self._missing and self.options.expect_gpus:
            check.require_field("up", "expect_gpus")
        # A pipeline without the `rdma` source is not meant to watch what that reads.
        optional = [HUNG.name, MISSING.name, *(rule.name for rule in RDMA_SOURCE_RULES)]
        blind = [
            rule.name
            for rule in self.rule_engine.rules
            if rule.name not in optional and not rule.can_judge(fields)
        ]
        if blind:
            message = f"these rules lack fields, so they cannot fire: {', '.join(blind)}"
            check.warn(f"{message}; watch the `default` fields, or turn the rules off", "type")

    def _expect_gpus_of_failed_sources(self, records: list[Record]) -> None:
        """Start counting a host's GPUs when a source is down, as no sample may ever start that.

        A critical `source_down` is left alone, because it has paged for the missing GPUs already.
        """
        for record in records:
            is_source_down = record.kind == "alert" and record.tags.get("rule") == SOURCE_DOWN
            if is_source_down and record.tags.get("severity") != "critical":
                self._gpus_of(record)

    def _pending_diagnoses(self) -> list[str]:
        """Describe the bad states that are being given time to pass, as after a boot.

        No alert fires for them yet, but the node must not be called healthy either.
        """
        gpus_by_finding: dict[str, list[str]] = {}
        of_ports = []
        for condition in self._diagnoses:
            for (_, entity, _), state in self._states.items():
                if not (finding := condition.waiting_for(state)):
                    continue
                if entity == "port":
                    of_ports.append(f"waiting to see whether this passes: {finding}")
                else:
                    name = state.tags.get("index", state.tags["id"])
                    gpus_by_finding.setdefault(finding, []).append(name)
        return of_ports + [
            f"waiting to see whether this passes on GPU {listed(gpus)}: {finding}"
            for finding, gpus in gpus_by_finding.items()
        ]

    def _on_sample(self, sample: Record) -> None:
        if sample.tags["entity"] == "gpu":
            sampled = self._gpus_of(sample)
            sampled.note(sample)
            if self._missing and (node := self._node(sample.tags["host"])).missing:
                self._missing.note_sample(node, sample)
            self._count_gpus(sampled, sample.time_us)
            gpu, is_down = self._states[sample.series], sample.values.get("up") == 0
            gpu.reboot_did_not_help &= is_down
            gpu.is_mig_enabled = bool(sample.values.get("mig_enabled", gpu.is_mig_enabled))
            is_resetting = is_down and sampled.is_resetting(sample)
            hung_driver = self._hung_driver
            if is_resetting or (hung_driver and not hung_driver.examine(sampled, sample)):
                self.rule_engine.pass_on(sample)
                return
        self.rule_engine.add_sample(sample)

    def _on_event(self, event: Record) -> None:
        name, host = event.tags.get("event"), event.tags["host"]
        sampled = self._sampled_gpus.get(host)
        self._unchanged.forget()
        if name in (events.RELEASE, events.RESUME):
            self._sampled_gpus.pop(host, None)
            self._node(host).rule_states.pop(MISSING.name, None)
        elif name == events.BOOT:
            self._before_boot(event)
        elif name == "gpu_reset":
            # A fault in a log does not show that this host's GPUs are sampled, so none is counted.
            self._gpus_of(event, is_counted=False).note_reset(event)
        elif sampled and name == "driver_crash":
            sampled.note_crash(event.time_us)
        elif sampled and (step_us := events.clock_step_of(event)):
            sampled.shift(step_us)
        self.rule_engine.add(event)
        if name == events.INVENTORY:
            self._on_inventory(event)

    def _before_boot(self, event: Record) -> None:
        """Note which GPUs the reboot should have repaired, before the engine ends their alerts."""
        host, before_us = event.tags["host"], external_resolutions.time_before_boot(event)
        gpus = [state for state in self._states.of(host) if state.tags.get("entity") == "gpu"]
        if any(seen.time_us > before_us for gpu in gpus for seen in gpu.rule_states.values()):
            return  # The GPUs have been sampled since, so this is an old boot banner in a log.
        self._sampled_gpus.pop(host, None)
        unusable = []
        for gpu in (gpu for gpu in gpus if gpu.is_sampled):
            # The count after the reboot is then judged as if the GPU were seen for the first time.
            gpu.rule_states.pop("ecc_uncorrectable", None)
            if any(not alert.names().isdisjoint(NOT_ANSWERING) for alert in gpu.alerts.values()):
                gpu.reboot_did_not_help = True
                unusable.append(gpu)
        if self._missing:
            self._missing.note_boot(self._node(host), unusable)
        # The reboot ends each alert that asked for one. If its fault is still there, it pages
        # again with new advice. If its GPU has gone, `gpu_missing` does.
        for state in self._states.of(host):
            for alert in state.alerts.values():
                rule = alert.tags["rule"]
                wants_reboot = rule == "gpu_lost" or alert.values.get("action") == "reboot_node"
                if wants_reboot and alert.until == "recovered" and rule != MISSING.name:
                    state.rebooted_for[rule] = event.time_us
                    if self._missing or rule != "gpu_lost":
                        alert.until = "reset"

    def _on_inventory(self, event: Record) -> None:
        """Start or stop expecting the GPU or the port that an `inventory` event names."""
        host = event.tags["host"]
        node = self._node(host)
        if event.tags.get("code") == "forgotten":
            node.missing.pop(event.tags["id"], None)
            gpu = self._states[event.series]
            gpu.tags = event.tags
            why = str(event.values.get("message", "the GPU is no longer expected here"))
            external_resolutions.remove(self.rule_engine.lifecycle, gpu, event.time_us, why)
        elif self._missing:
            self._missing.note_missing(node, event.tags, is_confirmed=True)
            sampled = self._gpus_of(event)
            if not sampled.present():
                sampled.listed = int(event.values.get("gpus", 0))
            # If a reboot has just ended the GPU's own alert, `gpu_missing` must follow without a
            # wait. It does so at the last of the events, so that it names every missing GPU.
            expected = int(event.values.get("expected_gpus", 0))
            is_last_event = sampled.listed + len(node.missing) >= expected
            if node.reboot_did_not_help and sampled.listed and is_last_event:
                lost = gpus_reported_lost(self.rule_engine, host)
                self._missing.evaluate(node, sampled, event.time_us, lost, at_once=True)

    def _gpus_of(self, record: Record, is_counted: bool = True) -> SampledGpus:
        """Return what is known of the GPUs on the record's host."""
        if (host := record.tags["host"]) not in self._sampled_gpus:
            shared = {
                tag: text
                for tag, text in node_tags_in(record.tags).items()
                if tag not in _NOT_NODE_TAGS
            }
            self._sampled_gpus[host] = SampledGpus(shared | {"entity": "node", "id": host})
        self._sampled_gpus[host].is_counted |= is_counted
        return self._sampled_gpus[host]

    def _count_gpus(self, sampled: SampledGpus, time_us: int) -> None:
        """Evaluate `gpu_missing`, at most once for each whole second."""
        time_us, host = time_us // SECOND_US * SECOND_US, sampled.tags["host"]
        if self._missing and sampled.is_counted and time_us > sampled.counted_us:
            sampled.counted_us = time_us
            if self._missing.needs_evaluation(node := self._node(host)):
                lost = gpus_reported_lost(self.rule_engine, host)
                self._missing.evaluate(node, sampled, time_us, lost, at_once=False)

    def _node(self, host: str) -> SeriesState:
        return self._states[host, "node", host]
