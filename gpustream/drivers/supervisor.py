"""Keeps one vendor's driver running in a child process, and replaces the process when it fails.

A call into a vendor's library can crash, or block for good inside the kernel, and Python cannot
interrupt it. So the agent never makes one. It starts a child process (`child`), sends it the plan
of what to poll, and passes the messages that come back (`wire`) to a `SupervisorListener`.

    open ----> relay messages ----> the child fails ----> report `up: 0`, pause, open again
                  ^      |                                              |
                  |      +--> a second child opens, and takes over      |
                  +----------------------+------------------------------+

*Opening.* A new child must say within `OPEN_SECONDS` which GPUs it has found. If the very first
open fails, `run` raises the error. Any later one is retried for as long as the supervisor runs.

*Hangs.* The child itself deals with a call that hangs for one GPU (see `poller`). It also sends
heartbeats, so silence for `SILENCE_SECONDS` means that the whole process hangs, and it is killed. A
process that is stuck in the kernel survives that. While two such processes exist, no more are
started, so that they cannot pile up.

*Crashes.* A child that exits without giving a reason has crashed. Its successors report each call
that they make, so that `CrashIsolation` can blame the next crash on one GPU and leave that GPU out.

*Reopening.* While there is no child, the supervisor itself reports every watched GPU as down, at
each watch's interval, so that an outage never looks like a quiet node. The pause before each new
child doubles, and starts afresh once a child has run for a minute.

*Replacing a child that works.* A library lists its GPUs only when it starts, so a GPU that has been
reset or repartitioned may be readable only by a new process. While a GPU is lost or missing, or the
child says that it is stale, a second child is opened. The first keeps polling until the second
takes over, so the other GPUs have no gap.

*Release.* An operator who wants to reset a GPU needs the library closed. While the supervisor is
released it has no child, and reports nothing.
"""

import contextlib
import logging
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import anyio
from anyio.abc import TaskStatus

from gpustream.backoff import Backoff
from gpustream.drivers.crash_isolation import CrashIsolation
from gpustream.drivers.process import GATHER_SECONDS, Crashed, DriverProcess
from gpustream.drivers.protocol import DriverEvent, Tags
from gpustream.drivers.schedule import PollRequest, Schedule
from gpustream.drivers.wire import Missed, Reading, ReadTimes, down_reading
from gpustream.errors import DriverUnavailable, describe
from gpustream.wakeup import Signal

logger = logging.getLogger(__name__)

# Without persistence mode, each GPU takes seconds to attach.
OPEN_SECONDS = 60.0
SILENCE_SECONDS = 5.0
# After a release, the driver has this long to open before its GPUs are reported as down.
RESUME_SECONDS = 20.0
SECOND_PROCESS_BACKOFF = Backoff(15.0, 600.0)
_REOPEN_BACKOFF = Backoff(0.25, 10.0)
# A child that has run for this long counts as working, so the pause starts afresh.
_SETTLED_SECONDS = 60.0
_MOST_STUCK_PROCESSES = 2


class SupervisorListener(Protocol):
    """A supervisor passes everything that its driver reports to this listener."""

    def on_opened(
        self, found: list[Tags], unattached: list[int], versions: str, others: dict[str, str]
    ) -> None:
        """Take the list of GPUs. This is called for each new child, and when a GPU attaches late.

        `unattached` holds the positions of the GPUs that cannot be read yet, and `others` is the
        result of `Driver.other_fields`.
        """

    def on_readings(self, readings: list[Reading]) -> None:
        """Take the results of one or more polls."""

    def on_missed(self, missed: list[Missed]) -> None:
        """Count polls that were due, but were not made."""

    def on_read_times(self, times: ReadTimes) -> None:
        """Take the time that has been spent reading each field since the last call."""

    def on_event(self, event: DriverEvent) -> None:
        """Take a fault that the vendor's library has reported."""

    def on_crash(self, how: str) -> None:
        """Note that the child has crashed. `how` names its signal or its exit status."""


class _Opened(NamedTuple):
    """This is a child that has opened its driver, with the contents of its `opened` message."""

    process: DriverProcess
    found: list[Tags]
    unattached: list[int]
    versions: str
    other_fields: dict[str, str]


