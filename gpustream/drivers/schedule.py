"""When to poll. Times are nanoseconds on a monotonic clock, passed in.

All requests tick on grids from one origin, so they never drift and coincide wherever they can.
A request that shares a field of a GPU with a faster one gets no polls of its own: it takes the
faster one's poll that is nearest to its tick.
"""

from collections.abc import Iterable
from typing import NamedTuple


class PollRequest(NamedTuple):
    id: int
    gpus: tuple[int, ...]
    fields: tuple[str, ...]
    interval_ns: int

    def overlaps(self, other: "PollRequest") -> bool:
        return bool(set(self.gpus) & set(other.gpus) and set(self.fields) & set(other.fields))


def shortest_intervals(requests: Iterable[PollRequest]) -> dict[int, dict[str, float]]:
    """In seconds, by GPU and field."""
    intervals: dict[int, dict[str, float]] = {}
    for request in sorted(requests, key=lambda request: -request.interval_ns):
        for gpu in request.gpus:
            own = dict.fromkeys(("up", *request.fields), request.interval_ns / 1e9)
            intervals.setdefault(gpu, {}).update(own)
    return intervals


class Schedule:
    def __init__(self) -> None:
        self._origin: int | None = None
        self._requests: list[
            tuple[PollRequest, PollRequest | None]
        ] = []  # each with the one it follows
        self._ticks: dict[int, int] = {}  # absent until a request's first poll
        self.missed: dict[PollRequest, int] = {}
        """How many ticks `take` has skipped, until the caller clears it."""

    def replace(self, requests: Iterable[PollRequest]) -> None:
        """Requests with new ids are due at once; the others keep their pace."""
        ordered = sorted(requests, key=lambda request: (request.interval_ns, request.id))
        self._requests = [
            (request, next(filter(request.overlaps, ordered[:rank]), None))
            for rank, request in enumerate(ordered)
        ]
        self._ticks = {r.id: self._ticks[r.id] for r in ordered if r.id in self._ticks}
        if not self._ticks:
            self._origin = None

    def delay(self, now: int) -> float | None:
        """Seconds until something is due; None if nothing ever will be."""
        if len(self._ticks) < len(self._requests):
            return 0.0
        ticks = [self._ticks[request.id] for request, leader in self._requests if not leader]
        return max(0, min(ticks) - now) / 1e9 if ticks else None

    def take(self, now: int) -> dict[int, list[PollRequest]]:
        """What is due, by GPU. Ticks that were missed are skipped, not made up."""
        by_gpu: dict[int, list[PollRequest]] = {}
        taken = set()
        for request, leader in self._requests:
            interval, tick = request.interval_ns, self._ticks.get(request.id)
            if tick is None:
                tick = now + interval // 2  # so that the second poll is not on the first's heels
            elif not (
                leader.id in taken and tick <= now + leader.interval_ns // 2
                if leader
                else tick <= now
            ):
                continue
            elif now - tick >= interval:
                self.missed[request] = self.missed.get(request, 0) + (now - tick) // interval
            if self._origin is None:
                self._origin = now
            after = max(tick, now)
            self._ticks[request.id] = after + interval - (after - self._origin) % interval
            taken.add(request.id)
            for gpu in request.gpus:
                by_gpu.setdefault(gpu, []).append(request)
        return by_gpu
