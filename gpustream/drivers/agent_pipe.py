"""The driver process's end of its pipes to the agent.

Every message is written at once, so that none is lost if this process is killed. While polls are
quick, the agent reads them only a few times a second. A byte on a second pipe, the bell, makes it
read now.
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
    def __init__(self, bell: int) -> None:
        # A vendor library that prints must not corrupt the messages.
        self._output, self._bell = os.dup(1), bell
        os.dup2(2, 1)
        os.set_inheritable(bell, False)
        os.set_blocking(bell, False)
        os.set_blocking(self._output, False)
        self._lock = threading.Lock()
        self._unframer = Unframer()
        self._inbox: deque[Any] = deque()
        self.last_sent = time.monotonic()

    def send(self, *message: object) -> None:
        """Send a message that the agent must see now."""
        self.send_quietly(frame(message))
        self.ring()

    def send_quietly(self, data: bytes) -> None:
        """Send framed messages that can wait until the agent next reads."""
        with self._lock:
            while data:
                try:
                    data = data[os.write(self._output, data) :]
                except BlockingIOError:
                    self.ring()
                    select.select([], [self._output], [])
                except BrokenPipeError:
                    os._exit(0)
            self.last_sent = time.monotonic()

    def ring(self) -> None:
        # If the wake-up pipe is full, a signal is already pending, and if it is closed the agent
        # has gone.
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            os.write(self._bell, b"\0")

    def receive(self, timeout: float | None) -> Any:
        """The next message, or None after the timeout. EOFError when the agent is done."""
        while not self._inbox and select.select([0], [], [], timeout)[0]:
            if not (data := os.read(0, 65536)):
                raise EOFError
            self._inbox.extend(self._unframer.feed(data))
        return self._inbox.popleft() if self._inbox else None
