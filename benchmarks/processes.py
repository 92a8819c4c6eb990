"""Starts whole processes, and measures their CPU time and memory."""

import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

PEERS = Path(__file__).with_name("peers")


def cpu_seconds(processes):
    """Return the CPU time of all threads, to the nanosecond. /proc counts only in 10 ms."""
    # This is the clock id that clock_getcpuclockid gives for a process.
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def peak_bytes(process):
    """Return the highest resident size that the process has had."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def steady_cost(pid, seconds):
    """Return the share of a core that a process and its children use, and their highest PSS.

    This watches them for `seconds`, and reads their memory every 5 s.
    """
    processes = [main := psutil.Process(pid), *main.children(recursive=True)]
    cpu, started, pss = cpu_seconds(processes), time.monotonic(), 0
    for _ in range(seconds // 5):
        time.sleep(5)
        pss = max(pss, sum(process.memory_full_info().pss for process in processes))
    return (cpu_seconds(processes) - cpu) / (time.monotonic() - started), pss


@contextmanager
def running(*command, **environment):
    """Run a command for the length of the `with` block, and then kill it."""
    with subprocess.Popen(list(map(str, command)), env=os.environ | environment) as process:
        try:
            yield process
        finally:
            process.kill()


def telegraf(folder, settings, **environment):
    """Return a context manager that runs Telegraf, or None unless TELEGRAF is its path."""
    if not (program := os.environ.get("TELEGRAF")):
        return None
    (path := folder / "telegraf.conf").write_text(settings)
    return running(program, "--quiet", "--config", path, **environment)
