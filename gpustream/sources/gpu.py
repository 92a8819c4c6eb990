"""Implements the sources that watch real GPUs: `auto`, `nvml` and `amdsmi`.

The `dcgm` and `simulated` sources are built on the same class, with another driver.
"""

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
    """Return the name if it is that of a GPU's field or a set, and otherwise raise ValueError."""
    try:
        lookup.expand([name], str)
    except UnknownName:
        if lookup.value_type(name):
            raise ValueError("no GPU has this field; a transform or `internal` adds it") from None
        raise ValueError(f"unknown field; {lookup.suggestion(name)}") from None
    return name


def _selectors(texts: tuple[str, ...]) -> tuple[str, ...]:
    """Return the texts if each is a valid way to choose GPUs, and otherwise raise ValueError."""
    parse_selection(texts)
    return texts


def _at_most_64(watches: tuple[object, ...]) -> tuple[object, ...]:
    if len(watches) > 64:
        raise ValueError("a source can have at most 64 watches")
    return watches


Fields = Annotated[tuple[Annotated[str, _field_or_set], ...], not_empty]
Selectors = Annotated[tuple[str, ...], _selectors]
Interval = Annotated[Duration, between(SHORTEST_INTERVAL, LONGEST_INTERVAL, format_duration)]


class WatchOptions(Options):
    """A watch polls a list of fields on some GPUs at its own interval."""

    fields: Fields
    """The fields and sets to poll, under any of their names."""
    gpus: Selectors | None = None
    """The GPUs to watch, by index, UUID or PCI address. Default: the source's `gpus`."""
    interval: Interval | None = None
    """The time between two polls. Default: the source's `interval`."""


class GpuOptions(SourceOptions):
    """These are the options of every source that polls GPUs."""

    gpus: Selectors = ("all",)
    """The GPUs to watch, by index, UUID or PCI address. Naming a GPU that the node lacks is an
    error at the start. Each vendor's indexes count from 0."""
    fields: Fields = ("default",)
    """The fields and sets to poll, under any of their names."""
    interval: Interval = 1.0
    """The time between two polls. With profiling fields it must be at least 200 ms."""
    watches: Annotated[tuple[WatchOptions, ...], _at_most_64] = ()
    """Up to 64 further watches, each with its own fields, GPUs and interval."""
    events: bool = True
    """Whether to report the driver's events."""


def _require_catalog_fields(check: Check, watch: WatchOptions, place: Place) -> None:
    """Report each of a watch's fields that only DCGM has."""
    for at, name in enumerate(watch.fields):
        if unknown := set(lookup.expand([name], str)) - CATALOG.keys():
            why = lookup.suggestion(name if "," not in name else unknown.pop())
            check.error(f"unknown field; {why}", *place, "fields", at)


class GpuSource(Source):
    """This is the `auto` source, which polls the GPUs of every vendor that it finds.

    A subclass sets `driver` to use one driver only.
    """

    options: GpuOptions
    driver: ClassVar[str] = "auto"
    has_dcgms_fields: ClassVar[bool] = False
    """This is true if the source accepts DCGM's fields that are not in gpustream's catalog."""
    _open_feed: Feed | None = None
    _earlier_missed_polls = 0

    def check(self, check: Check) -> None:
        for number, watch in enumerate(self._watches()):
            place: Place = ("watches", number - 1) if number else ()
            if not self.has_dcgms_fields:
                _require_catalog_fields(check, watch, place)
            try:
                fields = lookup.expand(watch.fields, str)
                lookup.check_interval(fields, self._interval(watch), [self.driver])
            except ValueError as error:
                interval_place = place if watch.interval else ()
                check.error(str(error), *interval_place, "interval")

    def fields(self) -> set[str] | None:
        names = {"up"}.union(*(lookup.expand(watch.fields, str) for watch in self._watches()))
        # Only DCGM knows the name of a field that is given by its numeric id.
        return None if any(name.isdigit() for name in names) else names

    def intervals(self) -> dict[str, float]:
        intervals: dict[str, float] = {}
        for watch in sorted(self._watches(), key=self._interval):
            intervals |= dict.fromkeys(lookup.expand(watch.fields, str), self._interval(watch))
        return intervals | {"up": self.options.interval}

    def driver_options(self) -> dict[str, Any]:
        """Return the options with which the driver is opened in its own process."""
        return {}

    async def probe(self, context: SourceContext) -> str:
        await super().probe(context)
        return f"found {counted(len(services_of(context).engines.gpus()), 'GPU')}"

    async def open(self, context: SourceContext) -> None:
        engines = await services_of(context).engines.open(self.driver, self.driver_options())
        gpus = [gpu for engine in engines for gpu in engine.gpus]
        self._dcgm_field_name = engines[0].other_fields.get
        for name in (name for watch in self._watches() for name in watch.fields):
            if (found := lookup.find(name)) and found[1] and not name.isdigit():
                for engine in engines:
                    engine.status_log.spellings[found[0].name] = name
        self._feed = Feed(
            engines, [self._watch_request(*pair, gpus) for pair in enumerate(self._watches())]
        )
        self._open_feed = self._feed
        self._on_vendor_opened = services_of(context).engines.on_vendor_opened
        if self.driver == "auto":
            self._on_vendor_opened.add(self._feed.add)
        self._deduplicator = services_of(context).deduplicator
        self._events = DriverEventBuffer(self._deduplicator)

    async def read(self) -> Batch | None:
        while True:
            records = []
            due = self._events.due()
            with anyio.CancelScope(deadline=due) if due < math.inf else nullcontext():
                records = await self._feed.take()
            if records := self._events.add_records(
                self._without_duplicates(records), anyio.current_time()
            ):
                return Batch(records)

    def remaining(self) -> Batch:
        self._feed.catch_up()
        now = anyio.current_time()
        records = self._without_duplicates(self._feed.take_nowait())
        return Batch(self._events.add_records(records, now) + self._events.flush(now))

    def blind_spot(self) -> str | None:
        if spot := self._feed.blind_spot():
            return spot
        if not self._deduplicator.logs and (deaf := self._feed.gpus_without_events()):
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
        """Return every index, UUID or address by which the source's watches choose GPUs."""
        return sorted(
            {name for watch in self._watches() for name in watch.gpus or self.options.gpus}
        )

    def _without_duplicates(self, records: list[Record]) -> list[Record]:
        """Return the records, less any that another source also reports."""
        return records

    def _watches(self) -> tuple[WatchOptions, ...]:
        """Return all the watches, beginning with the one that the source's own options describe."""
        return WatchOptions(fields=self.options.fields), *self.options.watches

    def _interval(self, watch: WatchOptions) -> float:
        return watch.interval or self.options.interval

    def _watch_request(self, number: int, watch: WatchOptions, gpus: list[Tags]) -> WatchRequest:
        """Build the engine's request for one watch, with its GPUs and fields resolved."""
        ids = resolve(gpus, parse_selection(watch.gpus or self.options.gpus))
        fields, interval = lookup.expand(watch.fields, self._dcgm_field_name), self._interval(watch)
        name = f"{self.options.name}/{number}" if number else str(self.options.name)
        return WatchRequest(ids, fields, interval, self.options.events, name)


class NvmlSource(GpuSource):
    """This is the `nvml` source, which polls NVIDIA GPUs only."""

    driver = "nvml"


class AmdSmiSource(GpuSource):
    """This is the `amdsmi` source, which polls AMD GPUs only."""

    driver = "amdsmi"
