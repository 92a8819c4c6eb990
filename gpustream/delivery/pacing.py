"""Fits the deadline and the size of a sink's writes to how quickly its server answers."""

from gpustream.storage.queue import BATCH_BYTES, Queue

LARGEST_BATCH_BYTES = 16 << 20
MAX_TIMEOUT_FACTOR = 4
_SLOW_SECONDS, _QUICK_SECONDS = 0.4, 0.1


class Pacing:
    """This lengthens the deadline and enlarges the batches for a slow server.

    InfluxDB 3 answers once a second, so it needs large batches. A server that is slower than
    `timeout` needs a longer deadline, or no write would succeed.
    """

    def __init__(self, queue: Queue, timeout: float | None, may_grow: bool) -> None:
        self._queue, self._timeout, self._may_grow = queue, timeout, may_grow
        self._timeout_factor = 1
        self.is_server_slow = False
        """This is true if the last successful write took about as long as `timeout`, or longer."""

    def deadline(self, is_longest: bool = False) -> float | None:
        """Return the seconds that the next call may take, or None if the sink has no timeout."""
        factor = MAX_TIMEOUT_FACTOR if is_longest else self._timeout_factor
        return self._timeout and self._timeout * factor

    def note_timeout(self) -> None:
        """Double the deadline after a call has timed out, and go back to the usual batch size."""
        # After the longest deadline comes the shortest again, so that a dead connection is dropped
        # soon.
        self._timeout_factor = (
            1 if self._timeout_factor == MAX_TIMEOUT_FACTOR else 2 * self._timeout_factor
        )
        self._resize(BATCH_BYTES)

    def note_answer(self, seconds: float) -> None:
        """Note how long a successful write took. A quick write restores the usual deadline."""
        self.is_server_slow = bool(self._timeout and seconds > 0.8 * self._timeout)
        if not self.is_server_slow:
            self._timeout_factor = 1

    def note_samples_written(self, seconds: float, waited_bytes: int) -> None:
        """Enlarge the batches if samples pile up behind slow writes, and shrink them if not.

        `waited_bytes` is the size of the samples that were queued when the write began.
        """
        size = self._queue.batch_bytes
        has_time = self._timeout is None or seconds < self._timeout / 4
        if waited_bytes > size and seconds >= _SLOW_SECONDS and has_time and self._may_grow:
            self._resize(min(4 * size, LARGEST_BATCH_BYTES))
        elif waited_bytes <= BATCH_BYTES or seconds < _QUICK_SECONDS:
            self._resize(max(size // 2, BATCH_BYTES))

    def _resize(self, size: int) -> None:
        if size != self._queue.batch_bytes:
            self._queue.resize_batches(size)
