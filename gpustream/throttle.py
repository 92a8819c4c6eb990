"""Keeps a problem that goes on from filling the log."""

import math
import time

_FIRST_SECONDS = 60.0
_LONGEST_SECONDS = 6 * 3600.0


class Throttle:
    """Allows a line at once, after a minute, and then ever more rarely while it is being asked."""

    def __init__(self) -> None:
        self._seconds, self._relapses = _FIRST_SECONDS, 0
        self._next = self._asked = -math.inf

    def allows(self) -> bool:
        now = time.monotonic()
        if now - self._asked > 15 * _FIRST_SECONDS:  # this is another problem
            self._seconds, self._relapses, self._next = _FIRST_SECONDS, 0, now
        self._asked = now
        if now < self._next:
            return False
        self._next, self._seconds = now + self._seconds, min(4 * self._seconds, _LONGEST_SECONDS)
        return True

    def note_recovery(self, seconds: float) -> None:
        """A relapse is logged within this long; each further one, four times as long."""
        seconds = min(seconds * 4 ** min(self._relapses, 16), _LONGEST_SECONDS)
        self._next, self._relapses = time.monotonic() + seconds, self._relapses + 1
