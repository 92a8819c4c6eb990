"""Keeps one driver running in a child process, and answers for it while it is not."""

import contextlib
import logging
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import anyio
from anyio.abc import TaskStatus

from gpustream.drivers.crash_isolation import CrashIsolation
from gpustream.drivers.process import GATHER_SECONDS, Crashed, DriverProcess
from gpustream.drivers.protocol import DriverEvent, Tags
from gpustream.drivers.schedule import PollRequest, Schedule
from gpustream.drivers.wire import Missed, Reading, ReadTimes, down
from gpustream.errors import DriverUnavailable, describe
from gpustream.wakeup import Signal

logger = logging.getLogger(__name__)

# Without persistence mode, attaching takes seconds per GPU.
OPEN_SECONDS = 60.0
SILENCE_SECONDS = 5.0
RESUME_SECONDS = 20.0
SECOND_OPINION_SECONDS = 15.0
_LONGEST_OPINION_SECONDS = 600.0
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 10.0
_SETTLED_SECONDS = 60.0
_MOST_STUCK_PROCESSES = 2


class Listener(Protocol):
    def on_opened(
        self, found: list[Tags], unattached: list[int], versions: str, others: dict[str, str]
    ) -> None: ...
    def on_readings(self, readings: list[Reading]) -> None: ...
    def on_missed(self, missed: list[Missed]) -> None: ...
    def on_read_times(self, times: ReadTimes) -> None: ...
    def on_event(self, event: DriverEvent) -> None: ...
    def on_crash(self, how: str) -> None: ...


class _Opened(NamedTuple):
    process: DriverProcess
    found: list[Tags]
    unattached: list[int]
    versions: str
    other_fields: dict[str, str]


