"""Measures how long each field takes to read. Fields that share a call split its time evenly."""

from collections import defaultdict, deque
from collections.abc import Sequence

from gpustream.drivers.wire import ReadTimes

_Calls = Sequence[tuple[tuple[str, ...], int]]


class ReadTimer:
    """This collects the timings of polls, and adds them up only when asked, to keep polls cheap."""

    def __init__(self) -> None:
        self._polls: deque[tuple[int, _Calls]] = deque()

    def note(self, gpu: int, calls: _Calls) -> None:
        """Store the timings of one poll's calls. This may be called from any thread."""
        self._polls.append((gpu, calls))

    def take(self) -> ReadTimes:
        """Return the read times of the fields that have been read since the last call."""
        spans: dict[tuple[str, ...], list[int]] = defaultdict(list)
        latest: dict[int, dict[tuple[str, ...], int]] = defaultdict(dict)
        while self._polls:
            gpu, calls = self._polls.popleft()
            latest[gpu].update(calls)
            for fields, nanoseconds in calls:
                spans[fields].append(nanoseconds)
        times: ReadTimes = {}
        for fields, durations in spans.items():
            total = sum(durations) / len(fields) / 1e9
            last = sum(calls.get(fields, 0) for calls in latest.values()) / len(fields) / 1e9
            for name in fields:
                before = times.get(name, (0.0, 0.0))
                times[name] = before[0] + total, before[1] + last
        return times
