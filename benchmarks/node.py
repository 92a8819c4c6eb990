"""Measures the whole agent on 8 stand-in GPUs, writing to InfluxDB's v2 path and to Kafka.

`gpustream run` reads the fields through the vendor's own Python binding, over the C stand-ins. It
follows a quiet text log, applies `rate` and `health`, and keeps its state on disk. It writes to
VictoriaMetrics and to a Kafka broker, both on loopback.

A measurement lasts 60 s, after 5 s of warm-up. CPU is the sum of the CPU clocks of the agent and
its driver processes. Memory is the highest sum of their PSS, read every 5 s. Both servers are then
read back, and must hold the same number of samples.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from benchmarks import processes
from benchmarks.figure import Figure
from gpustream.formats import jsonl, line
from tests.standins import amdsmi, nvml
from tests.support.agent import Agent, write_pipeline
from tests.support.broker import KafkaBroker
from tests.support.jobs import job
from tests.support.servers import VictoriaMetrics
from tests.support.sysfs import SysfsTree
from tests.support.waiting import eventually

GPUS = 8
WARM_UP_SECONDS = 5
SECONDS = 60

_TELEGRAF = """
    [agent]
    interval = "100ms"
    precision = "1us"
    flush_interval = "1s"
    skip_processors_after_aggregators = true
    [[inputs.file]]
    files = ["{points}"]
    data_format = "influx"
    [[outputs.influxdb_v2]]
    urls = ["{url}"]
    token = "t"
    organization = "o"
    bucket = "b"
    [[outputs.kafka]]
    brokers = ["{broker}"]
    topic = "{topic}"
"""


def nvidia_gpus(folder):
    """Build 8 healthy NVIDIA stand-ins, and return the environment that makes NVML find them."""
    standin = nvml.NvmlStandIn(nvml.build(folder / "nvml"), folder / "state", GPUS)
    return standin.healthy().environment


def amd_gpus(folder):
    """Build 8 healthy MI300 stand-ins, and return the environment that makes amdsmi find them."""
    standin = amdsmi.AmdSmiStandIn(folder / "rocm", amdsmi.build(folder / "rocm"), folder / "state")
    for number in range(GPUS):
        gpu = standin.add().mi300(bus=0x1A + number, uuid=f"a1ff74a1-0000-1000-80e9-{number:012x}")
        gpu.table(pcie_link_width=16, xgmi_link_status=[1] * 7)
        gpu.set_list("pages", "bad_pages", "amdsmi_retired_page_record_t", [])
        for block in ("memory_ecc", "xgmi_ecc"):
            gpu.set(block, "amdsmi_error_count_t")
    return standin.environment


@contextmanager
def _node(make_gpus):
    """Start the two servers, and set the environment for the stand-in GPUs."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in ("kafka", "victoria"):
            (folder / name).mkdir()
        with (
            KafkaBroker(folder / "kafka") as kafka,
            VictoriaMetrics(folder / "victoria") as victoria,
            mock.patch.dict(os.environ, make_gpus(folder)),
        ):
            yield folder, kafka, victoria


def _tree_with_ports(root):
    tree = SysfsTree(root)
    for index in range(GPUS):
        tree.add_port(f"mlx5_{index}")
    return root


def _run(
    make_gpus, interval, fields="default", jobs=0, with_rules=True, with_ports=False, **to_kafka
):
    """Run the agent for a minute, and return its cost and the times of its samples."""
    with _node(make_gpus) as (folder, kafka, victoria):
        topic = kafka.create_topic()
        (log := folder / "kern.log").touch()
        sources = [
            {"type": "auto", "interval": interval, "fields": fields},
            {"type": "kernel_log", "path": log},
        ]
        if with_ports:
            sources.append({"type": "rdma", "sysfs": _tree_with_ports(folder / "ports")})
        transforms = [{"type": "rate"}, {"type": "health", "expect_gpus": GPUS}]
        if jobs:
            sources.append({"type": "jobs"})
            transforms.append({"type": "jobs"})
        pipeline = write_pipeline(
            folder,
            state_dir="agent",
            socket="agent.sock",
            sources=sources,
            transforms=transforms if with_rules else [],
            sinks=[
                {"type": "influxdb", "url": victoria.url, "org": "o", "bucket": "b", "token": "t"},
                {"type": "kafka", "brokers": kafka.address, "topic": topic, **to_kafka},
            ],
        )
        agent = Agent(pipeline)
        try:
            time.sleep(WARM_UP_SECONDS)
            for gpu in range(jobs):
                job("start", gpu, "--gpus", gpu, "--socket", folder / "agent.sock")
            share, pss = processes.steady_cost(agent.process.pid, SECONDS)
        finally:
            status = agent.stop()
        assert status == 0 and "WARNING" not in agent.log, agent.log

        # The cost means nothing unless the work was done.
        times = defaultdict(list)
        for record in (json.loads(message.value()) for message in kafka.messages(topic)):
            if record["kind"] != "sample" or record["tags"]["entity"] == "port":
                continue
            values = len(record["values"])
            assert record["values"]["up"] == 1 and values > 20
            times[record["tags"]["id"]].append(record["time_us"])
        assert len(times) == GPUS
        total = sum(map(len, times.values()))
        eventually(lambda: sum(len(s["values"]) for s in victoria.export("gpu_up")) == total)
        return SimpleNamespace(
            percent=share * 100,
            mib=pss / 2**20,
            times=list(times.values()),
            values=values,
            last_poll=[jsonl.decode(message.value()) for message in kafka.messages(topic)[-GPUS:]],
        )


