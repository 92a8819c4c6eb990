"""Implements the `prometheus` sink, which serves `/metrics` and `/health`."""

import contextlib
import logging
import os
import platform
import re
import socket
import time
from dataclasses import field
from pathlib import Path
from typing import Annotated, Literal

from aiohttp import web
from isal import igzip

from gpustream import node
from gpustream.component import Check
from gpustream.fields import outside, rdc
from gpustream.formats.prometheus import counters
from gpustream.formats.prometheus.dcgm import Dcgm, Style
from gpustream.formats.prometheus.dialect import Dialect, ScrapeInput
from gpustream.formats.prometheus.native import Native, write_alerts
from gpustream.formats.prometheus.rdc import Rdc
from gpustream.formats.prometheus.scrapers import Scrapers
from gpustream.formats.prometheus.tally import Key, Tally
from gpustream.formats.prometheus.text import CONTENT_TYPE, Page, labels
from gpustream.net import server
from gpustream.net.listen_options import Address, Listen, ListenOptions
from gpustream.options import FromText, OptionError, Options, Span, not_empty
from gpustream.records import Record
from gpustream.sinks.base import View, ViewOptions
from gpustream.sinks.current import CurrentState

logger = logging.getLogger(__name__)

# The page is cached until a record comes, but no longer than this, since values also go stale.
_PAGE_SECONDS = 0.5
_ACCEPTS_GZIP = re.compile(r"(?:^|,)\s*gzip\s*(?:$|,|;(?!\s*q=0(?:\.0*)?\s*(?:$|,)))", re.I)


def rdc_index(text: str) -> str:
    """Return a GPU's or partition's index as RDC writes it, such as `0` or `g0.1`."""
    if not (found := re.fullmatch(r"g?([0-9]{1,4})(?:\.([0-9]{1,2}))?", text.strip().lower())):
        raise ValueError("expected a GPU's index, or a partition such as g0.1")
    return f"g{int(found[1])}.{int(found[2])}" if found[2] else str(int(found[1]))


class DcgmStyle(Options):
    """These are the options of the `dcgm` dialect. Most mirror a flag of dcgm-exporter."""

    counters: Path | None = None
    """A counters file in dcgm-exporter's format. Default: dcgm-exporter's default counters."""
    rows: Annotated[tuple[str, ...], not_empty] | None = None
    """The lines of a counters file, in place of `counters`."""
    hostname_label: Literal["Hostname", "hostname", "none"] = "Hostname"
    """The name of the host's label; `none` leaves it out."""
    old_namespace: bool = False
    """Whether to use the labels `uuid`, `pod_name`, `pod_namespace` and `container_name`, as
    dcgm-exporter's `-o` does."""
    replace_blanks: bool = False
    """Whether to replace the blanks in `modelName` with hyphens, as
    `--replace-blanks-in-model-name` does."""
    devices: Literal["f", "g", "i"] = "f"
    """The devices to serve, as with `-d`: `g` for GPUs, `i` for their instances, and `f` for
    instances where a GPU has them and otherwise the GPU."""
    xid_window: Span = 300.0
    """How far `DCGM_EXP_XID_ERRORS_COUNT` looks back."""
    clock_events_window: Span = 300.0
    """How far `DCGM_EXP_CLOCK_EVENTS_COUNT` looks back."""

    def __post_init__(self) -> None:
        if self.counters and self.rows:
            raise OptionError("give either `counters` or `rows`", "rows")


class RdcStyle(Options):
    """These are the options of the `rdc` dialect."""

    fields: Annotated[tuple[Annotated[rdc.RdcField, FromText(rdc.find)], ...], not_empty] = field(
        default_factory=lambda: tuple(map(rdc.find, rdc.DEFAULT_FIELDS))
    )
    """The fields to serve, by RDC's names. Default: those of RDC's Prometheus plugin."""
    gpu_indexes: Annotated[tuple[Annotated[str, rdc_index], ...], not_empty] | None = None
    """The GPUs to serve, by index, and any partitions, such as `g0.1`. Default: every GPU."""


class PrometheusOptions(ViewOptions, ListenOptions):
    """These are the options of the `prometheus` sink."""

    listen: Listen = Address("127.0.0.1", 9400)
    dialect: Literal["gpustream", "dcgm", "rdc"] = "gpustream"
    """The series' names and labels. `dcgm` and `rdc` are for those programs' dashboards."""
    dcgm: DcgmStyle | None = None
    """The options for `dialect: dcgm`."""
    rdc: RdcStyle | None = None
    """The options for `dialect: rdc`."""
    process_metrics: bool = False
    """Whether to add `process_*` and `python_info`, which describe the agent's main process."""

    def __post_init__(self) -> None:
        for name in ("dcgm", "rdc"):
            if getattr(self, name) and self.dialect != name:
                raise OptionError(f"these options need `dialect: {name}`", name)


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
        if options.dialect == "dcgm":
            self._choose_dcgm(options.dcgm or DcgmStyle(), check)
        elif options.dialect == "rdc":
            style = options.rdc or RdcStyle()
            for metric in style.fields:
                if why := outside.why_left_out(metric.name):
                    check.warn(f"{metric.name} is unavailable: {why}", "dialect")
            served = tuple(metric for metric in style.fields if metric.field or metric.event)
            self._dialect = Rdc(served, style.gpu_indexes)
        # A drop-in has no rules, and must serve nothing that the program it replaces does not.
        self._has_rules = any(
            isinstance(claim, tuple) and "rule" in claim[:1] for claim in check.claimed
        )
        needed = self._dialect.fields() if check.fields is not None else {}
        watched = set(check.fields or ())
        # A `dcgm` source gives some fields under DCGM's names, in lower case.
        unwatched = [name for ours, name in needed.items() if not {ours, name.lower()} & watched]
        if unwatched:
            check.warn(f"no source watches {', '.join(unwatched)}", "dialect")

    def _choose_dcgm(self, style: DcgmStyle, check: Check) -> None:
        """Read the counters and set up the `dcgm` dialect, or report why that cannot be done."""
        key = "rows" if style.rows else "counters"
        try:
            if style.rows:
                rows, skipped = counters.parse("\n".join(style.rows))
            else:
                rows, skipped = counters.read(style.counters)
        except ValueError as error:
            check.error(str(error), "dcgm", key)
            return
        for why in skipped:
            check.warn(why, "dcgm", key)
        windows = {
            counters.XID_COUNT: style.xid_window,
            counters.CLOCK_EVENTS_COUNT: style.clock_events_window,
        }
        label_style = style.hostname_label, style.old_namespace, style.replace_blanks, style.devices
        self._dialect = Dcgm(rows, Style(*label_style, windows))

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
        records = current.samples(), current.alerts(), current.jobs()
        present = ScrapeInput(*records, self._tally, time.monotonic(), unseen)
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
