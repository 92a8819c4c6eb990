"""Keeps a problem that goes on from filling the log."""

import math
import time

_FIRST_SECONDS = 60.0
_LONGEST_SECONDS = 6 * 3600.0


class Throttle:
    """Allows a line at once, after a minute, and then ever more rarely while it is being asked."""

    def __init__(self) -> None:
        self._seconds = _FIRST_SECONDS
        self._next = self._asked = -math.inf

    def allows(self) -> bool:
        now = time.monotonic()
        if now - self._asked > 15 * _FIRST_SECONDS:  # this is another problem
            self.reopen_within(0)
        self._asked = now
        if now < self._next:
            return False
        self._next, self._seconds = now + self._seconds, min(4 * self._seconds, _LONGEST_SECONDS)
        return True

    def reopen_within(self, seconds: float) -> None:
        self._next, self._seconds = min(self._next, time.monotonic() + seconds), _FIRST_SECONDS
