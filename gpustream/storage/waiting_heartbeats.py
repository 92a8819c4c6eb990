"""Holds the heartbeats that wait for one sink, each in its place among the queue's alerts.

A heartbeat says which alerts were firing when it was queued. So it must reach the sink after every
earlier alert, and before every later one, which its readers would otherwise take to be over. Its
place is the sequence number that the next alert will get.

Only the latest heartbeat of each host and origin is worth sending. An older one is removed, and
none is saved or counted among the queue's records, since the next one makes up for its loss.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from gpustream.records import Record

_Sender = tuple[str, str]


class _Waiting(NamedTuple):
    heartbeat: Record
    place: int
    commit: int


class WaitingHeartbeats:
    """This keeps at most one heartbeat for each host and origin, in the order of their arrival."""

    def __init__(self) -> None:
        self._waiting: dict[_Sender, _Waiting] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    @property
    def first_place(self) -> float:
        """An alert with this sequence number or a higher one must wait for a heartbeat."""
        return next((waiting.place for waiting in self._waiting.values()), math.inf)

    @property
    def oldest_commit(self) -> float:
        """This is the commit that queued the first heartbeat, or infinity if none is waiting."""
        return next((waiting.commit for waiting in self._waiting.values()), math.inf)

    def add(self, heartbeat: Record, place: int, commit: int) -> None:
        """Put a heartbeat at the end, and remove any earlier one from the same sender."""
        self._waiting.pop(sender := _sender_of(heartbeat), None)
        self._waiting[sender] = _Waiting(heartbeat, place, commit)

    def before(self, place: float, most_records: int, most_bytes: int) -> list[Record]:
        """Return a batch of the heartbeats that come before the alert with this sequence number."""
        batch: list[Record] = []
        for waiting in self._waiting.values():
            most_bytes -= len(waiting.heartbeat.extra)
            if waiting.place > place or len(batch) >= most_records or (batch and most_bytes < 0):
                break
            batch.append(waiting.heartbeat)
        return batch

    def remove(self, heartbeats: list[Record]) -> None:
        """Remove these heartbeats, except any that a newer one has replaced meanwhile."""
        for heartbeat in heartbeats:
            waiting = self._waiting.get(sender := _sender_of(heartbeat))
            if waiting and waiting.heartbeat is heartbeat:
                del self._waiting[sender]

    def withdraw(self, hosts: Collection[str]) -> None:
        """Remove the heartbeats of these hosts."""
        self._waiting = {key: each for key, each in self._waiting.items() if key[0] not in hosts}


def _sender_of(heartbeat: Record) -> _Sender:
    return heartbeat.tags["host"], heartbeat.tags.get("origin", "")
