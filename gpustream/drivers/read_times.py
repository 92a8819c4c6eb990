"""How long each field has taken to read. Fields that share a call share its time."""

import threading

from gpustream.drivers.protocol import Readout
from gpustream.drivers.wire import ReadTimes


class ReadTimer:
    """Sums by call, which is all that a poll pays for; fields are worked out when asked for."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: dict[tuple[str, ...], int] = {}
        self._latest: dict[int, dict[tuple[str, ...], int]] = {}

    def note(self, gpu: int, readout: Readout) -> None:
        with self._lock:
            totals, latest = self._totals, self._latest.setdefault(gpu, {})
            for fields, nanoseconds in readout.calls:
                totals[fields] = totals.get(fields, 0) + nanoseconds
                latest[fields] = nanoseconds

    def take(self) -> ReadTimes:
        """Of the fields that have been read since the last call."""
        with self._lock:
            totals, latest, self._totals, self._latest = self._totals, self._latest, {}, {}
        times: dict[str, list[float]] = {}
        for fields, nanoseconds in totals.items():
            last = sum(calls.get(fields, 0) for calls in latest.values())
            for name in fields:
                own = times.setdefault(name, [0.0, 0.0])
                own[0] += nanoseconds / len(fields) / 1e9
                own[1] += last / len(fields) / 1e9
        return {name: (total, last) for name, (total, last) in times.items()}
