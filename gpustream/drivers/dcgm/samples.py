"""Holds a host engine's values until their poll, and joins those of one pass into a sample."""

import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator

from gpustream.drivers.dcgm.bindings import Entity, Value
from gpustream.drivers.dcgm.recipes import Recipe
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
        self._last: dict[_Key, tuple[Value, float]] = {}
        """With when it arrived."""
        self._has_worked: set[_Key] = set()
        self._stamped: dict[tuple[Entity, int | None], int] = {}

    def add(self, values: Iterable[Value]) -> None:
        now = time.monotonic()
        for value in values:
            key = value.entity, value.field
            if value.field in _TEMPERATURES and value.value == 0:  # a board without the sensor
                value = value._replace(value=Status.UNSUPPORTED)
            last = self._last.get(key)
            # By equality and not order, or a clock that is set back would silence the field.
            if last and value.time_us and value.time_us == last[0].time_us:
                continue
            self._last[key] = value, now
            if not isinstance(value.value, Status):
                self._has_worked.add(key)
                self._waiting[key].append(value)

    def keep_only(self, keys: Collection[_Key]) -> None:
        for key in self._last.keys() - keys:
            del self._last[key]
            self._waiting.pop(key, None)
            self._has_worked.discard(key)

    def forget(self, entity: Entity, field: int | None = None) -> None:
        for key in [key for key in self._waiting if key[0] == entity and field in (None, key[1])]:
            del self._waiting[key]

    def trouble(self, entity: Entity, interval: float) -> str | None:
        """Why a GPU counts as down."""
        keys = [key for field in _VITAL if (key := (entity, field)) in self._last]
        signs = [self._last[key] for key in keys]
        values = {value.value for value, _ in signs}
        is_blank = all(isinstance(value, Status) for value in values)
        if is_blank and (Status.FAILED in values or self._has_worked.intersection(keys)):
            return "the host engine gives only blanks for it"
        silent = time.monotonic() - max((arrived for _, arrived in signs), default=0)
        if not is_blank and silent > 3 * interval + 10:
            return "the host engine has stopped reading it"
        return None

    def take(self, member: Member, recipes: list[tuple[int, Recipe]], found: Parts) -> None:
        """Adds the samples of these fields to `found`."""
        entity, by_field, has_values = member.entity, defaultdict(set), False
        for field, recipe in recipes:
            by_field[field].add(recipe)
            if last := self._last.get((entity, field)):
                status = last[0].value if isinstance(last[0].value, Status) else None
                has_values |= status is None and recipe.link is None
                if status is None or recipe.name not in found.statuses:
                    found.statuses[recipe.name] = status
        if _RETIRED[0] in found.statuses:
            found.statuses["retired_pages"] = found.statuses[_RETIRED[0]]
        if entity == member.top and not has_values:
            found.parts.append(Part({}, {}))  # for its `up`
        waiting = (value for field in by_field for value in self._waiting.pop((entity, field), ()))
        for one_pass in _passes(sorted(waiting, key=lambda value: value.time_us)):
            time_us = one_pass.get(_ENERGY, next(iter(one_pass.values()))).time_us
            rows: dict[int | None, Values] = {}
            for field, value in one_pass.items():
                for recipe in by_field.get(field, ()):
                    rows.setdefault(recipe.link, {})[recipe.name] = recipe.convert(value.value)
            if all(name in rows.get(None, ()) for name in _RETIRED):
                rows[None]["retired_pages"] = sum(int(rows[None][name]) for name in _RETIRED)
            for link, values in rows.items():
                tags = member.tags if link is None else link_tags(link)
                time_us += self._stamped.get((entity, link)) == time_us
                self._stamped[entity, link] = time_us
                found.parts.append(Part(tags, values, time_us))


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
