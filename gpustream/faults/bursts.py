"""Repeated events: keeping their identities apart, and folding a storm of them."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

from gpustream.records import Record

MOST_A_SECOND = 10
_MOST_KEYS = 10_000

_Key = tuple[str | None, ...]


def _key(event: Record) -> _Key:
    return tuple(map(event.tags.get, ("host", "entity", "id", "event", "code", "severity")))


class UniqueTimestamps:
    """Tags and time identify a record, and many logs have whole seconds or no time at all."""

    def __init__(self) -> None:
        self._spans: dict[_Key, tuple[int, int]] = {}

    def recent(self) -> list[Any]:
        """For `restore` in a later run, whose first lines may be of the same second."""
        return list(islice(reversed(self._spans.items()), 32))

    def restore(self, recent: list[Any]) -> None:
        self._spans = {tuple(key): (span[0], span[1]) for key, span in reversed(recent)}

    def apart(self, event: Record) -> Record:
        key, time_us = _key(event), event.time_us
        first_us, last_us = self._spans.pop(key, (0, -1))
        if first_us <= time_us <= last_us:
            event = Record(event.kind, last_us + 1, event.tags, event.values)
        else:
            first_us = time_us
        self._spans[key] = first_us, event.time_us
        if len(self._spans) > _MOST_KEYS:
            del self._spans[next(iter(self._spans))]
        return event


@dataclass
class _Second:
    begins_us: int
    due: float
    passed: int = 0
    last: Record | None = None
    count: int = 0

    def folded(self) -> list[Record]:
        last = self.last
        return [last.with_values(last.values | {"count": self.count})] if last else []


class BurstMerger:
    """Passes ten events a second per device and code at once, and the rest as one, later.

    Seconds are those of the events, so a backlog that is read at once is not a storm. `now` is a
    monotonic time, which ends a second that no later event does.
    """

    def __init__(self) -> None:
        self._seconds: dict[_Key, _Second] = {}
        self.spacing = UniqueTimestamps()

    def add(self, event: Record, now: float) -> list[Record]:
        event, key, output = self.spacing.apart(event), _key(event), []
        second = self._seconds.get(key)
        if second and abs(event.time_us - second.begins_us) >= 1_000_000:
            output, second = self._seconds.pop(key).folded(), None
        if second is None:
            second = self._seconds[key] = _Second(event.time_us, now + 1)
        if second.passed < MOST_A_SECOND:
            second.passed += 1
            return [*output, event]
        second.last = event
        second.count += int(event.values.get("count", 1))
        return output

    def due(self) -> float | None:
        """When `take` should next be called."""
        return next((second.due for second in self._seconds.values()), None)

    def take(self, now: float) -> list[Record]:
        ended = [key for key, second in self._seconds.items() if second.due <= now]
        return [event for key in ended for event in self._seconds.pop(key).folded()]

    def held(self) -> list[Record]:
        """What `take` has yet to give, as it stands."""
        return [event for second in self._seconds.values() for event in second.folded()]
