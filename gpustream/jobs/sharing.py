"""Divides a span of a GPU's time among the jobs that hold the GPU or its slices.

Shares change whenever a job starts or stops, which can happen many times within one span. So for
each device, `_integrals` adds up over time what one job on it would be charged. A job's share is
then the difference between those running sums at the end and at the start of its part of the span.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import add, sub
from typing import NamedTuple

from gpustream.jobs.totals import DeviceUsage, Job

Claim = tuple[Job, DeviceUsage]
"""A claim is a job together with its holding on one device."""
_Sums = tuple[float, ...]


class Share(NamedTuple):
    """This is one holding's part of a span of time. Each fraction is a mean over that part."""

    holding: DeviceUsage
    since_us: int
    until_us: int
    of_gpu: float
    """This is the job's fraction of the whole GPU, by the size of its device and the jobs on
    that."""
    of_work: float
    """This is the job's fraction of its device's utilisation. It follows the use by the jobs'
    processes if that is known, and is otherwise equal for each job."""
    of_energy: float
    """This is the job's fraction of the whole GPU's energy: `of_work`, scaled by the device's
    size."""
    shared: float
    """This is the fraction of the time in which another job held the same device."""

    @property
    def seconds(self) -> float:
        """This is the length of the holding's part of the span."""
        return (self.until_us - self.since_us) / 1e6


class _DeviceIntegrals:
    """This accumulates, over time, the share of a device that is charged to one job."""

    def __init__(self) -> None:
        self.holders = 0
        self.working = 0
        """This counts the jobs on the device whose processes use it."""
        self.load = 0.0
        self.sums: _Sums = (0.0,) * 6

    def add_holder(self, load: float, sign: int) -> None:
        """Count a job with this load in if `sign` is 1, or out if it is -1."""
        self.holders += sign
        if load > 0:
            self.working += sign
        self.load = self.load + sign * load if self.working else 0.0

    def pass_time(self, span_us: int, size: float) -> None:
        """Add a span in which no job came or went. `size` is the device's fraction of its GPU."""
        equal = span_us / self.holders
        equally, by_load = (0.0, span_us / self.load) if self.load > 0 else (equal, 0.0)
        shared = span_us if self.holders > 1 else 0
        gains = size * equal, equally, by_load, size * equally, size * by_load, shared
        self.sums = tuple(map(add, self.sums, gains))


def shares(
    claims: Sequence[Claim],
    since_us: int | None,
    until_us: int,
    fractions: Mapping[str, float],
    loads: Mapping[tuple[str, str], float],
) -> list[Share]:
    """Return a share for each holding that overlaps the span. The shares never exceed the whole
    GPU.

    With no `since_us`, each holding's span begins where its time was last counted. `fractions`
    gives the size of each slice, and `loads` each job's utilisation of each device.

    This makes one pass over the moments at which a job starts or stops, so its cost does not grow
    with the square of the number of jobs.
    """
    parts = []
    for job, holding in claims:
        start = max(holding.counted_us if since_us is None else since_us, holding.since_us)
        if start < (end := min(until_us, job.stop_us or until_us)):
            parts.append((job, holding, start, end))
    if not parts:
        return []
    if len(claims) == 1 and not fractions:  # This is by far the commonest case.
        return [Share(*parts[0][1:], 1.0, 1.0, 1.0, 0.0)]
    wanted = [(holding.id, at) for _, holding, start, end in parts for at in (start, end)]
    sums = _integrals(claims, wanted, fractions, loads)
    found = []
    for job, holding, start, end in parts:
        means = (
            gain / (end - start)
            for gain in map(sub, sums[holding.id, end], sums[holding.id, start])
        )
        of_gpu, equally, by_load, energy_equally, energy_by_load, shared = means
        load = _load(job, holding, loads)
        of_work, of_energy = equally + load * by_load, energy_equally + load * energy_by_load
        found.append(Share(holding, start, end, of_gpu, of_work, of_energy, shared))
    return found


def _load(job: Job, holding: DeviceUsage, loads: Mapping[tuple[str, str], float]) -> float:
    """Return how much the job's processes use the holding's device, or 0 if that is unknown."""
    # The load is rounded, since dividing by a tiny one would ruin the precision of the integrals.
    return round(max(loads.get((job.id, holding.id), 0.0), 0.0), 3) if loads else 0.0


def _integrals(
    claims: Sequence[Claim],
    wanted: list[tuple[str, int]],
    fractions: Mapping[str, float],
    loads: Mapping[tuple[str, str], float],
) -> dict[tuple[str, int], _Sums]:
    """Return the running sums of `_DeviceIntegrals` for each wanted pair of device id and time."""
    first_us, last_us = min(at for _, at in wanted), max(at for _, at in wanted)
    changes: dict[int, list[tuple[str, float, int]]] = defaultdict(list)
    for job, holding in claims:
        start, end = max(first_us, holding.since_us), min(last_us, job.stop_us or last_us)
        if start < end:
            changes[start].append((holding.id, load := _load(job, holding, loads), 1))
            changes[end].append((holding.id, load, -1))
    gpu = claims[0][1].gpu
    sums = {}
    then_us = first_us
    devices: dict[str, _DeviceIntegrals] = defaultdict(_DeviceIntegrals)
    for at in sorted({*changes, *(at for _, at in wanted)}):
        held = {name: device for name, device in devices.items() if device.holders}
        # A job that holds the whole GPU gets what the jobs on its slices leave over.
        left = max(1 - sum(fractions.get(name, 0.0) for name in held), 0.0)
        for name, device in held.items():
            device.pass_time(at - then_us, left if name == gpu else fractions.get(name, 0.0))
        for name, load, sign in changes.get(at, ()):
            devices[name].add_holder(load, sign)
        sums.update({(name, at): device.sums for name, device in devices.items()})
        then_us = at
    return sums
