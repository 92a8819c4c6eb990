"""Holds a host engine's values until their poll, and joins those of one pass into a sample."""

import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator

from gpustream.drivers.dcgm.bindings import Entity, Value
from gpustream.drivers.dcgm.recipes import LINK_COUNTERS, Recipe
from gpustream.drivers.dcgm.topology import Member
from gpustream.drivers.protocol import Part, Parts, Status, Values, link_tags

_MOST_WAITING = 256
# The engine stamps each field as it reads it. Those this close together make one sample.
_PASS_US = 50_000
TEMPERATURE = 150
_VITAL = (TEMPERATURE, 155, 203)
_ENERGY = 156
_TEMPERATURES = (140, 150, 158, 858)
_RETIRED = ("retired_pages_correctable", "retired_pages_uncorrectable")

_Key = tuple[Entity, int]


class Inbox:
    def __init__(self) -> None:
        self._waiting: dict[_Key, deque[Value]] = defaultdict(lambda: deque(maxlen=_MOST_WAITING))
        self._last: dict[_Key, Value] = {}
        self._has_worked: set[_Key] = set()
        self._pulses: dict[Entity, int] = {}
        """The time of a GPU's newest temperature, until a sample has shown it to be up."""
        self._heard: dict[Entity, float] = {}
        """When a sign of life last came, or was first waited for."""
        self._stalled: set[Entity] = set()
        self._link_counts: dict[tuple[Entity, str], dict[int, int]] = defaultdict(dict)
        """Each link's last count, which stays in its total while the link is down and blank."""
        self._stamped: dict[tuple[Entity, int | None], int] = {}

    def add(self, values: Iterable[Value]) -> None:
        now = time.monotonic()
        for value in values:
            key = value.entity, value.field
            if value.value is Status.WAITING:  # DCGM's way to say that a series has nothing new
                continue
            if value.field in _TEMPERATURES and value.value == 0:  # a board without the sensor
                value = value._replace(value=Status.UNSUPPORTED)
            last = self._last.get(key)
            # By equality and not order, or a clock that is set back would silence the field.
            if last and value.time_us and value.time_us == last.time_us:
                continue
            self._last[key] = value
            if value.field in _VITAL:
                self._heard[value.entity] = now
                self._stalled.discard(value.entity)
            if not isinstance(value.value, Status):
                self._has_worked.add(key)
                self._waiting[key].append(value)
                if value.field == TEMPERATURE:
                    self._pulses[value.entity] = value.time_us

    def keep_only(self, keys: Collection[_Key]) -> None:
        self._heard.clear()
        for (entity, _), counts in self._link_counts.items():
            for field in [field for field in counts if (entity, field) not in keys]:
                del counts[field]
        for key in self._last.keys() - keys:
            del self._last[key]
            self._waiting.pop(key, None)
            self._has_worked.discard(key)

    def forget(self, entity: Entity, field: int | None = None) -> None:
        for key in [key for key in self._waiting if key[0] == entity and field in (None, key[1])]:
            del self._waiting[key]

    def trouble(self, entity: Entity, interval: float) -> str | None:
        """What the engine does wrong by a GPU, if it cannot be said to read it."""
        keys = [key for field in _VITAL if (key := (entity, field)) in self._last]
        values = {self._last[key].value for key in keys}
        if values and all(isinstance(value, Status) for value in values):
            has_failed = Status.FAILED in values or self._has_worked.intersection(keys)
            return "gives only blanks for" if has_failed else None
        now = time.monotonic()
        if now - self._heard.setdefault(entity, now) > 3 * interval + 10:
            self._stalled.add(entity)
        return "has stopped reading" if entity in self._stalled else None

    def take(self, member: Member, recipes: list[tuple[int, Recipe]], found: Parts) -> None:
        """Adds the samples of these fields to `found`."""
        entity, by_field, has_values = member.entity, defaultdict(set), False
        for field, recipe in recipes:
            by_field[field].add(recipe)
            if last := self._last.get((entity, field)):
                status = last.value if isinstance(last.value, Status) else None
                has_values |= status is None and recipe.link is None and not recipe.is_addend
                if status is None and recipe.is_addend:
                    self._link_counts[entity, recipe.name][field] = recipe.convert(last.value)
                if status is None or recipe.name not in found.statuses:
                    found.statuses[recipe.name] = status
        if _RETIRED[0] in found.statuses:
            found.statuses["retired_pages"] = found.statuses[_RETIRED[0]]
        if (pulse_us := self._pulses.pop(entity, 0)) and not has_values:
            found.parts.append(Part({}, {}, pulse_us))  # for its `up`
        waiting = (value for field in by_field for value in self._waiting.pop((entity, field), ()))
        for one_pass in _passes(sorted(waiting, key=lambda value: value.time_us)):
            time_us = one_pass.get(_ENERGY, next(iter(one_pass.values()))).time_us
            rows: dict[int | None, Values] = {}
            for field, value in one_pass.items():
                for recipe in by_field.get(field, ()):
                    rows.setdefault(recipe.link, {})[recipe.name] = recipe.convert(value.value)
            for name in LINK_COUNTERS.keys() & rows.get(None, {}).keys():
                ids = [field for field, one in recipes if one.name == name and not one.is_addend]
                of_links = sum(self._link_counts[entity, name].values())
                rows[None][name] = max(of_links, self._greatest(entity, ids, one_pass))
            if all(name in rows.get(None, ()) for name in _RETIRED):
                rows[None]["retired_pages"] = sum(int(rows[None][name]) for name in _RETIRED)
            for link, values in rows.items():
                tags = member.tags if link is None else link_tags(link)
                time_us += self._stamped.get((entity, link)) == time_us
                self._stamped[entity, link] = time_us
                found.parts.append(Part(tags, values, time_us))

    def _greatest(self, entity: Entity, ids: list[int], one_pass: dict[int, Value]) -> int:
        """Return the greatest of these counters, each from this pass or else its last value."""
        values = (one_pass.get(field) or self._last.get((entity, field)) for field in ids)
        counts = (int(one.value) for one in values if one and not isinstance(one.value, Status))
        return max(counts, default=0)


def _passes(values: list[Value]) -> Iterator[dict[int, Value]]:
    current: dict[int, Value] = {}
    began_us = 0
    for value in values:
        if current and (value.field in current or value.time_us - began_us > _PASS_US):
            yield current
            current = {}
        began_us = began_us if current else value.time_us
        current[value.field] = value
    if current:
        yield current
