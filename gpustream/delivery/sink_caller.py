"""Makes each call to a sink, under a deadline, and keeps the records that it rejects."""

import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import anyio

from gpustream.delivery.dead_letters import DeadLetters
from gpustream.delivery.pacing import Pacing
from gpustream.delivery.sink_health import SinkHealth
from gpustream.errors import describe
from gpustream.records import RECORDS_LOST, Record, is_fault_of_node
from gpustream.sinks.base import PartlyRejected, Rejected, Retry, Sink
from gpustream.storage.queue import Queue
from gpustream.timings import Timings
from gpustream.units import format_duration

logger = logging.getLogger(__name__)

CLOSE_SECONDS = 2.0


class TimedOut(Retry):
    """The sink has not answered by the deadline."""


class Interrupted(TimedOut):
    """A ping, or the retry of a failing record, was cancelled so that a new alert can be
    written."""


class Rejections(NamedTuple):
    records: list[Record]
    why: str = ""


class SinkCaller:
    def __init__(
        self,
        sink: Sink,
        queue: Queue,
        health: SinkHealth,
        letters: DeadLetters | None,
        timings: Timings,
    ) -> None:
        self._timings = timings
        self.pacing = Pacing(queue, sink.options.timeout, may_grow=sink.is_remote)
        self.seconds = 0.0
        """How long the last call took."""
        self._sink, self._queue, self._health, self._letters = sink, queue, health, letters
        self._interruptible: tuple[anyio.CancelScope, float] | None = None
        """This is set while a new alert may cancel the current call. It holds the call's cancel
        scope and the last alert commit before the call."""

    @property
    def must_finish(self) -> bool:
        """Whether a call is in progress that would be repeated if it were cancelled."""
        return self._health.busy_since is not None and not self._interruptible

    def make_way_for_new_alerts(self) -> None:
        if self._interruptible:
            scope, commit = self._interruptible
            if commit < self._queue.last_alert_commit <= self._queue.released:
                # One that would succeed is given the time to, or it would be sent twice.
                left = self._timings.suspect_write_grace - (
                    time.monotonic() - (self._health.busy_since or 0)
                )
                scope.deadline = min(scope.deadline, anyio.current_time() + left)

    async def open(self) -> None:
        await self._call(self._sink.open, self.pacing.deadline())

    async def ping(self) -> None:
        await self._call(self._sink.ping, self.pacing.deadline(), is_interruptible=True)

    async def write(
        self, batch: list[Record], is_suspect: bool = False, is_set_aside: bool = False
    ) -> Rejections:
        """Return the records that were rejected. Raises Rejected if it is unknown which they are.

        A set-aside record gets the longest deadline, since the server may be slow on that record
        alone. A new alert cancels the write of a suspect or set-aside record.
        """
        is_interruptible = (is_suspect or is_set_aside) and not self.pacing.is_server_slow
        deadline, rejections = self.pacing.deadline(is_longest=is_set_aside), Rejections([])
        try:
            await self._call(partial(self._sink.write, batch), deadline, is_interruptible)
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
        # Or a sink that rejects everything would have each `records_lost` raise the next.
        self._queue.announced += sum(one.tags.get("rule") == RECORDS_LOST for one in records)
        for alert in (one for one in records if one.values.get("state") == "firing"):
            if is_fault_of_node(alert):
                self._health.last_lost_alert = alert
        if records and self._letters:
            self._queue.counts.deleted += await self._letters.keep(records)

    async def close(self) -> None:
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
            is_longest = seconds == self.pacing.deadline(is_longest=True)
            advice = "; if the server is that slow, raise `timeout`" * is_longest
            raise TimedOut(f"no answer within {format_duration(seconds or 0)}{advice}")
