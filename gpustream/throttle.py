"""Limits how often a lasting problem is logged, so that it does not fill the log."""

import math
import time

_FIRST_SECONDS = 60.0
_LONGEST_SECONDS = 6 * 3600.0


class Throttle:
    """This allows a log line at once, again after a minute, and then ever more rarely.

    Each wait is four times the last, up to six hours. After 15 minutes in which the problem has not
    come up, the waits start again from the beginning.
    """

    def __init__(self) -> None:
        self._seconds, self._relapses = _FIRST_SECONDS, 0
        self._next = self._asked = -math.inf

    def allows(self) -> bool:
        """Return whether the problem may be logged now. Call this each time that it occurs."""
        now = time.monotonic()
        if now - self._asked > 15 * _FIRST_SECONDS:  # After so long, this is a new problem.
            self._seconds, self._relapses = _FIRST_SECONDS, 0
            self._next = now
        self._asked = now
        if now < self._next:
            return False
        self._next = now + self._seconds
        self._seconds = min(4 * self._seconds, _LONGEST_SECONDS)
        return True

    def note_recovery(self, seconds: float) -> None:
        """Note that the problem has ended, so that its return can be logged after `seconds`.

        Each further recovery makes that wait four times as long, in case the problem is flapping.
        """
        seconds = min(seconds * 4 ** min(self._relapses, 16), _LONGEST_SECONDS)
        self._next = time.monotonic() + seconds
        self._relapses += 1
