"""Notices that the process was frozen, so that its sinks are held until it knows what it owns.

Another copy may have taken its partitions meanwhile, and sent an alert's firing and resolution. If
this copy then sent the firing from its own queue, the alert would stay open in the pager for good.
"""

import asyncio
import logging
import math
from collections.abc import Callable

from gpustream.sources.kafka.membership import FROZEN_SECONDS

logger = logging.getLogger(__name__)

_CHECK_SECONDS = 0.25
# If the brokers do not answer, the sinks must still get their records and the `source_down` alert.
_LONGEST_HOLD_SECONDS = 30.0


class FreezeWatch:
    """This checks the event loop's time a few times a second, and treats a long gap as a freeze.

    It has a timer of its own, since the partitions and the queues outlast each connection.
    """

    def __init__(self, source_name: str, is_ownership_known: Callable[[], bool]) -> None:
        self._source_name, self._is_ownership_known = source_name, is_ownership_known
        self._timer: asyncio.TimerHandle | None = None
        self._checked_at, self._held_until = math.inf, -math.inf

    def start(self) -> None:
        """Start the timer that checks for freezes, unless it is running."""
        if not self._timer:
            self._keep_checking()

    def stop(self) -> None:
        """Stop the timer, and let the sinks write again."""
        if self._timer:
            self._timer.cancel()
        self._timer, self._checked_at, self._held_until = None, math.inf, -math.inf

    def check(self, now: float) -> None:
        """Hold the sinks after a freeze, and release them once the copy knows its partitions."""
        gap, self._checked_at = now - self._checked_at, now
        if self._is_ownership_known():
            self._held_until = -math.inf
        elif gap >= FROZEN_SECONDS:
            self._held_until = now + _LONGEST_HOLD_SECONDS
            logger.warning(
                "%s: this process was frozen for %.0f s, so its sinks are held for up to %.0f s, "
                "until it knows which partitions it still has",
                self._source_name,
                gap,
                _LONGEST_HOLD_SECONDS,
            )

    def is_holding(self, now: float) -> bool:
        """Return whether writes must wait, which they do for up to 30 s after a freeze."""
        # After a freeze, a sink's task can run before the next check does.
        return now < self._held_until or now - self._checked_at >= FROZEN_SECONDS

    def _keep_checking(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_CHECK_SECONDS, self._keep_checking)
        self.check(loop.time())
