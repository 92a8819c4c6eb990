"""Reads NVIDIA's own health flags for a GPU's memory and its InfoROM.

The flags change only after an error that has its own Xid or counter. So they are read every few
seconds, and the polls in between repeat their answers.
"""

import ctypes
from operator import itemgetter
from typing import Any

from gpustream.drivers.device_cache import SLOW_SECONDS, cached_call, in_background
from gpustream.drivers.nvml.device import Device, classify
from gpustream.drivers.protocol import Status
from gpustream.drivers.table import FieldCall, Table

_CORRUPTED_INFOROM = 14
# Validating reads the flash chip. DCGM does so once an hour at most, too.
_INFOROM_SECONDS = 3600


def _sram_threshold_exceeded(device: Device) -> int:
    status = device.nvml.c_nvmlEccSramErrorStatus_v1_t()
    device.nvml.nvmlDeviceGetSramEccErrorStatus(device.handle, ctypes.byref(status))
    return int(bool(status.bThresholdExceeded))


def _unrepairable(device: Device) -> int:
    return int(bool(device.nvml.nvmlDeviceGetUnrepairableMemoryFlag_v1(device.handle)))


def _pending_repairs(device: Device) -> Any:
    """Return two flags: whether a memory channel awaits repair, and whether a TPC does."""
    return [int(bool(flag)) for flag in device.nvml.nvmlDeviceGetRepairStatus(device.handle)]


def _validate_inforom(device: Device) -> tuple[int | Status]:
    """Return 1 if the InfoROM is valid, 0 if it is corrupt, or else a Status.

    The result is wrapped in a tuple so that a Status is cached too, and the call is not retried
    early.
    """
    try:
        device.nvml.nvmlDeviceValidateInforom(device.handle)
    except device.nvml.NVMLError as error:
        return (0 if error.value == _CORRUPTED_INFOROM else classify(error),)
    return (1,)


_inforom = cached_call(in_background(_validate_inforom, 86400), _INFOROM_SECONDS)


TABLE: Table = {
    "sram_threshold_exceeded": (
        FieldCall(cached_call(_sram_threshold_exceeded, SLOW_SECONDS), int),
    ),
    "memory_unrepairable": (FieldCall(cached_call(_unrepairable, SLOW_SECONDS), int),),
    "channel_repair_pending": (
        FieldCall(cached_call(_pending_repairs, SLOW_SECONDS), itemgetter(0)),
    ),
    "tpc_repair_pending": (FieldCall(cached_call(_pending_repairs, SLOW_SECONDS), itemgetter(1)),),
    "inforom_valid": (FieldCall(_inforom, itemgetter(0)),),
}
