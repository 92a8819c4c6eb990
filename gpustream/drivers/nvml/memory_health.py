"""NVIDIA's own verdicts on a GPU's memory and InfoROM.

They change only after an error that has its own Xid or counter, so they are read every few
seconds, and the polls in between repeat their answers.
"""

import ctypes
from operator import itemgetter
from typing import Any

from gpustream.drivers.device_cache import SLOW_SECONDS, in_background, rarely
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
    return [int(bool(flag)) for flag in device.nvml.nvmlDeviceGetRepairStatus(device.handle)]


def _validate_inforom(device: Device) -> tuple[int | Status]:
    """A refusal comes back inside the answer, so that it is not tried again any sooner."""
    try:
        device.nvml.nvmlDeviceValidateInforom(device.handle)
    except device.nvml.NVMLError as error:
        return (0 if error.value == _CORRUPTED_INFOROM else classify(error),)
    return (1,)


_inforom = rarely(in_background(_validate_inforom, 86400), _INFOROM_SECONDS)


TABLE: Table = {
    "sram_threshold_exceeded": (FieldCall(rarely(_sram_threshold_exceeded, SLOW_SECONDS), int),),
    "memory_unrepairable": (FieldCall(rarely(_unrepairable, SLOW_SECONDS), int),),
    "channel_repair_pending": (FieldCall(rarely(_pending_repairs, SLOW_SECONDS), itemgetter(0)),),
    "tpc_repair_pending": (FieldCall(rarely(_pending_repairs, SLOW_SECONDS), itemgetter(1)),),
    "inforom_valid": (FieldCall(_inforom, itemgetter(0)),),
}
