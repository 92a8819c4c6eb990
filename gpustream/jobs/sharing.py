"""Divides a GPU among the jobs that hold it, or slices of it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from gpustream.jobs.totals import Holding, Job

Claim = tuple[Job, Holding]


class Share(NamedTuple):
    holding: Holding
    since_us: int
    until_us: int
    of_gpu: float
    """By what the job was given."""
    of_work: float
    """Of its device's work: by the jobs' own processes if that is known, else equal."""
    of_energy: float


def shares(
    claims: Sequence[Claim],
    since_us: int,
    until_us: int,
    fractions: Mapping[str, float],
    loads: Mapping[tuple[str, str], float],
) -> Iterator[Share]:
    """Over the spans in which the same jobs hold the GPU. Those of a span come to 1 at most.

    `fractions` has the size of each slice, and `loads` what each job does on each device.
    """
    if len(claims) == 1 and not fractions:  # nearly always
        job, holding = claims[0]
        start, end = max(since_us, holding.since_us), min(until_us, job.stop_us or until_us)
        if start < end:
            yield Share(holding, start, end, 1.0, 1.0, 1.0)
        return
    edges = {at for job, one in claims for at in (one.since_us, job.stop_us or 0)}
    inner = sorted(at for at in edges if since_us < at < until_us)
    for start, end in pairwise([since_us, *inner, until_us]):
        present = [
            (job, one) for job, one in claims if job.holds(one, start) and job.holds(one, end)
        ]
        holders = Counter(one.id for _, one in present)
        sliced = sum(fractions.get(device, 0.0) for device in holders)
        total: dict[str, float] = dict.fromkeys(holders, 0.0)
        for job, one in present:
            total[one.id] += loads.get((job.id, one.id), 0.0)
        for job, one in present if start < end else ():
            size = max(1 - sliced, 0.0) if one.id == one.gpu else fractions.get(one.id, 0.0)
            equal = 1 / holders[one.id]
            work = loads.get((job.id, one.id), 0.0) / total[one.id] if total[one.id] else equal
            yield Share(one, start, end, size * equal, work, size * work)
