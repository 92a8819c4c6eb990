"""Keeps a partition's time, against which the silence of its hosts is measured.

The time moves with the samples. It follows the wall clock only while the broker has nothing more to
give, so a consumer that lags does not take its backlog for silence.

A long gap between messages may have been an outage of the brokers, during which no host could send.
After such a gap, silence is counted afresh, once the agents have had time to catch up.
"""

import msgspec

# A longer gap in the messages' timestamps may be an outage of the brokers, or a wrong clock.
_LONGEST_GAP_US = 5_000_000
# After an outage, every agent should have connected again within this time.
_RECONNECT_US = 15_000_000


class PartitionClock(msgspec.Struct):
    """This holds one partition's time. The names of its attributes are stored."""

    time_us: int = 0
    watched_since_us: int = 0
    """A host's silence before this time does not count."""
    sent_us: int = 0
    """The latest message was sent, or the partition's end was last seen, at this time."""
    settles_us: int | None = None
    """After a gap, the agents should all have returned by this time."""

    def hear(self, sent_times_us: list[int], newest_us: int, now_us: int) -> None:
        """Note messages that were sent at these times. Their newest sample is at `newest_us`."""
        for sent_us in sorted(sent_times_us):
            self._note_sending(min(sent_us, now_us) if sent_us > 0 else now_us)
        self._move_to(min(newest_us, self.sent_us))

    def reach_end(self, now_us: int) -> None:
        """Note that the broker had no more messages at this time."""
        self.sent_us = min(self.sent_us, self.time_us) or 1
        self._note_sending(now_us)
        self._move_to(now_us)

    def _note_sending(self, sent_us: int) -> None:
        """Note when a message was sent. After a gap, start waiting for the agents to return."""
        if self.sent_us and (gap_us := sent_us - self.sent_us) > _LONGEST_GAP_US:
            self.settles_us = sent_us + min(gap_us, _RECONNECT_US)
        self.sent_us = max(self.sent_us, sent_us)

    def _move_to(self, time_us: int) -> None:
        """Advance the time. While agents are still returning, the watched period restarts too."""
        self.time_us = max(self.time_us, time_us)
        if self.settles_us is not None:
            self.watched_since_us = self.time_us
            # The wait must not end while the first agent to return is sending its backlog.
            if max(self.settles_us, self.sent_us) <= self.time_us + _LONGEST_GAP_US:
                self.settles_us = None
