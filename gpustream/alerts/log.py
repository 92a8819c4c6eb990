"""Keeps track of the alerts that have left the transforms: those firing now, and past ones.

The rule engines know only their own alerts. The log sees every alert on its way to the sinks,
including those of plugins, of the agent itself, and of other agents behind Kafka. It serves
`gpustream alerts`, and it makes sure that a sink which got a firing also gets its resolution. It
also follows the silences in the stream, and so knows which alerts the pagers are not to get.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from gpustream import events
from gpustream.alerts.followers import Followers
from gpustream.alerts.history import AlertHistory
from gpustream.alerts.runbooks import DEFAULT_GUIDE, with_runbook
from gpustream.alerts.silences import Silence, Silences
from gpustream.records import Record, Value, is_firing

# These are keys of the saved state.
_FIRING_KEY, _ROUTES_KEY, _SILENCES_KEY = "alerts", "alert_routes", "silences"


@dataclass
class LoggedAlert:
    """This is an alert's record, with where it came from and where it has gone."""

    alert: Record
    sink_of_rule: str = ""
    """This names the sink whose transforms raised the alert. It is empty if the pipeline's
    transforms did."""
    is_withheld: bool = False
    """This is true if a filter kept the alert from every sink. It is still listed as firing."""
    sinks: set[str] = field(default_factory=set)
    """These sinks got the firing, so they must get the resolution."""
    is_silenced: bool = False
    """While this is true, the alert goes to no pager that has not had it already."""


