"""Works out how much memory and driver time the watches cost, for the agent's own metrics."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gpustream.records import Value
from gpustream.watch.engine import Engine

# This estimates the memory of one value in a sample: its slot in the dict, and its object.
_VALUE_BYTES = 64


@dataclass
class _Cost:
    """This adds up the cost of one field, of one watch's fields, or of all fields."""

    watchers: set[tuple[int, int]] = field(default_factory=set)
    interval: float = float("inf")
    cache_bytes: int = 0
    reads: set[tuple[int, str]] = field(default_factory=set)
    """This holds each engine's number and field. A read that watches share counts once."""


def parts(engines: Sequence[Engine]) -> Iterator[tuple[str, str, dict[str, Value | None]]]:
    """Yield the cost of each field, of each named watch and of all fields together.

    Each item is a role (`field`, `group` or `fields`), a name and the values of a sample.
    """
    costs: dict[tuple[str, str], _Cost] = defaultdict(_Cost)
    for number, engine in enumerate(engines):
        for subscriber, request in engine.wants():
            for name in request.fields:
                for key in (
                    ("fields", "all"),
                    ("group", request.name or "library"),
                    ("field", name),
                ):
                    cost = costs[key]
                    cost.watchers.add((id(subscriber), id(request)))
                    cost.interval = min(cost.interval, request.interval)
                    cost.cache_bytes += subscriber.kept() * _VALUE_BYTES // len(engines)
                    cost.reads.add((number, name))
    for (role, name), cost in costs.items():
        times = [
            engines[number].read_times.get(field_name, (0.0, 0.0))
            for number, field_name in cost.reads
        ]
        yield role, name, {
            "watchers": len(cost.watchers),
            "interval_seconds": cost.interval,
            "cache_bytes": cost.cache_bytes,
            "read_seconds": round(sum(total for total, _ in times), 9),
            "latest_read_seconds": round(sum(latest for _, latest in times), 9),
        }  # fmt: skip
