"""Writes the records in one sink's queue to that sink, and retries until each is accounted for.

Each sink has one `Delivery`, which runs as one task. It opens the sink and then makes one call at a
time, so a sink needs no locks, and a slow sink delays no other. A record leaves the queue only when
the server has accepted or rejected it, so it is delivered at least once.

The task sleeps until a call is due. It then makes the first of these that applies:

1. It writes one record *out of turn*, to find out whether the server works at all.
2. It writes a batch from a lane of the queue: alerts first, then events and jobs, then samples.
   Samples first gather for most of the sink's `flush_interval`. Heartbeats are written by
   themselves, each at its place among the alerts.
3. It retries a record that was *set aside*. Such retries take turns with the batches, but a new
   alert goes first.
4. It pings the server, if the queue is empty, so that an outage is known before an alert is due.

What follows a write depends on what the sink raises:

- Nothing: the batch is counted as written.
- `PartlyRejected`: the records that it names go to the dead letters, and the rest are written.
- `Rejected`: the batch is halved until the bad record is alone, and that goes to the dead letters.
- `Blocked`: the server refuses this kind of record for now. Only that lane waits.
- `ReaderGone`: nobody reads the output any more, and the error is raised to the caller.
- Anything else, or a timeout: the batch stays queued. The sink is closed, and opened again after a
  pause that grows with each failure, or that the server chose with Retry-After.

A server that always fails on one record looks just like a server that is down, and would block the
queue for ever. So after repeated failures the lane's first record is written alone. If it still
fails, it is the *suspect*, and another record is written out of turn. If the server accepts that
one, the suspect is set aside and the lane moves on. A set-aside record is retried until it is
written, or until it has failed for so long, while other records succeeded, that it goes to the dead
letters. A sink with `keeps_strict_order` skips all this, and just waits.

The other modules of the package each do one part of this. `failing_records` chooses what to write
during that search. `sink_caller` makes each call under a deadline, which `pacing` fits to the
server. `sink_health` logs failures and says whether the sink works. `dead_letters` keeps the
rejected records.
"""

import math
import random
import sys
import time
from collections.abc import Callable, Collection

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
"""A server's Retry-After is honoured up to this limit."""
# A record is given up only after this many failures that each followed a successful write of
# another record. While nothing else succeeds, the server may be down and the record may be fine.
_GIVE_UP_AFTER_FAILURES = 3
# Once the sources have ended, no new records come to test the server with, and the run must still
# end. So a set-aside record is given up after this many failures.
_LAST_FAILURES_ASIDE = 8
# For the same reason, a lane's last record is set aside after this many failures in a row.
_LAST_FAILURES_IN_LANE = 12
# After a failed retry of a set-aside record, the lanes have priority for this many times as long as
# the retry took. A record that hangs then cannot starve the queue.
_LANES_SHARE = 4
# After a Retry-After this long, the search for a record at fault begins with the first failure.
_LONG_WAIT_SECONDS = 30.0
# A set-aside record that is not an alert waits up to this many times as long between retries. Only
# alerts are urgent enough to be retried every few seconds, and there can be many samples.
_NON_ALERT_BACKOFF_FACTOR = 24
# Samples are gathered for this fraction of the flush interval. The write can then end before they
# must be spooled.
_GATHERING_SHARE = 0.83
_HELD_POLL_SECONDS = 0.1


class _Reopen(Exception):
    """This is raised after a failure that has been handled, to reopen the sink without a pause."""


