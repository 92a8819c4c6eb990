"""Evaluates the default rules that need to know more about GPUs than a plain limit can say.

Each rule stays an ordinary one, so that a pipeline can tune it like any other.
"""

from gpustream.alerts import reset_detection
from gpustream.alerts.baselines import Baseline, Baselines
from gpustream.alerts.conditions.base import FieldCondition
from gpustream.alerts.conditions.counting import add_to_window, quiet_us
from gpustream.alerts.conditions.increase import IncreaseCondition
from gpustream.alerts.conditions.level import LevelCondition
from gpustream.alerts.lifecycle import AlertLifecycle
from gpustream.alerts.rules import USUAL, Number, Rule, show
from gpustream.alerts.state import Alert, RuleState, SeriesState
from gpustream.records import Record, Value
from gpustream.units import format_duration, microseconds

# For each rule's field, these are the fields that cap its baseline, and the wording of its value.
_PCIE = {
    "pcie_link_width": (("pcie_link_max_width", "pcie_slot_width"), "has {} lanes"),
    "pcie_link_generation": (("pcie_link_max_generation",), "runs at generation {}"),
}
_NEEDS_REPAIR = ("row_remap_pending", "row_remap_failed", "recovery_action")
_NEAR_THE_LIMIT = 0.95
# For each bit of `slowdown`, this is the reason in ordinary words.
_SLOWDOWN_CAUSES = {
    "hw_thermal": "it is too hot",
    "sw_thermal": "it is too hot",
    "hw_power_brake": "its power supply has told it to",
    "hw_slowdown": "it is too hot or short of power",
}
# A counter's name tells the reader of a page little, so the message says what its errors mean.
_ERROR_MEANINGS = {
    "pcie_": "the GPU's PCIe link is unreliable",
    "nvlink_": "one of the GPU's NVLink links is unreliable",
    "xgmi_": "one of the GPU's XGMI links is unreliable",
    "ecc_": "the GPU's memory is constantly correcting errors",
}


class PcieLinkCondition(LevelCondition):
    """This evaluates `pcie_narrow` and `pcie_slow`, whose limit is the baseline of the GPU's
    slot."""

    def __init__(self, rule: Rule, lifecycle: AlertLifecycle) -> None:
        super().__init__(rule, lifecycle)
        self._baselines = Baselines(rule.name, lifecycle)
        self._usual = Baseline(0, is_own=True)
        """This is the baseline of the GPU whose sample is being evaluated."""

    def observe(
        self, state: SeriesState, rule_state: RuleState, sample: Record, value: Number
    ) -> None:
        if self.rule.below == USUAL:
            usual = self._baselines.of(state, int(value))
            allowed = (sample.values.get(name) for name in _PCIE[self.field][0])
            most = min((cap for cap in allowed if isinstance(cap, int)), default=usual.value)
            self._usual, rule_state.limit = usual, min(usual.value, most)
        super().observe(state, rule_state, sample, value)

    def _note_when(self, rule_state: RuleState, sample: Record) -> None:
        super()._note_when(rule_state, sample)
        # A GPU in MIG mode has no utilisation, but it keeps its PCIe link at full speed.
        if sample.values.get("mig_enabled") and "gpu_util_percent" not in sample.values:
            rule_state.when_holds = rule_state.is_when_known = True

    def _message(self, rule_state: RuleState, value: Number) -> str:
        if self.rule.below != USUAL:
            return super()._message(rule_state, value)
        link = _PCIE[self.field][1].format(show(value))
        return f"the PCIe link {link} under load, where {self._usual.describe()}"

    def _new_alert(self, state: SeriesState, values: dict[str, Value], time_us: int) -> Alert:
        alert = super()._new_alert(state, values, time_us)
        alert.can_be_accepted = self.rule.below == USUAL
        return alert


class SlowdownCondition(LevelCondition):
    """This evaluates `slowdown`, and says in ordinary words why the GPU's clocks are low."""

    def _message(self, rule_state: RuleState, value: Number) -> str:
        names = self._name_bits(int(value) & self._mask)
        # The most specific cause comes first in the table. A user may have chosen other bits.
        causes = (cause for name, cause in _SLOWDOWN_CAUSES.items() if name in names)
        because = f" because {cause}" if (cause := next(causes, None)) else ""
        return f"the GPU has been slowing its clocks{because} ({names}){self._for_how_long()}"

    def _describe_recovery(self, value: Number) -> str:
        return "its clocks are no longer slowed"


class FrozenPowerCondition(LevelCondition):
    """This evaluates `power_frozen`, but excuses a GPU that is at its power limit.

    A GPU that reports whole watts can really hold one value there.
    """

    def _holds(
        self, rule_state: RuleState, sample: Record, value: Number, clear: Number | None
    ) -> bool | None:
        limit = sample.values.get("power_limit_watts")
        if isinstance(limit, float) and value == int(value) and value >= _NEAR_THE_LIMIT * limit:
            return False
        return super()._holds(rule_state, sample, value, clear)


