"""One driver's GPUs, shared by everyone who watches them."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from gpustream.drivers.protocol import Tags
from gpustream.drivers.schedule import Request
from gpustream.drivers.supervisor import Supervisor
from gpustream.drivers.wire import Reading
from gpustream.health.xid import xid_event
from gpustream.records import Record, Value
from gpustream.watch.notices import Notices
from gpustream.watch.selectors import Selection, select
from gpustream.wording import counted

logger = logging.getLogger(__name__)

SHORTEST_INTERVAL = 0.01
LONGEST_INTERVAL = 86400.0
MOST_WATCHES = 256


class Want(NamedTuple):
    gpus: Selection
    fields: tuple[str, ...]
    interval: float


class Subscriber(Protocol):
    """Gets one sample per GPU and poll, with the fields of all its wants that were due."""

    @property
    def feeds_pipeline(self) -> bool:
        """Those that do are one stream: between them they get each value and event once."""

    def deliver(self, records: list[Record], read_seconds: float) -> None: ...


class _Share(NamedTuple):
    subscriber: Subscriber
    fields: tuple[str, ...]
    offset_us: int


class Engine:
    def __init__(self, driver: str, options: Mapping[str, Any], host: str) -> None:
        self.driver = driver
        self.versions = ""
        self.gpus: dict[str, Tags] = {}
        self.notices = Notices(driver)
        self.supervisor = Supervisor(driver, options, self)
        self._host = host
        self._ids = itertools.count()
        self._wants: dict[int, tuple[Subscriber, Want]] = {}
        self._requests: list[Request] = []
        self._shares: dict[tuple[int, ...], list[_Share]] = {}

    def subscribe(self, subscriber: Subscriber, wants: Sequence[Want]) -> None:
        """Replace the subscriber's wants. New ones are polled at once."""
        others = {key: entry for key, entry in self._wants.items() if entry[0] is not subscriber}
        if len(others) + len(wants) > MOST_WATCHES:
            raise ValueError(f"there can be at most {MOST_WATCHES} watches on one driver")
        self._wants = others | {next(self._ids): (subscriber, want) for want in wants}
        self._replan()

    def _replan(self) -> None:
        gpus = list(self.gpus.values())
        self._requests = [
            Request(key, ids, _without_up(want.fields), round(want.interval * 1e9))
            for key, (_, want) in self._wants.items()
            if (ids := tuple(gpu["id"] for gpu in select(gpus, want.gpus)))
        ]
        self._shares.clear()
        self.supervisor.plan(self._requests)

    def on_opened(self, gpus: list[Tags], versions: str) -> None:
        tagged = {gpu["id"]: {"host": self._host} | gpu for gpu in gpus}
        if (tagged, versions) != (self.gpus, self.versions):
            logger.info("%s: %s (%s)", self.driver, counted(len(gpus), "GPU"), versions)
        self.gpus, self.versions = tagged, versions
        self._replan()

    def on_readings(self, readings: list[Reading]) -> None:
        self.notices.note(readings, self.gpus)
        deliveries: dict[Subscriber, list[Record]] = {}
        for reading in readings:
            tags, read = self.gpus[reading.gpu], reading.values
            for subscriber, fields, offset_us in self._shares_of(tuple(reading.requests)):
                if reading.problem and offset_us:
                    continue
                values: dict[str, Value] = {"up": 0 if reading.problem else 1}
                values.update({name: read[name] for name in fields if name in read})
                record = Record("sample", reading.time_us + offset_us, tags, values)
                deliveries.setdefault(subscriber, []).append(record)
        seconds = sum(reading.seconds for reading in readings)
        for subscriber, records in deliveries.items():
            subscriber.deliver(records, seconds)

    def on_xid(self, gpu: str, time_us: int, code: int) -> None:
        for request in self._requests:
            subscriber = self._wants[request.id][0]
            if subscriber.feeds_pipeline and gpu in request.gpus:
                subscriber.deliver([xid_event(time_us, self.gpus[gpu], code)], 0.0)
                return

    def _shares_of(self, request_ids: tuple[int, ...]) -> list[_Share]:
        """Who gets which fields of a poll that answers these requests."""
        if (shares := self._shares.get(request_ids)) is not None:
            return shares
        asked: dict[Subscriber, dict[str, None]] = {}
        for key, (subscriber, want) in self._wants.items():
            if key in request_ids:
                asked.setdefault(subscriber, {}).update(dict.fromkeys(want.fields))
        shares = []
        streamed: set[str] = set()
        feeds = 0
        for subscriber, fields in asked.items():
            if not subscriber.feeds_pipeline:
                shares.append(_Share(subscriber, tuple(fields), 0))
            elif (rest := tuple(name for name in fields if name not in streamed)) or not feeds:
                # A microsecond apart, since tags and time identify a record.
                shares.append(_Share(subscriber, rest, offset_us=feeds))
                streamed.update(rest)
                feeds += 1
        if len(self._shares) >= 4 * MOST_WATCHES:
            self._shares.clear()
        self._shares[request_ids] = shares
        return shares


def _without_up(fields: tuple[str, ...]) -> tuple[str, ...]:
    """Every sample has it, and no driver reads it."""
    return tuple(name for name in fields if name != "up")
