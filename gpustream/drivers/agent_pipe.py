"""Holds the driver process's end of its pipes to the agent.

Every message is written at once, so that none is lost if this process is killed. While polls are
frequent, the agent reads the messages only a few times a second. A byte on a second pipe, the
wake-up pipe, makes it read them now.
"""

import contextlib
import os
import select
import threading
import time
from collections import deque
from typing import Any

from gpustream.drivers.wire import Unframer, frame


class AgentPipe:
    """This sends messages to the agent from any thread, and receives the agent's on stdin."""

    def __init__(self, wakeup: int) -> None:
        # A vendor's library may print, which would corrupt the messages. So they use a copy of
        # stdout, and stdout itself is redirected to stderr.
        self._output, self._wakeup = os.dup(1), wakeup
        os.dup2(2, 1)
        os.set_inheritable(wakeup, False)
        os.set_blocking(wakeup, False)
        os.set_blocking(self._output, False)
        self._lock = threading.Lock()
        self._unframer = Unframer()
        self._decoded: deque[Any] = deque()
        self.last_sent = time.monotonic()

    def send(self, *message: object) -> None:
        """Send a message that the agent must see now."""
        self.send_quietly(frame(message))
        self.wake_agent()

    def send_quietly(self, data: bytes) -> None:
        """Send framed messages that can wait until the agent next reads."""
        with self._lock:
            while data:
                try:
                    data = data[os.write(self._output, data) :]
                except BlockingIOError:
                    self.wake_agent()
                    select.select([], [self._output], [])
                except BrokenPipeError:
                    os._exit(0)
            self.last_sent = time.monotonic()

    def wake_agent(self) -> None:
        """Make the agent read its messages now."""
        # If the wake-up pipe is full, a wake-up is already pending. If it is closed, the agent has
        # gone.
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            os.write(self._wakeup, b"\0")

    def receive(self, timeout: float | None) -> Any:
        """Return the agent's next message, or None after `timeout` seconds.

        This raises EOFError once the agent has closed the pipe.
        """
        while not self._decoded and select.select([0], [], [], timeout)[0]:
            if not (data := os.read(0, 65536)):
                raise EOFError
            self._decoded.extend(self._unframer.feed(data))
        return self._decoded.popleft() if self._decoded else None
