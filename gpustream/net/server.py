"""Serves HTTP on TCP, in such a way that no client can stall the agent or use up its descriptors.

The API, the `prometheus` sink and the cluster's server each give a `Server` a table of routes.
aiohttp parses requests and matches them with routes, but the connections are accepted here, because
aiohttp sets no limit on their number. At the limit, each new connection closes the one that has
been idle for longest, so clients that connect and send nothing cannot lock out a scraper.

A request then passes these steps, any of which can end it by raising `RequestRefused`:

1. The bearer token is checked, if the options have one. Only `/health` is exempt.
2. The owner's `guard` is called. It sees every request, even one that matches no route.
3. The router finds the handler, or else the answer is 404 or 405.
4. The handler runs. Any other exception from it is logged, and the client gets a 500.

The router is used without a `web.Application`, which would answer `Expect: 100-continue` before
step 1, and so invite a body from a client that is about to be refused.
"""

import asyncio
import contextlib
import errno
import hmac
import ipaddress
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping
from typing import cast

import anyio
import msgspec
from aiohttp import web

from gpustream.errors import GpustreamError, describe
from gpustream.net.acceptor import Acceptor
from gpustream.net.listen_options import Address, ListenOptions
from gpustream.options import OptionError
from gpustream.wording import printable_json

logger = logging.getLogger(__name__)
# aiohttp logs a traceback for each request that is not HTTP, so it gets a logger that discards all.
_silent_logger = logging.Logger("unheard", logging.CRITICAL + 1)

MOST_CONNECTIONS = 256
# After an outage, all the agents of a cluster connect to its server at about the same time.
_BACKLOG = 4096
_HANDSHAKE_SECONDS = 10.0
_CERTIFICATE_SECONDS = 60.0

_listeners: dict[Address, list[socket.socket]] = {}

Handler = Callable[..., Awaitable[web.StreamResponse]]
"""A handler is given the request, and each `{variable}` of its route's path as a keyword."""
Routes = Mapping[tuple[str, str], Handler]
"""This maps a method and a path, in aiohttp's syntax, to a handler. GET also answers HEAD."""


