"""Polls every GPU from one thread, and isolates any GPU that would hold up the others.

One shared thread sleeps until the `Schedule` says that polls are due, reads the GPUs one after
another, and sends their readings together. That is all that happens on a healthy node.

A call into the library cannot be interrupted. So when a read takes over `SLOW_SECONDS`, its GPU is
*isolated*: the thread that is stuck in the call becomes that GPU's own, and a new shared thread
takes over the other GPUs. Polls that fall due for an isolated GPU are handed to its thread. If the
call goes on for over `HUNG_SECONDS`, they are answered with "down" instead. As soon as one of its
reads is quick again, the GPU returns to the shared thread, and its own thread ends.

One lock guards all the state here. A thread releases it only to read a GPU, or to sleep.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cache

from gpustream.drivers.reader import GpuReader
from gpustream.drivers.schedule import PollRequest, Schedule
from gpustream.drivers.wire import Missed, Reading, down_reading

SLOW_SECONDS = 0.25
# A healthy driver can hold its lock for a second or two, as when a large process exits.
HUNG_SECONDS = 3.0

_Job = tuple[GpuReader, list[PollRequest]]


class _IsolatedGpu:
    """This holds the polls that an isolated GPU's thread has yet to answer."""

    def __init__(self, requests: list[PollRequest], started: float) -> None:
        self.pending = {request.id: request for request in requests}
        self.started: float | None = started
        """This is when the read in progress began, or None between reads."""


