"""Makes each call to a sink under a deadline, and sends rejected records to the dead letters."""

import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import anyio

from gpustream.compact import expanded
from gpustream.delivery.dead_letters import DeadLetters
from gpustream.delivery.pacing import Pacing
from gpustream.delivery.sink_health import SinkHealth
from gpustream.errors import describe
from gpustream.records import RECORDS_LOST, Record, is_fault_of_node, is_firing
from gpustream.sinks.base import PartlyRejected, Rejected, Retry, Sink
from gpustream.storage.queue import Queue
from gpustream.timings import Timings
from gpustream.units import format_duration

logger = logging.getLogger(__name__)

CLOSE_SECONDS = 2.0
"""A sink or source gets this long to close."""


class TimedOut(Retry):
    """The sink did not answer before the call's deadline."""


class Interrupted(TimedOut):
    """A ping, or the write of a failing record, was cancelled to make way for a new alert."""


class Rejections(NamedTuple):
    """This holds the records that a server rejected in one write, and the reason that it gave."""

    records: list[Record]
    why: str = ""


class SinkCaller:
    """This calls one sink's methods for the delivery loop, and limits how long each may take."""

    def __init__(
        self,
        sink: Sink,
        queue: Queue,
        health: SinkHealth,
        dead_letters: DeadLetters | None,
        timings: Timings,
    ) -> None:
        self._timings = timings
        self.pacing = Pacing(queue, sink.options.timeout, may_grow=sink.is_remote)
        self.seconds = 0.0
        """This is how long the last call took."""
        self._sink, self._queue, self._health, self._dead_letters = (
            sink,
            queue,
            health,
            dead_letters,
        )
        self._interruptible: tuple[anyio.CancelScope, float] | None = None
        """This is set while a new alert may cancel the current call. It holds the call's cancel
        scope and the last alert commit before the call."""

    @property
    def must_finish(self) -> bool:
        """This is true during a call that would have to be repeated if it were cancelled."""
        return self._health.busy_since is not None and not self._interruptible

    def interrupt_for_new_alerts(self) -> None:
        """Cut short a ping or the write of a failing record, if a new alert is ready to be sent."""
        if self._interruptible:
            scope, commit = self._interruptible
            if commit < self._queue.last_alert_commit <= self._queue.released:
                # The call gets a moment to succeed, since a cancelled write may be sent twice.
                elapsed = time.monotonic() - (self._health.busy_since or 0)
                left = self._timings.suspect_write_grace - elapsed
                scope.deadline = min(scope.deadline, anyio.current_time() + left)

    async def open(self) -> None:
        """Open the sink, or raise TimedOut."""
        await self._call(self._sink.open, self.pacing.deadline())

    async def ping(self) -> None:
        """Ping the sink's server. A new alert may interrupt this."""
        await self._call(self._sink.ping, self.pacing.deadline(), is_interruptible=True)

    async def write(
        self, batch: list[Record], is_suspect: bool = False, is_set_aside: bool = False
    ) -> Rejections:
        """Write a batch, and return the records that the server rejected.

        This raises Rejected if the server refused several records without saying which are bad. A
        set-aside record gets the longest deadline, since the server may be slow on that record
        alone. A new alert may interrupt the write of a suspect or set-aside record.
        """
        is_interruptible = (is_suspect or is_set_aside) and not self.pacing.is_server_slow
        deadline = self.pacing.deadline(is_longest=is_set_aside)
        rejections = Rejections([])
        # A reload can hand this sink a queue that was filled for one which takes compact values.
        records = batch if self._sink.takes_compact else expanded(batch)
        try:
            await self._call(partial(self._sink.write, records), deadline, is_interruptible)
        except PartlyRejected as error:
            rejections = Rejections([batch[at] for at in sorted(set(error.positions))], str(error))
        except Rejected as error:
            if len(batch) > 1:
                raise
            rejections = Rejections(batch, str(error))
        if not is_set_aside:
            self.pacing.note_answer(self.seconds)
        return rejections

    async def keep_dead_letters(self, records: list[Record]) -> None:
        """Append rejected records to the dead letters, and note what `records_lost` must say."""
        for record in records:
            if record.tags.get("rule") == RECORDS_LOST:
                # This loss counts as reported. Otherwise, at a sink that rejects everything, each
                # `records_lost` alert would raise the next.
                self._queue.announced += 1
            if is_firing(record) and is_fault_of_node(record):
                self._health.last_lost_alert = record
        if records and self._dead_letters:
            self._queue.counts.deleted += await self._dead_letters.keep(records)

    async def close(self) -> None:
        """Close the sink, even while being cancelled. A failure is only logged."""
        with anyio.move_on_after(CLOSE_SECONDS, shield=True):
            try:
                await self._sink.close()
            except Exception as error:
                logger.debug("%s: closing failed: %s", self._sink.options.name, describe(error))

    async def _call(
        self,
        call: Callable[[], Awaitable[None]],
        seconds: float | None,
        is_interruptible: bool = False,
    ) -> None:
        """Run one call of the sink for at most `seconds`, or raise TimedOut or Interrupted."""
        queue = self._queue
        began = self._health.busy_since = time.monotonic()
        try:
            with anyio.move_on_after(seconds) as timer:
                deadline = timer.deadline
                if is_interruptible:
                    self._interruptible = timer, min(queue.last_alert_commit, queue.released)
                await call()
        finally:
            self.seconds = time.monotonic() - began
            self._health.busy_since = self._interruptible = None
        if timer.cancelled_caught and timer.deadline < deadline:
            raise Interrupted(f"no answer within {format_duration(round(self.seconds, 1))}")
        if timer.cancelled_caught:
            self.pacing.note_timeout()
            message = f"no answer within {format_duration(seconds or 0)}"
            if seconds == self.pacing.deadline(is_longest=True):
                message += "; if the server is that slow, raise `timeout`"
            raise TimedOut(message)
