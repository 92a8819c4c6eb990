"""Buffers a host engine's values until their device is polled, and joins them into samples.

The host engine stores each field as a series of its own. The values that it has read in one *pass*
over an entity's fields become one sample.
"""

import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator

from gpustream.drivers.dcgm.bindings import DcgmValue, EntityId
from gpustream.drivers.dcgm.field_map import LINK_COUNTERS, DcgmConversion
from gpustream.drivers.dcgm.topology import DcgmEntity
from gpustream.drivers.protocol import Part, Parts, Status, Values, link_tags

_MOST_WAITING = 256
# The host engine stamps each field as it reads it. Values this close together make one sample.
_PASS_US = 50_000
TEMPERATURE = 150
_VITAL = (TEMPERATURE, 155, 203)
_ENERGY = 156
_TEMPERATURES = (140, 150, 158, 858)
_RETIRED = ("retired_pages_correctable", "retired_pages_uncorrectable")

_Key = tuple[EntityId, int]


class DcgmValueBuffer:
    """This holds the fetched values that are not yet in a sample, and each field's last value."""

    def __init__(self) -> None:
        self._waiting: dict[_Key, deque[DcgmValue]] = defaultdict(
            lambda: deque(maxlen=_MOST_WAITING)
        )
        self._last: dict[_Key, DcgmValue] = {}
        self._has_worked: set[_Key] = set()
        self._heartbeats: dict[EntityId, int] = {}
        """This is the time of each GPU's newest temperature, until a sample has shown it to be
        up."""
        self._heard_at: dict[EntityId, float] = {}
        """This is when each GPU last gave a vital field, or when the wait for the first one
        began."""
        self._stalled: set[EntityId] = set()
        self._link_counts: dict[tuple[EntityId, str], dict[int, int]] = defaultdict(dict)
        """This is each link's last count, which stays in the total while the link is down."""
        self._last_sample_us: dict[tuple[EntityId, int | None], int] = {}

    def add(self, values: Iterable[DcgmValue]) -> None:
        """Buffer the values that are new, and note which entities have shown a sign of life."""
        now = time.monotonic()
        for value in values:
            key = value.entity, value.field
            # This is how DCGM says that a series has nothing new.
            if value.value is Status.WAITING:
                continue
            # A board that lacks the sensor gives 0.
            if value.field in _TEMPERATURES and value.value == 0:
                value = value._replace(value=Status.UNSUPPORTED)
            last = self._last.get(key)
            # Times are compared for equality and not for order. Otherwise a clock that was set back
            # would silence the field.
            if last and value.time_us and value.time_us == last.time_us:
                continue
            self._last[key] = value
            if value.field in _VITAL:
                self._heard_at[value.entity] = now
                self._stalled.discard(value.entity)
            if not isinstance(value.value, Status):
                self._has_worked.add(key)
                self._waiting[key].append(value)
                if value.field == TEMPERATURE:
                    self._heartbeats[value.entity] = value.time_us

    def keep_only(self, keys: Collection[_Key]) -> None:
        """Forget what is no longer watched. `keys` has each entity and field that still is."""
        self._heard_at.clear()
        for (entity, _), counts in self._link_counts.items():
            for field in [field for field in counts if (entity, field) not in keys]:
                del counts[field]
        for key in self._last.keys() - keys:
            del self._last[key]
            self._waiting.pop(key, None)
            self._has_worked.discard(key)

    def forget(self, entity: EntityId, field: int | None = None) -> None:
        """Drop an entity's buffered values of one field, or of all its fields."""
        for key in [key for key in self._waiting if key[0] == entity and field in (None, key[1])]:
            del self._waiting[key]

    def reading_problem(self, entity: EntityId, interval: float) -> str | None:
        """Return how the host engine is failing to read this GPU, or None if it is not failing.

        The text fits between "the host engine" and the name of the GPU.
        """
        keys = [key for field in _VITAL if (key := (entity, field)) in self._last]
        values = {self._last[key].value for key in keys}
        if values and all(isinstance(value, Status) for value in values):
            has_failed = Status.FAILED in values or self._has_worked.intersection(keys)
            return "gives only blanks for" if has_failed else None
        now = time.monotonic()
        if now - self._heard_at.setdefault(entity, now) > 3 * interval + 10:
            self._stalled.add(entity)
        return "has stopped reading" if entity in self._stalled else None

    def take(
        self, member: DcgmEntity, conversions: list[tuple[int, DcgmConversion]], found: Parts
    ) -> None:
        """Move an entity's buffered values of these fields into `found`, as samples."""
        entity = member.entity
        by_field = defaultdict(set)
        has_values = False
        for field, conversion in conversions:
            by_field[field].add(conversion)
            if last := self._last.get((entity, field)):
                status = last.value if isinstance(last.value, Status) else None
                has_values |= (
                    status is None and conversion.link is None and not conversion.is_addend
                )
                if status is None and conversion.is_addend:
                    self._link_counts[entity, conversion.name][field] = conversion.convert(
                        last.value
                    )
                if status is None or conversion.name not in found.statuses:
                    found.statuses[conversion.name] = status
        if _RETIRED[0] in found.statuses:
            found.statuses["retired_pages"] = found.statuses[_RETIRED[0]]
        if (heartbeat_us := self._heartbeats.pop(entity, 0)) and not has_values:
            # No watched field has a value, so an empty sample shows that the GPU is up.
            found.parts.append(Part({}, {}, heartbeat_us))
        waiting = (value for field in by_field for value in self._waiting.pop((entity, field), ()))
        for pass_values in _passes(sorted(waiting, key=lambda value: value.time_us)):
            time_us = pass_values.get(_ENERGY, next(iter(pass_values.values()))).time_us
            rows: dict[int | None, Values] = {}
            for field, value in pass_values.items():
                for conversion in by_field.get(field, ()):
                    rows.setdefault(conversion.link, {})[conversion.name] = conversion.convert(
                        value.value
                    )
            for name in LINK_COUNTERS.keys() & rows.get(None, {}).keys():
                ids = [
                    field
                    for field, conversion in conversions
                    if conversion.name == name and not conversion.is_addend
                ]
                of_links = sum(self._link_counts[entity, name].values())
                rows[None][name] = max(of_links, self._greatest(entity, ids, pass_values))
            if all(name in rows.get(None, ()) for name in _RETIRED):
                rows[None]["retired_pages"] = sum(int(rows[None][name]) for name in _RETIRED)
            for link, values in rows.items():
                tags = member.tags if link is None else link_tags(link)
                # Two samples of one series must not share a timestamp.
                if self._last_sample_us.get((entity, link)) == time_us:
                    time_us += 1
                self._last_sample_us[entity, link] = time_us
                found.parts.append(Part(tags, values, time_us))

    def _greatest(self, entity: EntityId, ids: list[int], pass_values: dict[int, DcgmValue]) -> int:
        """Return the greatest of these counters, each from this pass or else its last value."""
        values = (pass_values.get(field) or self._last.get((entity, field)) for field in ids)
        counts = (
            int(value.value) for value in values if value and not isinstance(value.value, Status)
        )
        return max(counts, default=0)


def _passes(values: list[DcgmValue]) -> Iterator[dict[int, DcgmValue]]:
    """Group values that are sorted by time into passes, each of which has a field at most once."""
    current: dict[int, DcgmValue] = {}
    began_us = 0
    for value in values:
        if current and (value.field in current or value.time_us - began_us > _PASS_US):
            yield current
            current = {}
        began_us = began_us if current else value.time_us
        current[value.field] = value
    if current:
        yield current
