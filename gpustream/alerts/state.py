"""Defines what the rule engine remembers about each series: a GPU, a node, a job and so on.

All of it is saved across restarts, so each attribute's stored name is part of the format. An
attribute that has been renamed keeps its stored name through `field(name=...)`.
"""

from typing import Literal

import msgspec
from msgspec import field

from gpustream.records import Value

Until = Literal["recovered", "quiet", "reset"]
"""An alert resolves when its condition stops holding, when it has not recurred for a while, or
when the GPU is reset or the node rebooted."""


class CounterDrop(msgspec.Struct, gc=False):
    """This describes a counter that is lower than it was, for a reason that is not yet known."""

    high_us: int
    """This is the time of the last sample before the drop."""
    since_us: int
    high: int | float
    low: int | float


class RuleState(msgspec.Struct, omit_defaults=True, gc=False):
    """This is what one rule has seen so far of one series' field, or of one code of an event."""

    time_us: int = -1
    """This is the time of the last value that the rule saw, or -1 before the first."""
    value: int | float = 0
    since_us: int | None = None
    """The condition has held since this time, but not yet for long enough to fire."""
    limit: int | float | None = None
    """If the rule's limit is another field, this is that field's last value."""
    when_holds: bool = field(default=False, name="applies")
    """This says whether the rule's `when` held in the last sample that had its field."""
    is_when_known: bool = field(default=False, name="is_told")
    """This is true once any sample has had the field of the rule's `when`."""
    low: int | float | None = None
    """This is the lowest value of the `when.otherwise` field since the condition began to hold."""
    was_active: bool = False
    """This says whether a port was active in the last sample."""
    repeats: int = 0
    """The condition has held in this many samples in a row."""
    compared_us: int = 0
    """The series was last compared with its peers, or last diagnosed, at this time."""
    growth: list[tuple[int, int | float]] | None = None
    """These are the times and amounts of the increases or events inside the rule's `within`."""
    fall: CounterDrop | None = None
    window_us: int = 0
    """The window over which `share` is being measured began at this time."""
    held_us: int = 0
    """The condition has held for this long within that window."""
    recovered_us: int = 0
    """The condition of a firing alert last stopped holding at this time."""
    finding: str = ""
    """A diagnosis rule found this to be wrong in the last sample."""
    was_healthy: bool = False
    """A diagnosis rule has found the GPU healthy at least once since its driver last started."""
    is_first_value_judged: bool = False
    """This is true once the first value has been looked at for errors that the GPU already had."""
    were_links_starting: bool = False
    """The GPU's links were still coming up in the last sample, when errors are normal."""
    rate_met_us: int = 0
    """A rule on a rate of errors last saw that rate reached at this time."""


class Alert(msgspec.Struct, omit_defaults=True, gc=False):
    """This is an alert that is either firing, or suppressed by another one."""

    tags: dict[str, str]
    values: dict[str, Value]
    until: Until
    last_us: int
    """The fault last happened, or its condition was last seen to hold, at this time."""
    unless: tuple[str, ...] = ()
    fired_us: int | None = None
    """This is the time of the firing record. It is None while the alert is suppressed."""
    count: int | float | None = None
    due_us: int = 0
    """At this time the alert resolves as quiet, its `keep_for` ends, or it stops waiting for a
    sample and fires. 0 means that nothing is due."""
    queued_us: int = 0
    """This is the time of the alert's entry in the queue of deadlines. Other entries are stale."""
    gap_us: int = 0
    """This is the time between the last two samples in which the condition held."""
    recovery: str = ""
    """While `keep_for` delays the resolution, this is what the resolution will say."""
    relapses: int = 0
    """The condition has ended and come back this many times."""
    can_be_accepted: bool = False
    """`gpustream clear` may end the alert while its condition holds, and so make that state the
    GPU's baseline."""
    is_action_firm: bool | None = None
    """If this is true, an alert with a milder action cannot suppress this one. None means true
    for an alert on an event, whose action comes from the vendor, and false for one on a field."""
    cause: str = ""
    """This is the diagnosis, by which alerts on several GPUs are recognised as one fault."""
    shared_within_us: int = 0
    """The alert suppresses other GPUs' alerts of the same rule and cause that began this close to
    it."""

    def names(self) -> set[str]:
        """Return the names by which another rule's `unless` can refer to this alert."""
        rule = self.tags["rule"]
        return {rule, f"{rule}/{self.tags.get('code', '')}"}


