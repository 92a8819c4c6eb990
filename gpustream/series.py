"""Keeps a transform's state for each series, and the deadlines that belong to that state.

A series is one entity of one host, such as a GPU. State and deadlines are grouped by host, because
the hosts' clocks may differ.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import msgspec

from gpustream.records import Series

SNAPSHOT_VERSION = 1

State = TypeVar("State")
Key = TypeVar("Key")


class SeriesMap(Generic[State]):
    """This maps each series to its state. Indexing creates the state of a new series with `new`."""

    def __init__(self, state_type: Any, new: Callable[[], State]) -> None:
        self._type = state_type
        self._new = new
        self._hosts: dict[str, dict[tuple[str, str], State]] = defaultdict(dict)

    def __getitem__(self, series: Series) -> State:
        states, key = self._hosts[series[0]], series[1:]
        if (state := states.get(key)) is None:
            state = states[key] = self._new()
        return state

    def setdefault(self, series: Series, state: State) -> State:
        """Return the state of a series, which becomes `state` if the series has none."""
        return self._hosts[series[0]].setdefault(series[1:], state)

    def get(self, series: Series) -> State | None:
        """Return the state of a series, or None if it has none."""
        return self._hosts[series[0]].get(series[1:])

    def remove(self, series: Series) -> None:
        """Remove the state of a series, if it has any."""
        self._hosts[series[0]].pop(series[1:], None)

    def prune(self, host: str, is_unwanted: Callable[[State], bool]) -> None:
        """Remove each of a host's states for which `is_unwanted` is true."""
        states = self._hosts[host]
        for key in [key for key, state in states.items() if is_unwanted(state)]:
            del states[key]

    def forget(self, host: str) -> None:
        """Remove the states of all of a host's series."""
        self._hosts.pop(host, None)

    def of(self, host: str) -> list[State]:
        """Return the states of all of a host's series."""
        return list(self._hosts[host].values())

    def items(self) -> Iterator[tuple[Series, State]]:
        """Yield every series with its state."""
        for host, states in self._hosts.items():
            for key, state in states.items():
                yield (host, *key), state

    def snapshot(self, stored: Callable[[State], object] = lambda state: state) -> dict[str, Any]:
        """Return all the states as data that JSON can hold, each converted by `stored` first."""
        states = [(series, stored(state)) for series, state in self.items()]
        return {"v": SNAPSHOT_VERSION, "series": msgspec.to_builtins(states)}

    def snapshot_host(
        self, host: str, stored: Callable[[State], object] = lambda state: state
    ) -> dict[str, Any] | None:
        """Return one host's part of `snapshot` without copying it, or None if it has no series."""
        states = [((host, *key), stored(state)) for key, state in self._hosts.get(host, {}).items()]
        return {"v": SNAPSHOT_VERSION, "series": states} if states else None

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Load the states from a snapshot, or raise ValueError if it has another version."""
        if snapshot["v"] != SNAPSHOT_VERSION:
            raise ValueError(f"the state has version {snapshot['v']}, not {SNAPSHOT_VERSION}")
        for (host, entity, identity), state in snapshot["series"]:
            self._hosts[host][entity, identity] = msgspec.convert(state, self._type)


class Deadlines(Generic[Key]):
    """This keeps each host's deadlines in order of time, each with a key that says what is due.

    A single deadline cannot be cancelled, so whoever takes one must check that it still applies.
    """

    def __init__(self) -> None:
        self._heaps: dict[str, list[tuple[int, Key]]] = defaultdict(list)

    def add(self, host: str, time_us: int, key: Key) -> None:
        """Add a deadline for `key` at this time on the host's clock."""
        heapq.heappush(self._heaps[host], (time_us, key))

    def forget(self, host: str) -> None:
        """Remove all of a host's deadlines."""
        self._heaps.pop(host, None)

    def __contains__(self, host: str) -> bool:
        return bool(self._heaps.get(host))

    def take(self, host: str, time_us: int) -> Iterator[tuple[int, Key]]:
        """Remove and yield a host's deadlines up to `time_us`, earliest first.

        That includes any deadline that is added during the iteration.
        """
        heap = self._heaps[host]
        while heap and heap[0][0] <= time_us:
            yield heapq.heappop(heap)
