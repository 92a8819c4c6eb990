"""The API on TCP: RDC's routes, and three of gpustream's that only read."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import anyio
import msgspec
from aiohttp import web

from gpustream.api.queries import Queries, Query
from gpustream.config.model import ApiOptions
from gpustream.fields import rdc
from gpustream.net.server import (
    Refusal,
    Server,
    bind,
    health_response,
    is_open_to_the_network,
    json_response,
    require_method,
)
from gpustream.runtime.operations import Operations
from gpustream.sinks.current import CurrentState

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
    metrics: list[str] | None = None
    gpu_index: list[int] | None = None


@contextlib.asynccontextmanager
async def serving(operations: Operations, options: ApiOptions) -> AsyncIterator[None]:
    with bind(options.listen) as listener:
        api = _Api(operations, options, is_open_to_the_network(listener, options))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(Server("api", options, api.answer).run, listener)
            tasks.start_soon(api.queries.tend)
            try:
                yield
            except Exception as error:  # which the group would wrap
                failure: Exception | None = error
            else:
                failure = None
            tasks.cancel_scope.cancel()
    if failure:
        raise failure


class _Api:
    def __init__(self, operations: Operations, options: ApiOptions, is_open: bool) -> None:
        self._operations, self._is_open = operations, is_open
        self.queries = Queries(operations.engines, options.expire_after)
        self._reports: dict[str, Callable[[], object]] = {
            "/v1/latest": lambda: {"samples": self._current.samples()},
            "/v1/alerts": operations.alerts_report,
            "/v1/status": operations.status_report,
            "/rdc/discovery": self._discovery,
        }

    async def answer(self, request: web.BaseRequest) -> web.Response:
        path = request.path
        # These name users, jobs and processes. The client's address is no guide, since a sidecar
        # or a reverse proxy makes every request come from loopback.
        if self._is_open and path.startswith("/v1/"):
            raise Refusal(403, _NEEDS_CREDENTIALS)
        if path == "/health" or path in self._reports:
            require_method(request, "GET")
            if path == "/health":
                return health_response(self._current.stall())
            return json_response(self._reports[path]())
        if path == "/rdc/query_criteria":
            require_method(request, "GET", "POST")
            if request.method == "POST":
                return json_response({"query_id": (await self._create(request)).name})
            if name := request.query.get("query_id"):
                return json_response(self._query(name).criteria())
            return json_response([query.criteria() for query in self.queries.by_name.values()])
        route, _, name = path.rpartition("/")
        if route == "/rdc/gpu_metrics":
            require_method(request, "GET")
            return json_response(self._query(name).latest())
        if route != "/rdc/query_criteria":
            raise Refusal(404, "There is no such route")
        require_method(request, "GET", "DELETE")
        if request.method != "DELETE":
            return json_response(self._query(name).criteria())
        self.queries.delete(self._query(name))
        return json_response({"message": "Deleted successfully"})

    @property
    def _current(self) -> CurrentState:
        return self._operations.current_state()

    def _gpus(self) -> dict[int, dict[str, str]]:
        if not (gpus := self.queries.gpus()):
            raise Refusal(503, "No source of GPUs is open", {"Retry-After": "1"})
        return gpus

    def _discovery(self) -> dict[str, str]:
        return {str(index): gpu.get("model", "") for index, gpu in self._gpus().items()}

    def _query(self, name: str) -> Query:
        if not (query := self.queries.by_name.get(name)):
            raise Refusal(404, "Query ID not found")
        query.used = time.monotonic()
        return query

    async def _create(self, request: web.BaseRequest) -> Query:
        wanted = await _criteria(request)
        try:
            metrics = {name: rdc.find(name) for name in wanted.metrics or ()}
        except ValueError as error:
            raise Refusal(400, f"Unknown metric: {error}") from None
        here = self._gpus()
        indexes = list(here) if wanted.gpu_index is None else wanted.gpu_index
        if not indexes or not here.keys() >= set(indexes):
            raise Refusal(400, f"gpu_index must name some of this node's GPUs: {sorted(here)}")
        try:
            query = self.queries.create({index: here[index]["id"] for index in indexes}, metrics)
        except ValueError as error:
            raise Refusal(429, str(error)) from None
        try:
            # So that a script's next request finds values.
            with anyio.move_on_after(_FIRST_SAMPLE_SECONDS):
                await query.answered.wait()
        except BaseException:  # the client has gone, and will never know the id
            self.queries.delete(query)
            raise
        return query


async def _criteria(request: web.BaseRequest) -> _Criteria:
    if not (body := await _body(request)).strip():
        raise Refusal(400, _INVALID)
    # Which a web page cannot send to another site unasked.
    if not request.content_type.endswith(("/json", "+json")):
        raise Refusal(415, "The Content-Type must be application/json")
    try:
        content: Any = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        raise Refusal(400, f"{_INVALID}: the body is not JSON") from None
    if not isinstance(content, dict) or content.get("metrics") in (None, []):
        raise Refusal(400, _INVALID)
    try:
        wanted = msgspec.convert(content, _Criteria)
    except msgspec.ValidationError:
        shape = "metrics is a list of names, and gpu_index a list of whole numbers"
        raise Refusal(400, f"{_INVALID}: {shape}") from None
    if len(wanted.metrics or ()) > MOST_METRICS:
        raise Refusal(400, f"A query can have at most {MOST_METRICS} metrics")
    return wanted


async def _body(request: web.BaseRequest) -> bytes:
    too_large = Refusal(413, f"A body can have at most {LARGEST_BODY} bytes")
    if (request.content_length or 0) > LARGEST_BODY:
        raise too_large
    body = b""
    try:
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        with anyio.fail_after(_BODY_SECONDS):
            while len(body) <= LARGEST_BODY and (chunk := await request.content.read(LARGEST_BODY)):
                body += chunk
    except TimeoutError:
        raise Refusal(408, f"The body did not come within {_BODY_SECONDS:g} s") from None
    except Exception:  # aiohttp has many ways to say that the framing or the encoding is wrong
        raise Refusal(400, f"{_INVALID}: the body cannot be read") from None
    if len(body) > LARGEST_BODY:
        raise too_large
    return body
