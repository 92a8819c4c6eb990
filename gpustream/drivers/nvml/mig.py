"""Reads the MIG instances of one GPU.

An instance's handle becomes invalid without notice, so each poll lists the instances again.
"""

from collections.abc import Iterator
from functools import partial
from time import monotonic
from typing import Any

from gpustream.drivers.nvml.device import NOT_FOUND, Device, classify
from gpustream.drivers.nvml.fields import MIG_TABLE
from gpustream.drivers.nvml.gpm import ACTIVITIES, Gpm
from gpustream.drivers.protocol import Parts, Status, Tags, known_tags
from gpustream.drivers.table import attempt, collect_subdevices, read_fields

# Once MIG is found to be off, it is not checked again for this long, to keep fast polls cheap.
_OFF_SECONDS = 0.9

_Key = tuple[str, int, tuple[tuple[str, str], ...]]
"""An instance is identified by its UUID, the id of its GPU instance, and its other tags. If any of
them changes, it counts as a new instance."""


class Mig:
    """This keeps track of one GPU's MIG instances from poll to poll."""

    def __init__(self, gpu: Device) -> None:
        self._gpu = gpu
        self._known: dict[_Key, Device] = {}
        self._off_until = 0.0

    def instances(self) -> list[Device] | None:
        """Return the GPU's current instances, or None if MIG is off."""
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
        """Return a sample of these fields for each instance."""
        if not fields:
            return Parts([], {})
        seen, found = set(), []
        for instance in instances:
            # Compute instances share the memory and the counters of their GPU instance. Only the
            # first reports them, so that they are counted once.
            is_first = instance.tags["gpu_instance_id"] not in seen
            seen.add(instance.tags["gpu_instance_id"])
            wanted = fields if is_first else tuple({"compute_units"}.intersection(fields))
            instance.fields, instance.intervals = wanted, self._gpu.intervals
            found.append((instance.tags, read_fields(MIG_TABLE, wanted, instance, classify)))
        return collect_subdevices(found)

    def _find(self) -> Iterator[tuple[_Key, Device]]:
        """Yield the key and the device of each instance, reusing the devices that are known."""
        nvml, parent = self._gpu.nvml, self._gpu.handle
        slots = attempt(lambda: nvml.nvmlDeviceGetMaxMigDeviceCount(parent), classify)
        for slot in range(0 if type(slots) is Status else min(slots, 64)):
            try:
                handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, slot)
                uuid = nvml.nvmlDeviceGetUUID(handle)
                number = nvml.nvmlDeviceGetGpuInstanceId(handle)
            except nvml.NVMLError as error:
                # NOT_FOUND is just an empty slot. Any other error may mean that the GPU is lost.
                if error.value != NOT_FOUND:
                    classify(error)
                continue
            key = uuid, number, tuple(self._describe(handle).items())
            instance = self._known.get(key) or self._new_instance(*key)
            instance.handle = handle
            yield key, instance

    def _describe(self, handle: Any) -> Tags:
        """Return an instance's `compute_instance_id` and `profile` tags, if NVML gives them."""
        nvml = self._gpu.nvml
        return known_tags(
            compute_instance_id=lambda: str(nvml.nvmlDeviceGetComputeInstanceId(handle)),
            profile=lambda: nvml.nvmlDeviceGetName(handle).partition(" MIG ")[2],
        )

    def _new_instance(self, uuid: str, number: int, more: tuple[tuple[str, str], ...]) -> Device:
        """Return a device for an instance that has not been seen before."""
        nvml, instance = self._gpu.nvml, Device(self._gpu.nvml)
        instance.tags = {"entity": "mig", "id": uuid, "parent": "", "gpu_instance_id": str(number)}
        instance.tags.update(more)
        take = partial(nvml.nvmlGpmMigSampleGet, self._gpu.handle, number)
        instance.gpm = Gpm(instance, take, ACTIVITIES)
        return instance
