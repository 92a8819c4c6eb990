"""A job's running totals, and the figures that come of them. Stored: names are format."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

import msgspec

from gpustream.records import Value


class DeviceUsage(msgspec.Struct, omit_defaults=True):
    """A job's use of one GPU, MIG instance or partition. A None has not been measured."""

    tags: dict[str, str]
    since_us: int
    counted_us: int
    """How far `gpu_seconds` has come."""
    gpu_seconds: float = 0.0
    shared_seconds: float = 0.0
    up_seconds: float = 0.0
    joules: float = 0.0
    joules_seconds: float = 0.0
    busy_seconds: float = 0.0
    util_us: dict[int, int] = {}
    """The time spent at each whole percent."""
    util: float | None = None
    """The latest."""
    idle_seconds: float = 0.0
    throttled_seconds: float | None = None
    memory_peak: int | None = None
    memory_total: int | None = None
    ecc_errors: int | None = None
    xids: int | None = None

    @property
    def id(self) -> str:
        return self.tags["id"]

    @property
    def gpu(self) -> str:
        return self.tags.get("parent") or self.tags["id"]


class Job(msgspec.Struct, omit_defaults=True):
    tags: dict[str, str]
    start_us: int
    """As it was first reported, since it identifies the job."""
    since_us: int
    """The start by the clock as it stands now."""
    origins: list[str] = []
    attempt: int | None = None
    wanted: dict[str, int] = {}
    """Each name that it was given for its devices, and when."""
    holdings: list[DeviceUsage] = []
    stop_us: int | None = None
    reason: str = ""
    reported_us: int = -1
    has_news: bool = False
    """Whether it should be reported before its time."""
    awaited_us: int | None = None
    """Since when its last samples have been overdue."""
    resumable_us: int | None = None
    """For a job that has stopped but may only be between two steps: until when it can go on."""
    alias: str = ""
    """The other id that its cgroup gives it."""
    is_checked: bool = False
    """Whether the names of its devices have been compared with the devices that give samples."""

    @property
    def id(self) -> str:
        return self.tags["id"]

    def holds(self, holding: DeviceUsage, time_us: int) -> bool:
        return holding.since_us <= time_us and (self.stop_us is None or time_us <= self.stop_us)

    def shift(self, step_us: int) -> None:
        self.since_us += step_us
        self.reported_us += step_us
        self.stop_us = self.stop_us and self.stop_us + step_us
        self.awaited_us = None
        self.wanted = {name: at + step_us for name, at in self.wanted.items()}
        for holding in self.holdings:
            holding.since_us += step_us
            holding.counted_us += step_us


def figures(holdings: Sequence[DeviceUsage], since_us: int) -> dict[str, Value]:
    """Of a whole job, or of one of its devices."""
    until_us = max([since_us, *(one.counted_us for one in holdings)])
    values: dict[str, Value] = {"gpus": len(holdings)}
    values["duration_seconds"] = (until_us - since_us) / 1e6
    values["gpu_seconds"] = float(sum(one.gpu_seconds for one in holdings))
    if any(one.shared_seconds for one in holdings):
        values["shared_seconds"] = fmean(one.shared_seconds for one in holdings)
    if powered := [one for one in holdings if one.joules_seconds]:
        values["energy_joules"] = sum(one.joules for one in powered)
        values["power_avg_watts"] = sum(one.joules / one.joules_seconds for one in powered)
    if used := [one for one in holdings if one.util_us]:
        pooled = sum((Counter(one.util_us) for one in used), Counter[int]())
        values["gpu_util_avg_percent"] = (
            sum(one.busy_seconds for one in used) * 1e8 / pooled.total()
        )
        values["gpu_util_p95_percent"] = _percentile(pooled, 0.95)
        values["idle_seconds"] = fmean(one.idle_seconds for one in used)
    combinations: dict[str, tuple[str, Callable[[list[int]], Value]]] = {
        "memory_peak_bytes": ("memory_peak", max),
        "throttled_seconds": ("throttled_seconds", fmean),
        "ecc_errors": ("ecc_errors", sum),
        "xids": ("xids", sum),
    }
    for name, (own, combine) in combinations.items():
        if known := [value for one in holdings if (value := getattr(one, own)) is not None]:
            values[name] = combine(known)
    if held_us := sum(one.counted_us - one.since_us for one in holdings):
        seen = sum(one.up_seconds for one in holdings)
        values["coverage_percent"] = min(seen * 1e8 / held_us, 100.0)
    return {name: round(v, 6) if isinstance(v, float) else v for name, v in values.items()}


def _percentile(times: Counter[int], share: float) -> float:
    left = share * times.total()
    for percent in sorted(times):
        if (left := left - times[percent]) <= 0:
            break
    return float(percent)
