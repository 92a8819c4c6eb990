"""Polls every GPU from one thread, and sets aside any GPU that would hold up the rest.

A call cannot be interrupted. So when one stalls, its thread stays behind as that GPU's own and a
new thread takes over the others. The GPU rejoins them once it answers quickly again.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cache

from gpustream.drivers.reader import GpuReader
from gpustream.drivers.schedule import PollRequest, Schedule
from gpustream.drivers.wire import Missed, Reading, down

SLOW_SECONDS = 0.25
# A healthy driver can hold its lock for a second or two, as when a large process exits.
HUNG_SECONDS = 3.0

_Job = tuple[GpuReader, list[PollRequest]]


class _Aside:
    def __init__(self, requests: list[PollRequest], started: float) -> None:
        self.owed = {request.id: request for request in requests}
        self.started: float | None = started
        """When the call in progress began."""


class Poller:
    """`send` is called with the lock held, which keeps each GPU's readings in order."""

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
        self._aside: dict[int, _Aside] = {}
        self._watched_at = time.monotonic()
        self._stopping = False
        self._start_thread()

    def plan(self, requests: list[PollRequest]) -> None:
        with self._lock:
            self._schedule.replace(requests)
            self._lock.notify_all()

    def watch_over(self) -> None:
        """Look for stalled calls. To be called a few times a second, from another thread."""
        with self._lock:
            before, self._watched_at = self._watched_at, time.monotonic()
            if self._watched_at - before > HUNG_SECONDS:
                return  # the whole process stood still, which is no call's fault
            self._set_aside_if_slow()
            if hung := self._report_hung():
                self._send(hung)

    def is_aside(self, gpu: int) -> bool:
        return gpu in self._aside

    def stop(self, timeout: float) -> bool:
        """Whether every call has returned, so that the library may be shut down."""
        with self._lock:
            self._stopping = True
            self._lock.notify_all()
        self._thread.join(timeout)
        with self._lock:
            is_busy = any(aside.started or aside.owed for aside in self._aside.values())
        return not (is_busy or self._thread.is_alive())

    def _set_aside_if_slow(self) -> None:
        if self._current and time.monotonic() - self._current[1] > SLOW_SECONDS:
            (reader, requests), started = self._current
            self._aside[reader.gpu] = _Aside(requests, started)
            self._current = None
            self._start_thread()

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self._thread.start()

    def _poll(self) -> None:
        with self._lock:
            while job := self._next_job():
                reader, requests = job
                self._current = job, time.monotonic()
                reading = self._read_unlocked(reader, requests)
                if self._thread is threading.current_thread():
                    if reading.seconds > HUNG_SECONDS:  # unseen, so the process stood still
                        self._send_missed([Missed(reader.gpu, one.id, 1) for one in requests])
                        self._current, reading = None, reading._replace(requests=[])
                    self._set_aside_if_slow()
                if self._thread is not threading.current_thread():
                    self._serve_aside(reader, reading)
                    return
                self._current = None
                self._readings.append(reading)

    def _read_unlocked(self, reader: GpuReader, requests: list[PollRequest]) -> Reading:
        self._lock.release()
        try:
            return reader.read(requests)
        finally:
            self._lock.acquire()

    def _next_job(self) -> _Job | None:
        while not self._stopping:
            while self._jobs:
                reader, requests = job = self._jobs.popleft()
                if reader.gpu not in self._aside:
                    return job
                self._owe(reader.gpu, requests)
            if readings := self._readings + self._report_hung():
                self._readings = []
                self._send(readings)
            if (delay := self._schedule.delay(time.monotonic_ns())) != 0:
                self._lock.wait(delay)
            due = self._schedule.take(time.monotonic_ns())
            self._jobs.extend((self._reader(gpu), requests) for gpu, requests in due.items())
            if self._schedule.missed:
                self._report_missed_ticks()
        return None

    def _owe(self, gpu: int, requests: list[PollRequest]) -> None:
        """Hand a poll to the GPU's own thread.

        If one is already pending there, the two are merged.
        """
        owed = self._aside[gpu].owed
        if missed := [Missed(gpu, request.id, 1) for request in requests if request.id in owed]:
            self._send_missed(missed)
        owed.update({request.id: request for request in requests})
        self._lock.notify_all()

    def _report_missed_ticks(self) -> None:
        ticks = self._schedule.missed.items()
        self._send_missed([Missed(gpu, one.id, count) for one, count in ticks for gpu in one.gpus])
        self._schedule.missed.clear()

    def _report_hung(self) -> list[Reading]:
        readings = []
        for gpu, aside in self._aside.items():
            if aside.owed and aside.started and time.monotonic() - aside.started > HUNG_SECONDS:
                why = f"a driver call has not returned for {HUNG_SECONDS:g} s"
                readings.append(down(gpu, aside.owed.values(), why))
                aside.owed.clear()
        return readings

    def _serve_aside(self, reader: GpuReader, reading: Reading) -> None:
        aside = self._aside[reader.gpu]
        while aside.started:
            took = time.monotonic() - aside.started
            # What comes back from a hang is of unknown age, and only its statuses still count.
            answered = [k for k in reading.requests if k in aside.owed and took <= HUNG_SECONDS]
            for key in answered:
                del aside.owed[key]
            self._send([*self._report_hung(), reading._replace(requests=answered)])
            aside.started = None
            if took > SLOW_SECONDS or aside.owed:
                self._lock.wait_for(lambda: aside.owed)
                aside.started = time.monotonic()
                reading = self._read_unlocked(reader, list(aside.owed.values()))
        del self._aside[reader.gpu]
