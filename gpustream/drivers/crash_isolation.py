"""Finds the GPU whose calls crash the driver process, so that the others can be read without it."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from gpustream.drivers.protocol import Driver, DriverEvent, GpuLost, Parts, Readout, Status, Tags

_FIRST_BAN_SECONDS = 10.0
_LONGEST_BAN_SECONDS = 3600.0
_TRACE_SECONDS = 600.0
_TURN_SECONDS = 2.0


class CrashIsolation:
    """In the agent."""

    def __init__(self) -> None:
        self._inside: set[int] = set()
        self._bans: dict[int, tuple[float, float]] = {}  # until when, and for how long
        self._traced_until = 0.0

    def options(self) -> dict[str, object]:
        """For the next process."""
        self._inside.clear()
        if time.monotonic() > self._traced_until:
            self._bans.clear()
            return {}
        return {"banned": {gpu: until for gpu, (until, _) in self._bans.items()}}

    def note_call(self, gpu: int, begins: bool) -> None:
        (self._inside.add if begins else self._inside.discard)(gpu)

    def note_crash(self) -> None:
        now, seconds = time.monotonic(), 0.0
        if len(self._inside) == 1:
            before = self._bans.get(gpu := self._inside.pop(), (0, 0))[1]
            seconds = min(max(4 * before, _FIRST_BAN_SECONDS), _LONGEST_BAN_SECONDS)
            self._bans[gpu] = now + seconds, seconds
        self._traced_until = max(self._traced_until, now + seconds + _TRACE_SECONDS)


class Traced(Driver):
    """In a process that follows a crash: tells the agent which GPU each call is for."""

    def __init__(self, driver: Driver, tell: Callable[[int, bool], None]) -> None:
        super().__init__(driver.options)
        for fact in ("vendor", "fields", "means", "has_history"):
            setattr(self, fact, getattr(driver, fact))
        self._driver, self._tell = driver, tell
        self._turn = threading.Lock()
        self._ends = max(time.monotonic(), 0, *self.options["banned"].values()) + _TRACE_SECONDS

    def open(self) -> str:
        return self._driver.open()

    def entities(self) -> list[Tags]:
        return self._driver.entities()

    def attach(self, position: int) -> None:
        if time.monotonic() < self.options["banned"].get(position, 0):
            raise GpuLost("asking it anything has crashed the driver's library")
        with self._alone(), self._telling(position):
            self._driver.attach(position)

    def read(self, position: int, fields: tuple[str, ...]) -> Readout:
        with self._telling(position):
            return self._driver.read(position, fields)

    def parts(self, position: int, fields: tuple[str, ...]) -> Parts:
        with self._telling(position):
            return self._driver.parts(position, fields)

    def is_stale(self) -> bool:
        return self._driver.is_stale()

    def other_fields(self) -> dict[str, str]:
        return self._driver.other_fields()

    def plan(self, intervals: Mapping[int, Mapping[str, float]]) -> None:
        self._driver.plan(intervals)

    def listen(self, position: int) -> Status | None:
        with self._alone(), self._telling(position):
            return self._driver.listen(position)

    def wait_events(self, seconds: float) -> list[DriverEvent]:
        return self._driver.wait_events(seconds)

    def forget_events(self) -> None:
        self._driver.forget_events()

    def close(self) -> None:
        self._driver.close()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """With two calls at once, a crash would accuse neither. But one may hang."""
        has_turn = self._turn.acquire(timeout=_TURN_SECONDS)
        try:
            yield
        finally:
            if has_turn:
                self._turn.release()

    @contextlib.contextmanager
    def _telling(self, position: int) -> Iterator[None]:
        if is_told := time.monotonic() < self._ends:
            self._tell(position, True)
        try:
            yield
        finally:
            if is_told:
                self._tell(position, False)
