"""Judges for the default rules that need to know more about GPUs than a plain limit can say.

Each rule stays an ordinary one, so that a pipeline can tune it like any other.
"""

from gpustream.records import Record, Value
from gpustream.transforms.alerting import resets
from gpustream.transforms.alerting.judges import (
    FieldJudge,
    GrowthJudge,
    LevelJudge,
    gather,
    quiet_us,
)
from gpustream.transforms.alerting.life import Life
from gpustream.transforms.alerting.rules import USUAL, Number, Rule, show
from gpustream.transforms.alerting.subjects import Alert, Subject, Track
from gpustream.transforms.alerting.usual import Usual, UsualValues
from gpustream.units import format_duration, microseconds

# The fields that say what the hardware allows, and how a message words each rule's value.
_PCIE = {
    "pcie_link_width": (("pcie_link_max_width", "pcie_slot_width"), "has {} lanes"),
    "pcie_link_generation": (("pcie_link_max_generation",), "runs at generation {}"),
}
_UNMENDED_MEMORY = ("row_remap_pending", "row_remap_failed", "recovery_action")
_NEAR_THE_LIMIT = 0.95


class PcieLinkJudge(LevelJudge):
    """`pcie_narrow` and `pcie_slow`, whose limit is what is usual for the GPU's slot."""

    def __init__(self, rule: Rule, life: Life) -> None:
        super().__init__(rule, life)
        self._usual_values = UsualValues(rule.name, life)
        self._usual = Usual(0, is_own=True)
        """That of the sample being judged."""

    def observe(self, subject: Subject, track: Track, sample: Record, value: Number) -> None:
        if self.rule.below == USUAL:
            usual = self._usual_values.of(subject, int(value))
            allowed = (sample.values.get(name) for name in _PCIE[self.field][0])
            most = min((one for one in allowed if isinstance(one, int)), default=usual.value)
            self._usual, track.limit = usual, min(usual.value, most)
        super().observe(subject, track, sample, value)

    def _note_when(self, track: Track, sample: Record) -> None:
        super()._note_when(track, sample)
        # A GPU in MIG mode has no utilisation, and never lets its link rest either.
        if sample.values.get("mig_enabled") and "gpu_util_percent" not in sample.values:
            track.applies = track.is_told = True

    def _message(self, track: Track, value: Number) -> str:
        if self.rule.below != USUAL:
            return super()._message(track, value)
        state = _PCIE[self.field][1].format(show(value))
        return f"the PCIe link {state} under load, where {self._usual.describe()}"

    def _new_alert(self, subject: Subject, values: dict[str, Value], time_us: int) -> Alert:
        alert = super()._new_alert(subject, values, time_us)
        alert.can_be_accepted = self.rule.below == USUAL
        return alert


class FrozenPowerJudge(LevelJudge):
    """`power_frozen`. A GPU that reports whole watts can really hold one figure at its limit."""

    def _holds(
        self, track: Track, sample: Record, value: Number, clear: Number | None
    ) -> bool | None:
        limit = sample.values.get("power_limit_watts")
        if isinstance(limit, float) and value == int(value) and value >= _NEAR_THE_LIMIT * limit:
            return False
        return super()._holds(track, sample, value, clear)


class UncorrectableErrorsJudge(GrowthJudge):
    """`ecc_uncorrectable`, which also judges the errors that are there when a GPU is first seen.

    Those may have been contained long ago, so by themselves they are a warning. They are critical
    if the GPU also says that it is not mended.
    """

    def observe(self, subject: Subject, track: Track, sample: Record, value: Number) -> None:
        rule, now = self.rule, sample.time_us
        was_reported = track.time_us >= 0 and rule.name in subject.past
        super().observe(subject, track, sample, value)
        is_first_sight = not track.is_first_value_judged and not was_reported
        track.is_first_value_judged = True
        warning_key = f"{rule.name}/at_first_sight/warning"
        if (critical := subject.alerts.get(rule.name)) and critical.fired_us is not None:
            self._life.end_superseded(subject, [warning_key] * (warning_key in subject.alerts), now)
        if not value or critical:
            return
        if not is_first_sight and warning_key not in subject.alerts:
            return
        is_unmended = any(sample.values.get(name) for name in _UNMENDED_MEMORY)
        if not is_first_sight and not is_unmended:
            return
        errors = "an uncorrectable ECC error" if value == 1 else f"{value} uncorrectable ECC errors"
        message = f"the GPU has had {errors} since its driver was loaded"
        message += ", and still needs a reset or a repair" * is_unmended
        tags = self._tags(subject)
        if not is_unmended and tags["severity"] == "critical":
            tags["severity"] = "warning"
        alert = Alert(tags, self._values(now, message, value), "reset", now, count=value)
        key = rule.name if is_unmended else warning_key
        earlier = [warning_key] * (warning_key in subject.alerts)
        self._life.supersede(subject, earlier, key, alert, rule.unless)

    def _on_restart(self, subject: Subject, time_us: int, value: Number) -> None:
        """Without persistence mode this count starts again though nothing has been mended."""
        if subject.lacks_persistence_mode or resets.awaits_reset(subject, self.field):
            return
        # The Xid that was suppressed behind this alert must not take its place.
        for key, alert in list(subject.alerts.items()):
            if alert.fired_us is None and alert.until == "reset" and self.name in alert.unless:
                del subject.alerts[key]
        super()._on_restart(subject, time_us, value)


