"""Where `top` gets its overviews: from the running agent, or from a pipeline of its own."""

import contextlib
import dataclasses
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread

from gpustream.cli.client import Client
from gpustream.errors import GpustreamError

Fetch = Callable[[], Awaitable[Any]]
"""Raises GpustreamError."""


@contextlib.asynccontextmanager
async def of_agent(client: Client) -> AsyncIterator[Fetch]:
    yield lambda: anyio.to_thread.run_sync(client.ask, "/v1/overview", abandon_on_cancel=True)


@contextlib.asynccontextmanager
async def direct(driver: str, interval: float) -> AsyncIterator[Fetch]:
    import msgspec

    from gpustream.config import loader
    from gpustream.runtime.agent import Agent

    gpus = {"type": driver, "fields": ["default", "processes"], "interval": f"{interval}s"}
    document = {
        "name": "no agent",
        "sources": [gpus | {"required": True}, *[{"type": "jobs"}] * (driver != "simulated")],
        "transforms": [{"type": "health"}, {"type": "jobs"}],
    }
    pipeline = loader.parse(json.dumps(document).encode(), Path("top"), with_sinks=False)
    agent, failures = Agent(dataclasses.replace(pipeline, state_dir=None)), []

    async def run() -> None:
        try:
            await agent.run()
        except GpustreamError as error:
            failures.append(error)
        agent.started.set()

    async def overview() -> Any:
        if failures:
            raise failures[0]
        return msgspec.to_builtins(agent.operations.overview_report())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        await agent.started.wait()
        if not failures:
            yield overview
        tasks.cancel_scope.cancel()
    if failures:
        raise failures[0]
