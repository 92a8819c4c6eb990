"""Measures how faults are handled: one at a time, in a storm, and in a saved log."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from benchmarks.figure import Figure
from tests.support.agent import GPUSTREAM, Agent, write_pipeline
from tests.support.broker import KafkaBroker
from tests.support.logs import append, xid
from tests.support.waiting import eventually

FAULTS = 300
STORM_LINES = 100_000
_NOISE = (
    "[UFW BLOCK] IN=eth0 OUT= MAC=0a:{n:x} SRC=10.0.0.1 DST=10.0.0.2 LEN=60 TTL=64 PROTO=TCP SYN",
    'audit: type=1400 audit({n}.1:2): apparmor="STATUS" operation="profile_load" name="docker"',
    "eth0: renamed from veth{n:x}",
    "IPv6: ADDRCONF(NETDEV_CHANGE): cali{n:x}: link becomes ready",
    "mlx5_core 0000:3b:00.0 ens{n}: Link up",
)


def _monitor(folder, interval, sink):
    """Start an agent that follows a new text log, and return the log's path and the agent."""
    (log := folder / "kern.log").touch()
    pipeline = write_pipeline(
        folder,
        state_dir="state",
        socket="agent.sock",
        sources=[
            {"type": "simulated", "interval": interval},
            {"type": "kernel_log", "path": log, "from": "start"},
        ],
        transforms=[{"type": "health"}],
        sinks=[sink],
    )
    return log, Agent(pipeline)


def measure_latency():
    """Append 300 lines of Xid 119 to a log at random moments, and time each one's alert.

    Each line is for another GPU. The poll interval and `flush_interval` are a minute, so that
    neither helps, and the state is on disk.
    """
    with tempfile.TemporaryDirectory() as scratch, KafkaBroker(Path(scratch)) as kafka:
        topic = kafka.create_topic()
        sink = {"type": "kafka", "brokers": kafka.address, "topic": topic, "flush_interval": "1m"}
        log, agent = _monitor(Path(scratch), "1m", sink)
        consumer = Consumer({"bootstrap.servers": kafka.address, "group.id": "unused"})
        consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
        dice, delays = random.Random(0), []
        try:
            for number in range(-10, FAULTS):  # The first ten include the agent's start.
                address = f"0001:{number % 256:02x}:{number // 256 + 1:02x}"
                started = time.perf_counter()
                append(log, xid(119, address))
                while (record := json.loads(consumer.poll(60).value()))["kind"] != "alert":
                    pass
                delays.append(1000 * (time.perf_counter() - started))
                assert record["tags"]["pci"] == address + ".0"
                time.sleep(dice.uniform(0, 0.1))
        finally:
            consumer.close()
            agent.stop()
    late = statistics.quantiles(delays[10:], n=100)[-1]
    value = f"{statistics.median(delays):.0f} ms; p99 {late:.0f} ms"
    yield Figure(
        "From a log line to its alert at a Kafka consumer", value, "p99 under 100 ms", late < 100
    )


def measure_storm():
    """Append 100,000 lines of Xid 13 at once, beside 8 simulated GPUs at 100 ms.

    The events' counts must add up to the lines, with no alert. A sample's delay runs from its poll
    to its line on stdout.
    """
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        # Stdout shows when a sample came out; its own time shows only when it was read.
        log, agent = _monitor(Path(scratch), "100ms", {"type": "stdout"})
        output = stack.enter_context(Path(scratch, "stdout").open("rb"))
        status = Path(f"/proc/{agent.process.pid}/status")
        times, lags, counted, rest = [], [], 0, b""

        def read_on():
            nonlocal counted, rest
            *lines, rest = (rest + output.read()).split(b"\n")
            for record in map(json.loads, lines):
                assert record["kind"] != "alert", record
                if record["kind"] == "event":
                    counted += record["values"]["count"]
                elif record["tags"]["index"] == "0":
                    times.append(record["time_us"])
                    lags.append(time.time() * 1000 - record["time_us"] / 1000)
            time.sleep(0.002)

        try:
            eventually(lambda: read_on() or len(times) >= 30)
            before, calm = _peak_mib(status.read_text()), len(times)
            with subprocess.Popen(
                f"yes '[ 1.5] {xid(13)}' | head -n {STORM_LINES} >> {log}", shell=True
            ):
                while counted < STORM_LINES:
                    read_on()
            grown = _peak_mib(status.read_text()) - before
        finally:
            agent.stop()
    assert counted == STORM_LINES
    missed = sum(round((b - a) / 100_000) - 1 for a, b in pairwise(times))
    yield Figure(
        "Growth of peak memory over 100,000 Xid lines",
        f"{grown:.1f} MiB",
        "At most 10 MiB",
        grown <= 10,
    )
    yield Figure("Polls missed meanwhile, at 100 ms", str(missed), "None", not missed)
    latest = max(lags[calm:])
    yield Figure("Delay of the latest sample", f"{latest:.0f} ms", "Under 100 ms", latest < 100)


def _peak_mib(status):
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def _write_log(path, megabytes):
    """Write made-up syslog lines, one in 10,000 of them an Xid. Return the number of Xids."""
    dice = random.Random(0)
    texts = [dice.choice(_NOISE).format(n=dice.getrandbits(30)) for _ in range(10_000)]
    lines = (f"Mar 28 15:02:27 node17 kernel: [1234.123456] {text}\n" for text in [*texts, xid(79)])
    block = "".join(lines).encode()
    with path.open("wb") as file:
        file.writelines([block] * (blocks := megabytes * 10**6 // len(block) + 1))
    return blocks


def _timed(*command):
    started = time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return time.perf_counter() - started, output


def _scan_mib(log):
    """Return a scan's peak memory as the process reports it. `wait4` would add its parent's."""
    script = (
        "from gpustream.cli.main import main; main(standalone_mode=False); "
        "print(open('/proc/self/status').read())"
    )
    return _peak_mib(_timed(sys.executable, "-c", script, "scan", log)[1].decode())


def measure_scan():
    """Scan 1 GB of made-up syslog lines, and compare the best of three wall times with grep's.

    The log is in the page cache. The ratio depends on the text, since grep is much faster on some.
    """
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small.log"), Path(scratch, "large.log")
        _write_log(small, 10)
        faults = _write_log(large, 1000)
        greps, scans = zip(
            *(
                (_timed("grep", "-c", "Xid", large), _timed(GPUSTREAM, "scan", large))
                for _ in "123"
            ),
            strict=True,
        )
        assert int(greps[0][1]) == faults and f": {faults:,} events".encode() in scans[0][1]
        growth = _scan_mib(large) / _scan_mib(small)
    ratio = min(scans)[0] / min(greps)[0]
    yield Figure(
        "Time for 1 GB, over that of `grep -c Xid`", f"{ratio:.1f} times", "At most 5", ratio <= 5
    )
    yield Figure(
        "Peak memory, over that for 10 MB", f"{growth:.2f} times", "At most 1.1", growth <= 1.1
    )
