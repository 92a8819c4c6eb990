"""Takes the agents' records, and answers commands in JSON. docs/reference/server.md has the routes.

The routes that an agent's control socket has too give answers of the same shape, so that a command
can ask either.
"""

import contextlib
from typing import get_args

import anyio
import msgspec
from aiohttp import web

from gpustream.alerts.selection import AlertFilter
from gpustream.alerts.silences import SilenceRequest
from gpustream.errors import GpustreamError
from gpustream.formats import jsonl
from gpustream.net.server import RequestRefused, Routes, json_response
from gpustream.node import now_us
from gpustream.records import SEVERITIES
from gpustream.server.operations import ClusterOperations
from gpustream.server.reports import Reports, records_of
from gpustream.server.store import jobs, offenders, usage
from gpustream.server.store.history import Search
from gpustream.server.web import requests
from gpustream.server.web.requests import all_of, choice, number, read_json
from gpustream.wording import shorten

MOST_RECORDS_IN_A_POST = 10_000
MOST_ROWS, MOST_OFFENDERS = 100_000, 1000
# A client that waits gets an answer this often, so that it can tell a quiet server from a dead one.
_BLANK_LINE_SECONDS, _LONG_POLL_SECONDS = 2.0, 4.0


class _Names(msgspec.Struct):
    """This is the body of a request to forget hosts."""

    hosts: list[str]


class _AlertIds(msgspec.Struct):
    """This is the body of a request to clear or to acknowledge alerts."""

    alert_ids: list[str]
    note: str = ""


class _SilenceId(msgspec.Struct):
    """This is the body of a request to end a silence."""

    id: str


