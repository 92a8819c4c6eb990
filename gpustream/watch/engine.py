"""Polls one driver's GPUs for all who watch them, and hands each subscriber its samples.

Subscribers make `WatchRequest`s. The engine turns those into a plan for the `Supervisor`, which
runs the driver in a child process and calls the engine's `on_...` methods with the results. Each
reading says which requests it answers, and becomes one sample for each subscriber that made any of
them.

All of a pipeline's sources count as one subscriber. The first of them gets every field that any of
them wants, so that the pipeline has only one sample of a GPU at any one time.
"""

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
from gpustream.faults.catalog import apply_fatal_flag, fault_event, fault_info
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
    """This asks for some fields of some GPUs to be polled every `interval` seconds."""

    gpus: tuple[str, ...] | None
    """These are ids, since indexes change when a GPU is lost. None means every GPU, including any
    that appear later."""
    fields: tuple[str, ...]
    interval: float
    events: bool = False
    """If this is true, the GPUs' events are wanted as well as their samples."""
    name: str = ""
    """This names the watch in the agent's own metrics."""


class Subscriber(Protocol):
    """A subscriber gets one sample for each GPU and poll, with all of its fields that were due."""

    @property
    def feeds_pipeline(self) -> bool:
        """This is true for a pipeline's sources, the first of which gets all their records."""

    def deliver(self, records: list[Record], read_seconds: float) -> None:
        """Accept new samples or events, which the driver took `read_seconds` to read."""

    def kept(self) -> int:
        """Return the number of samples that the subscriber holds in memory."""


@runtime_checkable
class CountsMissedPolls(Protocol):
    """A subscriber implements this if it wants to hear of skipped polls."""

    def note_missed(self, polls: int) -> None:
        """Report that this many polls were skipped, counting one for each GPU and watch."""


_Recipients = dict[Subscriber, dict[str, None]]
"""This maps each subscriber to the fields that it gets, as an ordered set."""


