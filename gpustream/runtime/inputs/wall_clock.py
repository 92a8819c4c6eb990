"""Notices when the wall clock is set.

Records are stamped by the wall clock, so their times jump with it. The transforms must be told, or
a step would look like a long silence, or like samples out of order.
"""

import time

from gpustream.node import now_us
from gpustream.records import Record

_LEAST_STEP_US = 100_000
# A sample can take this long to arrive. After a smaller step, its time does not show on which side
# of the step it was stamped.
_ON_THE_WAY_US = 2_000_000


class WallClock:
    """This compares the wall clock with the monotonic clock, which nobody can set."""

    def __init__(self) -> None:
        self._offset_us = _offset_us()
        self._last_step = 0, 0.0

    def step_us(self) -> int:
        """Return the microseconds by which the clock has been set since the last call, or 0."""
        if (offset_us := _offset_us()) is None:
            return 0
        step_us = 0 if self._offset_us is None else offset_us - self._offset_us
        self._offset_us = offset_us
        if abs(step_us) < _LEAST_STEP_US:
            return 0
        self._last_step = step_us, time.monotonic()
        return step_us

    def adjust(self, records: list[Record]) -> list[Record]:
        """Move the samples that were stamped before the last step, but arrive after it."""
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
    """Return the difference of the two clocks, or None if reading them was interrupted."""
    before, wall, after = time.monotonic_ns(), time.time_ns(), time.monotonic_ns()
    return (wall - before) // 1000 if after - before < 10_000_000 else None
