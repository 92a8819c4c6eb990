"""Writes the records in one sink's queue to that sink.

One task opens the sink and then makes one call at a time. Each call is the first of these that is
due: a record out of turn, to see whether the server works (see `failing_records`); a batch from the
queue; another attempt at a record that was set aside; or a ping, if there is nothing to write.

A batch that is rejected is halved until the records at fault are alone, and those go to the dead
letters. After any other failure the sink is closed and opened again, with a growing pause between.
"""

import math
import random
import sys
import time
from collections.abc import Callable

import anyio
import anyio.lowlevel

from gpustream.delivery.dead_letters import DeadLetters
from gpustream.delivery.failing_records import LaneSearch, OutOfTurn, SearchStep
from gpustream.delivery.sink_caller import Interrupted, Rejections, SinkCaller, TimedOut
from gpustream.delivery.sink_health import SinkHealth
from gpustream.errors import describe
from gpustream.records import Record
from gpustream.sinks.base import (
    Blocked,
    ReaderGone,
    Rejected,
    Retry,
    Sink,
    Unavailable,
)
from gpustream.storage.queue import Queue
from gpustream.storage.set_aside import SetAsideRecord
from gpustream.storage.spool.lane import Lane
from gpustream.timings import Timings
from gpustream.wakeup import Signal

LONGEST_RETRY_AFTER_SECONDS = 600.0
# It takes this many failures that each came just after another record was written. While nothing
# else is, the server may be down, and the record as good as any.
_GIVE_UP_PROOFS = 3
# A run whose sources have ended has no more records to find that out with, and must end too.
_LAST_FAILURES_ASIDE, _LAST_FAILURES_IN_LANE = 8, 12
# After an attempt at a record that is set aside, the lanes come first for this many times as long.
_LANES_SHARE = 4
# After a Retry-After this long, the search for a record at fault begins with the first failure.
_LONG_WAIT_SECONDS = 30.0
# Only alerts are urgent enough to be tried every few seconds, and there can be many samples.
_NON_ALERT_BACKOFF_FACTOR = 24
# Samples are gathered for this fraction of the flush interval. The write can then end before they
# must be spooled.
_GATHERING_SHARE = 0.83


class _Reopen(Exception):
    """A failure has been dealt with, and the next call is due as soon as the sink is open again."""


