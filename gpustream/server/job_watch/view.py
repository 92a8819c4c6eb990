"""Finds each running job's GPUs, by the job tags of their latest samples."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gpustream.server.hosts import Gpu, Host
from gpustream.server.readings import Reading

JobKey = tuple[str, str, str]
"""This is a job's id, user and namespace. Two schedulers may use the same id."""


class Rank(NamedTuple):
    """This is one of a job's GPUs. It has no reading if its host has fallen silent."""

    host: Host
    gpu: Gpu
    reading: Reading | None


def job_key(tags: dict[str, str]) -> JobKey:
    """Return the key of the job that a GPU's sample, or an alert on a job, names."""
    return tags.get("job_id") or tags["id"], tags.get("user", ""), tags.get("namespace", "")


def ranks_by_job(hosts: Iterable[Host], now: float, only: str = "") -> dict[JobKey, list[Rank]]:
    """Return the GPUs of each job, or of those with the id `only`. Shared GPUs are left out."""
    jobs = defaultdict(list)
    for host in hosts:
        readings = None
        for gpu_id, gpu in host.gpus.items():
            if (job_id := gpu.tags.get("job_id")) and only in ("", job_id):
                readings = readings or host.readings(now)
                jobs[job_key(gpu.tags)].append(Rank(host, gpu, readings[gpu_id]))
    return jobs


def place_of(host: Host, ranks: list[Rank]) -> str:
    """Name some of a host's GPUs, as in `n07 GPU 2,3`."""
    indexes = (rank.gpu.tags.get("index", rank.gpu.tags["id"]) for rank in ranks)
    return f"{host.name} GPU {','.join(sorted(indexes, key=lambda text: (len(text), text)))}"


def by_host(ranks: Iterable[Rank]) -> dict[Host, list[Rank]]:
    """Return the ranks of each host."""
    found = defaultdict(list)
    for rank in ranks:
        found[rank.host].append(rank)
    return found
