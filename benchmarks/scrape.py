"""Measures Prometheus scrapes: beside the official client, in a crowd, and in memory."""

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
from benchmarks.figure import Figure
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
    """Return the best of 200 CPU times for a call."""
    times = []
    for _ in range(200):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times)


def measure_cost():
    """Render the same series of 8 GPUs with the sink and with prometheus_client.

    The sink's cache of pages is not used. The figure is the ratio of the best of 200 CPU times.
    """
    with _gpus():
        (current := CurrentState(None, {"up": 3600})).update(anyio.run(_samples))
    for dialect in ("gpustream", "dcgm", "rdc"):
        text = f"{{sources: [{{type: nvml}}], sinks: [{{type: prometheus, dialect: {dialect}}}]}}"
        sink = loader.parse(text.encode(), Path("bench.yaml")).sinks[0].sink
        series, registry = series_of(sink.render(current).decode()), CollectorRegistry()
        for name, members in series.items():
            gauge = Gauge(name, name, list(members[0][0]), registry=registry)
            for labels, value in members:
                gauge.labels(**labels).set(value)
        assert series_of(generate_latest(registry).decode()) == series
        ratio = _best(lambda: sink.render(current)) / _best(lambda: generate_latest(registry))  # noqa: B023
        count = sum(map(len, series.values()))
        measures = f"CPU for a `{dialect}` page of {count} series, over prometheus_client's"
        yield Figure(measures, f"{ratio:.2f} times", "Under 1", ratio < 1)


def measure_crowd():
    """Scrape 8 stand-in GPUs for 20 s from 50 threads that never pause, and count the polls."""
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
    yield Figure(
        f"Polls missed at 100 ms, with {SCRAPERS} scrapers",
        f"{missed} of {len(times)}",
        "None",
        not missed,
    )
    yield Figure("Scrapes answered each second", f"{sum(counts) / SECONDS:,.0f}")


def measure_memory():
    """Scrape the exporter each second for 20 s, and take the highest PSS of its processes.

    PSS leaves out their share of the pages that the benchmark's own Python uses too.
    """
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
    yield Figure("Memory of `gpustream dcgm-exporter`", f"{mib:.1f} MiB", "Under 60 MiB", mib < 60)
