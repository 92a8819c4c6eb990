"""A partition's time, by which silence is judged."""

# A longer hole in the messages' timestamps may be an outage of the brokers, or a wrong clock.
_HOLE_US = 5_000_000
# For every agent to have connected again.
_RETURN_US = 15_000_000


class PartitionClock:
    """It moves with the samples, and with the wall clock only at the partition's end."""

    def __init__(self, is_taken_over: bool) -> None:
        """A partition that `is_taken_over` may be in the wake of a hole."""
        self.time_us = 0
        self.watched_since_us = 0
        """Silence before this proves nothing."""
        self._sent_us = 0
        self._settles_us: int | None = 0 if is_taken_over else None

    def hear(self, sent_times_us: list[int], newest_us: int, now_us: int) -> None:
        """Messages were sent at these times, and their newest sample is from `newest_us`."""
        for sent_us in sorted(sent_times_us):
            self._note_sending(min(sent_us, now_us) if sent_us > 0 else now_us)
        self._move_to(min(newest_us, self._sent_us))

    def reach_end(self, now_us: int) -> None:
        """At this time, the broker had nothing more."""
        self._sent_us = min(self._sent_us, self.time_us) or 1
        self._note_sending(now_us)
        self._move_to(now_us)

    def _note_sending(self, sent_us: int) -> None:
        if self._sent_us and (hole_us := sent_us - self._sent_us) > _HOLE_US:
            self._settles_us = sent_us + min(hole_us, _RETURN_US)
        self._sent_us = max(self._sent_us, sent_us)

    def _move_to(self, time_us: int) -> None:
        self.time_us = max(self.time_us, time_us)
        if self._settles_us is not None:
            self.watched_since_us = self.time_us
            # Not while the first agent to be back races through its backlog.
            if max(self._settles_us, self._sent_us) <= self.time_us + _HOLE_US:
                self._settles_us = None
