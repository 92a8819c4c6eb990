"""A watch, as a program holds it."""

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
"""A group, a group's name, one member or several."""


class Owner(Protocol):
    @property
    def engines(self) -> Sequence[Engine]: ...
    @property
    def watches(self) -> set["Watch"]: ...
    def resolve_fields(self, fields: Names) -> tuple[str, ...]: ...
    def resolve_gpus(self, gpus: Names) -> tuple[str, ...] | None: ...


@dataclass(frozen=True)
class WatchStatistics:
    fields: tuple[str, ...]
    gpus: tuple[str, ...]
    interval: float
    keep_age: float | None
    keep_samples: int | None
    samples: int
    """Read since the watch began."""
    kept: int
    missed: int
    """The sum of `missed` over the results of `since_last_call`."""
    read_seconds: float
    """Spent in the driver on the polls that this watch took part in."""
    skipped: int
    """Polls of a GPU that were due and were not made."""


class Watch:
    """Started by `async with` or by `await`, which return once every GPU has a first sample."""

    feeds_pipeline = False

    def __init__(
        self, owner: Owner, want: WatchRequest, keep_age: float | None, keep_samples: int | None
    ) -> None:
        _check(want, keep_age, keep_samples, owner.engines)
        self._owner = owner
        self._engines = owner.engines
        self._entered = 0
        self._want = want
        self._history = SampleHistory(keep_age, keep_samples)
        self._latest: dict[str, Record] = {}
        self._parts: dict[tuple[str, ...], dict[Series, Record]] = {}
        """Those of each GPU's latest poll."""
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
                await self._subscribe(self._want)
            except BaseException:
                self.unwatch()
                raise
        return self

    def unwatch(self) -> None:
        """Stop polling for this watch. What it has kept can still be read until it expires."""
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
        """Change the settings given, keeping the history and the cursor.

        A bad setting changes nothing. Cancelling only stops the wait for the first new samples.
        """
        self._require_running()
        history, old = self._history, self._want
        want = WatchRequest(
            old.gpus if gpus is ... else self._owner.resolve_gpus(gpus),
            old.fields if fields is ... else self._owner.resolve_fields(fields),
            old.interval if interval is ... else interval,
        )
        age = history.keep_age if keep_age is ... else keep_age
        count = history.keep_samples if keep_samples is ... else keep_samples
        _check(want, age, count, self._engines)
        history.keep_age, history.keep_samples = age, count
        if want != old:
            await self._subscribe(want)

    def latest(self) -> list[Record]:
        """Each GPU's newest sample, then those of its parts. Empty after `unwatch`."""
        own = [self._latest[gpu] for gpu in self._gpu_ids() if gpu in self._latest]
        return own + [part for gpu in own for part in self._parts.get(_place(gpu), {}).values()]

    def since_last_call(self) -> Samples:
        """Every sample not yet returned by this method: each exactly once."""
        samples = self.since(self._cursor)
        self._cursor = samples.cursor
        self._missed += samples.missed
        return samples

    def since(self, cursor: int = 0) -> Samples:
        """What is kept from `cursor` on, for readers that hold their own. Consumes nothing."""
        return self._history.since(cursor, time.monotonic())

    async def wait_new(self) -> None:
        """Return once `since_last_call` has something to tell. WatchClosed if it never will."""
        await self._wait_until(lambda: self._history.added > self._cursor)

    def statistics(self) -> WatchStatistics:
        history = self._history
        history.trim(time.monotonic())
        return WatchStatistics(
            fields=self._want.fields,
            gpus=tuple(self._gpu_ids()),
            interval=self._want.interval,
            keep_age=history.keep_age,
            keep_samples=history.keep_samples,
            samples=history.added - history.skipped,
            kept=len(history),
            missed=self._missed,
            read_seconds=self._read_seconds,
            skipped=history.skipped,
        )

    def deliver(self, records: list[Record], read_seconds: float) -> None:
        """Called by the engine."""
        self._history.add(records, time.monotonic())
        self._parts.update({_place(record): {} for record in records})
        for record in records:
            if "parent" in record.tags:
                self._parts[_place(record)][record.series] = record
            else:
                self._latest[record.tags["id"]] = record
        self._read_seconds += read_seconds
        self._changed.set()

    def note_missed(self, polls: int) -> None:
        """Called by the engine. The poll that follows wakes whoever waits."""
        self._history.skip(polls)

    def kept(self) -> int:
        """Called by the engine."""
        return len(self._history)

    def _gpu_ids(self) -> list[str]:
        return [gpu for engine in self._engines for gpu in engine.ids(self._want)]

    async def _subscribe(self, want: WatchRequest) -> None:
        if not self._owner.engines:
            raise WatchClosed("the connection to the GPUs is closed")
        for engine in self._owner.engines:
            engine.subscribe(self, [want])
        self._want = want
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


def _place(sample: Record) -> tuple[str, ...]:
    """What a GPU's parts have in common with it."""
    return tuple(sample.tags.get(tag, "") for tag in ("vendor", "index", "pci"))


def _check(
    want: WatchRequest, keep_age: float | None, keep_samples: int | None, engines: Sequence[Engine]
) -> None:
    interval = want.interval
    if isinstance(interval, str) or not SHORTEST_INTERVAL <= interval <= LONGEST_INTERVAL:
        raise ValueError(
            f"interval is in seconds, from {SHORTEST_INTERVAL} to {LONGEST_INTERVAL:.0f}, "
            f"not {interval!r}"
        )
    lookup.require_pace(want.fields, interval, (engine.driver for engine in engines))
    if keep_age is not None and not keep_age > 0:
        raise ValueError(f"keep_age is seconds above 0, or None for no limit, not {keep_age!r}")
    if keep_samples is not None and not 1 <= keep_samples <= MOST_SAMPLES_PER_GPU:
        raise ValueError(
            f"keep_samples is from 1 to {MOST_SAMPLES_PER_GPU}, or None, not {keep_samples!r}"
        )
