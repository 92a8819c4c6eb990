"""Turns one device's samples into amounts over spans of time. Stored: names are format."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec

from gpustream.fields.catalog import CLOCK_EVENT_BITS
from gpustream.records import Record, Value
from gpustream.watch.selectors import names_gpu

_ECC_FIELDS = ("ecc_correctable_errors", "ecc_uncorrectable_errors")
_COUNTERS = ("energy_joules", *_ECC_FIELDS)
_THROTTLES = sum(
    CLOCK_EVENT_BITS[name]
    for name in ("power_cap", "hw_slowdown", "sw_thermal", "hw_thermal", "hw_power_brake")
)
# A longer silence than this, and than three intervals, is a time of which nothing is known.
_LEAST_GAP_US = 15_000_000
_FIRST_GAP_US = 3_600_000_000
_SLICE_BY_INDEX = re.compile(r"([0-9]{1,6})\.([0-9]{1,3})()")
# Drivers before 470 named an instance `MIG-GPU-<uuid>/<GPU instance>/<compute instance>`.
_SLICE_BY_PATH = re.compile(r"(?:MIG-)?([^/]+)/([0-9]{1,3})(?:/([0-9]{1,3}))?")
_FOUR_SLICES = re.compile(r"\bA30\b|RTX PRO 6000")


class UsageInterval(NamedTuple):
    """What held from `since_us` to a sample. For `ecc`, the errors of all that time."""

    what: Literal["up", "util", "throttled", "watts", "ecc"]
    since_us: int
    value: float


class Meter(msgspec.Struct, omit_defaults=True):
    tags: dict[str, str]
    sampled_us: int = -1
    last: dict[str, tuple[int, float]] = {}
    """The time and value of each thing that is measured."""
    gaps: dict[str, int] = {}
    """The usual time between two values of each."""
    charged_us: int = -1
    """How far its energy has been accounted for."""
    blind_us: int = -1
    """When samples last came back."""
    estimated: float = 0.0
    """The joules that came from power since the counter's last value."""

    @property
    def gpu(self) -> str:
        return self.tags.get("parent") or self.tags["id"]

    @property
    def patience_us(self) -> int:
        """How long its next sample can be expected for."""
        return 3 * max(self.gaps.values(), default=0) + 2_000_000

    def read(self, sample: Record) -> Iterator[UsageInterval]:
        now, values = sample.time_us, sample.values
        self.sampled_us = now
        if values.get("up") == 0:
            self.interrupt()
            return
        if before := self._step("up", now, 1):
            yield UsageInterval("up", before[0], 1)
        else:
            self.blind_us = now
        # Both are means over the time before the sample. A MIG instance has only the second.
        busy = "graphics_active_percent" if self.tags["entity"] == "mig" else "gpu_util_percent"
        if before := self._step("util", now, values.get(busy)):
            yield UsageInterval("util", before[0], self.last["util"][1])
        if isinstance(mask := values.get("clock_event_reasons"), int) and (
            before := self._step("throttled", now, is_throttled := bool(mask & _THROTTLES))
        ):
            yield UsageInterval("throttled", before[0], is_throttled)
        for name in _ECC_FIELDS:
            if before := self._step(name, now, values.get(name)):
                count = self.last[name][1]
                yield UsageInterval(
                    "ecc", before[0], count - before[1] if count >= before[1] else count
                )
        if stretch := self._energy(now, values):
            self.charged_us = now
            yield stretch

    def interrupt(self) -> None:
        """Nothing is known from here to the next sample, but what the counters will tell."""
        self.last = {name: seen for name, seen in self.last.items() if name in _COUNTERS}

    def has_reached(self, time_us: int) -> bool:
        """Whether all that is still being measured is known up to that time."""
        since_us = time_us - self.patience_us
        return self.sampled_us >= time_us and not any(
            since_us < then_us < time_us for then_us, _ in self.last.values()
        )

    def shift(self, step_us: int) -> None:
        self.sampled_us += step_us
        self.charged_us += step_us
        self.blind_us += step_us
        self.last = {name: (at + step_us, value) for name, (at, value) in self.last.items()}

    def _energy(self, now: int, values: dict[str, Value]) -> UsageInterval | None:
        power = self._step("power_watts", now, values.get("power_watts"))
        then_us = self.last.get("energy_joules", (None,))[0]
        # Where the counter is read less often than power, it is waited for.
        is_awaited = then_us is not None and now - then_us <= self._longest_gap("energy_joules")
        counter = self._step("energy_joules", now, values.get("energy_joules"))
        if counter and (joules := self.last["energy_joules"][1] - counter[1]) >= 0:
            joules, self.estimated = max(joules - self.estimated, 0), 0.0
            since_us = max(counter[0], self.charged_us)
            return UsageInterval("watts", since_us, joules * 1e6 / (now - since_us))
        if "energy_joules" in values:  # its first value, or the first since a reset
            self.estimated = 0.0
        if not power or (is_awaited and not counter):
            return None
        since_us = max(counter[0] if counter and is_awaited else power[0], self.charged_us)
        watts = (power[1] + self.last["power_watts"][1]) / 2
        if "energy_joules" not in values:
            self.estimated += watts * (now - since_us) / 1e6
        return UsageInterval("watts", since_us, watts)

    def _step(self, name: str, now: int, value: Value | None) -> tuple[int, float] | None:
        """Notes a value. Returns the one before, if the time between them can be judged."""
        if value is None or isinstance(value, str):
            return None
        before, self.last[name] = self.last.get(name), (now, float(value))
        if not before:
            return None
        gap_us, usual_us = now - before[0], self.gaps.get(name, 0)
        is_known = gap_us <= self._longest_gap(name) or name in _COUNTERS
        # It grows in steps, as one pause is not a new interval, and shrinks slowly.
        self.gaps[name] = max(min(gap_us, 3 * usual_us or gap_us), usual_us * 9 // 10)
        return before if is_known else None

    def _longest_gap(self, name: str) -> int:
        return max(3 * self.gaps[name], _LEAST_GAP_US) if name in self.gaps else _FIRST_GAP_US


def names_device(name: str, tags: dict[str, str]) -> bool:
    """Return whether `name` stands for this GPU, MIG instance or partition.

    A GPU goes by `all` and by its own names. An instance or partition goes by its id, by
    `INDEX.NUMBER`, or by `GPU/NUMBER` with any of its GPU's names.
    """
    if tags["entity"] == "gpu":
        return name.lower() == "all" or name == tags["id"] or names_gpu(name, tags)
    if name.lower() == tags["id"].lower():
        return True
    if not (place := _SLICE_BY_INDEX.fullmatch(name) or _SLICE_BY_PATH.fullmatch(name)):
        return False
    gpu, number, compute = place.groups()
    return (
        str(int(number)) == (tags.get("gpu_instance_id") or tags.get("partition_id"))
        and (not compute or tags.get("compute_instance_id") in (None, str(int(compute))))
        and names_gpu(gpu, tags | {"id": tags.get("parent", "")})
    )


def fractions(slices: list[Meter]) -> dict[str, float]:
    """How much of their one GPU each of these is."""
    sizes = {}
    for one in slices:
        # `3g.40gb` is three slices, and a compute instance in it, `1c.3g.40gb`, is one.
        size = re.match(r"([1-9])[cg]\.", one.tags.get("profile", ""))
        sizes[one.tags["id"]] = int(size[1]) if size else 1
    whole = sum(sizes.values())
    if slices and slices[0].tags["entity"] == "mig":
        whole = max(whole, 4 if _FOUR_SLICES.search(slices[0].tags.get("model", "")) else 7)
    return {name: size / whole for name, size in sizes.items()}
