"""Tells whether a job's GPU is working, idle, or waiting for other GPUs.

A GPU that waits in a collective spins in a kernel, so it reads 100% busy. But it touches no memory,
sends nothing, and draws a flat power that is far below what the same job drew at work. No one of
these signs is enough: compute-bound work touches little memory, and a light job draws little power.
"""

from collections.abc import Mapping
from typing import Literal

import msgspec

from gpustream.records import Value

State = Literal["unknown", "working", "waiting", "idle", "down"]

SPINNING_UTIL_PERCENT, IDLE_UTIL_PERCENT, STILL_MEMORY_PERCENT = 90, 5, 2
_WORKING_UTIL_PERCENT = 50
_WAITING_SHARE_OF_POWER, _THROTTLED_SHARE_OF_CLOCK = 0.7, 0.85
# The power is flat while it stays this close to its recent mean.
_FLAT_SHARE, _FLAT_WATTS, _FLAT_MEMORY_SECONDS = 0.15, 15.0, 60.0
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
    active_seconds: float = 0.0
    quiet_seconds: float = 0.0
    """Each of these four has lasted this long without a break. A GPU is quiet while it is
    waiting, idle or down, and active while it is working."""
    uncharged_seconds: float = 0.0
    """This much of its waiting has not been counted as stalled time."""
    sent_bytes: int | None = None

    @property
    def has_worked(self) -> bool:
        """This is true once the job's working power on this GPU is known."""
        return self.working_seconds >= _LEAST_WORK_SECONDS

    def note(
        self, time_us: int, values: Mapping[str, Value], network_bytes_per_second: float
    ) -> None:
        """Take in a sample of the GPU, and the latest traffic of the ports that serve it."""
        util, memory, watts = map(
            values.get, ("gpu_util_percent", "memory_util_percent", "power_watts")
        )
        clock = mhz if isinstance(mhz := values.get("sm_clock_mhz"), int | float) else None
        is_down = values.get("up") == 0
        if not is_down and not isinstance(util, int | float):
            return  # The sample is of another watch.
        seconds, self.noted_us = (time_us - self.noted_us) / 1e6, time_us
        if not 0 < seconds <= _LONGEST_STEP_SECONDS:  # Nothing is known of a gap.
            seconds = 0.0
        is_sending = (
            max(self._traffic(values, seconds), network_bytes_per_second) > _QUIET_BYTES_PER_SECOND
        )
        if is_down or not isinstance(util, int | float):
            self._enter("down", seconds)
        elif util < IDLE_UTIL_PERCENT:
            self._enter("idle", seconds)
        elif not isinstance(watts, int | float):
            self._enter("working", seconds)
        elif is_sending or not self._looks_like_waiting(util, memory, watts, clock):
            self._enter("working", seconds)
            if util >= _WORKING_UTIL_PERCENT:
                self.working_seconds = min(self.working_seconds + seconds, _WORK_MEMORY_SECONDS)
                weight = seconds / (self.working_seconds or 1)
                self.working_watts += weight * (watts - self.working_watts)
                self.working_mhz += weight * ((clock or self.working_mhz) - self.working_mhz)
        else:
            self._note_waiting(watts, seconds)

    def _looks_like_waiting(
        self, util: float, memory: Value | None, watts: float, clock: float | None
    ) -> bool:
        is_still = isinstance(memory, int | float) and memory <= STILL_MEMORY_PERCENT
        is_low = self.has_worked and watts <= _WAITING_SHARE_OF_POWER * self.working_watts
        # Compute-bound work on a throttled GPU draws little too, but a spinning GPU keeps its
        # clock.
        is_throttled = clock is not None and clock < _THROTTLED_SHARE_OF_CLOCK * self.working_mhz
        return util >= SPINNING_UTIL_PERCENT and is_still and is_low and not is_throttled

    def _note_waiting(self, watts: float, seconds: float) -> None:
        is_flat = abs(watts - self.waiting_watts) <= max(_FLAT_SHARE * watts, _FLAT_WATTS)
        if self.state != "waiting" or not is_flat:
            self.waiting_watts, self.waiting_seconds, self.uncharged_seconds = watts, 0.0, 0.0
        self.waiting_watts += min(seconds / _FLAT_MEMORY_SECONDS, 1) * (watts - self.waiting_watts)
        self._enter("waiting", seconds)

    def _enter(self, state: State, seconds: float) -> None:
        self.state, is_waiting = state, state == "waiting"
        self.quiet_seconds = 0.0 if state == "working" else self.quiet_seconds + seconds
        self.active_seconds = self.active_seconds + seconds if state == "working" else 0.0
        self.idle_seconds = self.idle_seconds + seconds if state == "idle" else 0.0
        self.waiting_seconds = self.waiting_seconds + seconds if is_waiting else 0.0
        self.uncharged_seconds = self.uncharged_seconds + seconds if is_waiting else 0.0

    def _traffic(self, values: Mapping[str, Value], seconds: float) -> float:
        """Return the bytes a second on the GPU's links, or 0 if they are not watched."""
        if isinstance(sent := values.get("interconnect_tx_bytes"), int):
            before, self.sent_bytes = self.sent_bytes, sent
            return (sent - before) / seconds if before is not None and seconds else 0.0
        for name in _TRAFFIC_RATES:
            if isinstance(rate := values.get(name), int | float):
                return rate
        return 0.0
