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

# A sink is too slow if this many checks in a row find it writing, each time with a longer queue.
_BACKLOG_CHECKS = 4
# A queue counts as longer only if it has grown by more than this many records.
_LEAST_RISE = 10


class SinkHealth:
    """This records one sink's successes and failures, for the log, `status` and `sink_down`."""

    def __init__(self, name: str, queue: Queue, timings: Timings) -> None:
        self._timings = timings
        self.failures = 0
        """This counts the attempts in a row that have failed."""
        self.has_worked = False
        """This is true once the sink has succeeded. Until then it is not known to work."""
        self.is_rejecting = False
        """This is true if the server rejected all of the last write."""
        self.last_error: tuple[str, float] | None = None
        """This holds the last error's text and its monotonic time."""
        self.last_rejection = ""
        """This is the reason that the server gave for the last rejection."""
        self.last_lost_alert: Record | None = None
        """This is the last firing alert about a fault of the node that the sink rejected."""
        self.busy_since: float | None = None
        """This is the monotonic time at which the current call began, or None between calls."""
        self._name, self._queue = name, queue
        self._failure = ""
        self._aside_failure = "the failures began before the agent restarted"
        self._blocked: dict[Lane, str] = {}
        self._backlog_checked_at = time.monotonic()
        self._was_queued = self._rises = 0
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
        if blocked := next((why for lane, why in self._blocked.items() if self._waits(lane)), None):
            return blocked
        entries = self._queue.set_aside.entries
        if entries and (
            entries[0].is_inherited or now - entries[0].first_failure > self._timings.sink_stall
        ):
            stuck = counted(len(entries), "record")
            why = self._aside_failure
            return f"the server accepts other records, but keeps failing {stuck}: {why}"
        if self._rises >= _BACKLOG_CHECKS:
            return "it takes records more slowly than they come, so its queue keeps growing"
        return None

    def check_backlog(self) -> None:
        """Check whether the queue keeps growing, so that `problem` can report a slow sink.

        Call this about once a second.
        """
        if (now := time.monotonic()) - self._backlog_checked_at >= self._timings.sink_backlog_check:
            queued = self._queue.counts.queued
            is_rising = self.busy_since is not None and queued > self._was_queued + _LEAST_RISE
            self._rises = self._rises + 1 if is_rising else 0
            self._backlog_checked_at, self._was_queued = now, queued

    def note_success(self, lane: Lane | None = None) -> None:
        """Note that a call has succeeded, and log the end of an outage that was logged."""
        if self._is_failure_logged:
            queued = counted(self._queue.counts.queued, "record")
            logger.info("%s: writing again (%s still queued)", self._name, queued)
            # If the sink fails again, that must be logged soon, or the log would say that it works.
            self._failure_log.note_recovery(self._timings.sink_relapse_log)
        self.failures, self._is_failure_logged = 0, False
        self.has_worked, self.is_rejecting = True, False
        if lane:
            self._blocked.pop(lane, None)

    def note_failure(self, error: Exception) -> None:
        """Count a failed call, and log it unless a failure was logged recently."""
        self.failures += 1
        self._failure = self._note_error(error)
        self._is_failure_logged |= self._log_retry(self._failure, self._failure_log)

    def note_blockage(self, lane: Lane, error: Exception) -> None:
        """Note that the server refuses one lane's kind of record for now, but works otherwise."""
        self._blocked[lane] = why = self._note_error(error)
        self._log_retry(why, self._blockage_log)

    def note_set_aside(self) -> None:
        """Log that a record has been set aside, unless that was logged recently."""
        self._aside_failure = self._failure
        if self._aside_log.allows():
            logger.warning(
                "%s: the server accepts other records but keeps failing one, which is set aside "
                "and will be tried again: %s",
                self._name,
                self._failure,
            )

    def note_failed_retry(self, error: Exception) -> None:
        """Note that a set-aside record has failed again, without blaming the server."""
        self._aside_failure = self._note_error(error)
        if not self._queue.size:  # No other record is failing, and the server can be reached.
            self.failures = 0

    def note_rejection(self, why: str, where_kept: object) -> None:
        """Note that the server has rejected a record, and log it unless that was done recently."""
        self.last_rejection = why
        self.last_error = f"a record was rejected: {why}", time.monotonic()
        if self._rejection_log.allows():
            kept = f"; such records go to {where_kept}" if where_kept else ""
            total = self._queue.counts.rejected
            logger.warning(
                "%s: a record was rejected (%d in all): %s%s", self._name, total, why, kept
            )

    def note_rejected_heartbeat(self, why: str) -> None:
        """Note that the server has rejected a heartbeat, and log it unless that was done lately."""
        self.last_error = f"a heartbeat was rejected: {why}", time.monotonic()
        if self._rejection_log.allows():
            logger.warning("%s: %s", self._name, self.last_error[0])

    def note_drops(self) -> None:
        """Log that the full queue has dropped records, unless that was logged recently."""
        if self._drop_log.allows():
            logger.warning(
                "%s: its queue is full at %s; %s dropped in all, the oldest samples first",
                self._name,
                format_size(self._queue.limit_reached),
                counted(self._queue.counts.dropped, "record"),
            )

    def _waits(self, lane: Lane) -> bool:
        """Return whether anything is waiting in a lane. Heartbeats wait with the alerts."""
        return bool(lane.size or (lane is self._queue.alerts and self._queue.heartbeats))

    def _note_error(self, error: Exception) -> str:
        """Keep an error as `last_error`, and return its text."""
        self.last_error = describe(error), time.monotonic()
        return self.last_error[0]

    def _log_retry(self, why: str, throttle: Throttle) -> bool:
        """Log a failure that will be retried, and return whether the throttle allowed that."""
        if is_allowed := throttle.allows():
            queued = counted(self._queue.counts.queued, "record")
            logger.warning("%s: %s (%s queued)", self._name, still_trying(why), queued)
        return is_allowed
