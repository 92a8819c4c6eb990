"""Names the node or GPU that has probably stalled a job, and says why. It may name none."""

from typing import NamedTuple

from gpustream import hostlist
from gpustream.jobs.activity import (
    CLEARLY_ACTIVE_MEMORY_PERCENT,
    IDLE_UTIL_PERCENT,
    SPINNING_UTIL_PERCENT,
)
from gpustream.records import Record, is_fault_of_node
from gpustream.server.hosts import Host, is_host_silent
from gpustream.server.job_watch.view import Rank, by_host, place_of
from gpustream.wording import shorten

# A fault explains a stall if it began from this long before the stall until this long after. The
# second allows for a fault that is noticed late, and for clocks that differ.
_FAULT_BEFORE_STALL_US, _FAULT_AFTER_STALL_US = 180_000_000, 90_000_000
# A job can be waiting for a checkpoint when the fault comes, so a later one counts if nothing else.
_FAULT_DURING_STALL_US = 480_000_000
# Of the warnings, only these stop a job.
_STOPPING_WARNINGS = (
    "xid",
    "sxid",
    "port_",
    "nvlink_",
    "link_down",
    "gpu_reset",
    "ring_",
    "compute_hang",
)
_MOST_NAMED = 3


class Suspect(NamedTuple):
    """This is who has probably stalled a job."""

    hosts: list[str]
    gpu_ids: list[str]
    """This is empty if the whole node is suspected."""
    reason: str


def find(ranks: list[Rank], began_us: int) -> Suspect | str:
    """Return the suspect of a stall that began at this time, or else why none can be named."""
    hosts = by_host(ranks)
    odd = by_host(rank for rank in ranks if _has_stopped(rank, began_us))
    faults = _faults_between(
        hosts, began_us - _FAULT_BEFORE_STALL_US, began_us + _FAULT_AFTER_STALL_US, "just before"
    )
    if not faults and not odd:
        faults = _faults_between(
            hosts, began_us, began_us + _FAULT_DURING_STALL_US, "while the job waited"
        )
    # If the two kinds of evidence agree on a node, another node's fault is a coincidence.
    faults = {host: faults[host] for host in faults if host in odd} or faults
    # So is a fault on another job's GPU, if one of this job's own has stopped elsewhere.
    own_ids = {rank.gpu.tags["id"] for rank in ranks}
    faults = {
        host: (reason, gpu_ids)
        for host, (reason, gpu_ids) in faults.items()
        if not odd or host in odd or not gpu_ids or own_ids.intersection(gpu_ids)
    }
    if len(faults) > _MOST_NAMED or 1 < len(faults) == len(hosts):
        names = shorten(hostlist.compress(host.name for host in faults), 200)
        return f"{len(faults)} of its nodes had a fault ({names}); check what they share"
    if faults:
        gpu_ids = [gpu for _, of_fault in faults.values() for gpu in of_fault]
        reasons = "; ".join(f"{host.name} {reason}" for host, (reason, _) in faults.items())
        return Suspect([host.name for host in faults], gpu_ids, reasons)
    waiting = sum(
        bool(rank.reading and rank.reading.util_percent >= SPINNING_UTIL_PERCENT) for rank in ranks
    )
    if not odd and len(working := working_hosts(ranks)) == 1:
        return Suspect(
            [working[0].name], [], f"{working[0].name} goes on working, while the others wait"
        )
    if len(odd) != 1:
        return (
            "several of its nodes have idle GPUs"
            if odd
            else "all its GPUs look alike, and none of its nodes had an alert"
        )
    [(host, stopped)] = odd.items()
    if len(stopped) > waiting:
        return "most of its GPUs are idle"
    if len(stopped) == len(hosts[host]) > 1:
        return Suspect([host.name], [], f"the GPUs of {host.name} are idle, while the others wait")
    reason = f"{place_of(host, stopped)} is idle, while the others wait"
    return Suspect([host.name], [rank.gpu.tags["id"] for rank in stopped], reason)


def working_hosts(ranks: list[Rank]) -> list[Host]:
    """Return the hosts on which most of the job's GPUs are clearly at work."""
    return [
        host
        for host, of_host in by_host(ranks).items()
        if 2 * sum(map(_is_working, of_host)) > len(of_host)
    ]


def _is_working(rank: Rank) -> bool:
    reading = rank.reading
    return bool(reading and reading.memory_util_percent >= CLEARLY_ACTIVE_MEMORY_PERCENT)


def _has_stopped(rank: Rank, began_us: int) -> bool:
    """Return whether a GPU is idle or lost now. One that the job never used does not count."""
    if not (reading := rank.reading) or not (
        reading.up == 0 or reading.util_percent < IDLE_UTIL_PERCENT
    ):
        return False
    earlier = [
        each
        for each in rank.gpu.readings.since(began_us / 1e6 - 900)
        if each.seconds * 1e6 < began_us
    ]
    return not earlier or any(each.util_percent >= IDLE_UTIL_PERCENT for each in earlier)


def _faults_between(
    hosts: dict[Host, list[Rank]], since_us: int, until_us: int, when: str
) -> dict[Host, tuple[str, list[str]]]:
    """Return what happened to each host that had a fault in a period, and the GPUs concerned."""
    found = (
        (host, _fault_between(host, ranks, since_us, until_us, when))
        for host, ranks in hosts.items()
    )
    return {host: fault for host, fault in found if fault}


def _fault_between(
    host: Host, ranks: list[Rank], since_us: int, until_us: int, when: str
) -> tuple[str, list[str]] | None:
    def is_near(time_us: int) -> bool:
        return since_us <= time_us <= until_us

    if host.silent_alert() and is_near(host.last_seen_us):
        return f"went silent {when}", []
    alerts = [*host.recent_faults, *(each.alert for each in host.alerts.values())]
    near = (each for each in alerts if is_near(int(each.values.get("since_us", each.time_us))))
    gpus = [None, *(rank.gpu for rank in ranks)]
    # A critical fault on any GPU can take the node's driver or fabric with it.
    relevant = (each for each in near if each.rank == 2 or host.gpu_of(each) in gpus)
    if alert := max(filter(_can_stop_a_job, relevant), key=lambda each: each.rank, default=None):
        message, gpu = (
            shorten(str(alert.values.get("message", alert.tags["rule"])), 200),
            host.gpu_of(alert),
        )
        where = f" on GPU {gpu.tags['index']}" if gpu and "index" in gpu.tags else ""
        return f"had a fault{where} {when} ({message})", [gpu.tags["id"]] if gpu else []
    for name, port in host.ports.items():
        if port.tags.get("role") != "other" and any(map(is_near, port.drops_us)):
            return f"lost the link of its port {name} {when}", []
    return None


def _can_stop_a_job(alert: Record) -> bool:
    if not is_fault_of_node(alert) or alert.tags["entity"] == "component" or is_host_silent(alert):
        return False
    return alert.rank == 2 or (
        alert.rank == 1 and alert.tags["rule"].startswith(_STOPPING_WARNINGS)
    )
