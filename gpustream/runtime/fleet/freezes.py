"""Notices that the process was frozen, so that its sinks can wait until it knows what it owns.

Another copy may have taken its partitions meanwhile, and sent an alert's firing and resolution. If
this copy then sent the firing from its own queue, the alert would stay open in the pager for good.
"""

import math

from gpustream.sources.kafka.membership import FROZEN_SECONDS

# If the brokers do not answer, the sinks must still get what is queued, and `source_down`.
_LONGEST_WAIT_SECONDS = 30.0


class FreezeWatch:
    """This takes a long gap between two calls of `note_running` for a freeze."""

    def __init__(self) -> None:
        self._running_at = math.inf
        """This is infinite while no regular calls are expected."""
        self._wait_until = -math.inf

    def note_running(self, now: float, is_ownership_known: bool) -> None:
        """Note that the process is running. Call this a few times a second, until `stop`."""
        if is_ownership_known:
            self._wait_until = -math.inf
        elif now - self._running_at >= FROZEN_SECONDS:
            self._wait_until = now + _LONGEST_WAIT_SECONDS
        self._running_at = now

    def stop(self) -> None:
        """Expect no calls of `note_running` for now. A wait that has begun goes on."""
        self._running_at = math.inf

    def must_sinks_wait(self, now: float) -> bool:
        """Return whether the queues may hold records that another copy has sent since."""
        # A sink's task can be the first to run after a freeze.
        return now < self._wait_until or now - self._running_at >= FROZEN_SECONDS