class Delivery:
    def __init__(
        self,
        sink: Sink,
        queue: Queue,
        on_progress: Callable[[], None],
        letters: DeadLetters | None,
        timings: Timings,
    ) -> None:
        self.name, self.queue = str(sink.options.name), queue
        self.health = SinkHealth(self.name, queue, timings)
        self._timings = timings
        self.letters = letters
        self._sink, self._on_progress = sink, on_progress
        self._limit = sink.most_at_once or sys.maxsize
        self._searches = {lane: LaneSearch(self._limit) for lane in queue.lanes}
        self._out_of_turn = OutOfTurn(queue)
        self._next_out_of_turn: Record | None = None
        """The record that is to be written out of turn next."""
        self._caller = SinkCaller(sink, queue, self.health, letters, timings)
        self._gathering = sink.options.flush_interval * _GATHERING_SHARE
        self._running, self._pause = anyio.CancelScope(), anyio.CancelScope()
        self._changed = Signal()
        self._waiting_until = math.inf
        self._lanes_first_until = -math.inf
        self._ping_at = -math.inf if sink.ping_interval else math.inf
        self._is_retired = self._waits_until_empty = self._last_write_was_retry = (
            self._must_not_merge
        ) = False

    def on_commit(self, may_drop: bool) -> None:
        if may_drop and self.queue.shed():
            self.health.note_drops()
        self.look_again()

    def look_again(self) -> None:
        if self._next_due() != self._waiting_until:
            self._changed.notify()
        self._caller.make_way_for_new_alerts()

    def flush(self) -> None:
        """Write what is queued now without waiting for a fuller batch."""
        self.queue.flushed_at = anyio.current_time()
        self.look_again()

    def hurry(self, waits_until_empty: bool) -> None:
        """Write what there is, since no more is coming.

        With `waits_until_empty`, the run has no deadline by which the queue must be empty.
        """
        self._gathering, self._waits_until_empty = 0.0, waits_until_empty
        self.health.failures = min(self.health.failures, 1)
        for entry in self.queue.set_aside.entries:
            entry.next_attempt = -math.inf
        self._changed.notify()
        self._pause.cancel()

    def retire(self) -> None:
        """Stop, so that a new Delivery can take over the queue.

        A write in progress may finish, since cancelling it would repeat it.
        """
        self._is_retired = True
        if self._caller.must_finish:  # a write with no deadline cannot be withdrawn
            seconds = self._caller.pacing.deadline() or math.inf
            self._running.deadline = anyio.current_time() + seconds
        else:
            self._running.cancel()

    async def run(self) -> None:
        """Deliver until retired or cancelled, or until the sink raises ReaderGone."""
        with self._running:
            while not self._is_retired:
                if (error := await self._open_and_write()) and not self._is_retired:
                    await self._back_off(error.after if isinstance(error, Retry) else 0.0)
                await anyio.lowlevel.checkpoint()

    async def _open_and_write(self) -> Exception | None:
        """Open the sink and write until a call fails. Return the error if a pause must follow."""
        try:
            await self._caller.open()
            while not self._is_retired:
                await self._wait_until_due()
                await self._do_next()
                # A sink that never really waits must not keep the others from running.
                await anyio.lowlevel.checkpoint()
        except ReaderGone:
            raise
        except _Reopen:
            pass
        except Exception as error:
            self.health.note_failure(error)
            return error
        finally:
            await self._caller.close()
        return None

    def _next_due(self) -> float:
        queue = self.queue
        if self._next_out_of_turn or queue.set_aside.is_full:
            return -math.inf
        if not queue.counts.queued:
            return self._ping_at
        due, entry = queue.due(self._gathering), queue.set_aside.next_entry()
        return min(math.inf if due is None else due, entry.next_attempt if entry else math.inf)

    async def _wait_until_due(self) -> None:
        while (due := self._next_due()) > anyio.current_time():
            is_unproven = self.health.failures or not self.health.has_worked
            if is_unproven and not self._sink.ping_interval and not self.queue.counts.queued:
                # The sink opened, and there is no write or ping with which to test it.
                self.health.note_success()
            self._waiting_until = due
            with anyio.CancelScope(deadline=due):
                await self._changed.wait()

    async def _do_next(self) -> None:
        queue, now = self.queue, anyio.current_time()
        if record := self._next_out_of_turn:
            self._next_out_of_turn = None
            return await self._write_out_of_turn(record)
        if not queue.counts.queued:
            return await self._ping()
        due, lane = queue.due(self._gathering), queue.next_lane(now)
        is_lane_due = due is not None and due <= now
        is_new_alert = lane is queue.alerts and not self._searches[lane].suspect
        if entry := queue.set_aside.next_entry():
            # Set-aside records and the lanes take turns, one write each.
            must_yield = is_lane_due and (
                is_new_alert or self._last_write_was_retry or now < self._lanes_first_until
            )
            if queue.set_aside.is_full or (entry.next_attempt <= now and not must_yield):
                self._last_write_was_retry = True
                return await self._write_aside(entry)
        self._last_write_was_retry = False
        return await self._write_lane(lane, now)

    async def _write_lane(self, lane: Lane, now: float) -> None:
        queue, search = self.queue, self._searches[lane]
        lanes = (lane, queue.events) if self._may_merge(lane, now) else (lane,)
        waited_bytes, written, rejected = lane.size, 0, Rejections([])
        taken = queue.take(lanes, search.size)
        if not (batch := self._writable_prefix(taken, lane)):
            return
        try:
            is_suspect = batch[0] == search.suspect or self._out_of_turn.has_failed(batch[0])
            rejected = await self._caller.write(batch, is_suspect and len(batch) == 1)
            written = len(batch) - len(rejected.records)
            if rejected.records:
                await self._caller.keep_dead_letters(rejected.records)
        except Rejected:
            search.halve(len(batch))
            return
        except Blocked as error:
            self._must_not_merge = True
            if len(lanes) == 1:
                self.health.note_blockage(lane, error)
                lane.held_until = anyio.current_time() + self._timings.sink_backoff.longest
            return
        except ReaderGone:
            raise
        except Exception as error:
            if self._plan_retry(search, batch, error):
                self.health.note_failure(error)
                raise _Reopen from None
            raise
        finally:
            queue.settle(written, len(rejected.records))
            self._on_progress()
        search.note_progress(len(taken))
        if len(taken) == 1 and not written:  # its neighbours may well be rejected too
            search.halve(1)
        if lane is queue.samples:
            self._caller.pacing.note_samples_written(self._caller.seconds, waited_bytes)
        elif not (queue.alerts.size or queue.events.size):
            self._must_not_merge = False
        self._note_answer(lane, rejected, is_all_rejected=not written)

    def _may_merge(self, lane: Lane, now: float) -> bool:
        """Return whether the events can go with the alerts, which they must not hold up."""
        queue = self.queue
        if (
            lane is not queue.alerts
            or self._must_not_merge
            or not queue.can_merge(now, self._limit)
        ):
            return False
        searches = self._searches[lane], self._searches[queue.events]
        return self._sink.keeps_strict_order or not any(one.is_active for one in searches)

    def _writable_prefix(self, taken: list[Record], lane: Lane) -> list[Record]:
        """Return the records before the first that is to be set aside, or was written out of turn.

        If the first record is such a one, remove it from its lane and return an empty list.
        """
        queue, search, early = self.queue, self._searches[lane], self._out_of_turn
        if taken and search.is_suspect_at_fault and taken[0] == search.suspect:
            entry = queue.set_aside.add(taken[0], lane.oldest.commit if lane.oldest else 0)
            entry.failures, entry.first_failure = 1, time.monotonic()
            entry.proofs, entry.written_before = 1, queue.counts.written
            search.drop_suspect()
            self.health.note_set_aside()
            queue.settle(moved=1)
        elif taken and early and early.is_written(taken[0]):
            early.forget(taken[0])
            queue.settle(written=1)
        elif taken and queue.set_aside.holds_back(taken[0]):
            queue.set_aside.add(taken[0], int(queue.oldest_commit()))
            queue.settle(moved=1)
        elif taken and (early or queue.set_aside.entries):
            for position, record in enumerate(taken):
                if early.is_written(record) or queue.set_aside.holds_back(record):
                    return taken[:position]
            return taken
        elif taken:
            return taken
        self._on_progress()
        return []

    def _plan_retry(self, search: LaneSearch, batch: list[Record], error: Exception) -> bool:
        """Plan the next call after a failed batch, and return whether it should come at once."""
        timed_out = isinstance(error, TimedOut)
        if self._sink.keeps_strict_order:
            if timed_out:  # to find a size that a slow link can carry
                search.halve(len(batch))
            return False
        if _is_about_the_server(error):
            return False
        asked = error.after if isinstance(error, Retry) else 0.0
        is_costly = timed_out or asked >= _LONG_WAIT_SECONDS
        step = search.note_failure(batch, is_costly, bool(self.queue.set_aside.entries))
        if step is SearchStep.WRITE_OUT_OF_TURN:
            self._next_out_of_turn = self._out_of_turn.choose(
                search, anyio.current_time(), is_costly
            )
            is_last = (
                self._waits_until_empty
                and not self._next_out_of_turn
                and self.queue.counts.written > 0
            )
            search.is_suspect_at_fault |= is_last and self.health.failures >= _LAST_FAILURES_IN_LANE
        return asked <= 0 and (step is SearchStep.WRITE_AGAIN or bool(self._next_out_of_turn))

    async def _write_out_of_turn(self, record: Record) -> None:
        try:
            rejected = await self._caller.write([record], is_suspect=True)
        except Interrupted:
            if search := next((one for one in self._searches.values() if one.suspect), None):
                now = anyio.current_time()
                self._next_out_of_turn = self._out_of_turn.choose(search, now, is_costly=True)
            raise _Reopen from None
        # A rejection also shows that the server works. It is counted when the record's turn comes.
        if not rejected.records:
            self._out_of_turn.note_written(record)
        self._note_answer(None, Rejections([]), is_all_rejected=False)

    async def _write_aside(self, entry: SetAsideRecord) -> None:
        try:
            rejected = await self._caller.write([entry.record], is_set_aside=True)
        except ReaderGone:
            raise
        except Interrupted:
            raise _Reopen from None
        except Exception as error:
            if _is_about_the_server(error):
                raise
            await self._note_failure_aside(entry, error)
            raise _Reopen from None
        await self._caller.keep_dead_letters(rejected.records)
        self._settle_aside(entry, is_written=not rejected.records)
        self._note_answer(None, rejected, is_all_rejected=bool(rejected.records))

    async def _note_failure_aside(self, entry: SetAsideRecord, error: Exception) -> None:
        queue, seconds, now = self.queue, self._caller.seconds, anyio.current_time()
        self.health.note_failure_aside(error)
        entry.failures += 1
        entry.first_failure = min(entry.first_failure, time.monotonic())
        is_proof = queue.counts.written > entry.written_before
        entry.proofs, entry.written_before = entry.proofs + is_proof, queue.counts.written
        backoff = self._timings.sink_backoff
        if entry.record.kind != "alert" and not self._waits_until_empty:
            backoff = backoff._replace(longest=backoff.longest * _NON_ALERT_BACKOFF_FACTOR)
        asked = min(error.after, LONGEST_RETRY_AFTER_SECONDS) if isinstance(error, Retry) else 0.0
        entry.next_attempt = now + max(backoff.pause(entry.failures), seconds, asked)
        self._lanes_first_until = now + _LANES_SHARE * seconds
        is_old = time.monotonic() - entry.first_failure >= self._timings.give_up_record_after
        is_hopeless = is_old and is_proof and entry.proofs >= _GIVE_UP_PROOFS
        is_hopeless |= self._waits_until_empty and entry.failures >= _LAST_FAILURES_ASIDE
        if is_hopeless or queue.set_aside.is_full:
            await self._caller.keep_dead_letters([entry.record])
            self._settle_aside(entry, is_written=False)
            why = f"it failed {entry.failures} times, and others did not: {describe(error)}"
            self.health.note_rejection(why, self.letters and self.letters.path)

    def _settle_aside(self, entry: SetAsideRecord, is_written: bool) -> None:
        if entry in self.queue.set_aside.entries:  # else it was withdrawn meanwhile
            self.queue.set_aside.remove(entry)
            self.queue.settle(written=int(is_written), rejected=int(not is_written))
            self._on_progress()

    async def _ping(self) -> None:
        try:
            await self._caller.ping()
        except Interrupted:
            raise _Reopen from None
        self.health.note_success()
        self._plan_ping()

    def _plan_ping(self) -> None:
        if interval := self._sink.ping_interval:
            # The interval has jitter, so that nodes that started together do not ping together.
            self._ping_at = anyio.current_time() + interval * random.uniform(0.8, 1)

    def _note_answer(self, lane: Lane | None, rejected: Rejections, is_all_rejected: bool) -> None:
        """Note that the server works.

        Any record that has kept failing is then taken to be at fault.
        """
        self.health.note_success(lane)
        self.health.is_rejecting = is_all_rejected
        if rejected.records:
            self.health.note_rejection(rejected.why, self.letters and self.letters.path)
        self._out_of_turn.note_server_works()
        for search in self._searches.values():
            search.is_suspect_at_fault = bool(search.suspect)
        self._plan_ping()

    async def _back_off(self, asked: float) -> None:
        # At random, so that a fleet does not return to a recovering server all at once.
        pause = self._timings.sink_backoff.pause(self.health.failures)
        pause = max(pause * random.uniform(0.5, 1), min(asked, LONGEST_RETRY_AFTER_SECONDS))
        self._ping_at = -math.inf if self._sink.ping_interval else math.inf
        if asked > 0:
            await anyio.sleep(pause)
            return
        if not self._sink.keeps_strict_order:
            for search in self._searches.values():
                search.start_again()
        with anyio.CancelScope() as self._pause:
            await anyio.sleep(pause)


def _is_about_the_server(error: Exception) -> bool:
    return isinstance(error, Unavailable | ConnectionRefusedError)
