"""Tells whether a job's GPU is working, idle, or waiting for other GPUs.

A GPU that waits in a collective spins in a kernel, so it reads 100% busy. But it touches no memory,
sends nothing, and draws a flat power that is far below what the same job drew at work. No one of
these signs is enough: compute-bound work touches little memory, and a light job draws little power.
"""

import math
from collections.abc import Mapping
from typing import Literal

import msgspec

from gpustream.records import Value

State = Literal["unknown", "working", "waiting", "idle", "down"]

SPINNING_UTIL_PERCENT, IDLE_UTIL_PERCENT, _STILL_MEMORY_PERCENT = 97, 5, 2
_WORKING_UTIL_PERCENT = 50
_WAITING_SHARE_OF_POWER, _THROTTLED_SHARE_OF_CLOCK = 0.7, 0.85
# Spinning takes far less than this share of the power limit, and compute-bound work takes more.
_WAITING_SHARE_OF_LIMIT, _SHARE_OF_POWER_WITHOUT_A_LIMIT = 0.5, 0.6
CLEARLY_ACTIVE_MEMORY_PERCENT = 10
# One odd reading does not end a wait. Three in a row do, and so do three out of four.
_DOUBT_OF_ONE_READING, _MOST_DOUBT = 0.2, 0.45
# The power is flat while it stays this close to its recent mean.
_FLAT_SHARE, _FLAT_WATTS, _FLAT_MEMORY_SECONDS = 0.15, 25.0, 60.0
# A job's working power is known after this much work, and is the mean of about its last minutes.
_LEAST_WORK_SECONDS, _WORK_MEMORY_SECONDS = 2.0, 600.0
_LONGEST_STEP_SECONDS = 120.0
_QUIET_BYTES_PER_SECOND = 10e6
_TRAFFIC_RATES = ("interconnect_bytes_per_second", "nvlink_tx_bytes_per_second")


