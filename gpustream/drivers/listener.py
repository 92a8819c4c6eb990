"""Waits for a driver's events. No vendor gives a descriptor to poll, so that takes a thread."""

import threading
import time
from collections.abc import Callable, Iterable

from gpustream.drivers.protocol import Driver, DriverEvent, Status

_WAIT_SECONDS = 0.45
_RETRY_SECONDS = 60.0
# Failures in a row before the GPUs are reported deaf and listened to afresh, and between tries.
_FIRST_PATIENCE, _LATER_PATIENCE = 5, 130


class Listener:
    def __init__(self, driver: Driver, send: Callable[[DriverEvent], None]) -> None:
        self._driver, self._send = driver, send
        self._refusals: dict[int, Status | None] = {}
        """Of each GPU that has been asked for."""
        self._arming: set[int] = set()
        self._told: dict[int, str] = {}
        self._failures = 0
        self._armed = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._relay, daemon=True)

    def listen_to(self, gpus: Iterable[int]) -> None:
        for gpu in set(gpus) - self._refusals.keys():
            if not self._refusals:
                self._thread.start()
            self._refusals[gpu] = None
            self._start_arming(gpu)

    def news(self) -> dict[int, str]:
        """The GPUs whose events have stopped or started to work: "ok", or a Status's value."""
        failure = Status.FAILED if self._failures >= _FIRST_PATIENCE else None
        statuses = ((gpu, refusal or failure) for gpu, refusal in self._refusals.items())
        told, self._told = self._told, {gpu: s.value if s else "ok" for gpu, s in statuses}
        return {gpu: status for gpu, status in self._told.items() if status != told.get(gpu)}

    def stop(self) -> bool:
        """Whether the wait has returned, so that the library may be shut down."""
        self._stopping = True
        self._armed.set()
        if self._refusals:
            self._thread.join(_WAIT_SECONDS + 0.05)
        return not self._thread.is_alive()

    def _start_arming(self, gpu: int) -> None:
        # On a thread of its own, since this can hang like any other call.
        if gpu not in self._arming:
            self._arming.add(gpu)
            threading.Thread(target=self._arm, args=(gpu,), daemon=True).start()

    def _arm(self, gpu: int) -> None:
        while refusal := self._driver.listen(gpu):
            self._refusals[gpu] = refusal
            time.sleep(_RETRY_SECONDS)
        self._refusals[gpu] = None
        self._arming.remove(gpu)
        self._armed.set()

    def _relay(self) -> None:
        while self._armed.wait() and not self._stopping:
            started, events = time.monotonic(), []
            try:
                events = self._driver.wait_events(_WAIT_SECONDS)
                self._failures = 0
            except Exception:
                self._note_failure()
            for event in events:
                self._send(event)
            if not events and time.monotonic() - started < _WAIT_SECONDS / 2:
                time.sleep(_WAIT_SECONDS / 2)

    def _note_failure(self) -> None:
        self._failures += 1
        if self._failures % _LATER_PATIENCE == _FIRST_PATIENCE:
            self._armed.clear()
            self._driver.forget_events()
            for gpu in list(self._refusals):
                self._start_arming(gpu)
