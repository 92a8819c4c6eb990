"""State per series, and deadlines on it. Both are grouped by host, whose clocks may differ."""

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
        return self._hosts[series[0]].setdefault(series[1:], state)

    def get(self, series: Series) -> State | None:
        return self._hosts[series[0]].get(series[1:])

    def remove(self, series: Series) -> None:
        self._hosts[series[0]].pop(series[1:], None)

    def prune(self, host: str, is_unwanted: Callable[[State], bool]) -> None:
        states = self._hosts[host]
        for key in [key for key, state in states.items() if is_unwanted(state)]:
            del states[key]

    def forget(self, host: str) -> None:
        self._hosts.pop(host, None)

    def of(self, host: str) -> list[State]:
        return list(self._hosts[host].values())

    def items(self) -> Iterator[tuple[Series, State]]:
        for host, states in self._hosts.items():
            for key, state in states.items():
                yield (host, *key), state

    def snapshot(self, stored: Callable[[State], object] = lambda state: state) -> dict[str, Any]:
        states = [(series, stored(state)) for series, state in self.items()]
        return {"v": SNAPSHOT_VERSION, "series": msgspec.to_builtins(states)}

    def restore(self, snapshot: dict[str, Any]) -> None:
        if snapshot["v"] != SNAPSHOT_VERSION:
            raise ValueError(f"the state has version {snapshot['v']}, not {SNAPSHOT_VERSION}")
        for (host, entity, identity), state in snapshot["series"]:
            self._hosts[host][entity, identity] = msgspec.convert(state, self._type)


class Deadlines(Generic[Key]):
    """Nothing is ever withdrawn: whoever takes a deadline checks that it still applies."""

    def __init__(self) -> None:
        self._heaps: dict[str, list[tuple[int, Key]]] = defaultdict(list)

    def add(self, host: str, time_us: int, key: Key) -> None:
        heapq.heappush(self._heaps[host], (time_us, key))

    def forget(self, host: str) -> None:
        self._heaps.pop(host, None)

    def __contains__(self, host: str) -> bool:
        return bool(self._heaps.get(host))

    def take(self, host: str, time_us: int) -> Iterator[tuple[int, Key]]:
        """Those at or before `time_us`, earliest first, including any added meanwhile."""
        heap = self._heaps[host]
        while heap and heap[0][0] <= time_us:
            yield heapq.heappop(heap)
