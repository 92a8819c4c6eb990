"""Turns the samples of one device into values that apply over intervals of time."""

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
# A pause between two readings is a gap, which is left unmeasured, if it is longer than both this
# and three of the usual intervals.
_LEAST_GAP_US = 15_000_000
# This limit applies instead until the usual interval is known.
_FIRST_GAP_US = 3_600_000_000
_SLICE_BY_INDEX = re.compile(r"([0-9]{1,6})\.([0-9]{1,3})()")
# Drivers before 470 named an instance `MIG-GPU-<uuid>/<GPU instance>/<compute instance>`.
_SLICE_BY_PATH = re.compile(r"(?:MIG-)?([^/]+)/([0-9]{1,3})(?:/([0-9]{1,3}))?")
# MIG divides these models into four slices, and all others into seven.
_FOUR_SLICES = re.compile(r"\bA30\b|RTX PRO 6000")


class UsageInterval(NamedTuple):
    """This is the value that a quantity had from `since_us` until the latest sample.

    For `ecc`, the value is the number of new errors in that time.
    """

    what: Literal["up", "util", "throttled", "watts", "ecc"]
    since_us: int
    value: float


class Meter(msgspec.Struct, omit_defaults=True):
    """This remembers a device's last readings. It is saved, so its attribute names must not
    change."""

    tags: dict[str, str]
    sampled_us: int = -1
    """This is the time of the device's latest sample."""
    last: dict[str, tuple[int, float]] = {}
    """This maps each quantity to the time and value of its last reading."""
    gaps: dict[str, int] = {}
    """This maps each quantity to the usual time between two of its readings, in microseconds."""
    charged_us: int = -1
    """The device's energy has been accounted for up to this time."""
    blind_us: int = -1
    """This is the time of the first sample after the most recent gap."""
    estimated: float = 0.0
    """This many joules were estimated from power since the energy counter was last read. They are
    subtracted from the counter's next rise, so that they are not charged twice."""

    @property
    def gpu(self) -> str:
        """This is the id of the device's GPU, which for a whole GPU is its own id."""
        return self.tags.get("parent") or self.tags["id"]

    @property
    def sample_timeout_us(self) -> int:
        """This is how long to wait for the device's next sample before it is overdue."""
        return 3 * max(self.gaps.values(), default=0) + 2_000_000

    def read(self, sample: Record) -> Iterator[UsageInterval]:
        """Note a sample, and yield an interval for each quantity that has a usable earlier
        reading."""
        now, values = sample.time_us, sample.values
        self.sampled_us = now
        if values.get("up") == 0:
            self.interrupt()
            return
        if before := self._note_reading("up", now, 1):
            yield UsageInterval("up", before[0], 1)
        else:
            self.blind_us = now
        # Both fields are means over the time before the sample. A MIG instance has no
        # `gpu_util_percent`.
        busy = "graphics_active_percent" if self.tags["entity"] == "mig" else "gpu_util_percent"
        if before := self._note_reading("util", now, values.get(busy)):
            yield UsageInterval("util", before[0], self.last["util"][1])
        if isinstance(mask := values.get("clock_event_reasons"), int) and (
            before := self._note_reading("throttled", now, is_throttled := bool(mask & _THROTTLES))
        ):
            yield UsageInterval("throttled", before[0], is_throttled)
        for name in _ECC_FIELDS:
            if before := self._note_reading(name, now, values.get(name)):
                count = self.last[name][1]
                # A counter that has fallen was reset, so all that it shows is new.
                new_errors = count - before[1] if count >= before[1] else count
                yield UsageInterval("ecc", before[0], new_errors)
        if energy := self._mean_power(now, values):
            self.charged_us = now
            yield energy

    def interrupt(self) -> None:
        """Treat the time until the next sample as a gap. Only the counters' readings are kept."""
        self.last = {name: seen for name, seen in self.last.items() if name in _COUNTERS}

    def has_reached(self, time_us: int) -> bool:
        """Return whether every quantity that is still being sampled has been read up to this
        time."""
        since_us = time_us - self.sample_timeout_us
        return self.sampled_us >= time_us and not any(
            since_us < then_us < time_us for then_us, _ in self.last.values()
        )

    def shift(self, step_us: int) -> None:
        """Move every stored time by the amount that the clock was set."""
        self.sampled_us += step_us
        self.charged_us += step_us
        self.blind_us += step_us
        self.last = {name: (at + step_us, value) for name, (at, value) in self.last.items()}

    def _mean_power(self, now: int, values: dict[str, Value]) -> UsageInterval | None:
        """Return the mean power since energy was last accounted for, or None if that is unknown.

        The energy counter is exact, so it is preferred. Without it, two power readings are
        averaged.
        """
        power = self._note_reading("power_watts", now, values.get("power_watts"))
        then_us = self.last.get("energy_joules", (None,))[0]
        # If the counter is read less often than power, nothing is charged until its next reading.
        is_awaited = then_us is not None and now - then_us <= self._longest_pause_us(
            "energy_joules"
        )
        counter = self._note_reading("energy_joules", now, values.get("energy_joules"))
        if counter and (joules := self.last["energy_joules"][1] - counter[1]) >= 0:
            joules, self.estimated = max(joules - self.estimated, 0), 0.0
            since_us = max(counter[0], self.charged_us)
            return UsageInterval("watts", since_us, joules * 1e6 / (now - since_us))
        if "energy_joules" in values:  # This is its first reading, or its first since a reset.
            self.estimated = 0.0
        if not power or (is_awaited and not counter):
            return None
        since_us = max(counter[0] if counter and is_awaited else power[0], self.charged_us)
        watts = (power[1] + self.last["power_watts"][1]) / 2
        if "energy_joules" not in values:
            self.estimated += watts * (now - since_us) / 1e6
        return UsageInterval("watts", since_us, watts)

    def _note_reading(self, name: str, now: int, value: Value | None) -> tuple[int, float] | None:
        """Note a reading, and return the previous time and value unless a gap lies between them.

        A counter's previous reading is returned even across a gap.
        """
        if value is None or isinstance(value, str):
            return None
        before, self.last[name] = self.last.get(name), (now, float(value))
        if not before:
            return None
        gap_us, usual_us = now - before[0], self.gaps.get(name, 0)
        is_known = gap_us <= self._longest_pause_us(name) or name in _COUNTERS
        # One pause is not a new interval, so the usual interval at most triples at each reading.
        # It shrinks by at most a tenth.
        self.gaps[name] = max(min(gap_us, 3 * usual_us or gap_us), usual_us * 9 // 10)
        return before if is_known else None

    def _longest_pause_us(self, name: str) -> int:
        """Return the longest pause between two readings of a quantity that is not yet a gap."""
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
    """Return the fraction of their GPU that each slice is. All must be slices of the same GPU."""
    sizes = {}
    for meter in slices:
        # `3g.40gb` is three slices, and a compute instance in it, `1c.3g.40gb`, is one.
        size = re.match(r"([1-9])[cg]\.", meter.tags.get("profile", ""))
        sizes[meter.tags["id"]] = int(size[1]) if size else 1
    whole = sum(sizes.values())
    if slices and slices[0].tags["entity"] == "mig":
        whole = max(whole, 4 if _FOUR_SLICES.search(slices[0].tags.get("model", "")) else 7)
    return {name: size / whole for name, size in sizes.items()}
