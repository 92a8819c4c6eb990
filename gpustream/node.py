"""Reads facts about this machine: its name, its clock, its boot and its processes."""

import math
import os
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
    """Return the wall-clock time in microseconds since the epoch."""
    return time.time_ns() // 1000


def short_name() -> str:
    """Return this machine's host name without its domain."""
    return os.uname().nodename.partition(".")[0]


def default_host() -> str:
    """Return the default `host` tag, which is $NODE_NAME or else the short host name."""
    return printable(os.environ.get("NODE_NAME") or short_name())


def is_confined() -> bool:
    """Return whether this process runs in a container or a scheduler's job."""
    has_variable = any(name in os.environ for name in _CONFINING_VARIABLES)
    return has_variable or any(Path(name).exists() for name in _CONTAINER_FILES)


def procfs() -> Path:
    """Return the path of the host's /proc, which a container may have mounted elsewhere."""
    return Path(os.environ.get("GPUSTREAM_PROCFS") or "/proc")


def sysfs() -> Path:
    """Return the path of the host's /sys, which a container may have mounted elsewhere."""
    return Path(os.environ.get("GPUSTREAM_SYSFS") or "/sys")


def machine_identity() -> dict[str, str]:
    """Return the DMI facts that identify this machine and its size, as far as they can be read."""
    identity = {}
    for name in ("product_uuid", "product_name"):  # A cloud puts the instance type in the name.
        try:
            identity[name] = (sysfs() / "class/dmi/id" / name).read_text(errors="replace").strip()
        except OSError:
            continue
    return identity


@cache
def boot_id() -> str | None:
    """Return the kernel's random id for this boot, or None if it cannot be read."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def boot_time_us() -> int:
    """Return the time of the boot, by the wall clock as it is set now.

    Time spent suspended is left out, as it is in the timestamps of the kernel's log.
    """
    return (time.time_ns() - time.monotonic_ns()) // 1000


class Usage(NamedTuple):
    """This holds one process's use of CPU and memory."""

    cpu_seconds: float = 0.0
    resident_bytes: int = 0
    virtual_bytes: int = 0
    started: float = 0.0
    """This is when the process started, in seconds since the epoch."""


def usage(pid: int) -> Usage:
    """Return a process's use of CPU and memory, or zeros if the process no longer exists.

    This reads only files of /proc that answer even while the process is stuck in the kernel.
    """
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
    """Return the seconds since the boot, or infinity if they cannot be read."""
    try:
        return float((procfs() / "uptime").read_text().split()[0])
    except OSError:
        return math.inf
