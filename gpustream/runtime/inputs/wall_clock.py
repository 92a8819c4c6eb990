"""Notices when the wall clock is set, which records' times follow and schedules do not."""

import time

from gpustream.node import now_us
from gpustream.records import Record

_LEAST_STEP_US = 100_000
# How long a sample can be on its way. A smaller step cannot be told from that.
_ON_THE_WAY_US = 2_000_000


class WallClock:
    def __init__(self) -> None:
        self._offset_us = _offset_us()
        self._last_step = 0, 0.0

    def step_us(self) -> int:
        """By how much it has been set since the last call."""
        if (offset_us := _offset_us()) is None:
            return 0
        step_us = 0 if self._offset_us is None else offset_us - self._offset_us
        self._offset_us = offset_us
        if abs(step_us) < _LEAST_STEP_US:
            return 0
        self._last_step = step_us, time.monotonic()
        return step_us

    def adjust(self, records: list[Record]) -> list[Record]:
        """Moves the samples that were on their way at the last step to the new time."""
        step_us, when = self._last_step
        if abs(step_us) < 2 * _ON_THE_WAY_US or time.monotonic() - when > _ON_THE_WAY_US / 1e6:
            return records
        now = now_us()
        return [
            Record(r.kind, r.time_us + step_us, r.tags, r.values)
            if r.kind == "sample" and abs(r.time_us + step_us - now) < abs(r.time_us - now)
            else r
            for r in records
        ]


def _offset_us() -> int | None:
    """None if the process was held up between the readings."""
    before, wall, after = time.monotonic_ns(), time.time_ns(), time.monotonic_ns()
    return (wall - before) // 1000 if after - before < 10_000_000 else None
