"""Quick polls that reach the agent a few at a time."""

import os
import signal
import time
from contextlib import asynccontextmanager

import anyio
import pytest

import gpustream
from gpustream.config import loader
from gpustream.drivers import process, supervisor
from gpustream.sources.base import SourceContext
from gpustream.sources.gpu import GpuOptions, NvmlSource
from gpustream.sources.services import AgentServices
from gpustream.watch.engine import WatchRequest
from gpustream.watch.feed import Feed
from gpustream.watch.pool import open_pool
from tests.support.agent import write_pipeline
from tests.support.waiting import PATIENCE, eventually, until

POWER = WatchRequest(None, ("power_watts",), 0.02)


@asynccontextmanager
async def gathering():
    async with open_pool("n1") as pool:
        pool.let_gather(True)
        yield Feed(engines := await pool.open("nvml"), [POWER]), engines


async def until_batches(feed, has_the_size):
    """Three in a row, which a busy machine would hardly make by chance."""
    sizes = [None] * 3
    with anyio.fail_after(PATIENCE):
        while not all(size and has_the_size(size) for size in sizes[-3:]):
            sizes.append(sum(one.tags["index"] == "0" for one in await feed.take()))


async def test_polls_gather_unless_a_program_watches_too(nvml):
    async with gathering() as (feed, engines):
        await until_batches(feed, lambda polls: polls > 5)
        program = Feed(engines, ())
        program.feeds_pipeline = False
        engines[0].subscribe(program, [POWER])
        await until_batches(feed, lambda polls: polls == 1)


async def test_what_has_gathered_is_not_kept_by_a_poll_that_hangs(nvml):
    async with gathering() as (feed, _):
        await until(lambda: nvml.gpus[2].power.calls > 20)
        for gpu in nvml.gpus:
            gpu.blocked.value = 1
        records = []
        await until(
            lambda: records.extend(feed.take_nowait()) or any(not r.values["up"] for r in records)
        )
        given = [one for one in records if one.values["up"] and one.tags["index"] == "2"]
        assert 0 <= nvml.gpus[2].power.calls - len(given) <= 1, "but for the call that hangs"


@asynccontextmanager
async def source_with_polls_waiting(nvml, monkeypatch):
    """Yield the source, its pool and the number of polls of GPU 0 that are surely complete."""
    monkeypatch.setattr(process, "GATHER_SECONDS", 3600)
    monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 3600)
    async with open_pool("n1") as pool:
        pool.let_gather(True)
        source = NvmlSource(GpuOptions(fields=("power_watts",), interval=0.02))
        await source.open(SourceContext("n1", _services=AgentServices(pool)))
        # The first poll wakes the agent, which takes every poll that has been made by then.
        await until(lambda: nvml.gpus[0].power.calls > source._feed.kept() + 20)
        yield source, pool, nvml.gpus[0].power.calls - 1
        await source.close()


def polls_of_gpu_0(records):
    return sum(one.tags.get("index") == "0" and "power_watts" in one.values for one in records)


@pytest.mark.parametrize("end", ["stop", "release", "crash", "end of the pool"])
async def test_polls_that_have_gathered_are_delivered_at_any_end(nvml, monkeypatch, end):
    async with source_with_polls_waiting(nvml, monkeypatch) as (source, pool, made):
        assert source._feed.kept() < made, "most of them are still in the pipe"
        [engine] = pool.engines()
        if end == "release":
            pool.set_released(True)
        elif end == "crash":
            os.kill(engine.supervisor.pids()[0], signal.SIGKILL)
        elif end == "end of the pool":
            engine.supervisor.close()
        if end != "stop":
            await until(lambda: not engine.supervisor.is_open)
        assert polls_of_gpu_0(source.remaining().records) >= made


async def test_an_event_does_not_wait_for_polls_to_gather(monkeypatch):
    monkeypatch.setattr(process, "GATHER_SECONDS", 3600)
    monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 3600)
    fault = {"at": 1.0, "gpu": 0, "xid": 48, "lost": 0, "hang": 0, "ecc": 0}
    async with open_pool("n1") as pool:
        pool.let_gather(True)
        engines = await pool.open("simulated", {"count": 1, "faults": [fault]})
        feed = Feed(engines, [POWER._replace(interval=0.15, events=True)])
        await until(lambda: any(record.kind == "event" for record in feed.take_nowait()))


async def test_polls_that_are_never_made_are_counted(nvml, monkeypatch):
    async with source_with_polls_waiting(nvml, monkeypatch) as (source, pool, _):
        os.kill(child := pool.engines()[0].supervisor.pids()[0], signal.SIGSTOP)
        await anyio.sleep(0.5)
        calls = nvml.gpus[0].power.calls
        os.kill(child, signal.SIGCONT)
        await until(lambda: nvml.gpus[0].power.calls > calls + 2)
        source.remaining()
        assert source.figures()["polls_missed"] >= 20 * len(nvml.gpus)
    assert source.figures()["polls_missed"] >= 20 * len(nvml.gpus)


async def test_a_program_learns_of_the_polls_that_its_blocked_loop_cost(nvml, monkeypatch):
    def child_has_stood_still():
        calls = nvml.gpus[0].power.calls
        time.sleep(0.5)
        return nvml.gpus[0].power.calls == calls

    monkeypatch.setattr(process, "_PIPE_BYTES", 4096)
    monkeypatch.setattr(process, "_READ_BYTES", 4096)
    async with gpustream.connect("nvml") as gpus, gpus.watch(interval=0.01, gpus=[0]) as watch:
        eventually(child_has_stood_still)
        await until(lambda: watch.statistics().skipped >= 40)
        samples, statistics = watch.since_last_call(), watch.statistics()
    assert (samples.missed, len(samples)) == (statistics.skipped, statistics.samples)


async def test_a_slow_gpu_misses_polls_and_the_others_do_not(nvml):
    async with gpustream.connect("nvml") as gpus:
        slow, quick = [await gpus.watch("power_watts", gpus=[n], interval=0.1) for n in (0, 1)]
        nvml.gpus[0].delay_ms.value = 1000
        await until(lambda: slow.statistics().skipped > quick.statistics().skipped + 5)


@pytest.mark.parametrize(
    ("sinks", "expected"),
    [
        ([{"type": "file", "path": "out"}], True),
        ([{"type": "file", "path": "out"}, {"type": "stdout"}], False),
        ([{"type": "prometheus"}], False),
    ],
)
def test_only_sinks_that_batch_let_polls_gather(tmp_path, sinks, expected):
    path = write_pipeline(tmp_path, sources=[{"type": "simulated"}], sinks=sinks)
    assert loader.load(path).all_sinks_batch is expected
