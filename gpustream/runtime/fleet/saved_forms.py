"""Defines the messages of the state topic. All the names here are stored, so none may change.

A message's key is the JSON array `[group, topic, partition, kind, sink, name]`. Its header
`generation` is that of the partition's owner, and its value is a JSON object with the version `v`.

| Kind | Name | Value |
|---|---|---|
| `position` | | `SavedPosition`: where the sink is in the partition |
| `host` | The host | `SavedHost`: its state and alerts, as of the sink's checkpoint |
| `note` | An alert's id, and the action | `Note`: what happened after that checkpoint |
| `departure`, `arrival` | The host, and a checksum | `SavedHost`: on its way out, or in |
| `removed` | | `SavedRemoval`: the pipeline no longer has the sink |
| `history` | The device, with no sink | `SavedHistory`: its past alerts |
"""

from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from gpustream.alerts.silences import Silence
from gpustream.records import Record
from gpustream.sources.kafka.clock import PartitionClock
from gpustream.sources.kafka.log_position import SavedLogPosition

VERSION = 1
POSITION, HOST, NOTE, HISTORY = "position", "host", "note", "history"
DEPARTURE, ARRIVAL, REMOVED = "departure", "arrival", "removed"

Offsets = dict[str, int]
"""This is the offset of the next message, in one partition of each topic."""


class Key(NamedTuple):
    """This names one entry of a partition's state."""

    kind: str
    sink: str
    name: str = ""


class Host(msgspec.Struct, omit_defaults=True):
    """This is what a task knows of one host, apart from its transforms' state and its alerts."""

    first_sent_us: int = 0
    sent_us: int = 0
    """The host's first and latest messages in this partition were sent at these times."""
    time_us: int = 0
    """This is the time of the host's latest record, by its own clock."""
    heard_us: int = 0
    """This is when that record came, by the partition's clock."""
    advanced_us: int = 0
    """While the host was silent, the transforms' time for it was advanced this far."""
    is_sampled: bool = False
    is_placed_by_hash: bool = False
    """The hash of its name chose its partition, so it moves when partitions are added."""
    misplaced_since_us: int = 0
    """At this time the hash was found to choose another partition. It is 0 while it does not."""
    is_settling: bool = False
    """The host has just changed partitions, so another one may yet send its state here."""
    has_raised: bool = False
    """This pipeline has raised an alert on the host."""
    ended: dict[str, bool] = {}
    """These alerts ended lately. True means by their own resolution, and not as a conclusion."""
    heartbeats: dict[str, list[int]] = {}
    """These are the times of the latest few heartbeats, by origin."""
    silent_after_us: dict[str, int] = {}
    """Each origin counts as silent from this time, unless another heartbeat has come."""


class SavedAlert(msgspec.Struct, omit_defaults=True):
    """This is a firing alert, with what `LoggedAlert` says of it."""

    alert: Record
    sinks: list[str] = []
    sink_of_rule: str = ""
    is_withheld: bool = False


class _Versioned(msgspec.Struct, tag_field="v", tag=VERSION):
    """This is the base class of the messages' values."""


class SavedHost(_Versioned):
    """This is one host's state."""

    offsets: Offsets
    """The state has all of the host's messages before these offsets in it, and no others."""
    host: Host
    transforms: dict[str, Any]
    alerts: list[SavedAlert]
    silences: list[Silence] = []
    resolutions: list[Record] = []
    """These are the host's latest resolved alerts. Only state on its way elsewhere has them."""


class SavedPosition(_Versioned):
    """This completes a checkpoint, so it is written after the hosts."""

    sink_type: str
    logs: dict[str, SavedLogPosition]
    clock: PartitionClock
    plugins: dict[str, Any]
    """This is the state of the transforms that cannot save theirs by host."""
    partition_count: int
    """Partitions below this number may have state, even if the topic now has fewer."""
    missed_alerts_at_us: int


class Note(_Versioned):
    """This is something that a sink's task must do once it has come to these offsets."""

    action: Literal["fire", "inject", "resolve"]
    """It must adopt a firing, run an event through the transforms, or send a resolution."""
    entry: SavedAlert
    offsets: Offsets

    @property
    def name(self) -> str:
        """This is the last part of the note's key."""
        return f"{self.entry.alert.values['alert_id']}/{self.action}"


class SavedRemoval(_Versioned):
    """This says since when a sink's state has been kept only in case the sink comes back."""

    since_us: int


class SavedHistory(_Versioned):
    """These are one device's past firings and resolutions."""

    records: msgspec.Raw


class Undecodable(ValueError):
    """A message is damaged, or of another version."""


_Saved = TypeVar("_Saved", bound=_Versioned)
encode = msgspec.json.Encoder().encode


def decode(data: bytes, form: type[_Saved]) -> _Saved:
    """Return a message's value. Raise `Undecodable` if that is impossible."""
    try:
        return msgspec.json.decode(data, type=form)
    except msgspec.MsgspecError as error:
        raise Undecodable(str(error)) from None
