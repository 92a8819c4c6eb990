"""Runs a pipeline as a process: it handles signals, tunes memory, and makes sure of the exit."""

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

# An orderly shutdown takes 8 s at most. After this long the process exits regardless, in case a
# plugin is blocking the event loop.
EXIT_SECONDS = 9.0
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# These settings of malloc keep a node's agent small. By default glibc keeps a heap for each thread,
# and holds on to the buffers of a past backlog there. The mmap threshold is above the 256 KiB that
# each socket read allocates, or every read would fault in new pages.
_MALLOC_FOR_SIZE = {_M_ARENA_MAX: 1, _M_MMAP_THRESHOLD: 320 << 10, _M_TRIM_THRESHOLD: 1 << 20}
# These settings favour speed. An agent that reads from Kafka or a recording frees megabytes and
# needs them again many times a second.
_MALLOC_FOR_SPEED = {_M_MMAP_THRESHOLD: 16 << 20, _M_TRIM_THRESHOLD: 32 << 20}


def run(load: Callable[[], PipelineConfig], flags: Running, hang_ups: HangUps) -> None:
    """Load a pipeline and run it until it ends, or until a signal stops it."""
    _on_stop_signals(lambda: os._exit(0))  # Until the pipeline runs, there is nothing to flush.
    _tune_memory(_MALLOC_FOR_SIZE)
    # Otherwise numpy starts a thread for each core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    pipeline = load()
    # A replay with a state folder spools its samples, and must not hold on to that memory.
    policy = pipeline.policy
    if policy.sources_wait_for_sinks and not (policy.saves_state and pipeline.state_dir):
        _tune_memory(_MALLOC_FOR_SPEED)
        gc.set_threshold(50_000)  # Otherwise the collector scans each batch several times.
    gc.freeze()  # The modules are never freed, so the collector need not scan them again.
    with logging_to_stderr(flags.log_level, flags.log_format):
        anyio.run(_run, pipeline, flags.duration, hang_ups)


async def _run(pipeline: PipelineConfig, duration: float | None, hang_ups: HangUps) -> None:
    """Run the agent. SIGINT and SIGTERM stop it, and SIGHUP reloads its file if it has one."""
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

    _on_stop_signals(interrupt)
    if pipeline.file:
        signal.signal(signal.SIGHUP, hang_up)
        if hang_ups.came_early:
            hang_up()
    elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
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
        # At exit, Python would wait for any thread that is stuck on a full pipe or a DNS lookup.
        _exit_after(1.0, status)


@contextlib.asynccontextmanager
async def _serving(operations: Operations) -> AsyncIterator[None]:
    """Serve the control socket, and the REST API if the pipeline has one."""
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(control.serving(operations))
        if options := operations.config.api:
            from gpustream.api import rest

            await stack.enter_async_context(rest.serving(operations, options))
        yield


def _tune_memory(settings: dict[int, int]) -> None:
    """Apply settings to the allocator, if the C library has `mallopt`."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for setting, value in settings.items():
            mallopt(setting, value)


def _on_stop_signals(action: Callable[[], None]) -> None:
    """Call `action` on SIGINT and SIGTERM."""
    # The event loop's signal handlers are not used, because they would not run while something
    # blocks the loop.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: action())


def _exit_after(seconds: float, status: int = 1) -> None:
    """End the process after this long, whatever it is doing then."""
    timer = threading.Timer(seconds, os._exit, [status])
    timer.daemon = True
    timer.start()
