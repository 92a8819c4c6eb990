"""Gathers what the pages about the whole cluster show."""

from typing import Any, get_args

from aiohttp import web

from gpustream.node import now_us
from gpustream.records import SEVERITIES
from gpustream.server.hosts import STATUSES
from gpustream.server.reports import Reports
from gpustream.server.store import history, inventory, jobs, offenders, usage
from gpustream.server.store.history import Kind, Search
from gpustream.server.web import causes, node_map, requests
from gpustream.server.web.rendering import Page, Views, redirect, url
from gpustream.server.web.requests import choice

_MOST_GROUPS, _MOST_LATEST_FAULTS, _PAGE_ROWS, _MOST_USAGE_ROWS = 40, 12, 100, 500
_LATEST_ALERTS_READ = 600
_KINDS: dict[str, tuple[Kind, ...]] = {
    "alerts": ("alert",),
    "faults": ("fault",),
    "everything": get_args(Kind),
}


class Pages:
    """Each view is given the request, and the name of whoever has sent it."""

    def __init__(self, reports: Reports) -> None:
        self._reports, self._cluster = reports, reports.cluster

    def routes(self) -> Views:
        """Return the views by their routes."""
        return {
            ("GET", "/"): self._overview,
            ("GET", "/history"): self._history,
            ("GET", "/jobs"): self._jobs,
            ("GET", "/offenders"): self._offenders,
            ("GET", "/usage"): self._usage,
            ("GET", "/usage.csv"): self._usage,
            ("GET", "/silences"): self._silences,
            ("GET", "/find"): self._find,
        }

    async def silences_page(self, form: dict[str, str], error: str = "") -> Page:
        """Return the list of silences, under a form that is filled in like this."""
        silences = sorted(self._cluster.silences, key=lambda silence: -silence.since_us)
        made = next((each for each in silences if each.id == form.get("made")), None)
        content: dict[str, Any] = {"silences": silences, "form": form, "error": error}
        content["effects"] = made and self._reports.effects_of(made)
        content["has_pager"] = self._reports.has_pager()
        content["ended"] = await self._reports.read(inventory.ended_silences, 20)
        return Page("silences.html", "Silences", content, 400 if error else 200)

    async def _overview(self, request: web.BaseRequest, user: str) -> Page:
        query, reports, cluster = request.query, self._reports, self._cluster
        colouring = choice(query, "colour", get_args(node_map.Colouring))
        status = choice(query, "status", STATUSES) if query.get("status") else None
        lists = requests.all_of(request, "host")
        latest = causes.bursts(await reports.history(Search(limit=_LATEST_ALERTS_READ)))
        hosts = [host for host in reports.hosts(lists) if host.is_node]
        drawn = await node_map.draw(hosts, colouring, status)
        firing = list(cluster.alerts.firing.values())
        if lists:
            firing = [each for host in hosts for each in host.alerts.values()]
        groups = causes.groups(cluster, firing)
        content: dict[str, Any] = {"map": drawn, "colouring": colouring, "status": status}
        content |= {"groups": groups[:_MOST_GROUPS], "more_groups": len(groups[_MOST_GROUPS:])}
        content |= {
            "latest": latest[:_MOST_LATEST_FAULTS],
            "statuses": STATUSES,
            "scales": node_map.SCALES,
        }
        content |= {"has_nodes": bool(cluster.hosts.nodes()), "address": request.url.origin()}
        content["blind_spots"] = reports.blind_spots(hosts)
        content["is_simulated"] = any(host.is_simulated for host in hosts)
        count = drawn.totals.needing_action
        return Page("overview.html", f"({count:,}) Overview" if count else "Overview", content)

    async def _history(self, request: web.BaseRequest, user: str) -> Page:
        query = request.query
        search = Search(
            _KINDS[choice(query, "kind", list(_KINDS))],
            choice(query, "severity", SEVERITIES),
            requests.all_of(request, "host"),
            requests.all_of(request, "gpu"),
            jobs=requests.all_of(request, "job"),
            text=query.get("q", ""),
            since_us=requests.time_us(query, "since") or 0,
            until_us=requests.time_us(query, "until"),
            limit=_PAGE_ROWS + 1,
        )
        if before_id := requests.number(query, "before", 0, 2**63 - 1):
            search = search._replace(before_id=before_id)
        entries = await self._reports.history(search)
        older = None
        if len(entries) > _PAGE_ROWS:
            older = str(request.rel_url.update_query(before=entries[_PAGE_ROWS - 1].id))
        content = {
            "entries": entries[:_PAGE_ROWS],
            "older": older,
            "is_search": any(query.values()),
        }
        return Page("history.html", "History", content)

    async def _jobs(self, request: web.BaseRequest, user: str) -> Page:
        names = (request.query.get(name, "").strip() for name in ("id", *get_args(usage.By)))
        job_id, owner, account, namespace = names
        search = jobs.JobSearch(job_id, owner, account, namespace, limit=_PAGE_ROWS)
        runs = await self._reports.read(jobs.find, search)
        return Page("jobs.html", "Jobs", {"runs": runs, "is_cut": len(runs) == _PAGE_ROWS})

    async def _offenders(self, request: web.BaseRequest, user: str) -> Page:
        by = choice(request.query, "by", get_args(offenders.By))
        until_us = requests.time_us(request.query, "until") or now_us()
        ranking = await self._reports.read(offenders.rank, by, until_us, 30)
        days = history.HALF_LIFE_US // 86_400_000_000
        content = {"ranking": ranking, "by": by, "half_life_days": days}
        return Page("offenders.html", "Repeat offenders", content)

    async def _usage(self, request: web.BaseRequest, user: str) -> Page | web.Response:
        query = {"since": "30d"} | dict(request.query)
        by = choice(query, "by", get_args(usage.By))
        since_us = requests.time_us(query, "since") or 0
        until_us = requests.time_us(query, "until") or usage.END_OF_TIME_US
        rows = await self._reports.read(usage.report, by, since_us, until_us)
        if request.path.endswith(".csv"):
            return web.Response(
                body=usage.as_csv(by, rows),
                content_type="text/csv",
                charset="utf-8",
                headers={"Content-Disposition": f'attachment; filename="gpu-usage-by-{by}.csv"'},
            )
        order = choice(query, "order", usage.Usage._fields[1:])
        rows.sort(key=lambda row: -getattr(row, order))
        content = {"rows": rows, "most_rows": _MOST_USAGE_ROWS, "by": by, "order": order}
        content |= {"since": query["since"], "until": query.get("until", "")}
        return Page("usage.html", "Usage", content)

    async def _silences(self, request: web.BaseRequest, user: str) -> Page:
        form = dict(request.query)
        if key := form.get("cause"):
            # A list of thousands of hosts would not fit into a link.
            firing = self._cluster.alerts.firing.values()
            for group in (each for each in causes.groups(self._cluster, firing) if each.key == key):
                form = {"host": group.hosts, "rule": group.example.tags["rule"]} | form
        return await self.silences_page(form)

    async def _find(self, request: web.BaseRequest, user: str) -> web.Response:
        """Go to the node, job or GPU that has this name, or else search the history for it."""
        text, read = request.query.get("q", "").strip(), self._reports.read
        if not text:
            return redirect("/")
        if text in self._cluster.hosts.by_name:
            return redirect(url("/node", host=text))
        if await read(jobs.find, jobs.JobSearch(text, limit=1)):
            return redirect(url("/job", id=text))
        if await read(inventory.stays_of_board, text):
            return redirect(url("/gpu", serial=text))
        if "*" in text or "[" in text:
            return redirect(url("/", host=text))
        return redirect(url("/history", q=text, kind="everything"))
