"""Attaches each GPU on a thread of its own, so that one that hangs or fails delays no other."""

import threading
import time

from gpustream.backoff import Backoff
from gpustream.drivers.protocol import Driver
from gpustream.drivers.reader import GpuReader
from gpustream.errors import describe

# Without persistence mode each GPU takes seconds to attach, and the driver may do one at a time.
_FIRST_ATTEMPT_SECONDS = 10.0
# Retries are spaced out, because one that fails can hold the driver's lock for seconds and write to
# the kernel log.
_BACKOFF = Backoff(1.0, 60.0)
_NO_ANSWER = "it has not answered since it was opened"


class GpuOpener:
    """This attaches every GPU, and keeps retrying in the background those that fail.

    The constructor waits until each GPU has been tried once, or until no attempt has ended for
    `_FIRST_ATTEMPT_SECONDS`.
    """

    def __init__(self, driver: Driver, count: int) -> None:
        self._driver = driver
        self._problems = dict.fromkeys(range(count), _NO_ANSWER)
        self._tried = threading.Semaphore(0)
        for position in range(count):
            threading.Thread(target=self._attach, args=(position,), daemon=True).start()
        for _ in range(count):
            if not self._tried.acquire(timeout=_FIRST_ATTEMPT_SECONDS):
                break

    def problems(self) -> dict[int, str]:
        """Return the reason why each unattached GPU is not attached yet."""
        return self._problems.copy()

    def pending(self) -> set[int]:
        """Return the GPUs whose first attempt to attach has not returned."""
        return {gpu for gpu, problem in self.problems().items() if problem is _NO_ANSWER}

    def _attach(self, position: int) -> None:
        """Keep trying to attach one GPU, with growing pauses, until that succeeds."""
        is_attached = self._try(position)
        self._tried.release()
        failures = 0
        while not is_attached:
            failures += 1
            time.sleep(_BACKOFF.pause(failures))
            is_attached = self._try(position)

    def _try(self, position: int) -> bool:
        """Try once to attach a GPU, and return whether that succeeded."""
        try:
            self._driver.attach(position)
            if self._driver.options.get("verify") or "id" not in self._driver.entities()[position]:
                # A GPU with no id may just lack a UUID, or may be too broken to give it, and only a
                # read tells which. `verify` asks for that proof from every GPU.
                GpuReader(self._driver, position, lambda _: None).check_alive()
        except Exception as error:
            self._problems[position] = describe(error)
            return False
        del self._problems[position]
        return True
