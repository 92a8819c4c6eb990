"""Keeps the host engine watching the wanted fields, and turns its values into samples and events.

A *device* here is a GPU or an NvSwitch. Devices are what the rest of the agent polls, and every
other entity, such as a MIG instance or a link, belongs to one. `read` brings the host engine's
watches in line with the plan, fetches new values into a buffer, and decides whether the GPU is up.
`parts` then takes that device's values out of the buffer as samples.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from gpustream.drivers.dcgm import events, topology
from gpustream.drivers.dcgm.bindings import (
    GPU,
    LINK,
    SWITCH,
    DcgmConnection,
    DcgmRefused,
    DcgmValue,
    EntityId,
)
from gpustream.drivers.dcgm.field_map import (
    DcgmFieldMap,
    is_profiling,
    kinds_of,
    needs_link_counters,
)
from gpustream.drivers.dcgm.samples import TEMPERATURE, DcgmValueBuffer
from gpustream.drivers.dcgm.topology import DcgmEntity
from gpustream.drivers.dcgm.watches import MOST_FIELDS, DcgmWatch, DcgmWatchSpec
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
# When NVML refuses one of these fields, the host engine stores no value for it, and fails every
# read of its group. So they are watched apart from other fields.
_ISOLATED_FIELDS = {*range(440, 450), *range(475, 497), *range(825, 844), *range(879, 898)}
_TOPOLOGY_SECONDS = 10.0
_RETRY_SECONDS = 60.0
_LINKS_UP = "interconnect_links_up"


class Dcgm(Driver):
    """This driver reads the values that a DCGM host engine has stored.

    Its options are `address` and `bindings` for the connection, `catalog` and `also` for the
    `DcgmFieldMap`, and `events_since`, the time up to which faults are ignored.
    """

    vendor = "nvidia"
    fields = ()
    has_history = True

    def open(self) -> str:
        connection = self._connection = DcgmConnection(
            self.options["address"], self.options["bindings"]
        )
        self._field_map = DcgmFieldMap(
            self.options["catalog"], connection.field_ids(), self.options["also"]
        )
        self._tags = topology.devices(connection)
        self._devices = list(self._tags)
        self._lock = threading.RLock()
        self._intervals: Mapping[int, Mapping[str, float]] = {}
        self._listened: set[int] = set()
        self._entities: list[DcgmEntity] = []
        self._applied_plan: tuple[object, ...] = ()
        self._watches: list[DcgmWatch] = []
        self._served: dict[DcgmWatch, set[EntityId]] = {}
        """This holds the devices that have been read since each watch was last fetched."""
        self._buffer = DcgmValueBuffer()
        self._faults = events.DcgmFaultFilter(self.options["events_since"])
        self._link_states: tuple[float, dict[EntityId, dict[int, int]]] = (0.0, {})
        self._entities_listed_at = self._watches_opened_at = self._asked_for_events = float("-inf")
        self._is_stale = False
        return connection.versions()

    def entities(self) -> list[Tags]:
        return list(self._tags.values())

    def other_fields(self) -> dict[str, str]:
        return self._field_map.others

    def is_stale(self) -> bool:
        return self._is_stale

    def plan(self, intervals: Mapping[int, Mapping[str, float]]) -> None:
        self._intervals = intervals
        # With an empty plan there are no more reads, so a thread must close the watches.
        if not intervals:
            threading.Thread(target=self._apply_plan, daemon=True).start()

    def read(self, position: int, fields: tuple[str, ...]) -> Readout:
        device = self._devices[position]
        began_ns = time.perf_counter_ns()
        if not (intervals := self._intervals.get(position)):
            return Readout(time.time_ns(), {}, {})
        with self._lock:
            self._apply_plan()
            entities = {member.entity for member in self._entities if member.device == device}
            for watch in self._watches:
                if not _is_event_watch(watch) and not entities.isdisjoint(watch.spec.entities):
                    self._fetch_for(watch, device)
            if device[0] == GPU and (problem := self._reading_problem(position)):
                for entity in entities:
                    self._buffer.forget(entity)
                raise problem
            if "temperature_celsius" not in intervals:
                self._buffer.forget(device, TEMPERATURE)
        calls = [(fields, time.perf_counter_ns() - began_ns)] if fields else []
        return Readout(time.time_ns(), {}, {}, calls)

    def parts(self, position: int, fields: tuple[str, ...]) -> Parts:
        device = self._devices[position]
        found = Parts([], {})
        conversions = [pair for name in fields for pair in self._field_map.of(name)]
        if "retired_pages" in fields:
            conversions += self._field_map.of("retired_pages_correctable")
            conversions += self._field_map.of("retired_pages_uncorrectable")
        with self._lock:
            for member in (member for member in self._entities if member.device == device):
                applicable = [pair for pair in conversions if member.entity[0] in kinds_of(pair[0])]
                self._buffer.take(member, applicable, found)
            if "link_active" in fields:
                self._add_link_states(device, found)
            if _LINKS_UP in fields and device[0] == GPU:
                self._add_link_count(device, found)
        if device[0] != GPU:
            return found
        for name in fields:
            kinds = [kinds_of(number) for number, _ in self._field_map.of(name)]
            if not any(kinds) and name not in ("link_active", _LINKS_UP, "retired_pages"):
                found.statuses[name] = Status.UNSUPPORTED
        return found

    def listen(self, position: int) -> Status | None:
        with self._lock:
            self._listened.add(position)
            self._apply_plan()
            watches = (
                watch for watch in self._watches if self._devices[position] in watch.spec.entities
            )
            of_events = filter(_is_event_watch, watches)
            refusals = (why for watch in of_events for why in watch.refusals.values())
            return next(refusals, None)

    def wait_events(self, seconds: float) -> list[DriverEvent]:
        time.sleep(seconds)
        if time.monotonic() - self._asked_for_events < _EVENT_SECONDS - seconds:
            return []
        self._asked_for_events = time.monotonic()
        with self._lock:
            watches = [watch for watch in self._watches if _is_event_watch(watch)]
            values = [value for watch in watches for value in watch.fetch(events.LAG_US)]
            device_of = {member.entity: member.device for member in self._entities}
        of_devices = (
            value._replace(entity=device_of[value.entity])
            for value in values
            if value.entity in device_of
        )
        return [
            DriverEvent(
                self._devices.index(device),
                time_us,
                "xid" if device[0] == GPU else "sxid",
                str(code),
                {},
                is_fatal=field == events.FATAL_SXID,
            )
            for device, field, time_us, code in self._faults.new_faults(of_devices)
        ]

    def close(self) -> None:
        with self._lock:
            self._intervals, self._listened = {}, set()
            for watch in self._watches:
                watch.close()
            self._connection.close()

    def _reading_problem(self, position: int) -> GpustreamError | None:
        """Return the error to raise if the host engine is not reading this GPU.

        After an Xid 119 on one GPU, the host engine stops reading all of them. So a GPU is called
        lost only if some other GPU is still being read.
        """
        problems = {
            at: self._buffer.reading_problem(self._devices[at], _heartbeat_interval(intervals))
            for at, intervals in self._intervals.items()
            if at < len(self._devices) and self._devices[at][0] == GPU
        }
        if not (problem := problems.get(position)):
            return None
        if all(problems.values()):
            return GpustreamError(f"the host engine {problem} every GPU; it may need a restart")
        return GpuLost(f"the host engine {problem} it")

    def _fetch_for(self, watch: DcgmWatch, device: EntityId) -> None:
        """Fetch a watch's new values, unless another device's read in this round has done so."""
        if watch not in self._served or device in self._served[watch]:
            self._buffer.add(watch.fetch())
            self._served[watch] = set()
        self._served[watch].add(device)

    def _states_of_links(self, device: EntityId, most_age: float) -> dict[int, int]:
        """Return whether each link of a device is up, from an answer at most `most_age` s old."""
        if time.monotonic() - self._link_states[0] > most_age:
            self._link_states = time.monotonic(), topology.link_states(self._connection)
        return dict(self._link_states[1].get(device, {}))

    def _add_link_count(self, device: EntityId, found: Parts) -> None:
        """Add the count of working links to the GPU's newest sample, as DCGM stores none."""
        states = self._states_of_links(device, SLOW_SECONDS)
        found.statuses[_LINKS_UP] = None if states else Status.UNSUPPORTED
        if states and (of_the_gpu := [part for part in found.parts if not part.tags]):
            of_the_gpu[-1].values[_LINKS_UP] = sum(states.values())

    def _add_link_states(self, device: EntityId, found: Parts) -> None:
        """Add `link_active` to each link's newest sample, or give the link a sample of its own."""
        states = self._states_of_links(device, 0.05)
        found.statuses["link_active"] = None if states else Status.UNSUPPORTED
        for part in reversed(found.parts):
            if (number := int(part.tags.get("link_id", -1))) in states:
                part.values["link_active"] = states.pop(number)
        found.parts.extend(Part(link_tags(n), {"link_active": up}) for n, up in states.items())

    def _apply_plan(self) -> None:
        """Change the watches if the plan or the entities have changed, or if a retry is due."""
        with self._lock:
            now = time.monotonic()
            if now - self._entities_listed_at > _TOPOLOGY_SECONDS:
                self._entities_listed_at = now
                self._refresh_entities()
            is_retry_due = now - self._watches_opened_at > _RETRY_SECONDS and any(
                watch.is_failing for watch in self._watches
            )
            plan = self._intervals, set(self._listened), self._entities
            if plan != self._applied_plan or is_retry_due:
                self._applied_plan, self._watches_opened_at = plan, now
                self._replace_watches(list(self._specs()))

    def _refresh_entities(self) -> None:
        """List the entities again. If the devices themselves have changed, the driver is stale."""
        connection = self._connection
        self._is_stale |= topology.device_ids(connection) != self._devices
        switches = [device for device in self._devices if device[0] == SWITCH]
        self._entities = [
            *(DcgmEntity(device, device, {}) for device in self._devices),
            *topology.instances(connection),
            *(topology.switch_links(connection, switches) if switches else ()),
        ]

    def _replace_watches(self, specs: list[DcgmWatchSpec]) -> None:
        """Replace the host engine's watches with these, and keep those that are unchanged.

        The old watches are closed first. The host engine treats a connection as one watcher,
        whatever its groups, so closing one later would also end a new watch of the same field.
        """
        kept = [watch for watch in self._watches if watch.spec in specs and not watch.is_failing]
        for watch in set(self._watches).difference(kept):
            if not _is_event_watch(watch):
                self._buffer.add(watch.fetch())
            watch.close()
        self._watches, self._served = kept, {}
        for spec in (spec for spec in specs if all(spec != watch.spec for watch in kept)):
            watch = DcgmWatch(self._connection, spec)
            self._watches.append(watch)
            # If another client watches the same field, the host engine may have a value so recent
            # that it takes no new one yet. So the fetch starts one interval back.
            since_us = time.time_ns() // 1000 - round(spec.interval * 1e6)
            if _is_event_watch(watch):
                since_us = self._faults.floor_us - events.REPEAT_US
            watch.open(since_us)
            if watch.refusals.get(TEMPERATURE) in (Status.FAILED, Status.DENIED):
                raise DriverUnavailable(
                    "the host engine refuses to watch any field; are its 64 groups in use?"
                )
            self._buffer.add(
                DcgmValue(entity, field, 0, why)
                for entity in spec.entities
                for field, why in watch.refusals.items()
            )
        # Unwatching one field of a switch ends all of this connection's watches on switches, so
        # they are renewed.
        for watch in self._watches:
            if watch.spec.entities[0][0] in (SWITCH, LINK):
                watch.renew()
        self._buffer.keep_only(
            {(entity, field) for spec in specs for entity in spec.entities for field in spec.fields}
        )
        try:
            self._connection.call("UpdateAllFields", 1)
        except DcgmRefused:
            return

    def _specs(self) -> Iterator[DcgmWatchSpec]:
        """Yield the fewest watches that cover the plan, as all clients share 64 groups."""
        entities_by_watch: dict[tuple[Any, ...], list[EntityId]] = defaultdict(list)
        for entity, device, _ in self._entities:
            if device not in self._tags:
                continue
            position = self._devices.index(device)
            field_groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
            for field, interval in sorted(self._wanted_fields(entity, position).items()):
                field_groups[interval, is_profiling(field), field in _ISOLATED_FIELDS].append(field)
            if entity[0] in events.FIELDS and position in self._listened:
                field_groups[_EVENT_SECONDS, "events"] = list(events.FIELDS[entity[0]])
            for (interval, *_), fields in field_groups.items():
                # GPUs of two models cannot be profiled as one group.
                kind_and_model = (
                    entity[0],
                    self._tags[device].get("model") if is_profiling(fields[0]) else "",
                )
                for at in range(0, len(fields), MOST_FIELDS):
                    entities_by_watch[
                        tuple(fields[at : at + MOST_FIELDS]), interval, kind_and_model
                    ].append(entity)
        for (field_ids, interval, _), entities in entities_by_watch.items():
            for at in range(0, len(entities), self._connection.most_entities):
                yield DcgmWatchSpec(
                    tuple(entities[at : at + self._connection.most_entities]), field_ids, interval
                )

    def _wanted_fields(self, entity: EntityId, position: int) -> dict[int, float]:
        """Return the DCGM field ids to watch on one entity, each with its interval in seconds."""
        intervals = dict(self._intervals.get(position, {}))
        if interval := intervals.get("retired_pages"):
            for name in ("retired_pages_correctable", "retired_pages_uncorrectable"):
                intervals[name] = min(interval, intervals.get(name, interval))
        if intervals:
            intervals["temperature_celsius"] = _heartbeat_interval(intervals)
        wanted: dict[int, float] = {}
        has_addends = needs_link_counters(self._tags[self._devices[position]].get("model", ""))
        for name, interval in intervals.items():
            for field, conversion in self._field_map.of(name):
                if entity[0] in kinds_of(field) and (has_addends or not conversion.is_addend):
                    seconds = max(interval, SLOW_SECONDS) if conversion.is_addend else interval
                    wanted[field] = min(seconds, wanted.get(field, seconds))
        return wanted


def _heartbeat_interval(intervals: Mapping[str, float]) -> float:
    """Return the interval for a GPU's temperature, which is always watched as a sign of life."""
    return intervals.get("temperature_celsius") or max(min(intervals.values()), 1.0)


def _is_event_watch(watch: DcgmWatch) -> bool:
    """Return whether this watch is for Xids or SXids, rather than for samples."""
    return watch.spec.fields[0] in events.FIELDS.get(watch.spec.entities[0][0], ())
