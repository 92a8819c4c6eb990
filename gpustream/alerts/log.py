"""The alerts that the agent has given out: those that are firing, and each device's past ones."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import anyio
import msgspec
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from gpustream.records import Record, Series, Value
from gpustream.storage.store import State

MOST_PER_DEVICE = 200
_MOST_IN_ALL = 4000
_MOST_UNREAD = 10_000
_HISTORY, _ROUTES = "history/", "alert_routes"

_decode = msgspec.json.Decoder(list[Record]).decode


class _Past(NamedTuple):
    """One device's records, as the very bytes that are stored, which takes the least memory."""

    length: int = 0
    data: bytes = b"[]"


@dataclass
class LoggedAlert:
    alert: Record
    origin: str = ""
    """This names the sink whose transforms raised the alert. It is empty if the pipeline's
    transforms did."""
    is_withheld: bool = False
    """Whether the pipeline's own transforms kept it from all the sinks."""
    sinks: set[str] = field(default_factory=set)
    """These sinks got the firing, so they must get the resolution."""


class AlertLog:
    def __init__(self) -> None:
        self.on_change: Callable[[Record, str], None] = lambda alert, sink: None
        self.changes: list[LoggedAlert] = []
        """The firings and resolutions of the commit in progress."""
        self._active: dict[Value, LoggedAlert] = {}
        self._own: set[Value] = set()
        self._history: OrderedDict[Series, _Past] = OrderedDict()
        self._length = 0
        self._changed: set[Series] = set()
        self._followers: set[MemoryObjectSendStream[Record]] = set()

    def note(self, records: list[Record], sink: str = "", is_withheld: bool = False) -> None:
        """A resolution is replaced in the list if its tags are not its firing's."""
        for place, record in enumerate(records):
            if record.kind != "alert" or (alert_id := record.values.get("alert_id")) is None:
                continue
            if (record.values.get("state") == "firing") == (alert_id in self._active):
                continue  # a sink's transforms pass on the pipeline's alerts too
            if sink and any(one.alert.values is record.values for one in self.changes):
                continue  # likewise, for one that has fired and ended in this very commit
            if (firing := self._active.pop(alert_id, None)) is None:
                self._active[alert_id] = LoggedAlert(record, sink, is_withheld)
                self.changes.append(self._active[alert_id])
            else:  # the job that the firing named may be long gone
                record = records[place] = msgspec.structs.replace(record, tags=firing.alert.tags)
                self.changes.append(replace(firing, alert=record))
            self._remember(record)
            self.on_change(record, sink)
            for follower in list(self._followers):
                try:
                    follower.send_nowait(record)
                except anyio.WouldBlock:
                    self._followers.remove(follower)
                    follower.close()

    def note_with_withheld(self, passed: list[Record], withheld: list[Record], sink: str) -> None:
        """Note the alerts that came out of some transforms, and those that a filter kept back."""
        if not withheld:
            self.note(passed, sink)
            return
        self.note([a for a in withheld if a.values.get("state") == "firing"], sink, True)
        self.note(passed, sink)
        self.note([a for a in withheld if a.values.get("state") != "firing"], sink, True)

    def note_sent(self, sink: str, records: list[Record]) -> None:
        """Note which firing alerts a sink is being given."""
        for alert in (one for one in records if one.kind == "alert"):
            if entry := self._active.get(alert.values.get("alert_id", "")):
                entry.sinks.add(sink)

    def missing_resolutions(self, sink: str, records: list[Record]) -> list[Record]:
        """Return this commit's resolutions that the sink needs and that are not in `records`.

        A filter or `min_severity` can have changed since the firing, which the sink would then
        show for good.
        """
        ids = {one.values.get("alert_id") for one in records if one.kind == "alert"}
        needed = (entry.alert for entry in self.changes if sink in entry.sinks)
        return [alert for alert in needed if alert.values["alert_id"] not in ids]

    def active(self, current: Iterable[Record] = ()) -> list[Record]:
        """`current` has the counts and values of now, as the transforms hold them."""
        now = {alert.values["alert_id"]: alert.values for alert in current}
        return [
            entry.alert.with_values(entry.alert.values | now.get(alert_id, {}))
            for alert_id, entry in self._active.items()
        ]

    def active_for(self, sink: str) -> list[Record]:
        """Return the firing alerts that have come as far as this sink."""
        entries = self._active.values()
        return [one.alert for one in entries if one.origin in ("", sink) and not one.is_withheld]

    def inherit(self, alert: Record, is_own: bool, sink: str, is_withheld: bool) -> None:
        """Another copy has given it out."""
        self._active[alert.values["alert_id"]] = LoggedAlert(alert, sink, is_withheld)
        if is_own:
            self._own.add(alert.values["alert_id"])

    def forget(self, alert_ids: Iterable[Value]) -> None:
        for alert_id in alert_ids:
            self._active.pop(alert_id, None)
            self._own.discard(alert_id)

    def adopt(self, current: list[Record]) -> None:
        """These are the agent's own, as they stand, and so must be resolved if their rules go."""
        self._own = {alert.values["alert_id"] for alert in current}
        for alert in self.active(current):
            self._active[alert.values["alert_id"]].alert = alert

    def move(self, alerts: list[Record], origin: str) -> None:
        """Note whose transforms have these alerts now, as a sink may have been renamed."""
        for alert in alerts:
            if entry := self._active.get(alert.values["alert_id"]):
                entry.origin = origin

    def orphans(self, current: list[Record]) -> list[Record]:
        gone = self._own.difference(alert.values["alert_id"] for alert in current)
        self._own -= gone
        return [entry.alert for alert_id, entry in self._active.items() if alert_id in gone]

    def entry(self, alert: Record) -> LoggedAlert | None:
        return self._active.get(alert.values["alert_id"])

    def history(self) -> list[Record]:
        records = (record for past in self._history.values() for record in _decode(past.data))
        return sorted(records, key=lambda record: record.time_us)

    @contextlib.contextmanager
    def follow(self) -> Iterator[MemoryObjectReceiveStream[Record]]:
        """Each firing and resolution from now on. It ends if its reader falls far behind."""
        send, receive = anyio.create_memory_object_stream[Record](_MOST_UNREAD)
        self._followers.add(send)
        with send, receive:
            try:
                yield receive
            finally:
                self._followers.discard(send)

    def state(self, current: list[Record]) -> State:
        """Only the alerts in `current` are the agent's to resolve after a restart."""
        own = {alert.values["alert_id"] for alert in current}
        alerts = (alert for alert in self.active(current) if alert.values["alert_id"] in own)
        state: State = {"alerts": [(self._active[a.values["alert_id"]].origin, a) for a in alerts]}
        entries = ((key, entry) for key, entry in self._active.items() if key in own)
        state[_ROUTES] = [(key, one.is_withheld, sorted(one.sinks)) for key, one in entries] or None
        while self._changed:
            past = self._history.get(series := self._changed.pop())
            state[_HISTORY + "/".join(series)] = past and past.data
        return state

    def restore(self, state: State) -> None:
        saved: Any = state.get("alerts", ())
        for sink, alert in msgspec.convert(saved, list[tuple[str, Record]]):
            self._active[alert.values["alert_id"]] = LoggedAlert(alert, sink)
            self._own.add(alert.values["alert_id"])
        for alert_id, is_withheld, sinks in state.get(_ROUTES, ()):
            if entry := self._active.get(alert_id):
                entry.is_withheld, entry.sinks = is_withheld, set(sinks)
        for key, saved in state.items():
            if key.startswith(_HISTORY) and (records := msgspec.convert(saved, list[Record])):
                self._keep(series := records[0].series, records + self._past(series))

    def _remember(self, record: Record) -> None:
        own = [*self._past(record.series), record]
        if len(own) > MOST_PER_DEVICE:
            # A warning that comes and goes must not push out the one time that it mattered.
            older = own[: -MOST_PER_DEVICE // 2]
            victim = next((r for r in older if r.tags.get("severity") != "critical"), own[0])
            own = [r for r in own if r.values["alert_id"] != victim.values["alert_id"]]
        self._keep(record.series, own)

    def _past(self, series: Series) -> list[Record]:
        return _decode(self._history.get(series, _Past()).data)

    def _keep(self, series: Series, records: list[Record]) -> None:
        self._length += len(records) - self._history.pop(series, _Past()).length
        self._history[series] = _Past(len(records), msgspec.json.encode(records))
        self._changed.add(series)
        while self._length > _MOST_IN_ALL:
            series, past = self._history.popitem(last=False)
            self._length -= past.length
            self._changed.add(series)
