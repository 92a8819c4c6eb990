"""The life of an alert: it fires once, or stays silent behind another, and it resolves once."""

import hashlib
from collections.abc import Iterator
from fnmatch import fnmatchcase

import msgspec

from gpustream.alerts.state import Alert, RuleState, SeriesState, Until
from gpustream.records import SEVERITIES, Record, Series, Value, action_rank
from gpustream.series import Deadlines, SeriesMap
from gpustream.units import format_duration

ON_THE_NODE, ON_ANY_DEVICE = "node:", "any:"
# How long a silent condition waits for a sample to end it, once nothing speaks for it any more.
_LAST_CHANCE_US = 120_000_000
_SOON_AFTER_A_REBOOT_US = 900_000_000
FLAPPING_FACTOR = 10
"""An alert whose condition has come back is kept this many times as long as `keep_for`."""
_COMES_AND_GOES = " (it comes and goes: "


class AlertLifecycle:
    """Records are appended to `output`, which the caller takes."""

    def __init__(self) -> None:
        self.states: SeriesMap[SeriesState] = SeriesMap(SeriesState, SeriesState)
        self.output: list[Record] = []
        self._deadlines: Deadlines[tuple[Series, str]] = Deadlines()

    def begin(
        self,
        state: SeriesState,
        key: str,
        alert: Alert,
        unless: tuple[str, ...] | None,
        quiet_us: int = 0,
    ) -> None:
        alert.unless = unless or ()
        if alert.values.get("action") == "reboot_node" and _has_tried_a_reboot(state, alert):
            alert.values["action"] = "contact_support"
            alert.values["message"] = f"{alert.values['message']}; a reboot has not helped"
        state.alerts[key] = alert
        if alert.until == "quiet":
            alert.due_us = alert.last_us + quiet_us
            self.await_due(key, alert)
        self._fire_unless_covered(state, key, alert.last_us)

    def supersede(
        self,
        state: SeriesState,
        old_keys: list[str],
        key: str,
        alert: Alert,
        unless: tuple[str, ...] | None,
    ) -> None:
        """Replace a rule's alerts with one of another severity or action.

        The new one fires first, so that nobody sees a moment with neither.
        """
        self.begin(state, key, alert, unless)
        self.end_superseded(state, old_keys, alert.last_us)

    def end_superseded(self, state: SeriesState, keys: list[str], time_us: int) -> None:
        self.end_all(state, keys, time_us, "superseded", "a new alert replaces this")

    def recover(self, state: SeriesState, key: str, time_us: int, how: str, keep_us: int) -> None:
        """The alert's condition has ended. It resolves unless that comes back within `keep_us`."""
        alert = state.alerts[key]
        if not keep_us or alert.fired_us is None:
            self.end(state, key, time_us, "recovered", how)
        elif not alert.recovery:
            alert.recovery = how
            alert.due_us = time_us + keep_us * (FLAPPING_FACTOR if alert.relapses else 1)
            self.await_due(key, alert)

    def renew(
        self, state: SeriesState, key: str, time_us: int, amount: float = 0, quiet_us: int = 0
    ) -> None:
        """It has happened again, or is seen to hold still."""
        alert = state.alerts[key]
        if time_us > alert.last_us:
            alert.gap_us, alert.last_us = time_us - alert.last_us, time_us
        if alert.count is not None:
            alert.count += amount
        if alert.recovery:
            alert.recovery = ""
            note_relapse(alert)
        alert.due_us = alert.last_us + quiet_us if alert.until == "quiet" else 0
        if alert.fired_us is None:
            self._fire_unless_covered(state, key, time_us)

    def end(self, state: SeriesState, key: str, time_us: int, reason: str, how: str) -> None:
        """`how` follows the field's name where the rule's own condition has ended it."""
        alert = state.alerts[key]
        by_itself = "field" in alert.values and alert.tags["entity"] != "node"
        by_itself = by_itself and not alert.cause and not alert.relapses
        how = how if by_itself or reason != "recovered" else "this is no longer so"
        self.end_all(state, [key], time_us, reason, how, by_itself)

    def end_all(
        self,
        state: SeriesState,
        keys: list[str],
        time_us: int,
        reason: str,
        how: str,
        by_itself: bool = False,
    ) -> None:
        ended = [(key, state.alerts.pop(key)) for key in keys]
        for key, alert in ended:
            if alert.fired_us is not None:
                values = alert.values
                message = f"{values['field']} {how}" if by_itself else f"{values['message']}; {how}"
                more: dict[str, Value] = {"state": "resolved", "message": message, "reason": reason}
                time_us = self._take_time(state, key, time_us, fires=False)
                self.output.append(Record("alert", time_us, alert.tags, _values(alert) | more))
        if fired := [alert for _, alert in ended if alert.fired_us is not None]:
            self._uncover(fired[0].tags["host"], time_us, reason == "cleared")

    def end_if_quiet(self, state: SeriesState, key: str, time_us: int) -> None:
        alert = state.alerts.get(key)
        if alert and alert.until == "quiet" and alert.due_us <= time_us:
            span = format_duration((alert.due_us - alert.last_us) / 1e6)
            how = f"has not risen for {span}" if "field" in alert.values else f"none for {span}"
            self.end(state, key, alert.due_us, "quiet", how)

    def adopt(self, key: str, firing: Record, until: Until, quiet_us: int, now_us: int) -> None:
        """Another copy gave it out. What warming up made of it lends its timers."""
        state, values = self.states[firing.series], dict(firing.values)
        count = values.pop("count", None)
        alert = state.alerts.setdefault(key, Alert({}, {}, until, firing.time_us))
        alert.tags, alert.values, alert.fired_us = firing.tags, values, firing.time_us
        alert.count = max(count, alert.count or 0) if isinstance(count, int) else alert.count
        state.tags, state.within_limits_us = state.tags or firing.tags, 0
        state.past[key] = int(values.get("earlier", 0)) + 1, firing.time_us
        if until == "quiet" and not alert.due_us:
            # Warming up may have seen too few of its repeats to count them.
            alert.last_us = max(firing.time_us, now_us)
            alert.due_us = alert.last_us + quiet_us
            self.await_due(key, alert)

    def dismiss(self, key: str, resolution: Record) -> None:
        """It was cleared on another copy, which warming up knows nothing of."""
        state = self.states[resolution.series]
        if (alert := state.alerts.get(key)) and alert.last_us <= resolution.time_us:
            del state.alerts[key]

    def forget(self, host: str) -> None:
        self.states.forget(host)
        self._deadlines.forget(host)

    def advance(self, time_us: int, host: str) -> None:
        if host not in self._deadlines:
            return
        for due_us, (series, key) in self._deadlines.take(host, time_us):
            state = self.states.get(series)
            if not state or not (alert := state.alerts.get(key)) or alert.queued_us != due_us:
                continue
            alert.queued_us = 0
            if alert.due_us > due_us:
                self.await_due(key, alert)
            elif alert.until == "quiet":
                self.end_if_quiet(state, key, due_us)
            elif alert.recovery:
                self.end(state, key, due_us, "recovered", alert.recovery)
            elif alert.due_us and time_us - due_us > _LAST_CHANCE_US / 2:
                alert.due_us = time_us + _LAST_CHANCE_US  # nothing was being sampled meanwhile
                self.await_due(key, alert)
            elif alert.due_us:
                alert.due_us = 0
                self._fire_unless_covered(state, key, due_us)

    def await_due(self, key: str, alert: Alert) -> None:
        """One entry an alert, however often its time is put off."""
        if alert.due_us:
            tags, alert.queued_us = alert.tags, alert.due_us
            series = tags["host"], tags["entity"], tags["id"]
            self._deadlines.add(tags["host"], alert.due_us, (series, key))

    def shift(self, host: str, step_us: int) -> None:
        """The clock has been set. Spans that are running keep the length they have so far."""
        for state in self.states.of(host):
            state.shift(step_us)
            for key, alert in state.alerts.items():
                self.await_due(key, alert)

    def firing(self) -> Iterator[Record]:
        """With their counts and values as they stand."""
        for _, state in self.states.items():
            for alert in state.alerts.values():
                if alert.fired_us is not None:
                    yield Record("alert", alert.fired_us, alert.tags, _values(alert))

    def suppressed(self) -> Iterator[Record]:
        """Return the alerts that are silent behind another, and so have no id."""
        for _, state in self.states.items():
            for alert in state.alerts.values():
                if alert.fired_us is None:
                    yield Record("alert", alert.last_us, alert.tags, _values(alert))

    def why_not_clearable(self, state: SeriesState, alert: Alert, time_us: int) -> str | None:
        """Why the alert cannot be cleared: its condition holds, or that of one it speaks for."""
        for other in state.alerts.values():
            is_fresh = time_us - other.last_us <= 3 * other.gap_us + 10_000_000
            as_bad = other.tags["severity"] == alert.tags["severity"]
            hides = other.fired_us is None and as_bad and _covers(alert, other, same_series=True)
            holds = other.until == "recovered" and is_fresh and not other.recovery
            if holds and (hides or (other is alert and not alert.can_be_accepted)):
                return str(other.values["message"])
        return None

    def _fire_unless_covered(self, state: SeriesState, key: str, time_us: int) -> None:
        alert = state.alerts[key]
        if self._is_covered(state, alert):
            return
        earlier = state.past.get(key, (0, 0))[0]
        alert.fired_us = self._take_time(state, key, time_us, fires=True)
        identity = [*(alert.tags[tag] for tag in ("host", "entity", "id")), key, alert.fired_us]
        digest = hashlib.blake2b(msgspec.json.encode(identity), digest_size=8)
        alert.values = {"alert_id": digest.hexdigest(), "state": "firing"} | alert.values
        if earlier:
            alert.values["earlier"] = earlier
        self.output.append(Record("alert", alert.fired_us, alert.tags, _values(alert)))

    def _is_covered(self, state: SeriesState, alert: Alert) -> bool:
        if not alert.unless and not alert.shared_within_us:
            return False
        return any(
            _covers(other, alert, neighbour is state or _shares_cause_with(other, state))
            for neighbour in self.states.of(alert.tags["host"])
            for other in neighbour.alerts.values()
            if other.fired_us is not None
        )

    def _uncover(self, host: str, time_us: int, is_cleared: bool) -> None:
        """What was silent behind an alert that has ended. That which goes quiet needs a repeat."""
        for state in self.states.of(host):
            for key, alert in list(state.alerts.items()):
                if alert.fired_us is not None or self._is_covered(state, alert):
                    continue
                if alert.cause:
                    # A standing state may be about to pass as well, so it has its wait again.
                    del state.alerts[key]
                    state.rule_states.setdefault(alert.tags["rule"], RuleState()).since_us = time_us
                elif alert.until == "recovered":
                    alert.due_us = time_us + _LAST_CHANCE_US
                    self.await_due(key, alert)
                elif is_cleared:
                    del state.alerts[key]
                elif alert.until == "reset":
                    self._fire_unless_covered(state, key, time_us)

    @staticmethod
    def _take_time(state: SeriesState, key: str, time_us: int, fires: bool) -> int:
        """Tags and time identify a record, and one alert may end as the next begins."""
        times, last_us = state.past.get(key, (0, -1))
        state.past[key] = times + fires, max(time_us, last_us + 1)
        return state.past[key][1]