class AlertLog:
    """This lists the alerts that are firing, by their `alert_id`."""

    def __init__(self, origin: str = "", history: AlertHistory | None = None) -> None:
        """Each alert that this pipeline raises is given `origin` as a value, unless it is empty."""
        self.origin, self.history = origin, history
        self.context_of: Callable[[Record], dict[str, Value]] = lambda alert: {}
        """This gives more values for the firing of one of this pipeline's own alerts."""
        self.on_call_guide = DEFAULT_GUIDE
        self.relayed_ids: set[Value] = set()
        """These alerts of the commit in progress came from another agent, so they get no origin."""
        self.changes: list[LoggedAlert] = []
        """These are the firings and resolutions of the commit in progress."""
        self.silences = Silences()
        self.unsilenced: list[LoggedAlert] = []
        """These alerts have outlasted their silences. The caller takes them, and pages for them."""
        self._firing: dict[Value, LoggedAlert] = {}
        self._own_ids: set[Value] = set()
        """This agent must resolve these alerts if their rules are removed."""
        self._listeners: list[Callable[[Record, str], None]] = []
        self.followers = Followers()

    def add_listener(self, listener: Callable[[Record, str], None]) -> None:
        """Call `listener` with each firing or resolution, and the sink whose transforms made it."""
        self._listeners.append(listener)

    def note(self, passed: list[Record], withheld: list[Record], sink: str = "") -> list[Record]:
        """Note the alerts that came out of some transforms, and those that a filter kept back.

        Return `passed`, with each resolution given the tags of its firing. `sink` is the sink that
        the transforms belong to, if they are not the pipeline's own.
        """
        # An alert can fire and resolve in one batch with only one of the two withheld, so all
        # firings are noted before the withheld resolutions.
        for alert in filter(is_firing, withheld):
            self._note_alert(alert, sink, is_withheld=True)
        corrected = [
            record if record.kind == "sample" else self._note_record(record, sink)
            for record in passed
        ]
        for alert in withheld:
            if not is_firing(alert):
                self._note_alert(alert, sink, is_withheld=True)
        return corrected

    def set_silences(self, host: str, silences: Iterable[Silence]) -> None:
        """Make these the silences of a host, and note which of its alerts are covered now."""
        self.silences.replace(host, silences)
        for entry in self._firing.values():
            if entry.alert.tags["host"] == host:
                was_silenced = entry.is_silenced
                entry.is_silenced = bool(self.silences.covering(entry.alert))
                if was_silenced and not entry.is_silenced:
                    self.unsilenced.append(entry)

    def take_unsilenced(self) -> list[LoggedAlert]:
        """Return the alerts whose silences have ended since the last call, if they still fire."""
        entries, self.unsilenced = self.unsilenced, []
        return [each for each in entries if self.entry(each.alert) and not each.is_silenced]

    def without_silenced(self, sink: str, records: list[Record]) -> list[Record]:
        """Return the records without the alerts that a silence keeps from this pager."""
        changed = {entry.alert.values["alert_id"]: entry for entry in self.changes}

        def is_withheld(alert: Record) -> bool:
            entry = self.entry(alert) or changed.get(alert.values.get("alert_id", ""))
            return bool(entry and entry.is_silenced and sink not in entry.sinks)

        return [each for each in records if each.kind != "alert" or not is_withheld(each)]

    def note_sent(self, sink: str, records: list[Record]) -> None:
        """Note which firing alerts a sink is being given."""
        for record in records:
            is_alert = record.kind == "alert"
            if is_alert and (entry := self._firing.get(record.values.get("alert_id", ""))):
                entry.sinks.add(sink)

    def missing_resolutions(self, sink: str, records: list[Record]) -> list[Record]:
        """Return this commit's resolutions that the sink needs and that are not in `records`.

        A filter or `min_severity` can have changed since the firing, which the sink would then
        show for good.
        """
        ids = {record.values.get("alert_id") for record in records if record.kind == "alert"}
        needed = (entry.alert for entry in self.changes if sink in entry.sinks)
        return [alert for alert in needed if alert.values["alert_id"] not in ids]

    def firing(self, current: Iterable[Record] = ()) -> list[Record]:
        """Return every firing alert. Those in `current` get their present counts and values."""
        latest = {alert.values["alert_id"]: alert.values for alert in current}
        return [
            entry.alert.with_values(entry.alert.values | latest.get(alert_id, {}))
            for alert_id, entry in self._firing.items()
        ]

    def firing_for(self, sink: str) -> list[Record]:
        """Return the firing alerts that have come as far as this sink."""
        return [
            entry.alert
            for entry in self._firing.values()
            if entry.sink_of_rule in ("", sink) and not entry.is_withheld
        ]

    def entries(self, current: Iterable[Record] = ()) -> list[LoggedAlert]:
        """Return what is known of each alert that `firing` returns."""
        return [
            replace(self._firing[alert.values["alert_id"]], alert=alert)
            for alert in self.firing(current)
        ]

    def entry_of(self, alert_id: Value) -> LoggedAlert | None:
        """Return what is known of the alert with this id, if it is firing."""
        return self._firing.get(alert_id)

    def entry(self, alert: Record) -> LoggedAlert | None:
        """Return what is known of this alert, if it is firing."""
        return self._firing.get(alert.values.get("alert_id", ""))

    def inherit(self, entry: LoggedAlert) -> None:
        """List an alert that fired before this log existed, without announcing it."""
        entry.is_silenced = bool(self.silences.covering(entry.alert))
        self._firing[entry.alert.values["alert_id"]] = entry

    def forget(self, alert_ids: Iterable[Value]) -> None:
        """Stop listing these alerts, without resolving them."""
        for alert_id in alert_ids:
            self._firing.pop(alert_id, None)
            self._own_ids.discard(alert_id)

    def note_own_alerts(self, current: list[Record]) -> None:
        """Note, before a reload, which alerts this agent has raised, and their present values."""
        self._own_ids = {alert.values["alert_id"] for alert in current}
        for alert in self.firing(current):
            self._firing[alert.values["alert_id"]].alert = alert

    def note_sink_of_rules(self, alerts: list[Record], sink: str) -> None:
        """Note which sink's transforms hold these alerts now, as the sink may have been renamed."""
        for alert in alerts:
            if entry := self.entry(alert):
                entry.sink_of_rule = sink

    def take_orphans(self, current: list[Record]) -> list[Record]:
        """Return this agent's firing alerts that no rule holds any more, for the caller to resolve.

        `current` are the alerts that the rules do hold.
        """
        gone = self._own_ids.difference(alert.values["alert_id"] for alert in current)
        self._own_ids -= gone
        return [entry.alert for alert_id, entry in self._firing.items() if alert_id in gone]

    def state(self, current: list[Record]) -> dict[str, Any]:
        """Return what to save: the history, and the firing alerts that are in `current`.

        Those are the ones that this agent has raised, and so must resolve after a restart.
        """
        own_ids = {alert.values["alert_id"] for alert in current}
        alerts, routes = [], []
        for alert in self.firing(current):
            if (alert_id := alert.values["alert_id"]) in own_ids:
                entry = self._firing[alert_id]
                alerts.append((entry.sink_of_rule, alert))
                routes.append((alert_id, entry.is_withheld, sorted(entry.sinks)))
        history = self.history.take_changes() if self.history else {}
        state = {_FIRING_KEY: alerts, _ROUTES_KEY: routes or None}
        return state | {_SILENCES_KEY: list(self.silences) or None} | history

    def restore(self, saved: dict[str, Any]) -> None:
        """Carry on from what `state` returned in an earlier run."""
        for silence in msgspec.convert(saved.get(_SILENCES_KEY, ()), list[Silence]):
            self.silences.add(silence)
        for sink, alert in msgspec.convert(saved.get(_FIRING_KEY, ()), list[tuple[str, Record]]):
            self.inherit(LoggedAlert(self._with_origin(alert), sink))
            self._own_ids.add(alert.values["alert_id"])
        for alert_id, is_withheld, sinks in saved.get(_ROUTES_KEY, ()):
            if entry := self._firing.get(alert_id):
                entry.is_withheld, entry.sinks = is_withheld, set(sinks)
        if self.history:
            self.history.restore(saved)

    def _note_record(self, record: Record, sink: str) -> Record:
        """Note a record that is not a sample, and return the record to pass on in its place."""
        if record.kind == "alert":
            return self._note_alert(record, sink, is_withheld=False)
        if record.tags.get("event") in (events.SILENCE, events.SILENCE_END) and not sink:
            self.set_silences(record.tags["host"], self.silences.after_event(record))
        return record

    def _note_alert(self, record: Record, sink: str, is_withheld: bool) -> Record:
        """Note one firing or resolution, and return the record to pass on in its place."""
        if (alert_id := record.values.get("alert_id")) is None:
            return record
        # A sink's transforms pass on the pipeline's alerts too, which have been noted already. The
        # second test catches one that has both fired and resolved in this commit.
        if is_firing(record) == (alert_id in self._firing):
            return record
        if sink and any(change.alert.values is record.values for change in self.changes):
            return record
        if alert_id not in self.relayed_ids:
            record = with_runbook(self._with_origin(record), self.on_call_guide)
            if is_firing(record) and (context := self.context_of(record)):
                record = record.with_values(record.values | context | record.values)
        if (firing := self._firing.pop(alert_id, None)) is None:
            self.inherit(LoggedAlert(record, sink, is_withheld))
            self.changes.append(self._firing[alert_id])
        else:
            # Pagers match the two by their tags, and the job that the firing named may be gone.
            record = msgspec.structs.replace(record, tags=firing.alert.tags)
            self.changes.append(replace(firing, alert=record))
        if self.history:
            self.history.add(record)
        for listener in self._listeners:
            listener(record, sink)
        self.followers.tell(record)
        return record

    def _with_origin(self, alert: Record) -> Record:
        return alert.with_values(alert.values | {"origin": self.origin}) if self.origin else alert
