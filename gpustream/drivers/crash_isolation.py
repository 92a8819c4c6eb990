"""Finds the GPU whose calls crash the driver process, so that the others can be read without it.

After a crash, each new process wraps its driver in `TracedDriver`, which tells the agent when each
call begins and ends. If that process crashes with a call in progress for exactly one GPU,
`CrashIsolation` bans the GPU, and later processes do not attach it until the ban ends. Each repeat
makes the ban four times as long, up to an hour. Tracing costs two messages for each call, so it
stops ten minutes after the last crash or ban.
"""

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
    """This runs in the agent. It tracks the calls in progress, and bans the GPUs that crash."""

    def __init__(self) -> None:
        self._in_call: set[int] = set()
        # This maps a GPU to the time at which its ban ends, and to the ban's length in seconds.
        self._bans: dict[int, tuple[float, float]] = {}
        self._traced_until = 0.0

    def options(self) -> dict[str, object]:
        """Return the driver options for the next process. A `banned` key turns tracing on."""
        self._in_call.clear()
        if time.monotonic() > self._traced_until:
            self._bans.clear()
            return {}
        return {"banned": {gpu: until for gpu, (until, _) in self._bans.items()}}

    def note_call(self, gpu: int, begins: bool) -> None:
        """Note that a call for this GPU has begun or ended."""
        if begins:
            self._in_call.add(gpu)
        else:
            self._in_call.discard(gpu)

    def note_crash(self) -> None:
        """Turn tracing on, and ban a GPU if it was the only one with a call in progress."""
        now, seconds = time.monotonic(), 0.0
        if len(self._in_call) == 1:
            gpu = self._in_call.pop()
            before = self._bans.get(gpu, (0, 0))[1]
            seconds = min(max(4 * before, _FIRST_BAN_SECONDS), _LONGEST_BAN_SECONDS)
            self._bans[gpu] = now + seconds, seconds
        self._traced_until = max(self._traced_until, now + seconds + _TRACE_SECONDS)


class TracedDriver(Driver):
    """This wraps the driver after a crash, and tells the agent which GPU each call is for."""

    def __init__(self, driver: Driver, tell: Callable[[int, bool], None]) -> None:
        super().__init__(driver.options)
        for attribute in ("vendor", "fields", "means", "has_history"):
            setattr(self, attribute, getattr(driver, attribute))
        self._driver, self._tell = driver, tell
        self._turn = threading.Lock()
        self._ends = max(time.monotonic(), 0, *self.options["banned"].values()) + _TRACE_SECONDS

    def open(self) -> str:
        return self._driver.open()

    def entities(self) -> list[Tags]:
        return self._driver.entities()

    def attach(self, position: int) -> None:
        if time.monotonic() < self.options["banned"].get(position, 0):
            raise GpuLost(
                "calls for it have crashed the driver's library, so it is skipped for now"
            )
        with self._one_at_a_time(), self._traced(position):
            self._driver.attach(position)

    def read(self, position: int, fields: tuple[str, ...]) -> Readout:
        with self._traced(position):
            return self._driver.read(position, fields)

    def parts(self, position: int, fields: tuple[str, ...]) -> Parts:
        with self._traced(position):
            return self._driver.parts(position, fields)

    def is_stale(self) -> bool:
        return self._driver.is_stale()

    def other_fields(self) -> dict[str, str]:
        return self._driver.other_fields()

    def plan(self, intervals: Mapping[int, Mapping[str, float]]) -> None:
        self._driver.plan(intervals)

    def listen(self, position: int) -> Status | None:
        with self._one_at_a_time(), self._traced(position):
            return self._driver.listen(position)

    def wait_events(self, seconds: float) -> list[DriverEvent]:
        return self._driver.wait_events(seconds)

    def forget_events(self) -> None:
        self._driver.forget_events()

    def close(self) -> None:
        self._driver.close()

    @contextlib.contextmanager
    def _one_at_a_time(self) -> Iterator[None]:
        """Wait briefly for other GPUs' calls to end, and then make this one.

        A crash during two calls at once could be blamed on neither GPU. The wait is limited because
        the other call may hang.
        """
        has_turn = self._turn.acquire(timeout=_TURN_SECONDS)
        try:
            yield
        finally:
            if has_turn:
                self._turn.release()

    @contextlib.contextmanager
    def _traced(self, position: int) -> Iterator[None]:
        """Tell the agent when the enclosed call begins and ends, unless tracing has expired."""
        if is_traced := time.monotonic() < self._ends:
            self._tell(position, True)
        try:
            yield
        finally:
            if is_traced:
                self._tell(position, False)
