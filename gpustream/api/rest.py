"""Serves the REST API on TCP: RDC's routes, and three read-only routes of gpustream's own."""

import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

import anyio
import msgspec
from aiohttp import web

from gpustream.api.queries import Queries, Query
from gpustream.config.model import ApiOptions
from gpustream.fields import rdc
from gpustream.net.server import (
    RequestRefused,
    Routes,
    Server,
    bind,
    health_response,
    is_open_to_the_network,
    json_response,
)
from gpustream.runtime.operations import Operations

LARGEST_BODY = 64 << 10
MOST_METRICS = 128
_BODY_SECONDS = 10.0
_FIRST_SAMPLE_SECONDS = 2.0
_INVALID = "Invalid request payload"
_NEEDS_CREDENTIALS = (
    "The /v1 routes are not served to the network without credentials; give `api` a `token` or "
    "`tls.client_ca` (rdc-rest: --token-file), or listen on loopback"
)


class _Criteria(msgspec.Struct):
    """This is the body of a request that creates a query."""

    metrics: list[str] | None = None
    gpu_index: list[int] | None = None


@contextlib.asynccontextmanager
async def serving(operations: Operations, options: ApiOptions) -> AsyncIterator[None]:
    """Serve the API while the block runs. Raise GpustreamError if its address cannot be bound."""
    with bind(options.listen) as listener:
        api = _Api(operations, options, is_open_to_the_network(listener, options))
        server = Server("api", options, api.routes(), guard=api.guard)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.run, listener)
            tasks.start_soon(api.queries.maintain)
            try:
                yield
            except Exception as error:  # The task group would wrap it in an ExceptionGroup.
                failure: Exception | None = error
            else:
                failure = None
            tasks.cancel_scope.cancel()
    if failure:
        raise failure


class _Api:
    """This holds the handlers of the routes, and the queries that clients have created."""

    def __init__(
        self, operations: Operations, options: ApiOptions, is_open_to_the_network: bool
    ) -> None:
        self._operations, self._is_open_to_the_network = operations, is_open_to_the_network
        self.queries = Queries(operations.engines, options.expire_after)

    def routes(self) -> Routes:
        """Return every route of the API."""
        # An empty id matches too, so that it gets the same answer as any other unknown query.
        query_id = "{query_id:[^/]*}"
        return {
            ("GET", "/health"): self._health,
            ("GET", "/v1/latest"): self._latest,
            ("GET", "/v1/alerts"): self._alerts,
            ("GET", "/v1/status"): self._status,
            ("GET", "/rdc/discovery"): self._discovery,
            ("GET", "/rdc/query_criteria"): self._list_queries,
            ("POST", "/rdc/query_criteria"): self._create_query,
            ("GET", f"/rdc/query_criteria/{query_id}"): self._show_query,
            ("DELETE", f"/rdc/query_criteria/{query_id}"): self._delete_query,
            ("GET", f"/rdc/gpu_metrics/{query_id}"): self._metrics,
        }

    def guard(self, request: web.BaseRequest) -> None:
        """Refuse everything under `/v1/` if the listener is open to the network.

        Those routes name users, jobs and processes. The client's address is no guide, since a
        sidecar or a reverse proxy makes every request come from loopback. `request.path` is fully
        decoded, so no spelling of a path gets past this to the router.
        """
        if self._is_open_to_the_network and request.path.startswith("/v1/"):
            raise RequestRefused(403, _NEEDS_CREDENTIALS)

    async def _health(self, request: web.BaseRequest) -> web.Response:
        return health_response(self._operations.current_state().stall())

    async def _latest(self, request: web.BaseRequest) -> web.Response:
        return json_response({"samples": self._operations.current_state().samples()})

    async def _alerts(self, request: web.BaseRequest) -> web.Response:
        return json_response(self._operations.alerts_report())

    async def _status(self, request: web.BaseRequest) -> web.Response:
        return json_response(self._operations.status_report())

    async def _discovery(self, request: web.BaseRequest) -> web.Response:
        models = {str(index): gpu.get("model", "") for index, gpu in self._gpus().items()}
        return json_response(models)

    async def _list_queries(self, request: web.BaseRequest) -> web.Response:
        if query_id := request.query.get("query_id"):
            return await self._show_query(request, query_id)
        return json_response([query.criteria() for query in self.queries.by_name.values()])

    async def _show_query(self, request: web.BaseRequest, query_id: str) -> web.Response:
        return json_response(self._query(query_id).criteria())

    async def _delete_query(self, request: web.BaseRequest, query_id: str) -> web.Response:
        self.queries.delete(self._query(query_id))
        return json_response({"message": "Deleted successfully"})

    async def _metrics(self, request: web.BaseRequest, query_id: str) -> web.Response:
        return json_response(self._query(query_id).latest())

    def _gpus(self) -> dict[int, dict[str, str]]:
        """Return each GPU's tags by RDC's index, or refuse the request if there are no GPUs yet."""
        if not (gpus := self.queries.gpus()):
            raise RequestRefused(503, "No source of GPUs is open", {"Retry-After": "1"})
        return gpus

    def _query(self, name: str) -> Query:
        """Return the query with this id and postpone its expiry, or refuse the request."""
        if not (query := self.queries.by_name.get(name)):
            raise RequestRefused(404, "Query ID not found")
        query.last_used = time.monotonic()
        return query

    async def _create_query(self, request: web.BaseRequest) -> web.Response:
        wanted = await _read_criteria(request)
        try:
            metrics = {name: rdc.find(name) for name in wanted.metrics or ()}
        except ValueError as error:
            raise RequestRefused(400, f"Unknown metric: {error}") from None
        gpus = self._gpus()
        indexes = list(gpus) if wanted.gpu_index is None else wanted.gpu_index
        if not indexes or not gpus.keys() >= set(indexes):
            raise RequestRefused(
                400, f"gpu_index must name some of this node's GPUs: {sorted(gpus)}"
            )
        try:
            query = self.queries.create({index: gpus[index]["id"] for index in indexes}, metrics)
        except ValueError as error:
            raise RequestRefused(429, str(error)) from None
        try:
            # The answer waits for the first samples, so that a script's next request finds values.
            with anyio.move_on_after(_FIRST_SAMPLE_SECONDS):
                await query.has_samples.wait()
        except BaseException:  # The client has gone, and will never learn the query's id.
            self.queries.delete(query)
            raise
        return json_response({"query_id": query.name})


