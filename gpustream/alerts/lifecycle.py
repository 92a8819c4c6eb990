"""Fires and resolves the alerts of rules. Each alert fires once, and then resolves exactly once.

A condition (see `conditions/`) only decides that a fault is there. What happens next is the same
for every rule, and is done here:

                 begin                       resolve
    (nothing) ----------> firing ------------------------> (nothing)
        |                   ^       emits the resolution
        | begin             | the alert that suppressed it has resolved,
        v                   | and the fault is still there
    suppressed -------------+

`begin` stores the alert under a key in its series' state. If another alert explains the same fault
(see `suppression`), the new one is suppressed: it has no id, emits no record, and vanishes without
one if its fault ends first. Otherwise it fires. Its id is a hash of its series, key and time, so a
replay gives the same ids. `renew` notes each repeat of the fault, and emits nothing.

The alert's `until` says how it resolves by itself:

- `recovered`: its condition calls `recover`. With `keep_for` the resolution waits, and a `renew`
  in that time cancels it, so that a fault that comes and goes pages only once.
- `quiet`: a deadline passes with no repeat.
- `reset`: only a reset, a reboot or an operator ends it. `external_resolutions` handles those, and
  the other causes that come from outside a rule, such as a GPU that is replaced.

Every resolution goes through `resolve_all`, which then reconsiders the alerts that were suppressed.

Nothing here reads a clock. Time is that of the records, and deadlines pass only in `advance`.
"""

import hashlib
from collections.abc import Callable, Iterator

import msgspec

from gpustream.alerts.record import SUPERSEDED, resolved_values
from gpustream.alerts.state import Alert, RuleState, SeriesState, Until
from gpustream.alerts.suppression import is_suppressed, suppresses
from gpustream.records import FIRING, Record, Series, Value
from gpustream.series import Deadlines, SeriesMap
from gpustream.units import format_duration

FLAPPING_FACTOR = 10
"""An alert whose condition has come back is kept this many times as long as `keep_for`."""
# When an alert is no longer suppressed, it waits this long for a sample that shows whether its
# condition still holds. If none comes, it fires.
_SAMPLE_WAIT_US = 120_000_000
_SOON_AFTER_A_REBOOT_US = 900_000_000
# An alert's condition counts as still holding if it was seen within three of its usual intervals
# and this margin.
_FRESHNESS_MARGIN_US = 10_000_000
_COMES_AND_GOES = " (it comes and goes: "


