"""Measures the path from Kafka to InfluxDB's write API, beside Telegraf and a plain script.

60 polls of 10,000 GPUs, with 40 values each, wait in 32 partitions. There is one zstd batch for
each poll of each node. Each program writes them, uncompressed, to a local server that only keeps
the bodies. Every point must arrive once with all its fields, and one in a hundred is compared value
by value. The CPU time is that of the whole process, with its start.
"""

import json
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks import processes, traffic
from benchmarks.figure import Figure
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

# These are the quickest settings found, among both parsers, batches of 250 to 5,000, and GOGC from
# 200 to 800.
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
    """This is what one program needed to relay the whole topic."""

    speed: float
    """This counts the values from Kafka for each CPU second of the whole process."""
    settled_speed: float
    """This is the speed over the last two thirds of the run."""
    peak_bytes: int

    def __str__(self):
        return f"{self.speed / 1e6:.2f} million, in {self.peak_bytes >> 20} MiB"


@contextmanager
def _broker():
    with tempfile.TemporaryDirectory() as scratch, KafkaBroker(Path(scratch)) as kafka:
        yield kafka


def _cost(start, gpus=GPUS, polls=POLLS, with_rates=False):
    """Run a program until it has relayed every record. `start` starts it, given the URL."""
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
    """Relay the topic with no transforms, and take the best of three turns of each program.

    Telegraf is given line protocol where gpustream has JSON, and the quickest settings found for
    it.
    """
    with _broker() as kafka:
        topic = traffic.produce(kafka, GPUS, POLLS, jsonl.encode)
        stored = sum(path.stat().st_size for path in kafka.folder.glob(f"data/{topic}-*/*.log"))
        yield Figure("Size of a record in Kafka, with zstd", f"{stored / GPUS / POLLS:.0f} bytes")
        sides = [_gpustream(kafka, topic)]
        if processes.telegraf(kafka.folder, ""):
            sides.append(_telegraf(kafka, traffic.produce(kafka, GPUS, POLLS, line.encode)))
        rounds = [list(map(_cost, sides)) for _ in range(3)]
        ours, *peers = map(max, zip(*rounds, strict=True))
        yield Figure("Values for each CPU second, from Kafka to InfluxDB's API", str(ours))
        yield Figure("The same with gzip", str(_cost(_gpustream(kafka, topic, (), "gzip"))))
    measures, target = "Speed over Telegraf's", "At least 1. Aim 1.5"
    if peers:
        ratio = ours.speed / peers[0].speed
        value = f"{ratio:.2f} times; Telegraf takes {peers[0].peak_bytes >> 20:,} MiB"
        yield Figure(measures, value, target, ratio >= 1)
    else:
        yield Figure(measures, None, target)


def measure_rules():
    """Relay the topic through `rate` and ten rules, beside peers/plain_relay.py.

    gpustream runs before and after the script, and the mean counts. The rates are not counted as
    values.
    """
    with _broker() as kafka:
        topic = traffic.produce(kafka, GPUS, POLLS, jsonl.encode)
        ours = _gpustream(kafka, topic, WITH_RULES)
        sides = ours, _script(kafka, topic), ours
        before, peer, after = (_cost(side, with_rates=True) for side in sides)
    speed = statistics.harmonic_mean([before.speed, after.speed])
    ratio = speed / peer.speed
    yield Figure(
        "Values for each CPU second, with `rate` and ten rules", f"{speed / 1e6:.2f} million"
    )
    yield Figure(
        "Speed over a plain script's", f"{ratio:.2f} times", "At least 4. Aim 6", ratio >= 4
    )


def measure_scale():
    """Run `rules` on 900,000 records from 1,000 GPUs, and on as many from 100,000.

    The cost is that of the last two thirds of each run. The state is the difference between the two
    peaks of memory.
    """
    costs = {}
    with _broker() as kafka:
        for gpus in (1_000, 100_000):
            polls = 900_000 // gpus
            topic = traffic.produce(kafka, gpus, polls, jsonl.encode)
            costs[gpus] = _cost(_gpustream(kafka, topic, WITH_RULES), gpus, polls, with_rates=True)
    few, many = costs.values()
    ratio, size = few.settled_speed / many.settled_speed, many.peak_bytes - few.peak_bytes
    yield Figure(
        "Cost of a value at 100,000 GPUs, over that at 1,000",
        f"{ratio:.2f} times",
        "Within 20%",
        0.8 <= ratio <= 1.2,
    )
    kib = size / 99_000 / 1024
    yield Figure("State for each GPU", f"{kib:.1f} KiB", "At most 8 KiB", kib <= 8)
