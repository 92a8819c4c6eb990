"""What Prometheus scrapes cost: against the official client, in a crowd, and in memory."""

import os
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import anyio
import psutil
from prometheus_client import CollectorRegistry, Gauge, generate_latest

import gpustream
from benchmarks.node import GPUS, nvidia_gpus
from gpustream.config import loader
from gpustream.sinks.current import CurrentState
from tests.support.agent import Agent, write_pipeline
from tests.support.scraping import Endpoint, series_of

SCRAPERS = 50
SECONDS = 20


@contextmanager
def _gpus():
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, nvidia_gpus(Path(scratch))),
    ):
        yield Path(scratch)


async def _samples():
    async with gpustream.connect("nvml") as gpus, gpus.watch("all", interval=0.2) as watch:
        await anyio.sleep(1)
        return watch.latest()


def _best(work):
    times = []
    for _ in range(200):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times)


def measure_cost():
    with _gpus():
        (current := CurrentState(None, {"up": 3600})).update(anyio.run(_samples))
    for dialect in ("gpustream", "dcgm", "rdc"):
        text = f"{{sources: [{{type: nvml}}], sinks: [{{type: prometheus, dialect: {dialect}}}]}}"
        sink = loader.parse(text.encode(), Path("bench.yaml")).sinks[0].sink
        series, registry = series_of(sink.render(current).decode()), CollectorRegistry()
        for name, own in series.items():
            gauge = Gauge(name, name, list(own[0][0]), registry=registry)
            for labels, value in own:
                gauge.labels(**labels).set(value)
        assert series_of(generate_latest(registry).decode()) == series
        ratio = _best(lambda: sink.render(current)) / _best(lambda: generate_latest(registry))  # noqa: B023
        figure = f"{ratio:.2f} ({sum(map(len, series.values()))} series)"
        yield f"{dialect}: CPU over prometheus_client's (under 1)", figure, ratio < 1


def measure_crowd():
    with _gpus() as folder:
        end, done, counts = Endpoint(), threading.Event(), [0] * SCRAPERS
        sinks = [{"type": "prometheus", "listen": end.address}, {"type": "stdout"}]
        sources = [{"type": "nvml", "interval": "100ms"}]
        agent = Agent(write_pipeline(folder, state_dir="agent", sources=sources, sinks=sinks))

        def scrape(number):
            while not done.is_set():
                assert end.ask("/metrics").body.count(b"\ngpustream_up{") == GPUS
                counts[number] += 1

        try:
            agent.wait_for(lambda: end.health() == 200)
            threads = [threading.Thread(target=scrape, args=(n,)) for n in range(SCRAPERS)]
            for thread in threads:
                thread.start()
            time.sleep(SECONDS)
            assert all(thread.is_alive() for thread in threads)
        finally:
            done.set()
            for thread in threads:
                thread.join()
            assert agent.stop() == 0
        times = [r["time_us"] for r in agent.records("sample") if r["tags"]["index"] == "0"]
    missed = round((times[-1] - times[0]) / 100_000) + 1 - len(times)
    yield (
        f"polls missed at 100 ms, {SCRAPERS} scrapers (none)",
        f"{missed} of {len(times)}",
        not missed,
    )
    yield "scrapes answered each second", f"{sum(counts) / SECONDS:.0f}", None


def measure_memory():
    with _gpus() as folder:
        end, pss = Endpoint(), 0
        agent = Agent(folder / "none", command=["dcgm-exporter", "-a", end.address, "-c", "1000"])
        try:
            agent.wait_for(lambda: "DCGM_FI_PROF_DRAM_ACTIVE" in end.text())
            main = psutil.Process(agent.process.pid)
            for _ in range(SECONDS):
                time.sleep(1)
                assert len(end.series("DCGM_FI_DEV_GPU_TEMP")) == GPUS
                processes = [main, *main.children(recursive=True)]
                pss = max(pss, sum(process.memory_full_info().pss for process in processes))
        finally:
            assert agent.stop() == 0
    mib = pss / 2**20
    yield "peak PSS of `dcgm-exporter` (under 60 MiB)", f"{mib:.1f} MiB", mib < 60