def _values(alert: Alert) -> dict[str, Value]:
    if alert.count is None:
        return dict(alert.values)
    return alert.values | {"count": round(min(alert.count, 2**63 - 1))}


def note_relapse(alert: Alert) -> None:
    """Count one more return of the alert's condition, and say so in its message."""
    alert.relapses += 1
    message = str(alert.values["message"]).partition(_COMES_AND_GOES)[0]
    alert.values["message"] = f"{message}{_COMES_AND_GOES}{alert.relapses + 1} times so far)"


def share_a_cause(one: Alert, other: Alert) -> bool:
    """Return whether two devices' alerts are the same finding, from the same time."""
    if not one.shared_within_us or one.cause != other.cause:
        return False
    apart_us = abs(int(one.values["since_us"]) - int(other.values["since_us"]))
    return one.tags["rule"] == other.tags["rule"] and apart_us <= one.shared_within_us


def _has_tried_a_reboot(state: SeriesState, alert: Alert) -> bool:
    rebooted_us = state.rebooted_for.get(alert.tags["rule"])
    if rebooted_us is not None and alert.last_us - rebooted_us < _SOON_AFTER_A_REBOOT_US:
        return True
    return alert.tags["entity"] == "gpu" and state.reboot_did_not_help


def _shares_cause_with(speaker: Alert, state: SeriesState) -> bool:
    """Return whether another GPU's alert is in effect this GPU's too."""
    return any(share_a_cause(own, speaker) for own in state.alerts.values())


