"""Measures whether the agent's memory grows over a day's records and a long outage."""

import random
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.figure import Figure
from gpustream.drivers.simulated import Simulated
from gpustream.faults.catalog import fault_event
from gpustream.fields.catalog import SETS
from gpustream.formats import jsonl
from gpustream.records import Record
from tests.support.agent import GPUSTREAM, write_pipeline
from tests.support.servers import Influxd
from tests.support.status import figures
from tests.support.waiting import eventually

GPUS = 8
OUTAGE = range(8, 16)
SETTLED = 4
"""The memory should stop growing after this many hours."""


def _minutes():
    """Yield each minute's records. Every ten minutes a GPU is lost, and another replaces it."""
    options = {"vendor": "nvidia", "count": 1, "seed": 0, "values": {}, "faults": []}
    driver = Simulated(options | {"origin": time.monotonic(), "restarted": False})
    driver.open()
    values = {"up": 1} | driver.read(0, SETS["default"]).values
    dice, start_us = random.Random(0), (int(time.time()) - 86400) * 10**6

    def new_gpu(place):
        identity = {"host": "n1", "entity": "gpu", "id": f"GPU-{dice.getrandbits(128):032x}"}
        return identity | {"index": str(place), "vendor": "nvidia", "pci": f"0000:{place:02x}:00.0"}

    gpus = list(map(new_gpu, range(GPUS)))
    for minute in range(24 * 60):
        place, time_us = minute // 10 % GPUS, start_us + minute * 60 * 10**6
        if minute % 10 == 0:
            gpus[place - 1] = new_gpu((place - 1) % GPUS)
        lost = gpus[place] if minute % 10 == 9 else None
        records = [fault_event(time_us, dice.choice(gpus), "xid", dice.choice(["13", "92"]), {})]
        for second in range(60):
            usual = values | {"energy_joules": 600.0 * (60 * minute + second + 10**4)}
            for tags in gpus:
                now = {"up": 0} if tags is lost else usual | {"power_watts": dice.uniform(500, 700)}
                records.append(Record("sample", time_us + second * 10**6, tags, now))
        yield records


def measure():
    """Replay a day through `rate` and `health` into influxd, as fast as it is taken.

    The day has 8 GPUs' default fields at 1 s, and an Xid each minute. The server is stopped for
    hours 8 to 16, and must end with all 691,200 samples. The memory is the agent's resident size,
    once it has caught up with each hour.
    """
    with tempfile.TemporaryDirectory() as scratch, Influxd(Path(scratch)) as influxd:
        socket = Path(scratch, "agent.sock")
        pipeline = write_pipeline(
            Path(scratch),
            state_dir="state",
            socket=socket,
            sources=[{"type": "replay", "path": "/dev/stdin"}],
            transforms=[{"type": "rate"}, {"type": "health"}],
            sinks=[
                {"type": "influxdb", "url": influxd.url, "database": "soak", "flush_interval": 0}
            ],
        )
        command = [GPUSTREAM, "run", pipeline, "--log-level", "error"]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as agent:
            try:
                memory, backlog, counts = _feed(agent, influxd, socket)
            finally:
                agent.kill()
        [row] = influxd.query("SELECT count(up) FROM gpu", "soak")
    assert (row["count"], counts["records_dropped"]) == (GPUS * 86400, 0)
    growth = 100 * (memory[-1] / memory[SETTLED - 1] - 1)
    value = f"{growth:.1f}%, from {memory[SETTLED - 1]:.0f} MiB"
    yield Figure(
        f"Growth of memory from hour {SETTLED} to hour 24", value, "At most 5%", growth <= 5
    )
    yield Figure("Backlog on disk after an outage of 8 hours", f"{backlog / 2**20:.0f} MiB")


def _feed(agent, influxd, socket):
    """Send the day's records. Return each hour's memory, the largest backlog and the counts."""
    memory, backlog, sent = [], 0, 0

    def has_caught_up(is_down):
        now = figures(socket)
        is_read = now.get("source/replay", {}).get("records_in") == sent
        return is_read and (is_down or not now["influxdb"]["records_queued"]) and now["influxdb"]

    for minute, records in enumerate(_minutes()):
        hour, part = divmod(minute, 60)
        if not part and hour in (OUTAGE.start, OUTAGE.stop):
            influxd.stop() if hour == OUTAGE.start else influxd.start()
        agent.stdin.write(jsonl.encode_lines(records))
        agent.stdin.flush()
        sent += len(records)
        if part == 59:
            counts = eventually(lambda down=hour in OUTAGE: has_caught_up(down), patience=600)
            backlog = max(backlog, counts["queue_bytes"])
            memory.append(psutil.Process(agent.pid).memory_info().rss / 2**20)
    return memory, backlog, counts
