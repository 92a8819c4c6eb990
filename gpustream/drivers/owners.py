"""Looks up the name, the user and the job of a process that a driver lists."""

import contextlib
import os
import pwd
import threading
from functools import cache

from gpustream.drivers.cgroups import membership
from gpustream.drivers.protocol import Tags
from gpustream.node import procfs

MOST_PROCESSES = 1024
"""At most this many processes are reported for one GPU."""

_GPU_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/")
_USER_LOOKUP_SECONDS = 0.02
_users: dict[int, str] = {}


def process_tags(parent: str, pid: int) -> Tags:
    """Return a process's tags. `parent` is the id of its MIG instance or partition, or empty."""
    tags = {"entity": "process", "id": f"{parent}/{pid}", "parent": parent, "process_id": str(pid)}
    return tags | _owner(pid)


def _owner(pid: int) -> Tags:
    """Return tags for the process's name, user and job, or none if it cannot be identified."""
    # The name comes from `comm`, since reading `cmdline` blocks if the process is stuck in the
    # GPU's driver.
    try:
        if not _sees_the_hosts_processes() and not _has_a_gpu_open(pid):
            # The driver's pid may be that of another namespace, and so of another process.
            return {}
        name = (procfs() / f"{pid}/comm").read_bytes().removesuffix(b"\n")
        status = (procfs() / f"{pid}/status").read_bytes()
        uid = int(status.partition(b"\nUid:")[2].split()[0])
    except (OSError, IndexError):
        return {}
    tags = {"process_name": name.decode(errors="backslashreplace"), "user": _user(uid)}
    if job := membership(pid):
        tags |= {"job_id": job.job_id, "scheduler": job.scheduler}
    return {tag: text for tag, text in tags.items() if text}


@cache
def _sees_the_hosts_processes() -> bool:
    """Return whether /proc shows the host's PID namespace, in which process 2 is kthreadd."""
    with contextlib.suppress(OSError):
        return (procfs() / "2/comm").read_bytes() == b"kthreadd\n"
    return False


def _has_a_gpu_open(pid: int) -> bool:
    with os.scandir(procfs() / f"{pid}/fd") as files:
        for file in files:
            with contextlib.suppress(OSError):
                if os.readlink(file).startswith(_GPU_FILES):  # noqa: PTH115
                    return True
    return False


def _user(uid: int) -> str:
    """Return a user's name, or the numeric id until the name is known.

    The lookup runs on a thread, because a directory server can be slow to answer.
    """

    def look_up() -> None:
        with contextlib.suppress(KeyError):
            _users[uid] = os.fsencode(pwd.getpwuid(uid).pw_name).decode(errors="backslashreplace")

    if uid not in _users:
        _users[uid] = str(uid)
        thread = threading.Thread(target=look_up, daemon=True)
        thread.start()
        thread.join(_USER_LOOKUP_SECONDS)
    return _users[uid]
