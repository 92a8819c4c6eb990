"""`gpustream --help` beside a Python that does nothing."""

import statistics
import subprocess
import sys
import time

from tests.support.agent import GPUSTREAM


def _seconds(*command):
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def measure():
    pairs = [(_seconds(GPUSTREAM, "--help"), _seconds(sys.executable, "-c", "")) for _ in range(40)]
    ours, bare = map(statistics.median, zip(*pairs, strict=True))
    yield (
        "--help over a bare Python start (at most 10)",
        f"{ours / bare:.1f} times",
        ours / bare <= 10,
    )