class Supervisor:
    def __init__(self, name: str, options: Mapping[str, Any], listener: Listener) -> None:
        self.is_open = self.is_released = False
        self.lacks_gpus = False
        """The driver should list more GPUs than it does. Only a new process would see them."""
        self._name = name
        self.options = dict(options)
        self._listener = listener
        self._has_opened = False
        self._requests: list[PollRequest] = []
        self._listened: tuple[int, ...] = ()
        self._gathers = False
        self._replanned = anyio.Event()
        self._processes: list[DriverProcess] = []
        self._relayed: DriverProcess | None = None
        self._suspects = CrashIsolation()
        self._down: set[int] = set()
        """Those that the process lists but cannot read, or no longer lists."""
        self._count = 0
        self._staleness = anyio.Event()
        self._pause = _FIRST_PAUSE_SECONDS
        self._logged = ""
        self._holding, self._lifetime = anyio.CancelScope(), anyio.CancelScope()
        self._changed = Signal()

    def plan(self, requests: list[PollRequest], listened: tuple[int, ...], gathers: bool) -> None:
        self._requests, self._listened = requests, listened
        are_quick = any(2 * request.interval_ns <= GATHER_SECONDS * 1e9 for request in requests)
        self._gathers = gathers and are_quick
        self._replanned.set()

    def catch_up(self) -> None:
        """Give the listener, now, the polls that have been made and are still on their way."""
        if self._relayed:
            self._relayed.catch_up()

    def pids(self) -> list[int]:
        """With those that could not be killed."""
        self._processes = [process for process in self._processes if process.running]
        return [process.pid for process in self._processes]

    def set_released(self, is_released: bool) -> None:
        """While released there is no process, and no reading."""
        self.is_released = is_released
        if is_released:
            self.catch_up()
            self._holding.cancel()
        self._changed.notify()

    def close(self) -> None:
        self._lifetime.cancel()

    async def run(self, *, task_status: TaskStatus[None]) -> None:
        """Started once the driver is open, else DriverUnavailable. Runs until closed."""
        opened: _Opened | None = await self._open_first()
        with self._lifetime:
            assert opened
            self._adopt(opened)
            task_status.started()
            while True:
                try:
                    with self._holding:
                        await self._hold(opened.process if opened else await self._resume())
                finally:
                    for process in list(self._processes):  # one that was about to take over
                        await process.stop()
                while self.is_released:
                    await self._changed.wait()
                opened, self._holding = None, anyio.CancelScope()

    async def _open_first(self) -> _Opened:
        # One crash shows that a GPU may be at fault, and a second which.
        for _ in range(2):
            with contextlib.suppress(Crashed):
                return await self._open()
        return await self._open()

    async def _resume(self) -> DriverProcess:
        self._pause, opened, why = _FIRST_PAUSE_SECONDS, None, "the driver has not opened yet"

        async def lose_patience() -> None:
            await anyio.sleep(RESUME_SECONDS)
            await self._report_down(why)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lose_patience)
            try:
                opened = await self._open()
            except DriverUnavailable as error:
                why = str(error)
            tasks.cancel_scope.cancel()
        return self._adopt(opened) if opened else await self._reopen(why)

    async def _hold(self, process: DriverProcess) -> None:
        while True:
            better: list[_Opened] = []
            started, self.is_open, self._relayed = time.monotonic(), True, process
            try:
                why = await self._relay(process, better)
            finally:
                self.is_open, self._relayed = False, None
                await process.stop()
            if time.monotonic() - started > _SETTLED_SECONDS:
                self._pause, self._logged = _FIRST_PAUSE_SECONDS, ""
            process = self._adopt(better[0]) if better else await self._reopen(why)

    async def _open(self, **more: object) -> _Opened:
        try:
            self._processes.append(process := DriverProcess())
        except OSError as error:
            raise DriverUnavailable(f"no process could be started: {describe(error)}") from None
        options = self.options | {"restarted": self._has_opened} | self._suspects.options() | more
        opened: list[_Opened] = []

        def take(message: Any) -> bool:
            if message[0] == "call":
                self._suspects.note_call(*message[1:])
            else:
                opened.append(_Opened(process, *message[1:]))
            return bool(opened)

        try:
            await process.send((self._name, options))
            await process.relay(take, OPEN_SECONDS)
        except BaseException as error:
            if isinstance(error, Crashed):
                self._suspects.note_crash()
            await process.stop()
            raise
        self._has_opened = True
        return opened[0]

    def _adopt(self, opened: _Opened) -> DriverProcess:
        self._down, self._count, self._staleness = set(), len(opened.found), anyio.Event()
        self._listener.on_opened(*opened[1:])
        return opened.process

    async def _reopen(self, why: str) -> DriverProcess:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._report_down, why)
            opened = None
            while not opened:
                if why != self._logged:
                    self._logged = why
                    logger.warning("%s: %s; opening the driver again", self._name, why)
                await anyio.sleep(self._pause)
                self._pause = min(self._pause * 2, _LONGEST_PAUSE_SECONDS)
                try:
                    if len(self.pids()) >= _MOST_STUCK_PROCESSES:
                        raise DriverUnavailable("waiting for processes that cannot be killed")
                    opened = await self._open()
                except DriverUnavailable as error:
                    why = str(error)
            tasks.cancel_scope.cancel()
        assert opened
        return self._adopt(opened)

    async def _relay(self, process: DriverProcess, better: list[_Opened]) -> str:
        """Passes messages both ways until the process ends, and says why; or `better` has one."""
        why = ""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._send_plans, process)
            tasks.start_soon(self._seek_second_opinion, better, tasks.cancel_scope)
            tasks.start_soon(self._replace_if_stale, better, tasks.cancel_scope)
            try:
                await process.relay(self._dispatch, SILENCE_SECONDS)
            except DriverUnavailable as ended:
                why = str(ended)
                if isinstance(ended, Crashed):
                    self._suspects.note_crash()
                    self._listener.on_crash(why)
                tasks.cancel_scope.cancel()
        return why

    def _dispatch(self, message: Any) -> None:
        kind, *content = message
        if kind == "opened":
            self._listener.on_opened(*content)
        elif kind == "event":
            self._listener.on_event(DriverEvent(*content))
        elif kind == "call":
            self._suspects.note_call(*content)
        elif kind == "times":
            self._listener.on_read_times(content[0])
        elif kind == "missed":
            self._listener.on_missed(list(map(Missed._make, content[0])))
        elif kind == "stale":
            self._staleness.set()
        elif kind == "lost":
            self._down, self._count = set(content[0]), content[1]
        elif content[0]:
            self._listener.on_readings(list(map(Reading._make, content[0])))

    async def _seek_second_opinion(self, better: list[_Opened], relay: anyio.CancelScope) -> None:
        """A GPU that has been reset may answer only a new process. The old one polls meanwhile."""
        pause = SECOND_OPINION_SECONDS
        while True:
            lost = self._down or self.lacks_gpus
            await anyio.sleep(pause if lost else SECOND_OPINION_SECONDS / 3)
            if not lost or not (self._down or self.lacks_gpus):
                pause = SECOND_OPINION_SECONDS
                continue
            pause = min(2 * pause, _LONGEST_OPINION_SECONDS)
            with contextlib.suppress(DriverUnavailable):
                if len(self.pids()) == 1:
                    opened = await self._open(verify=True)
                    if len(opened.found) - len(opened.unattached) > self._count - len(self._down):
                        better.append(opened)
                        relay.cancel()
                        return
                    await opened.process.stop()

    async def _replace_if_stale(self, better: list[_Opened], relay: anyio.CancelScope) -> None:
        """The old process polls until the new one is open, so no GPU seems down meanwhile."""
        await self._staleness.wait()
        while True:
            with contextlib.suppress(DriverUnavailable):
                if len(self.pids()) == 1:
                    better.append(await self._open())
                    relay.cancel()
                    return
            await anyio.sleep(_LONGEST_PAUSE_SECONDS)

    async def _send_plans(self, process: DriverProcess) -> None:
        while True:
            self._replanned = replanned = anyio.Event()
            process.let_gather(self._gathers)
            await process.send((list(map(tuple, self._requests)), self._listened))
            await replanned.wait()

    async def _report_down(self, why: str) -> None:
        """Keep each watch's pace with `up: 0`, so that being blind never looks like silence."""
        schedule = Schedule()
        while True:
            self._replanned = anyio.Event()
            schedule.replace(self._requests)
            if due := schedule.take(time.monotonic_ns()):
                self._listener.on_readings([down(gpu, due[gpu], why) for gpu in due])
            with anyio.move_on_after(schedule.delay(time.monotonic_ns())):
                await self._replanned.wait()
