"""Serves the control socket, through which commands such as `gpustream alerts` reach the agent.

It speaks HTTP and JSON on a Unix socket. docs/reference/running.md lists the routes.
"""

import contextlib
import pwd
import socket
import struct
from collections.abc import AsyncIterator
from typing import Annotated, TypeVar

import anyio
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from gpustream import places
from gpustream.alerts.silences import SilenceRequest
from gpustream.api.socket_file import listening
from gpustream.errors import GpustreamError
from gpustream.formats import jsonl
from gpustream.net.server import json_response
from gpustream.runtime.job_inbox import JobRequest
from gpustream.runtime.operations import Operations

# A client that follows alerts gets a blank line this often, so that it can tell a quiet agent from
# one that has stalled.
_HEARTBEAT_SECONDS = 2.0

_Body = TypeVar("_Body")


class _ClearRequest(msgspec.Struct):
    """This is the body of a request to clear alerts."""

    alert_ids: list[str]


class _EndSilenceRequest(msgspec.Struct):
    """This is the body of a request to end a silence."""

    id: str


class _EvidenceRequest(msgspec.Struct):
    """This is the body of a request for the evidence on a GPU or an alert."""

    name: str


class _ReleaseRequest(msgspec.Struct):
    """This is the body of a request to release the GPUs for a time."""

    seconds: Annotated[float, msgspec.Meta(gt=0, le=3650 * 86400)]


@contextlib.asynccontextmanager
async def serving(operations: Operations) -> AsyncIterator[None]:
    """Serve the control socket while the block runs."""
    config = operations.config
    # A replay's alerts are not this node's, and must not be taken for them.
    if not config.socket and not config.has_live_or_kafka_source:
        yield
        return
    suffix = places.SERVER_SOCKET_SUFFIX if config.is_server else ".sock"
    with listening(config.name, config.socket, suffix) as listener:
        server = web.AppRunner(
            _application(operations),
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=0.1,
        )
        await server.setup()
        try:
            if listener:
                await web.SockSite(server, listener).start()
            yield
        finally:
            await server.cleanup()


def _application(operations: Operations) -> web.Application:
    """Return an application with the control socket's routes."""

    async def alerts(request: web.Request) -> web.Response:
        return json_response(operations.alerts_report())

    async def history(request: web.Request) -> web.Response:
        return json_response({"alerts": operations.alert_history()})

    async def follow(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        first = (
            operations.alert_history() if "history" in request.query else operations.firing_alerts()
        )
        with operations.follow_alerts() as changes, contextlib.suppress(anyio.EndOfStream, OSError):
            await response.prepare(request)
            await response.write(jsonl.encode_lines(first))
            while True:
                records = []
                with anyio.move_on_after(_HEARTBEAT_SECONDS):
                    records.append(await changes.receive())
                await response.write(jsonl.encode_lines(records) or b"\n")
        return response

    async def clear(request: web.Request) -> web.Response:
        wanted = await _read_body(request, _ClearRequest)
        outcomes = await operations.clear(set(wanted.alert_ids), _peer_name(request))
        return json_response({"outcomes": [outcome._asdict() for outcome in outcomes]})

    async def silences(request: web.Request) -> web.Response:
        return json_response({"silences": operations.silences()})

    async def begin_silence(request: web.Request) -> web.Response:
        wanted = await _read_body(request, SilenceRequest)
        silence = await operations.begin_silence(wanted, _peer_name(request))
        return json_response({"silence": silence, "is_kept": bool(operations.config.state_dir)})

    async def end_silence(request: web.Request) -> web.Response:
        wanted = await _read_body(request, _EndSilenceRequest)
        silence = await operations.end_silence(wanted.id, _peer_name(request))
        return json_response({"silence": silence})

    async def evidence(request: web.Request) -> web.Response:
        wanted = await _read_body(request, _EvidenceRequest)
        return json_response(await operations.evidence(wanted.name))

    async def status(request: web.Request) -> web.Response:
        return json_response(operations.status_report())

    async def overview(request: web.Request) -> web.Response:
        return json_response(operations.overview_report())

    async def reload(request: web.Request) -> web.Response:
        return json_response(await operations.reload())

    async def release(request: web.Request) -> web.Response:
        await operations.release_gpus(
            (await _read_body(request, _ReleaseRequest)).seconds, _peer_name(request)
        )
        return json_response({"error": None})

    async def resume(request: web.Request) -> web.Response:
        return json_response(
            {"error": None, "open": await operations.resume_gpus(_peer_name(request))}
        )

    async def jobs(request: web.Request) -> web.Response:
        return json_response({"records": [report.job for report in operations.job_reports()]})

    async def job(request: web.Request) -> web.Response:
        wanted, verb = await _read_body(request, JobRequest), request.match_info["verb"]
        if verb == "show":
            report, changed = operations.job_report(wanted.job_id), False
        else:
            act = operations.start_job if verb == "start" else operations.stop_job
            report, changed = await act(wanted, lambda: not request.transport)
        records = [report.job, *report.devices] if report else []
        return json_response({"error": None, "changed": changed, "records": records})

    application = web.Application(middlewares=[_report_errors])
    application.router.add_get("/v1/jobs", jobs)
    application.router.add_post("/v1/jobs/{verb:start|stop|show}", job)
    application.router.add_get("/v1/alerts", alerts)
    application.router.add_get("/v1/alerts/history", history)
    application.router.add_get("/v1/alerts/follow", follow)
    application.router.add_post("/v1/clear", clear)
    application.router.add_get("/v1/silences", silences)
    application.router.add_post("/v1/silences", begin_silence)
    application.router.add_post("/v1/silences/end", end_silence)
    application.router.add_post("/v1/evidence", evidence)
    application.router.add_get("/v1/status", status)
    application.router.add_get("/v1/overview", overview)
    application.router.add_post("/v1/reload", reload)
    application.router.add_post("/v1/release", release)
    application.router.add_post("/v1/resume", resume)
    return application


@web.middleware
async def _report_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Turn a GpustreamError into an answer with an `error`, which the command then prints."""
    try:
        return await handler(request)
    except GpustreamError as error:
        return json_response({"error": str(error)})


async def _read_body(request: web.Request, kind: type[_Body]) -> _Body:
    """Decode the request's JSON body as `kind`, or answer 400."""
    try:
        return msgspec.json.decode(await request.read(), type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        text = msgspec.json.encode({"error": str(error)}).decode()
        raise web.HTTPBadRequest(text=text, content_type="application/json") from None


def _peer_name(request: web.Request) -> str:
    """Return the name of the user at the other end of the socket, as the kernel reports it."""
    connection = request.get_extra_info("socket")
    if connection is None:
        return "someone who has hung up"
    _, uid, _ = struct.unpack(
        "iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"
