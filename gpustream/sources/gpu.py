"""The sources that watch real GPUs: `auto`, `nvml` and `amdsmi`."""

import math
from contextlib import nullcontext
from typing import Annotated, Any, ClassVar

import anyio

from gpustream.component import Check
from gpustream.drivers.protocol import Tags
from gpustream.errors import UnknownName
from gpustream.faults.driver_events import DriverEventBuffer
from gpustream.fields import lookup
from gpustream.fields.catalog import CATALOG
from gpustream.options import Duration, Options, Place, between, not_empty
from gpustream.records import Record, Value
from gpustream.sources.base import Batch, Source, SourceContext, SourceOptions, services_of
from gpustream.units import format_duration
from gpustream.watch.engine import LONGEST_INTERVAL, SHORTEST_INTERVAL, WatchRequest
from gpustream.watch.feed import Feed
from gpustream.watch.selectors import parse_selection, resolve
from gpustream.wording import counted


def _field_or_set(name: str) -> str:
    try:
        lookup.expand([name], str)
    except UnknownName:
        if lookup.value_type(name):
            raise ValueError("no GPU has this field; a transform or `internal` adds it") from None
        raise ValueError(f"unknown field; {lookup.suggestion(name)}") from None
    return name


def _selectors(texts: tuple[str, ...]) -> tuple[str, ...]:
    parse_selection(texts)
    return texts


def _few(watches: tuple[object, ...]) -> tuple[object, ...]:
    if len(watches) > 64:
        raise ValueError("a source can have at most 64 watches")
    return watches


Fields = Annotated[tuple[Annotated[str, _field_or_set], ...], not_empty]
Selectors = Annotated[tuple[str, ...], _selectors]
Interval = Annotated[Duration, between(SHORTEST_INTERVAL, LONGEST_INTERVAL, format_duration)]


class WatchOptions(Options):
    fields: Fields
    """Fields and sets, under any of their names."""
    gpus: Selectors | None = None
    """Indexes, UUIDs or PCI addresses. Default: the source's."""
    interval: Interval | None = None
    """Between polls. Default: the source's."""


class GpuOptions(SourceOptions):
    gpus: Selectors = ("all",)
    """Indexes, UUIDs or PCI addresses. One that is not here is an error at the start. Each vendor
    counts from 0."""
    fields: Fields = ("default",)
    """Fields and sets, under any of their names."""
    interval: Interval = 1.0
    """Between polls; at least 200 ms with profiling fields."""
    watches: Annotated[tuple[WatchOptions, ...], _few] = ()
    """Up to 64 more, each with its own fields."""
    events: bool = True
    """Whether to report the driver's events."""


class GpuSource(Source):
    options: GpuOptions
    driver: ClassVar[str] = "auto"
    has_dcgms_fields: ClassVar[bool] = False
    _open_feed: Feed | None = None
    _earlier_missed_polls = 0

    def check(self, check: Check) -> None:
        for number, watch in enumerate(self._watches()):
            place: Place = ("watches", number - 1) if number else ()
            for at, name in enumerate(() if self.has_dcgms_fields else watch.fields):
                if outsiders := set(lookup.expand([name], str)) - CATALOG.keys():
                    why = lookup.suggestion(name if "," not in name else outsiders.pop())
                    check.error(f"unknown field; {why}", *place, "fields", at)
            try:
                fields = lookup.expand(watch.fields, str)
                lookup.require_pace(fields, self._interval(watch), [self.driver])
            except ValueError as error:
                check.error(str(error), *place if watch.interval else (), "interval")

    def fields(self) -> set[str] | None:
        names = {"up"}.union(*(lookup.expand(watch.fields, str) for watch in self._watches()))
        # Only DCGM knows the name of one that is given by its id.
        return None if any(name.isdigit() for name in names) else names

    def intervals(self) -> dict[str, float]:
        intervals: dict[str, float] = {}
        for watch in sorted(self._watches(), key=self._interval):
            intervals |= dict.fromkeys(lookup.expand(watch.fields, str), self._interval(watch))
        return intervals | {"up": self.options.interval}

    def driver_options(self) -> dict[str, Any]:
        return {}

    async def probe(self, context: SourceContext) -> str:
        await super().probe(context)
        return f"found {counted(len(services_of(context).engines.gpus()), 'GPU')}"

    async def open(self, context: SourceContext) -> None:
        engines = await services_of(context).engines.open(self.driver, self.driver_options())
        gpus = [gpu for engine in engines for gpu in engine.gpus]
        self._dcgms = engines[0].other_fields.get
        for name in (name for watch in self._watches() for name in watch.fields):
            if (found := lookup.find(name)) and found[1] and not name.isdigit():
                for engine in engines:
                    engine.notices.spellings[found[0].name] = name
        self._feed = Feed(engines, [self._want(*pair, gpus) for pair in enumerate(self._watches())])
        self._open_feed = self._feed
        self._on_vendor_opened = services_of(context).engines.on_vendor_opened
        if self.driver == "auto":
            self._on_vendor_opened.add(self._feed.add)
        self._deduplicator, self._events = (
            services_of(context).deduplicator,
            DriverEventBuffer(services_of(context).deduplicator),
        )

    async def read(self) -> Batch | None:
        while True:
            records = []
            due = self._events.due()
            with anyio.CancelScope(deadline=due) if due < math.inf else nullcontext():
                records = await self._feed.take()
            if records := self._events.sift(self._own(records), anyio.current_time()):
                return Batch(records)

    def remaining(self) -> Batch:
        self._feed.catch_up()
        now = anyio.current_time()
        records = self._own(self._feed.take_nowait())
        return Batch(self._events.sift(records, now) + self._events.flush(now))

    def blind_spot(self) -> str | None:
        if spot := self._feed.blind_spot():
            return spot
        if not self._deduplicator.logs and (deaf := self._feed.deaf_gpus()):
            return f"the driver gives no events for GPU {','.join(deaf)}, and no log is followed"
        return None

    def figures(self) -> dict[str, Value]:
        missed = self._open_feed.missed_polls if self._open_feed else 0
        return {"polls_missed": self._earlier_missed_polls + missed}

    async def close(self) -> None:
        self._earlier_missed_polls += self._feed.missed_polls
        self._open_feed = None
        self._on_vendor_opened.discard(self._feed.add)
        self._feed.close()

    def selection(self) -> list[str]:
        """Return every name by which its watches choose GPUs."""
        return sorted({name for one in self._watches() for name in one.gpus or self.options.gpus})

    def _own(self, records: list[Record]) -> list[Record]:
        """Without those that another source gives."""
        return records

    def _watches(self) -> tuple[WatchOptions, ...]:
        return WatchOptions(fields=self.options.fields), *self.options.watches

    def _interval(self, watch: WatchOptions) -> float:
        return watch.interval or self.options.interval

    def _want(self, number: int, watch: WatchOptions, gpus: list[Tags]) -> WatchRequest:
        ids = resolve(gpus, parse_selection(watch.gpus or self.options.gpus))
        fields, interval = lookup.expand(watch.fields, self._dcgms), self._interval(watch)
        name = f"{self.options.name}/{number}" if number else str(self.options.name)
        return WatchRequest(ids, fields, interval, self.options.events, name)


class NvmlSource(GpuSource):
    driver = "nvml"


class AmdSmiSource(GpuSource):
    driver = "amdsmi"
