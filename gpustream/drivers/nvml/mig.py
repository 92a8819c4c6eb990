"""The MIG instances of one GPU. Their handles die unannounced, so each poll lists them anew."""

from collections.abc import Iterator
from functools import partial
from time import monotonic
from typing import Any

from gpustream.drivers.nvml.device import NOT_FOUND, Device, classify
from gpustream.drivers.nvml.fields import MIG_TABLE
from gpustream.drivers.nvml.gpm import ACTIVITIES, Gpm
from gpustream.drivers.protocol import Parts, Status, Tags, present
from gpustream.drivers.table import attempt, gather_slices, read_fields

# Quicker polls do not each ask whether MIG is still off.
_OFF_SECONDS = 0.9

_Key = tuple[str, int, tuple[tuple[str, str], ...]]
"""Its UUID, its GPU instance's id and its other tags. Where one changes, it is another."""


class Mig:
    def __init__(self, gpu: Device) -> None:
        self._gpu = gpu
        self._known: dict[_Key, Device] = {}
        self._off_until = 0.0

    def instances(self) -> list[Device] | None:
        """None unless MIG is on."""
        if monotonic() < self._off_until:
            return None
        nvml, handle = self._gpu.nvml, self._gpu.handle
        mode = attempt(lambda: nvml.nvmlDeviceGetMigMode(handle)[0], classify)
        if mode != 1 and not self._known:
            self._off_until = monotonic() + _OFF_SECONDS
            return None
        if mode is Status.FAILED:
            return []
        found = dict(self._find()) if mode == 1 else {}
        for key in self._known.keys() - found.keys():
            attempt(self._known[key].gpm.close, classify)
        self._known = found
        return list(found.values()) if mode == 1 else None

    def read(self, instances: list[Device], fields: tuple[str, ...]) -> Parts:
        seen, found = set(), []
        for instance in instances if fields else ():
            # Compute instances share their GPU instance's memory and counters, which count once.
            is_first = instance.tags["gpu_instance_id"] not in seen
            seen.add(instance.tags["gpu_instance_id"])
            own = fields if is_first else tuple({"compute_units"}.intersection(fields))
            instance.fields, instance.intervals = own, self._gpu.intervals
            found.append((instance.tags, read_fields(MIG_TABLE, own, instance, classify)))
        return gather_slices(found)

    def _find(self) -> Iterator[tuple[_Key, Device]]:
        nvml, parent = self._gpu.nvml, self._gpu.handle
        slots = attempt(lambda: nvml.nvmlDeviceGetMaxMigDeviceCount(parent), classify)
        for slot in range(0 if type(slots) is Status else min(slots, 64)):
            try:
                handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, slot)
                uuid, number = (
                    nvml.nvmlDeviceGetUUID(handle),
                    nvml.nvmlDeviceGetGpuInstanceId(handle),
                )
            except nvml.NVMLError as error:
                if error.value != NOT_FOUND:  # an empty slot
                    classify(error)
                continue
            key = uuid, number, tuple(self._describe(handle).items())
            instance = self._known.get(key) or self._meet(*key)
            instance.handle = handle
            yield key, instance

    def _describe(self, handle: Any) -> Tags:
        nvml = self._gpu.nvml
        return present(
            compute_instance_id=lambda: str(nvml.nvmlDeviceGetComputeInstanceId(handle)),
            profile=lambda: nvml.nvmlDeviceGetName(handle).partition(" MIG ")[2],
        )

    def _meet(self, uuid: str, number: int, more: tuple[tuple[str, str], ...]) -> Device:
        nvml, instance = self._gpu.nvml, Device(self._gpu.nvml)
        instance.tags = {"entity": "mig", "id": uuid, "parent": "", "gpu_instance_id": str(number)}
        instance.tags.update(more)
        take = partial(nvml.nvmlGpmMigSampleGet, self._gpu.handle, number)
        instance.gpm = Gpm(instance, take, ACTIVITIES)
        return instance
