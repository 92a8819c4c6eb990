"""Implements the `prometheus` sink, which serves `/metrics` and `/health`."""

import contextlib
import logging
import os
import platform
import re
import socket
import time
from pathlib import Path

from aiohttp import web
from isal import igzip

from gpustream import node
from gpustream.component import Check
from gpustream.formats.prometheus.dialect import Dialect, ScrapeInput
from gpustream.formats.prometheus.native import SILENCED_TAGS, Native, write_alerts
from gpustream.formats.prometheus.scrapers import Scrapers
from gpustream.formats.prometheus.tally import Key, Tally
from gpustream.formats.prometheus.text import CONTENT_TYPE, Page, labels
from gpustream.net import server
from gpustream.net.listen_options import Address, Listen, ListenOptions
from gpustream.records import Record
from gpustream.sinks.base import View, ViewOptions
from gpustream.sinks.current import CurrentState
from gpustream.sinks.dialects import DialectOptions, choose_dialect, has_rules

logger = logging.getLogger(__name__)

# The page is cached until a record comes, but no longer than this, since values also go stale.
_PAGE_SECONDS = 0.5
_ACCEPTS_GZIP = re.compile(r"(?:^|,)\s*gzip\s*(?:$|,|;(?!\s*q=0(?:\.0*)?\s*(?:$|,)))", re.I)


class PrometheusOptions(DialectOptions, ViewOptions, ListenOptions):
    """These are the options of the `prometheus` sink."""

    listen: Listen = Address("127.0.0.1", 9400)
    process_metrics: bool = False
    """Whether to add `process_*` and `python_info`, which describe the agent's main process."""

    def __post_init__(self) -> None:
        self.check_dialect()


