"""Joins the server's routes, and puts each behind the check of who may use it."""

import contextlib
import resource
import socket
from functools import partial

from aiohttp import web

from gpustream.errors import GpustreamError
from gpustream.net.listen_options import ListenOptions
from gpustream.net.server import Handler, RequestRefused, Server, health_response
from gpustream.server.operations import ClusterOperations
from gpustream.server.reports import Reports
from gpustream.server.web.access import Access
from gpustream.server.web.api import Api
from gpustream.server.web.detail_pages import DetailPages
from gpustream.server.web.forms import Forms
from gpustream.server.web.pages import Pages
from gpustream.server.web.rendering import Page, Renderer, View, redirect, url
from gpustream.sources.server import ServerOptions

MOST_CONNECTIONS = 4096
# This many descriptors are left for the database, the sinks and Kafka.
_SPARE_DESCRIPTORS = 256


class Site:
    """This is all that the server's port serves."""

    def __init__(
        self,
        options: ServerOptions,
        operations: ClusterOperations,
        reports: Reports,
        session_key: bytes,
    ) -> None:
        self._options, self._reports = options, reports
        self._access = access = Access(options, session_key)
        self._api = api = Api(operations, reports)
        self._renderer = Renderer(reports, options.demo)
        pages = Pages(reports)
        forms = Forms(operations, reports, pages, access, self._renderer)
        self._routes: dict[tuple[str, str], Handler] = {
            ("POST", "/v1/records"): self._take_records,
            ("GET", "/health"): self._health,
            ("GET", "/static/{name}"): self._renderer.static_file,
            ("GET", "/sign-in"): forms.sign_in_page,
            ("POST", "/sign-in"): forms.sign_in,
            ("POST", "/sign-out"): forms.sign_out,
        }
        for route, handler in api.routes().items():
            self._routes[route] = partial(self._answer_command, handler)
        views = {**pages.routes(), **DetailPages(reports).routes(), **forms.routes()}
        views["GET", "/{rest:(?!v1/).+}"] = _no_such_page
        for route, view in views.items():
            self._routes[route] = partial(self._show_page, view)

    async def run(self, listener: socket.socket) -> None:
        """Serve until cancelled."""
        options = self._options
        host = f"[{options.listen.host}]" if ":" in options.listen.host else options.listen.host
        if host in ("", "0.0.0.0", "[::]"):
            host = socket.gethostname()
        page = f"{'https' if options.tls else 'http'}://{host}:{options.listen.port}/"
        server = Server(
            "server",
            ListenOptions(listen=options.listen, tls=options.tls),
            self._routes,
            "the server has no such route; it may be older than this command",
            self._access.require_own_site,
            _room_for_connections(),
            f"; the page is at {page}",
        )
        await server.run(listener)

    async def _take_records(self, request: web.BaseRequest) -> web.Response:
        self._access.require_agent(request)
        return await self._api.take_records(request)

    async def _health(self, request: web.BaseRequest) -> web.Response:
        # This route needs no token, so it gives no details.
        is_blind = self._reports.own_blind_spots()
        return health_response("the server may be missing faults" if is_blind else None)

    async def _answer_command(
        self, handler: Handler, request: web.BaseRequest
    ) -> web.StreamResponse:
        user = self._access.require_user(request)
        try:
            response = await handler(request, user)
        except GpustreamError as error:
            raise RequestRefused(409, str(error)) from None
        if not response.prepared:
            response.headers["Cache-Control"] = "no-store"
        return response

    async def _show_page(
        self, view: View, request: web.BaseRequest, **variables: str
    ) -> web.StreamResponse:
        """Check the visitor, and render a page or the reason why that cannot be shown."""
        access = self._access
        name = access.signed_in_name(request)
        if access.has_sign_in and not name and not request.headers.get("Authorization"):
            after = request.path_qs if request.method != "POST" else "/"
            return redirect(url("/sign-in", next=after))
        user, version = access.require_user(request), self._reports.cluster.changes.version
        try:
            page = await view(request, user)
        except RequestRefused as refusal:
            page = Page.of_error(str(refusal), refusal.response.status)
        except GpustreamError as error:
            page = Page.of_error(str(error), 409)
        if not isinstance(page, Page):
            return page
        response = await self._renderer.render(page, request, name, version)
        if name:  # A page that stays open on a wall is never signed out.
            access.sign_in(request, response, name)
        return response


async def _no_such_page(request: web.BaseRequest, user: str) -> Page:
    raise RequestRefused(404, "there is no page at this address")


def _room_for_connections() -> int:
    """Raise the process's limit on descriptors if it is low, and return how many may connect."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := min(MOST_CONNECTIONS + _SPARE_DESCRIPTORS, hard)):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return min(MOST_CONNECTIONS, max(soft - _SPARE_DESCRIPTORS, soft // 2))
