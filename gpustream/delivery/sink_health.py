"""Keeps track of whether a sink works, and logs when that changes."""

import logging
import time

from gpustream.errors import describe
from gpustream.records import Record
from gpustream.storage.queue import Queue
from gpustream.storage.spool.lane import Lane
from gpustream.throttle import Throttle
from gpustream.timings import Timings
from gpustream.units import format_duration, format_size
from gpustream.wording import counted, still_trying

logger = logging.getLogger(__name__)

# A sink cannot keep up if it is writing at this many looks in a row, each with a longer queue.
_BACKLOG_LOOKS = 4
_LEAST_RISE = 10


class SinkHealth:
    def __init__(self, name: str, queue: Queue, timings: Timings) -> None:
        self._timings = timings
        self.failures = 0
        """How many attempts in a row have failed."""
        self.has_worked = False
        """Until it has worked or failed, nothing is known of a sink."""
        self.is_rejecting = False
        """Whether the server rejected the last record that it was sent."""
        self.last_error: tuple[str, float] | None = None
        """This holds the last error's text and its monotonic time."""
        self.last_rejection = ""
        self.last_lost_alert: Record | None = None
        self.busy_since: float | None = None
        self._name, self._queue = name, queue
        self._failure, self._aside_failure = "", "the failures began before the agent restarted"
        self._blocked: dict[Lane, str] = {}
        self._looked_at, self._was_queued, self._rises = time.monotonic(), 0, 0
        self._is_failure_logged = False
        self._failure_log, self._blockage_log = Throttle(), Throttle()
        self._rejection_log, self._drop_log, self._aside_log = Throttle(), Throttle(), Throttle()

    def problem(self) -> str | None:
        """Return why records are not getting through just now, if they are not."""
        now = time.monotonic()
        if self.failures:
            return self._failure
        if self.busy_since is not None and now - self.busy_since > self._timings.sink_stall:
            return f"a write has been waiting for {format_duration(round(now - self.busy_since))}"
        if blocked := next((why for lane, why in self._blocked.items() if lane.size), None):
            return blocked
        entries = self._queue.set_aside.entries
        if entries and (
            entries[0].is_inherited or now - entries[0].first_failure > self._timings.sink_stall
        ):
            stuck = counted(len(entries), "record")
            why = self._aside_failure
            return f"the server accepts other records, but keeps failing {stuck}: {why}"
        if self._rises >= _BACKLOG_LOOKS:
            return "it takes records more slowly than they come, so its queue keeps growing"
        return None

    def look_at_backlog(self) -> None:
        """Call this every second or so, for `problem` to notice a sink that cannot keep up."""
        if (now := time.monotonic()) - self._looked_at >= self._timings.sink_backlog_check:
            queued = self._queue.counts.queued
            is_rising = self.busy_since is not None and queued > self._was_queued + _LEAST_RISE
            self._rises = self._rises + 1 if is_rising else 0
            self._looked_at, self._was_queued = now, queued

    def note_success(self, lane: Lane | None = None) -> None:
        if self._is_failure_logged:
            queued = counted(self._queue.counts.queued, "record")
            logger.info("%s: writing again (%s still queued)", self._name, queued)
            # The log must not end on good news while the sink is down again.
            self._failure_log.note_recovery(self._timings.sink_relapse_log)
        self.failures, self._is_failure_logged = 0, False
        self.has_worked, self.is_rejecting = True, False
        if lane:
            self._blocked.pop(lane, None)

    def note_failure(self, error: Exception) -> None:
        self.failures += 1
        self._failure = self._note_error(error)
        self._is_failure_logged |= self._log_retry(self._failure, self._failure_log)

    def note_blockage(self, lane: Lane, error: Exception) -> None:
        self._blocked[lane] = why = self._note_error(error)
        self._log_retry(why, self._blockage_log)

    def note_set_aside(self) -> None:
        self._aside_failure = self._failure
        if self._aside_log.allows():
            logger.warning(
                "%s: the server accepts other records but keeps failing one, which is set aside "
                "and will be tried again: %s",
                self._name,
                self._failure,
            )

    def note_failure_aside(self, error: Exception) -> None:
        self._aside_failure = self._note_error(error)
        if not self._queue.size:  # nothing else is failing, and the server can be reached
            self.failures = 0

    def note_rejection(self, why: str, where_kept: object) -> None:
        self.last_rejection = why
        self.last_error = f"a record was rejected: {why}", time.monotonic()
        if self._rejection_log.allows():
            kept = f"; such records go to {where_kept}" if where_kept else ""
            total = self._queue.counts.rejected
            logger.warning(
                "%s: a record was rejected (%d in all): %s%s", self._name, total, why, kept
            )

    def note_drops(self) -> None:
        if self._drop_log.allows():
            logger.warning(
                "%s: its queue is full at %s; %s dropped in all, the oldest samples first",
                self._name,
                format_size(self._queue.limit_reached),
                counted(self._queue.counts.dropped, "record"),
            )

    def _note_error(self, error: Exception) -> str:
        self.last_error = describe(error), time.monotonic()
        return self.last_error[0]

    def _log_retry(self, why: str, throttle: Throttle) -> bool:
        if is_allowed := throttle.allows():
            queued = counted(self._queue.counts.queued, "record")
            logger.warning("%s: %s (%s queued)", self._name, still_trying(why), queued)
        return is_allowed
