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


def hosts_by_job(hosts: Iterable[Host]) -> defaultdict[JobKey, list[str]]:
    """Return the names of the hosts on which each job has a GPU to itself."""
    names = defaultdict(list)
    for host in hosts:
        jobs = (job_key(gpu.tags) for gpu in host.gpus.values() if gpu.tags.get("job_id"))
        for job in dict.fromkeys(jobs):
            names[job].append(host.name)
    return names


def ranks_of(job: JobKey, hosts: Iterable[Host], now: float) -> list[Rank]:
    """Return a job's GPUs on these hosts. Shared GPUs are left out."""
    ranks, job_id = [], job[0]
    for host in hosts:
        readings = None
        for gpu_id, gpu in host.gpus.items():
            if gpu.tags.get("job_id") == job_id and job_key(gpu.tags) == job:
                readings = readings or host.readings(now)
                ranks.append(Rank(host, gpu, readings[gpu_id]))
    return ranks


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
