"""Measures `gpustream --help` beside a Python that does nothing."""

import statistics
import subprocess
import sys
import time

from benchmarks.figure import Figure
from tests.support.agent import GPUSTREAM


def _seconds(*command):
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def measure():
    """Run the two commands in turn, 40 times each, and compare their median wall times."""
    pairs = [(_seconds(GPUSTREAM, "--help"), _seconds(sys.executable, "-c", "")) for _ in range(40)]
    ours, bare = map(statistics.median, zip(*pairs, strict=True))
    ratio = ours / bare
    yield Figure(
        "`gpustream --help` over a bare Python start",
        f"{ratio:.1f} times",
        "At most 10",
        ratio <= 10,
    )
