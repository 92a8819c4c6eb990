"""Turns what a page shows into HTML, and serves the style sheet and the script."""

import hashlib
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import anyio.to_thread
import jinja2
from aiohttp import web

from gpustream import units
from gpustream.alerts.selection import hosts_of
from gpustream.formats import advice, text
from gpustream.net.server import RequestRefused
from gpustream.records import SEVERITIES, Record
from gpustream.server.hosts import board_of, slot_of
from gpustream.server.reports import Reports
from gpustream.server.store.history import Entry
from gpustream.server.store.offenders import kind_of
from gpustream.wording import counted, printable, shorten

_FOLDER = Path(__file__).parent
_STATIC_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# The pages have no inline script or style, so even text that escaped its escaping could not run.
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_COMPRESSED_FROM_BYTES = 16 << 10


class Page(NamedTuple):
    """This is a template, and what it is to show."""

    template: str
    title: str
    content: dict[str, Any]
    status: int = 200

    @classmethod
    def of_error(cls, reason: str, status: int) -> "Page":
        """Return the page that says why a request cannot be answered."""
        title = "Not found" if status == 404 else "That did not work"
        return cls("error.html", title, {"reason": reason}, status)


View = Callable[[web.BaseRequest, str], Awaitable[Page | web.StreamResponse]]
"""A view is given the request, and the name of whoever has sent it."""
Views = Mapping[tuple[str, str], View]


class Renderer:
    """This holds the templates and the static files."""

    def __init__(self, reports: Reports, is_demo: bool) -> None:
        self._reports, self._is_demo = reports, is_demo
        files = (path for path in (_FOLDER / "static").iterdir() if path.suffix in _STATIC_TYPES)
        self._files = {path.name: path.read_bytes() for path in sorted(files)}
        self._templates = templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
            finalize=_without_controls,
        )
        # The digest changes with an upgrade, and then an open page loads itself afresh.
        release = hashlib.sha256(b"".join(self._files.values())).hexdigest()[:12]
        templates.globals |= {"url": url, "release": release, "counted": counted}
        templates.filters |= _FILTERS

    async def render(
        self, page: Page, request: web.BaseRequest, name: str | None, version: int | None
    ) -> web.Response:
        """Return a page for the person who has signed in with this name, if anyone has.

        The page shows the cluster's changes up to `version`. With None, it shows nothing of the
        cluster, and does not keep itself current.
        """
        context = page.content | {"title": page.title, "name": name, "version": version}
        context |= {"path": request.path, "query": request.query, "here": request.path_qs}
        context["follows"] = version is not None and request.method == "GET"
        if version is not None:
            context |= {
                "is_demo": self._is_demo,
                "own_blind_spots": self._reports.own_blind_spots(),
            }
            context["failing_sinks"] = self._reports.failing_sinks()
        template = self._templates.get_template(page.template)
        # A large page takes long enough to hold up the agents.
        html = await anyio.to_thread.run_sync(template.render, context)
        response = web.Response(
            text=html, status=page.status, content_type="text/html", headers=_PAGE_HEADERS
        )
        if len(html) > _COMPRESSED_FROM_BYTES:
            response.enable_compression()
        return response

    async def static_file(self, request: web.BaseRequest, name: str) -> web.Response:
        """Return one of the static files."""
        if name not in self._files:
            raise RequestRefused(404, "there is no such file")
        return web.Response(
            body=self._files[name],
            content_type=_STATIC_TYPES[Path(name).suffix],
            charset="utf-8",
            headers={"Cache-Control": "max-age=86400", "X-Content-Type-Options": "nosniff"},
        )


def url(path: str, **parameters: object) -> str:
    """Return the address of a page. Names go in the query, where any text is safe."""
    given = {name: value for name, value in parameters.items() if value not in (None, "")}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


def redirect(location: str) -> web.Response:
    """Send the browser on to a page of this site, or to the overview if it is any other."""
    is_local = location.startswith("/") and not location.startswith(("//", "/\\"))
    is_plain = location.isascii() and location.isprintable()
    return web.Response(
        status=303, headers={"Location": location if is_local and is_plain else "/"}
    )


def _without_controls(value: object) -> object:
    """Show control characters as escapes, since some can reverse the text that follows them."""
    return printable(value) if type(value) is str and not value.isprintable() else value


def _link_of(tags: dict[str, str]) -> str:
    """Return the address of the page about the device, job or node that these tags describe."""
    if tags["entity"] == "job":
        return url("/job", id=tags["id"])
    if tags["entity"] == "gpu" or "parent" in tags:
        return url("/gpu", host=tags["host"], id=tags.get("parent") or tags["id"])
    return url("/node", host=tags["host"])


def _place_of(tags: dict[str, str]) -> str:
    """Name the device, job or node that these tags describe, such as `n07 GPU 3`."""
    if tags["entity"] == "node":
        return tags["host"]
    if tags["entity"] == "pcie":
        return f"{tags['host']} GPU {tags.get('index', '')} PCIe link"
    if tags["entity"] == "gpu":
        return f"{tags['host']} GPU {tags.get('index') or slot_of(tags)}"
    return text.subject({name: tag for name, tag in tags.items() if name != "simulated"})


def _utc(time_us: int) -> datetime:
    return datetime.fromtimestamp(min(time_us // 1_000_000, 2**36), UTC)


def _roughly(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds // 60:.0f} min" if seconds >= 60 else f"{max(seconds, 0):.0f} s"


def _ago(time_us: int) -> str:
    seconds = time.time() - time_us / 1e6
    if seconds < -60:
        return f"in {_roughly(-seconds + 30)}"
    return f"{_roughly(seconds)} ago" if seconds >= 60 else "just now"


def _figure(value: float | None, unit: str = "", digits: int = 0) -> str:
    return "\N{EN DASH}" if value is None or math.isnan(value) else f"{value:,.{digits}f}{unit}"


def _sentence(words: object) -> str:
    """Begin a message with a capital, unless it begins with a name such as `n01` or `pcie_slow`."""
    first = (words := str(words)).partition(" ")[0]
    return words[:1].upper() + words[1:] if first.isalpha() else words


def _without_repeated_events(entries: list[Entry]) -> list[Entry]:
    """Leave out each event that has raised one of these alerts, which says the same."""

    def facts(record: Record) -> tuple[object, ...]:
        return record.time_us, record.series, record.values.get("message")

    alerts = {facts(entry.record) for entry in entries if entry.record.kind == "alert"}
    return [e for e in entries if e.record.kind == "alert" or facts(e.record) not in alerts]


def _jobs_of(record: Record) -> list[str]:
    tags = record.tags
    return list(filter(None, (tags.get("job_id") or tags.get("job_ids", "")).split(",")))


_FILTERS: dict[str, Callable[..., Any]] = {
    "ago": _ago,
    "board": board_of,
    "elapsed": units.format_elapsed,
    "energy": units.format_energy,
    "figure": _figure,
    "hosts": hosts_of,
    "how_it_ended": advice.how_it_ended,
    "job_state": advice.job_state,
    "jobs": _jobs_of,
    "kind": kind_of,
    "link": _link_of,
    "place": _place_of,
    "roughly": _roughly,
    "sentence": _sentence,
    "severity": lambda record: SEVERITIES[record.rank],
    "shorten": lambda words, limit: shorten(str(words), limit),
    "size": units.format_size,
    "slot": slot_of,
    "utc": _utc,
    "what_to_do": advice.what_to_do,
    "without_repeated_events": _without_repeated_events,
    "words_of_action": advice.words_of_action,
}
