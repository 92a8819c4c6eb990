"""Divides a GPU among the jobs that hold it, or slices of it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import add, sub
from typing import NamedTuple

from gpustream.jobs.totals import DeviceUsage, Job

Claim = tuple[Job, DeviceUsage]
_Sums = tuple[float, ...]


class Share(NamedTuple):
    """A holding's part of a span of time. The fractions are means over that part."""

    holding: DeviceUsage
    since_us: int
    until_us: int
    of_gpu: float
    """By what the job was given."""
    of_work: float
    """Of its device's work: by the jobs' own processes if that is known, else equal."""
    of_energy: float
    shared: float
    """How much of the time another job held the same device."""

    @property
    def seconds(self) -> float:
        return (self.until_us - self.since_us) / 1e6


class _Device:
    """This accumulates, over time, the share of a device that is charged to one job."""

    def __init__(self) -> None:
        self.holders = self.working = 0
        self.load = 0.0
        self.sums: _Sums = (0.0,) * 6

    def add_holder(self, load: float, sign: int) -> None:
        self.holders += sign
        self.working += sign * (load > 0)
        self.load = self.load + sign * load if self.working else 0.0

    def pass_time(self, span_us: int, size: float) -> None:
        equal = span_us / self.holders
        by_head, by_load = (0.0, span_us / self.load) if self.load > 0 else (equal, 0.0)
        shared = span_us * (self.holders > 1)
        gains = size * equal, by_head, by_load, size * by_head, size * by_load, shared
        self.sums = tuple(map(add, self.sums, gains))


def shares(
    claims: Sequence[Claim],
    since_us: int | None,
    until_us: int,
    fractions: Mapping[str, float],
    loads: Mapping[tuple[str, str], float],
) -> list[Share]:
    """Return one share for each holding that has any of the span. They never exceed the whole.

    With no `since_us`, each holding's span begins where its time was last counted. `fractions` has
    the size of each slice, and `loads` what each job does on each device.

    It makes one pass over the moments at which a job comes or goes, so its cost does not grow with
    the square of their number.
    """
    parts = []
    for job, holding in claims:
        start = max(holding.counted_us if since_us is None else since_us, holding.since_us)
        if start < (end := min(until_us, job.stop_us or until_us)):
            parts.append((job, holding, start, end))
    if not parts:
        return []
    if len(claims) == 1 and not fractions:  # nearly always
        return [Share(*parts[0][1:], 1.0, 1.0, 1.0, 0.0)]
    wanted = [(one.id, at) for _, one, start, end in parts for at in (start, end)]
    sums = _integrals(claims, wanted, fractions, loads)
    found = []
    for job, one, start, end in parts:
        means = (gain / (end - start) for gain in map(sub, sums[one.id, end], sums[one.id, start]))
        of_gpu, by_head, by_load, energy_by_head, energy_by_load, shared = means
        load = _load(job, one, loads)
        of_work, of_energy = by_head + load * by_load, energy_by_head + load * energy_by_load
        found.append(Share(one, start, end, of_gpu, of_work, of_energy, shared))
    return found


def _load(job: Job, holding: DeviceUsage, loads: Mapping[tuple[str, str], float]) -> float:
    # Rounded, since a vanishing load would swamp the precision of the integrals.
    return round(max(loads.get((job.id, holding.id), 0.0), 0.0), 3) if loads else 0.0


def _integrals(
    claims: Sequence[Claim],
    wanted: list[tuple[str, int]],
    fractions: Mapping[str, float],
    loads: Mapping[tuple[str, str], float],
) -> dict[tuple[str, int], _Sums]:
    """Return the integrals of each wanted device at each wanted time."""
    first_us, last_us = min(at for _, at in wanted), max(at for _, at in wanted)
    changes: dict[int, list[tuple[str, float, int]]] = defaultdict(list)
    for job, one in claims:
        start, end = max(first_us, one.since_us), min(last_us, job.stop_us or last_us)
        if start < end:
            changes[start].append((one.id, load := _load(job, one, loads), 1))
            changes[end].append((one.id, load, -1))
    gpu, sums, then_us = claims[0][1].gpu, {}, first_us
    devices: dict[str, _Device] = defaultdict(_Device)
    for at in sorted({*changes, *(at for _, at in wanted)}):
        held = {name: device for name, device in devices.items() if device.holders}
        left = max(1 - sum(fractions.get(name, 0.0) for name in held), 0.0)
        for name, device in held.items():
            device.pass_time(at - then_us, left if name == gpu else fractions.get(name, 0.0))
        for name, load, sign in changes.get(at, ()):
            devices[name].add_holder(load, sign)
        sums.update({(name, at): device.sums for name, device in devices.items()})
        then_us = at
    return sums
