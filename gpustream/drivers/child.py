"""The driver process: `python -m gpustream.drivers.child PARENT_PID BELL`, spoken to on stdio."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable

from gpustream.drivers.agent_pipe import AgentPipe
from gpustream.drivers.crash_isolation import Traced
from gpustream.drivers.listener import Listener
from gpustream.drivers.opener import GpuOpener
from gpustream.drivers.poller import Poller
from gpustream.drivers.protocol import Driver, driver_class
from gpustream.drivers.read_times import ReadTimer
from gpustream.drivers.reader import GpuReader
from gpustream.drivers.schedule import PollRequest, shortest_intervals
from gpustream.drivers.wire import Missed, Reading, frame
from gpustream.errors import DriverAbsent, DriverUnavailable, describe

_PR_SET_PDEATHSIG = 1
_WATCHDOG_SECONDS = 0.5
_HEARTBEAT_SECONDS = 1.5
_TIMES_SECONDS = 1.9
_ADMISSION_SECONDS = 1.0
# After a driver reload every handle is dead, and only a new process gets new ones.
_ALL_DOWN_SECONDS = 10.0


class _Session:
    def __init__(self, agent: AgentPipe, driver: Driver) -> None:
        self._agent, self._driver = agent, driver
        self._versions = driver.open()
        self._count = len(driver.entities())
        if not self._count:
            raise DriverUnavailable("the driver lists no GPU")
        self._attachments = GpuOpener(driver, self._count)
        self._unattached = self._attachments.problems()
        self._announce(self._unattached)
        self._watched: set[int] = set()
        self._down: dict[int, tuple[float, float]] = {}  # when first and last found so
        self._lost: set[int] = set()
        self._is_stale = False
        self._admitted_at: dict[int, float] = {}
        self._admitting = threading.Lock()
        self._requests: list[PollRequest] = []
        self._timer, self._timed = ReadTimer(), 0.0
        self._poller = Poller(
            lambda gpu: GpuReader(driver, gpu, self._obstacle, self._timer, lambda: self._requests),
            self._send_readings,
            self._send_missed,
        )
        self._listened: set[int] = set()
        self._listener = Listener(driver, lambda event: agent.send("event", *event))

    def serve(self) -> None:
        try:
            while not self._all_down():
                if (plan := self._agent.receive(_WATCHDOG_SECONDS)) is not None:
                    self._follow([PollRequest(*request) for request in plan[0]], *plan[1:])
                self._poller.watch_over()
                self._admit_latecomers()
                self._tell_of_lost()
                if not self._is_stale and self._driver.is_stale():
                    self._is_stale = True
                    self._agent.send("stale")
                if refusals := self._listener.news().items():
                    news = (Reading(gpu, [], 0, {}, "", {"events": why}) for gpu, why in refusals)
                    self._agent.send("readings", [tuple(reading) for reading in news])
                if time.monotonic() - self._agent.last_sent > _HEARTBEAT_SECONDS:
                    self._agent.send_quietly(frame(("readings", [])))
            self._agent.send("failed", "every GPU that is watched is unreadable")
        finally:
            if self._poller.stop(timeout=0.3) and self._listener.stop() and not self._unattached:
                self._driver.close()

    def _follow(self, requests: list[PollRequest], listened: Iterable[int]) -> None:
        self._watched = {gpu for request in requests for gpu in request.gpus}
        self._listened = set(listened)
        self._listen()
        self._requests = requests
        self._driver.plan(shortest_intervals(requests))
        self._poller.plan(requests)

    def _listen(self) -> None:
        self._listener.listen_to(gpu for gpu in self._listened if not self._obstacle(gpu))

    def _announce(self, unattached: Iterable[int]) -> None:
        found = [{"vendor": self._driver.vendor} | tags for tags in self._driver.entities()]
        others = self._driver.other_fields()
        self._agent.send("opened", found, list(unattached), self._versions, others)

    def _admit_latecomers(self) -> None:
        problems = self._attachments.problems()
        if admitted := self._unattached.keys() - problems.keys():
            with self._admitting:
                self._admitted_at |= dict.fromkeys(admitted, time.monotonic())
                self._announce(problems)  # first, so that no value goes out under a makeshift id
        self._unattached = problems
        if admitted:
            self._listen()

    def _tell_of_lost(self) -> None:
        """Not of those that hang: another process that asked them would hang as well."""
        down = self._watched.intersection(self._down.copy())
        lost = {gpu for gpu in down if not self._poller.is_aside(gpu)} - self._attachments.pending()
        if lost != self._lost:
            self._lost = lost
            self._agent.send("lost", list(lost), max(self._count - 1, 0, *self._watched) + 1)

    def _obstacle(self, gpu: int) -> str | None:
        return "the driver no longer lists it" if gpu >= self._count else self._unattached.get(gpu)

    def _send_readings(self, readings: list[Reading]) -> None:
        with self._admitting:
            now = time.monotonic()
            # A "not attached" that is on its way would get the new id.
            if new := {
                gpu for gpu, at in self._admitted_at.items() if now - at < _ADMISSION_SECONDS
            }:
                readings = [one for one in readings if not (one.problem and one.gpu in new)]
            self._send(readings, now)

    def _send(self, readings: list[Reading], now: float) -> None:
        is_news = False
        for reading in readings:
            if reading.problem or reading.statuses or reading.gpu in self._down:
                is_news = True
                if reading.problem:
                    self._down[reading.gpu] = self._down.get(reading.gpu, (now,))[0], now
                elif reading.requests:
                    self._down.pop(reading.gpu, None)
        message = frame(("readings", list(map(tuple, readings))))
        if now - self._timed < _TIMES_SECONDS:
            self._agent.send_quietly(message)
        else:  # in the same write, which spares the agent a wake-up
            self._timed = now
            self._agent.send_quietly(message + frame(("times", self._timer.take())))
        if is_news:
            self._agent.ring()

    def _send_missed(self, missed: list[Missed]) -> None:
        if not self._driver.has_history:  # Else the next poll fetches what these would have.
            self._agent.send_quietly(frame(("missed", list(map(tuple, missed)))))

    def _all_down(self) -> bool:
        spans = (self._down.get(gpu, (0, 0)) for gpu in self._watched)
        return min((last - first for first, last in spans), default=0) > _ALL_DOWN_SECONDS


def _die_with(parent: int) -> None:
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(0)
    # A service manager signals every process at once, but the agent decides when this one ends.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def main() -> None:
    _die_with(int(sys.argv[1]))
    agent = AgentPipe(bell=int(sys.argv[2]))

    def fail(error: BaseException | None) -> None:
        word = "absent" if isinstance(error, DriverAbsent) else "failed"
        agent.send(word, describe(error or RuntimeError()))
        os._exit(1)

    # Without this, a dead polling thread would leave a process that still looks alive.
    threading.excepthook = lambda failure: fail(failure.exc_value)
    try:
        name, options = agent.receive(None)
        driver = driver_class(name)(options)
        if "banned" in options:
            driver = Traced(driver, lambda gpu, begins: agent.send("call", gpu, begins))
        _Session(agent, driver).serve()
    except EOFError:
        pass
    except Exception as error:
        fail(error)
    os._exit(0)  # a vendor's exit handler can hang like any other call


if __name__ == "__main__":
    main()
