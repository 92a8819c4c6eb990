"""Holds a job's running totals, and computes the figures of its records from them.

`Job` and `DeviceUsage` are saved, so their attribute names must not change.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

import msgspec

from gpustream.jobs.activity import Activity
from gpustream.records import Value


class DeviceUsage(msgspec.Struct, omit_defaults=True):
    """This holds one job's totals on one GPU, MIG instance or partition. None means not
    measured."""

    tags: dict[str, str]
    since_us: int
    """The job has held the device since this time."""
    counted_us: int
    """`gpu_seconds` has been counted up to this time."""
    gpu_seconds: float = 0.0
    shared_seconds: float = 0.0
    up_seconds: float = 0.0
    """This is the time that the device's samples have covered."""
    joules: float = 0.0
    joules_seconds: float = 0.0
    """This is the time over which `joules` was measured."""
    busy_seconds: float = 0.0
    """This is the measured time, weighted by the job's utilisation."""
    util_us: dict[int, int] = {}
    """This maps each whole percent of utilisation to the time spent at it."""
    util: float | None = None
    """This is the job's latest utilisation of the device, in percent."""
    idle_seconds: float = 0.0
    throttled_seconds: float | None = None
    memory_peak: int | None = None
    memory_total: int | None = None
    ecc_errors: int | None = None
    xids: int | None = None
    stalled_seconds: float = 0.0
    activity: Activity | None = None
    """This is None unless the job has a whole GPU to itself."""

    @property
    def id(self) -> str:
        """This is the device's id."""
        return self.tags["id"]

    @property
    def gpu(self) -> str:
        """This is the id of the device's GPU, which for a whole GPU is its own id."""
        return self.tags.get("parent") or self.tags["id"]


class Job(msgspec.Struct, omit_defaults=True):
    """This is one run of a job on one host, from its start until its final report."""

    tags: dict[str, str]
    start_us: int
    """This is the start as it was first reported. It identifies the job, so it is never shifted."""
    since_us: int
    """This is the start, corrected for every later step of the clock."""
    origins: list[str] = []
    """These are the origins that know of the job, such as `command` and `cgroup`."""
    attempt: int | None = None
    wanted: dict[str, int] = {}
    """This maps each device name that the job was given to the time at which it was given."""
    holdings: list[DeviceUsage] = []
    """These are the job's totals on each of the devices that those names have matched."""
    stop_us: int | None = None
    reason: str = ""
    reported_us: int = -1
    """This is the time of the job's latest record."""
    has_news: bool = False
    """This is true if the job should be reported at once, as after it has gained a device."""
    awaited_us: int | None = None
    """This is the time since which the stopped job has been waiting for its last samples."""
    resumable_us: int | None = None
    """If the stopped job may only be between two steps, a new step resumes it until this time."""
    alias: str = ""
    """This is the id in the job's cgroup, if that differs from the id that its hook gave."""
    is_checked: bool = False
    """This is true once the job's device names have been checked against the sampled devices."""

    @property
    def id(self) -> str:
        """This is the id that the scheduler or the user gave the job."""
        return self.tags["id"]

    def holds(self, holding: DeviceUsage, time_us: int) -> bool:
        """Return whether the job held the holding's device at this time."""
        return holding.since_us <= time_us and (self.stop_us is None or time_us <= self.stop_us)

    def shift(self, step_us: int) -> None:
        """Move the job's times, except `start_us`, by the amount that the clock was set."""
        self.since_us += step_us
        self.reported_us += step_us
        self.stop_us = self.stop_us and self.stop_us + step_us
        self.awaited_us = None
        self.wanted = {name: at + step_us for name, at in self.wanted.items()}
        for holding in self.holdings:
            holding.since_us += step_us
            holding.counted_us += step_us


def figures(holdings: Sequence[DeviceUsage], since_us: int) -> dict[str, Value]:
    """Return the values of a `job` record, for all of a job's holdings or for just one."""
    until_us = max([since_us, *(holding.counted_us for holding in holdings)])
    values: dict[str, Value] = {"gpus": len(holdings)}
    values["duration_seconds"] = (until_us - since_us) / 1e6
    values["gpu_seconds"] = float(sum(holding.gpu_seconds for holding in holdings))
    if any(holding.shared_seconds for holding in holdings):
        values["shared_seconds"] = fmean(holding.shared_seconds for holding in holdings)
    if any(holding.stalled_seconds for holding in holdings):
        values["stalled_seconds"] = fmean(holding.stalled_seconds for holding in holdings)
    if powered := [holding for holding in holdings if holding.joules_seconds]:
        values["energy_joules"] = sum(holding.joules for holding in powered)
        values["power_avg_watts"] = sum(
            holding.joules / holding.joules_seconds for holding in powered
        )
    if used := [holding for holding in holdings if holding.util_us]:
        pooled = sum((Counter(holding.util_us) for holding in used), Counter[int]())
        values["gpu_util_avg_percent"] = (
            sum(holding.busy_seconds for holding in used) * 1e8 / pooled.total()
        )
        values["gpu_util_p95_percent"] = _percentile(pooled, 0.95)
        values["idle_seconds"] = fmean(holding.idle_seconds for holding in used)
    combinations: dict[str, tuple[str, Callable[[list[int]], Value]]] = {
        "memory_peak_bytes": ("memory_peak", max),
        "throttled_seconds": ("throttled_seconds", fmean),
        "ecc_errors": ("ecc_errors", sum),
        "xids": ("xids", sum),
    }
    for name, (attribute, combine) in combinations.items():
        if known := [
            value for holding in holdings if (value := getattr(holding, attribute)) is not None
        ]:
            values[name] = combine(known)
    if held_us := sum(holding.counted_us - holding.since_us for holding in holdings):
        seen = sum(holding.up_seconds for holding in holdings)
        values["coverage_percent"] = min(seen * 1e8 / held_us, 100.0)
    return {name: round(v, 6) if isinstance(v, float) else v for name, v in values.items()}


def _percentile(times: Counter[int], share: float) -> float:
    """Return the lowest utilisation at or under which `share` of the time was spent."""
    left = share * times.total()
    for percent in sorted(times):
        if (left := left - times[percent]) <= 0:
            break
    return float(percent)
