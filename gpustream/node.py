"""Facts about this machine."""

import os
import socket
import time
from functools import cache
from pathlib import Path

from gpustream.wording import printable


def short_name() -> str:
    return socket.gethostname().partition(".")[0]


def default_host() -> str:
    return printable(os.environ.get("NODE_NAME") or short_name())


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
