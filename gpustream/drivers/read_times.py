"""How long each field has taken to read. Fields that share a call share its time."""

from collections import defaultdict, deque
from collections.abc import Sequence

from gpustream.drivers.wire import ReadTimes

_Calls = Sequence[tuple[tuple[str, ...], int]]


class ReadTimer:
    """A poll only hands in its calls, from any thread. They are added up when asked for."""

    def __init__(self) -> None:
        self._polls: deque[tuple[int, _Calls]] = deque()

    def note(self, gpu: int, calls: _Calls) -> None:
        self._polls.append((gpu, calls))

    def take(self) -> ReadTimes:
        """Of the fields that have been read since the last call."""
        spans: dict[tuple[str, ...], list[int]] = defaultdict(list)
        latest: dict[int, dict[tuple[str, ...], int]] = defaultdict(dict)
        while self._polls:
            gpu, calls = self._polls.popleft()
            latest[gpu].update(calls)
            for fields, nanoseconds in calls:
                spans[fields].append(nanoseconds)
        times: ReadTimes = {}
        for fields, own in spans.items():
            total = sum(own) / len(fields) / 1e9
            last = sum(calls.get(fields, 0) for calls in latest.values()) / len(fields) / 1e9
            for name in fields:
                before = times.get(name, (0.0, 0.0))
                times[name] = before[0] + total, before[1] + last
        return times
