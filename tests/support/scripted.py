"""Scripted sources and sinks, and an agent between them."""

from contextlib import asynccontextmanager

import anyio

from gpustream import plugin
from gpustream.config.model import PipelineConfig, SinkConfig
from gpustream.runtime.agent import Agent
from gpustream.timings import Timings

TIMINGS = Timings()
"""`make` gives these to its agent. The `timings` fixture lets one test change them."""


class Script(plugin.Source):
    """Gives its batches, and then ends or stays silent."""

    def __init__(self, *batches, live=True, ends=True, name="script"):
        super().__init__(plugin.SourceOptions(name=name))
        self.batches, self.live, self.ends, self.safe = list(batches), live, ends, []
        self._pushed = self._wants_more = None

    async def push(self, *records):
        """Give one more batch to a source that does not end, and wait until it is committed."""
        self.batches.append(list(records))
        self._wants_more = anyio.Event()
        if self._pushed:
            self._pushed.set()
        await self._wants_more.wait()

    async def read(self):
        while not self.batches:
            if self.ends:
                return None
            if self._wants_more:
                self._wants_more.set()
            self._pushed = anyio.Event()
            await self._pushed.wait()
        if isinstance(batch := self.batches.pop(0), Exception):
            raise batch
        return plugin.Batch(batch, position=len(self.batches))

    def acknowledge(self, position):
        self.safe.append(position)


class Recorder(plugin.Sink):
    """`trouble` is given each batch first, and may raise or stall."""

    def __init__(self, name="sink", trouble=None, transforms=(), **options):
        super().__init__(plugin.SinkOptions(name=name, **options))
        self.trouble, self.transforms = trouble, list(transforms)
        self.records, self.calls = [], []

    async def open(self):
        self.calls.append("open")

    async def write(self, records):
        self.calls.append("write")
        if self.trouble:
            await self.trouble(records)
        self.records += records

    async def close(self):
        self.calls.append("close")


async def refuse(records):
    raise ConnectionRefusedError("nobody there")


async def stall(records):
    await anyio.sleep_forever()


def make(source, *sinks, transforms=(), tags=None, state_dir=None):
    branches = [SinkConfig(sink, getattr(sink, "transforms", [])) for sink in sinks]
    sources = source if isinstance(source, list) else [source]
    parts = sources, list(transforms), branches
    return Agent(PipelineConfig("t", "n1", tags or {}, *parts, [], state_dir), TIMINGS)


@asynccontextmanager
async def running(agent):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(agent.run)
        yield agent
        agent.stop()
