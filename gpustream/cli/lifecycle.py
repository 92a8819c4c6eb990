"""Runs a pipeline as a process: signals, and an exit that comes on time."""

import asyncio
import contextlib
import ctypes
import gc
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable

import anyio

from gpustream.api import control
from gpustream.cli import systemd
from gpustream.cli.hang_ups import HangUps
from gpustream.cli.logs import logging_to_stderr
from gpustream.cli.usage import Running
from gpustream.config.model import PipelineConfig
from gpustream.runtime.agent import Agent
from gpustream.runtime.operations import Operations

# The orderly way out takes 8 s at most. This is for a plugin that will not yield.
EXIT_SECONDS = 9.0
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# Left alone, glibc keeps a heap for each thread, and keeps the buffers of a backlog there. The
# threshold is above the 256 KiB that each socket read takes, or that would fault in anew.
_FLAT = {_M_ARENA_MAX: 1, _M_MMAP_THRESHOLD: 320 << 10, _M_TRIM_THRESHOLD: 1 << 20}
# Behind Kafka, megabytes are freed and needed again many times a second.
_QUICK = {_M_MMAP_THRESHOLD: 16 << 20, _M_TRIM_THRESHOLD: 32 << 20}


def run(load: Callable[[], PipelineConfig], flags: Running, hang_ups: HangUps) -> None:
    _on_signals(lambda: os._exit(0))  # until something runs, there is nothing to flush
    _tune_memory(_FLAT)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or numpy starts a thread for each core
    pipeline = load()
    if not pipeline.policy.watches_this_node:
        _tune_memory(_QUICK)
        gc.set_threshold(50_000)  # or each batch is scanned several times on its way
    gc.freeze()  # the modules are here to stay, and need not be scanned again
    with logging_to_stderr(flags.log_level, flags.log_format):
        anyio.run(_run, pipeline, flags.duration, hang_ups)


async def _run(pipeline: PipelineConfig, duration: float | None, hang_ups: HangUps) -> None:
    agent = Agent(pipeline)
    loop = asyncio.get_running_loop()

    def interrupt() -> None:
        _exit_after(EXIT_SECONDS)
        if not loop.is_closed():
            loop.call_soon_threadsafe(agent.stop)

    async def enforce_exit() -> None:
        await agent.stopping.wait()
        _exit_after(EXIT_SECONDS)

    def hang_up(*_: object) -> None:
        if hang_ups.terminal_has_closed():
            interrupt()
        elif not loop.is_closed():
            loop.call_soon_threadsafe(agent.operations.request_reload)

    _on_signals(interrupt)
    if pipeline.file:
        signal.signal(signal.SIGHUP, hang_up)
        if hang_ups.came_early:
            hang_up()
    elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, lambda *_: interrupt())
    tasks = loop.create_task(enforce_exit()), loop.create_task(systemd.report(agent))
    status = 1
    try:
        await agent.run(duration, _serving)
        agent.require_nothing_lost()
        status = 0
    finally:
        for task in tasks:
            task.cancel()
        # Python would wait for a thread that is stuck on a full pipe or a DNS lookup.
        _exit_after(1.0, status)


@contextlib.asynccontextmanager
async def _serving(operations: Operations) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(control.serving(operations))
        if options := operations.config.api:
            from gpustream.api import rest

            await stack.enter_async_context(rest.serving(operations, options))
        yield


def _tune_memory(settings: dict[int, int]) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for setting, value in settings.items():
            mallopt(setting, value)


def _on_signals(action: Callable[[], None]) -> None:
    # Not the event loop's handlers, which would not run while something blocks the loop.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: action())


def _exit_after(seconds: float, status: int = 1) -> None:
    timer = threading.Timer(seconds, os._exit, [status])
    timer.daemon = True
    timer.start()
