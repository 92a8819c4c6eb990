"""Answers the questions that commands and pages ask of the server. It changes nothing."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from gpustream import hostlist
from gpustream.alerts.selection import AlertFilter, concerns_gpu, is_on_gpu, select_hosts
from gpustream.alerts.silences import Silence
from gpustream.errors import GpustreamError
from gpustream.records import Record, is_firing
from gpustream.server.cluster import Cluster
from gpustream.server.hosts import STATUSES, Firing, Gpu, Host
from gpustream.server.link import PipelineLink
from gpustream.server.store import history, jobs
from gpustream.server.store.database import Database
from gpustream.server.store.history import Entry, Search
from gpustream.wording import shorten

MOST_HOSTS_IN_A_SEARCH = 1000
_MOST_SAMPLES_IN_OVERVIEW, _MOST_JOBS_IN_OVERVIEW = 2048, 100
_MOST_BLIND_SPOTS = 8


class Reports:
    """This gives the present from memory, and the past from the database."""

    def __init__(
        self,
        cluster: Cluster,
        db: Database,
        link: PipelineLink,
        own_blind_spots: Callable[[], list[str]],
    ) -> None:
        self.cluster, self.read = cluster, db.read
        self.own_blind_spots = own_blind_spots
        """This gives the reasons why the server itself may not be hearing of every fault."""
        self._link = link

    def firing(self, hosts: Iterable[Host] | None = None) -> list[Record]:
        """Return the firing alerts of these hosts, or of all, as they are listed."""
        alerts: Iterable[Firing] = self.cluster.alerts.firing.values()
        if hosts is not None:
            alerts = dict.fromkeys(each for host in hosts for each in host.alerts.values())
        return list(map(self.cluster.listed, alerts))

    def alerts(self, wanted: AlertFilter) -> dict[str, object]:
        """Return what `gpustream alerts` needs in order to say whether some hosts are healthy.

        The keys are those of an agent's answer. The hosts are those of the filter's hosts and GPUs.
        """
        hosts, blind, gpus = self.hosts(wanted.hosts), self.own_blind_spots(), []
        if wanted.hosts:
            known = self.cluster.hosts.by_name
            lists = tuple(name for name in wanted.hosts if name not in known)
            names = select_hosts(lists).names - known.keys() if lists else ()
            if names or not hosts:
                blind.append(f"the server has never heard of {_shortly(names or wanted.hosts)}")
        if wanted.gpus:
            found = {host: _gpus_named(host, wanted.gpus) for host in hosts}
            gpus = [gpu.tags for of_host in found.values() for gpu in of_host]
            hosts = [host for host in hosts if found[host] or _has_alert_on(host, wanted.gpus)]
            now = time.monotonic()
            blind += (
                f"{host.name} has no current reading of GPU {gpu.tags.get('index', gpu.tags['id'])}"
                for host, of_host in found.items()
                for gpu in of_host
                if not host.reading_of(gpu, now) and not host.blind_spot(now)
            )
        is_narrow = bool(wanted.hosts or wanted.gpus)
        alerts = self.firing(hosts if is_narrow else None)
        if wanted.gpus:
            alerts = [self._naming_gpus(alert, wanted.gpus) for alert in alerts]
        return {
            "alerts": alerts,
            "blind": blind + self.blind_spots(hosts, is_narrow),
            "gpus": gpus,
            "failing": [name for name, _ in self.failing_sinks()],
            "rules": None,
        }

    def _naming_gpus(self, alert: Record, names: tuple[str, ...]) -> Record:
        """Add to a lost GPU's alert the tags by which the user has named that GPU."""
        host = self.cluster.hosts.by_name.get(alert.tags["host"])
        gpu = (
            next((each for each in _gpus_named(host, names) if each.has(alert)), None)
            if host
            else None
        )
        if not gpu or any(concerns_gpu(alert, name) for name in names):
            return alert
        return Record("alert", alert.time_us, alert.tags | gpu.tags, alert.values)

    def hosts(self, lists: tuple[str, ...]) -> list[Host]:
        """Return the hosts in these lists, such as `n[01-04]` or `gpu-*`, or else all the nodes."""
        table = self.cluster.hosts
        if not lists:
            return table.nodes()
        if all(name in table.by_name for name in lists):
            return [table.by_name[name] for name in dict.fromkeys(lists)]
        try:
            selection = select_hosts(lists)
        except ValueError as error:
            raise GpustreamError(f"the hosts cannot be read: {error}") from None
        found = (host for name, host in table.by_name.items() if selection.includes(name))
        return sorted(found, key=lambda host: host.order)

    def blind_spots(self, hosts: list[Host], are_named: bool = False) -> list[str]:
        """Say on which of these hosts a fault could be going unnoticed, and why.

        A node that has stopped cleanly is no blind spot of its cluster, unless it was asked about.
        """
        now, by_reason, running = time.monotonic(), defaultdict(list), 0
        for host in hosts:
            if are_named or host.status(now) != "stopped":
                running += 1
                if spot := host.blind_spot(now):
                    by_reason[spot].append(host.name)
        if not running and not are_named:
            return ["every node has stopped" if hosts else "the server knows no node"]
        largest_first = sorted(by_reason.items(), key=lambda pair: -len(pair[1]))
        spots = [f"{_shortly(names)}: {why}" for why, names in largest_first[:_MOST_BLIND_SPOTS]]
        if others := [name for _, names in largest_first[_MOST_BLIND_SPOTS:] for name in names]:
            spots.append(f"{_shortly(others)}: `gpustream nodes` gives their reasons")
        return spots

    def failing_sinks(self) -> list[tuple[str, str]]:
        """Return the name and the last error of each of the server's sinks that is failing."""
        failing = (each for each in self._link.status_samples() if each.values.get("failing"))
        sinks = (each for each in failing if each.tags["role"] == "sink")
        return [(sink.tags["id"], str(sink.values.get("last_error", ""))) for sink in sinks]

    def has_pager(self) -> bool:
        """Return whether any of the server's sinks notifies people of alerts."""
        return any(sink.pages and "alert" in sink.kinds for sink in self._link.sinks())

    def nodes(self, lists: tuple[str, ...], only_needing_action: bool) -> list[dict[str, Any]]:
        """Return the rows of `gpustream nodes`."""
        now, hosts = time.monotonic(), self.hosts(lists)
        return [
            {
                "host": host.name,
                "status": host.status(now),
                "action": host.action(),
                "alerts": len(host.alerts),
                "gpus": host.gpu_count(),
                "last_seen_us": host.last_seen_us,
                "reason": host.reason(now),
            }
            for host in hosts
            if not only_needing_action or host.needs_action(now)
        ]

    async def history(self, search: Search) -> list[Entry]:
        """Return the entries that match, the latest first. The search's hosts may be lists."""
        if search.hosts:
            names = {host.name for host in self.hosts(search.hosts)}
            if not names.issuperset(search.hosts):  # A forgotten host still has its history.
                names |= select_hosts(search.hosts).names
            if not names:
                return []
            if len(names) > MOST_HOSTS_IN_A_SEARCH:
                raise GpustreamError(f"a search can name at most {MOST_HOSTS_IN_A_SEARCH:,} hosts")
            search = search._replace(hosts=tuple(names))
        return await self.read(history.find, search)

    async def overview(self) -> dict[str, object]:
        """Return what `gpustream top` shows. If not all GPUs fit, the worst hosts' do."""
        now, nodes = time.monotonic(), self.cluster.hosts.nodes()
        worst_first = sorted(nodes, key=lambda host: STATUSES.index(host.status(now)))
        samples = (_sample(host, gpu, now) for host in worst_first for gpu in host.gpus.values())
        shown = list(islice(filter(None, samples), _MOST_SAMPLES_IN_OVERVIEW))
        is_cut = len(shown) == _MOST_SAMPLES_IN_OVERVIEW
        search = jobs.JobSearch(only_running=True, limit=_MOST_JOBS_IN_OVERVIEW)
        return {
            "samples": shown,
            "left_out": sum(len(host.gpus) for host in nodes) - len(shown) if is_cut else 0,
            "nodes": len(nodes),
            "alerts": self.firing(),
            "components": self._link.status_samples(),
            "blind": self.own_blind_spots() + self.blind_spots(nodes),
            "jobs": [run.totals for run in await self.read(jobs.find, search)],
        }

    def effects_of(self, silence: Silence) -> dict[str, object]:
        """Return what whoever sets a silence must know: what it covers, and what it cannot."""
        table, firing = self.cluster.hosts.by_name, self.cluster.alerts.firing.values()
        hosts = [host for host in table.values() if silence.covers_host(host.name)]
        unknown = select_hosts(silence.hosts).names - table.keys() if silence.hosts else ()
        return {
            "hosts": len(hosts),
            "alerts": sum(
                silence.covers(each.current()) or self.cluster.silence_of(each) == silence
                for each in firing
            ),
            "unknown_hosts": _shortly(unknown),
            "paging_hosts": hostlist.compress(
                host.name for host in hosts if any(agent.pages for agent in host.agents())
            ),
            "paging_pipelines": sorted(_paging_pipelines(table.values())),
        }


