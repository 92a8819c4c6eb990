"""The driver process's end of its pipes to the agent."""

import os
import select
import threading
import time
from collections import deque
from typing import Any

from gpustream.drivers.wire import GATHER_SECONDS, Reading, Unframer, frame

# A poll that is due right at the end of the span still joins it.
_JITTER_SECONDS = 0.02


class Uplink:
    def __init__(self) -> None:
        # A vendor library that prints must not corrupt the messages.
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._lock = threading.Lock()
        self._unframer = Unframer()
        self._inbox: deque[Any] = deque()
        self._gathered: list[tuple[Any, ...]] = []
        self.last_sent = time.monotonic()

    def send(self, *message: object) -> None:
        self.send_all(message)

    def send_all(self, *messages: object) -> None:
        """After any readings that have gathered."""
        with self._lock:
            if self._gathered:
                messages, self._gathered = (("readings", self._gathered), *messages), []
            try:
                self._output.write(b"".join(map(frame, messages)))
                self._output.flush()
            except BrokenPipeError:
                os._exit(0)
            self.last_sent = time.monotonic()

    def gather(self, readings: list[Reading]) -> None:
        """They go with whatever is sent next."""
        with self._lock:
            self._gathered += map(tuple, readings)

    def can_wait(self, seconds: float) -> bool:
        """Whether the readings that have gathered would still be in time that much later."""
        due = self.last_sent + GATHER_SECONDS + _JITTER_SECONDS
        return not self._gathered or time.monotonic() + seconds < due

    def receive(self, timeout: float | None) -> Any:
        """The next message, or None after the timeout. EOFError when the agent is done."""
        while not self._inbox and select.select([0], [], [], timeout)[0]:
            if not (data := os.read(0, 65536)):
                raise EOFError
            self._inbox.extend(self._unframer.feed(data))
        return self._inbox.popleft() if self._inbox else None
