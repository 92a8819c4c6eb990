"""Logging to stderr that can neither hold up the agent nor be forged by the text in it."""

import contextlib
import json
import logging
import os
import queue
import threading
from collections.abc import Iterator
from datetime import UTC, datetime

from gpustream.wording import printable


class _Text(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", "%F %T")

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": moment, "level": record.levelname.lower()}
        return json.dumps(entry | {"message": super().format(record)})


def json_line(level: int, message: str) -> str:
    """For what is said before the log is running, or after."""
    return _Json().format(logging.LogRecord("gpustream", level, "", 0, message, None, None))


class _Handler(logging.Handler):
    """Writes from a thread, since stderr may be a pipe that nobody reads."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes] = queue.Queue(maxsize=1000)
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(f"{self.format(record)}\n".encode())

    def finish(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put(b"", timeout=0.25)
        self._thread.join(0.25)

    def _write(self) -> None:
        while line := self._lines.get():
            with contextlib.suppress(OSError):
                os.write(2, line)


@contextlib.contextmanager
def logging_to_stderr(level: str, form: str = "text") -> Iterator[None]:
    handler = _Handler()
    handler.setFormatter(_Json() if form == "json" else _Text())
    logging.getLogger().addHandler(handler)
    # Other libraries stay at warning: their debug output includes credentials.
    logging.getLogger("gpustream").setLevel(level.upper())
    try:
        yield
    finally:
        handler.finish()
