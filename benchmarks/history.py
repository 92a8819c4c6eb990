"""The cycle detector's time, and the memory that a long recording takes."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from gpustream.formats import jsonl
from gpustream.profiling.cycles import find_cycle
from tests.support.agent import GPUSTREAM, write_pipeline
from tests.support.records import sample


def _seconds(count):
    """Of noise, for which both tests run."""
    times, values = np.arange(count), np.random.default_rng(0).normal(50, 10, count).round()
    spans = []
    for _ in range(30):
        began = time.process_time()
        find_cycle(times, values)
        spans.append(time.process_time() - began)
    return min(spans)


def measure_cycle():
    short, long = _seconds(120), _seconds(12_000)
    yield "120 samples (under 2 ms)", f"{short * 1000:.2f} ms", short < 0.002
    yield (
        "100 times the samples (n log n is 196 times)",
        f"{long / short:.0f} times",
        long / short < 300,
    )


def _record(path, size):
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
    """Its resident size at the most. `lines` counts what it has written."""
    process = subprocess.Popen([GPUSTREAM, *command], stdout=subprocess.PIPE)
    with process.stdout as output:
        printed = sum(chunk.count(b"\n") for chunk in iter(lambda: output.read(1 << 20), b""))
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert (status, printed) == (0, lines)
    return usage.ru_maxrss / 1024


def measure_recording():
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
        figure = f"{large / small:.2f} ({large:.0f} MiB)"
        yield (
            f"{name}: peak memory for 1 GB over 100 MB (at most 1.1)",
            figure,
            large / small <= 1.1,
        )
