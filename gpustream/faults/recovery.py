"""Says what NVIDIA's driver means by each of its recovery actions.

The numbers are those of the field `recovery_action`, and of Xid 154's lines. The severities of 1 to
4 are those of DCGM's health check. The others are model-labelled: a language model assigned them.
"""

from gpustream.faults.catalog import FaultInfo

_ACTIONS = {
    0: FaultInfo("the driver no longer asks for any recovery", "info", "info", "none"),
    1: FaultInfo("the driver asks for a reset of the GPU", "driver", "critical", "reset_gpu"),
    2: FaultInfo("the driver asks for a reboot of the node", "driver", "critical", "reboot_node"),
    3: FaultInfo(
        "the driver asks for all peer-to-peer traffic to stop", "driver", "warning", "restart_app"
    ),
    4: FaultInfo(
        "the driver asks for the GPU to be drained and reset", "driver", "critical", "reset_gpu"
    ),
    5: FaultInfo(
        "the driver asks for the IMEX domain to be recovered; restart nvidia-imex on its nodes",
        "driver",
        "warning",
        "restart_app",
    ),
    6: FaultInfo("the driver asks for a bus reset of the GPU", "driver", "critical", "reset_gpu"),
    7: FaultInfo("the driver asks for a reboot of the system", "driver", "critical", "reboot_node"),
}


def recovery_meaning(number: int) -> FaultInfo:
    """Return what a recovery action means. A number that is not in the table is a warning."""
    summary = f"the driver asks for recovery action {number}; `nvidia-smi -q` names it"
    return _ACTIONS.get(number, FaultInfo(summary, "driver", "warning", "none"))
