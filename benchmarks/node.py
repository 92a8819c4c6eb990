"""The whole agent on 8 stand-in GPUs, writing to InfluxDB's v2 path and to Kafka."""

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
from gpustream.formats import jsonl, line
from tests.standins import amdsmi, nvml
from tests.support.agent import Agent, write_pipeline
from tests.support.broker import KafkaBroker
from tests.support.jobs import job
from tests.support.servers import VictoriaMetrics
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
    standin = nvml.NvmlStandIn(nvml.build(folder / "nvml"), folder / "state", GPUS)
    return standin.healthy().environment


def amd_gpus(folder):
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


def _run(make_gpus, interval, fields="default", jobs=0, with_rules=True, **to_kafka):
    with _node(make_gpus) as (folder, kafka, victoria):
        topic = kafka.create_topic()
        (log := folder / "kern.log").touch()
        pipeline = write_pipeline(
            folder,
            state_dir="agent",
            socket="agent.sock",
            sources=[
                {"type": "auto", "interval": interval, "fields": fields},
                {"type": "kernel_log", "path": log},
                *[{"type": "jobs"}] * bool(jobs),
            ],
            transforms=[
                {"type": "rate"},
                {"type": "health", "expect_gpus": GPUS},
                *[{"type": "jobs"}] * bool(jobs),
            ]
            * with_rules,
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
            if record["kind"] != "sample":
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


def _cost(make_gpus):
    run = _run(make_gpus, "1s")
    assert all(len(times) >= SECONDS for times in run.times)
    yield "CPU at 1 s, of one core (at most 1%)", f"{run.percent:.2f}%", run.percent <= 1
    yield "peak PSS of all processes (at most 80 MiB)", f"{run.mib:.0f} MiB", run.mib <= 80


def measure_cost():
    return _cost(nvidia_gpus)


def measure_amd_cost():
    return _cost(amd_gpus)


def measure_all():
    for vendor, make_gpus in (("NVIDIA", nvidia_gpus), ("AMD", amd_gpus)):
        default, everything = (_run(make_gpus, "1s", fields) for fields in ("default", "all"))
        ratio = everything.percent / default.percent
        figure = f"{ratio:.2f} ({everything.percent:.2f}%, {everything.values} values)"
        yield f"CPU of `all` over `default`, {vendor} (at most 2)", figure, ratio <= 2


def measure_jobs():
    without, counting = (_run(nvidia_gpus, "1s", jobs=jobs) for jobs in (0, GPUS))
    figure = f"{counting.percent / without.percent:.2f} ({counting.percent:.2f}%)"
    yield "CPU with a job on each GPU, over that without `jobs`", figure, None


def measure_pace():
    run = _run(nvidia_gpus, "100ms")
    times = run.times[0]
    missed = sum(round((own[-1] - own[0]) / 100_000) + 1 - len(own) for own in run.times)
    offsets = [(time - times[0] - number * 100_000) / 1000 for number, time in enumerate(times)]
    drift = statistics.median(offsets[-50:]) - statistics.median(offsets[:50])
    late = max(offsets) - statistics.median(offsets)
    yield "polls missed at 100 ms (none)", f"{missed} of {len(times) * GPUS}", missed == 0
    yield "drift from the first 5 s to the last (under 1 ms)", f"{drift:+.2f} ms", abs(drift) < 1
    yield "the latest poll", f"{late:.1f} ms late", None
    yield "CPU at 100 ms, of one core", f"{run.percent:.2f}%", None


def measure_peers():
    ours, with_rules = (
        _run(nvidia_gpus, "100ms", with_rules=rules, compression="zstd") for rules in (False, True)
    )
    hurried = _run(
        nvidia_gpus, "100ms", with_rules=False, compression="zstd", flush_interval="999ms"
    )
    yield "gpustream at 100 ms", f"{ours.percent:.2f}%, {ours.mib:.0f} MiB", None
    with _node(nvidia_gpus) as (folder, kafka, victoria):
        with processes.running(sys.executable, processes.PEERS / "bare_loop.py") as loop:
            time.sleep(WARM_UP_SECONDS)
            bare = processes.steady_cost(loop.pid, SECONDS)[0] * 100
            assert loop.poll() is None
        ratio = ours.percent / bare
        yield "a bare pynvml loop", f"{bare:.2f}%", None
        yield "CPU over the loop's (at most 3; aim 1.5)", f"{ratio:.2f} times", ratio <= 3
        yield "the same with `rate` and `health`", f"{with_rules.percent / bare:.2f} times", None
        yield "the same with every poll at once", f"{hurried.percent / bare:.2f} times", None
        if mib := _telegrafs_memory(folder, kafka, victoria, ours.last_poll):
            figure = f"{ours.mib / mib:.2f} (of {mib:.0f} MiB)"
            yield "memory over Telegraf's (under 1; aim 0.5)", figure, ours.mib < mib
        else:
            yield "memory over Telegraf's", processes.NO_TELEGRAF, None


def _telegrafs_memory(folder, kafka, victoria, poll):
    """It is spared the GPUs, and reads one poll's points from a file again and again."""
    points, topic = folder / "points", kafka.create_topic()
    points.write_bytes(b"".join(line.encode(one).rpartition(b" ")[0] + b"\n" for one in poll))
    settings = _TELEGRAF.format(points=points, url=victoria.url, broker=kafka.address, topic=topic)
    if not (peer := processes.telegraf(folder, settings)):
        return None
    with peer as process:
        time.sleep(WARM_UP_SECONDS)
        pss = processes.steady_cost(process.pid, SECONDS)[1]
    assert len(kafka.messages(topic)) >= 10 * GPUS * SECONDS and victoria.export("gpu_up")
    return pss / 2**20