class Delivery:
    """This writes one queue to one sink. It calls `on_progress` after each batch."""

    def __init__(
        self,
        sink: Sink,
        queue: Queue,
        on_progress: Callable[[], None],
        dead_letters: DeadLetters | None,
        timings: Timings,
    ) -> None:
        self.name, self.queue = str(sink.options.name), queue
        self.health = SinkHealth(self.name, queue, timings)
        self._timings = timings
        self.dead_letters = dead_letters
        self.is_held: Callable[[], bool] = lambda: False
        """No write or ping begins while this returns true. `SinkSet.are_held` says why."""
        self._sink = sink
        self._on_progress = on_progress
        self._limit = sink.most_at_once or sys.maxsize
        self._searches = {lane: LaneSearch(self._limit) for lane in queue.lanes}
        self._out_of_turn = OutOfTurn(queue)
        self._next_out_of_turn: Record | None = None
        """If this is set, the next call writes this record out of turn."""
        self._caller = SinkCaller(sink, queue, self.health, dead_letters, timings)
        self._gather_seconds = sink.options.flush_interval * _GATHERING_SHARE
        self._running = anyio.CancelScope()
        self._pause = anyio.CancelScope()
        self._changed = Signal()
        self._waiting_until = math.inf
        """This is the time at which the sleeping task expects its next call to be due."""
        self._lanes_first_until = -math.inf
        self._ping_at = -math.inf if sink.ping_interval else math.inf
        self._is_retired = False
        self._waits_until_empty = False
        """This is true if the run cannot end until the queue is empty."""
        self._last_write_was_retry = False
        self._must_not_merge = False
        """This is true after the server has blocked one kind of record. Alerts and events then go
        in separate writes, until both of their lanes are empty."""

    def on_commit(self, may_drop: bool) -> None:
        """React to newly queued records. If `may_drop` is true, first drop what does not fit."""
        if may_drop and self.queue.drop_overflow():
            self.health.note_drops()
        self.wake_if_due()

    def wake_if_due(self) -> None:
        """Wake the task if its next call is due at another time, or a new alert needs the sink."""
        if self._next_due() != self._waiting_until:
            self._changed.notify()
        self._caller.interrupt_for_new_alerts()

    def withdraw(self, hosts: Collection[str]) -> None:
        """Remove these hosts' unsent records, including one that was to be written out of turn."""
        self.queue.withdraw(hosts)
        if self._next_out_of_turn and self._next_out_of_turn.tags["host"] in hosts:
            self._next_out_of_turn = None
        self.wake_if_due()

    def flush(self) -> None:
        """Write what is queued now, without waiting for a fuller batch."""
        self.queue.flushed_at = anyio.current_time()
        self.wake_if_due()

    def hurry(self, waits_until_empty: bool) -> None:
        """Write the queued records without delay, because the run is ending and no more will come.

        `waits_until_empty` says that the run has no deadline and ends only when the queue is empty.
        Records that keep failing are then given up sooner.
        """
        self._gather_seconds = 0.0
        self._waits_until_empty = waits_until_empty
        self.health.failures = min(self.health.failures, 1)
        for entry in self.queue.set_aside.entries:
            entry.next_attempt = -math.inf
        self._changed.notify()
        self._pause.cancel()

    def retire(self) -> None:
        """Make `run` return, so that a new Delivery can take over the queue after a reload.

        A write in progress may finish, since it would have to be repeated if it were cancelled.
        """
        self._is_retired = True
        if self._caller.must_finish:
            # A sink without a timeout cannot have its write cancelled, so that is waited for.
            seconds = self._caller.pacing.deadline() or math.inf
            self._running.deadline = anyio.current_time() + seconds
        else:
            self._running.cancel()

    async def run(self) -> None:
        """Deliver until retired or cancelled, or until the sink raises ReaderGone."""
        with self._running:
            while not self._is_retired:
                if (error := await self._open_and_write()) and not self._is_retired:
                    await self._back_off(_retry_after(error))
                await anyio.lowlevel.checkpoint()

    async def _open_and_write(self) -> Exception | None:
        """Open the sink and write until a call fails. Return the error if a pause must follow."""
        try:
            await self._caller.open()
            while not self._is_retired:
                await self._wait_until_due()
                if self.is_held():
                    await anyio.sleep(_HELD_POLL_SECONDS)
                    continue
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
        """Return the time at which the next call is due, or infinity if there is nothing to do."""
        queue = self.queue
        if self._next_out_of_turn or queue.set_aside.is_full:
            return -math.inf
        heartbeats_due = queue.alerts.held_until if queue.next_heartbeats(1) else math.inf
        if not queue.counts.queued:
            return min(self._ping_at, heartbeats_due)
        due, entry = queue.due(self._gather_seconds), queue.set_aside.next_entry()
        retry_due = entry.next_attempt if entry else math.inf
        return min(math.inf if due is None else due, retry_due, heartbeats_due)

    async def _wait_until_due(self) -> None:
        """Sleep until the next call is due."""
        while (due := self._next_due()) > anyio.current_time():
            is_unproven = self.health.failures or not self.health.has_worked
            if is_unproven and not self._sink.ping_interval and not self.queue.counts.queued:
                # The sink opened, and there is no write or ping with which to test it.
                self.health.note_success()
            self._waiting_until = due
            with anyio.CancelScope(deadline=due):
                await self._changed.wait()

    async def _do_next(self) -> None:
        """Make the one call that is due, by the order of priority in the module's docstring."""
        queue, now = self.queue, anyio.current_time()
        if record := self._next_out_of_turn:
            self._next_out_of_turn = None
            return await self._write_out_of_turn(record)
        if queue.alerts.held_until <= now and (heartbeats := queue.next_heartbeats(self._limit)):
            return await self._write_heartbeats(heartbeats)
        if not queue.counts.queued:
            return await self._ping()
        due, lane = queue.due(self._gather_seconds), queue.next_lane(now)
        is_lane_due = due is not None and due <= now
        is_new_alert = lane is queue.alerts and not self._searches[lane].suspect
        if entry := queue.set_aside.next_entry():
            # Set-aside records and the lanes take turns, one write each.
            must_yield = is_lane_due and (
                is_new_alert or self._last_write_was_retry or now < self._lanes_first_until
            )
            if queue.set_aside.is_full or (entry.next_attempt <= now and not must_yield):
                self._last_write_was_retry = True
                return await self._retry_set_aside(entry)
        self._last_write_was_retry = False
        return await self._write_lane(lane, now)

    async def _write_lane(self, lane: Lane, now: float) -> None:
        """Write the next batch of a lane, and remove the records that were accepted or rejected."""
        queue, search = self.queue, self._searches[lane]
        lanes = (lane, queue.events) if self._may_merge(lane, now) else (lane,)
        waited_bytes = lane.size
        written, rejected = 0, Rejections([])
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
        if len(taken) == 1 and not written:  # The next records may well be rejected too.
            search.halve(1)
        if lane is queue.samples:
            self._caller.pacing.note_samples_written(self._caller.seconds, waited_bytes)
        elif not (queue.alerts.size or queue.events.size):
            self._must_not_merge = False
        self._note_server_works(lane, rejected, is_all_rejected=not written)

    async def _write_heartbeats(self, heartbeats: list[Record]) -> None:
        """Write heartbeats. One that is rejected is no loss, since the next says it all again."""
        queue = self.queue
        try:
            rejected = await self._caller.write(heartbeats)
        except Rejected:
            for heartbeat in heartbeats:
                await self._write_heartbeats([heartbeat])
            return
        except Blocked as error:
            self.health.note_blockage(queue.alerts, error)
            queue.alerts.held_until = anyio.current_time() + self._timings.sink_backoff.longest
            return
        except Exception:
            if not self._sink.keeps_strict_order:  # They must not hold up the alerts behind them.
                queue.heartbeats.remove(heartbeats)
            raise
        queue.heartbeats.remove(heartbeats)
        self._on_progress()
        if rejected.records:
            self.health.note_rejected_heartbeat(rejected.why)
        self.health.note_success(queue.alerts)
        self._plan_ping()

    def _may_merge(self, lane: Lane, now: float) -> bool:
        """Return whether the events can go in one write with the alerts, without delaying them."""
        queue = self.queue
        if (
            lane is not queue.alerts
            or self._must_not_merge
            or not queue.can_merge(now, self._limit)
        ):
            return False
        searches = self._searches[lane], self._searches[queue.events]
        return self._sink.keeps_strict_order or not any(search.is_active for search in searches)

    def _writable_prefix(self, taken: list[Record], lane: Lane) -> list[Record]:
        """Return the leading records of a batch that can be written now.

        That excludes a record that must be set aside, or was already written out of turn. If the
        first record is one of those, it is removed from its lane, and the result is empty.
        """
        queue, search, early = self.queue, self._searches[lane], self._out_of_turn
        if taken and search.is_suspect_at_fault and taken[0] == search.suspect:
            entry = queue.set_aside.add(taken[0], lane.oldest.commit if lane.oldest else 0)
            entry.failures = entry.failures_after_success = 1
            entry.first_failure = time.monotonic()
            entry.written_before = queue.counts.written
            search.clear_suspect()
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
        """Plan the next call after a failed batch, and return whether to skip the pause."""
        timed_out = isinstance(error, TimedOut)
        if self._sink.keeps_strict_order:
            if timed_out:  # A smaller batch may get through a slow link in time.
                search.halve(len(batch))
            return False
        if _is_about_the_server(error):
            return False
        retry_after = _retry_after(error)
        is_costly = timed_out or retry_after >= _LONG_WAIT_SECONDS
        step = search.note_failure(batch, is_costly, bool(self.queue.set_aside.entries))
        if step is SearchStep.WRITE_OUT_OF_TURN:
            self._next_out_of_turn = self._out_of_turn.choose(
                search, anyio.current_time(), is_costly
            )
            # At the end of a run there may be no other record left to test the server with.
            is_last = (
                self._waits_until_empty
                and not self._next_out_of_turn
                and self.queue.counts.written > 0
            )
            search.is_suspect_at_fault |= is_last and self.health.failures >= _LAST_FAILURES_IN_LANE
        return retry_after <= 0 and (step is SearchStep.WRITE_AGAIN or bool(self._next_out_of_turn))

    async def _write_out_of_turn(self, record: Record) -> None:
        """Write one record ahead of its turn, to test whether the server accepts other records."""
        try:
            rejected = await self._caller.write([record], is_suspect=True)
        except Interrupted:
            if search := next((each for each in self._searches.values() if each.suspect), None):
                now = anyio.current_time()
                self._next_out_of_turn = self._out_of_turn.choose(search, now, is_costly=True)
            raise _Reopen from None
        # A rejection also shows that the server works. It is counted when the record's turn comes.
        if not rejected.records:
            self._out_of_turn.note_written(record)
        self._note_server_works(None, Rejections([]), is_all_rejected=False)

    async def _retry_set_aside(self, entry: SetAsideRecord) -> None:
        """Try again to write a record that was set aside."""
        try:
            rejected = await self._caller.write([entry.record], is_set_aside=True)
        except ReaderGone:
            raise
        except Interrupted:
            raise _Reopen from None
        except Exception as error:
            if _is_about_the_server(error):
                raise
            await self._note_failed_retry(entry, error)
            raise _Reopen from None
        await self._caller.keep_dead_letters(rejected.records)
        self._finish_set_aside(entry, is_written=not rejected.records)
        self._note_server_works(None, rejected, is_all_rejected=bool(rejected.records))

    async def _note_failed_retry(self, entry: SetAsideRecord, error: Exception) -> None:
        """Schedule a set-aside record's next retry, or give it up and keep it as a dead letter."""
        queue, seconds, now = self.queue, self._caller.seconds, anyio.current_time()
        self.health.note_failed_retry(error)
        entry.failures += 1
        entry.first_failure = min(entry.first_failure, time.monotonic())
        follows_success = queue.counts.written > entry.written_before
        if follows_success:
            entry.failures_after_success += 1
        entry.written_before = queue.counts.written
        backoff = self._timings.sink_backoff
        if entry.record.kind != "alert" and not self._waits_until_empty:
            backoff = backoff._replace(longest=backoff.longest * _NON_ALERT_BACKOFF_FACTOR)
        retry_after = min(_retry_after(error), LONGEST_RETRY_AFTER_SECONDS)
        entry.next_attempt = now + max(backoff.pause(entry.failures), seconds, retry_after)
        self._lanes_first_until = now + _LANES_SHARE * seconds
        is_old = time.monotonic() - entry.first_failure >= self._timings.give_up_record_after
        is_given_up = (
            is_old and follows_success and entry.failures_after_success >= _GIVE_UP_AFTER_FAILURES
        )
        is_given_up |= self._waits_until_empty and entry.failures >= _LAST_FAILURES_ASIDE
        if is_given_up or queue.set_aside.is_full:
            await self._caller.keep_dead_letters([entry.record])
            self._finish_set_aside(entry, is_written=False)
            why = f"it failed {entry.failures} times, and others did not: {describe(error)}"
            self.health.note_rejection(why, self.dead_letters and self.dead_letters.path)

    def _finish_set_aside(self, entry: SetAsideRecord, is_written: bool) -> None:
        """Remove a set-aside record from the queue, and count it as written or as rejected."""
        if entry in self.queue.set_aside.entries:  # It may have been withdrawn during the write.
            self.queue.set_aside.remove(entry)
            if is_written:
                self.queue.settle(written=1)
            else:
                self.queue.settle(rejected=1)
            self._on_progress()

    async def _ping(self) -> None:
        """Check that the server can be reached, and schedule the next check."""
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

    def _note_server_works(
        self, lane: Lane | None, rejected: Rejections, is_all_rejected: bool
    ) -> None:
        """Note that the server has answered a write, which puts the blame on any suspect record."""
        self.health.note_success(lane)
        self.health.is_rejecting = is_all_rejected
        if rejected.records:
            self.health.note_rejection(rejected.why, self.dead_letters and self.dead_letters.path)
        self._out_of_turn.note_server_works()
        for search in self._searches.values():
            search.is_suspect_at_fault = bool(search.suspect)
        self._plan_ping()

    async def _back_off(self, retry_after: float) -> None:
        """Pause after a failure, for at least the `retry_after` seconds that the server asked for.

        `hurry` can cut the pause short, unless the server asked for it.
        """
        # The pause has jitter, so that a fleet does not return to a recovering server all at once.
        pause = self._timings.sink_backoff.pause(self.health.failures)
        pause = max(pause * random.uniform(0.5, 1), min(retry_after, LONGEST_RETRY_AFTER_SECONDS))
        self._ping_at = -math.inf if self._sink.ping_interval else math.inf
        if retry_after > 0:
            await anyio.sleep(pause)
            return
        if not self._sink.keeps_strict_order:
            for search in self._searches.values():
                search.start_again()
        with anyio.CancelScope() as self._pause:
            await anyio.sleep(pause)


def _retry_after(error: Exception) -> float:
    """Return the seconds that the server has asked the sink to wait, or 0."""
    return error.after if isinstance(error, Retry) else 0.0


def _is_about_the_server(error: Exception) -> bool:
    """Return whether an error shows that the server is at fault, whichever records were sent."""
    return isinstance(error, Unavailable | ConnectionRefusedError)
