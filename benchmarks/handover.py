"""Measures how long a copy takes to carry on from another, with a large state."""

import tempfile
import time
from pathlib import Path

from benchmarks import traffic
from benchmarks.figure import Figure
from benchmarks.relay import GPUS, WITH_RULES
from gpustream.cli.client import Client
from gpustream.formats import jsonl
from gpustream.records import Record
from tests.support.agent import Agent, write_pipeline
from tests.support.broker import KafkaBroker
from tests.support.servers import unique_name
from tests.support.waiting import eventually

_POLLS, _POLL_US = 31, 22_000_000
_TEN_MINUTES = {"name": "warm", "field": "temperature_celsius", "above": 80, "for": "10m"}


def _encode(sample):
    """Spread the polls over eleven minutes, and keep every other GPU too warm."""
    poll, offset_us = divmod(sample.time_us - traffic.START_US, 1_000_000)
    values = sample.values | (
        {"temperature_celsius": 82.0} if int(sample.tags["index"]) % 2 else {}
    )
    time_us = traffic.START_US + poll * _POLL_US + offset_us
    return jsonl.encode(Record("sample", time_us, sample.tags, values))


def measure():
    """Stop a copy that has 10,000 GPUs and 5,000 firing alerts, and start another.

    The pipeline has `rate`, ten limits and a ten-minute rule, and three sinks, each with its own
    state. The time runs from the new copy's assignment until it lists every alert, has read each
    partition to its end, and has no blind spot.
    """
    with (
        tempfile.TemporaryDirectory() as scratch,
        KafkaBroker(folder := Path(scratch)) as kafka,
        traffic.Counter() as store,
    ):
        topic = traffic.produce(kafka, GPUS, _POLLS, _encode)
        cluster = {"type": "kafka", "brokers": kafka.address, "topic": topic}
        path = write_pipeline(
            folder,
            socket="sock",
            sources=[cluster | {"group": unique_name()}],
            transforms=[
                *WITH_RULES,
                {"type": "threshold", "name": "long", "rules": [_TEN_MINUTES]},
            ],
            sinks=[
                {"type": "stdout", "records": "alert"},
                {"type": "influxdb", "url": store.url, "org": "o", "bucket": "b", "token": "t"},
                cluster,
            ],
        )

        def is_ready():
            time.sleep(0.2)
            status = {
                each["tags"]["id"]: each["values"] for each in client.ask("/v1/status")["samples"]
            }
            has_all = status["agent/pipeline"]["alerts_firing"] == GPUS // 2
            return has_all and "problem" not in status["source/kafka"]

        client = Client(folder / "sock")
        first = Agent(path)
        try:
            eventually(lambda: store.lines >= GPUS * _POLLS + GPUS // 2, patience=600)
        finally:
            first.stop()
        second = Agent(path)
        try:
            second.wait_for_log(f"reading {traffic.PARTITIONS} partitions")
            assigned = time.monotonic()
            second.wait_for(is_ready)
            seconds = time.monotonic() - assigned
        finally:
            second.stop()
        assert not second.records(), "an alert was sent again"
        logs = folder.glob("data/*-state-*/*.log")
        stored = sum(path.stat().st_size for path in logs)
    measures = "Time to take over 10,000 GPUs and 5,000 alerts"
    yield Figure(measures, f"{seconds:.1f} s", "Under 10 s", seconds < 10)
    yield Figure("State that both copies wrote meanwhile", f"{stored / 2**20:.0f} MiB")
