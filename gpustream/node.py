"""Facts about this machine."""

import math
import os
import socket
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gpustream.wording import printable

_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv", "/run/systemd/container")
_CONFINING_VARIABLES = (
    *("container", "KUBERNETES_SERVICE_HOST", "APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"),
    *("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"),
)


def now_us() -> int:
    return time.time_ns() // 1000


def short_name() -> str:
    return socket.gethostname().partition(".")[0]


def default_host() -> str:
    return printable(os.environ.get("NODE_NAME") or short_name())


def is_confined() -> bool:
    """Return whether this process runs in a container or a scheduler's job."""
    has_variable = any(name in os.environ for name in _CONFINING_VARIABLES)
    return has_variable or any(Path(name).exists() for name in _CONTAINER_FILES)


def procfs() -> Path:
    """In a container, the host's may be mounted elsewhere."""
    return Path(os.environ.get("GPUSTREAM_PROCFS") or "/proc")


def sysfs() -> Path:
    return Path(os.environ.get("GPUSTREAM_SYSFS") or "/sys")


@cache
def boot_id() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def boot_time_us() -> int:
    """By the wall clock as it stands now. Like the kernel's log, it leaves out any suspension."""
    return (time.time_ns() - time.monotonic_ns()) // 1000


class Usage(NamedTuple):
    cpu_seconds: float = 0.0
    resident_bytes: int = 0
    virtual_bytes: int = 0
    started: float = 0.0
    """Seconds since the epoch."""


def usage(pid: int) -> Usage:
    """Zeros if it has gone. Neither file waits for a process that is stuck."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        virtual, resident = map(int, Path(f"/proc/{pid}/statm").read_text().split()[:2])
    except (OSError, ValueError):
        return Usage()
    hertz, page = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
    booted = round(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME))
    cpu_seconds = (int(stat[11]) + int(stat[12])) / hertz
    return Usage(cpu_seconds, resident * page, virtual * page, booted + int(stat[19]) / hertz)


def uptime_seconds() -> float:
    """Return the time since the boot, or infinity if that cannot be told."""
    try:
        return float((procfs() / "uptime").read_text().split()[0])
    except OSError:
        return math.inf