class AlertLifecycle:
    """This holds the state of every series, and appends firings and resolutions to `output`."""

    def __init__(self, output: list[Record]) -> None:
        self.states: SeriesMap[SeriesState] = SeriesMap(SeriesState, SeriesState)
        self.apply_rule_settings: Callable[[Alert], None] = lambda alert: None
        """The engine sets this, to give an alert its rule's labels, runbook and message."""
        self._output = output
        self._deadlines: Deadlines[tuple[Series, str]] = Deadlines()

    def begin(
        self,
        state: SeriesState,
        key: str,
        alert: Alert,
        unless: tuple[str, ...] | None,
        quiet_us: int = 0,
    ) -> None:
        """Add a new alert to a series, and fire it unless an alert in `unless` suppresses it."""
        alert.unless = unless or ()
        self.apply_rule_settings(alert)
        if alert.values.get("action") == "reboot_node" and _has_tried_a_reboot(state, alert):
            alert.values["action"] = "contact_support"
            alert.values["message"] = f"{alert.values['message']}; a reboot has not helped"
        state.alerts[key] = alert
        if alert.until == "quiet":
            alert.due_us = alert.last_us + quiet_us
            self.schedule(key, alert)
        self._fire_unless_suppressed(state, key, alert.last_us)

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
        self.resolve_superseded(state, old_keys, alert.last_us)

    def renew(
        self, state: SeriesState, key: str, time_us: int, amount: float = 0, quiet_us: int = 0
    ) -> None:
        """Note that an alert's fault has happened `amount` more times, or is seen to last."""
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
            self._fire_unless_suppressed(state, key, time_us)

    def recover(self, state: SeriesState, key: str, time_us: int, how: str, keep_us: int) -> None:
        """Resolve an alert whose condition has ended, unless that comes back within `keep_us`."""
        alert = state.alerts[key]
        if not keep_us or alert.fired_us is None:
            self.resolve(state, key, time_us, "recovered", how)
        elif not alert.recovery:
            alert.recovery = how
            alert.due_us = time_us + keep_us * (FLAPPING_FACTOR if alert.relapses else 1)
            self.schedule(key, alert)

    def resolve(self, state: SeriesState, key: str, time_us: int, reason: str, how: str) -> None:
        """Resolve an alert that its own rule has found to be over.

        If the alert's message only gave a field's value, `how` gives the new one, and replaces it.
        """
        alert = state.alerts[key]
        field = f"{alert.values.get('field')} "
        is_about_a_value = str(alert.values["message"]).startswith(field) and how.startswith(field)
        self.resolve_all(
            state, [key], time_us, reason, how, is_about_a_value and not alert.relapses
        )

    def resolve_superseded(self, state: SeriesState, keys: list[str], time_us: int) -> None:
        """Resolve alerts whose fault a newer alert now reports."""
        self.resolve_all(state, keys, time_us, "superseded", SUPERSEDED)

    def resolve_if_quiet(self, state: SeriesState, key: str, time_us: int) -> None:
        """Resolve the alert under this key, if there is one and its quiet time is over."""
        alert = state.alerts.get(key)
        if alert and alert.until == "quiet" and alert.due_us <= time_us:
            span = format_duration((alert.due_us - alert.last_us) / 1e6)
            field = alert.values.get("field")
            what = f"{field} has not risen" if field else "it has not happened again"
            self.resolve(state, key, alert.due_us, "quiet", f"{what} for {span}")

    def resolve_all(
        self,
        state: SeriesState,
        keys: list[str],
        time_us: int,
        reason: str,
        how: str,
        replaces_message: bool = False,
    ) -> None:
        """Remove these alerts of a series, and emit a resolution for each one that had fired."""
        removed = [(key, state.alerts.pop(key)) for key in keys]
        fired = [(key, alert) for key, alert in removed if alert.fired_us is not None]
        for key, alert in fired:
            values = resolved_values(_current_values(alert), reason, how, replaces_message)
            time_us = _next_record_time(state, key, time_us, is_firing=False)
            self._output.append(Record("alert", time_us, alert.tags, values))
        if fired:
            self._reconsider_suppressed(fired[0][1].tags["host"], time_us, reason == "cleared")

    def adopt(self, key: str, firing: Record, until: Until, quiet_us: int, now_us: int) -> None:
        """Take over an alert that another Kafka consumer fired, without that consumer's state.

        The alert keeps its id and values. If the fault is known here too, it keeps these timers.
        """
        state, values = self.states[firing.series], dict(firing.values)
        count = values.pop("count", None)
        alert = state.alerts.setdefault(key, Alert({}, {}, until, firing.time_us))
        alert.tags, alert.values, alert.fired_us = firing.tags, values, firing.time_us
        alert.count = max(count, alert.count or 0) if isinstance(count, int) else alert.count
        state.tags, state.within_limits_us = state.tags or firing.tags, 0
        state.past[key] = int(values.get("earlier", 0)) + 1, firing.time_us
        if until == "quiet" and not alert.due_us:
            # The fault's last repeat is unknown, so its quiet time starts now.
            alert.last_us = max(firing.time_us, now_us)
            alert.due_us = alert.last_us + quiet_us
            self.schedule(key, alert)

    def drop_cleared(self, key: str, resolution: Record) -> None:
        """Drop an alert that old records have raised again, since it was cleared after them."""
        state = self.states[resolution.series]
        if (alert := state.alerts.get(key)) and alert.last_us <= resolution.time_us:
            del state.alerts[key]

    def forget(self, host: str) -> None:
        """Drop all state about a host, and emit no resolutions."""
        self.states.forget(host)
        self._deadlines.forget(host)

    def advance(self, time_us: int, host: str) -> None:
        """Act on each of the host's deadlines up to this time, in order."""
        if host not in self._deadlines:
            return
        for due_us, (series, key) in self._deadlines.take(host, time_us):
            state = self.states.get(series)
            if not state or not (alert := state.alerts.get(key)) or alert.queued_us != due_us:
                continue
            alert.queued_us = 0
            if alert.due_us > due_us:  # A repeat has put the deadline off.
                self.schedule(key, alert)
            elif alert.until == "quiet":
                self.resolve_if_quiet(state, key, due_us)
            elif alert.recovery:
                self.resolve(state, key, due_us, "recovered", alert.recovery)
            elif alert.due_us and time_us - due_us > _SAMPLE_WAIT_US / 2:
                # Time has jumped, so nothing was being sampled, and the wait starts again.
                alert.due_us = time_us + _SAMPLE_WAIT_US
                self.schedule(key, alert)
            elif alert.due_us:
                alert.due_us = 0
                self._fire_unless_suppressed(state, key, due_us)

    def schedule(self, key: str, alert: Alert) -> None:
        """Queue the alert's deadline, if it has one.

        `renew` moves a deadline without queueing it again. `advance` does that when the old time
        comes, so an alert has one entry however often it repeats.
        """
        if alert.due_us:
            tags, alert.queued_us = alert.tags, alert.due_us
            series = tags["host"], tags["entity"], tags["id"]
            self._deadlines.add(tags["host"], alert.due_us, (series, key))

    def shift(self, host: str, step_us: int) -> None:
        """Move a host's times after its clock was set, so that running waits keep their length."""
        for state in self.states.of(host):
            state.shift(step_us)
            for key, alert in state.alerts.items():
                self.schedule(key, alert)

    def firing(self) -> Iterator[Record]:
        """Yield the firing record of each alert, with its present count and value."""
        for _, state in self.states.items():
            for alert in state.alerts.values():
                if alert.fired_us is not None:
                    yield Record("alert", alert.fired_us, alert.tags, _current_values(alert))

    def suppressed(self) -> Iterator[Record]:
        """Yield a record for each suppressed alert. These have no `alert_id`."""
        for _, state in self.states.items():
            for alert in state.alerts.values():
                if alert.fired_us is None:
                    yield Record("alert", alert.last_us, alert.tags, _current_values(alert))

    def why_not_clearable(self, state: SeriesState, alert: Alert, time_us: int) -> str | None:
        """Return the message of the fault that is still there, if the alert may not be cleared.

        That fault is either the alert's own, or an equally severe one that the alert suppresses.
        """
        for other in state.alerts.values():
            is_fresh = time_us - other.last_us <= 3 * other.gap_us + _FRESHNESS_MARGIN_US
            if other.until != "recovered" or other.recovery or not is_fresh:
                continue
            is_as_severe = other.tags["severity"] == alert.tags["severity"]
            is_hidden = other.fired_us is None and is_as_severe and suppresses(alert, other, True)
            if is_hidden or (other is alert and not alert.can_be_accepted):
                return str(other.values["message"])
        return None

    def _fire_unless_suppressed(self, state: SeriesState, key: str, time_us: int) -> None:
        alert = state.alerts[key]
        if self._is_suppressed(state, alert):
            return
        earlier = state.past.get(key, (0, 0))[0]
        alert.fired_us = _next_record_time(state, key, time_us, is_firing=True)
        # Consumers store alert ids, so what goes into this hash must never change.
        identity = [*(alert.tags[tag] for tag in ("host", "entity", "id")), key, alert.fired_us]
        digest = hashlib.blake2b(msgspec.json.encode(identity), digest_size=8)
        alert.values = {"alert_id": digest.hexdigest(), "state": FIRING} | alert.values
        if earlier:
            alert.values["earlier"] = earlier
        self._output.append(Record("alert", alert.fired_us, alert.tags, _current_values(alert)))

    def _is_suppressed(self, state: SeriesState, alert: Alert) -> bool:
        if not alert.unless and not alert.shared_within_us:
            return False
        return is_suppressed(alert, state, self.states.of(alert.tags["host"]))

    def _reconsider_suppressed(self, host: str, time_us: int, was_cleared: bool) -> None:
        """Decide what becomes of the alerts that a resolved alert was suppressing.

        One that ends by being quiet is left as it is, and fires only if its fault happens again.
        """
        for state in self.states.of(host):
            for key, alert in list(state.alerts.items()):
                if alert.fired_us is not None or self._is_suppressed(state, alert):
                    continue
                if alert.cause:
                    # A diagnosed state may be about to pass as well, so its `for` starts again.
                    del state.alerts[key]
                    state.rule_states.setdefault(alert.tags["rule"], RuleState()).since_us = time_us
                elif alert.until == "recovered":
                    alert.due_us = time_us + _SAMPLE_WAIT_US
                    self.schedule(key, alert)
                elif was_cleared:
                    del state.alerts[key]
                elif alert.until == "reset":
                    self._fire_unless_suppressed(state, key, time_us)