class Activity(msgspec.Struct, omit_defaults=True, gc=False):
    """This is what one GPU has lately been doing for one job. Its attribute names are stored."""

    state: State = "unknown"
    noted_us: int = 0
    working_watts: float = 0.0
    working_mhz: float = 0.0
    working_seconds: float = 0.0
    waiting_watts: float = 0.0
    waiting_seconds: float = 0.0
    idle_seconds: float = 0.0
    working_streak_seconds: float = 0.0
    quiet_seconds: float = 0.0
    """These four say how long the GPU has been in that state without a break. A GPU is quiet while
    it is waiting, idle or down."""
    doubt: float = 0.0
    """This grows with each reading that does not fit the wait, and fades with each that does."""
    uncounted_waiting_seconds: float = 0.0
    """This much of its waiting has not been counted as stalled time."""
    sent_bytes: int | None = None
    sent_us: int = 0
    link_bytes_per_second: float = 0.0
    limit_watts: float = 0.0

    @property
    def has_worked(self) -> bool:
        """This is true once the job's working power on this GPU is known."""
        return self.working_seconds >= _LEAST_WORK_SECONDS

    def note(
        self, time_us: int, values: Mapping[str, Value], network_bytes_per_second: float
    ) -> None:
        """Take in a sample of the GPU, and the latest traffic of the ports that serve it."""
        names = "gpu_util_percent", "memory_util_percent", "power_watts", "sm_clock_mhz"
        util, memory, watts, clock = (_number(values, name) for name in names)
        # Links and limits may be in a watch of their own.
        self._note_traffic(time_us, values)
        self.limit_watts = _number(values, "power_limit_watts") or self.limit_watts
        is_down = values.get("up") == 0
        is_moving = (memory or 0) >= CLEARLY_ACTIVE_MEMORY_PERCENT
        is_undecided = watts is None and self.has_worked and not is_moving
        if not is_down and (util is None or (util >= IDLE_UTIL_PERCENT and is_undecided)):
            return  # The sample is of another watch, or a reading has failed.
        seconds, self.noted_us = (time_us - self.noted_us) / 1e6, time_us
        if not 0 < seconds <= _LONGEST_STEP_SECONDS:  # Nothing is known of a gap.
            seconds = 0.0
        traffic = max(self.link_bytes_per_second, network_bytes_per_second)
        if is_down or util is None:
            self._enter("down", seconds)
        elif util < IDLE_UTIL_PERCENT:
            self._enter("idle", seconds)
        elif watts is None:
            self._enter("working", seconds)
        elif is_moving or traffic > _QUIET_BYTES_PER_SECOND or not self._is_low(watts, clock):
            self._note_work(util, watts, clock, seconds)
        else:
            is_still = memory is not None and memory <= _STILL_MEMORY_PERCENT
            if not self._note_waiting(is_still and util >= SPINNING_UTIL_PERCENT, watts, seconds):
                self._note_work(util, watts, clock, seconds)

    def _is_low(self, watts: float, clock: float | None) -> bool:
        """Return whether the GPU draws as little as it would if it were spinning."""
        share = _WAITING_SHARE_OF_POWER if self.limit_watts else _SHARE_OF_POWER_WITHOUT_A_LIMIT
        most = min(
            share * self.working_watts, _WAITING_SHARE_OF_LIMIT * self.limit_watts or math.inf
        )
        # Compute-bound work on a throttled GPU draws little too, but a spinning GPU keeps its
        # clock.
        is_throttled = clock is not None and clock < _THROTTLED_SHARE_OF_CLOCK * self.working_mhz
        return self.has_worked and watts <= most and not is_throttled

    def _note_work(self, util: float, watts: float, clock: float | None, seconds: float) -> None:
        self._enter("working", seconds)
        if util >= _WORKING_UTIL_PERCENT:
            self.working_seconds = min(self.working_seconds + seconds, _WORK_MEMORY_SECONDS)
            weight = seconds / (self.working_seconds or 1)
            self.working_watts += weight * (watts - self.working_watts)
            self.working_mhz += weight * ((clock or self.working_mhz) - self.working_mhz)

    def _note_waiting(self, is_spinning: bool, watts: float, seconds: float) -> bool:
        """Take in a reading of low power, and return whether the GPU counts as waiting."""
        is_flat = abs(watts - self.waiting_watts) <= max(_FLAT_SHARE * watts, _FLAT_WATTS)
        self.doubt += _DOUBT_OF_ONE_READING * ((not (is_spinning and is_flat)) - self.doubt)
        if self.state != "waiting" or self.doubt > _MOST_DOUBT:
            if not is_spinning:
                return False
            self.waiting_watts, self.waiting_seconds, self.doubt = watts, 0.0, 0.0
        self.waiting_watts += min(seconds / _FLAT_MEMORY_SECONDS, 1) * (watts - self.waiting_watts)
        self._enter("waiting", seconds)
        return True

    def _enter(self, state: State, seconds: float) -> None:
        self.state, is_waiting = state, state == "waiting"
        self.quiet_seconds = 0.0 if state == "working" else self.quiet_seconds + seconds
        self.working_streak_seconds = (
            self.working_streak_seconds + seconds if state == "working" else 0.0
        )
        self.idle_seconds = self.idle_seconds + seconds if state == "idle" else 0.0
        self.waiting_seconds = self.waiting_seconds + seconds if is_waiting else 0.0
        self.uncounted_waiting_seconds = (
            self.uncounted_waiting_seconds + seconds if is_waiting else 0.0
        )

    def _note_traffic(self, time_us: int, values: Mapping[str, Value]) -> None:
        """Note the bytes a second on the GPU's links. They count as 0 if they are not watched."""
        seconds = (time_us - self.sent_us) / 1e6
        rates = (_number(values, name) for name in _TRAFFIC_RATES)
        if isinstance(sent := values.get("interconnect_tx_bytes"), int):
            before, self.sent_bytes, self.sent_us = self.sent_bytes, sent, time_us
            self.link_bytes_per_second = (
                (sent - before) / seconds if before is not None and seconds > 0 else 0.0
            )
        elif (rate := next((each for each in rates if each is not None), None)) is not None:
            self.link_bytes_per_second, self.sent_us = rate, time_us
        elif seconds > _LONGEST_STEP_SECONDS:
            self.link_bytes_per_second = 0.0


def _number(values: Mapping[str, Value], name: str) -> float | None:
    return None if isinstance(value := values.get(name), str) else value
