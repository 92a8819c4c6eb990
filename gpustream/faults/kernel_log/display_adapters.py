"""Tells from a log alone that a device which amdgpu failed to start is only a display adapter.

Servers with NVIDIA GPUs often lack the firmware for their processor's AMD graphics. The agent knows
its own machine's GPUs. For a saved log, the sign is that NVIDIA's driver is at work on the host and
that amdgpu has started no other device. Either driver may load first, so the fault stays open.
"""

from gpustream.faults.catalog import fault_info
from gpustream.faults.kernel_log.fault import Fault

REMARK = "it is not one of this node's NVIDIA GPUs"


def is_failed_amd_start(fault: Fault) -> bool:
    return fault.event == "init_failed" and fault.tags.get("vendor") == "amd"


class DisplayAdapters:
    """Reads the messages of one host."""

    def __init__(self) -> None:
        self._has_nvidia = self._has_amd = False
        self._failures: list[Fault] = []

    def read(self, message: str, fault: Fault | None) -> None:
        """`fault` is what the message reports."""
        self._has_nvidia |= message.startswith(("NVRM: loading", "NVRM: GPU ", "NVRM: Xid"))
        self._has_amd |= "[drm] Initialized amdgpu " in message
        self._failures = [one for one in self._failures if one.is_open]
        if fault and is_failed_amd_start(fault):
            fault.is_open = True
            self._failures.append(fault)
        for failure in self._failures:
            failure.meaning = None
            if self._has_nvidia and not self._has_amd:
                usual = fault_info(failure.event, failure.code)
                summary = f"{usual.summary}; {REMARK}"
                failure.meaning = usual._replace(summary=summary, severity="info", action="none")
