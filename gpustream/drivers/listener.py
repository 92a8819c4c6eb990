"""Waits for a driver's events. No vendor gives a descriptor to poll, so that takes a thread."""

import threading
import time
from collections.abc import Callable, Iterable

from gpustream.drivers.protocol import Driver, DriverEvent, Status

_WAIT_SECONDS = 0.25
_RETRY_SECONDS = 60.0


class Listener:
    def __init__(self, driver: Driver, send: Callable[[DriverEvent], None]) -> None:
        self._driver, self._send = driver, send
        self._asked: set[int] = set()
        self._news: dict[int, str] = {}
        self._armed = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._relay, daemon=True)

    def listen_to(self, gpus: Iterable[int]) -> None:
        for gpu in set(gpus) - self._asked:
            if not self._asked:
                self._thread.start()
            self._asked.add(gpu)
            # Each on a thread of its own, since this can hang like any other call.
            threading.Thread(target=self._arm, args=(gpu,), daemon=True).start()

    def news(self) -> dict[int, str]:
        """The GPUs that have refused since the last call, each with its Status's value."""
        return {gpu: self._news.pop(gpu) for gpu in sorted(self._news.copy())}

    def stop(self) -> bool:
        """Whether the wait has returned, so that the library may be shut down."""
        self._stopping = True
        self._armed.set()
        if self._asked:
            self._thread.join(_WAIT_SECONDS + 0.05)
        return not self._thread.is_alive()

    def _arm(self, gpu: int) -> None:
        while status := self._driver.listen(gpu):
            self._news[gpu] = status.value
            if status is Status.DENIED:
                return
            time.sleep(_RETRY_SECONDS)
        self._armed.set()

    def _relay(self) -> None:
        self._armed.wait()
        while not self._stopping:
            started = time.monotonic()
            events = self._driver.wait_events(_WAIT_SECONDS)
            for event in events:
                self._send(event)
            # With a GPU lost, the wait can fail at once, every time.
            if not events and time.monotonic() - started < _WAIT_SECONDS / 2:
                time.sleep(_WAIT_SECONDS / 2)
