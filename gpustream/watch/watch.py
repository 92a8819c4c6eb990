"""Defines the `Watch` through which a program that uses the Python library reads samples."""

import time
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, Protocol, Self

import anyio
import anyio.lowlevel

from gpustream.errors import WatchClosed
from gpustream.fields import lookup
from gpustream.records import Record, Series
from gpustream.watch.engine import LONGEST_INTERVAL, SHORTEST_INTERVAL, Engine, WatchRequest
from gpustream.watch.groups import Group
from gpustream.watch.history import MOST_SAMPLES_PER_GPU, SampleHistory, Samples

Names = Group | str | int | Iterable[str | int]
"""Fields or GPUs can be given as a group, a group's name, one member or a list of members."""


class WatchOwner(Protocol):
    """This is what a watch needs of the `Gpus` that made it, which documents these members."""

    @property
    def engines(self) -> Sequence[Engine]: ...
    @property
    def watches(self) -> set["Watch"]: ...
    def resolve_fields(self, fields: Names) -> tuple[str, ...]: ...
    def resolve_gpus(self, gpus: Names) -> tuple[str, ...] | None: ...


@dataclass(frozen=True)
class WatchStatistics:
    """This holds a watch's settings and totals at one moment."""

    fields: tuple[str, ...]
    gpus: tuple[str, ...]
    interval: float
    keep_age: float | None
    keep_samples: int | None
    samples: int
    """This counts the samples that have been read since the watch began."""
    kept: int
    """This counts the samples that the watch holds now."""
    missed: int
    """This is the sum of `missed` over all the results of `since_last_call`."""
    read_seconds: float
    """This is the time that the driver has spent on the polls that this watch took part in."""
    skipped: int
    """This counts the polls of a GPU that were due but were not made."""