class RequestRefused(Exception):
    """Raising this ends a request with the given status, and the reason as a JSON body."""

    def __init__(self, status: int, reason: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(reason)
        self.response = json_response({"error": reason}, status)
        self.response.headers.update(headers or {})


def json_response(content: object, status: int = 200) -> web.Response:
    """Return `content` as JSON, escaped so that it is safe to print on a terminal."""
    body = printable_json(msgspec.json.encode(content))
    return web.Response(body=body, status=status, content_type="application/json")


def health_response(problem: str | None) -> web.Response:
    """Return the answer to `/health`: 503 with the problem, or 200 if there is none."""
    return web.Response(text=f"{problem or 'OK'}\n", status=503 if problem else 200)


def bind(address: Address) -> socket.socket:
    """Return a socket that listens on this address, or raise GpustreamError.

    If this process already listens there, the socket is shared, so that a reload turns no client
    away.
    """
    sockets = [known for known in _listeners.pop(address, ()) if known.fileno() >= 0]
    _listeners[address] = sockets
    sockets.append(sockets[0].dup() if sockets else _listen(address))
    return sockets[-1]


def try_binding(address: Address) -> str:
    """Check for `validate --connect` that the address is free, or raise GpustreamError."""
    _listen(address).close()
    return f"{address} is free"


def is_open_to_the_network(listener: socket.socket, options: ListenOptions) -> bool:
    """Return whether anyone who can reach this machine may send requests, with no credentials."""
    is_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    return not (is_loopback or options.asks_for_credentials)


def _listen(address: Address) -> socket.socket:
    """Open a new listening socket. An address with no host gets both IPv4 and IPv6."""
    try:
        if not address.host and socket.has_dualstack_ipv6():
            everywhere = ("::", address.port)
            return socket.create_server(
                everywhere, family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True
            )
        found = socket.getaddrinfo(address.host or "0.0.0.0", address.port, type=socket.SOCK_STREAM)
        family, *_, place = min(found, key=lambda entry: entry[0])  # This prefers IPv4.
        return socket.create_server(place, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        why = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            why += "; stop what has the port, such as dcgm-exporter or gpustream, or choose another"
        raise GpustreamError(f"cannot listen on {address}: {why}") from None


class Server:
    """This accepts connections on one listener, and answers their requests from a table of
    routes."""

    def __init__(
        self,
        name: str,
        options: ListenOptions,
        routes: Routes,
        not_found: str = "There is no such route",
        guard: Callable[[web.BaseRequest], None] | None = None,
        most_connections: int = MOST_CONNECTIONS,
        address_note: str = "",
    ) -> None:
        """`name` begins each line of the log, and `not_found` is the reason that a 404 gives.

        An owner that checks credentials by itself gives an `address_note`, which is logged after
        the address in place of the warning that anyone can connect.
        """
        self._most_connections, self._address_note = most_connections, address_note
        self._name, self._options = name, options
        self._not_found, self._guard = not_found, guard
        self._router = web.UrlDispatcher()
        for (method, path), handler in routes.items():
            self._router.add_route(method, path, handler)
            if method == "GET":
                self._router.add_route("HEAD", path, handler)
        self._connections: dict[int, socket.socket] = {}
        """This maps descriptors to connections. The one that has been idle for longest is first."""
        self._tls: tuple[float, ssl.SSLContext] | None = None
        """This holds the time at which the TLS files were last read, and the context."""

    async def run(self, listener: socket.socket) -> None:
        """Serve until cancelled, and then close the listener and every connection."""
        loop = asyncio.get_running_loop()
        protocols = web.Server(
            self._answer, access_log=None, logger=_silent_logger, handler_cancellation=True
        )
        self._log_address(listener)
        acceptor = Acceptor(listener)
        try:
            async with anyio.create_task_group() as handshakes:
                while True:
                    connection = await acceptor.accept()
                    self._admit(connection)
                    handshakes.start_soon(self._start_http, loop, protocols, connection)
        finally:
            listener.close()
            with anyio.move_on_after(0.5, shield=True):
                protocols.pre_shutdown()
                await protocols.shutdown(0.1)
            for connection in self._connections.values():
                _hang_up(connection)

    def _log_address(self, listener: socket.socket) -> None:
        options, host = self._options, ipaddress.ip_address(listener.getsockname()[0])
        where = f"port {options.listen.port} of every interface" if host.is_unspecified else ""
        is_open = is_open_to_the_network(listener, options)
        to_whom = self._address_note or (", to anyone who can reach it" if is_open else "")
        logger.info("%s: listening on %s%s", self._name, where or options.listen, to_whom)

    def _admit(self, connection: socket.socket) -> None:
        """Register a new connection. At the limit, close the longest idle one to make room."""
        connections = self._connections
        # The kernel reuses the lowest descriptors, so closed connections do not pile up here.
        connections.pop(connection.fileno(), None)
        if len(connections) >= self._most_connections:
            connections = {key: known for key, known in connections.items() if known.fileno() >= 0}
            if len(connections) >= self._most_connections:
                _hang_up(connections.pop(next(iter(connections))))
        connections[connection.fileno()] = connection
        self._connections = connections

    async def _start_http(
        self, loop: asyncio.AbstractEventLoop, protocols: web.Server, connection: socket.socket
    ) -> None:
        """Do the TLS handshake, if TLS is on, and hand the connection to aiohttp."""
        try:
            context = self._tls_context()
            timeout = _HANDSHAKE_SECONDS if context else None
            await loop.connect_accepted_socket(
                protocols, connection, ssl=context, ssl_handshake_timeout=timeout
            )
        except (OSError, OptionError):
            connection.close()

    def _tls_context(self) -> ssl.SSLContext | None:
        """Return the TLS context, or None for plain HTTP.

        The files are read again each minute, to pick up a renewed certificate. If that fails, the
        last good context stays in use.
        """
        tls, now = self._options.tls, anyio.current_time()
        if tls and (not self._tls or now - self._tls[0] > _CERTIFICATE_SECONDS):
            try:
                self._tls = now, tls.context()
            except OptionError as error:
                logger.warning("%s: tls: %s: %s", self._name, error.place[0], error)
                if not self._tls:
                    raise
                self._tls = now, self._tls[1]
        return self._tls[1] if self._tls else None

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        """Take a request through the steps that the module's docstring lists."""
        self._mark_active(request)
        try:
            if request.path != "/health":
                self._require_token(request)
            if self._guard:
                self._guard(request)
            return await self._dispatch(request)
        except RequestRefused as refusal:
            return refusal.response
        except Exception as error:
            logger.error("%s: a request failed: %s", self._name, describe(error))
            return json_response({"error": "The request failed; the agent's log says why"}, 500)

    def _mark_active(self, request: web.BaseRequest) -> None:
        """Make the request's connection the last in line to be closed."""
        client = request.get_extra_info("socket")
        if client and (connection := self._connections.pop(client.fileno(), None)):
            self._connections[client.fileno()] = connection

    async def _dispatch(self, request: web.BaseRequest) -> web.StreamResponse:
        """Call the handler of the request's route, or refuse the request if there is none."""
        # The router reads only the method and the path, which a BaseRequest has too.
        match = await self._router.resolve(cast(web.Request, request))
        if isinstance(match.http_exception, web.HTTPMethodNotAllowed):
            methods = match.http_exception.allowed_methods - {"HEAD"}
            allowed = ", ".join(sorted(methods, key=lambda method: (method != "GET", method)))
            raise RequestRefused(405, f"This route takes {allowed}", {"Allow": allowed})
        if match.http_exception is not None:
            raise RequestRefused(404, self._not_found)
        handler: Handler = match.handler
        return await handler(request, **match)

    def _require_token(self, request: web.BaseRequest) -> None:
        if token := self._options.token:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            offered = given.strip().encode(errors="replace")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                offered, token.reveal().encode()
            ):
                raise RequestRefused(
                    401, "A bearer token is needed", {"WWW-Authenticate": "Bearer"}
                )


def _hang_up(connection: socket.socket) -> None:
    """Shut a connection down. Its transport sees the end of the stream, and closes the socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
