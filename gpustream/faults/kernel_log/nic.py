"""Reads the failures that the driver of NVIDIA's network cards, mlx5_core, reports.

A port can still read ACTIVE after these. The driver's timeouts of a queue give no fault, since it
recovers from those by itself, and nor do the failed commands that monitoring programs cause.
"""

import re

from gpustream.faults.catalog import fault_info
from gpustream.faults.kernel_log.fault import ADDRESS, Fault
from gpustream.faults.kernel_log.prefix import Prefix
from gpustream.wording import shorten

_SENDER = re.compile(rf"mlx5_core {ADDRESS}: ", re.ASCII)
_CODES = {
    "leak of a command resource": "command_timeout",
    "health compromised": "health",
    "unrecoverable hardware error": "unrecoverable",
    "High Temperature": "module_hot",
}


def read(message: str, prefix: Prefix) -> Fault | None:
    """Return the fault that a message reports, if it is a network card's."""
    if not (sender := _SENDER.match(message)):
        return None
    for phrase, code in _CODES.items():
        if phrase in message:
            detail = shorten(message.strip(), 300)
            usual = fault_info("nic_error", code)
            meaning = usual._replace(
                summary=f"{usual.summary} (at {sender[0].split()[1].rstrip(':')})"
            )
            return Fault("nic_error", code, {"entity": "node"}, {"detail": detail}, meaning, prefix)
    return None
