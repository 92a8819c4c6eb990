"""Fetches overviews for `top`, from the running agent or from a pipeline that `top` runs itself."""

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
"""A fetch returns the latest overview as JSON data, or raises GpustreamError."""


@contextlib.asynccontextmanager
async def from_agent(client: Client) -> AsyncIterator[Fetch]:
    """Yield a function that asks the running agent for its overview."""
    yield lambda: anyio.to_thread.run_sync(client.ask, "/v1/overview", abandon_on_cancel=True)


@contextlib.asynccontextmanager
async def from_gpus(driver: str, interval: float) -> AsyncIterator[Fetch]:
    """Run a private agent with no sinks and no state, and yield a function for its overview."""
    import msgspec

    from gpustream.config import loader
    from gpustream.runtime.agent import Agent

    gpus: dict[str, object] = {
        "type": driver,
        "fields": ["default", "processes"],
        "interval": f"{interval}s",
    }
    sources: list[dict[str, object]] = [gpus | {"required": True}]
    if driver != "simulated":
        sources.append({"type": "jobs"})
    document = {
        "name": "no agent",
        "sources": sources,
        "transforms": [{"type": "health"}, {"type": "jobs"}],
    }
    pipeline = loader.parse(json.dumps(document).encode(), Path("top"), with_sinks=False)
    agent = Agent(dataclasses.replace(pipeline, state_dir=None))
    failures: list[GpustreamError] = []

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