class Engine:
    """This is one open driver, with its GPUs and the subscribers that watch them."""

    def __init__(
        self, driver: str, options: Mapping[str, Any], host: str, remembered: Sequence[Tags] = ()
    ) -> None:
        self.driver = driver
        self.versions = ""
        self.gpus: list[Tags] = []
        self.status_log = StatusLog(driver)
        self.supervisor = Supervisor(driver, options, self)
        self.read_times: ReadTimes = {}
        self.other_fields: dict[str, str] = {}
        """This maps each name or id of a DCGM field outside the catalog to its name in samples."""
        self.outage: str | None = None
        """This says why DCGM's host engine cannot be reached, which is no fault of a GPU."""
        self._answered: set[tuple[int, int]] = set()
        """This holds the pairs of request id and GPU that a driver with a history has answered."""
        self._held_events: deque[DriverEvent] = deque(maxlen=10_000)
        """This keeps the events that come while no source is listening for them."""
        self._host = host
        self.inventory = Inventory(remembered)
        self._ids = itertools.count()
        self._subscriptions: dict[int, tuple[Subscriber, WatchRequest]] = {}
        self._poll_requests: list[PollRequest] = []
        self._event_keys: tuple[int, ...] = ()
        self._recipients: dict[tuple[int, tuple[int, ...]], _Recipients] = {}
        self._may_gather = False

    def let_gather(self, may_gather: bool) -> None:
        """Say whether the driver's process may send several quick polls at once, to save CPU time.

        That delays samples, so it is never done while a library watch is subscribed.
        """
        self._may_gather = may_gather
        self._replan()

    def subscribe(self, subscriber: Subscriber, requests: Sequence[WatchRequest]) -> None:
        """Replace a subscriber's requests, and poll them at once. An empty list unsubscribes."""
        others = {
            key: entry for key, entry in self._subscriptions.items() if entry[0] is not subscriber
        }
        if len(others) + len(requests) > MOST_WATCHES:
            raise ValueError(f"there can be at most {MOST_WATCHES} watches on one driver")
        self._subscriptions = others | {
            next(self._ids): (subscriber, request) for request in requests
        }
        self.outage = None
        self._answered = {pair for pair in self._answered if pair[0] in self._subscriptions}
        self._replan()
        while self._event_keys and self._held_events:
            self.on_event(self._held_events.popleft())

    def wants(self) -> list[tuple[Subscriber, WatchRequest]]:
        """Return every current request, each with its subscriber."""
        return list(self._subscriptions.values())

    def ids(self, request: WatchRequest) -> list[str]:
        """Return the present ids of this driver's GPUs that a request covers."""
        return list(self._positions(request))

    def _positions(self, request: WatchRequest) -> dict[str, int]:
        """Return the position in `gpus` of each GPU that a request covers, by the GPU's id."""
        return {self.gpus[at]["id"]: at for at in self.inventory.positions(request.gpus)}

    def _replan(self) -> None:
        """Give the supervisor a new plan of polls, after the requests or the GPUs have changed."""
        self._poll_requests = [
            PollRequest(key, positions, _without_up(request.fields), round(request.interval * 1e9))
            for key, (_, request) in self._subscriptions.items()
            if (positions := self.inventory.positions(request.gpus))
        ]
        self._recipients.clear()
        self._event_keys = tuple(
            key for key, (_, request) in self._subscriptions.items() if request.events
        )
        listened = {gpu for r in self._poll_requests if r.id in self._event_keys for gpu in r.gpus}
        gathers = self._may_gather and all(
            subscriber.feeds_pipeline for subscriber, _ in self._subscriptions.values()
        )
        self.supervisor.plan(self._poll_requests, tuple(listened), gathers)

    def on_opened(
        self, found: list[Tags], unattached: list[int], versions: str, others: dict[str, str]
    ) -> None:
        """Take the list of GPUs that the driver found when it was opened, and plan their polls."""
        self.other_fields = others
        before = {
            key: self._positions(request) for key, (_, request) in self._subscriptions.items()
        }
        self.inventory.update(found, unattached)
        if (len(self.inventory.gpus), versions) != (len(self.gpus), self.versions):
            count = sum(tags.get("entity", "gpu") == "gpu" for tags in found)
            logger.info("%s: %s (%s)", self.driver, counted(count, "GPU"), versions)
        self.gpus = [SharedTags({"host": self._host} | gpu) for gpu in self.inventory.gpus]
        self.versions = versions
        for key, (subscriber, request) in list(self._subscriptions.items()):
            # A library watch must get a sample of each GPU that is new to it. Giving its request a
            # new id has that polled at once.
            if not subscriber.feeds_pipeline and self._positions(request) != before[key]:
                self._subscriptions[next(self._ids)] = self._subscriptions.pop(key)
        self._replan()

    def on_readings(self, readings: list[Reading]) -> None:
        """Turn the driver's readings into samples, and deliver them to their subscribers."""
        # The list of GPUs gets shorter when one that was thought lost turns out only to have been
        # late, so a reading from the old plan may be out of range.
        readings = [reading for reading in readings if reading.gpu < len(self.gpus)]
        deliveries: dict[Subscriber, list[Record]] = {}
        for reading in readings:
            if self.status_log.problems:
                for old in self._recovered_placeholders(reading):
                    last = Record("sample", reading.time_us, old, {"up": 1})
                    for subscriber in self._watchers(reading.gpu):
                        deliveries.setdefault(subscriber, []).append(last)
            if reading.problem == NEEDS_RESET or reading.statuses:
                self._report_needed_reset(reading)
            if self._is_outage(reading):
                self.outage = reading.problem
            is_first = reading.values is None and self._note_answered(reading)
            for subscriber, fields in self._recipients_of(
                reading.gpu, tuple(reading.requests)
            ).items():
                records = deliveries.setdefault(subscriber, [])
                records += self._samples(reading, fields, subscriber.feeds_pipeline, is_first)
        about_gpus = [reading for reading in readings if not self._is_outage(reading)]
        self.status_log.note(about_gpus, self.gpus)
        seconds = sum(reading.seconds for reading in readings)
        for subscriber, records in deliveries.items():
            subscriber.deliver(records, seconds)

    def _samples(
        self, reading: Reading, fields: dict[str, None], for_pipeline: bool, is_first: bool
    ) -> list[Record]:
        """Return one subscriber's samples from a reading: the GPU's first, and then its parts'."""
        tags, read = self.gpus[reading.gpu], reading.values
        if reading.problem:
            # The rules take `up: 0` to mean a lost GPU, so a pipeline gets it only for that.
            is_no_gpus_fault = self._is_outage(reading) or tags["entity"] != "gpu"
            down = Record("sample", reading.time_us, tags, {"up": 0})
            return [] if for_pipeline and is_no_gpus_fault else [down]
        parts = list(samples_of(reading, tags, fields)) if reading.parts else []
        # A driver with a history may have nothing new. A new library watch still gets a sample,
        # because it waits for its first.
        if read is None and (for_pipeline or not is_first or any(p.tags is tags for p in parts)):
            return parts
        values: dict[str, Value] = {"up": 1, **read} if read else {"up": 1}
        # A reading for a single request already has just that request's fields, in their order.
        if read and len(reading.requests) > 1:
            values = {name: values[name] for name in ("up", *fields) if name in values}
        return [Record("sample", reading.time_us, tags, values), *parts]

    def _report_needed_reset(self, reading: Reading) -> None:
        """Emit an event if the driver refuses calls until a reset, which no sample can express."""
        gpu, refused = self.gpus[reading.gpu]["id"], Status.NEEDS_RESET.value
        is_new = reading.problem == NEEDS_RESET and self.status_log.problems.get(gpu) != NEEDS_RESET
        if is_new or refused in (reading.statuses or {}).values():
            event = DriverEvent(reading.gpu, reading.time_us, "gpu_unavailable", refused, {})
            self.on_event(event)

    def _is_outage(self, reading: Reading) -> bool:
        """Return whether a reading failed because DCGM's host engine could not be reached."""
        return bool(reading.problem) and self.driver == "dcgm" and reading.values is not None

    def _note_answered(self, reading: Reading) -> bool:
        """Note that a reading has come, and return whether it is the first for any request."""
        count = len(self._answered)
        self._answered.update((key, reading.gpu) for key in reading.requests)
        return len(self._answered) > count

    def _recovered_placeholders(self, reading: Reading) -> list[Tags]:
        """Return the tags of any placeholder ids under which this working GPU still counts as down.

        A GPU that is down when the driver opens has no UUID, and gets a placeholder id. The caller
        sends one last `up: 1` under that id, which resolves its alerts.
        """
        if reading.problem or not reading.requests:
            return []
        earlier = self.inventory.predecessors.get(self.gpus[reading.gpu]["id"], ())
        return [
            {"host": self._host} | old
            for old in earlier
            if not has_uuid(old) and self.status_log.note_recovery(old)
        ]

    def on_event(self, event: DriverEvent) -> None:
        """Turn an event from the driver into a fault record, and deliver it to those who listen."""
        gpu, time_us, name, code, values, is_fatal = event
        stated = apply_fatal_flag(fault_info(name, code), "Fatal") if is_fatal else None
        if isinstance(number := values.pop("recovery_action", None), int):
            asked = recovery_meaning(number)
            stated = fault_info(name, code)._replace(severity=asked.severity, action=asked.action)
            values["detail"] = asked.summary
        options = self.supervisor.options
        if "events_since" in options:
            # If the driver's process is restarted, it reads the history of events from this time.
            options["events_since"] = min(max(options["events_since"], time_us), now_us())
            if not self._event_keys:  # The source has failed, and is about to be opened again.
                self._held_events.append(event)
        for subscriber in self._recipients_of(gpu, self._event_keys):
            record = fault_event(time_us, self.gpus[gpu], name, code, values, stated)
            subscriber.deliver([record], 0.0)

    def watches(self, gpu: str) -> bool:
        """Return whether a pipeline gets the samples of the GPU with this id."""
        wanted = (request for subscriber, request in self.wants() if subscriber.feeds_pipeline)
        return any(gpu in self._positions(request) for request in wanted)

    def reports_events_of(self, gpu: str) -> bool:
        """Return whether this driver is now reporting the events of the GPU with this id."""
        is_wanted = any(
            gpu in self._positions(self._subscriptions[key][1]) for key in self._event_keys
        )
        is_working = self.supervisor.is_open and gpu not in self.status_log.problems
        return is_wanted and is_working and self.status_log.statuses[gpu].get("events") == "ok"

    def on_missed(self, missed: list[Missed]) -> None:
        """Tell each subscriber how many of its polls the driver's process had to skip."""
        totals: Counter[int] = Counter()
        for entry in missed:
            totals[entry.request] += entry.polls
        for key in totals.keys() & self._subscriptions.keys():
            if isinstance(subscriber := self._subscriptions[key][0], CountsMissedPolls):
                subscriber.note_missed(totals[key])

    def on_read_times(self, times: ReadTimes) -> None:
        """Add the time that the driver has spent on each field to `read_times`."""
        for name, (seconds, latest) in times.items():
            self.read_times[name] = self.read_times.get(name, (0.0,))[0] + seconds, latest

    def on_crash(self, how: str) -> None:
        """Give the pipeline a `driver_crash` event, because the driver's process has died."""
        tags = {"host": self._host, "entity": "node", "id": self._host}
        if self.driver == "simulated":
            tags["simulated"] = "true"
        event = fault_event(
            now_us(),
            tags,
            "driver_crash",
            "process",
            {"detail": f"{self.driver}: {how}"},
        )
        feeds = (subscriber for subscriber, _ in self.wants() if subscriber.feeds_pipeline)
        if first_feed := next(feeds, None):
            first_feed.deliver([event], 0.0)

    def _watchers(self, gpu: int) -> Iterable[Subscriber]:
        """Return the subscribers that get this GPU's samples."""
        return self._recipients_of(gpu, tuple(self._subscriptions))

    def _recipients_of(self, gpu: int, request_ids: tuple[int, ...]) -> _Recipients:
        """Return which subscriber gets which fields of a GPU's reading for these requests."""
        if (recipients := self._recipients.get((gpu, request_ids))) is not None:
            return recipients
        # When the GPUs' positions change, the driver's process polls the old positions until it
        # gets the new plan. Such readings go to nobody.
        answered = {r.id for r in self._poll_requests if r.id in request_ids and gpu in r.gpus}
        recipients = {}
        first_feed = None
        for key, (subscriber, request) in self._subscriptions.items():
            if subscriber.feeds_pipeline:
                first_feed = subscriber = first_feed or subscriber
            if key in answered:
                recipients.setdefault(subscriber, {}).update(dict.fromkeys(request.fields))
        if len(self._recipients) >= 4 * MOST_WATCHES:
            self._recipients.clear()
        self._recipients[gpu, request_ids] = recipients
        return recipients


def _without_up(fields: tuple[str, ...]) -> tuple[str, ...]:
    """Return the fields other than `up`, which every sample has and no driver reads."""
    return tuple(name for name in fields if name != "up")
