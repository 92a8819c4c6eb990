"""Logging to stderr that can neither hold up the agent nor be forged by the text in it."""

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Iterator

from gpustream.wording import printable


class _Handler(logging.Handler):
    """Writes from a thread, since stderr may be a pipe that nobody reads."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes] = queue.Queue(maxsize=1000)
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(f"{printable(self.format(record))}\n".encode())

    def finish(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put(b"", timeout=0.25)
        self._thread.join(0.25)

    def _write(self) -> None:
        while line := self._lines.get():
            with contextlib.suppress(OSError):
                os.write(2, line)


@contextlib.contextmanager
def logging_to_stderr(level: str) -> Iterator[None]:
    handler = _Handler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%F %T"))
    logging.getLogger().addHandler(handler)
    # Other libraries stay at warning: their debug output includes credentials.
    logging.getLogger("gpustream").setLevel(level.upper())
    try:
        yield
    finally:
        handler.finish()
