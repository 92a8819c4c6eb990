"""The `prometheus` sink: `/metrics` and `/health`."""

import contextlib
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
from gpustream.formats.prometheus.dialect import Dialect, Present
from gpustream.formats.prometheus.native import Native
from gpustream.formats.prometheus.rdc import Rdc
from gpustream.formats.prometheus.tally import Tally
from gpustream.formats.prometheus.text import CONTENT_TYPE, Page, labels
from gpustream.options import FromText, OptionError, Options, Span, not_empty
from gpustream.records import Record
from gpustream.serving import server
from gpustream.serving.options import Address, Listen, ListenOptions
from gpustream.sinks.base import View, ViewOptions
from gpustream.sinks.current import CurrentState

# A page is made again when a record has come, and this often for what has gone stale.
_PAGE_SECONDS = 0.5
_ACCEPTS_GZIP = re.compile(r"(?:^|,)\s*gzip\s*(?:$|,|;(?!\s*q=0(?:\.0*)?\s*(?:$|,)))", re.I)


def rdc_index(text: str) -> str:
    if not (found := re.fullmatch(r"g?([0-9]{1,4})(?:\.([0-9]{1,2}))?", text.strip().lower())):
        raise ValueError("expected a GPU's index, or a partition such as g0.1")
    return f"g{int(found[1])}.{int(found[2])}" if found[2] else str(int(found[1]))


class DcgmStyle(Options):
    counters: Path | None = None
    """A counters file of dcgm-exporter's. Default: its default set."""
    hostname_label: Literal["Hostname", "hostname", "none"] = "Hostname"
    """The name of the host's label; `none` leaves it out."""
    old_namespace: bool = False
    """As dcgm-exporter's `-o`: the labels `uuid`, `pod_name`, `pod_namespace` and
    `container_name`."""
    replace_blanks: bool = False
    """As `--replace-blanks-in-model-name`: hyphens for the blanks in `modelName`."""
    devices: Literal["f", "g", "i"] = "f"
    """As `-d`: `g` serves GPUs, `i` their instances, and `f` instances where a GPU has them."""
    xid_window: Span = 300.0
    """How far `DCGM_EXP_XID_ERRORS_COUNT` looks back."""
    clock_events_window: Span = 300.0
    """How far `DCGM_EXP_CLOCK_EVENTS_COUNT` looks back."""


class RdcStyle(Options):
    fields: Annotated[tuple[Annotated[rdc.RdcField, FromText(rdc.find)], ...], not_empty] = field(
        default_factory=lambda: tuple(map(rdc.find, rdc.DEFAULT_FIELDS))
    )
    """RDC's names. Default: those of RDC's Prometheus plugin."""
    gpu_indexes: Annotated[tuple[Annotated[str, rdc_index], ...], not_empty] | None = None
    """Indexes, and partitions such as `g0.1`. Default: every GPU."""


class PrometheusOptions(ViewOptions, ListenOptions):
    listen: Listen = Address("127.0.0.1", 9400)
    dialect: Literal["gpustream", "dcgm", "rdc"] = "gpustream"
    """The series' names and labels. `dcgm` and `rdc` are for those programs' dashboards."""
    dcgm: DcgmStyle | None = None
    """With `dialect: dcgm`."""
    rdc: RdcStyle | None = None
    """With `dialect: rdc`."""
    process_metrics: bool = False
    """Adds `process_*` and `python_info`, of the agent's main process."""

    def __post_init__(self) -> None:
        for name in ("dcgm", "rdc"):
            if getattr(self, name) and self.dialect != name:
                raise OptionError(f"these options need `dialect: {name}`", name)