def _cost(vendor, make_gpus):
    run = _run(make_gpus, "1s", with_ports=True)
    assert all(len(times) >= SECONDS for times in run.times)
    yield Figure(
        f"CPU for 8 {vendor} stand-in GPUs at 1 s",
        f"{run.percent:.2f}% of a core",
        "At most 1%",
        run.percent <= 1,
    )
    yield Figure("Memory", f"{run.mib:.1f} MiB", "At most 80 MiB", run.mib <= 80)


def measure_cost():
    """Poll the default fields of NVIDIA GPUs each second. Every poll must reach the servers."""
    return _cost("NVIDIA", nvidia_gpus)


def measure_amd_cost():
    """Poll the default fields of AMD GPUs each second. Every poll must reach the servers."""
    return _cost("AMD", amd_gpus)


def measure_all():
    """Run `node` with the default fields and then with all of them, for each vendor."""
    for vendor, make_gpus in (("NVIDIA", nvidia_gpus), ("AMD", amd_gpus)):
        default, everything = (_run(make_gpus, "1s", fields) for fields in ("default", "all"))
        ratio = everything.percent / default.percent
        measures = f"CPU for {vendor}'s `all` fields ({everything.values}), over `default`"
        yield Figure(measures, f"{ratio:.2f} times", "At most 2", ratio <= 2)


def measure_jobs():
    """Run `node` as it is, and then with the `jobs` source and transform and a job on each GPU."""
    without, counting = (_run(nvidia_gpus, "1s", jobs=jobs, with_ports=True) for jobs in (0, GPUS))
    ratio = counting.percent / without.percent
    value = f"{ratio:.2f} times; {counting.percent:.2f}% of a core"
    yield Figure("CPU with a job on each GPU, over that without", value)
    yield Figure("Memory with those jobs", f"{counting.mib:.1f} MiB")


def measure_pace():
    """Run `node` at 100 ms, and judge its pace by the times of the samples in Kafka.

    The drift is the median distance from a perfect 100 ms grid in the last 5 s, less that in the
    first 5 s.
    """
    run = _run(nvidia_gpus, "100ms")
    times = run.times[0]
    missed = sum(round((each[-1] - each[0]) / 100_000) + 1 - len(each) for each in run.times)
    offsets = [(time - times[0] - number * 100_000) / 1000 for number, time in enumerate(times)]
    drift = statistics.median(offsets[-50:]) - statistics.median(offsets[:50])
    late = max(offsets) - statistics.median(offsets)
    yield Figure("Polls missed at 100 ms", f"{missed} of {len(times) * GPUS:,}", "None", not missed)
    yield Figure("Drift over the minute", f"{drift:+.2f} ms", "Under 1 ms", abs(drift) < 1)
    yield Figure("Delay of the latest poll", f"{late:.1f} ms")
    yield Figure("CPU at 100 ms", f"{run.percent:.2f}% of a core")


def measure_peers():
    """Run `node` at 100 ms with zstd, beside peers/bare_loop.py and Telegraf.

    The first run has no transforms. Such quick polls reach the pipeline a few at a time, so the
    last run gives one sink `flush_interval: 999ms`, which sends every poll at once. The loop reads
    the same fields as the agent.
    """
    ours, with_rules = (
        _run(nvidia_gpus, "100ms", with_rules=rules, compression="zstd") for rules in (False, True)
    )
    hurried = _run(
        nvidia_gpus, "100ms", with_rules=False, compression="zstd", flush_interval="999ms"
    )
    with _node(nvidia_gpus) as (folder, kafka, victoria):
        with processes.running(sys.executable, processes.PEERS / "bare_loop.py") as loop:
            time.sleep(WARM_UP_SECONDS)
            bare = processes.steady_cost(loop.pid, SECONDS)[0] * 100
            assert loop.poll() is None
        ratio = ours.percent / bare
        value = f"{ratio:.1f} times its {bare:.2f}% of a core"
        yield Figure(
            "CPU at 100 ms, over a bare pynvml loop's", value, "At most 3. Aim 1.5", ratio <= 3
        )
        yield Figure("The same with `rate` and `health`", f"{with_rules.percent / bare:.1f} times")
        yield Figure("The same with every poll sent at once", f"{hurried.percent / bare:.1f} times")
        measures, target = "Memory over Telegraf's", "Under 1. Aim 0.5"
        if mib := _telegrafs_memory(folder, kafka, victoria, ours.last_poll):
            yield Figure(
                measures, f"{ours.mib / mib:.2f} times its {mib:.0f} MiB", target, ours.mib < mib
            )
        else:
            yield Figure(measures, None, target)


def _telegrafs_memory(folder, kafka, victoria, poll):
    """Return Telegraf's highest PSS in MiB, or None if TELEGRAF is not set.

    Telegraf does not read the GPUs. It reads one poll's points from a file ten times a second, and
    writes them to the same two servers.
    """
    points, topic = folder / "points", kafka.create_topic()
    points.write_bytes(b"".join(line.encode(each).rpartition(b" ")[0] + b"\n" for each in poll))
    settings = _TELEGRAF.format(points=points, url=victoria.url, broker=kafka.address, topic=topic)
    if not (peer := processes.telegraf(folder, settings)):
        return None
    with peer as process:
        time.sleep(WARM_UP_SECONDS)
        pss = processes.steady_cost(process.pid, SECONDS)[1]
    assert len(kafka.messages(topic)) >= 10 * GPUS * SECONDS and victoria.export("gpu_up")
    return pss / 2**20
