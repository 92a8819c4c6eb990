"""Keeps what a device needs from one poll to the next.

That is the answers of costly calls, the last value of each counter that a rate is computed from,
and the calls that run in the background.
"""

import threading
from collections.abc import Callable, Mapping
from functools import cache
from time import monotonic
from typing import Any

from gpustream.drivers.protocol import Status
from gpustream.drivers.table import Call

_SETTING_SECONDS = 60.0
SLOW_SECONDS = 4.5
"""A costly health reading is reused for this long, so a watch at 5 s or slower always gets a new
one."""


class DeviceCache:
    """This is the base of each vendor's device class, and holds its state between polls."""

    def __init__(self) -> None:
        self.intervals: Mapping[str, float] = {}
        """This maps each watched field to the seconds between its polls."""
        self.cached_answers: dict[Call, tuple[float, Any]] = {}
        self.background_calls: dict[Call, _BackgroundCall] = {}
        self._totals: dict[tuple[str, int], tuple[float, int]] = {}

    def is_recent(self, field: str, then: float) -> bool:
        """Return whether `then` can be the field's previous poll, with no gap in polling since."""
        return monotonic() - then < 3 * self.intervals.get(field, 0) + 5

    def per_second(self, field: str, which: int, total: int) -> float | Status:
        """Return how fast a counter has grown since it was last passed in.

        `which` is the number of a link or a process. The result is WAITING for the first value,
        after a gap in polling, and when the counter has gone down.
        """
        now = monotonic()
        before = self._totals.get((field, which))
        if not before:
            recent = self._totals.items()
            self._totals = {key: last for key, last in recent if self.is_recent(key[0], last[0])}
        self._totals[field, which] = now, total
        if not before or total < before[1] or not self.is_recent(field, before[0]):
            return Status.WAITING
        return (total - before[1]) / (now - before[0])

    def cancel_background_calls(self) -> None:
        """Cancel the background calls, before the library is shut down."""
        for background_call in list(self.background_calls.values()):
            background_call.finish()


@cache
def cached_call(call: Call, seconds: float = _SETTING_SECONDS) -> Call:
    """Wrap a call so that each device reuses its answer for `seconds`. A Status is not reused.

    The default suits settings that only an administrator changes.
    """

    def reuse_or_call(device: DeviceCache) -> Any:
        until, answer = device.cached_answers.get(call, (0.0, None))
        if monotonic() >= until and type(answer := call(device)) is not Status:
            device.cached_answers[call] = monotonic() + seconds, answer
        return answer

    return reuse_or_call


def in_background(call: Call, lead: float, *fields: str) -> Call:
    """Wrap a call that sleeps, so that it runs on a thread and polls do not wait for it.

    The call starts `lead` seconds before the next poll of `fields`, and that poll gets its answer.
    With no fields, it starts when a poll finds no answer ready.
    """

    def collect(device: DeviceCache) -> Any:
        if call not in device.background_calls:
            device.background_calls[call] = _BackgroundCall(lambda: call(device), bool(fields))
        interval = min((device.intervals[f] for f in fields if f in device.intervals), default=0)
        # A watch that shares a faster watch's polls can be polled early, by up to half of the
        # faster interval.
        fastest = min(device.intervals.values(), default=0)
        early = lead + (fastest / 2 if fastest < interval else 0)
        return device.background_calls[call].collect(max(0, interval - early), interval + 2 * early)

    return collect


class _BackgroundCall:
    """This makes one call on a timer thread, and keeps the answer for the next poll."""

    def __init__(self, call: Callable[[], Any], is_recurring: bool) -> None:
        self._call, self._is_recurring = call, is_recurring
        self._is_due_again = False
        self._timer: threading.Timer | None = None
        self._calling = threading.Lock()
        self._answers: list[tuple[float, Any]] = []

    def collect(self, next_after: float, oldest: float) -> Any:
        """Return or raise the latest answer, and schedule the next call in `next_after` seconds.

        Each answer is given once. The result is WAITING if there is none, or if it is more than
        `oldest` seconds old.
        """
        made, answer = self._answers.pop() if self._answers else (0.0, Status.WAITING)
        if self._timer:
            self._timer.cancel()
        # A call that lasts the whole interval must start again as soon as it ends.
        self._is_due_again = self._calling.locked() and not next_after and self._is_recurring
        if not self._calling.locked() and (self._is_recurring or answer is Status.WAITING):
            self._timer = threading.Timer(next_after, self._run)
            self._timer.daemon = True
            self._timer.start()
        if monotonic() - made > oldest:
            return Status.WAITING
        if isinstance(answer, Exception):
            raise answer
        return answer

    def finish(self) -> None:
        """Cancel the next call, and wait a moment for any call in progress."""
        if self._timer:
            self._timer.cancel()
            self._timer.join(0.05)

    def _run(self) -> None:
        """Make the call on the timer's thread, and store its answer or its exception."""
        with self._calling:
            while True:
                self._is_due_again = False
                try:
                    answer = self._call()
                except Exception as error:
                    answer = error
                self._answers[:] = [(monotonic(), answer)]
                if not self._is_due_again:
                    return