class Watch:
    """A watch polls some fields of some GPUs at an interval, and keeps the recent samples.

    Start it with `async with` or `await`. Both return once every GPU has a first sample.
    """

    feeds_pipeline = False

    def __init__(
        self,
        owner: WatchOwner,
        request: WatchRequest,
        keep_age: float | None,
        keep_samples: int | None,
    ) -> None:
        _check_settings(request, keep_age, keep_samples, owner.engines)
        self._owner = owner
        self._engines = owner.engines
        self._entered = 0
        self._request = request
        self._history = SampleHistory(keep_age, keep_samples)
        self._latest: dict[str, Record] = {}
        self._parts: dict[tuple[str, ...], dict[Series, Record]] = {}
        """This holds, for each GPU, the samples of its parts from its latest poll."""
        self._cursor = 0
        self._missed = 0
        self._read_seconds = 0.0
        self._changed = anyio.Event()

    def __await__(self) -> Generator[Any, None, Self]:
        return self._start().__await__()

    async def __aenter__(self) -> Self:
        await self._start()
        self._entered += 1
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._entered -= 1
        if not self._entered:
            self.unwatch()

    async def _start(self) -> Self:
        if self not in self._owner.watches:
            self._owner.watches.add(self)
            try:
                await self._subscribe(self._request)
            except BaseException:
                self.unwatch()
                raise
        return self

    def unwatch(self) -> None:
        """Stop polling for this watch. Its kept samples can still be read until they expire."""
        for engine in self._owner.engines:
            engine.subscribe(self, ())
        self._owner.watches.discard(self)
        self._latest.clear()
        self._changed.set()

    async def update(
        self,
        *,
        fields: Names | EllipsisType = ...,
        gpus: Names | EllipsisType = ...,
        interval: float | EllipsisType = ...,
        keep_age: float | EllipsisType | None = ...,
        keep_samples: int | EllipsisType | None = ...,
    ) -> None:
        """Change the given settings, and keep the history and the cursor.

        If a setting is bad, nothing changes. Cancelling only ends the wait for the first new
        samples.
        """
        self._require_running()
        history, old = self._history, self._request
        request = WatchRequest(
            old.gpus if gpus is ... else self._owner.resolve_gpus(gpus),
            old.fields if fields is ... else self._owner.resolve_fields(fields),
            old.interval if interval is ... else interval,
        )
        age = history.keep_age if keep_age is ... else keep_age
        count = history.keep_samples if keep_samples is ... else keep_samples
        _check_settings(request, age, count, self._engines)
        history.keep_age, history.keep_samples = age, count
        if request != old:
            await self._subscribe(request)

    def latest(self) -> list[Record]:
        """Return each GPU's newest sample, followed by those of the GPUs' parts.

        The list is empty after `unwatch`.
        """
        of_gpus = [self._latest[gpu] for gpu in self._gpu_ids() if gpu in self._latest]
        return of_gpus + [
            part for gpu in of_gpus for part in self._parts.get(_gpu_key(gpu), {}).values()
        ]

    def since_last_call(self) -> Samples:
        """Return the samples that this method has not yet returned, so each comes exactly once."""
        samples = self.since(self._cursor)
        self._cursor = samples.cursor
        self._missed += samples.missed
        return samples

    def since(self, cursor: int = 0) -> Samples:
        """Return the kept samples from `cursor` on, for a reader that tracks its own cursor.

        This does not affect `since_last_call`.
        """
        return self._history.since(cursor, time.monotonic())

    async def wait_new(self) -> None:
        """Wait until `since_last_call` has new or missed samples to report.

        This raises WatchClosed if the watch stops first.
        """
        await self._wait_until(lambda: self._history.added > self._cursor)

    def statistics(self) -> WatchStatistics:
        """Return the watch's present settings and totals."""
        history = self._history
        history.trim(time.monotonic())
        return WatchStatistics(
            fields=self._request.fields,
            gpus=tuple(self._gpu_ids()),
            interval=self._request.interval,
            keep_age=history.keep_age,
            keep_samples=history.keep_samples,
            samples=history.added - history.skipped,
            kept=len(history),
            missed=self._missed,
            read_seconds=self._read_seconds,
            skipped=history.skipped,
        )

    def deliver(self, records: list[Record], read_seconds: float) -> None:
        """Store new samples, and wake whoever is waiting. Only the engine calls this."""
        self._history.add(records, time.monotonic())
        self._parts.update({_gpu_key(record): {} for record in records})
        for record in records:
            if "parent" in record.tags:
                self._parts[_gpu_key(record)][record.series] = record
            else:
                self._latest[record.tags["id"]] = record
        self._read_seconds += read_seconds
        self._changed.set()

    def note_missed(self, polls: int) -> None:
        """Count skipped polls. Only the engine calls this, and the next poll wakes any waiters."""
        self._history.skip(polls)

    def kept(self) -> int:
        """Return the number of samples that the watch holds. Only the engine calls this."""
        return len(self._history)

    def _gpu_ids(self) -> list[str]:
        return [gpu for engine in self._engines for gpu in engine.ids(self._request)]

    async def _subscribe(self, request: WatchRequest) -> None:
        """Subscribe to every engine with this request, and wait for a sample of each GPU."""
        if not self._owner.engines:
            raise WatchClosed("the connection to the GPUs is closed")
        for engine in self._owner.engines:
            engine.subscribe(self, [request])
        self._request = request
        self._latest.clear()
        await self._wait_until(lambda: self._latest.keys() >= set(self._gpu_ids()))

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        await anyio.lowlevel.checkpoint()
        while not condition():
            self._require_running()
            if self._changed.is_set():
                self._changed = anyio.Event()
            await self._changed.wait()

    def _require_running(self) -> None:
        if self not in self._owner.watches:
            raise WatchClosed("the watch is not running")


def _gpu_key(sample: Record) -> tuple[str, ...]:
    """Return a key that is the same for the samples of a GPU and of all its parts."""
    return tuple(sample.tags.get(tag, "") for tag in ("vendor", "index", "pci"))


def _check_settings(
    request: WatchRequest,
    keep_age: float | None,
    keep_samples: int | None,
    engines: Sequence[Engine],
) -> None:
    """Raise ValueError if a watch's interval or limits are out of range."""
    interval = request.interval
    if isinstance(interval, str) or not SHORTEST_INTERVAL <= interval <= LONGEST_INTERVAL:
        raise ValueError(
            f"interval is in seconds, from {SHORTEST_INTERVAL} to {LONGEST_INTERVAL:.0f}, "
            f"not {interval!r}"
        )
    lookup.check_interval(request.fields, interval, (engine.driver for engine in engines))
    if keep_age is not None and not keep_age > 0:
        raise ValueError(f"keep_age is seconds above 0, or None for no limit, not {keep_age!r}")
    if keep_samples is not None and not 1 <= keep_samples <= MOST_SAMPLES_PER_GPU:
        raise ValueError(
            f"keep_samples is from 1 to {MOST_SAMPLES_PER_GPU}, or None, not {keep_samples!r}"
        )