class Prometheus(View):
    """This view serves the latest values, event counts and firing alerts to scrapers."""

    options: PrometheusOptions

    def __init__(self, options: PrometheusOptions) -> None:
        super().__init__(options)
        self._dialect: Dialect = Native()
        self._tally = Tally()
        self._scrapers = Scrapers(self._tally)
        self._has_rules = False
        self._logged_problem: str | None = None
        self._listener: socket.socket | None = None
        self._cached_page: tuple[int, float, dict[bool, bytes]] = (-1, 0.0, {})
        """This holds the version of the state that was rendered, the time of that, and the bodies
        by whether they are compressed."""

    def check(self, check: Check) -> None:
        options = self.options
        check.claim(
            ("listen", options.listen), "something else in the pipeline listens here", "listen"
        )
        self._dialect = choose_dialect(options, check)()
        # A drop-in has no rules, and must serve nothing that the program it replaces does not.
        self._has_rules = has_rules(check)

    async def probe(self, host: str) -> str:
        return server.try_binding(self.options.listen)

    def claim(self, stack: contextlib.ExitStack) -> None:
        self._listener = stack.enter_context(server.bind(self.options.listen))

    def reclaim(self, stack: contextlib.ExitStack) -> None:
        self.claim(stack)

    def inherit(self, old: View) -> None:
        if isinstance(old, Prometheus):
            self._tally, self._scrapers = old._tally, old._scrapers

    def observe(self, records: list[Record]) -> None:
        now = time.monotonic()
        for record in records:
            if record.kind == "event":
                self._tally.add(record)
            self._dialect.observe(record, self._tally, now)

    async def serve(self, current: CurrentState) -> None:
        async def health(request: web.BaseRequest) -> web.Response:
            return server.health_response(current.stall() or self._problem(current))

        async def index(request: web.BaseRequest) -> web.Response:
            return web.Response(text="gpustream: see /metrics and /health\n")

        async def metrics(request: web.BaseRequest) -> web.Response:
            # An empty page would look like a healthy scrape.
            if problem := self._problem(current):
                return server.health_response(problem)
            use_gzip = bool(_ACCEPTS_GZIP.search(request.headers.get("Accept-Encoding", "")))
            headers = {"Content-Type": CONTENT_TYPE, "Vary": "Accept-Encoding"}
            if use_gzip:
                headers["Content-Encoding"] = "gzip"
            body = self._body(current, use_gzip, self._note_scrape(request))
            return web.Response(body=body, headers=headers)

        routes = {
            ("GET", "/metrics"): metrics,
            ("GET", "/health"): health,
            # RDC's plugin serves its metrics on every path, so its users may scrape the root.
            ("GET", "/"): metrics if self.options.dialect == "rdc" else index,
        }
        name, not_found = str(self.options.name), "There are /metrics and /health"
        listener, self._listener = self._listener or server.bind(self.options.listen), None
        await server.Server(name, self.options, routes, not_found).run(listener)

    def render(self, current: CurrentState, unseen: frozenset[Key] = frozenset()) -> bytes:
        """Return the text of `/metrics`. The event counts in `unseen` are given as 0."""
        page = Page()
        alerts = [
            a.with_tags(SILENCED_TAGS) if current.is_silenced(a) else a for a in current.alerts()
        ]
        records = current.samples(), alerts, current.jobs()
        is_blind = bool(current.blind_spots()) if self._has_rules else None
        present = ScrapeInput(*records, self._tally, time.monotonic(), unseen, is_blind)
        self._dialect.write(page, present)
        # Behind Kafka or a replay, alerts come with no rule in this pipeline.
        is_relayed = any(alert.tags["entity"] != "component" for alert in present.alerts)
        if self.options.dialect != "gpustream" and (self._has_rules or is_relayed):
            write_alerts(page, present)
        if self._tally.evicted:
            about = "Counts of events that were dropped to make room for others"
            family = page.family("gpustream_event_counts_evicted_total", "counter", about)
            family[""] = self._tally.evicted
        if self.options.process_metrics:
            _write_process(page)
        return page.encode()

    def _problem(self, current: CurrentState) -> str | None:
        """Return why the dialect's options leave nothing to serve, if they do, and log it once."""
        # Gathering the samples is much of a scrape's work, and no other setting rules them out.
        if not (self.options.dcgm and self.options.dcgm.devices == "i"):
            return None
        problem = self._dialect.problem(current.samples())
        if problem and problem != self._logged_problem:
            logger.error("%s: %s", self.options.name, problem)
        self._logged_problem = problem
        return problem

    def _note_scrape(self, request: web.BaseRequest) -> frozenset[Key]:
        """Note who is scraping, and return the event counts that this scraper must first see at
        0."""
        if request.method == "HEAD":
            return frozenset()
        # Prometheus, vmagent and the OpenTelemetry Collector all send this header.
        timeout = request.headers.get("X-Prometheus-Scrape-Timeout-Seconds")
        scraper = hash((request.remote, request.headers.get("User-Agent"), timeout))
        return self._scrapers.note_scrape(scraper, is_prometheus=timeout is not None)

    def _body(self, current: CurrentState, use_gzip: bool, unseen: frozenset[Key]) -> bytes:
        """Return the body for a scrape, from the cache if that is still good."""
        if unseen:  # This page is for one scraper, so it is not cached.
            body = self.render(current, unseen)
            return igzip.compress(body, compresslevel=1) if use_gzip else body
        version, made, bodies = self._cached_page
        if version != current.version or time.monotonic() - made > _PAGE_SECONDS:
            bodies = {False: self.render(current)}
            self._cached_page = current.version, time.monotonic(), bodies
        if use_gzip not in bodies:
            bodies[True] = igzip.compress(bodies[False], compresslevel=1)
        return bodies[use_gzip]


def _write_process(page: Page) -> None:
    """Add the agent's use of resources, under the names that Prometheus's own clients use."""
    if (usage := node.usage(os.getpid())).resident_bytes:
        for name, about, value in (
            ("cpu_seconds_total", "CPU time used", time.process_time()),
            ("resident_memory_bytes", "Resident memory", usage.resident_bytes),
            ("virtual_memory_bytes", "Address space", usage.virtual_bytes),
            ("start_time_seconds", "When it started", usage.started),
            ("open_fds", "Open descriptors", sum(1 for _ in Path("/proc/self/fd").iterdir()) - 1),
            ("max_fds", "The limit on those", os.sysconf("SC_OPEN_MAX")),
        ):
            kind = "counter" if name.endswith("_total") else "gauge"
            page.family(f"process_{name}", kind, about)[""] = value
    python = dict(
        zip(("major", "minor", "patchlevel"), platform.python_version_tuple(), strict=True)
    )
    python |= {"implementation": platform.python_implementation()}
    python |= {"version": platform.python_version()}
    page.family("python_info", "gauge", "The interpreter")[labels(python)] = 1
