"""Keeps a problem that goes on from filling the log."""

import time


class Throttle:
    def __init__(self, seconds: float = 60.0) -> None:
        self._seconds = seconds
        self._next = float("-inf")

    def allows(self) -> bool:
        now = time.monotonic()
        if now < self._next:
            return False
        self._next = now + self._seconds
        return True

    def reopen_within(self, seconds: float) -> None:
        self._next = min(self._next, time.monotonic() + seconds)
