"""Names the node or GPU that has probably stalled a job, and says why. It may name none."""

from collections.abc import Iterable
from typing import NamedTuple

from gpustream import hostlist
from gpustream.jobs.activity import IDLE_UTIL_PERCENT, SPINNING_UTIL_PERCENT
from gpustream.records import Record, is_fault_of_node
from gpustream.server.hosts import Host, is_host_silent
from gpustream.server.job_watch.view import Rank, by_host, place_of
from gpustream.wording import shorten

# A fault explains a stall if it began from this long before the stall until this long after. The
# second allows for a fault that is noticed late, and for clocks that differ.
_BEFORE_US, _AFTER_US = 180_000_000, 90_000_000
_LATER_US = 480_000_000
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
    faults = _faults_between(hosts, began_us - _BEFORE_US, began_us + _AFTER_US, "just before")
    if (
        not faults and not odd
    ):  # The job may have been waiting for a checkpoint when the fault came.
        faults = _faults_between(hosts, began_us, began_us + _LATER_US, "while the job waited")
    # If the two kinds of evidence agree on a node, another node's fault is a coincidence.
    faults = {host: faults[host] for host in faults if host in odd} or faults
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
    if len(odd) != 1:
        return (
            "several of its nodes have idle GPUs"
            if odd
            else "all its GPUs look alike, and none of its nodes had a fault"
        )
    [(host, stopped)] = odd.items()
    if len(stopped) > waiting:
        return "most of its GPUs are idle"
    if len(stopped) == len(hosts[host]) > 1:
        return Suspect([host.name], [], f"the GPUs of {host.name} are idle, while the others wait")
    reason = f"{place_of(host, stopped)} is idle, while the others wait"
    return Suspect([host.name], [rank.gpu.tags["id"] for rank in stopped], reason)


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
    hosts: Iterable[Host], since_us: int, until_us: int, when: str
) -> dict[Host, tuple[str, list[str]]]:
    """Return what happened to each host that had a fault in a period, and the GPUs concerned."""
    found = ((host, _fault_between(host, since_us, until_us, when)) for host in hosts)
    return {host: fault for host, fault in found if fault}


def _fault_between(
    host: Host, since_us: int, until_us: int, when: str
) -> tuple[str, list[str]] | None:
    def is_near(time_us: int) -> bool:
        return since_us <= time_us <= until_us

    if host.silent_alert() and is_near(host.last_seen_us):
        return f"went silent {when}", []
    alerts = [*host.recent_faults, *(each.alert for each in host.alerts.values())]
    near = (each for each in alerts if is_near(int(each.values.get("since_us", each.time_us))))
    if alert := max(filter(_can_stop_a_job, near), key=lambda each: each.rank, default=None):
        message, gpu = (
            shorten(str(alert.values.get("message", alert.tags["rule"])), 200),
            host.gpu_of(alert),
        )
        where = f" on GPU {gpu.tags['index']}" if gpu and "index" in gpu.tags else ""
        return f"had a fault{where} {when} ({message})", [gpu.tags["id"]] if gpu else []
    for name, port in host.ports.items():
        if any(map(is_near, port.drops_us)):
            return f"lost the link of its port {name} {when}", []
    return None


def _can_stop_a_job(alert: Record) -> bool:
    if not is_fault_of_node(alert) or alert.tags["entity"] == "component" or is_host_silent(alert):
        return False
    return alert.rank == 2 or (
        alert.rank == 1 and alert.tags["rule"].startswith(_STOPPING_WARNINGS)
    )
