"""Runs one vendor's driver as a child process of the agent.

The agent starts it as `python -m gpustream.drivers.child PARENT_PID WAKEUP_FD`, and they exchange
the messages of `wire` over stdin and stdout. The child opens the driver, says which GPUs it has
found, and then polls them as the agent's latest plan asks.

Any call into the library can hang, so once the driver is open, other threads make those calls:

- `GpuOpener` attaches each GPU, on one thread for each.
- `Poller` reads the GPUs, and sends the readings.
- `EventListener` waits for the library's events, and sends them.

The main thread stays free to take plans, to look for stalled polls, and to send the heartbeats that
show the supervisor that this process is alive.

The child exits when its stdin is closed, when the agent dies, when any thread raises an exception,
or when every watched GPU has been down for ten seconds. The supervisor decides what happens next.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable

from gpustream.drivers.agent_pipe import AgentPipe
from gpustream.drivers.crash_isolation import TracedDriver
from gpustream.drivers.event_listener import EventListener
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
_READ_TIMES_SECONDS = 1.9
_JUST_ATTACHED_SECONDS = 1.0
# After the kernel driver is reloaded every handle is dead, and only a new process gets new ones.
_ALL_DOWN_SECONDS = 10.0


class _Session:
    """A session opens the driver, and then serves the agent's plans until the process ends."""

    def __init__(self, agent: AgentPipe, driver: Driver) -> None:
        self._agent, self._driver = agent, driver
        self._versions = driver.open()
        self._count = len(driver.entities())
        if not self._count:
            raise DriverUnavailable("the driver lists no GPU")
        self._opener = GpuOpener(driver, self._count)
        self._unattached = self._opener.problems()
        self._announce(self._unattached)
        self._watched: set[int] = set()
        # This maps each GPU that is down to the first and the last time that it was found so.
        self._down: dict[int, tuple[float, float]] = {}
        self._lost: set[int] = set()
        self._is_stale = False
        self._attached_at: dict[int, float] = {}
        self._attach_lock = threading.Lock()
        self._requests: list[PollRequest] = []
        self._timer = ReadTimer()
        self._times_sent_at = 0.0
        self._poller = Poller(
            lambda gpu: GpuReader(
                driver, gpu, self._why_unreadable, self._timer, lambda: self._requests
            ),
            self._send_readings,
            self._send_missed,
        )
        self._listened: set[int] = set()
        self._listener = EventListener(driver, lambda event: agent.send("event", *event))

    def serve(self) -> None:
        """Run the main loop until every GPU is down, or the agent closes the pipe (EOFError)."""
        try:
            while not self._all_down():
                if (plan := self._agent.receive(_WATCHDOG_SECONDS)) is not None:
                    self._apply_plan([PollRequest(*request) for request in plan[0]], *plan[1:])
                self._poller.check_for_stalls()
                self._announce_late_attachments()
                self._report_lost_gpus()
                if not self._is_stale and self._driver.is_stale():
                    self._is_stale = True
                    self._agent.send("stale")
                if changes := self._listener.status_changes().items():
                    readings = (
                        Reading(gpu, [], 0, {}, "", {"events": why}) for gpu, why in changes
                    )
                    self._agent.send("readings", [tuple(reading) for reading in readings])
                if time.monotonic() - self._agent.last_sent > _HEARTBEAT_SECONDS:
                    self._agent.send_quietly(frame(("readings", [])))
            self._agent.send("failed", "every GPU that is watched is unreadable")
        finally:
            # The library may be shut down only if no thread is still inside it.
            if self._poller.stop(timeout=0.3) and self._listener.stop() and not self._unattached:
                self._driver.close()

    def _apply_plan(self, requests: list[PollRequest], listened: Iterable[int]) -> None:
        """Apply a new plan from the agent."""
        self._watched = {gpu for request in requests for gpu in request.gpus}
        self._listened = set(listened)
        self._listen()
        self._requests = requests
        self._driver.plan(shortest_intervals(requests))
        self._poller.plan(requests)

    def _listen(self) -> None:
        """Subscribe to the events of each GPU that the plan lists and that can be read."""
        self._listener.listen_to(gpu for gpu in self._listened if not self._why_unreadable(gpu))

    def _announce(self, unattached: Iterable[int]) -> None:
        """Send the agent the tags of every GPU, and the positions of those not yet attached."""
        found = [{"vendor": self._driver.vendor} | tags for tags in self._driver.entities()]
        others = self._driver.other_fields()
        self._agent.send("opened", found, list(unattached), self._versions, others)

    def _announce_late_attachments(self) -> None:
        """Tell the agent of GPUs that have attached since the last check, and let them be read."""
        problems = self._opener.problems()
        if attached := self._unattached.keys() - problems.keys():
            with self._attach_lock:
                self._attached_at |= dict.fromkeys(attached, time.monotonic())
                # This comes before the GPU is read, so that no value is sent under a temporary id.
                self._announce(problems)
        self._unattached = problems
        if attached:
            self._listen()

    def _report_lost_gpus(self) -> None:
        """Tell the agent which GPUs are unreadable, so that it can try them with a new process.

        GPUs that hang are left out, because a new process that queried them would hang as well.
        """
        down = self._watched.intersection(self._down.copy())
        lost = {gpu for gpu in down if not self._poller.is_isolated(gpu)} - self._opener.pending()
        if lost != self._lost:
            self._lost = lost
            self._agent.send("lost", list(lost), max(self._count - 1, 0, *self._watched) + 1)

    def _why_unreadable(self, gpu: int) -> str | None:
        """Return why this GPU must not be read, or None if it may be."""
        return "the driver no longer lists it" if gpu >= self._count else self._unattached.get(gpu)

    def _send_readings(self, readings: list[Reading]) -> None:
        """Send a round of readings, without outdated failures of GPUs that have just attached."""
        with self._attach_lock:
            now = time.monotonic()
            # A reading that says "not attached" may have been made just before its GPU attached. It
            # would be reported under the GPU's new id, so it is dropped.
            new = {
                gpu for gpu, at in self._attached_at.items() if now - at < _JUST_ATTACHED_SECONDS
            }
            if new:
                readings = [
                    reading for reading in readings if not (reading.problem and reading.gpu in new)
                ]
            self._send(readings, now)

    def _send(self, readings: list[Reading], now: float) -> None:
        """Note which GPUs are down and send the readings. Problems and changes wake the agent."""
        is_urgent = False
        for reading in readings:
            if reading.problem or reading.statuses or reading.gpu in self._down:
                is_urgent = True
                if reading.problem:
                    self._down[reading.gpu] = self._down.get(reading.gpu, (now,))[0], now
                elif reading.requests:
                    self._down.pop(reading.gpu, None)
        message = frame(("readings", list(map(tuple, readings))))
        if now - self._times_sent_at < _READ_TIMES_SECONDS:
            self._agent.send_quietly(message)
        else:
            # The times go in the same write, which spares the agent a wake-up.
            self._times_sent_at = now
            self._agent.send_quietly(message + frame(("times", self._timer.take())))
        if is_urgent:
            self._agent.wake_agent()

    def _send_missed(self, missed: list[Missed]) -> None:
        """Tell the agent of polls that were not made."""
        # A driver with a history loses nothing, because its next poll fetches the missed values.
        if not self._driver.has_history:
            self._agent.send_quietly(frame(("missed", list(map(tuple, missed)))))

    def _all_down(self) -> bool:
        """Return whether every watched GPU has been down for over `_ALL_DOWN_SECONDS`."""
        spans = (self._down.get(gpu, (0, 0)) for gpu in self._watched)
        return min((last - first for first, last in spans), default=0) > _ALL_DOWN_SECONDS


def _die_with(parent: int) -> None:
    """Have the kernel kill this process when the agent dies, and ignore the stop signals."""
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(0)
    # A service manager signals every process at once, but the agent decides when this one ends.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def main() -> None:
    """Serve the driver that the agent's first message names, and then exit the process."""
    _die_with(int(sys.argv[1]))
    agent = AgentPipe(wakeup=int(sys.argv[2]))

    def fail(error: BaseException | None) -> None:
        kind = "absent" if isinstance(error, DriverAbsent) else "failed"
        agent.send(kind, describe(error or RuntimeError()))
        os._exit(1)

    # Without this, a dead polling thread would leave a process that still looks alive.
    threading.excepthook = lambda failure: fail(failure.exc_value)
    try:
        name, options = agent.receive(None)
        driver = driver_class(name)(options)
        # The supervisor sets this option after a crash.
        if "banned" in options:
            driver = TracedDriver(driver, lambda gpu, begins: agent.send("call", gpu, begins))
        _Session(agent, driver).serve()
    except EOFError:
        pass
    except Exception as error:
        fail(error)
    # The vendor's exit handlers are skipped, since they can hang like any other call.
    os._exit(0)


if __name__ == "__main__":
    main()
