"""Measures the cycle detector's time, and the memory that a long recording takes."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.figure import Figure
from gpustream.formats import jsonl
from gpustream.profiling.cycles import find_cycle
from tests.support.agent import GPUSTREAM, write_pipeline
from tests.support.records import sample


def _seconds(count):
    """Return the best of 30 CPU times to search this many samples of noise for a cycle."""
    times, values = np.arange(count), np.random.default_rng(0).normal(50, 10, count).round()
    spans = []
    for _ in range(30):
        began = time.process_time()
        find_cycle(times, values)
        spans.append(time.process_time() - began)
    return min(spans)


def measure_cycle():
    """Time the cycle detector on noise, which is its slowest case, since both its tests run."""
    short, long = _seconds(120), _seconds(12_000)
    yield Figure(
        "Time to look for a cycle in 120 samples",
        f"{short * 1000:.2f} ms",
        "Under 2 ms",
        short < 0.002,
    )
    ratio = long / short
    yield Figure(
        "The same for 100 times as many",
        f"{ratio:.0f} times that",
        "Under 300; n log n is 196",
        ratio < 300,
    )


def _record(path, size):
    """Write a recording of about `size` bytes, and return the number of its records."""
    values = {f"dcgm_fi_field_{number}": 1234.5678 + number for number in range(40)}
    seconds = 0
    with path.open("wb") as file:
        while file.tell() < size:
            file.write(
                jsonl.encode_lines([sample(seconds, gpu, up=1, **values) for gpu in range(8)])
            )
            seconds += 1
    return 8 * seconds


def _peak(command, lines):
    """Run a command that must print this many lines, and return its peak memory in MiB."""
    process = subprocess.Popen([GPUSTREAM, *command], stdout=subprocess.PIPE)
    with process.stdout as output:
        printed = sum(chunk.count(b"\n") for chunk in iter(lambda: output.read(1 << 20), b""))
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert (status, printed) == (0, lines)
    return usage.ru_maxrss / 1024


def measure_recording():
    """Replay JSON lines of 8 GPUs with 41 values to a pipe, and export them. Rows are counted."""
    peaks = {"replay": [], "export": []}
    for size in (100 << 20, 1 << 30):
        with tempfile.TemporaryDirectory() as scratch:
            count = _record(path := Path(scratch, "recording"), size)
            parts = {"sources": [{"type": "replay", "path": path}], "sinks": [{"type": "stdout"}]}
            peaks["replay"].append(_peak(["run", write_pipeline(path.parent, **parts)], count))
            peaks["export"].append(_peak(["export", path, "--out", scratch], 8))
            with next(path.parent.glob("*.csv")).open() as sheet:
                assert sum(1 for _ in sheet) == count / 8 + 1
    for name, (small, large) in peaks.items():
        measures, ratio = f"Peak memory of `{name}` for 1 GB, over that for 100 MB", large / small
        yield Figure(measures, f"{ratio:.2f} times", "At most 1.1", ratio <= 1.1)