def note_relapse(alert: Alert) -> None:
    """Count one more return of the alert's condition, and say so in its message."""
    alert.relapses += 1
    message = str(alert.values["message"]).partition(_COMES_AND_GOES)[0]
    alert.values["message"] = f"{message}{_COMES_AND_GOES}{alert.relapses + 1} times so far)"


def _next_record_time(state: SeriesState, key: str, time_us: int, is_firing: bool) -> int:
    """Return a time for the alert's next record that is later than its last one, and note it.

    A database identifies a record by its tags and time. An alert can resolve and fire again in
    the same microsecond, and one record would then overwrite the other.
    """
    firings, last_us = state.past.get(key, (0, -1))
    time_us = max(time_us, last_us + 1)
    state.past[key] = (firings + 1 if is_firing else firings), time_us
    return time_us


def _current_values(alert: Alert) -> dict[str, Value]:
    if alert.count is None:
        return dict(alert.values)
    return alert.values | {"count": round(min(alert.count, 2**63 - 1))}


def _has_tried_a_reboot(state: SeriesState, alert: Alert) -> bool:
    """Return whether the node has just been rebooted for this very fault."""
    rebooted_us = state.rebooted_for.get(alert.tags["rule"])
    if rebooted_us is not None and alert.last_us - rebooted_us < _SOON_AFTER_A_REBOOT_US:
        return True
    return alert.tags["entity"] == "gpu" and state.reboot_did_not_help
