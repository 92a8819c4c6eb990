"""Keeps a partition's time, against which the silence of its hosts is measured.

The time moves with the samples. It follows the wall clock only while the broker has nothing more to
give, so a consumer that lags does not take its backlog for silence.

A long gap between messages may have been an outage of the brokers, during which no host could send.
After such a gap, silence is counted afresh, once the agents have had time to catch up.
"""

# A longer gap in the messages' timestamps may be an outage of the brokers, or a wrong clock.
_LONGEST_GAP_US = 5_000_000
# After an outage, every agent should have connected again within this time.
_RECONNECT_US = 15_000_000


class PartitionClock:
    """This holds one partition's time, and the time since which it has been watched."""

    def __init__(self, is_taken_over: bool) -> None:
        """Start the clock. A partition that `is_taken_over` may have just had a gap."""
        self.time_us = 0
        self.watched_since_us = 0
        """A host's silence before this time does not count."""
        self._sent_us = 0
        self._settles_us: int | None = 0 if is_taken_over else None

    def hear(self, sent_times_us: list[int], newest_us: int, now_us: int) -> None:
        """Note messages that were sent at these times. Their newest sample is at `newest_us`."""
        for sent_us in sorted(sent_times_us):
            self._note_sending(min(sent_us, now_us) if sent_us > 0 else now_us)
        self._move_to(min(newest_us, self._sent_us))

    def reach_end(self, now_us: int) -> None:
        """Note that the broker had no more messages at this time."""
        self._sent_us = min(self._sent_us, self.time_us) or 1
        self._note_sending(now_us)
        self._move_to(now_us)

    def _note_sending(self, sent_us: int) -> None:
        """Note when a message was sent. After a gap, start waiting for the agents to return."""
        if self._sent_us and (gap_us := sent_us - self._sent_us) > _LONGEST_GAP_US:
            self._settles_us = sent_us + min(gap_us, _RECONNECT_US)
        self._sent_us = max(self._sent_us, sent_us)

    def _move_to(self, time_us: int) -> None:
        """Advance the time. While agents are still returning, the watched period restarts too."""
        self.time_us = max(self.time_us, time_us)
        if self._settles_us is not None:
            self.watched_since_us = self.time_us
            # The wait must not end while the first agent to return is sending its backlog.
            if max(self._settles_us, self._sent_us) <= self.time_us + _LONGEST_GAP_US:
                self._settles_us = None
