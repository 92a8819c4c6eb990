"""Finds the GPUs and nodes that are unlike their peers in one job, at one moment.

Utilisation is not compared: in synchronous training all ranks slow down together, and a job may
give its ranks unequal work by design. A GPU with more work draws more power, and so runs hotter and
at a lower clock. That is no fault either, so a GPU counts only if its power does not explain it.
"""

from collections import defaultdict
from statistics import median
from typing import NamedTuple

from gpustream.server.hosts import Host
from gpustream.server.job_watch.view import Rank, by_host
from gpustream.server.readings import Reading

_LEAST_PEERS = 3
_BUSY_PERCENT = 50
_SLOW_CLOCK, _THROTTLED_CLOCK = 0.85, 0.95
_AT_POWER_LIMIT, _MORE_POWER = 0.93, 1.1
_HOTTER_CELSIUS, _HOT_CELSIUS = 18, 80
_SLOW_LINK_RULES = {"pcie_narrow": "narrow", "pcie_slow": "slow"}


class Finding(NamedTuple):
    """This says how one node, or some of its GPUs, differ from their peers."""

    ranks: list[Rank]
    """This is empty if it is the whole node."""
    what: str


class _Usual(NamedTuple):
    """This is what the job's busy GPUs of one model are like."""

    clock_mhz: float
    watts: float
    celsius: float
    limit_watts: float


def find(ranks: list[Rank]) -> dict[Host, Finding] | None:
    """Return what differs on each host, or None if the job is not working just now."""
    by_model = defaultdict(list)
    for rank in ranks:
        if (reading := rank.reading) and is_busy(rank):
            by_model[rank.gpu.tags.get("model")].append((rank, reading))
    busy = [reading for pairs in by_model.values() for _, reading in pairs]
    if len(busy) < max(_LEAST_PEERS, len(ranks) / 2):
        return None
    differences: dict[Host, list[tuple[Rank, str]]] = defaultdict(list)
    for pairs in (pairs for pairs in by_model.values() if len(pairs) >= _LEAST_PEERS):
        usual = _usual(pairs)
        odd = [
            (rank, what) for rank, reading in pairs if (what := _difference(rank, reading, usual))
        ]
        for rank, what in odd if len(odd) <= len(pairs) / 2 else ():
            differences[rank.host].append((rank, what))
    hosts = by_host(ranks)
    findings = _slow_networks(list(hosts))
    for host, odd in differences.items():
        is_whole = len(hosts) > 1 and len(odd) > 1 and len(odd) >= 0.75 * len(hosts[host])
        findings[host] = Finding([] if is_whole else [rank for rank, _ in odd], odd[0][1])
    return findings


def is_busy(rank: Rank) -> bool:
    """Return whether a GPU is working hard enough to be compared with its peers."""
    return bool(rank.reading and rank.reading.util_percent >= _BUSY_PERCENT)


def _usual(pairs: list[tuple[Rank, Reading]]) -> _Usual:
    def middle(values: list[float], share: float = 0.5) -> float:
        known = sorted(value for value in values if value >= 0)
        return known[int(share * len(known))] if known else float("nan")

    # With two nodes, the odd one is half the job. So the clock is taken from the faster half, and
    # the power from the cooler one.
    coolest_first = sorted(pairs, key=lambda pair: pair[1].celsius if pair[1].celsius >= 0 else 0)
    cooler = coolest_first[: (len(pairs) + 1) // 2]
    return _Usual(
        middle([reading.clock_mhz for _, reading in pairs], 0.6),
        middle([reading.watts for _, reading in cooler]),
        middle([reading.celsius for _, reading in pairs], 0.4),
        middle([rank.gpu.power_limit_watts or -1 for rank, _ in pairs], 0.6),
    )


def _difference(rank: Rank, reading: Reading, usual: _Usual) -> str | None:
    """Say how a busy GPU differs from its peers. A comparison with what is unknown is false."""
    is_usual = (
        reading.clock_mhz >= _THROTTLED_CLOCK * usual.clock_mhz and reading.celsius < _HOT_CELSIUS
    )
    if is_usual and not rank.host.alerts:  # Nearly every GPU is, and a cluster has many.
        return None
    rules = {
        each.alert.tags["rule"] for each in rank.host.alerts.values() if rank.gpu.has(each.alert)
    }
    clocks = f"{reading.clock_mhz:,.0f} MHz against {usual.clock_mhz:,.0f}"
    temperatures = f"{reading.celsius:.0f} °C against {usual.celsius:.0f}"
    limit = rank.gpu.power_limit_watts
    is_slow = reading.clock_mhz < _SLOW_CLOCK * usual.clock_mhz
    if is_slow and limit and limit < 0.9 * usual.limit_watts:
        return (
            f"runs at {clocks}, with a power limit of {limit:.0f} W against {usual.limit_watts:.0f}"
        )
    is_hot = reading.celsius >= max(usual.celsius + _HOTTER_CELSIUS, _HOT_CELSIUS)
    if "slowdown" in rules and reading.clock_mhz < _THROTTLED_CLOCK * usual.clock_mhz:
        return f"is throttled to {clocks}" + (f", at {temperatures}" if is_hot else "")
    if slow_link := rules & _SLOW_LINK_RULES.keys():
        return f"has a {_SLOW_LINK_RULES[min(slow_link)]} PCIe link"
    if reading.watts > _MORE_POWER * usual.watts:
        return None
    if is_slow and not (limit and reading.watts >= _AT_POWER_LIMIT * limit):
        return f"runs at {clocks}" + (f", and at {temperatures}" if is_hot else "")
    if not is_hot:
        return None
    return (
        f"is at {reading.celsius:.0f} °C while its peers are at {usual.celsius:.0f} °C, although "
        "it draws no more power"
    )


def _slow_networks(hosts: list[Host]) -> dict[Host, Finding]:
    """Find the nodes with a port that is slower than the slowest on most of the job's nodes.

    A port that is down has an alert of its own, and one that serves no GPU may be slower by design.
    """
    slowest = {}
    for host in hosts:
        used = (each for each in host.ports.values() if each.tags.get("role") != "other")
        if rates := [(port.rate_gbps, port.tags["id"]) for port in used if port.rate_gbps]:
            slowest[host] = min(rates)
    usual = median(rate for rate, _ in slowest.values()) if len(slowest) >= _LEAST_PEERS else 0
    return {
        host: Finding([], f"has the port {name} at {rate:,.0f} Gb/s against {usual:,.0f}")
        for host, (rate, name) in slowest.items()
        if rate < usual
    }
