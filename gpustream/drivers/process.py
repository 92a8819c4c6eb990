"""The agent's end of one driver process."""

import asyncio
import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import anyio

from gpustream.drivers.wire import Unframer, frame
from gpustream.errors import DriverAbsent, DriverUnavailable

# Room for about 2,000 readings of the default fields, should the agent be held up.
_PIPE_BYTES = 1 << 20
GRACE_SECONDS = 0.6


class Crashed(DriverUnavailable):
    """The process ended without saying why."""


class DriverProcess:
    """Not anyio's Process, which waits for an exit that a call stuck in the kernel never makes."""

    def __init__(self) -> None:
        child_input, self._input = os.pipe()
        self._output, child_output = os.pipe()
        try:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "gpustream.drivers.child", str(os.getpid())],
                stdin=child_input,
                stdout=child_output,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(_import_path())},
                start_new_session=True,
            )
        except OSError:
            os.close(self._input)
            os.close(self._output)
            raise
        finally:
            os.close(child_input)
            os.close(child_output)
        os.set_blocking(self._input, False)
        os.set_blocking(self._output, False)
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(self._output, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._unframer = Unframer()
        self._inbox: deque[Any] = deque()
        self._heard_at = 0.0
        self._stopped = False

    @property
    def pid(self) -> int:
        return self._popen.pid

    @property
    def running(self) -> bool:
        return self._popen.poll() is None

    async def send(self, message: object) -> None:
        data = frame(message)
        with contextlib.suppress(BrokenPipeError):  # `relay` reports the exit
            while data:
                await anyio.wait_writable(self._input)
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(self._input, data) :]

    async def relay(self, take: Callable[[Any], bool | None], timeout: float) -> None:
        """Gives `take` each message, until it returns True.

        DriverUnavailable if the process has exited, given up or gone silent. `take` is called
        straight from the event loop, since a task that waits anew for each poll costs far more.
        """
        loop, ended = asyncio.get_running_loop(), anyio.Event()
        failures: list[Exception] = []

        def look() -> None:
            try:
                if not ended.is_set() and self._pass_on(take):
                    ended.set()
            except Exception as error:
                failures.append(error)
                ended.set()

        self._heard_at = loop.time()
        loop.add_reader(self._output, look)
        try:
            look()
            while not ended.is_set():
                # In halves, so that a pause of both processes, however long, uses up only one.
                heard_at = since = self._heard_at
                for _ in range(2):
                    with anyio.CancelScope(deadline=since + timeout / 2):
                        await ended.wait()
                    look()
                    if ended.is_set() or self._heard_at != heard_at:
                        break
                    since = loop.time()
                else:
                    raise DriverUnavailable(f"no answer for {timeout:g} s")
        finally:
            loop.remove_reader(self._output)
        for error in failures:
            raise Crashed(await self._how_it_ended()) if type(error) is EOFError else error

    def _pass_on(self, take: Callable[[Any], bool | None]) -> bool:
        if not self._inbox:
            try:
                data = os.read(self._output, 65536)
            except BlockingIOError:
                return False
            if not data:
                raise EOFError
            self._heard_at = time.monotonic()
            self._inbox.extend(self._unframer.feed(data))
        while self._inbox:
            message = self._inbox.popleft()
            if message[0] in ("failed", "absent"):
                raise (DriverAbsent if message[0] == "absent" else DriverUnavailable)(message[1])
            if take(message):
                return True
        return False

    async def stop(self) -> None:
        """End the process, taking about a second at most. One stuck in the kernel lives on."""
        if self._stopped:
            return
        self._stopped = True
        os.close(self._input)
        with anyio.CancelScope(shield=True):
            if not await self._exits_within(GRACE_SECONDS):
                self._popen.kill()
                await self._exits_within(0.4)
        os.close(self._output)

    async def _exits_within(self, seconds: float) -> bool:
        with anyio.move_on_after(seconds):
            while self.running:  # noqa: ASYNC110 - there is no portable exit event to await
                await anyio.sleep(0.005)
        return not self.running

    async def _how_it_ended(self) -> str:
        await self._exits_within(0.5)
        code = self._popen.returncode
        if code is not None and code < 0:
            return f"the driver process was killed ({signal.strsignal(-code)})"
        return f"the driver process exited with status {code}"


def _import_path() -> list[str]:
    """The agent's own, so that the child finds the same packages however they were installed."""
    return [entry or os.getcwd() for entry in sys.path]  # noqa: PTH109
