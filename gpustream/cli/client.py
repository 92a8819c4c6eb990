"""Talks to a running agent over its control socket, or to the cluster's server."""

import contextlib
import getpass
import http.client
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from gpustream import places
from gpustream.cli.usage import Target
from gpustream.errors import GpustreamError, NoAgent, describe

TIMEOUT_SECONDS = 4.0
# This is longer than the server lets a query run.
_SERVER_TIMEOUT_SECONDS = 25.0
_FAILURES = (OSError, http.client.HTTPException, msgspec.MsgspecError, UnicodeError)


class Client:
    """This sends HTTP requests to an agent's Unix socket, which it looks for if no path is given.

    Every failure is raised as a GpustreamError with a message for the user.
    """

    is_server = False

    def __init__(self, path: Path | None, pattern: str = "*.sock") -> None:
        self._path = path or _find_socket(pattern)
        self._name = f"the agent at {self._path}"

    def ask(self, route: str, body: object = None, **query: object) -> Any:
        """Send a GET, or a POST if there is a body, and return the decoded JSON answer.

        A parameter of the query that is None or False is left out, and a tuple is repeated.
        """
        with self._response(route, body, query) as response:
            return msgspec.json.decode(response.read())

    def demand(self, route: str, body: object) -> Any:
        """Post a request like `ask`, and raise the error that its answer reports, if any."""
        if error := (answer := self.ask(route, body)).get("error"):
            raise GpustreamError(error)
        return answer

    def lines(self, route: str, **query: object) -> Iterator[bytes]:
        """Yield the lines of an endless response. Raise GpustreamError when the connection ends."""
        with self._response(route, None, query) as response:
            while line := response.readline():
                if line.strip():
                    yield line
        raise GpustreamError(f"{self._name} has stopped, or this command fell too far behind it")

    @contextlib.contextmanager
    def _response(
        self, route: str, body: object, query: dict[str, object]
    ) -> Iterator[http.client.HTTPResponse]:
        """Send one request on a new connection, and yield the response if it is a success."""
        given = {
            name: value for name, value in query.items() if value is not None and value is not False
        }
        if text := urlencode(given, doseq=True, errors="replace"):
            route += f"?{text}"
        try:
            with contextlib.ExitStack() as stack:
                data = None if body is None else msgspec.json.encode(body)
                with self._send(stack, "GET" if body is None else "POST", route, data) as response:
                    if response.status != 200:
                        raise self._refusal(response, route)
                    yield response
        except _FAILURES as error:
            kind = NoAgent if isinstance(error, PermissionError) else GpustreamError
            raise kind(self._explain(error)) from None

    def _send(
        self, stack: contextlib.ExitStack, method: str, route: str, data: bytes | None
    ) -> http.client.HTTPResponse:
        connection = stack.enter_context(
            contextlib.closing(http.client.HTTPConnection("gpustream"))
        )
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(TIMEOUT_SECONDS)
        with places.socket_address(self._path) as address:
            connection.sock.connect(address)
        connection.request(method, route, data)
        return connection.getresponse()

    def _refusal(self, response: http.client.HTTPResponse, route: str) -> Exception:
        return http.client.HTTPException(f"HTTP {response.status} for {route}")

    def _explain(self, error: Exception) -> str:
        """Describe a failed request in words for the user."""
        path = self._path
        if isinstance(error, PermissionError):
            return f"no permission to use {path}; run this as the agent's user, or in its group"
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return f"no agent is listening on {path}"
        if isinstance(error, TimeoutError | BlockingIOError):
            return f"{self._name} does not answer"
        if isinstance(error, http.client.IncompleteRead | ConnectionError):
            return f"{self._name} has stopped"
        return f"{path} does not answer like a gpustream agent: {describe(error)}"


class ServerClient(Client):
    """This sends its requests to the cluster's server, with the token in `$GPUSTREAM_TOKEN`."""

    is_server = True

    def __init__(self, url: str) -> None:
        self._url, self._name = urlsplit(url), f"the server at {url}"

    def _send(
        self, stack: contextlib.ExitStack, method: str, route: str, data: bytes | None
    ) -> http.client.HTTPResponse:
        url, headers = self._url, {"Gpustream-User": quote(_user_name(), errors="replace")}
        if token := os.environ.get("GPUSTREAM_TOKEN", "").strip():
            if not (token.isascii() and token.isprintable()):
                raise GpustreamError("$GPUSTREAM_TOKEN has a character that no token has")
            headers["Authorization"] = f"Bearer {token}"
        connection = http.client.HTTPConnection(url.netloc, timeout=TIMEOUT_SECONDS)
        if url.scheme == "https":
            connection = _https_connection(url.netloc)
        stack.callback(connection.close)
        connection.connect()
        connection.sock.settimeout(_SERVER_TIMEOUT_SECONDS)
        connection.request(method, url.path.rstrip("/") + route, data, headers)
        return connection.getresponse()

    def _refusal(self, response: http.client.HTTPResponse, route: str) -> Exception:
        with contextlib.suppress(msgspec.MsgspecError, UnicodeDecodeError, KeyError):
            reason = msgspec.json.decode(response.read(1 << 16), type=dict[str, str])["error"]
            return GpustreamError(reason)
        return super()._refusal(response, route.partition("?")[0])

    def _explain(self, error: Exception) -> str:
        if isinstance(error, ConnectionRefusedError):
            return f"no server is listening at {self._url.geturl()}; name yours with --server URL"
        if isinstance(error, TimeoutError):
            return f"{self._name} does not answer"
        if isinstance(error, http.client.IncompleteRead | ConnectionError):
            return f"{self._name} has hung up; check that it is running, and whether it needs https"
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            why = getattr(error, "verify_message", error)
            return f"{self._name} is not trusted ({why}); put its authority's file in $GPUSTREAM_CA"
        if isinstance(error, OSError):
            return f"{self._name} cannot be reached: {error.strerror or error}"
        return f"{self._url.geturl()} does not answer like a gpustream server: {describe(error)}"


def connect(target: Target) -> Client:
    """Return a client for the agent or the server that a command's flags have chosen."""
    return ServerClient(target.server) if target.server else Client(target.socket)


def agent_or_local_server(path: Path | None) -> Client:
    """Return a client for this machine's agent, or if none is running, for its server."""
    try:
        return Client(path)
    except NoAgent:
        return Client(None, f"*{places.SERVER_SOCKET_SUFFIX}")


def _https_connection(address: str) -> http.client.HTTPConnection:
    import ssl

    variable = "GPUSTREAM_CA"
    try:
        context = ssl.create_default_context(cafile=os.environ.get(variable) or None)
        if certificate := os.environ.get(variable := "GPUSTREAM_CLIENT_CERT"):
            context.load_cert_chain(certificate, password="")
    except OSError as error:
        raise GpustreamError(f"the file in ${variable} cannot be used: {describe(error)}") from None
    return http.client.HTTPSConnection(address, timeout=TIMEOUT_SECONDS, context=context)


def _user_name() -> str:
    """Return who is running this command, even under sudo."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        return f"user {os.getuid()}"


def _find_socket(pattern: str) -> Path:
    """Return the socket of the only agent in the first runtime folder that has any."""
    for folder in places.runtime_folders():
        try:
            sockets = [path for path in sorted(folder.glob(pattern)) if places.is_listening(path)]
        except OSError:
            continue
        if len(sockets) > 1:
            names = ", ".join(map(str, sockets))
            raise GpustreamError(f"several agents are running; choose one with --socket: {names}")
        if sockets:
            return sockets[0]
    raise NoAgent("no running agent was found; if one is running, give its --socket")
