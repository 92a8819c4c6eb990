"""Keeps two threads out of the NVML calls that are not safe to overlap.

nvml.h calls the library thread-safe, but overlapping calls of nvmlGpmSampleGet have crashed it
even for different GPUs, and overlapping calls of nvmlDeviceGetFieldValues have given false
"not supported" answers (DataDog/datadog-agent#54458 and #54821). Calls overlap here when a slow
GPU has been given a thread of its own.
"""

import threading
from time import monotonic

from gpustream.errors import GpustreamError

# This is less than the time after which a GPU counts as slow, so waiting does not make it so.
_WAIT_SECONDS = 0.1
_STUCK_SECONDS = 1.0


class CallInUse(GpustreamError):
    """Another GPU's thread is still inside the same NVML call."""


class CallLock:
    """This lock gives up quickly, so a hung GPU costs the others only the fields of one call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._taken_at = 0.0

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            is_stuck = monotonic() - self._taken_at > _STUCK_SECONDS
            if is_stuck or not self._lock.acquire(timeout=_WAIT_SECONDS):
                raise CallInUse
        self._taken_at = monotonic()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


FIELD_VALUES_LOCK = CallLock()
GPM_SAMPLE_LOCK = CallLock()
