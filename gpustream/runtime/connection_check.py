"""`validate --connect`: tries each part of a pipeline that reaches outside, and writes nothing."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio

from gpustream import places
from gpustream.config.loader import PipelineConfig
from gpustream.errors import GpustreamError, Unproven, describe
from gpustream.faults.dedup import FaultDeduplicator
from gpustream.net import server
from gpustream.net.listen_options import Address
from gpustream.sources.base import SourceContext
from gpustream.units import format_duration
from gpustream.watch.pool import open_pool

_SINK_SECONDS = 15.0
# Without persistence mode, a driver takes seconds for each GPU.
_SOURCE_SECONDS = 90.0


class CheckResult(NamedTuple):
    part: str
    name: str
    works: bool
    detail: str
    is_proven: bool = True


async def try_all(pipeline: PipelineConfig) -> list[CheckResult]:
    trials: dict[int, CheckResult] = {}

    async def try_sink(number: int) -> None:
        sink = pipeline.branches[number].sink
        probe = partial(sink.probe, pipeline.host)
        trials[number] = await _try("sink", sink.options.name, probe, _SINK_SECONDS)

    async with anyio.create_task_group() as tasks:
        for number in range(len(pipeline.branches)):
            tasks.start_soon(try_sink, number)
        sources = await _try_sources(pipeline)
    own = []
    folders = {
        "state_dir": pipeline.state_dir,
        "socket": pipeline.socket and pipeline.socket.parent,
    }
    for key, folder in folders.items():
        if folder:
            own.append(await _try("agent", key, partial(_folder, key, folder), None))
    if pipeline.api:
        own.append(await _try("agent", "api", partial(_port, pipeline.api.listen), None))
    return [*sources, *(trials[number] for number in sorted(trials)), *own]


async def _try_sources(pipeline: PipelineConfig) -> list[CheckResult]:
    async with open_pool(pipeline.host) as engines:
        context = SourceContext(pipeline.host, engines, FaultDeduplicator())
        return [
            await _try("source", one.options.name, partial(one.probe, context), _SOURCE_SECONDS)
            for one in sorted(pipeline.sources, key=lambda one: one.reads_first)
        ]


async def _try(
    part: str, name: str | None, probe: Callable[[], Awaitable[str]], seconds: float | None
) -> CheckResult:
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
