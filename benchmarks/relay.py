"""From Kafka to InfluxDB's write API, beside Telegraf and a plain script."""

import json
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks import processes, traffic
from gpustream.formats import jsonl, line
from tests.support.agent import GPUSTREAM, write_pipeline
from tests.support.broker import KafkaBroker
from tests.support.servers import unique_name

GPUS, POLLS = 10_000, 60
_LIMITS = {
    "temperature_celsius": 85,
    "memory_temperature_celsius": 90,
    "power_watts": 720,
    "memory_used_bytes": 81_000 << 20,
    "memory_util_percent": 99,
    "sm_clock_mhz": 2000,
    **dict.fromkeys(("ecc_uncorrectable_errors", "row_remap_failed", "pcie_replays"), 0),
    "retired_pages": 50,
}
_RULES = [{"name": name, "field": name, "above": limit} for name, limit in _LIMITS.items()]
WITH_RULES = [{"type": "rate"}, {"type": "threshold", "rules": _RULES}]

# The quickest of those tried: either parser, batches of 250 to 5,000, GOGC 200 to 800.
_TELEGRAF = """
    [agent]
    omit_hostname = true
    skip_processors_after_aggregators = true
    flush_interval = "500ms"
    metric_batch_size = 1000
    metric_buffer_limit = 20000
    [[inputs.kafka_consumer]]
    brokers = ["{broker}"]
    topics = ["{topic}"]
    consumer_group = "{group}"
    kafka_version = "3.0.0"
    offset = "oldest"
    max_undelivered_messages = 4000
    data_format = "influx"
    influx_parser_type = "upstream"
    [[outputs.influxdb_v2]]
    urls = ["{url}"]
    token = "t"
    organization = "o"
    bucket = "b"
    content_encoding = "identity"
"""


class Cost(NamedTuple):
    speed: float
    """Values from Kafka for each CPU second of the whole process."""
    settled_speed: float
    """The same, over the last two thirds."""
    peak_bytes: int

    def __str__(self):
        return f"{self.speed / 1e6:.2f} M/s, {self.peak_bytes >> 20} MiB"


@contextmanager
def _broker():
    with tempfile.TemporaryDirectory() as scratch, KafkaBroker(Path(scratch)) as kafka:
        yield kafka


def _cost(start, gpus=GPUS, polls=POLLS, with_rates=False):
    """`start` is given the URL to write to."""
    total, third = gpus * polls, None
    with traffic.Counter() as counter:
        with start(counter.url) as process:
            while counter.lines < total:
                assert process.poll() is None
                if not third and counter.lines >= total // 3:
                    third = counter.lines, processes.cpu_seconds([process])
                time.sleep(0.02)
            cpu, peak = processes.cpu_seconds([process]), processes.peak_bytes(process)
        counter.check(gpus, polls, with_rates)
    values = len(traffic.FIELDS)
    return Cost(total * values / cpu, (total - third[0]) * values / (cpu - third[1]), peak)


def _gpustream(kafka, topic, transforms=(), compression="none"):
    def start(url):
        source = {"type": "kafka", "brokers": kafka.address, "topic": topic, "group": unique_name()}
        sink = {"type": "influxdb", "url": url, "org": "o", "bucket": "b", "token": "t"}
        sinks = [sink | {"compression": compression}]
        path = write_pipeline(kafka.folder, sources=[source], transforms=transforms, sinks=sinks)
        return processes.running(GPUSTREAM, "run", "--log-level=warning", path)

    return start


def _telegraf(kafka, topic):
    def start(url):
        settings = _TELEGRAF.format(broker=kafka.address, topic=topic, group=unique_name(), url=url)
        return processes.telegraf(kafka.folder, settings, GOGC="200", GOMAXPROCS="1")

    return start


def _script(kafka, topic):
    rules = json.dumps({"counters": traffic.COUNTERS, "limits": _LIMITS})
    script = processes.PEERS / "plain_relay.py"
    return lambda url: processes.running(sys.executable, script, kafka.address, topic, url, rules)


def measure():
    with _broker() as kafka:
        topic = traffic.produce(kafka, GPUS, POLLS, jsonl.encode)
        stored = sum(path.stat().st_size for path in kafka.folder.glob(f"data/{topic}-*/*.log"))
        yield "a record in Kafka, with zstd", f"{stored / GPUS / POLLS:.0f} bytes", None
        sides = [_gpustream(kafka, topic)]
        if processes.telegraf(kafka.folder, ""):
            sides.append(_telegraf(kafka, traffic.produce(kafka, GPUS, POLLS, line.encode)))
        rounds = [list(map(_cost, sides)) for _ in range(3)]
        ours, *peers = map(max, zip(*rounds, strict=True))
        yield "gpustream: values a CPU second, and memory", str(ours), None
        yield "the same with gzip", str(_cost(_gpustream(kafka, topic, (), "gzip"))), None
        for peer in peers:
            ratio = ours.speed / peer.speed
            yield "Telegraf", str(peer), None
            yield "speed over Telegraf's (at least 1; aim 2)", f"{ratio:.2f} times", ratio >= 1
        if not peers:
            yield "speed over Telegraf's", processes.NO_TELEGRAF, None


def measure_rules():
    with _broker() as kafka:
        topic = traffic.produce(kafka, GPUS, POLLS, jsonl.encode)
        ours = _gpustream(kafka, topic, WITH_RULES)
        sides = ours, _script(kafka, topic), ours
        before, peer, after = (_cost(side, with_rates=True) for side in sides)
    ratio = statistics.harmonic_mean([before.speed, after.speed]) / peer.speed
    yield "gpustream with `rate` and ten rules", str(before), None
    yield "the plain script", str(peer), None
    yield "gpustream again", str(after), None
    yield "speed over the script's (at least 4; aim 6)", f"{ratio:.2f} times", ratio >= 4


def measure_scale():
    costs = {}
    with _broker() as kafka:
        for gpus in (1_000, 100_000):
            polls = 900_000 // gpus
            topic = traffic.produce(kafka, gpus, polls, jsonl.encode)
            costs[gpus] = _cost(_gpustream(kafka, topic, WITH_RULES), gpus, polls, with_rates=True)
            yield f"{gpus:,} GPUs", f"{costs[gpus].settled_speed / 1e6:.2f} M/s", None
    few, many = costs.values()
    ratio, size = few.settled_speed / many.settled_speed, many.peak_bytes - few.peak_bytes
    yield "cost of a value, 100,000 over 1,000 (within 20%)", f"{ratio:.2f}", 0.8 <= ratio <= 1.2
    yield "state a GPU (at most 8 KiB)", f"{size / 99_000 / 1024:.1f} KiB", size <= 99_000 * 8192