class Prometheus(View):
    options: PrometheusOptions

    def __init__(self, options: PrometheusOptions) -> None:
        super().__init__(options)
        self._dialect: Dialect = Native()
        self._tally = Tally()
        self._listener: socket.socket | None = None
        self._page: tuple[int, float, dict[bool, bytes]] = (-1, 0.0, {})

    def check(self, check: Check) -> None:
        options = self.options
        check.claim(
            ("listen", options.listen), "something else in the pipeline listens here", "listen"
        )
        if options.dialect == "dcgm":
            self._choose_dcgm(options.dcgm or DcgmStyle(), check)
        elif options.dialect == "rdc":
            style = options.rdc or RdcStyle()
            for one in style.fields:
                if why := outside.why_left_out(one.name):
                    check.warn(f"{one.name} is unavailable: {why}", "dialect")
            served = tuple(one for one in style.fields if one.field or one.event)
            self._dialect = Rdc(served, style.gpu_indexes)
        needed = self._dialect.fields() if check.fields is not None else {}
        watched = set(check.fields or ())  # where a `dcgm` source has some by DCGM's own names
        if unwatched := [name for own, name in needed.items() if not {own, name.lower()} & watched]:
            check.warn(f"no source watches {', '.join(unwatched)}", "dialect")

    def _choose_dcgm(self, style: DcgmStyle, check: Check) -> None:
        try:
            rows, skipped = counters.read(style.counters)
        except ValueError as error:
            check.error(str(error), "dcgm", "counters")
            return
        for why in skipped:
            check.warn(why, "dcgm", "counters")
        windows = {
            counters.XID_COUNT: style.xid_window,
            counters.CLOCK_EVENTS_COUNT: style.clock_events_window,
        }
        looks = style.hostname_label, style.old_namespace, style.replace_blanks, style.devices
        self._dialect = Dcgm(rows, Style(*looks, windows))

    async def probe(self, host: str) -> str:
        return server.try_binding(self.options.listen)

    def claim(self, stack: contextlib.ExitStack) -> None:
        self._listener = stack.enter_context(server.bind(self.options.listen))

    def reclaim(self, stack: contextlib.ExitStack) -> None:
        self.claim(stack)

    def inherit(self, old: View) -> None:
        if isinstance(old, Prometheus):
            self._tally = old._tally

    def observe(self, records: list[Record]) -> None:
        now = time.monotonic()
        for record in records:
            if record.kind == "event":
                self._tally.add(record)
            self._dialect.observe(record, self._tally, now)

    async def serve(self, current: CurrentState) -> None:
        async def answer(request: web.BaseRequest) -> web.Response:
            if request.path not in ("/", "/metrics", "/health"):
                raise server.Refusal(404, "There are /metrics and /health")
            server.require_method(request, "GET")
            if request.path == "/health":
                return server.health_response(current.stall())
            # RDC's plugin serves its metrics on every path.
            if request.path == "/" and self.options.dialect != "rdc":
                return web.Response(text="gpustream: see /metrics and /health\n")
            packed = bool(_ACCEPTS_GZIP.search(request.headers.get("Accept-Encoding", "")))
            headers = {"Content-Type": CONTENT_TYPE, "Vary": "Accept-Encoding"}
            headers |= {"Content-Encoding": "gzip"} if packed else {}
            return web.Response(body=self._body(current, packed), headers=headers)

        listener, self._listener = self._listener or server.bind(self.options.listen), None
        await server.Server(str(self.options.name), self.options, answer).run(listener)

    def render(self, current: CurrentState) -> bytes:
        page = Page()
        records = current.samples(), current.alerts(), current.jobs()
        present = Present(*records, self._tally, time.monotonic())
        self._dialect.write(page, present)
        if self.options.process_metrics:
            _write_process(page)
        return page.encode()

    def _body(self, current: CurrentState, packed: bool) -> bytes:
        version, made, bodies = self._page
        if version != current.version or time.monotonic() - made > _PAGE_SECONDS:
            bodies = {False: self.render(current)}
            self._page = current.version, time.monotonic(), bodies
        if packed not in bodies:
            bodies[True] = igzip.compress(bodies[False], compresslevel=1)
        return bodies[packed]


def _write_process(page: Page) -> None:
    """Under the names that Prometheus's client libraries use."""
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
