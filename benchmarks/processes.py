"""What whole processes cost, and the peers that are given by path."""

import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

PEERS = Path(__file__).with_name("peers")
NO_TELEGRAF = "set TELEGRAF"


def cpu_seconds(processes):
    """Of every thread, to the nanosecond; /proc/PID/stat counts in steps of 10 ms."""
    # The clock id that clock_getcpuclockid gives for a process.
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def peak_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def steady_cost(pid, seconds):
    """The share of a core that it and its children take from now on, and their highest PSS."""
    processes = [main := psutil.Process(pid), *main.children(recursive=True)]
    cpu, started, pss = cpu_seconds(processes), time.monotonic(), 0
    for _ in range(seconds // 5):
        time.sleep(5)
        pss = max(pss, sum(process.memory_full_info().pss for process in processes))
    return (cpu_seconds(processes) - cpu) / (time.monotonic() - started), pss


@contextmanager
def running(*command, **environment):
    with subprocess.Popen(list(map(str, command)), env=os.environ | environment) as process:
        try:
            yield process
        finally:
            process.kill()


def telegraf(folder, settings, **environment):
    """None unless TELEGRAF names the program."""
    if not (program := os.environ.get("TELEGRAF")):
        return None
    (path := folder / "telegraf.conf").write_text(settings)
    return running(program, "--quiet", "--config", path, **environment)
