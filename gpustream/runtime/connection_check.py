"""Tries each part of a pipeline that reaches outside the agent, for `validate --connect`.

Nothing is written to any sink.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio

from gpustream import places
from gpustream.config.model import PipelineConfig
from gpustream.errors import GpustreamError, Unproven, describe
from gpustream.net import server
from gpustream.net.listen_options import Address
from gpustream.sources.base import SourceContext
from gpustream.sources.services import AgentServices
from gpustream.units import format_duration
from gpustream.watch.pool import open_pool

_SINK_SECONDS = 15.0
# Without persistence mode, a driver takes seconds for each GPU.
_SOURCE_SECONDS = 90.0


class CheckResult(NamedTuple):
    """This says whether one source, sink or setting works, with what was found or went wrong."""

    part: str
    name: str
    works: bool
    detail: str
    is_proven: bool = True
    """This is false if nothing failed, but only a write could show that the part works."""


async def try_all(config: PipelineConfig) -> list[CheckResult]:
    """Try the sinks all at once, the sources one by one, and then the agent's folders and port."""
    sink_results: dict[int, CheckResult] = {}

    async def try_sink(number: int) -> None:
        sink = config.sinks[number].sink
        probe = partial(sink.probe, config.host)
        sink_results[number] = await _try("sink", sink.options.name, probe, _SINK_SECONDS)

    async with anyio.create_task_group() as tasks:
        for number in range(len(config.sinks)):
            tasks.start_soon(try_sink, number)
        sources = await _try_sources(config)
    agent_results = []
    folders = {
        "state_dir": config.state_dir,
        "socket": config.socket and config.socket.parent,
    }
    for key, folder in folders.items():
        if folder:
            agent_results.append(await _try("agent", key, partial(_folder, key, folder), None))
    if config.api:
        agent_results.append(await _try("agent", "api", partial(_port, config.api.listen), None))
    return [*sources, *(sink_results[number] for number in sorted(sink_results)), *agent_results]


async def _try_sources(config: PipelineConfig) -> list[CheckResult]:
    async with open_pool(config.host) as engines:
        context = SourceContext(config.host, _services=AgentServices(engines))
        return [
            await _try(
                "source", source.options.name, partial(source.probe, context), _SOURCE_SECONDS
            )
            for source in sorted(config.sources, key=lambda source: source.traits.reads_first)
        ]


async def _try(
    part: str, name: str | None, probe: Callable[[], Awaitable[str]], seconds: float | None
) -> CheckResult:
    """Run one probe under a deadline, and turn whatever happens into a result."""
    try:
        with anyio.move_on_after(seconds):
            return CheckResult(part, str(name), True, await probe())
        problem = f"no answer within {format_duration(seconds or 0)}; is a firewall in the way?"
    except Unproven as doubt:
        return CheckResult(part, str(name), True, str(doubt), is_proven=False)
    except Exception as error:
        problem = describe(error)
    return CheckResult(part, str(name), False, problem)


async def _folder(key: str, path: Path) -> str:
    if obstacle := places.why_unwritable(path):
        raise GpustreamError(f"{obstacle}; choose another `{key}`")
    return f"{path} can be written to"


async def _port(address: Address) -> str:
    return server.try_binding(address)