class UncorrectableErrorsCondition(IncreaseCondition):
    """This evaluates `ecc_uncorrectable`, including the errors that a GPU has at first sight.

    Those may have been contained long ago, so by themselves they are a warning. They are critical
    if the GPU also says that it needs a reset or a repair.
    """

    def observe(
        self, state: SeriesState, rule_state: RuleState, sample: Record, value: Number
    ) -> None:
        rule, now = self.rule, sample.time_us
        was_reported = rule_state.time_us >= 0 and rule.name in state.past
        super().observe(state, rule_state, sample, value)
        is_first_sight = not rule_state.is_first_value_judged and not was_reported
        rule_state.is_first_value_judged = True
        warning_key = f"{rule.name}/at_first_sight/warning"
        warnings = [warning_key] if warning_key in state.alerts else []
        if (critical := state.alerts.get(rule.name)) and critical.fired_us is not None:
            self._lifecycle.resolve_superseded(state, warnings, now)
        if not value or critical:
            return
        if not is_first_sight and warning_key not in state.alerts:
            return
        needs_repair = any(sample.values.get(name) for name in _NEEDS_REPAIR)
        if not is_first_sight and not needs_repair:
            return
        errors = "an uncorrectable ECC error" if value == 1 else f"{value} uncorrectable ECC errors"
        message = f"the GPU has had {errors} since its driver was loaded"
        if needs_repair:
            message += ", and still needs a reset or a repair"
        tags = self._tags(state)
        if not needs_repair and tags["severity"] == "critical":
            tags["severity"] = "warning"
        alert = Alert(tags, self._values(now, message, value), "reset", now, count=value)
        key = rule.name if needs_repair else warning_key
        self._lifecycle.supersede(state, warnings, key, alert, rule.unless)

    def _on_restart(self, state: SeriesState, time_us: int, value: Number) -> None:
        """Ignore a restart of the count that does not prove a reset, as without persistence
        mode."""
        if state.lacks_persistence_mode or reset_detection.awaits_reset(state, self.field):
            return
        # The Xid that was suppressed by this alert must not take its place.
        for key, alert in list(state.alerts.items()):
            if alert.fired_us is None and alert.until == "reset" and self.name in alert.unless:
                del state.alerts[key]
        super()._on_restart(state, time_us, value)


class LinkErrorCondition(IncreaseCondition):
    """This evaluates a rule on a link's errors, and leaves out those from bringing the link up.

    Training a link causes errors, such as 150 replays on an H100. So what the counter holds after a
    boot or a reset, or gains while links start, is not counted.
    """

    drop_means_restart = False  # A sum over all links drops when its worst link goes down.

    def observe(
        self, state: SeriesState, rule_state: RuleState, sample: Record, value: Number
    ) -> None:
        links = state.rule_states.get("link_down")
        were_starting = rule_state.were_links_starting
        rule_state.were_links_starting = bool(links and links.since_us and not links.was_healthy)
        if were_starting or state.restarted_us > rule_state.time_us:
            rule_state.fall = rule_state.growth = None
        else:
            super().observe(state, rule_state, sample, value)

    def _values(self, since_us: int, message: str, value: Number) -> dict[str, Value]:
        for prefix, meaning in _ERROR_MEANINGS.items():
            if self.field.startswith(prefix):
                message = f"{message}, so {meaning}"
        return super()._values(since_us, message, value)


class ErrorRateCondition(LinkErrorCondition):
    """This evaluates a rule on errors that healthy GPUs have too, so only their rate is a fault.

    Growth over a gap in the samples is spread over that gap, and a trickle of errors does not keep
    the alert firing.
    """

    spans = 1
    """This many of the rule's `within` spans in a row must each have enough errors."""

    def _grow(
        self, state: SeriesState, rule_state: RuleState, now: int, value: Number, amount: Number
    ) -> None:
        rule, within_us = self.rule, microseconds(self.rule.within or 0)
        in_one_span = amount * min(1, within_us / (now - rule_state.time_us))
        reached = add_to_window(rule_state, now, in_one_span, rule, rule.increase or 0)
        if alert := state.alerts.get(rule.name):
            alert.values["value"] = float(value)
            self._lifecycle.renew(
                state, rule.name, now if reached else alert.last_us, amount, quiet_us(rule)
            )
        elif reached:
            has_paused = rule_state.time_us - rule_state.rate_met_us > within_us
            if rule_state.since_us is None or has_paused:
                rule_state.since_us = reached[0]
            since_us, rule_state.rate_met_us = rule_state.since_us, now
            if now - since_us >= (self.spans - 1) * within_us:
                rule_state.since_us, total = None, round(reached[1])
                values = self._values(since_us, self._message(total, now - since_us), value)
                self._fire(state, values, now, total)

    def _message(self, total: int, lasted_us: int) -> str:
        within = format_duration(self.rule.within or 0)
        if self.spans == 1:
            return f"{self.field} rose by {total} within {within}"
        limit, lasted = show(self.rule.increase or 0), format_duration(round(lasted_us / 1e6))
        return f"{self.field} has risen by {limit} or more every {within} for {lasted}"


class ErrorStormCondition(ErrorRateCondition):
    """This evaluates `ecc_storm`, which must last.

    One weak cell that is read in a loop gives only a short burst.
    """

    spans = 3


GPU_CONDITIONS: dict[str, type[FieldCondition]] = {
    "pcie_narrow": PcieLinkCondition,
    "pcie_slow": PcieLinkCondition,
    "slowdown": SlowdownCondition,
    "power_frozen": FrozenPowerCondition,
    "ecc_uncorrectable": UncorrectableErrorsCondition,
    "ecc_storm": ErrorStormCondition,
    "nvlink_crc_flit_errors": ErrorRateCondition,
    "nvlink_crc_data_errors": ErrorRateCondition,
    "nvlink_replay_errors": ErrorRateCondition,
    "xgmi_correctable_errors": ErrorRateCondition,
    "pcie_replays": LinkErrorCondition,
    "nvlink_recovery_errors": LinkErrorCondition,
    "nvlink_rx_errors": LinkErrorCondition,
    "nvlink_symbol_errors": LinkErrorCondition,
    "nvlink_recoveries_successful": LinkErrorCondition,
    "nvlink_recoveries_failed": LinkErrorCondition,
}
"""This maps the name of a default rule to the class that evaluates it."""
