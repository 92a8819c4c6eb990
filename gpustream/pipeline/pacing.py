"""Fits the deadline and the size of writes to how quickly a server answers."""

from gpustream.pipeline.queue import BATCH_BYTES, Queue

LARGEST_BATCH_BYTES = 16 << 20
LONGEST_STRETCH = 4
_SLOW_SECONDS, _QUICK_SECONDS = 0.4, 0.1


class Pacing:
    """InfluxDB 3 answers once a second, however much it is sent, so only a larger batch can keep
    up. A server that takes longer than `timeout` over each write would never get one at all."""

    def __init__(self, queue: Queue, timeout: float | None, may_grow: bool) -> None:
        self._queue, self._timeout, self._may_grow = queue, timeout, may_grow
        self._stretch = 1
        self.is_server_slow = False
        """Whether the last write that succeeded took about as long as `timeout`, or longer."""

    def deadline(self, is_longest: bool = False) -> float | None:
        """Return the seconds that the next write may take."""
        stretch = LONGEST_STRETCH if is_longest else self._stretch
        return self._timeout and self._timeout * stretch

    def note_timeout(self) -> None:
        # It starts again, since a dead connection is left only at the deadline.
        self._stretch = 1 if self._stretch == LONGEST_STRETCH else 2 * self._stretch
        self._resize(BATCH_BYTES)

    def note_answer(self, seconds: float) -> None:
        self.is_server_slow = bool(self._timeout) and seconds > 0.8 * (self._timeout or 0)
        if not self.is_server_slow:
            self._stretch = 1

    def note_samples_written(self, seconds: float, waited_bytes: int) -> None:
        """`waited_bytes` is how much was waiting when the write began."""
        size = self._queue.batch_bytes
        has_time = self._timeout is None or seconds < self._timeout / 4
        if waited_bytes > size and seconds >= _SLOW_SECONDS and has_time and self._may_grow:
            self._resize(min(4 * size, LARGEST_BATCH_BYTES))
        elif waited_bytes <= BATCH_BYTES or seconds < _QUICK_SECONDS:
            self._resize(max(size // 2, BATCH_BYTES))

    def _resize(self, size: int) -> None:
        if size != self._queue.batch_bytes:
            self._queue.resize_batches(size)
