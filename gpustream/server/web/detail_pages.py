"""Gathers what the pages about one node, one GPU and one job show."""

import math
import time
from typing import Any, NamedTuple, get_args

from aiohttp import web

from gpustream.net.server import RequestRefused
from gpustream.node import now_us
from gpustream.records import Record
from gpustream.server.hosts import Gpu, Host, Status, board_of
from gpustream.server.readings import KEPT_SECONDS, Reading
from gpustream.server.reports import Reports
from gpustream.server.store import history, inventory, jobs
from gpustream.server.store.history import Entry, Kind, Search
from gpustream.server.web import causes, charts, node_map, requests
from gpustream.server.web.charts import Charts, Track
from gpustream.server.web.rendering import Page, Views
from gpustream.wording import shorten

_MOST_ENTRIES, _MOST_JOBS, _MOST_JOBS_SEARCHED, _MOST_RUNS = 25, 10, 200, 20
_MOST_CHARTED_GPUS, _MOST_HOST_ROWS, _MOST_FAULTS_MARKED = 128, 256, 200
_FAULTS: tuple[Kind, ...] = ("alert", "fault")
_ALL_BUT_JOBS = tuple(kind for kind in get_args(Kind) if kind != "job")


class GpuRow(NamedTuple):
    """This is one GPU as it is now."""

    gpu: Gpu
    status: Status
    reading: Reading | None