def records_of(entries: Iterable[Entry], search: Search) -> list[Record]:
    """Return the entries' firings and resolutions that lie in the period, the oldest first."""
    records = []
    for entry in entries:
        marks = entry.acknowledgement.values() if entry.acknowledgement else {}
        # The server may have got only an alert's resolution, which then stands for both.
        firing = entry.record if is_firing(entry.record) else None
        for record in filter(None, (firing, entry.resolution)):
            until_us = record.time_us if search.until_us is None else search.until_us
            if search.since_us <= record.time_us <= until_us:
                records.append(record.with_values(record.values | marks))
    return sorted(records, key=lambda record: record.time_us)


def _paging_pipelines(hosts: Iterable[Host]) -> set[str]:
    """Return the pipelines, such as a fleet's, that page for hosts on which they do not run."""
    senders = (sender for host in hosts for sender in host.senders.values())
    return {each.origin.partition("/")[0] for each in senders if each.pages and not each.is_agent}


def _gpus_named(host: Host, names: tuple[str, ...]) -> list[Gpu]:
    return [gpu for gpu in host.gpus.values() if any(is_on_gpu(gpu.tags, name) for name in names)]


def _has_alert_on(host: Host, names: tuple[str, ...]) -> bool:
    return any(concerns_gpu(each.alert, name) for each in host.alerts.values() for name in names)


def _sample(host: Host, gpu: Gpu, now: float) -> Record | None:
    """Return a GPU's latest reading as a sample, if it has one that is current."""
    if not (reading := host.reading_of(gpu, now)):
        return None
    limits = {
        "memory_total_bytes": gpu.memory_total_bytes,
        "power_limit_watts": gpu.power_limit_watts,
    }
    values = reading.values() | {name: limit for name, limit in limits.items() if limit}
    return Record("sample", reading.seconds * 1_000_000, gpu.tags, values)


def _shortly(hosts: Iterable[str]) -> str:
    return shorten(hostlist.compress(hosts), 200)
