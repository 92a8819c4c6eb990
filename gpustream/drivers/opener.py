"""Opens each GPU on a thread of its own, so that one which hangs or fails costs no other."""

import threading
import time

from gpustream.drivers.protocol import Driver
from gpustream.drivers.reader import GpuReader
from gpustream.errors import describe

# Without persistence mode each GPU takes seconds, and they may take turns.
_PATIENCE_SECONDS = 10.0
# A failing try can hold the driver's lock for seconds, and write to the kernel log.
_LONGEST_PAUSE_SECONDS = 60.0
_SILENT = "it has not answered since it was opened"


class GpuOpener:
    def __init__(self, driver: Driver, count: int) -> None:
        self._driver = driver
        self._problems = dict.fromkeys(range(count), _SILENT)
        self._tried = threading.Semaphore(0)
        for position in range(count):
            threading.Thread(target=self._attach, args=(position,), daemon=True).start()
        for _ in range(count):
            if not self._tried.acquire(timeout=_PATIENCE_SECONDS):
                break

    def problems(self) -> dict[int, str]:
        """Why each GPU that is not attached yet is not."""
        return self._problems.copy()

    def pending(self) -> set[int]:
        """Those whose first try has not returned."""
        return {gpu for gpu, problem in self.problems().items() if problem is _SILENT}

    def _attach(self, position: int) -> None:
        is_attached = self._try(position)
        self._tried.release()
        pause = 1.0
        while not is_attached:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            is_attached = self._try(position)

    def _try(self, position: int) -> bool:
        try:
            self._driver.attach(position)
            if self._driver.options.get("verify") or "id" not in self._driver.entities()[position]:
                # It may have no UUID, or be in no state to give it.
                GpuReader(self._driver, position, lambda _: None).require_life()
        except Exception as error:
            self._problems[position] = describe(error)
            return False
        del self._problems[position]
        return True