class LinkErrorJudge(GrowthJudge):
    """A rule on a link's errors. Training a link causes some, such as 150 replays on an H100.

    So what the counter holds after a boot or a reset, or gains while links start, is not counted.
    """

    may_restart_unseen = False  # a sum falls deeply when its worst link goes down

    def observe(self, subject: Subject, track: Track, sample: Record, value: Number) -> None:
        links = subject.tracks.get("link_down")
        were_starting = track.were_links_starting
        track.were_links_starting = bool(links and links.since_us and not links.was_healthy)
        if were_starting or subject.restarted_us > track.time_us:
            track.fall = track.growth = None
        else:
            super().observe(subject, track, sample, value)


class ErrorRateJudge(LinkErrorJudge):
    """A rule on errors that healthy GPUs have too, so that only their rate is a fault.

    Growth over a gap in the samples is spread over that gap, and a trickle of errors does not keep
    the alert firing.
    """

    spans = 1
    """How many of the rule's spans in a row must each have enough errors."""

    def _grow(
        self, subject: Subject, track: Track, now: int, value: Number, amount: Number
    ) -> None:
        rule, within_us = self.rule, microseconds(self.rule.within or 0)
        in_one_span = amount * min(1, within_us / (now - track.time_us))
        reached = gather(track, now, in_one_span, rule, rule.increase or 0)
        if alert := subject.alerts.get(rule.name):
            alert.values["value"] = float(value)
            self._life.renew(
                subject, rule.name, now if reached else alert.last_us, amount, quiet_us(rule)
            )
        elif reached:
            has_paused = track.time_us - track.rate_met_us > within_us
            if track.since_us is None or has_paused:
                track.since_us = reached[0]
            since_us, track.rate_met_us = track.since_us, now
            if now - since_us >= (self.spans - 1) * within_us:
                track.since_us, total = None, round(reached[1])
                values = self._values(since_us, self._message(total, now - since_us), value)
                self._fire(subject, values, now, total)

    def _message(self, total: int, lasted_us: int) -> str:
        within = format_duration(self.rule.within or 0)
        if self.spans == 1:
            return f"{self.field} rose by {total} within {within}"
        limit, lasted = show(self.rule.increase or 0), format_duration(round(lasted_us / 1e6))
        return f"{self.field} has risen by {limit} or more every {within} for {lasted}"


class ErrorStormJudge(ErrorRateJudge):
    """`ecc_storm`. One weak cell that is read in a loop gives a burst, and a storm goes on."""

    spans = 3


JUDGES: dict[str, type[FieldJudge]] = {
    "pcie_narrow": PcieLinkJudge,
    "pcie_slow": PcieLinkJudge,
    "power_frozen": FrozenPowerJudge,
    "ecc_uncorrectable": UncorrectableErrorsJudge,
    "ecc_storm": ErrorStormJudge,
    "nvlink_crc_flit_errors": ErrorRateJudge,
    "nvlink_crc_data_errors": ErrorRateJudge,
    "nvlink_replay_errors": ErrorRateJudge,
    "xgmi_correctable_errors": ErrorRateJudge,
    "pcie_replays": LinkErrorJudge,
    "nvlink_recovery_errors": LinkErrorJudge,
    "nvlink_rx_errors": LinkErrorJudge,
    "nvlink_symbol_errors": LinkErrorJudge,
    "nvlink_recoveries_successful": LinkErrorJudge,
    "nvlink_recoveries_failed": LinkErrorJudge,
}
"""By the name of the default rule."""
