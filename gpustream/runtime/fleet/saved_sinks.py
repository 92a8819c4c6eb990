"""Decides which checkpoint each sink of the pipeline carries on from, when a partition is loaded.

A sink has its own, unless it is new or has been renamed. The state of a sink that has left the
pipeline is kept for a day, so that one which was removed by mistake loses nothing.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from gpustream.node import now_us
from gpustream.runtime.fleet import saved_forms
from gpustream.runtime.fleet.saved_forms import (
    ARRIVAL,
    HISTORY,
    HOST,
    NOTE,
    POSITION,
    REMOVED,
    Key,
    Note,
    SavedHistory,
    SavedPosition,
    SavedRemoval,
)
from gpustream.runtime.fleet.saved_partition import SavedPartition
from gpustream.runtime.fleet.task_state import Snapshot

_KEPT_US = 86_400_000_000
_FORMS: dict[str, Any] = {NOTE: Note, HISTORY: SavedHistory, REMOVED: SavedRemoval}


class Start(NamedTuple):
    """This is where one sink starts."""

    snapshot: Snapshot
    is_new_sink: bool


def snapshots_in(saved: SavedPartition) -> dict[str, Snapshot]:
    """Return each sink's checkpoint. Raise ValueError if a position cannot be read."""
    snapshots = {
        key.sink: Snapshot(key.sink, saved_forms.decode(data, SavedPosition), {})
        for key, data in saved.of_kind(POSITION).items()
    }
    for key, data in saved.of_kind(HOST).items():
        if key.sink in snapshots:
            snapshots[key.sink].hosts[key.name] = data
    return snapshots


def how_far(snapshot: Snapshot) -> tuple[int, int]:
    """Return a key by which the checkpoint that is furthest ahead sorts last."""
    position = snapshot.position
    return position.clock.time_us, sum(log.offset or 0 for log in position.logs.values())


def choose_starts(
    saved: SavedPartition, snapshots: Mapping[str, Snapshot], sink_types: Mapping[str, str]
) -> dict[str, Start]:
    """Return where each sink of the pipeline starts, with the one that is furthest ahead first.

    A new name takes over from a sink of the same type that has just gone, whose notes it is given.
    Any other new sink starts where the furthest is.
    """
    present = [each for each in snapshots.values() if Key(REMOVED, each.sink) not in saved.entries]
    gone = [each for each in present if each.sink not in sink_types]
    furthest = max(present or snapshots.values(), key=how_far)
    starts = {}
    for sink, sink_type in sink_types.items():
        renamed = next((each for each in gone if each.position.sink_type == sink_type), None)
        if sink in snapshots:
            starts[sink] = Start(snapshots[sink], is_new_sink=False)
        elif renamed:
            gone.remove(renamed)
            _copy_pending(saved, renamed.sink, sink)
            starts[sink] = Start(renamed, is_new_sink=False)
        else:
            starts[sink] = Start(furthest, is_new_sink=True)
    in_order = sorted(starts, key=lambda sink: how_far(starts[sink].snapshot), reverse=True)
    return {sink: starts[sink] for sink in in_order}


def starts_after_reload(
    saved: SavedPartition, live: Mapping[str, Snapshot], sink_types: Mapping[str, str]
) -> dict[str, Start]:
    """Return where each sink starts after a reload, given the `live` tasks' snapshots.

    Only a sink that stays keeps its queue. One that is renamed or comes back therefore starts from
    its last safe checkpoint.
    """
    checkpoints = snapshots_in(saved)
    for snapshot in checkpoints.values():  # A topic may have been added since its sink left.
        for topic, log in next(iter(live.values())).position.logs.items():
            snapshot.position.logs.setdefault(topic, log)
    staying = {sink: live[sink] for sink in live if sink in sink_types}
    for key, data in saved.of_kind(ARRIVAL).items():
        if key.sink in sink_types and key.sink not in live:
            saved.new_arrivals[key] = data
    return choose_starts(saved, {**live, **checkpoints, **staying}, sink_types)


def check_readable(saved: SavedPartition) -> None:
    """Raise ValueError if any entry that a partition needs at its start cannot be decoded."""
    for key, data in saved.entries.items():
        if form := _FORMS.get(key.kind):
            saved_forms.decode(data, form)


def tidy_removed_sinks(saved: SavedPartition, sinks: Collection[str]) -> None:
    """Note which sinks have left the pipeline, and delete their state after a day."""
    for sink in {key.sink for key in saved.entries if key.sink}:
        marker = Key(REMOVED, sink)
        if sink in sinks:
            saved.delete(marker)
        elif marker not in saved.entries:
            saved.put(marker, saved_forms.encode(SavedRemoval(now_us())))
        elif now_us() - saved_forms.decode(saved.entries[marker], SavedRemoval).since_us > _KEPT_US:
            for key in [key for key in saved.entries if key.sink == sink]:
                saved.delete(key)


def _copy_pending(saved: SavedPartition, old_name: str, new_name: str) -> None:
    for key, data in list(saved.entries.items()):
        if key.sink == old_name and key.kind in (NOTE, ARRIVAL):
            saved.put(renamed := key._replace(sink=new_name), data)
            if key.kind == ARRIVAL:
                saved.new_arrivals[renamed] = data
