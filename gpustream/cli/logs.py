"""Writes the log to stderr, without ever blocking the agent.

Control characters are escaped, so that text from outside cannot forge a line of the log.
"""

import contextlib
import json
import logging
import os
import queue
import threading
from collections.abc import Iterator
from datetime import UTC, datetime

from gpustream.wording import printable


class _TextFormatter(logging.Formatter):
    """This formats a message as one line of text, after its local time and its level."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", "%F %T")

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class _JsonFormatter(logging.Formatter):
    """This formats a message as one JSON object, with `time`, `level` and `message`."""

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": moment, "level": record.levelname.lower()}
        return json.dumps(entry | {"message": super().format(record)})


def json_line(level: int, message: str) -> str:
    """Format a message like a line of the JSON log, for use before or after the log is set up."""
    return _JsonFormatter().format(
        logging.LogRecord("gpustream", level, "", 0, message, None, None)
    )


class _NonBlockingHandler(logging.Handler):
    """This handler writes from a thread, because stderr may be a pipe that nobody reads.

    While 1,000 lines are waiting, new ones are dropped.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes] = queue.Queue(maxsize=1000)
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(f"{self.format(record)}\n".encode())

    def finish(self) -> None:
        """Wait up to half a second for the remaining lines to be written."""
        with contextlib.suppress(queue.Full):
            self._lines.put(b"", timeout=0.25)
        self._thread.join(0.25)

    def _write(self) -> None:
        """Write the queued lines to stderr, until the empty one that `finish` sends."""
        while line := self._lines.get():
            with contextlib.suppress(OSError):
                os.write(2, line)


@contextlib.contextmanager
def logging_to_stderr(level: str, log_format: str = "text") -> Iterator[None]:
    """Send gpustream's log messages of this level and above to stderr, and flush them on exit."""
    handler = _NonBlockingHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    logging.getLogger().addHandler(handler)
    # Other libraries stay at the level `warning`, because their debug output has credentials.
    logging.getLogger("gpustream").setLevel(level.upper())
    try:
        yield
    finally:
        handler.finish()