class SeriesState(msgspec.Struct, omit_defaults=True):
    """This is all that one engine knows about one series."""

    tags: dict[str, str] = {}
    is_sampled: bool = False
    """This is false for a series that has appeared only in events."""
    is_down: bool = False
    """The last sample had `up: 0`."""
    rule_states: dict[str, RuleState] = field(default_factory=dict, name="tracks")
    alerts: dict[str, Alert] = {}
    """An alert's key is its rule's name. An event's code, or a diagnosis's action, follows that,
    together with the severity."""
    past: dict[str, tuple[int, int]] = {}
    """For each alert key, this holds how often it has fired, and the time of its last record."""
    energy: tuple[int, float] | None = None
    """This is the time and value of the last energy reading. A drop in it reveals a reset."""
    reset_us: int = 0
    """The driver last reported a reset of the GPU at this time."""
    seen: tuple[int, int] | None = None
    """For a part of a GPU, this is the time of its last sample and the usual time between two."""
    missed_us: int = 0
    """The part's next sample was first found to be overdue at this time."""
    within_limits_us: int = field(default=0, name="calm_us")
    """This is the time of the last sample, if that passed `LimitPrecheck`. While it is set, the
    rules that the precheck covers have no entry in `rule_states`."""
    energy_fell: bool = False
    """The last energy reading was lower than `energy`, and the next one must confirm that."""
    restarted_us: int = 0
    """The driver was last found to have restarted, and its counters with it, at this time."""
    faults_seen: dict[str, bool] = {}
    """These fields have called for a reset during the present alerts. True means they still do."""
    reboot_did_not_help: bool = False
    """The GPU was unusable, or the node lacked one, when the node last rebooted, and still is."""
    rebooted_for: dict[str, int] = {}
    """For each rule, the node last rebooted at this time while its alert advised a reboot."""
    is_mig_enabled: bool = False
    lacks_persistence_mode: bool = False
    slot: str = ""
    """`best` and `accepted` were noted while the GPU was at this PCI address."""
    best: dict[str, int] = {}
    """For each rule, this is the most lanes or links that the GPU has had."""
    accepted: dict[str, float] = {}
    """For each rule, an operator has accepted this value as normal with `gpustream clear`."""
    last_counts: dict[str, int] = {}
    """For a port, these are the last values of its error counters."""
    missing: dict[str, dict[str, str]] = {}
    """For a node, this maps the id of each GPU that it should have, and has not, to its tags."""
    is_missing_confirmed: bool = False
    """An `inventory` event has confirmed since the last boot that a GPU is missing."""
    job_ended_us: int = 0
    """The job that the samples name ended at this time. It is 0 again once it is known whether
    the samples go on without the job."""

    def note_tags(self, tags: dict[str, str]) -> None:
        """Take the tags of the latest sample, but keep the PCI address and serial if it has none.

        A lost GPU cannot say where it is, and that is just when people need to know.
        """
        if tags != self.tags and not tags.keys() >= (location := location_of(self.tags)).keys():
            tags = tags | location | tags
        self.tags = tags

    def shift(self, step_us: int) -> None:
        """Move every stored time by the amount that the clock was set."""

        def shifted(time_us: int) -> int:
            return time_us + step_us if time_us else 0  # 0 means that the time is not set.

        for rule_state in self.rule_states.values():
            if rule_state.time_us >= 0:
                rule_state.time_us = max(0, rule_state.time_us + step_us)
            rule_state.compared_us = shifted(rule_state.compared_us)
            rule_state.window_us = shifted(rule_state.window_us)
            rule_state.recovered_us = shifted(rule_state.recovered_us)
            rule_state.rate_met_us = shifted(rule_state.rate_met_us)
            if rule_state.fall:
                rule_state.fall.high_us += step_us
                rule_state.fall.since_us += step_us
            if rule_state.since_us is not None:
                rule_state.since_us += step_us
            if rule_state.growth:
                rule_state.growth = [(at + step_us, amount) for at, amount in rule_state.growth]
        for alert in self.alerts.values():
            alert.last_us += step_us
            alert.due_us = shifted(alert.due_us)
        self.past = {key: (times, at + step_us) for key, (times, at) in self.past.items()}
        self.energy = self.energy and (self.energy[0] + step_us, self.energy[1])
        self.reset_us = shifted(self.reset_us)
        self.rebooted_for = {rule: at + step_us for rule, at in self.rebooted_for.items()}
        self.restarted_us = shifted(self.restarted_us)
        self.job_ended_us = shifted(self.job_ended_us)
        self.within_limits_us = shifted(self.within_limits_us)
        self.seen = self.seen and (self.seen[0] + step_us, self.seen[1])
        self.missed_us = 0


def location_of(tags: dict[str, str]) -> dict[str, str]:
    """Return the tags by which a technician finds a GPU: its PCI address and its serial."""
    return {tag: tags[tag] for tag in ("pci", "serial") if tag in tags}
