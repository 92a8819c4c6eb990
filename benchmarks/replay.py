"""Measures a replay of narrow records through `rate` to line protocol, beside a plain script."""

import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import processes, traffic
from benchmarks.figure import Figure
from gpustream.formats import jsonl
from tests.support.agent import GPUSTREAM, write_pipeline

GPUS, POLLS = 2_000, 150
TARGET = 3.5
COUNTERS = ["energy_joules", "pcie_replays", "ecc_correctable_errors"]
FIELDS = [name for name in traffic.FIELDS if name not in traffic.COUNTERS][:15] + COUNTERS


def write_recording(path, gpus, polls):
    """Write JSON lines of a fleet's samples, cut down to FIELDS."""
    with path.open("wb") as file:
        for poll in range(polls):
            samples = (traffic.sample(gpu, poll) for gpu in range(gpus))
            narrow = [s.with_values({name: s.values[name] for name in FIELDS}) for s in samples]
            file.write(jsonl.encode_lines(narrow))


def _cpu_seconds(*command):
    """Run the command, and return the user and system time that its whole process took."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(gpus=GPUS, polls=POLLS):
    """Compare the CPU time of `gpustream run` with that of peers/plain_replay.py.

    Both read a file of JSON lines that has 150 polls of 2,000 GPUs, with 18 values in each record.
    They add the rates of its three counters, and write line protocol to a file. The time is that
    of the whole process, with its start. gpustream runs before and after the script, and the mean
    of the two runs counts. Every point of its output must equal the script's.
    """
    with tempfile.TemporaryDirectory() as scratch:
        recording, ours, theirs = (Path(scratch, name) for name in ("in", "ours", "theirs"))
        write_recording(recording, gpus, polls)
        pipeline = write_pipeline(
            Path(scratch),
            sources=[{"type": "replay", "path": recording}],
            transforms=[{"type": "rate"}],
            sinks=[{"type": "file", "path": ours, "format": "line"}],
        )
        command = GPUSTREAM, "run", "--log-level=warning", pipeline
        before = _cpu_seconds(*command)
        script = processes.PEERS / "plain_replay.py"
        peer = _cpu_seconds(sys.executable, script, recording, theirs, *COUNTERS)
        ours.unlink()
        seconds = statistics.mean([before, _cpu_seconds(*command)])
        count = 0
        with ours.open("rb") as our_lines, theirs.open("rb") as their_lines:
            for our_line, their_line in zip(our_lines, their_lines, strict=True):
                assert traffic.parse_point(our_line) == traffic.parse_point(their_line), our_line
                count += 1
        assert count == gpus * polls
    speed, ratio = count / seconds, peer / seconds
    yield Figure("Records of 18 values for each CPU second, through `rate`", f"{speed:,.0f}")
    yield Figure(
        "Speed over a plain script's", f"{ratio:.1f} times", f"At least {TARGET}", ratio >= TARGET
    )
