"""Acts on the pages' forms. Each sends the browser on to a page, so a reload repeats nothing."""

from aiohttp import web

from gpustream.alerts.silences import SilenceRequest
from gpustream.errors import GpustreamError
from gpustream.net.server import RequestRefused
from gpustream.server.hosts import Firing
from gpustream.server.operations import ClusterOperations
from gpustream.server.reports import Reports
from gpustream.server.web import causes, requests
from gpustream.server.web.access import Access, plain_name
from gpustream.server.web.pages import Pages
from gpustream.server.web.rendering import Page, Renderer, Views, redirect, url
from gpustream.units import parse_duration


class Forms:
    """Each view is given the request, and the name of whoever has sent it."""

    def __init__(
        self,
        operations: ClusterOperations,
        reports: Reports,
        pages: Pages,
        access: Access,
        renderer: Renderer,
    ) -> None:
        self._operations, self._cluster, self._pages = operations, reports.cluster, pages
        self._reports, self._access, self._renderer = reports, access, renderer

    def routes(self) -> Views:
        """Return the views that need someone to be signed in, by their routes."""
        return {
            ("POST", "/acknowledge"): self._acknowledge,
            ("POST", "/silences"): self._begin_silence,
            ("POST", "/silences/end"): self._end_silence,
            ("POST", "/forget"): self._forget,
        }

    async def sign_in_page(self, request: web.BaseRequest) -> web.Response:
        """Show the form for signing in, unless there is no need to."""
        if not self._access.has_sign_in or self._access.signed_in_name(request):
            return redirect(request.query.get("next", "/"))
        return await self._ask_to_sign_in(request, dict(request.query))

    async def sign_in(self, request: web.BaseRequest) -> web.Response:
        """Check the token, and give the browser a session."""
        form = await requests.read_form(request)
        try:
            self._access.require_user_token(request, form.get("token", ""))
        except RequestRefused as refusal:
            return await self._ask_to_sign_in(request, form, refusal)
        response = redirect(form.get("next", "/"))
        self._access.sign_in(request, response, plain_name(form.get("name", "")) or "someone")
        return response

    async def sign_out(self, request: web.BaseRequest) -> web.Response:
        """End the browser's session."""
        self._access.sign_out(response := redirect("/sign-in"))
        return response

    async def _ask_to_sign_in(
        self, request: web.BaseRequest, form: dict[str, str], refusal: RequestRefused | None = None
    ) -> web.Response:
        content = {"next": form.get("next", "/"), "given_name": form.get("name", "")}
        content["error"] = str(refusal or "")
        page = Page("sign_in.html", "Sign in", content, refusal.response.status if refusal else 200)
        return await self._renderer.render(page, request, None, None)

    async def _acknowledge(self, request: web.BaseRequest, user: str) -> web.Response:
        """Acknowledge the alerts of one cause that the page has shown, and no others."""
        form, cluster = await requests.read_form(request), self._cluster
        shown_until_us = requests.number(form, "last_listed_us", 0)
        firing = [each for each in self._alerts_on_page(form) if each.listed_us <= shown_until_us]
        groups = (each for each in causes.groups(cluster, firing) if each.key == form.get("cause"))
        if not (group := next(groups, None)):
            raise GpustreamError("those alerts have ended, or the server has restarted since")
        # Whoever is on some of them already keeps those.
        alerts = [each for each in group.members if not each.acknowledgement] or group.members
        await self._operations.acknowledge(alerts, self._name(form, user), form.get("note", ""))
        return redirect(form.get("back", "/"))

    async def _begin_silence(self, request: web.BaseRequest, user: str) -> Page | web.Response:
        form = await requests.read_form(request)
        try:
            wanted = _silence_request(form)
            silence = await self._operations.begin_silence(wanted, self._name(form, user))
        except GpustreamError as error:
            return await self._pages.silences_page(form, str(error))
        return redirect(url("/silences", made=silence.id))

    async def _end_silence(self, request: web.BaseRequest, user: str) -> web.Response:
        await self._operations.end_silence((await requests.read_form(request)).get("id", ""))
        return redirect("/silences")

    async def _forget(self, request: web.BaseRequest, user: str) -> web.Response:
        await self._operations.forget([(await requests.read_form(request)).get("host", "")], user)
        return redirect("/")

    def _alerts_on_page(self, form: dict[str, str]) -> list[Firing]:
        """Return the alerts of the hosts, or of the GPU, that a form's page was about."""
        if not form.get("host"):
            return list(self._cluster.alerts.firing.values())
        return [
            firing
            for host in self._reports.hosts((form["host"],))
            for firing in host.alerts.values()
            if "gpu" not in form or ((gpu := host.gpus.get(form["gpu"])) and gpu.has(firing.alert))
        ]

    def _name(self, form: dict[str, str], user: str) -> str:
        """Return who has sent a form. Where nobody signs in, the form itself asks."""
        return user if self._access.has_sign_in else plain_name(form.get("name", "")) or user


def _silence_request(form: dict[str, str]) -> SilenceRequest:
    try:
        seconds = parse_duration(form.get("for", ""))
    except ValueError as error:
        raise GpustreamError(f"the duration cannot be read: {error}") from None
    hosts = (form["host"],) if form.get("host") else ()
    gpus, rules = (tuple(form.get(key, "").replace(",", " ").split()) for key in ("gpu", "rule"))
    if not (hosts or gpus or rules):
        raise GpustreamError(
            "name some hosts, a GPU or a rule; for the whole cluster, give * as hosts"
        )
    return SilenceRequest(seconds, form.get("reason", ""), hosts, gpus, rules)
