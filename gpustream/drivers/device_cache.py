"""What a device keeps from one poll to the next: facts, last counts, and slow calls' answers."""

import threading
from collections.abc import Callable, Mapping
from functools import cache
from time import monotonic
from typing import Any

from gpustream.drivers.protocol import Status
from gpustream.drivers.table import Call

_FACT_SECONDS = 60.0
SLOW_SECONDS = 4.5
"""How long a costly health reading is reused: a watch at 5 s or slower gets a new one each time."""


class DeviceCache:
    def __init__(self) -> None:
        self.intervals: Mapping[str, float] = {}
        """The seconds between polls of each field that is watched."""
        self.facts: dict[Call, tuple[float, Any]] = {}
        self.errands: dict[Call, _BackgroundCall] = {}
        self._totals: dict[tuple[str, int], tuple[float, int]] = {}

    def is_recent(self, field: str, then: float) -> bool:
        """Whether that can have been the field's last poll, and not one before a pause."""
        return monotonic() - then < 3 * self.intervals.get(field, 0) + 5

    def per_second(self, field: str, which: int, total: int) -> float | Status:
        """How fast a counter has grown since it was last given. `which` is a link or a process."""
        now, before = monotonic(), self._totals.get((field, which))
        if not before:
            recent = self._totals.items()
            self._totals = {key: last for key, last in recent if self.is_recent(key[0], last[0])}
        self._totals[field, which] = now, total
        if not before or total < before[1] or not self.is_recent(field, before[0]):
            return Status.WAITING
        return (total - before[1]) / (now - before[0])

    def finish_errands(self) -> None:
        for errand in list(self.errands.values()):
            errand.finish()


@cache
def rarely(call: Call, seconds: float = _FACT_SECONDS) -> Call:
    """Reuse the call's answer for `seconds`. The default suits what an administrator changes."""

    def remembered(device: DeviceCache) -> Any:
        until, answer = device.facts.get(call, (0.0, None))
        if monotonic() >= until and type(answer := call(device)) is not Status:
            device.facts[call] = monotonic() + seconds, answer
        return answer

    return remembered


def in_background(call: Call, lead: float, *fields: str) -> Call:
    """For a call that sleeps: it is made on a thread, `lead` seconds before the next poll."""

    def collect(device: DeviceCache) -> Any:
        if call not in device.errands:
            device.errands[call] = _BackgroundCall(lambda: call(device), bool(fields))
        interval = min((device.intervals[f] for f in fields if f in device.intervals), default=0)
        # A watch that takes a faster one's polls can come half of that one's interval early.
        fastest = min(device.intervals.values(), default=0)
        early = lead + (fastest / 2 if fastest < interval else 0)
        return device.errands[call].collect(max(0, interval - early), interval + 2 * early)

    return collect


class _BackgroundCall:
    def __init__(self, call: Callable[[], Any], is_recurring: bool) -> None:
        self._call, self._is_recurring = call, is_recurring
        self._is_due_again = False
        self._timer: threading.Timer | None = None
        self._calling = threading.Lock()
        self._answers: list[tuple[float, Any]] = []

    def collect(self, next_after: float, oldest: float) -> Any:
        """Each answer is given once, or raised."""
        made, answer = self._answers.pop() if self._answers else (0.0, Status.WAITING)
        if self._timer:
            self._timer.cancel()
        # A call that takes the whole interval has to follow on its own heels.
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
        if self._timer:
            self._timer.cancel()
            self._timer.join(0.05)

    def _run(self) -> None:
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
