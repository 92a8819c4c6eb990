"""One driver's GPUs, shared by everyone who watches them."""

import itertools
import logging
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from gpustream.compact import SharedTags
from gpustream.drivers.inventory import Inventory, has_uuid
from gpustream.drivers.protocol import NEEDS_RESET, DriverEvent, Status, Tags
from gpustream.drivers.schedule import PollRequest
from gpustream.drivers.supervisor import Supervisor
from gpustream.drivers.wire import Missed, Reading, ReadTimes
from gpustream.faults.catalog import as_stated, fault_event, fault_info
from gpustream.faults.recovery import recovery_meaning
from gpustream.node import now_us
from gpustream.records import Record, Value
from gpustream.watch.parts import samples_of
from gpustream.watch.status_log import StatusLog
from gpustream.wording import counted

logger = logging.getLogger(__name__)

SHORTEST_INTERVAL = 0.01
LONGEST_INTERVAL = 86400.0
MOST_WATCHES = 256


class WatchRequest(NamedTuple):
    gpus: tuple[str, ...] | None
    """Ids, since indexes change when a GPU goes. None is all, with any that appear later."""
    fields: tuple[str, ...]
    interval: float
    events: bool = False
    name: str = ""


class Subscriber(Protocol):
    """Gets one sample per GPU and poll, with the fields of all its wants that were due."""

    @property
    def feeds_pipeline(self) -> bool:
        """Those that do are one stream: the first gets all that any of them wants, in order."""

    def deliver(self, records: list[Record], read_seconds: float) -> None: ...

    def kept(self) -> int:
        """How many samples it holds."""


@runtime_checkable
class CountsMissedPolls(Protocol):
    """A subscriber may also implement these methods."""

    def note_missed(self, polls: int) -> None:
        """Report that this many polls were skipped, counting one for each GPU and watch."""


_Shares = dict[Subscriber, dict[str, None]]


