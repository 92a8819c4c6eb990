"""What is remembered of one series. All of it is stored, so a name here is part of the format."""

from typing import Literal

import msgspec

from gpustream.records import Value

Until = Literal["recovered", "quiet", "reset"]


class CounterDrop(msgspec.Struct, gc=False):
    """A counter that is lower than it was, for a reason that is not known yet."""

    high_us: int
    """The time of the last sample before the fall."""
    since_us: int
    high: int | float
    low: int | float


class RuleState(msgspec.Struct, omit_defaults=True, gc=False):
    """What one rule has seen of a field, or of one code."""

    time_us: int = -1
    value: int | float = 0
    since_us: int | None = None
    """When the condition began to hold."""
    limit: int | float | None = None
    """The last value of a limit that is a field."""
    applies: bool = False
    """Whether the rule's `when` held, the last time that could be told."""
    is_told: bool = False
    """Whether that could ever be told."""
    low: int | float | None = None
    """Until then, the least of the field that stands in, since the condition began to hold."""
    repeats: int = 0
    compared_us: int = 0
    """When it was last compared with its peers, or its standing state was last judged."""
    growth: list[tuple[int, int | float]] | None = None
    fall: CounterDrop | None = None
    window_us: int = 0
    """For `share`: when the span that is being measured began."""
    held_us: int = 0
    """For `share`: for how long the condition has held since `window_us`."""
    recovered_us: int = 0
    """When the condition of a firing alert last stopped holding."""
    finding: str = ""
    """For a rule on a standing state: what was wrong in the last sample."""
    was_healthy: bool = False
    """For such a rule: whether the GPU has been healthy since its driver last started."""
    is_first_value_judged: bool = False
    were_links_starting: bool = False
    rate_met_us: int = 0
    """For a rule on a rate of errors: when that was last reached."""


class Alert(msgspec.Struct, omit_defaults=True, gc=False):
    tags: dict[str, str]
    values: dict[str, Value]
    until: Until
    last_us: int
    """When it last happened, or was last seen to hold."""
    unless: tuple[str, ...] = ()
    fired_us: int | None = None
    """None while another alert speaks for it."""
    count: int | float | None = None
    due_us: int = 0
    """When it goes quiet, or stops waiting for a sample before it fires."""
    queued_us: int = 0
    """The time of its entry among the deadlines."""
    gap_us: int = 0
    """Between the last two samples that showed it."""
    recovery: str = ""
    """While `keep_for` holds it after its condition has ended: what its resolution will say."""
    relapses: int = 0
    """How often its condition has come back."""
    can_be_accepted: bool = False
    """Whether `clear` may end it while its condition holds, and make that the usual state."""
    is_action_firm: bool | None = None
    """Whether it must not stay silent behind a milder action. Default: if it is from an event."""
    cause: str = ""
    shared_within_us: int = 0
    """It speaks for other GPUs' alerts of the same rule and cause that began this close to it."""

    def names(self) -> set[str]:
        """By which `unless` can refer to it."""
        rule = self.tags["rule"]
        return {rule, f"{rule}/{self.tags.get('code', '')}"}


class SeriesState(msgspec.Struct, omit_defaults=True):
    tags: dict[str, str] = {}
    is_sampled: bool = False
    is_down: bool = False
    rule_states: dict[str, RuleState] = msgspec.field(default_factory=dict, name="tracks")
    alerts: dict[str, Alert] = {}
    past: dict[str, tuple[int, int]] = {}
    """By alert: how often it has fired, and the time of its last record."""
    energy: tuple[int, float] | None = None
    reset_us: int = 0
    """When the driver last reset it."""
    seen: tuple[int, int] | None = None
    """Of a GPU's part: the time of its last sample, and the usual time between two."""
    missed_us: int = 0
    """When that was first found to be overdue."""
    within_limits_us: int = msgspec.field(default=0, name="calm_us")
    """Its last sample, if that was within every plain limit. This stands in for their tracks."""
    energy_fell: bool = False
    """Its last energy reading was lower than `energy`, and has yet to be confirmed."""
    restarted_us: int = 0
    """When its driver was last found to have started afresh, and its counters with it."""
    faults_seen: dict[str, bool] = {}
    """The fields that have called for a reset during its alerts, and whether each still does."""
    reboot_did_not_help: bool = False
    """The GPU was unusable, or the node lacked one, when the node last rebooted, and still is."""
    rebooted_for: dict[str, int] = {}
    """By rule: when the node last rebooted while an alert of that rule was advising a reboot."""
    is_mig_enabled: bool = False
    lacks_persistence_mode: bool = False
    slot: str = ""
    """The PCI address at which `best` and `accepted` were noted."""
    best: dict[str, int] = {}
    """By rule: the most lanes or links that it has had."""
    accepted: dict[str, float] = {}
    """By rule: the value that an operator has declared to be its usual one, with `clear`."""
    missing: dict[str, dict[str, str]] = {}
    """Of a node: the tags of each GPU that it should have and has not, by id."""
    is_missing_confirmed: bool = False
    """Whether an `inventory` event has said so since the last boot."""
    job_ended_us: int = 0
    """When the job that its samples name ended, until it is known whether they go on."""

    def shift(self, step_us: int) -> None:
        for rule_state in self.rule_states.values():
            if rule_state.time_us >= 0:
                rule_state.time_us = max(0, rule_state.time_us + step_us)
            rule_state.compared_us += step_us if rule_state.compared_us else 0
            rule_state.window_us += step_us if rule_state.window_us else 0
            rule_state.recovered_us += step_us if rule_state.recovered_us else 0
            rule_state.rate_met_us += step_us if rule_state.rate_met_us else 0
            if rule_state.fall:
                rule_state.fall.high_us += step_us
                rule_state.fall.since_us += step_us
            if rule_state.since_us is not None:
                rule_state.since_us += step_us
            rule_state.growth = [
                (at + step_us, amount) for at, amount in rule_state.growth or ()
            ] or None
        for alert in self.alerts.values():
            alert.last_us += step_us
            alert.due_us += step_us if alert.due_us else 0
        self.past = {key: (times, at + step_us) for key, (times, at) in self.past.items()}
        self.energy = self.energy and (self.energy[0] + step_us, self.energy[1])
        self.reset_us += step_us if self.reset_us else 0
        self.rebooted_for = {rule: at + step_us for rule, at in self.rebooted_for.items()}
        self.restarted_us += step_us if self.restarted_us else 0
        self.job_ended_us += step_us if self.job_ended_us else 0
        self.within_limits_us += step_us if self.within_limits_us else 0
        self.seen, self.missed_us = self.seen and (self.seen[0] + step_us, self.seen[1]), 0
