"""Measures a replay of narrow records through `rate` to line protocol, beside a plain script."""

import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import processes, traffic
from benchmarks.figure import Figure
from gpustream.formats import jsonl
from tests.support.agent import GPUSTREAM, write_pipeline

GPUS, POLLS = 2_000, 200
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
    process = subprocess.Popen(command)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, command
    return usage.ru_utime + usage.ru_stime


def _parts(line):
    """Split a point so that the two outputs compare equal. `Point` sorts, and writes 85.0 as 85."""
    series, fields, time_ns = line.rsplit(b" ", 2)
    return series, sorted((fields + b",").replace(b".0,", b",").split(b",")), time_ns


def measure(gpus=GPUS, polls=POLLS):
    """Compare the CPU time of `gpustream run` with that of peers/plain_replay.py.

    Both read a file of JSON lines that has 200 polls of 2,000 GPUs, with 18 values in each record.
    They add the rates of its three counters, and write line protocol to a file. The time is that of
    the whole process, with its start. Every point of the two outputs must be equal.

    A virtual machine's speed can change by half within seconds. So gpustream runs again and again
    for as long as the script runs beside it, and the mean of those runs counts.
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
        script = processes.PEERS / "plain_replay.py"
        with ThreadPoolExecutor() as pool:
            script_run = pool.submit(
                _cpu_seconds, sys.executable, script, recording, theirs, *COUNTERS
            )
            runs = []
            while not (runs and script_run.done()):
                ours.unlink(missing_ok=True)
                runs.append(_cpu_seconds(*command))
        peer, seconds = script_run.result(), statistics.mean(runs)
        count = 0
        with ours.open("rb") as our_lines, theirs.open("rb") as their_lines:
            for our_line, their_line in zip(our_lines, their_lines, strict=True):
                assert _parts(our_line) == _parts(their_line), (our_line, their_line)
                count += 1
        assert count == gpus * polls
    speed, ratio = count / seconds, peer / seconds
    yield Figure("Records of 18 values for each CPU second, through `rate`", f"{speed:,.0f}")
    yield Figure(
        "Speed over a plain script's", f"{ratio:.1f} times", f"At least {TARGET}", ratio >= TARGET
    )