class DetailPages:
    """Each view is given the request, and the name of whoever has sent it."""

    def __init__(self, reports: Reports) -> None:
        self._reports, self._cluster, self._read = reports, reports.cluster, reports.read

    def routes(self) -> Views:
        """Return the views by their routes."""
        return {
            ("GET", "/node"): self._node,
            ("GET", "/gpu"): self._gpu,
            ("GET", "/job"): self._job,
        }

    async def _node(self, request: web.BaseRequest, user: str) -> Page:
        name = request.query.get("host", "")
        search = Search(_ALL_BUT_JOBS, hosts=(name,), limit=_MOST_ENTRIES)
        content: dict[str, Any] = {"host_name": name, "entries": await self._find(search)}
        content["jobs"] = await self._read(jobs.on_host, name, 0, 2**62, _MOST_JOBS)
        faults = await self._recent_faults(search)
        content["host"] = host = self._cluster.hosts.by_name.get(name)
        if not (host or content["entries"] or content["jobs"]):
            raise RequestRefused(404, f"the server knows no host {shorten(name, 80)!r}")
        if host:
            now, gpus = time.monotonic(), node_map.gpus_in_order(host)
            content |= {"status": host.status(now), "reason": host.reason(now)}
            content |= {"action": host.action(), "agents": host.agents()}
            content |= {"blind_spot": host.blind_spot(now)}
            content["ports"] = list(host.ports.values())
            content["rows"] = [_row(host, gpu, now) for gpu in gpus]
            content["groups"] = causes.groups(self._cluster, host.alerts.values())
            content["charts"] = charts.draw([_track(host, gpu) for gpu in gpus], faults)
        return Page("node.html", name, content)

    async def _gpu(self, request: web.BaseRequest, user: str) -> Page:
        query, hosts = request.query, self._cluster.hosts.by_name
        board, name, gpu_id = (query.get(key, "") for key in ("serial", "host", "id"))
        # A kernel log may name a GPU only by its address.
        for known in hosts[name].gpus.values() if name in hosts else ():
            if gpu_id in (known.tags["id"], known.tags.get("pci")):
                board, gpu_id = board_of(known.tags), known.tags["id"]
        board = board or await self._read(inventory.board_last_seen_as, name, gpu_id)
        stays = await self._read(inventory.stays_of_board, board) if board else []
        if stays and not name:
            name, gpu_id = stays[0].tags["host"], stays[0].tags["id"]
        # A GPU with no serial number or UUID can be followed only within its slot.
        search = Search(_ALL_BUT_JOBS, gpus=(board or gpu_id,), limit=_MOST_ENTRIES)
        search = search if board else search._replace(hosts=(name,))
        entries, faults = await self._find(search), await self._recent_faults(search)
        ran = await self._read(jobs.on_host, name, 0, 2**62, _MOST_JOBS_SEARCHED)
        host = hosts.get(name)
        gpu = host.gpus.get(gpu_id) if host else None
        if not (gpu or stays or entries):
            raise RequestRefused(404, "the server knows no such GPU")
        tags = gpu.tags if gpu else stays[0].tags if stays else entries[0].record.tags
        content: dict[str, Any] = {"tags": tags, "board": board, "stays": stays, "row": None}
        content |= {
            "entries": entries,
            "jobs": [j for j in ran if gpu_id in _devices(j)][:_MOST_JOBS],
        }
        if host and gpu:
            alerts = (each for each in host.alerts.values() if gpu.has(each.alert))
            content |= {"groups": causes.groups(self._cluster, alerts)}
            content |= {
                "row": _row(host, gpu, now := time.monotonic()),
                "node_status": host.status(now),
            }
            content["charts"] = charts.draw([_track(host, gpu)], faults)
        return Page("gpu.html", f"{tags['host']} GPU {tags.get('index', tags['id'])}", content)

    async def _job(self, request: web.BaseRequest, user: str) -> Page:
        job_id, number = request.query.get("id", ""), requests.number(request.query, "run", 0)
        runs = await self._read(jobs.find, jobs.JobSearch(job_id, limit=_MOST_RUNS))
        if not job_id or not runs:
            raise RequestRefused(404, f"the server knows no job {shorten(job_id, 80)!r}")
        # A link gives the run's number, or the time at which it started on one of its hosts.
        start_us = requests.number(request.query, "start", int(runs[0].totals.values["start_us"]))
        run = min(
            runs,
            key=lambda run: (
                run.number != number,
                abs(int(run.totals.values["start_us"]) - start_us),
            ),
        )
        job, parts = run.totals, await self._read(jobs.hosts_of_run, run.number)
        search = Search(_FAULTS, jobs=(job_id,), since_us=int(job.values["start_us"]))
        entries = await self._find(search._replace(limit=_MOST_ENTRIES))
        drawn, charted = self._charts_of_job(parts, await self._recent_faults(search))
        hosts = self._cluster.hosts.by_name
        now, names = time.monotonic(), (part.tags["host"] for part in parts[:_MOST_HOST_ROWS])
        content = {"job": job, "run": run, "runs": runs, "parts": parts[:_MOST_HOST_ROWS]}
        content |= {"statuses": {name: hosts[name].status(now) for name in names if name in hosts}}
        known = [hosts[name] for part in parts if (name := part.tags["host"]) in hosts]
        alerts = (each for host in known for each in host.alerts.values())
        own = [each for each in alerts if each.alert.tags.get("job_id") == job_id]
        is_running = job.values["state"] == "running"
        content |= {"groups": causes.groups(self._cluster, own) if is_running else []}
        content |= {
            "ports": {host.name: list(host.ports.values()) for host in known[:_MOST_HOST_ROWS]}
        }
        content |= {"entries": entries, "charts": drawn, "charted": charted}
        return Page("job.html", f"Job {job_id}", content)

    def _charts_of_job(self, parts: list[Record], faults: list[Record]) -> tuple[Charts, int]:
        """Return the charts of a job's GPUs while it held them, and how many GPUs they show."""
        held = [
            (host, host.gpus[device], part)
            for part in parts
            if (host := self._cluster.hosts.by_name.get(part.tags["host"]))
            for device in _devices(part)
            if device in host.gpus
        ]
        tracks = []
        for host, gpu, part in held[:: math.ceil(len(held) / _MOST_CHARTED_GPUS) or 1]:
            end = math.inf if part.values["state"] == "running" else part.time_us / 1e6
            track = _track(host, gpu, int(part.values["start_us"]) / 1e6)
            tracks.append(track._replace(readings=[r for r in track.readings if r.seconds <= end]))
        return charts.draw(tracks, faults), len(tracks) if len(tracks) < len(held) else 0

    async def _find(self, search: Search) -> list[Entry]:
        return await self._read(history.find, search)

    async def _recent_faults(self, search: Search) -> list[Record]:
        """Return the faults of the last hour that a search finds."""
        since_us = max(search.since_us, now_us() - KEPT_SECONDS * 1_000_000)
        recent = search._replace(kinds=_FAULTS, since_us=since_us, limit=_MOST_FAULTS_MARKED)
        return [entry.record for entry in await self._find(recent._replace(severity="warning"))]


def _row(host: Host, gpu: Gpu, now: float) -> GpuRow:
    return GpuRow(gpu, node_map.status_of_gpu(host, gpu, now), host.reading_of(gpu, now))


def _track(host: Host, gpu: Gpu, since_seconds: float = 0) -> Track:
    readings = gpu.readings.since(max(since_seconds, time.time() - KEPT_SECONDS))
    sender = host.senders.get(gpu.origin)
    return Track(gpu, readings, sender.interval if sender else 0)


def _devices(job: Record) -> list[str]:
    return str(job.values.get("devices", "")).split(",")
