"""Tracks whether the GPUs are still being sampled, which is what `/health` reports.

It looks at the sources' own records, so a transform that drops or delays samples does not make the
agent look stalled.
"""

import time
from collections.abc import Callable

from gpustream import events
from gpustream.records import Record, Series

# This much is added to each expected interval, since a poll or a batch can be late.
SLACK_SECONDS = 5.0
_UNKNOWN_PACE_SECONDS = 60.0

_NOT_GPU_ENTITIES = ("component", "port", "node")


class SamplingHealth:
    """This remembers when each device last gave a sample, and whether it was up."""

    def __init__(self) -> None:
        self.interval: float | None = None
        """Samples are expected this many seconds apart. It is None if that is unknown."""
        self.blind_spots: Callable[[], list[str]] = list
        """The agent sets this, to say why a fault could be going unnoticed."""
        self._latest: dict[Series, tuple[bool, float]] = {}
        """This holds whether each device was up in its last sample, and when that came."""
        self._is_released = False

    def note(self, records: list[Record]) -> None:
        """Take note of a batch from a source."""
        now = time.monotonic()
        for record in records:
            if record.kind != "sample":
                if (event := record.tags.get("event")) in (events.RELEASE, events.RESUME):
                    self._is_released = event == events.RELEASE
            elif "parent" not in record.tags and record.tags["entity"] not in _NOT_GPU_ENTITIES:
                self._latest[record.series] = record.values.get("up") != 0, now

    def stall(self) -> str | None:
        """Return why sampling has stalled, or None if a device is up or the GPUs are released."""
        longest_gap = 3 * self.interval + SLACK_SECONDS if self.interval else _UNKNOWN_PACE_SECONDS
        since = time.monotonic() - longest_gap
        self._latest = {
            series: entry for series, entry in self._latest.items() if entry[1] >= since
        }
        if self._is_released or any(is_up for is_up, _ in self._latest.values()):
            return None
        return "every GPU is down" if self._latest else "no samples are coming"
