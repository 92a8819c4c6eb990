"""The control socket: HTTP and JSON. docs/alerts.md lists its routes."""

import contextlib
import pwd
import socket
import struct
from collections.abc import AsyncIterator

import anyio
import msgspec
from aiohttp import web

from gpustream.api.socket_file import listening
from gpustream.formats import jsonl
from gpustream.pipeline import control
from gpustream.pipeline.runner import Runner

# So that a follower can tell a quiet agent from one that has stalled.
_HEARTBEAT_SECONDS = 2.0


class _Clear(msgspec.Struct):
    alert_ids: list[str]


@contextlib.asynccontextmanager
async def serving(runner: Runner) -> AsyncIterator[None]:
    pipeline = runner.pipeline
    # A replay's alerts are not this node's, and must not be taken for them.
    if not pipeline.socket and not any(source.live for source in pipeline.sources):
        yield
        return
    with listening(pipeline.name, pipeline.socket) as listener:
        server = web.AppRunner(
            _application(runner), access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        await server.setup()
        try:
            if listener:
                await web.SockSite(server, listener).start()
            yield
        finally:
            await server.cleanup()


def _application(runner: Runner) -> web.Application:
    flow = runner.flow

    async def alerts(request: web.Request) -> web.Response:
        gpus = runner.engines.gpus() if runner.engines else []
        watched = {"gpus": gpus, "rules": control.rule_names(runner)}
        return _json({"alerts": flow.alerts(), "blind": control.blind_spots(runner), **watched})

    async def history(request: web.Request) -> web.Response:
        return _json({"alerts": flow.ledger.history()})

    async def follow(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        first = flow.ledger.history() if "history" in request.query else flow.alerts()
        with flow.ledger.follow() as changes, contextlib.suppress(anyio.EndOfStream, OSError):
            await response.prepare(request)
            await response.write(jsonl.encode_lines(first))
            while True:
                news = []
                with anyio.move_on_after(_HEARTBEAT_SECONDS):
                    news.append(await changes.receive())
                await response.write(jsonl.encode_lines(news) or b"\n")
        return response

    async def clear(request: web.Request) -> web.Response:
        try:
            wanted = msgspec.json.decode(await request.read(), type=_Clear)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            return _json({"error": str(error)}, status=400)
        outcomes = await control.clear(runner, set(wanted.alert_ids), _peer(request))
        return _json({"outcomes": [outcome._asdict() for outcome in outcomes]})

    application = web.Application()
    application.router.add_get("/v1/alerts", alerts)
    application.router.add_get("/v1/alerts/history", history)
    application.router.add_get("/v1/alerts/follow", follow)
    application.router.add_post("/v1/clear", clear)
    return application


def _json(content: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, content_type="application/json")


def _peer(request: web.Request) -> str:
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
