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

from gpustream.drivers.wire import Unframer, frame, joined
from gpustream.errors import DriverAbsent, DriverUnavailable

# Room for about 2,000 readings of the default fields, should the agent be held up.
_PIPE_BYTES = 1 << 20
_READ_BYTES = 64 << 10
GRACE_SECONDS = 0.6
GATHER_SECONDS = 0.3
"""Quick polls can wait this long in the pipe, as waking the agent costs more than a poll does."""


class Crashed(DriverUnavailable):
    """The process ended without saying why."""


class DriverProcess:
    """Not anyio's Process, which waits for an exit that a call stuck in the kernel never makes."""

    def __init__(self) -> None:
        child_input, self._input = os.pipe()
        self._output, child_output = os.pipe()
        self._bell, child_bell = os.pipe()
        arguments = str(os.getpid()), str(child_bell)
        try:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "gpustream.drivers.child", *arguments],
                stdin=child_input,
                stdout=child_output,
                pass_fds=[child_bell],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(_import_path())},
                start_new_session=True,
            )
        except OSError:
            os.close(self._input)
            os.close(self._output)
            os.close(self._bell)
            raise
        finally:
            os.close(child_input)
            os.close(child_output)
            os.close(child_bell)
        os.set_blocking(self._input, False)
        os.set_blocking(self._output, False)
        os.set_blocking(self._bell, False)
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(self._output, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._unframer = Unframer()
        self._inbox: deque[Any] = deque()
        self._heard_at = 0.0
        self._stopped = self._gathers = False
        self._look: Callable[[], None] | None = None
        self._timer: asyncio.TimerHandle | None = None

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

        self._heard_at, self._look = loop.time(), look
        loop.add_reader(self._bell, self._answer_bell)
        self._start_listening()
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
            look()  # If this was cancelled, polls may have gathered in the pipe.
            self._look = None
            self._stop_listening()
            loop.remove_reader(self._bell)
        for error in failures:
            raise Crashed(await self._how_it_ended()) if type(error) is EOFError else error

    def let_gather(self, gathers: bool) -> None:
        """Choose whether messages wait in the pipe for GATHER_SECONDS, unless the child signals on
        the wake-up pipe."""
        had_gathered, self._gathers = self._gathers, gathers
        if self._look and gathers != had_gathered:
            self._stop_listening()
            self._start_listening()

    def catch_up(self) -> None:
        """Pass on the messages that are waiting in the pipe, if `relay` is running."""
        if self._look:
            self._look()

    def _start_listening(self) -> None:
        loop = asyncio.get_running_loop()
        if self._gathers:
            self._timer = loop.call_later(GATHER_SECONDS, self._take_gathered)
        else:
            loop.add_reader(self._output, self.catch_up)

    def _stop_listening(self) -> None:
        asyncio.get_running_loop().remove_reader(self._output)
        if self._timer:
            self._timer.cancel()

    def _take_gathered(self) -> None:
        self._start_listening()
        self.catch_up()

    def _answer_bell(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._bell, _READ_BYTES)
        self.catch_up()

    def _pass_on(self, take: Callable[[Any], bool | None]) -> bool:
        """Pass every message in the pipe to `take`. Return whether `take` asked to stop."""
        if self._inbox and self._empty_inbox(take):
            return True
        for _ in range(_PIPE_BYTES // _READ_BYTES):
            try:
                data = os.read(self._output, _READ_BYTES)
            except BlockingIOError:
                break
            if not data:
                raise EOFError
            self._heard_at = time.monotonic()
            self._inbox.extend(joined(self._unframer.feed(data)))
            if self._empty_inbox(take):
                return True
            if len(data) < _READ_BYTES:
                break
        return False

    def _empty_inbox(self, take: Callable[[Any], bool | None]) -> bool:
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
        os.close(self._bell)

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
