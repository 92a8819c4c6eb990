"""Talks to a running agent over its control socket."""

import contextlib
import http.client
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from gpustream import places
from gpustream.errors import GpustreamError, NoAgent, describe

TIMEOUT_SECONDS = 4.0
_FAILURES = (OSError, http.client.HTTPException, msgspec.MsgspecError)


class Client:
    """This sends HTTP requests to an agent's Unix socket, which it looks for if no path is given.

    Every failure is raised as a GpustreamError with a message for the user.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path or _find_socket()

    def ask(self, route: str, body: object = None) -> Any:
        """Send a GET, or a POST if there is a body, and return the decoded JSON answer."""
        with self._response(route, body) as response:
            return msgspec.json.decode(response.read())

    def lines(self, route: str) -> Iterator[bytes]:
        """Yield the lines of an endless response. Raise GpustreamError when the connection ends."""
        with self._response(route, None) as response:
            while line := response.readline():
                if line.strip():
                    yield line
        raise GpustreamError(
            f"the agent at {self._path} has stopped, or this command fell too far behind it"
        )

    @contextlib.contextmanager
    def _response(self, route: str, body: object) -> Iterator[http.client.HTTPResponse]:
        """Send one request on a new connection, and yield the response if it is a success."""
        with contextlib.closing(http.client.HTTPConnection("gpustream")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(TIMEOUT_SECONDS)
            try:
                with places.socket_address(self._path) as address:
                    connection.sock.connect(address)
                if body is None:
                    connection.request("GET", route)
                else:
                    connection.request("POST", route, msgspec.json.encode(body))
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise http.client.HTTPException(f"HTTP {response.status} for {route}")
                    yield response
            except _FAILURES as error:
                kind = NoAgent if isinstance(error, PermissionError) else GpustreamError
                raise kind(self._explain(error)) from None

    def _explain(self, error: Exception) -> str:
        """Describe a failed request in words for the user."""
        path = self._path
        if isinstance(error, PermissionError):
            return f"no permission to use {path}; run this as the agent's user, or in its group"
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return f"no agent is listening on {path}"
        if isinstance(error, TimeoutError | BlockingIOError):
            return f"the agent at {path} does not answer"
        if isinstance(error, http.client.IncompleteRead | ConnectionError):
            return f"the agent at {path} has stopped"
        return f"{path} does not answer like a gpustream agent: {describe(error)}"


def _find_socket() -> Path:
    """Return the socket of the only agent in the first runtime folder that has any."""
    for folder in places.runtime_folders():
        try:
            sockets = [path for path in sorted(folder.glob("*.sock")) if places.is_listening(path)]
        except OSError:
            continue
        if len(sockets) > 1:
            names = ", ".join(map(str, sockets))
            raise GpustreamError(f"several agents are running; choose one with --socket: {names}")
        if sockets:
            return sockets[0]
    raise NoAgent("no running agent was found; if one is running, give its --socket")
