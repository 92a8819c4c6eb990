"""Whether the `influxdb` sink keeps up with a server that answers once a second."""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks import processes, traffic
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
_CASES = {False: "", True: ", an eighth refused"}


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
    what = f"{name}{_CASES[is_refusing]} (at least {TARGET:,} a second)"
    return what, f"{speed:,.0f}, {peak >> 20} MiB", speed >= TARGET


def live(folder, is_refusing):
    source = {"type": "simulated", "count": LIVE_GPUS, "fields": traffic.FIELDS}
    source["interval"] = f"{1000 * LIVE_GPUS // TARGET}ms"
    with _running(folder, source, is_refusing) as (_, agent):
        before, started = figures()["influxdb"], time.monotonic()
        time.sleep(LIVE_SECONDS)
        books, peak = figures()["influxdb"], processes.peak_bytes(agent)
        speed = (books["records_in"] - before["records_in"]) / (time.monotonic() - started)
    lag = books["oldest_age_seconds"]
    what = f"live{_CASES[is_refusing]} (at most {LONGEST_LAG_SECONDS} s behind)"
    # Polls reach the pipeline a few at a time, so the count can be up to a second short.
    keeps_up = lag <= LONGEST_LAG_SECONDS and speed >= TARGET * (1 - 1 / LIVE_SECONDS)
    figure = f"{speed:,.0f}, {lag:.1f} s, {peak >> 20} MiB"
    return what, figure, keeps_up and not books["records_dropped"]


def measure():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with (recording := folder / "samples.jsonl").open("wb") as file:
            for poll in range(POLLS):
                file.write(jsonl.encode_lines([traffic.sample(gpu, poll) for gpu in range(GPUS)]))
        for is_refusing in _CASES:
            yield backlog("replay", folder, {"type": "replay", "path": recording}, is_refusing)
        for is_refusing in _CASES:
            yield live(folder, is_refusing)
        with KafkaBroker(folder) as kafka:
            topic = traffic.produce(kafka, GPUS, POLLS, jsonl.encode)
            for is_refusing in _CASES:
                source = {"type": "kafka", "brokers": kafka.address, "topic": topic}
                yield backlog("Kafka", folder, source | {"group": unique_name()}, is_refusing)
