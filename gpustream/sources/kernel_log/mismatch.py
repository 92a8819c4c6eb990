"""Tells a node whose driver is half upgraded from a program that brought its own libraries.

The kernel logs the same "API mismatch" for both. The first stops every new program on the node
until a reboot. The second is one user's container image, and must not take the node out of service.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from gpustream import node
from gpustream.records import Record

_LIBRARY_FOLDER = re.compile(rb" (/\S*/)libnvidia-ml\.so")


def blame_the_program_if_the_node_is_sound(event: Record, driver_pids: Iterable[int]) -> Record:
    """Return the event, made `info` if it is a mismatch and the node's own libraries fit."""
    is_mismatch = (event.tags["event"], event.tags.get("code")) == ("driver_mismatch", "library")
    if not is_mismatch or not _installed_library_fits(driver_pids):
        return event
    message = "a program has brought NVIDIA libraries that do not fit the driver; the node's own do"
    values = event.values | {"message": message, "action": "restart_app"}
    return Record("event", event.time_us, event.tags | {"severity": "info"}, values)


def _installed_library_fits(driver_pids: Iterable[int]) -> bool:
    """Look at the library that is on disk now, beside the one that the driver process loaded."""
    if node.is_confined():  # a container keeps its libraries while the host's are upgraded
        return False
    try:
        version = (node.sysfs() / "module/nvidia/version").read_text().strip()
        for pid in driver_pids:
            if found := _LIBRARY_FOLDER.search(Path(f"/proc/{pid}/maps").read_bytes()):
                installed = Path(found[1].decode(), "libnvidia-ml.so.1").resolve()
                return installed.name == f"libnvidia-ml.so.{version}"
    except (OSError, ValueError):
        pass
    return False