async def _read_criteria(request: web.BaseRequest) -> _Criteria:
    """Return the criteria in a request's body, or refuse the request and say what is wrong."""
    if not (body := await _read_body(request)).strip():
        raise RequestRefused(400, _INVALID)
    # A browser sends JSON to another site only if that site allows it, so this keeps web pages out.
    if not request.content_type.endswith(("/json", "+json")):
        raise RequestRefused(415, "The Content-Type must be application/json")
    try:
        content: Any = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        raise RequestRefused(400, f"{_INVALID}: the body is not JSON") from None
    if not isinstance(content, dict) or content.get("metrics") in (None, []):
        raise RequestRefused(400, _INVALID)
    try:
        wanted = msgspec.convert(content, _Criteria)
    except msgspec.ValidationError:
        shape = "metrics is a list of names, and gpu_index a list of whole numbers"
        raise RequestRefused(400, f"{_INVALID}: {shape}") from None
    if len(wanted.metrics or ()) > MOST_METRICS:
        raise RequestRefused(400, f"A query can have at most {MOST_METRICS} metrics")
    return wanted


async def _read_body(request: web.BaseRequest) -> bytes:
    """Return a request's body, or refuse the request if that is too large or too slow."""
    too_large = RequestRefused(413, f"A body can have at most {LARGEST_BODY} bytes")
    if (request.content_length or 0) > LARGEST_BODY:
        raise too_large
    body = b""
    try:
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            # Otherwise aiohttp would take the response for one that has already begun.
            request.writer.output_size = 0
        with anyio.fail_after(_BODY_SECONDS):
            while len(body) <= LARGEST_BODY and (chunk := await request.content.read(LARGEST_BODY)):
                body += chunk
    except TimeoutError:
        raise RequestRefused(408, f"The body did not come within {_BODY_SECONDS:g} s") from None
    except Exception:  # aiohttp has many exceptions for bad framing or a bad encoding.
        raise RequestRefused(400, f"{_INVALID}: the body cannot be read") from None
    if len(body) > LARGEST_BODY:
        raise too_large
    return body
