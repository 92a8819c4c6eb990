"""Tells a node whose driver is half upgraded from a program that brought its own libraries.

The kernel logs the same "API mismatch" for both. The first stops every new program on the node
until a reboot. The second is one user's container image, and must not take the node out of service.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from gpustream import node
from gpustream.faults.catalog import as_info
from gpustream.records import Record

_LIBRARY_FOLDER = re.compile(rb" (/\S*/)libnvidia-ml\.so")
_VERSION = re.compile(r"the version (\d{1,9}(?:\.\d{1,9})+)")


def downgrade_if_program_at_fault(event: Record, driver_pids: Iterable[int]) -> Record:
    """Return the event, lowered to `info` if it is an API mismatch that one program caused."""
    is_mismatch = (event.tags["event"], event.tags.get("code")) == ("driver_mismatch", "library")
    if not is_mismatch:
        return event
    # A container keeps its libraries while the host's are upgraded, so it cannot look at those.
    if node.is_confined():
        is_programs_fault = _is_from_an_old_library(event, driver_pids)
    else:
        is_programs_fault = _installed_library_fits(driver_pids)
    if not is_programs_fault:
        return event
    message = "one program uses NVIDIA libraries that do not match the driver; the node's own match"
    return as_info(event, message, "restart_app")


def _is_from_an_old_library(event: Record, driver_pids: Iterable[int]) -> bool:
    """Return whether the program's library is older than the module, and the agent's own NVML
    loads.

    An upgrade of the node makes the libraries newer than the module, while an old image makes them
    older.
    """
    found = _VERSION.findall(str(event.values.get("detail", "")))[-2:]
    versions = [tuple(map(int, version.split("."))) for version in found]
    return (
        len(versions) == 2 and versions[0] < versions[1] and any(map(_library_folder, driver_pids))
    )


def _library_folder(pid: int) -> str | None:
    """Return the folder from which this process has loaded NVML."""
    try:
        found = _LIBRARY_FOLDER.search(Path(f"/proc/{pid}/maps").read_bytes())
    except OSError:
        return None
    return os.fsdecode(found[1]) if found else None


def _installed_library_fits(driver_pids: Iterable[int]) -> bool:
    """Return whether the NVML library that is on disk now has the kernel module's version.

    It is looked for in the folder from which the driver process loaded NVML.
    """
    try:
        version = (node.sysfs() / "module/nvidia/version").read_text().strip()
        if folder := next(filter(None, map(_library_folder, driver_pids)), None):
            return Path(folder, "libnvidia-ml.so.1").resolve().name == f"libnvidia-ml.so.{version}"
    except (OSError, ValueError):
        pass
    return False
