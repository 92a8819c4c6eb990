"""An HTTP server that no client can stall, crash or run out of descriptors."""

import asyncio
import contextlib
import errno
import hmac
import ipaddress
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable

import anyio
import msgspec
from aiohttp import web

from gpustream.errors import GpustreamError, describe
from gpustream.net.listen_options import Address, ListenOptions
from gpustream.options import OptionError
from gpustream.wording import printable_json

logger = logging.getLogger(__name__)
# aiohttp logs a traceback for each request that is not HTTP.
_unheard = logging.Logger("unheard", logging.CRITICAL + 1)

MOST_CONNECTIONS = 256
_HANDSHAKE_SECONDS = 10.0
_CERTIFICATE_SECONDS = 60.0

_listeners: dict[Address, list[socket.socket]] = {}

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class Refusal(Exception):
    """Ends a request with this status, and the reason as JSON."""

    def __init__(self, status: int, reason: str, headers: dict[str, str] | None = None) -> None:
        self.response = json_response({"error": reason}, status)
        self.response.headers.update(headers or {})


def json_response(content: object, status: int = 200) -> web.Response:
    body = printable_json(msgspec.json.encode(content))
    return web.Response(body=body, status=status, content_type="application/json")


def health_response(problem: str | None) -> web.Response:
    return web.Response(text=f"{problem or 'OK'}\n", status=503 if problem else 200)


def require_method(request: web.BaseRequest, *methods: str) -> None:
    if request.method not in methods and (request.method != "HEAD" or "GET" not in methods):
        allowed = ", ".join(methods)
        raise Refusal(405, f"This route takes {allowed}", {"Allow": allowed})


def bind(address: Address) -> socket.socket:
    """A port that this process has is shared, so that a reload turns no client away."""
    own = [one for one in _listeners.pop(address, ()) if one.fileno() >= 0]
    _listeners[address] = own
    own.append(own[0].dup() if own else _listen(address))
    return own[-1]


def try_binding(address: Address) -> str:
    _listen(address).close()
    return f"{address} is free"


def is_open_to_the_network(listener: socket.socket, options: ListenOptions) -> bool:
    """Return whether anyone who can reach this machine may ask."""
    is_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    return not (is_loopback or options.asks_for_credentials)


def _listen(address: Address) -> socket.socket:
    try:
        if not address.host and socket.has_dualstack_ipv6():
            own = ("::", address.port)
            return socket.create_server(own, family=socket.AF_INET6, dualstack_ipv6=True)
        found = socket.getaddrinfo(address.host or "0.0.0.0", address.port, type=socket.SOCK_STREAM)
        family, *_, place = min(found, key=lambda entry: entry[0])  # IPv4 first
        return socket.create_server(place, family=family)
    except (OSError, UnicodeError) as error:
        why = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            why += "; stop what has the port, such as dcgm-exporter or gpustream, or choose another"
        raise GpustreamError(f"cannot listen on {address}: {why}") from None


class Server:
    def __init__(self, name: str, options: ListenOptions, handler: Handler) -> None:
        self._name, self._options, self._handler = name, options, handler
        self._connections: dict[int, socket.socket] = {}
        """By descriptor. The one that has been quiet for longest is first."""
        self._tls: tuple[float, ssl.SSLContext] | None = None

    async def run(self, listener: socket.socket) -> None:
        """Until cancelled. It closes the listener."""
        loop = asyncio.get_running_loop()
        protocols = web.Server(
            self._answer, access_log=None, logger=_unheard, handler_cancellation=True
        )
        self._announce(listener)
        listener.setblocking(False)
        try:
            async with anyio.create_task_group() as handshakes:
                while True:
                    await anyio.wait_readable(listener)
                    try:
                        connection, _ = listener.accept()
                    except OSError:  # it has hung up, or there is no descriptor just now
                        await anyio.sleep(0.01)
                        continue
                    self._admit(connection)
                    handshakes.start_soon(self._greet, loop, protocols, connection)
        finally:
            listener.close()
            with anyio.move_on_after(0.5, shield=True):
                protocols.pre_shutdown()
                await protocols.shutdown(0.1)
            for connection in self._connections.values():
                _hang_up(connection)

    def _announce(self, listener: socket.socket) -> None:
        options, host = self._options, ipaddress.ip_address(listener.getsockname()[0])
        where = f"port {options.listen.port} of every interface" if host.is_unspecified else ""
        is_open = is_open_to_the_network(listener, options)
        to_whom = ", to anyone who can reach it" if is_open else ""
        logger.info("%s: listening on %s%s", self._name, where or options.listen, to_whom)

    def _admit(self, connection: socket.socket) -> None:
        still_open = {key: one for key, one in self._connections.items() if one.fileno() >= 0}
        if len(still_open) >= MOST_CONNECTIONS:
            _hang_up(still_open.pop(next(iter(still_open))))
        self._connections = still_open | {connection.fileno(): connection}

    async def _greet(
        self, loop: asyncio.AbstractEventLoop, protocols: web.Server, connection: socket.socket
    ) -> None:
        try:
            context = self._context()
            patience = _HANDSHAKE_SECONDS if context else None
            await loop.connect_accepted_socket(
                protocols, connection, ssl=context, ssl_handshake_timeout=patience
            )
        except (OSError, OptionError):
            connection.close()

    def _context(self) -> ssl.SSLContext | None:
        """Read again now and then, for a certificate that has been renewed."""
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
        own = request.get_extra_info("socket")
        if own and (connection := self._connections.pop(own.fileno(), None)):
            self._connections[own.fileno()] = connection
        try:
            if request.path != "/health":
                self._require_token(request)
            return await self._handler(request)
        except Refusal as refusal:
            return refusal.response
        except Exception as error:
            logger.error("%s: a request failed: %s", self._name, describe(error))
            return json_response({"error": "The request failed; the agent's log says why"}, 500)

    def _require_token(self, request: web.BaseRequest) -> None:
        if token := self._options.token:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            offered = given.strip().encode(errors="replace")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                offered, token.reveal().encode()
            ):
                raise Refusal(401, "A bearer token is needed", {"WWW-Authenticate": "Bearer"})


def _hang_up(connection: socket.socket) -> None:
    """Its transport then closes it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
