"""Waits for a driver's events, and passes them on.

No vendor offers a file descriptor to poll, so the wait takes a thread of its own.
"""

import threading
import time
from collections.abc import Callable, Iterable

from gpustream.drivers.protocol import Driver, DriverEvent, Status

_WAIT_SECONDS = 0.45
_RETRY_SECONDS = 60.0
# After this many failed waits in a row, events are reported as failing and every GPU is subscribed
# to afresh. That is repeated after each further `_FAILURES_BETWEEN_RESETS`.
_FAILURES_BEFORE_RESET = 5
_FAILURES_BETWEEN_RESETS = 130


class EventListener:
    """This subscribes to GPUs' events, and calls `send` for each event from its own thread."""

    def __init__(self, driver: Driver, send: Callable[[DriverEvent], None]) -> None:
        self._driver, self._send = driver, send
        self._refusals: dict[int, Status | None] = {}
        """This maps each requested GPU to the reason why its subscription was refused, or to
        None."""
        self._subscribing: set[int] = set()
        self._reported: dict[int, str] = {}
        self._failures = 0
        self._subscribed = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._relay, daemon=True)

    def listen_to(self, gpus: Iterable[int]) -> None:
        """Start subscribing to those of these GPUs that have not been asked for before."""
        for gpu in set(gpus) - self._refusals.keys():
            if not self._refusals:
                self._thread.start()
            self._refusals[gpu] = None
            self._start_subscribing(gpu)

    def status_changes(self) -> dict[int, str]:
        """Return "ok" or a `Status` value for each GPU whose events have started or stopped
        working.
        """
        failure = Status.FAILED if self._failures >= _FAILURES_BEFORE_RESET else None
        statuses = ((gpu, refusal or failure) for gpu, refusal in self._refusals.items())
        before = self._reported
        self._reported = {gpu: status.value if status else "ok" for gpu, status in statuses}
        return {gpu: status for gpu, status in self._reported.items() if status != before.get(gpu)}

    def stop(self) -> bool:
        """Stop waiting. Return whether the wait has ended, so that the library may be shut down."""
        self._stopping = True
        self._subscribed.set()
        if self._refusals:
            self._thread.join(_WAIT_SECONDS + 0.05)
        return not self._thread.is_alive()

    def _start_subscribing(self, gpu: int) -> None:
        # Subscribing can hang like any other call, so it gets a thread of its own.
        if gpu not in self._subscribing:
            self._subscribing.add(gpu)
            threading.Thread(target=self._subscribe, args=(gpu,), daemon=True).start()

    def _subscribe(self, gpu: int) -> None:
        """Subscribe to one GPU's events, and retry each minute for as long as that is refused."""
        while refusal := self._driver.listen(gpu):
            self._refusals[gpu] = refusal
            time.sleep(_RETRY_SECONDS)
        self._refusals[gpu] = None
        self._subscribing.remove(gpu)
        self._subscribed.set()

    def _relay(self) -> None:
        """Wait for events and send them, until the listener is stopped."""
        while self._subscribed.wait() and not self._stopping:
            started = time.monotonic()
            events = []
            try:
                events = self._driver.wait_events(_WAIT_SECONDS)
                self._failures = 0
            except Exception:
                self._note_failure()
            for event in events:
                self._send(event)
            # A wait that returns early with nothing must not turn this into a busy loop.
            if not events and time.monotonic() - started < _WAIT_SECONDS / 2:
                time.sleep(_WAIT_SECONDS / 2)

    def _note_failure(self) -> None:
        """Count a failed wait. If the waits keep failing, subscribe to every GPU afresh."""
        self._failures += 1
        if self._failures % _FAILURES_BETWEEN_RESETS == _FAILURES_BEFORE_RESET:
            self._subscribed.clear()
            self._driver.forget_events()
            for gpu in list(self._refusals):
                self._start_subscribing(gpu)
