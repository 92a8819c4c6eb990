"""Starts and stops one driver process, and holds the agent's end of the pipes to it."""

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

from gpustream.drivers.wire import Unframer, frame, merge_readings
from gpustream.errors import DriverAbsent, DriverUnavailable

# The pipe holds about 2,000 readings of the default fields, in case the agent is held up.
_PIPE_BYTES = 1 << 20
_READ_BYTES = 64 << 10
# Once its input has been closed, the child has this long to exit before it is killed.
GRACE_SECONDS = 0.6
GATHER_SECONDS = 0.3
"""Frequent polls may wait this long in the pipe, since waking the agent costs more than a poll."""


class Crashed(DriverUnavailable):
    """The driver process has ended without giving a reason."""


class DriverProcess:
    """This is one child process, with pipes for plans, for messages and for waking the agent.

    anyio's Process is not used, because it waits for its child to exit, and a child that is stuck
    in the kernel never does.
    """

    def __init__(self) -> None:
        child_input, self._input = os.pipe()
        self._output, child_output = os.pipe()
        self._wakeup, child_wakeup = os.pipe()
        arguments = str(os.getpid()), str(child_wakeup)
        try:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "gpustream.drivers.child", *arguments],
                stdin=child_input,
                stdout=child_output,
                pass_fds=[child_wakeup],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(_import_path())},
                start_new_session=True,
            )
        except OSError:
            os.close(self._input)
            os.close(self._output)
            os.close(self._wakeup)
            raise
        finally:
            os.close(child_input)
            os.close(child_output)
            os.close(child_wakeup)
        os.set_blocking(self._input, False)
        os.set_blocking(self._output, False)
        os.set_blocking(self._wakeup, False)
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(self._output, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._unframer = Unframer()
        self._decoded: deque[Any] = deque()
        self._heard_at = 0.0
        self._stopped = self._gathers = False
        self._read_pipe: Callable[[], None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def pid(self) -> int:
        """This is the child's process id."""
        return self._popen.pid

    @property
    def running(self) -> bool:
        """This is true until the child has exited."""
        return self._popen.poll() is None

    async def send(self, message: object) -> None:
        """Write one message to the child."""
        data = frame(message)
        # If the child has exited, `relay` reports it.
        with contextlib.suppress(BrokenPipeError):
            while data:
                await anyio.wait_writable(self._input)
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(self._input, data) :]

    async def relay(self, take: Callable[[Any], bool | None], timeout: float) -> None:
        """Pass each message from the child to `take`, until `take` returns True.

        This raises DriverUnavailable if the child exits, reports a failure, or is silent for
        `timeout` seconds. `take` is called straight from the event loop, because waking a task for
        each poll costs far more.
        """
        loop, ended = asyncio.get_running_loop(), anyio.Event()
        failures: list[Exception] = []

        def read_pipe() -> None:
            try:
                if not ended.is_set() and self._pass_on(take):
                    ended.set()
            except Exception as error:
                failures.append(error)
                ended.set()

        self._heard_at = loop.time()
        self._read_pipe = read_pipe
        loop.add_reader(self._wakeup, self._on_wakeup)
        self._start_listening()
        try:
            read_pipe()
            while not ended.is_set():
                # The timeout is waited for in two halves. If both processes are frozen for a while,
                # however long, that uses up only one half, and is not mistaken for a hang.
                heard_at = since = self._heard_at
                for _ in range(2):
                    with anyio.CancelScope(deadline=since + timeout / 2):
                        await ended.wait()
                    read_pipe()
                    if ended.is_set() or self._heard_at != heard_at:
                        break
                    since = loop.time()
                else:
                    raise DriverUnavailable(f"no answer for {timeout:g} s")
        finally:
            read_pipe()  # If this was cancelled, polls may have gathered in the pipe.
            self._read_pipe = None
            self._stop_listening()
            loop.remove_reader(self._wakeup)
        for error in failures:
            raise Crashed(await self._how_it_ended()) if type(error) is EOFError else error

    def let_gather(self, gathers: bool) -> None:
        """Choose whether messages may wait in the pipe for `GATHER_SECONDS`.

        The child can still have them read at once, by writing to the wake-up pipe.
        """
        had_gathered, self._gathers = self._gathers, gathers
        if self._read_pipe and gathers != had_gathered:
            self._stop_listening()
            self._start_listening()

    def catch_up(self) -> None:
        """Pass on the messages that are waiting in the pipe, if `relay` is running."""
        if self._read_pipe:
            self._read_pipe()

    def _start_listening(self) -> None:
        """Arrange to read the pipe: on a timer if messages may gather, or else as they arrive."""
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
        """Read the messages that have gathered in the pipe, and set the timer again."""
        self._start_listening()
        self.catch_up()

    def _on_wakeup(self) -> None:
        """Empty the wake-up pipe, and read the child's messages now."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._wakeup, _READ_BYTES)
        self.catch_up()

    def _pass_on(self, take: Callable[[Any], bool | None]) -> bool:
        """Pass every message in the pipe to `take`. Return whether `take` asked to stop."""
        if self._decoded and self._pass_on_decoded(take):
            return True
        for _ in range(_PIPE_BYTES // _READ_BYTES):
            try:
                data = os.read(self._output, _READ_BYTES)
            except BlockingIOError:
                break
            if not data:
                raise EOFError
            self._heard_at = time.monotonic()
            self._decoded.extend(merge_readings(self._unframer.feed(data)))
            if self._pass_on_decoded(take):
                return True
            if len(data) < _READ_BYTES:
                break
        return False

    def _pass_on_decoded(self, take: Callable[[Any], bool | None]) -> bool:
        """Pass the decoded messages to `take`. Return whether `take` asked to stop."""
        while self._decoded:
            message = self._decoded.popleft()
            if message[0] in ("failed", "absent"):
                raise (DriverAbsent if message[0] == "absent" else DriverUnavailable)(message[1])
            if take(message):
                return True
        return False

    async def stop(self) -> None:
        """End the child within about a second. A child that is stuck in the kernel survives."""
        if self._stopped:
            return
        self._stopped = True
        os.close(self._input)
        with anyio.CancelScope(shield=True):
            if not await self._exits_within(GRACE_SECONDS):
                self._popen.kill()
                await self._exits_within(0.4)
        os.close(self._output)
        os.close(self._wakeup)

    async def _exits_within(self, seconds: float) -> bool:
        with anyio.move_on_after(seconds):
            while self.running:  # noqa: ASYNC110 - there is no portable exit event to await
                await anyio.sleep(0.005)
        return not self.running

    async def _how_it_ended(self) -> str:
        """Return a sentence that names the signal or the exit status that ended the child."""
        await self._exits_within(0.5)
        code = self._popen.returncode
        if code is not None and code < 0:
            return f"the driver process was killed ({signal.strsignal(-code)})"
        return f"the driver process exited with status {code}"


def _import_path() -> list[str]:
    """Return the agent's import path, so that the child finds the same packages."""
    return [entry or os.getcwd() for entry in sys.path]  # noqa: PTH109
