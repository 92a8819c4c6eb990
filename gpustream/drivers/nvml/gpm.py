"""Reads NVML's GPU Performance Monitoring (GPM) counters, which Hopper and later GPUs have.

NVML computes a metric from two snapshots of the counters. Each value here is the average from the
snapshot of that field's last read to a new one, so consecutive values leave no gap.
"""

import struct
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

from gpustream.drivers.nvml.device import Device, status_of
from gpustream.drivers.nvml.locks import GPM_SAMPLE_LOCK
from gpustream.drivers.protocol import Status

ACTIVITIES = {
    "graphics_active_percent": 1,
    "sm_active_percent": 2,
    "sm_occupancy_percent": 3,
    "integer_active_percent": 4,
    "tensor_active_percent": 5,
    "tensor_dfma_active_percent": 6,
    "tensor_hmma_active_percent": 7,
    "tensor_imma_active_percent": 9,
    "dram_active_percent": 10,
    "fp64_active_percent": 11,
    "fp32_active_percent": 12,
    "fp16_active_percent": 13,
}
TRAFFIC = {
    "pcie_tx_bytes_per_second": 20,
    "pcie_rx_bytes_per_second": 21,
    "nvlink_rx_bytes_per_second": 60,
    "nvlink_tx_bytes_per_second": 61,
}
_LEAST_SECONDS = 0.1
# This unpacks the id, code and value of an nvmlGpmMetric_t. Reading them as the bindings'
# attributes would take longer than the call itself.
_METRIC = struct.Struct("=IId24x")


class _Sample(NamedTuple):
    """This says which buffer holds a snapshot of the counters, and when it was taken."""

    slot: int
    time: float


class Gpm:
    """This reads the profiling fields of one GPU or MIG instance."""

    def __init__(self, device: Device, take: Callable[[Any], object], ids: dict[str, int]) -> None:
        """Use `take` to fill a buffer with a snapshot. `ids` maps each field to its metric id."""
        self._device, self._take, self._ids = device, take, ids
        self._buffers: list[Any] = []
        self._last: dict[str, _Sample] = {}
        self._request: Any = None

    def read(self) -> dict[str, float | Status]:
        """Return the poll's profiling fields. A field is WAITING until it has two snapshots."""
        device, now = self._device, monotonic()
        names = [name for name in device.fields if name in self._ids]
        last = self._last = {n: s for n, s in self._last.items() if device.is_recent(n, s.time)}
        results: dict[str, float | Status] = dict.fromkeys(names, Status.WAITING)
        due: dict[_Sample | None, list[str]] = {}
        for name in names:
            if name not in last or now - last[name].time > _LEAST_SECONDS:
                due.setdefault(last.get(name), []).append(name)
        if due:
            new = self._sample()
            for old, fields in due.items():
                last.update(dict.fromkeys(fields, new))
                if old:
                    results.update(self._between(old, new, fields))
        return results

    def close(self) -> None:
        """Free the buffers of the snapshots."""
        while self._buffers:
            self._device.nvml.nvmlGpmSampleFree(self._buffers.pop())

    def _sample(self) -> _Sample:
        """Take a snapshot, into a buffer that no field still needs."""
        in_use = {sample.slot for sample in self._last.values()}
        slot = min(set(range(len(self._buffers) + 1)) - in_use)
        if slot == len(self._buffers):
            self._buffers.append(self._device.nvml.nvmlGpmSampleAlloc())
        with GPM_SAMPLE_LOCK:
            self._take(self._buffers[slot])
        return _Sample(slot, monotonic())

    def _between(self, old: _Sample, new: _Sample, names: list[str]) -> dict[str, float | Status]:
        """Return the average of each of these fields between two snapshots."""
        nvml = self._device.nvml
        request = self._request = self._request or nvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = nvml.NVML_GPM_METRICS_GET_VERSION, len(names)
        request.sample1, request.sample2 = self._buffers[old.slot], self._buffers[new.slot]
        metrics = memoryview(request.metrics).cast("B")[: len(names) * _METRIC.size]
        metrics[:] = b"".join(_METRIC.pack(self._ids[name], 3, 0) for name in names)
        nvml.nvmlGpmMetricsGet(request)
        return {
            name: status_of(code) if code else _converted(name, value)
            for name, (_, code, value) in zip(names, _METRIC.iter_unpack(metrics), strict=True)
        }


def _converted(name: str, value: float) -> float | Status:
    """Return a metric in gpustream's unit, or FAILED if it is NaN or absurd, as across a reset."""
    if name in TRAFFIC:
        return value * 2**20 if 0 <= value < 2**24 else Status.FAILED
    # The counters and their clock are not read at one instant, so a full load can come out slightly
    # over 100%.
    return min(value, 100.0) if 0 <= value <= 105 else Status.FAILED
