"""What is watched and what that costs: by field, by group of fields, and in all."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gpustream.records import Value
from gpustream.watch.engine import Engine

# A number in a record's dict: its slot and its object.
_VALUE_BYTES = 64


@dataclass
class _Cost:
    watchers: set[tuple[int, int]] = field(default_factory=set)
    interval: float = float("inf")
    cache_bytes: int = 0
    reads: set[tuple[int, str]] = field(default_factory=set)
    """By engine and field. Watches share a read, so each counts once."""


def parts(engines: Sequence[Engine]) -> Iterator[tuple[str, str, dict[str, Value | None]]]:
    """Each with its role and its name."""
    costs: dict[tuple[str, str], _Cost] = defaultdict(_Cost)
    for number, engine in enumerate(engines):
        for subscriber, want in engine.wants():
            for name in want.fields:
                for key in (("fields", "all"), ("group", want.name or "library"), ("field", name)):
                    cost = costs[key]
                    cost.watchers.add((id(subscriber), id(want)))
                    cost.interval = min(cost.interval, want.interval)
                    cost.cache_bytes += subscriber.kept() * _VALUE_BYTES // len(engines)
                    cost.reads.add((number, name))
    for (role, name), cost in costs.items():
        times = [engines[number].read_times.get(own, (0.0, 0.0)) for number, own in cost.reads]
        yield role, name, {
            "watchers": len(cost.watchers),
            "interval_seconds": cost.interval,
            "cache_bytes": cost.cache_bytes,
            "read_seconds": round(sum(total for total, _ in times), 9),
            "latest_read_seconds": round(sum(latest for _, latest in times), 9),
        }  # fmt: skip
