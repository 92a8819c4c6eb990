"""Tells from a log alone that a device which amdgpu failed to start is only a display adapter.

Servers with NVIDIA GPUs often lack the firmware for their processor's AMD graphics, and that
failure should page nobody. The agent knows its own machine's GPUs, but for a saved log the only
sign is that NVIDIA's driver is running on the host and amdgpu has started no other device. Either
driver may load first, so the fault stays open.
"""

from gpustream.faults.catalog import fault_info
from gpustream.faults.kernel_log.fault import Fault

REMARK = "it is not one of this node's NVIDIA GPUs"


def is_failed_amd_start(fault: Fault) -> bool:
    """Return whether a fault is an AMD device's failure to initialise."""
    return fault.event == "init_failed" and fault.tags.get("vendor") == "amd"


class DisplayAdapters:
    """This follows one host's messages, and lowers such failures to `info`."""

    def __init__(self) -> None:
        self._has_nvidia = self._has_amd = False
        self._failures: list[Fault] = []

    def read(self, message: str, fault: Fault | None) -> None:
        """Note which drivers are running, and judge the open failures again. `fault` is this
        message's.
        """
        self._has_nvidia |= message.startswith(("NVRM: loading", "NVRM: GPU ", "NVRM: Xid"))
        self._has_amd |= "[drm] Initialized amdgpu " in message
        self._failures = [failure for failure in self._failures if failure.is_open]
        if fault and is_failed_amd_start(fault):
            fault.is_open = True
            self._failures.append(fault)
        for failure in self._failures:
            failure.meaning = None
            if self._has_nvidia and not self._has_amd:
                usual = fault_info(failure.event, failure.code)
                summary = f"{usual.summary}; {REMARK}"
                failure.meaning = usual._replace(summary=summary, severity="info", action="none")
