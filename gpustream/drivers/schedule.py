"""Decides when each poll is due. The caller passes the time in, as monotonic nanoseconds.

Each request is due at whole multiples of its interval from one shared origin. So requests never
drift, and they coincide wherever they can. A request that shares a field of a GPU with a faster
request, its *leader*, gets no polls of its own. It shares the leader's poll that is nearest to its
own tick.
"""

from collections.abc import Iterable
from typing import NamedTuple


class PollRequest(NamedTuple):
    """This asks for some fields of some GPUs to be read at a fixed interval."""

    id: int
    gpus: tuple[int, ...]
    fields: tuple[str, ...]
    interval_ns: int

    def overlaps(self, other: "PollRequest") -> bool:
        """Return whether both requests read the same field of the same GPU."""
        return bool(set(self.gpus) & set(other.gpus) and set(self.fields) & set(other.fields))


def shortest_intervals(requests: Iterable[PollRequest]) -> dict[int, dict[str, float]]:
    """Return the shortest interval at which each field is polled, in seconds, by GPU and field."""
    intervals: dict[int, dict[str, float]] = {}
    for request in sorted(requests, key=lambda request: -request.interval_ns):
        for gpu in request.gpus:
            seconds = dict.fromkeys(("up", *request.fields), request.interval_ns / 1e9)
            intervals.setdefault(gpu, {}).update(seconds)
    return intervals


class Schedule:
    """A schedule holds the time of each request's next tick."""

    def __init__(self) -> None:
        self._origin: int | None = None
        self._requests: list[tuple[PollRequest, PollRequest | None]] = []
        """Each request is paired with its leader, if it has one. The fastest comes first."""
        self._ticks: dict[int, int] = {}
        """This maps a request's id to its next tick, once the request has had its first poll."""
        self.missed: dict[PollRequest, int] = {}
        """This counts the ticks of each request that `take` has skipped, until the caller clears
        it."""

    def replace(self, requests: Iterable[PollRequest]) -> None:
        """Replace the requests. Those with new ids are due at once, and others keep their ticks."""
        ordered = sorted(requests, key=lambda request: (request.interval_ns, request.id))
        self._requests = [
            (request, next(filter(request.overlaps, ordered[:rank]), None))
            for rank, request in enumerate(ordered)
        ]
        self._ticks = {r.id: self._ticks[r.id] for r in ordered if r.id in self._ticks}
        if not self._ticks:
            self._origin = None

    def delay(self, now: int) -> float | None:
        """Return the seconds until a poll is due, or None if there are no requests."""
        if len(self._ticks) < len(self._requests):
            return 0.0
        ticks = [self._ticks[request.id] for request, leader in self._requests if not leader]
        return max(0, min(ticks) - now) / 1e9 if ticks else None

    def take(self, now: int) -> dict[int, list[PollRequest]]:
        """Return the requests that are due, by GPU, and move them on to their next ticks.

        Ticks that have been missed are skipped and counted. They are not made up for.
        """
        by_gpu: dict[int, list[PollRequest]] = {}
        taken = set()
        for request, leader in self._requests:
            interval, tick = request.interval_ns, self._ticks.get(request.id)
            if tick is None:
                # This keeps the second poll at least half an interval after the first.
                tick = now + interval // 2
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