class Poller:
    """The poller makes the polls of a plan, and passes their readings to `send`.

    `send` is called with the lock held, which keeps each GPU's readings in order.
    """

    def __init__(
        self,
        new_reader: Callable[[int], GpuReader],
        send: Callable[[list[Reading]], None],
        send_missed: Callable[[list[Missed]], None],
    ) -> None:
        self._reader = cache(new_reader)
        self._send, self._send_missed = send, send_missed
        self._lock = threading.Condition(threading.Lock())
        self._schedule = Schedule()
        self._jobs: deque[_Job] = deque()
        self._readings: list[Reading] = []
        self._current: tuple[_Job, float] | None = None
        self._isolated: dict[int, _IsolatedGpu] = {}
        self._checked_at = time.monotonic()
        self._stopping = False
        self._start_thread()

    def plan(self, requests: list[PollRequest]) -> None:
        """Replace the polls to be made."""
        with self._lock:
            self._schedule.replace(requests)
            self._lock.notify_all()

    def check_for_stalls(self) -> None:
        """Isolate a GPU whose read is slow, and report any GPU whose read hangs.

        Call this a few times a second, from a thread that makes no polls.
        """
        with self._lock:
            before, self._checked_at = self._checked_at, time.monotonic()
            if self._checked_at - before > HUNG_SECONDS:
                # The whole process was frozen, which is no call's fault.
                return
            self._isolate_if_slow()
            if hung := self._hung_readings():
                self._send(hung)

    def is_isolated(self, gpu: int) -> bool:
        """Return whether the GPU is being read by a thread of its own, because it is slow."""
        return gpu in self._isolated

    def stop(self, timeout: float) -> bool:
        """Stop polling. Return whether every call has ended, so the library may be shut down."""
        with self._lock:
            self._stopping = True
            self._lock.notify_all()
        self._thread.join(timeout)
        with self._lock:
            is_busy = any(
                isolated.started or isolated.pending for isolated in self._isolated.values()
            )
        return not (is_busy or self._thread.is_alive())

    def _isolate_if_slow(self) -> None:
        """If the read in progress is slow, leave its thread to that GPU and start a new one."""
        if self._current and time.monotonic() - self._current[1] > SLOW_SECONDS:
            (reader, requests), started = self._current
            self._isolated[reader.gpu] = _IsolatedGpu(requests, started)
            self._current = None
            self._start_thread()

    def _start_thread(self) -> None:
        """Start a new shared thread, which takes the place of any earlier one."""
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self._thread.start()

    def _poll(self) -> None:
        """Run the shared thread, until the poller stops or this thread is left to a slow GPU."""
        with self._lock:
            while job := self._next_job():
                reader, requests = job
                self._current = job, time.monotonic()
                reading = self._read_unlocked(reader, requests)
                if self._thread is threading.current_thread():
                    if reading.seconds > HUNG_SECONDS:
                        # No stall check saw this slow read, so the whole process was frozen.
                        self._send_missed(
                            [Missed(reader.gpu, request.id, 1) for request in requests]
                        )
                        self._current = None
                        reading = reading._replace(requests=[])
                    self._isolate_if_slow()
                if self._thread is not threading.current_thread():
                    self._serve_isolated(reader, reading)
                    return
                self._current = None
                self._readings.append(reading)

    def _read_unlocked(self, reader: GpuReader, requests: list[PollRequest]) -> Reading:
        """Read a GPU with the lock released, so that a stalled call blocks no other thread."""
        self._lock.release()
        try:
            return reader.read(requests)
        finally:
            self._lock.acquire()

    def _next_job(self) -> _Job | None:
        """Return the next GPU to read, or None on a stop. Between rounds, send and sleep."""
        while not self._stopping:
            while self._jobs:
                reader, requests = job = self._jobs.popleft()
                if reader.gpu not in self._isolated:
                    return job
                self._hand_over(reader.gpu, requests)
            if readings := self._readings + self._hung_readings():
                self._readings = []
                self._send(readings)
            if (delay := self._schedule.delay(time.monotonic_ns())) != 0:
                self._lock.wait(delay)
            due = self._schedule.take(time.monotonic_ns())
            self._jobs.extend((self._reader(gpu), requests) for gpu, requests in due.items())
            if self._schedule.missed:
                self._report_missed_ticks()
        return None

    def _hand_over(self, gpu: int, requests: list[PollRequest]) -> None:
        """Hand polls to an isolated GPU's thread.

        If the same request is still pending there, the two polls are merged and one counts as
        missed.
        """
        pending = self._isolated[gpu].pending
        if missed := [Missed(gpu, request.id, 1) for request in requests if request.id in pending]:
            self._send_missed(missed)
        pending.update({request.id: request for request in requests})
        self._lock.notify_all()

    def _report_missed_ticks(self) -> None:
        """Report the polls that the schedule has skipped because this thread was late."""
        ticks = self._schedule.missed.items()
        missed = [
            Missed(gpu, request.id, count) for request, count in ticks for gpu in request.gpus
        ]
        self._send_missed(missed)
        self._schedule.missed.clear()

    def _hung_readings(self) -> list[Reading]:
        """Return a "down" reading for the pending polls of each GPU whose call hangs."""
        readings = []
        for gpu, isolated in self._isolated.items():
            if (
                isolated.pending
                and isolated.started
                and time.monotonic() - isolated.started > HUNG_SECONDS
            ):
                why = f"a driver call has not returned for over {HUNG_SECONDS:g} s"
                readings.append(down_reading(gpu, isolated.pending.values(), why))
                isolated.pending.clear()
        return readings

    def _serve_isolated(self, reader: GpuReader, reading: Reading) -> None:
        """Send an isolated GPU's reading, and keep reading it here until it is quick again."""
        isolated = self._isolated[reader.gpu]
        while isolated.started:
            took = time.monotonic() - isolated.started
            # Values that come back from a hang are of unknown age, so only their statuses are used.
            answered = [
                k for k in reading.requests if k in isolated.pending and took <= HUNG_SECONDS
            ]
            for key in answered:
                del isolated.pending[key]
            self._send([*self._hung_readings(), reading._replace(requests=answered)])
            isolated.started = None
            if took > SLOW_SECONDS or isolated.pending:
                self._lock.wait_for(lambda: isolated.pending)
                isolated.started = time.monotonic()
                reading = self._read_unlocked(reader, list(isolated.pending.values()))
        del self._isolated[reader.gpu]