class Api:
    """Each handler for people is given the name of whoever has sent the request."""

    def __init__(self, operations: ClusterOperations, reports: Reports) -> None:
        self._operations, self._reports = operations, reports

    def routes(self) -> Routes:
        """Return the routes that need the people's token."""
        return {
            ("GET", "/v1/alerts"): self._alerts,
            ("GET", "/v1/alerts/history"): self._history,
            ("GET", "/v1/alerts/follow"): self._follow,
            ("POST", "/v1/ack"): self._acknowledge,
            ("POST", "/v1/clear"): self._clear,
            ("GET", "/v1/nodes"): self._nodes,
            ("POST", "/v1/nodes/forget"): self._forget,
            ("GET", "/v1/offenders"): self._offenders,
            ("GET", "/v1/jobs"): self._jobs,
            ("GET", "/v1/job"): self._job,
            ("GET", "/v1/usage"): self._usage,
            ("GET", "/v1/silences"): self._silences,
            ("POST", "/v1/silences"): self._begin_silence,
            ("POST", "/v1/silences/end"): self._end_silence,
            ("GET", "/v1/overview"): self._overview,
            ("GET", "/v1/changes"): self._changes,
        }

    async def take_records(self, request: web.BaseRequest) -> web.Response:
        """Answer an agent's post, once its records are on disk."""
        body = await requests.read_body(request, requests.LARGEST_POST_BYTES)
        if body.count(b"\n") > MOST_RECORDS_IN_A_POST:
            raise RequestRefused(413, f"a post can have at most {MOST_RECORDS_IN_A_POST:,} records")
        lines = [line for line in body.split(b"\n") if line.strip()]
        try:
            receipt = await self._operations.take(lines, request.remote or "an agent")
        except GpustreamError as error:
            raise RequestRefused(503, str(error), {"Retry-After": "5"}) from None
        response = json_response(receipt._asdict())
        if len(lines) <= 1:  # The next heartbeat is far off, and there may be 10,000 such agents.
            response.force_close()
        return response

    async def _alerts(self, request: web.BaseRequest, user: str) -> web.Response:
        wanted = AlertFilter(hosts=all_of(request, "host"), gpus=all_of(request, "gpu"))
        return json_response(self._reports.alerts(wanted))

    async def _history(self, request: web.BaseRequest, user: str) -> web.Response:
        search = _search_of(request)
        entries = await self._reports.history(search._replace(limit=search.limit + 1))
        records = records_of(entries[: search.limit], search)
        return json_response({"alerts": records, "is_cut": len(entries) > search.limit})

    async def _follow(self, request: web.BaseRequest, user: str) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        reports, search = self._reports, _search_of(request)
        with reports.cluster.alerts.followers.follow() as changes:
            first = reports.firing()
            if "history" in request.query:
                first = records_of(await reports.history(search), search)
            with contextlib.suppress(anyio.EndOfStream, OSError):
                await response.prepare(request)
                await response.write(jsonl.encode_lines(first) or b"\n")
                while True:
                    records = []
                    with anyio.move_on_after(_BLANK_LINE_SECONDS):
                        records.append(await changes.receive())
                    await response.write(jsonl.encode_lines(records) or b"\n")
        return response

    async def _acknowledge(self, request: web.BaseRequest, user: str) -> web.Response:
        wanted, operations = await read_json(request, _AlertIds), self._operations
        alerts = dict.fromkeys(
            firing for name in wanted.alert_ids for firing in operations.alerts_named(name)
        )
        return json_response({"alerts": await operations.acknowledge(alerts, user, wanted.note)})

    async def _clear(self, request: web.BaseRequest, user: str) -> web.Response:
        wanted = await read_json(request, _AlertIds)
        outcomes = await self._operations.clear(set(wanted.alert_ids), user)
        return json_response({"outcomes": [outcome._asdict() for outcome in outcomes]})

    async def _nodes(self, request: web.BaseRequest, user: str) -> web.Response:
        reports, lists = self._reports, all_of(request, "host")
        rows = reports.nodes(lists, "needs_action" in request.query)
        blind = reports.blind_spots(reports.hosts(lists), bool(lists))
        return json_response(
            {"nodes": rows, "blind": blind, "own_blind": reports.own_blind_spots()}
        )

    async def _forget(self, request: web.BaseRequest, user: str) -> web.Response:
        wanted = await read_json(request, _Names)
        return json_response({"hosts": await self._operations.forget(wanted.hosts, user)})

    async def _offenders(self, request: web.BaseRequest, user: str) -> web.Response:
        query = request.query
        by, until_us = (
            choice(query, "by", get_args(offenders.By)),
            number(query, "until_us", now_us()),
        )
        limit = number(query, "limit", 50, MOST_OFFENDERS)
        ranking = await self._reports.read(offenders.rank, by, until_us, limit)
        return json_response({"offenders": [each.summary(by) for each in ranking]})

    async def _jobs(self, request: web.BaseRequest, user: str) -> web.Response:
        query = request.query
        limit = number(query, "limit", 200, MOST_ROWS)
        search = jobs.JobSearch(
            user=query.get("user", ""), only_running="running" in query, limit=limit + 1
        )
        records = [run.totals for run in await self._reports.read(jobs.find, search)]
        return json_response({"records": records[:limit], "is_cut": len(records) > limit})

    async def _job(self, request: web.BaseRequest, user: str) -> web.Response:
        job_id, read = request.query.get("id"), self._reports.read
        if not job_id or not (runs := await read(jobs.find, jobs.JobSearch(job_id, limit=20))):
            raise RequestRefused(404, f"the server knows no job {shorten(job_id or '', 80)!r}")
        records = [runs[0].totals, *await read(jobs.hosts_of_run, runs[0].number)]
        return json_response({"records": records, "other_runs": len(runs) - 1})

    async def _usage(self, request: web.BaseRequest, user: str) -> web.Response:
        query = request.query
        by = choice(query, "by", get_args(usage.By))
        period = number(query, "since_us", 0), number(query, "until_us", usage.END_OF_TIME_US)
        rows = await self._reports.read(usage.report, by, *period)
        return json_response({"usage": [row.summary(by) for row in rows]})

    async def _silences(self, request: web.BaseRequest, user: str) -> web.Response:
        silences = sorted(self._reports.cluster.silences, key=lambda silence: silence.since_us)
        return json_response({"silences": silences})

    async def _begin_silence(self, request: web.BaseRequest, user: str) -> web.Response:
        wanted = await read_json(request, SilenceRequest)
        silence = await self._operations.begin_silence(wanted, user)
        effects = self._reports.effects_of(silence)
        return json_response({"silence": silence, "is_kept": True, "effects": effects})

    async def _end_silence(self, request: web.BaseRequest, user: str) -> web.Response:
        wanted = await read_json(request, _SilenceId)
        return json_response({"silence": await self._operations.end_silence(wanted.id)})

    async def _overview(self, request: web.BaseRequest, user: str) -> web.Response:
        return json_response(await self._reports.overview())

    async def _changes(self, request: web.BaseRequest, user: str) -> web.Response:
        known = number(request.query, "after", 0)
        version = await self._reports.cluster.changes.wait(known, _LONG_POLL_SECONDS)
        return json_response({"version": version})


def _search_of(request: web.BaseRequest) -> Search:
    """Return the search of the alerts' history that a request's query describes."""
    query = request.query
    return Search(
        severity=choice(query, "severity", SEVERITIES),
        hosts=all_of(request, "host"),
        gpus=all_of(request, "gpu"),
        rules=all_of(request, "rule"),
        codes=all_of(request, "code"),
        since_us=number(query, "since_us", 0),
        until_us=number(query, "until_us", 0) if query.get("until_us") else None,
        limit=number(query, "limit", 1000, MOST_ROWS),
    )