def _covers(speaker: Alert, alert: Alert, same_series: bool) -> bool:
    ranks = [SEVERITIES.index(one.tags["severity"]) for one in (speaker, alert)]
    if speaker is alert or ranks[0] < ranks[1]:
        return False
    # An action that is the driver's own word must not hide behind a milder one.
    is_firm = "field" not in alert.values if alert.is_action_firm is None else alert.is_action_firm
    if is_firm and action_rank(speaker.values) < action_rank(alert.values):
        return False
    if share_a_cause(alert, speaker):
        return True
    reaches = speaker.values.get("action") == "reboot_node" or speaker.tags["entity"] == "node"
    is_about_it = same_series or alert.tags["id"] in str(speaker.values.get("devices")).split(",")
    applies = {ON_THE_NODE: reaches, ON_ANY_DEVICE: True, "": is_about_it}
    return any(
        fnmatchcase(name, pattern)
        for scope, pattern in map(split_scope, alert.unless)
        if applies[scope]
        for name in speaker.names()
    )


def split_scope(pattern: str) -> tuple[str, str]:
    """Split an entry of `unless` into its prefix, if it has one, and the names that it matches."""
    scope = next((one for one in (ON_THE_NODE, ON_ANY_DEVICE) if pattern.startswith(one)), "")
    return scope, pattern.removeprefix(scope)
