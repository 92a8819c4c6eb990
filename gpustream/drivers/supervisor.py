"""Keeps one driver running in a child process, and answers for it while it is not."""

import logging
import time
from collections.abc import Mapping
from typing import Any, Protocol

import anyio
from anyio.abc import TaskStatus

from gpustream.drivers.process import DriverProcess
from gpustream.drivers.protocol import DriverEvent, Tags
from gpustream.drivers.schedule import Request, Schedule
from gpustream.drivers.wire import Reading, down
from gpustream.errors import DriverUnavailable, describe

logger = logging.getLogger(__name__)

# Without persistence mode, attaching takes seconds per GPU.
OPEN_SECONDS = 60.0
SILENCE_SECONDS = 5.0
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30.0
_MOST_STUCK_PROCESSES = 2


class Listener(Protocol):
    def on_opened(self, found: list[Tags], unattached: list[int], versions: str) -> None: ...
    def on_readings(self, readings: list[Reading]) -> None: ...
    def on_event(self, event: DriverEvent) -> None: ...


class Supervisor:
    def __init__(self, name: str, options: Mapping[str, Any], listener: Listener) -> None:
        self._name = name
        self._options = dict(options)
        self._listener = listener
        self._has_opened = False
        self._requests: list[Request] = []
        self._listened: tuple[int, ...] = ()
        self._replanned = anyio.Event()
        self._stuck: list[DriverProcess] = []
        self._pause = _FIRST_PAUSE_SECONDS
        self._logged = ""

    def plan(self, requests: list[Request], listened: tuple[int, ...]) -> None:
        self._requests, self._listened = requests, listened
        self._replanned.set()

    async def run(self, *, task_status: TaskStatus[None]) -> None:
        """Started once the driver is open, else DriverUnavailable. Runs until cancelled."""
        process = await self._open()
        try:
            task_status.started()
            while True:
                started = time.monotonic()
                why = await self._relay(process)
                await self._stop(process)
                if time.monotonic() - started > 2 * _LONGEST_PAUSE_SECONDS:
                    self._pause, self._logged = _FIRST_PAUSE_SECONDS, ""
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._report_down, why)
                    process = await self._reopen(why)
                    tasks.cancel_scope.cancel()
        finally:
            await process.stop()

    async def _open(self) -> DriverProcess:
        try:
            process = DriverProcess()
        except OSError as error:
            raise DriverUnavailable(f"no process could be started: {describe(error)}") from None
        try:
            await process.send((self._name, self._options | {"restarted": self._has_opened}))
            _, *opened = await process.receive(OPEN_SECONDS)
            self._listener.on_opened(*opened)
        except BaseException:
            await self._stop(process)
            raise
        self._has_opened = True
        return process

    async def _reopen(self, why: str) -> DriverProcess:
        while True:
            if why != self._logged:
                self._logged = why
                logger.warning("%s: %s; opening the driver again", self._name, why)
            await anyio.sleep(self._pause)
            self._pause = min(self._pause * 2, _LONGEST_PAUSE_SECONDS)
            self._stuck = [process for process in self._stuck if process.running]
            if len(self._stuck) < _MOST_STUCK_PROCESSES:
                try:
                    return await self._open()
                except DriverUnavailable as error:
                    why = str(error)

    async def _stop(self, process: DriverProcess) -> None:
        await process.stop()
        if process.running:
            self._stuck.append(process)

    async def _relay(self, process: DriverProcess) -> str:
        """Pass messages both ways until the process ends, and say why it did."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._send_plans, process)
            try:
                while True:
                    kind, *content = await process.receive(SILENCE_SECONDS)
                    if kind == "opened":
                        self._listener.on_opened(*content)
                    elif kind == "event":
                        self._listener.on_event(DriverEvent(*content))
                    elif content[0]:
                        self._listener.on_readings([Reading(*reading) for reading in content[0]])
            except DriverUnavailable as ended:
                why = str(ended)
                tasks.cancel_scope.cancel()
        return why

    async def _send_plans(self, process: DriverProcess) -> None:
        while True:
            self._replanned = replanned = anyio.Event()
            await process.send(([tuple(request) for request in self._requests], self._listened))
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