class Supervisor:
    """A supervisor runs the driver of one name, in one child process after another."""

    def __init__(self, name: str, options: Mapping[str, Any], listener: SupervisorListener) -> None:
        self.is_open = self.is_released = False
        self.lacks_gpus = False
        """The runtime sets this while the driver lists fewer GPUs than expected. Only a new process
        would see the missing ones."""
        self._name = name
        self.options = dict(options)
        self._listener = listener
        self._has_opened = False
        self._requests: list[PollRequest] = []
        self._listened: tuple[int, ...] = ()
        self._gathers = False
        self._replanned = anyio.Event()
        self._processes: list[DriverProcess] = []
        self._current: DriverProcess | None = None
        self._crashes = CrashIsolation()
        self._down: set[int] = set()
        """These are the GPUs that the child cannot read, or no longer lists."""
        self._expected_count = 0
        self._staleness = anyio.Event()
        self._failures = 0
        self._logged_reason = ""
        self._until_released, self._lifetime = anyio.CancelScope(), anyio.CancelScope()
        self._release_changed = Signal()

    def plan(self, requests: list[PollRequest], listened: tuple[int, ...], gathers: bool) -> None:
        """Replace the polls that the child makes, and the GPUs whose events it listens to.

        If `gathers` is true and some poll is frequent, readings may wait in the pipe for
        `GATHER_SECONDS`, so that the agent wakes less often.
        """
        self._requests, self._listened = requests, listened
        has_frequent_polls = any(
            2 * request.interval_ns <= GATHER_SECONDS * 1e9 for request in requests
        )
        self._gathers = gathers and has_frequent_polls
        self._replanned.set()

    def catch_up(self) -> None:
        """Pass to the listener, now, any readings that are still waiting in the pipe."""
        if self._current:
            self._current.catch_up()

    def pids(self) -> list[int]:
        """Return the ids of the running children, including any that could not be killed."""
        self._processes = [process for process in self._processes if process.running]
        return [process.pid for process in self._processes]

    def set_released(self, is_released: bool) -> None:
        """Release the GPUs, or take them back. While they are released, no child runs."""
        self.is_released = is_released
        if is_released:
            self.catch_up()
            self._until_released.cancel()
        self._release_changed.notify()

    def close(self) -> None:
        """Make `run` stop its children and return."""
        self._lifetime.cancel()

    async def run(self, *, task_status: TaskStatus[None]) -> None:
        """Open the driver, and keep it open until `close` is called.

        The task counts as started once the driver is open. If the first open fails, this raises
        DriverUnavailable.
        """
        opened: _Opened | None = await self._open_first()
        with self._lifetime:
            assert opened
            self._adopt(opened)
            task_status.started()
            while True:
                try:
                    with self._until_released:
                        await self._keep_running(opened.process if opened else await self._resume())
                finally:
                    # There may be a second child, which was about to take over.
                    for process in list(self._processes):
                        await process.stop()
                while self.is_released:
                    await self._release_changed.wait()
                opened = None
                self._until_released = anyio.CancelScope()

    async def _open_first(self) -> _Opened:
        """Open the driver for the first time, allowing for two crashes."""
        # The first crash shows that some GPU may be at fault, and the second shows which.
        for _ in range(2):
            with contextlib.suppress(Crashed):
                return await self._open()
        return await self._open()

    async def _resume(self) -> DriverProcess:
        """Open the driver after a release. The GPUs count as down only if that fails or is slow."""
        self._failures = 0
        opened, why = None, "the driver has not opened yet"

        async def report_down_if_slow() -> None:
            await anyio.sleep(RESUME_SECONDS)
            await self._report_down(why)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(report_down_if_slow)
            try:
                opened = await self._open()
            except DriverUnavailable as error:
                why = str(error)
            tasks.cancel_scope.cancel()
        return self._adopt(opened) if opened else await self._reopen(why)

    async def _keep_running(self, process: DriverProcess) -> None:
        """Relay the messages of this child, and then those of each child that replaces it."""
        while True:
            successors: list[_Opened] = []
            started = time.monotonic()
            self.is_open, self._current = True, process
            try:
                why = await self._relay(process, successors)
            finally:
                self.is_open, self._current = False, None
                await process.stop()
            if time.monotonic() - started > _SETTLED_SECONDS:
                self._failures, self._logged_reason = 0, ""
            process = self._adopt(successors[0]) if successors else await self._reopen(why)

    async def _open(self, **more: object) -> _Opened:
        """Start a child with `more` added to its options, and wait until its driver is open."""
        try:
            self._processes.append(process := DriverProcess())
        except OSError as error:
            raise DriverUnavailable(f"no process could be started: {describe(error)}") from None
        options = self.options | {"restarted": self._has_opened} | self._crashes.options() | more
        opened: list[_Opened] = []

        def take(message: Any) -> bool:
            if message[0] == "call":
                self._crashes.note_call(*message[1:])
            else:
                opened.append(_Opened(process, *message[1:]))
            return bool(opened)

        try:
            await process.send((self._name, options))
            await process.relay(take, OPEN_SECONDS)
        except BaseException as error:
            if isinstance(error, Crashed):
                self._crashes.note_crash()
            await process.stop()
            raise
        self._has_opened = True
        return opened[0]

    def _adopt(self, opened: _Opened) -> DriverProcess:
        """Make this child the current one, and tell the listener which GPUs it has found."""
        self._down, self._expected_count = set(), len(opened.found)
        self._staleness = anyio.Event()
        self._listener.on_opened(*opened[1:])
        return opened.process

    async def _reopen(self, why: str) -> DriverProcess:
        """Keep starting children until one opens, and report the GPUs as down in the meantime."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._report_down, why)
            opened = None
            while not opened:
                if why != self._logged_reason:
                    self._logged_reason = why
                    logger.warning("%s: %s; opening the driver again", self._name, why)
                self._failures += 1
                await anyio.sleep(_REOPEN_BACKOFF.pause(self._failures))
                try:
                    if len(self.pids()) >= _MOST_STUCK_PROCESSES:
                        raise DriverUnavailable(
                            "earlier driver processes are stuck and cannot be killed"
                        )
                    opened = await self._open()
                except DriverUnavailable as error:
                    why = str(error)
            tasks.cancel_scope.cancel()
        assert opened
        return self._adopt(opened)

    async def _relay(self, process: DriverProcess, successors: list[_Opened]) -> str:
        """Pass messages both ways until the child fails, and return the reason.

        This also returns when another child is ready to take over. That child is added to
        `successors`.
        """
        why = ""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._send_plans, process)
            tasks.start_soon(self._replace_if_gpus_are_lost, successors, tasks.cancel_scope)
            tasks.start_soon(self._replace_if_stale, successors, tasks.cancel_scope)
            try:
                await process.relay(self._dispatch, SILENCE_SECONDS)
            except DriverUnavailable as ended:
                why = str(ended)
                if isinstance(ended, Crashed):
                    self._crashes.note_crash()
                    self._listener.on_crash(why)
                tasks.cancel_scope.cancel()
        return why

    def _dispatch(self, message: Any) -> None:
        """Act on one message from the current child."""
        kind, *content = message
        if kind == "opened":
            self._listener.on_opened(*content)
        elif kind == "event":
            self._listener.on_event(DriverEvent(*content))
        elif kind == "call":
            self._crashes.note_call(*content)
        elif kind == "times":
            self._listener.on_read_times(content[0])
        elif kind == "missed":
            self._listener.on_missed(list(map(Missed._make, content[0])))
        elif kind == "stale":
            self._staleness.set()
        elif kind == "lost":
            self._down, self._expected_count = set(content[0]), content[1]
        elif content[0]:
            self._listener.on_readings(list(map(Reading._make, content[0])))

    async def _replace_if_gpus_are_lost(
        self, successors: list[_Opened], relay: anyio.CancelScope
    ) -> None:
        """While GPUs are lost or missing, now and then check whether a new child can read more.

        A GPU that has been reset may answer only a new process. The old child keeps polling.
        """
        backoff, attempts = SECOND_PROCESS_BACKOFF, 0
        while True:
            was_lacking = self._down or self.lacks_gpus
            await anyio.sleep(backoff.pause(attempts + 1) if was_lacking else backoff.first / 3)
            if not was_lacking or not (self._down or self.lacks_gpus):
                attempts = 0
                continue
            attempts += 1
            with contextlib.suppress(DriverUnavailable):
                if len(self.pids()) == 1:
                    opened = await self._open(verify=True)
                    if len(opened.found) - len(opened.unattached) > self._expected_count - len(
                        self._down
                    ):
                        successors.append(opened)
                        relay.cancel()
                        return
                    await opened.process.stop()

    async def _replace_if_stale(self, successors: list[_Opened], relay: anyio.CancelScope) -> None:
        """Open a new child once the current one has said that it is stale.

        The old child polls until the new one is open, so no GPU seems to be down in between.
        """
        await self._staleness.wait()
        while True:
            with contextlib.suppress(DriverUnavailable):
                if len(self.pids()) == 1:
                    successors.append(await self._open())
                    relay.cancel()
                    return
            await anyio.sleep(_REOPEN_BACKOFF.longest)

    async def _send_plans(self, process: DriverProcess) -> None:
        """Send the plan to the child, now and whenever it changes."""
        while True:
            self._replanned = replanned = anyio.Event()
            process.let_gather(self._gathers)
            await process.send((list(map(tuple, self._requests)), self._listened))
            await replanned.wait()

    async def _report_down(self, why: str) -> None:
        """Report `up: 0` at each watch's interval, so that an outage does not look like silence."""
        schedule = Schedule()
        while True:
            self._replanned = anyio.Event()
            schedule.replace(self._requests)
            if due := schedule.take(time.monotonic_ns()):
                self._listener.on_readings([down_reading(gpu, due[gpu], why) for gpu in due])
            with anyio.move_on_after(schedule.delay(time.monotonic_ns())):
                await self._replanned.wait()
