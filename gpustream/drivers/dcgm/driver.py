"""Keeps the host engine watching what is wanted, and makes samples and events of its values."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from gpustream.drivers.dcgm import events, topology
from gpustream.drivers.dcgm.bindings import GPU, LINK, SWITCH, Connection, Entity, Refused, Value
from gpustream.drivers.dcgm.lanes import MOST_FIELDS, Lane, Spec
from gpustream.drivers.dcgm.recipes import Recipes, is_profiling, kinds_of, needs_link_counters
from gpustream.drivers.dcgm.samples import TEMPERATURE, Inbox
from gpustream.drivers.dcgm.topology import Member
from gpustream.drivers.device_cache import SLOW_SECONDS
from gpustream.drivers.protocol import (
    Driver,
    DriverEvent,
    GpuLost,
    Part,
    Parts,
    Readout,
    Status,
    Tags,
    link_tags,
)
from gpustream.errors import DriverUnavailable, GpustreamError

_EVENT_SECONDS = 1.0
# The engine stores no sample when NVML refuses these, and fails every read of their group.
_FRAGILE = {*range(440, 450), *range(475, 497), *range(825, 844), *range(879, 898)}
_TOPOLOGY_SECONDS = 10.0
_RETRY_SECONDS = 60.0
_LINKS_UP = "interconnect_links_up"


class Dcgm(Driver):
    """Options: address, bindings, `catalog` and `also` for its Recipes, and `events_since`."""

    vendor = "nvidia"
    fields = ()
    has_history = True

    def open(self) -> str:
        connection = self._connection = Connection(
            self.options["address"], self.options["bindings"]
        )
        self._recipes = Recipes(
            self.options["catalog"], connection.field_ids(), self.options["also"]
        )
        self._tags = topology.tops(connection)
        self._tops = list(self._tags)
        self._lock = threading.RLock()
        self._intervals: Mapping[int, Mapping[str, float]] = {}
        self._listened: set[int] = set()
        self._members: list[Member] = []
        self._followed: tuple[object, ...] = ()
        self._lanes: list[Lane] = []
        self._taken: dict[Lane, set[Entity]] = {}
        """Who has been read since each lane's last fetch."""
        self._inbox = Inbox()
        self._news = events.News(self.options["events_since"])
        self._link_states: tuple[float, dict[Entity, dict[int, int]]] = (0.0, {})
        self._surveyed = self._opened_lanes = self._asked_for_events = float("-inf")
        self._is_stale = False
        return connection.versions()

    def entities(self) -> list[Tags]:
        return list(self._tags.values())

    def other_fields(self) -> dict[str, str]:
        return self._recipes.others

    def is_stale(self) -> bool:
        return self._is_stale

    def plan(self, intervals: Mapping[int, Mapping[str, float]]) -> None:
        self._intervals = intervals
        # With nothing left to read, nothing else would stop the engine polling.
        if not intervals:
            threading.Thread(target=self._follow_plan, daemon=True).start()

    def read(self, position: int, fields: tuple[str, ...]) -> Readout:
        top, began_ns = self._tops[position], time.perf_counter_ns()
        if not (intervals := self._intervals.get(position)):
            return Readout(time.time_ns(), {}, {})
        with self._lock:
            self._follow_plan()
            own = {member.entity for member in self._members if member.top == top}
            for lane in self._lanes:
                if not _is_of_events(lane) and not own.isdisjoint(lane.spec.entities):
                    self._fetch_for(lane, top)
            if top[0] == GPU and (problem := self._trouble(position)):
                for entity in own:
                    self._inbox.forget(entity)
                raise problem
            if "temperature_celsius" not in intervals:
                self._inbox.forget(top, TEMPERATURE)
        calls = [(fields, time.perf_counter_ns() - began_ns)] if fields else []
        return Readout(time.time_ns(), {}, {}, calls)

    def parts(self, position: int, fields: tuple[str, ...]) -> Parts:
        top, found = self._tops[position], Parts([], {})
        recipes = [pair for name in fields for pair in self._recipes.of(name)]
        if "retired_pages" in fields:
            recipes += self._recipes.of("retired_pages_correctable")
            recipes += self._recipes.of("retired_pages_uncorrectable")
        with self._lock:
            for member in (member for member in self._members if member.top == top):
                own = [pair for pair in recipes if member.entity[0] in kinds_of(pair[0])]
                self._inbox.take(member, own, found)
            if "link_active" in fields:
                self._add_link_states(top, found)
            if _LINKS_UP in fields and top[0] == GPU:
                self._add_link_count(top, found)
        for name in fields if top[0] == GPU else ():
            homes = [kinds_of(number) for number, _ in self._recipes.of(name)]
            if not any(homes) and name not in ("link_active", _LINKS_UP, "retired_pages"):
                found.statuses[name] = Status.UNSUPPORTED
        return found

    def listen(self, position: int) -> Status | None:
        with self._lock:
            self._listened.add(position)
            self._follow_plan()
            lanes = (lane for lane in self._lanes if self._tops[position] in lane.spec.entities)
            refusals = (why for one in lanes if _is_of_events(one) for why in one.refusals.values())
            return next(refusals, None)

    def wait_events(self, seconds: float) -> list[DriverEvent]:
        time.sleep(seconds)
        if time.monotonic() - self._asked_for_events < _EVENT_SECONDS - seconds:
            return []
        self._asked_for_events = time.monotonic()
        with self._lock:
            lanes = [lane for lane in self._lanes if _is_of_events(lane)]
            values = [value for lane in lanes for value in lane.fetch(events.LAG_US)]
            tops = {member.entity: member.top for member in self._members}
        own = (one._replace(entity=tops[one.entity]) for one in values if one.entity in tops)
        return [
            DriverEvent(
                self._tops.index(top),
                time_us,
                "xid" if top[0] == GPU else "sxid",
                str(code),
                {},
                is_fatal=field == events.FATAL_SXID,
            )
            for top, field, time_us, code in self._news.among(own)
        ]

    def close(self) -> None:
        with self._lock:
            self._intervals, self._listened = {}, set()
            for lane in self._lanes:
                lane.close()
            self._connection.close()

    def _trouble(self, position: int) -> GpustreamError | None:
        """After one GPU's Xid 119 the engine reads none, so only one among others can be blamed."""
        problems = {
            at: self._inbox.trouble(self._tops[at], _pulse(intervals))
            for at, intervals in self._intervals.items()
            if at < len(self._tops) and self._tops[at][0] == GPU
        }
        if not (problem := problems.get(position)):
            return None
        if all(problems.values()):
            return GpustreamError(f"the host engine {problem} every GPU; it may need a restart")
        return GpuLost(f"the host engine {problem} it")

    def _fetch_for(self, lane: Lane, top: Entity) -> None:
        """One fetch serves a whole round of reads."""
        if lane not in self._taken or top in self._taken[lane]:
            self._inbox.add(lane.fetch())
            self._taken[lane] = set()
        self._taken[lane].add(top)

    def _states_of_links(self, top: Entity, most_age: float) -> dict[int, int]:
        if time.monotonic() - self._link_states[0] > most_age:
            self._link_states = time.monotonic(), topology.link_states(self._connection)
        return dict(self._link_states[1].get(top, {}))

    def _add_link_count(self, top: Entity, found: Parts) -> None:
        """The engine keeps no history of this, so it joins the GPU's newest sample."""
        states = self._states_of_links(top, SLOW_SECONDS)
        found.statuses[_LINKS_UP] = None if states else Status.UNSUPPORTED
        if states and (own := [part for part in found.parts if not part.tags]):
            own[-1].values[_LINKS_UP] = sum(states.values())

    def _add_link_states(self, top: Entity, found: Parts) -> None:
        states = self._states_of_links(top, 0.05)
        found.statuses["link_active"] = None if states else Status.UNSUPPORTED
        for part in reversed(found.parts):
            if (number := int(part.tags.get("link_id", -1))) in states:
                part.values["link_active"] = states.pop(number)
        found.parts.extend(Part(link_tags(n), {"link_active": up}) for n, up in states.items())

    def _follow_plan(self) -> None:
        with self._lock:
            now = time.monotonic()
            if now - self._surveyed > _TOPOLOGY_SECONDS:
                self._surveyed = now
                self._survey()
            is_retry_due = now - self._opened_lanes > _RETRY_SECONDS and any(
                lane.is_failing for lane in self._lanes
            )
            plan = self._intervals, set(self._listened), self._members
            if plan != self._followed or is_retry_due:
                self._followed, self._opened_lanes = plan, now
                self._open_lanes(list(self._specs()))

    def _survey(self) -> None:
        connection = self._connection
        self._is_stale |= topology.top_ids(connection) != self._tops
        switches = [top for top in self._tops if top[0] == SWITCH]
        self._members = [
            *(Member(top, top, {}) for top in self._tops),
            *topology.instances(connection),
            *(topology.switch_links(connection, switches) if switches else ()),
        ]

    def _open_lanes(self, specs: list[Spec]) -> None:
        """The old go first: to the engine a connection is one watcher, whatever its groups."""
        kept = [one for one in self._lanes if one.spec in specs and not one.is_failing]
        for lane in set(self._lanes).difference(kept):
            if not _is_of_events(lane):
                self._inbox.add(lane.fetch())
            lane.close()
        self._lanes, self._taken = kept, {}
        for spec in (spec for spec in specs if all(spec != lane.spec for lane in kept)):
            self._lanes.append(lane := Lane(self._connection, spec))
            # Another client's watch may have a value that is recent enough to put off a new one.
            since_us = time.time_ns() // 1000 - round(spec.interval * 1e6)
            lane.open(self._news.floor_us - events.REPEAT_US if _is_of_events(lane) else since_us)
            if lane.refusals.get(TEMPERATURE) in (Status.FAILED, Status.DENIED):
                raise DriverUnavailable(
                    "the host engine refuses to watch; are its 64 groups in use?"
                )
            refused = lane.refusals.items()
            self._inbox.add([Value(e, f, 0, why) for e in spec.entities for f, why in refused])
        # To unwatch one field of a switch ends all this connection's watches on switches.
        for lane in self._lanes:
            if lane.spec.entities[0][0] in (SWITCH, LINK):
                lane.renew()
        self._inbox.keep_only(
            {(e, f) for spec in specs for e in spec.entities for f in spec.fields}
        )
        try:
            self._connection.call("UpdateAllFields", 1)
        except Refused:
            return

    def _specs(self) -> Iterator[Spec]:
        """As few as can be, since an engine has 64 groups for all its clients."""
        shared: dict[tuple[Any, ...], list[Entity]] = defaultdict(list)
        for entity, top, _ in self._members:
            if top not in self._tags:
                continue
            position = self._tops.index(top)
            classes: dict[tuple[Any, ...], list[int]] = defaultdict(list)
            for field, interval in sorted(self._wanted(entity, position).items()):
                classes[interval, is_profiling(field), field in _FRAGILE].append(field)
            if entity[0] in events.FIELDS and position in self._listened:
                classes[_EVENT_SECONDS, "events"] = list(events.FIELDS[entity[0]])
            for (interval, *_), fields in classes.items():
                # GPUs of two models cannot be profiled as one group.
                alike = entity[0], self._tags[top].get("model") if is_profiling(fields[0]) else ""
                for at in range(0, len(fields), MOST_FIELDS):
                    shared[tuple(fields[at : at + MOST_FIELDS]), interval, alike].append(entity)
        for (own, interval, _), entities in shared.items():
            for at in range(0, len(entities), self._connection.most_entities):
                yield Spec(tuple(entities[at : at + self._connection.most_entities]), own, interval)

    def _wanted(self, entity: Entity, position: int) -> dict[int, float]:
        intervals = dict(self._intervals.get(position, {}))
        if interval := intervals.get("retired_pages"):
            for name in ("retired_pages_correctable", "retired_pages_uncorrectable"):
                intervals[name] = min(interval, intervals.get(name, interval))
        if intervals:
            intervals["temperature_celsius"] = _pulse(intervals)
        wanted: dict[int, float] = {}
        has_addends = needs_link_counters(self._tags[self._tops[position]].get("model", ""))
        for name, interval in intervals.items():
            for field, recipe in self._recipes.of(name):
                if entity[0] in kinds_of(field) and (has_addends or not recipe.is_addend):
                    own = max(interval, SLOW_SECONDS) if recipe.is_addend else interval
                    wanted[field] = min(own, wanted.get(field, own))
        return wanted


def _pulse(intervals: Mapping[str, float]) -> float:
    """The interval of a GPU's temperature, which is always watched as its sign of life."""
    return intervals.get("temperature_celsius") or max(min(intervals.values()), 1.0)


def _is_of_events(lane: Lane) -> bool:
    return lane.spec.fields[0] in events.FIELDS.get(lane.spec.entities[0][0], ())
