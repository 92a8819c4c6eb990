"""Whether sampling is alive, by the sources' own records and whatever transforms make of them."""

import time

from gpustream.records import Record, Series

# For a poll that is late, or a batch that is.
SLACK_SECONDS = 5.0
_UNKNOWN_PACE_SECONDS = 60.0


class SamplingHealth:
    def __init__(self) -> None:
        self.interval: float | None = None
        self._latest: dict[Series, tuple[bool, float]] = {}
        self._is_released = False

    def note(self, records: list[Record]) -> None:
        now = time.monotonic()
        for record in records:
            if record.kind != "sample":
                if (event := record.tags.get("event")) in ("release", "resume"):
                    self._is_released = event == "release"
            elif "parent" not in record.tags and record.tags["entity"] != "component":
                self._latest[record.series] = record.values.get("up") != 0, now

    def stall(self) -> str | None:
        patience = 3 * self.interval + SLACK_SECONDS if self.interval else _UNKNOWN_PACE_SECONDS
        since = time.monotonic() - patience
        self._latest = {series: one for series, one in self._latest.items() if one[1] >= since}
        if self._is_released or any(is_up for is_up, _ in self._latest.values()):
            return None
        return "every GPU is down" if self._latest else "no samples are coming"
