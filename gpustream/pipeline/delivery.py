"""Gets one sink's queue into the sink: batching, deadlines, retries and rejections."""

import logging
import math
import random
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial

import anyio
import anyio.lowlevel

from gpustream.errors import describe
from gpustream.pipeline.dead_letters import DeadLetters
from gpustream.pipeline.queue import Queue
from gpustream.records import Record
from gpustream.sinks.base import Blocked, PartlyRejected, ReaderGone, Rejected, Retry, Sink
from gpustream.throttle import Throttle
from gpustream.units import format_duration, format_size
from gpustream.wakeup import Signal
from gpustream.wording import counted, still_trying

logger = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 5.0
LONGEST_RETRY_AFTER_SECONDS = 600.0
CLOSE_SECONDS = 2.0
# Of a flush interval. The rest is for the write, which then ends before the spool is needed.
_GATHERING_SHARE = 0.83


class _TimedOut(Retry):
    pass


class Delivery:
    def __init__(
        self, sink: Sink, queue: Queue, on_progress: Callable[[], None], letters: DeadLetters | None
    ) -> None:
        self.name = str(sink.options.name)
        self.last_error: tuple[str, float] | None = None
        """With its monotonic time."""
        self.is_failing = False
        self._letters = letters
        self._running = anyio.CancelScope()
        self._is_writing = self._is_retired = False
        self.queue = queue
        self._sink = sink
        self._on_progress = on_progress
        self._gathering = sink.options.flush_interval * _GATHERING_SHARE
        self._changed = Signal()
        self._waiting_until: float | None = None
        self._pause = anyio.CancelScope()
        self._most_at_once = self._limit = sink.most_at_once or sys.maxsize
        self._failures = 0
        self._failure_log = Throttle()
        self._failure_logged = False
        self._blockage_log = Throttle()
        self._rejection_log = Throttle()
        self._drop_log = Throttle()

    def on_commit(self, may_drop: bool) -> None:
        if may_drop and self.queue.shed() and self._drop_log.allows():
            logger.warning(
                "%s: its queue is full at %s; %s dropped in all, the oldest samples first",
                self.name,
                format_size(self.queue.limit_reached),
                counted(self.queue.counts.dropped, "record"),
            )
        self.look_again()

    def look_again(self) -> None:
        if self.queue.due(self._gathering) != self._waiting_until:
            self._changed.notify()

    def flush(self) -> None:
        """What is queued now waits no longer for a fuller batch."""
        self.queue.flushed_at = anyio.current_time()
        self.look_again()

    def hurry(self) -> None:
        """No more is coming: write what there is without waiting for a fuller batch."""
        self._gathering = 0.0
        self._failures = min(self._failures, 1)
        self._changed.notify()
        self._pause.cancel()

    def retire(self) -> None:
        """Another takes over the queue. A write is left to finish, or it would be repeated."""
        self._is_retired = True
        if self._is_writing:  # one with no deadline cannot be withdrawn
            self._running.deadline = anyio.current_time() + (self._sink.options.timeout or math.inf)
        else:
            self._running.cancel()

    async def run(self) -> None:
        """Until retired or cancelled, or until the sink raises ReaderGone."""
        with self._running:
            await self._deliver()

    async def _deliver(self) -> None:
        while not self._is_retired:
            try:
                await self._within_deadline(self._sink.open)
                while not self._is_retired:
                    await self._wait_until_due()
                    await self._write_batch()
                return
            except ReaderGone:
                raise
            except Exception as error:
                self._note_failure(error)
                asked = error.after if isinstance(error, Retry) else 0.0
            finally:
                await self._close()
            if not self._is_retired:
                await self._back_off(asked)

    async def _wait_until_due(self) -> None:
        while (due := self.queue.due(self._gathering)) is None or due > anyio.current_time():
            self._waiting_until = due
            with anyio.CancelScope(deadline=math.inf if due is None else due):
                await self._changed.wait()

    async def _write_batch(self) -> None:
        batch = self.queue.take(anyio.current_time(), self._limit)[: self._limit]
        self._is_writing, written = True, 0
        rejected: list[Record] = []
        hold_until = -math.inf
        try:
            while length := min(self._most_at_once, len(batch) - written - len(rejected)):
                part = batch[(done := written + len(rejected)) : done + length]
                try:
                    await self._within_deadline(partial(self._sink.write, part))
                except PartlyRejected as error:
                    refused = [part[position] for position in sorted(set(error.positions))]
                    rejected += refused
                    written += length - len(refused)
                    self._note_rejection(error, len(rejected))
                except (Rejected, _TimedOut) as error:
                    # Halving finds a rejected record, or a size that a slow link can carry.
                    self._most_at_once = max(1, length // 2)
                    if isinstance(error, _TimedOut):
                        raise
                    if length == 1:
                        rejected += part
                        self._note_rejection(error, len(rejected))
                else:
                    written += length
                    self._most_at_once = min(max(self._most_at_once, 2 * length), self._limit)
                # A sink that never really waits must not keep the others from running.
                await anyio.lowlevel.checkpoint()
                if self._is_retired or self.queue.is_overtaken(anyio.current_time()):
                    break
        except Blocked as error:
            self._log_failure(error, self._blockage_log)
            hold_until = anyio.current_time() + LONGEST_PAUSE_SECONDS
        finally:
            if rejected and self._letters:
                await self._letters.keep(rejected)
            self._is_writing = False
            self.queue.settle(written, len(rejected), hold_until)
            self._on_progress()
        if written or rejected:
            self._note_success()
            self.is_failing = not written

    async def _within_deadline(self, call: Callable[[], Awaitable[None]]) -> None:
        timeout = self._sink.options.timeout
        with anyio.move_on_after(timeout) as scope:
            await call()
        if scope.cancelled_caught:
            raise _TimedOut(f"no answer within {format_duration(timeout or 0)}")

    async def _close(self) -> None:
        with anyio.move_on_after(CLOSE_SECONDS, shield=True):
            try:
                await self._sink.close()
            except Exception as error:
                logger.debug("%s: closing failed: %s", self.name, describe(error))

    async def _back_off(self, asked: float) -> None:
        pause = min(FIRST_PAUSE_SECONDS * 2 ** min(self._failures - 1, 16), LONGEST_PAUSE_SECONDS)
        # At random, so that a fleet does not return to a recovering server all at once.
        pause = max(pause * random.uniform(0.5, 1), min(asked, LONGEST_RETRY_AFTER_SECONDS))
        if asked:
            await anyio.sleep(pause)
        else:
            with anyio.CancelScope() as self._pause:
                await anyio.sleep(pause)

    def _note_failure(self, error: Exception) -> None:
        self._failures += 1
        self._failure_logged |= self._log_failure(error, self._failure_log)

    def _log_failure(self, error: Exception, throttle: Throttle) -> bool:
        self.last_error, self.is_failing = (describe(error), time.monotonic()), True
        if allowed := throttle.allows():
            queued = counted(self.queue.counts.queued, "record")
            logger.warning("%s: %s (%s queued)", self.name, still_trying(describe(error)), queued)
        return allowed

    def _note_success(self) -> None:
        if self._failure_logged:
            queued = counted(self.queue.counts.queued, "record")
            logger.info("%s: writing again (%s still queued)", self.name, queued)
            # The log must not end on good news while the sink is down again.
            self._failure_log.note_recovery(LONGEST_PAUSE_SECONDS)
        self._failures, self._failure_logged = 0, False

    def _note_rejection(self, error: Exception, in_this_batch: int) -> None:
        self.last_error = f"a record was rejected: {error}", time.monotonic()
        if self._rejection_log.allows():
            total = self.queue.counts.rejected + in_this_batch
            kept = f"; such records go to {self._letters.path}" if self._letters else ""
            logger.warning(
                "%s: a record was rejected (%d in all): %s%s", self.name, total, error, kept
            )