class Engine:
    def __init__(
        self, driver: str, options: Mapping[str, Any], host: str, remembered: Sequence[Tags] = ()
    ) -> None:
        self.driver = driver
        self.versions = ""
        self.gpus: list[Tags] = []
        self.notices = StatusLog(driver)
        self.supervisor = Supervisor(driver, options, self)
        self.read_times: ReadTimes = {}
        self.other_fields: dict[str, str] = {}
        """What each name or id from outside the catalog stands for."""
        self.outage: str | None = None
        """Why a host engine cannot be read, which says nothing of its GPUs."""
        self._greeted: set[tuple[int, int]] = set()
        """By request and GPU: those that a driver with a history has answered."""
        self._held_events: deque[DriverEvent] = deque(maxlen=10_000)
        self._host = host
        self.inventory = Inventory(remembered)
        self._ids = itertools.count()
        self._wants: dict[int, tuple[Subscriber, WatchRequest]] = {}
        self._requests: list[PollRequest] = []
        self._event_keys: tuple[int, ...] = ()
        self._shares: dict[tuple[int, tuple[int, ...]], _Shares] = {}
        self._may_gather = False

    def let_gather(self, may_gather: bool) -> None:
        """Whether the pipeline can take quick polls a few at a time. A program's watch cannot."""
        self._may_gather = may_gather
        self._replan()

    def subscribe(self, subscriber: Subscriber, wants: Sequence[WatchRequest]) -> None:
        """Replace the subscriber's wants. New ones are polled at once."""
        others = {key: entry for key, entry in self._wants.items() if entry[0] is not subscriber}
        if len(others) + len(wants) > MOST_WATCHES:
            raise ValueError(f"there can be at most {MOST_WATCHES} watches on one driver")
        self._wants = others | {next(self._ids): (subscriber, want) for want in wants}
        self.outage = None
        self._greeted = {pair for pair in self._greeted if pair[0] in self._wants}
        self._replan()
        while self._event_keys and self._held_events:
            self.on_event(self._held_events.popleft())

    def wants(self) -> list[tuple[Subscriber, WatchRequest]]:
        return list(self._wants.values())

    def ids(self, want: WatchRequest) -> list[str]:
        """What the wanted GPUs of this driver are called now."""
        return list(self._places(want))

    def _places(self, want: WatchRequest) -> dict[str, int]:
        return {self.gpus[at]["id"]: at for at in self.inventory.positions(want.gpus)}

    def _replan(self) -> None:
        self._requests = [
            PollRequest(key, positions, _without_up(want.fields), round(want.interval * 1e9))
            for key, (_, want) in self._wants.items()
            if (positions := self.inventory.positions(want.gpus))
        ]
        self._shares.clear()
        self._event_keys = tuple(key for key, (_, want) in self._wants.items() if want.events)
        listened = {gpu for r in self._requests if r.id in self._event_keys for gpu in r.gpus}
        gathers = self._may_gather and all(one.feeds_pipeline for one, _ in self._wants.values())
        self.supervisor.plan(self._requests, tuple(listened), gathers)

    def on_opened(
        self, found: list[Tags], unattached: list[int], versions: str, others: dict[str, str]
    ) -> None:
        self.other_fields = others
        before = {key: self._places(want) for key, (_, want) in self._wants.items()}
        self.inventory.update(found, unattached)
        if (len(self.inventory.gpus), versions) != (len(self.gpus), self.versions):
            count = sum(tags.get("entity", "gpu") == "gpu" for tags in found)
            logger.info("%s: %s (%s)", self.driver, counted(count, "GPU"), versions)
        self.gpus = [SharedTags({"host": self._host} | gpu) for gpu in self.inventory.gpus]
        self.versions = versions
        for key, (subscriber, want) in list(self._wants.items()):
            # A watch owes its program a sample of each GPU, and a new key is polled at once.
            if not subscriber.feeds_pipeline and self._places(want) != before[key]:
                self._wants[next(self._ids)] = self._wants.pop(key)
        self._replan()

    def on_readings(self, readings: list[Reading]) -> None:
        # The list gets shorter when a GPU that was thought gone turns out to be a latecomer.
        readings = [reading for reading in readings if reading.gpu < len(self.gpus)]
        deliveries: dict[Subscriber, list[Record]] = {}
        for reading in readings:
            for old in self._recovered(reading) if self.notices.problems else ():
                last = Record("sample", reading.time_us, old, {"up": 1})
                for subscriber in self._watchers(reading.gpu):
                    deliveries.setdefault(subscriber, []).append(last)
            if reading.problem == NEEDS_RESET or reading.statuses:
                self._report_needed_reset(reading)
            self.outage = reading.problem if self._is_outage(reading) else self.outage
            is_first = reading.values is None and self._is_first(reading)
            for subscriber, fields in self._shares_of(reading.gpu, tuple(reading.requests)).items():
                records = deliveries.setdefault(subscriber, [])
                records += self._samples(reading, fields, subscriber.feeds_pipeline, is_first)
        self.notices.note([one for one in readings if not self._is_outage(one)], self.gpus)
        seconds = sum(reading.seconds for reading in readings)
        for subscriber, records in deliveries.items():
            subscriber.deliver(records, seconds)

    def _samples(
        self, reading: Reading, fields: dict[str, None], for_pipeline: bool, is_first: bool
    ) -> list[Record]:
        tags, read = self.gpus[reading.gpu], reading.values
        if reading.problem:
            # To the rules, `up: 0` is a lost GPU.
            is_no_gpus_fault = self._is_outage(reading) or tags["entity"] != "gpu"
            down = Record("sample", reading.time_us, tags, {"up": 0})
            return [] if for_pipeline and is_no_gpus_fault else [down]
        parts = list(samples_of(reading, tags, fields)) if reading.parts else []
        # A program's new watch waits for a first sample, though a history may have nothing new.
        if read is None and (for_pipeline or not is_first or any(p.tags is tags for p in parts)):
            return parts
        values: dict[str, Value] = {"up": 1, **read} if read else {"up": 1}
        if read and len(reading.requests) > 1:  # else it has this watch's fields, in their order
            values = {name: values[name] for name in ("up", *fields) if name in values}
        return [Record("sample", reading.time_us, tags, values), *parts]

    def _report_needed_reset(self, reading: Reading) -> None:
        """A sample cannot say that the driver refuses calls until a reset, so an event does."""
        gpu, refused = self.gpus[reading.gpu]["id"], Status.NEEDS_RESET.value
        is_new = reading.problem == NEEDS_RESET and self.notices.problems.get(gpu) != NEEDS_RESET
        if is_new or refused in (reading.statuses or {}).values():
            event = DriverEvent(reading.gpu, reading.time_us, "gpu_unavailable", refused, {})
            self.on_event(event)

    def _is_outage(self, reading: Reading) -> bool:
        return bool(reading.problem) and self.driver == "dcgm" and reading.values is not None

    def _is_first(self, reading: Reading) -> bool:
        count = len(self._greeted)
        self._greeted.update((key, reading.gpu) for key in reading.requests)
        return len(self._greeted) > count

    def _recovered(self, reading: Reading) -> list[Tags]:
        """Makeshift ids under which this GPU is still down. A last `up: 1` ends their alerts."""
        if reading.problem or not reading.requests:
            return []
        earlier = self.inventory.predecessors.get(self.gpus[reading.gpu]["id"], ())
        return [
            {"host": self._host} | old
            for old in earlier
            if not has_uuid(old) and self.notices.note_recovery(old)
        ]

    def on_event(self, event: DriverEvent) -> None:
        gpu, time_us, name, code, values, is_fatal = event
        stated = as_stated(fault_info(name, code), "Fatal") if is_fatal else None
        if isinstance(number := values.pop("recovery_action", None), int):
            asked = recovery_meaning(number)
            stated = fault_info(name, code)._replace(severity=asked.severity, action=asked.action)
            values["detail"] = asked.summary
        options = self.supervisor.options
        if "events_since" in options:  # where the next process takes up the driver's history
            options["events_since"] = min(max(options["events_since"], time_us), now_us())
            if not self._event_keys:  # its source has failed, and is about to be opened again
                self._held_events.append(event)
        for subscriber in self._shares_of(gpu, self._event_keys):
            record = fault_event(time_us, self.gpus[gpu], name, code, values, stated)
            subscriber.deliver([record], 0.0)

    def watches(self, gpu: str) -> bool:
        """Whether a pipeline gets this GPU's samples."""
        own = (want for subscriber, want in self.wants() if subscriber.feeds_pipeline)
        return any(gpu in self._places(want) for want in own)

    def hears(self, gpu: str) -> bool:
        """Whether this GPU's events are being reported."""
        is_wanted = any(gpu in self._places(self._wants[key][1]) for key in self._event_keys)
        is_working = self.supervisor.is_open and gpu not in self.notices.problems
        return is_wanted and is_working and self.notices.statuses[gpu].get("events") == "ok"

    def on_missed(self, missed: list[Missed]) -> None:
        totals: Counter[int] = Counter()
        for one in missed:
            totals[one.request] += one.polls
        for key in totals.keys() & self._wants.keys():
            if isinstance(subscriber := self._wants[key][0], CountsMissedPolls):
                subscriber.note_missed(totals[key])

    def on_read_times(self, times: ReadTimes) -> None:
        for name, (seconds, latest) in times.items():
            self.read_times[name] = self.read_times.get(name, (0.0,))[0] + seconds, latest

    def on_crash(self, how: str) -> None:
        tags = {"host": self._host, "entity": "node", "id": self._host}
        tags |= {"simulated": "true"} if self.driver == "simulated" else {}
        event = fault_event(
            now_us(),
            tags,
            "driver_crash",
            "process",
            {"detail": f"{self.driver}: {how}"},
        )
        if stream := next((one for one, _ in self.wants() if one.feeds_pipeline), None):
            stream.deliver([event], 0.0)

    def _watchers(self, gpu: int) -> Iterable[Subscriber]:
        return self._shares_of(gpu, tuple(self._wants))

    def _shares_of(self, gpu: int, request_ids: tuple[int, ...]) -> _Shares:
        """Who gets which fields of a GPU's poll that answers these requests."""
        if (shares := self._shares.get((gpu, request_ids))) is not None:
            return shares
        # When the GPUs change places, the child polls the old places until it has the new plan.
        answered = {r.id for r in self._requests if r.id in request_ids and gpu in r.gpus}
        shares = {}
        stream = None
        for key, (subscriber, want) in self._wants.items():
            if subscriber.feeds_pipeline:
                stream = subscriber = stream or subscriber
            if key in answered:
                shares.setdefault(subscriber, {}).update(dict.fromkeys(want.fields))
        if len(self._shares) >= 4 * MOST_WATCHES:
            self._shares.clear()
        self._shares[gpu, request_ids] = shares
        return shares


def _without_up(fields: tuple[str, ...]) -> tuple[str, ...]:
    """Every sample has it, and no driver reads it."""
    return tuple(name for name in fields if name != "up")
