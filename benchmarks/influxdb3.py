"""Measures whether the `influxdb` sink keeps up with a server that answers once a second."""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks import processes, traffic
from benchmarks.figure import Figure
from gpustream.formats import jsonl
from tests.standins.influxdb3 import InfluxDb3
from tests.support.agent import GPUSTREAM, write_pipeline
from tests.support.broker import KafkaBroker
from tests.support.servers import unique_name
from tests.support.status import figures
from tests.support.waiting import eventually

TARGET = 7_000
GPUS, POLLS = 7_000, 40
LIVE_GPUS, LIVE_SECONDS = 1_000, 40
LONGEST_LAG_SECONDS = 3
_CASES = {False: "", True: ", with one GPU in eight refused"}


@contextmanager
def _running(folder, source, is_refusing):
    """Yield the server and the agent once the first lines are stored."""
    with InfluxDb3(keeps_lines=False) as server:
        server.refuses_an_eighth = is_refusing
        state = folder / unique_name()
        path = write_pipeline(folder, sources=[source], sinks=[server.sink], state_dir=state)
        with processes.running(GPUSTREAM, "run", "--log-level=error", path) as agent:
            eventually(lambda: server.sample_count)
            yield server, agent


def backlog(name, folder, source, is_refusing):
    """Return the speed at which a backlog is written, from the first flush to the last.

    Refused records count towards the speed. The server must hold every sample that it did not
    refuse.
    """
    total = GPUS * POLLS
    good = total * 7 // 8 if is_refusing else total
    with _running(folder, source, is_refusing) as (server, agent):
        first, started = server.sample_count, time.monotonic()
        while server.sample_count < good:
            assert agent.poll() is None
            peak = processes.peak_bytes(agent)
            time.sleep(0.05)
        speed = (good - first) * total / good / (time.monotonic() - started)
    assert server.sample_count == good
    measures = f"Records a second from {name}{_CASES[is_refusing]}"
    return Figure(
        measures, f"{speed:,.0f}, in {peak >> 20} MiB", f"At least {TARGET:,}", speed >= TARGET
    )


def live(folder, is_refusing):
    """Return the age of the oldest queued record after 40 s of 1,000 simulated GPUs at 142 ms."""
    source = {"type": "simulated", "count": LIVE_GPUS, "fields": traffic.FIELDS}
    source["interval"] = f"{1000 * LIVE_GPUS // TARGET}ms"
    with _running(folder, source, is_refusing) as (_, agent):
        before, started = figures()["influxdb"], time.monotonic()
        time.sleep(LIVE_SECONDS)
        counts, peak = figures()["influxdb"], processes.peak_bytes(agent)
        speed = (counts["records_in"] - before["records_in"]) / (time.monotonic() - started)
    lag = counts["oldest_age_seconds"]
    measures = f"Lag behind a live source of {TARGET:,} a second{_CASES[is_refusing]}"
    # Polls reach the pipeline a few at a time, so the count can be up to a second short.
    keeps_up = lag <= LONGEST_LAG_SECONDS and speed >= TARGET * (1 - 1 / LIVE_SECONDS)
    return Figure(
        measures,
        f"{lag:.1f} s, in {peak >> 20} MiB",
        f"At most {LONGEST_LAG_SECONDS} s",
        keeps_up and not counts["records_dropped"],
    )


def measure():
    """Write from a replay, a live source and Kafka, each with and without refused records.

    The server is tests/standins/influxdb3.py, which follows InfluxDB 3 Core's source. The sink has
    only `url`, `bucket` and `token`. The replay and Kafka hold 40 polls of 7,000 GPUs with 40
    values.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with (recording := folder / "samples.jsonl").open("wb") as file:
            for poll in range(POLLS):
                file.write(jsonl.encode_lines([traffic.sample(gpu, poll) for gpu in range(GPUS)]))
        for is_refusing in _CASES:
            yield backlog("a replay", folder, {"type": "replay", "path": recording}, is_refusing)
        for is_refusing in _CASES:
            yield live(folder, is_refusing)
        with KafkaBroker(folder) as kafka:
            topic = traffic.produce(kafka, GPUS, POLLS, jsonl.encode)
            for is_refusing in _CASES:
                source = {"type": "kafka", "brokers": kafka.address, "topic": topic}
                yield backlog("Kafka", folder, source | {"group": unique_name()}, is_refusing)
