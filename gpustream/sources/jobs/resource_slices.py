"""Finds which GPU a device of Dynamic Resource Allocation (DRA) is.

The kubelet gives only the device's driver, pool and name. Its UUID or PCI address is an attribute
in the ResourceSlices that the driver publishes for the node.
"""

import math
from typing import Any
from urllib.parse import urlencode

import anyio

from gpustream.errors import GpustreamError
from gpustream.net.kubernetes_access import ApiAccess, Refused
from gpustream.sources.jobs.pod_resources import DraDevice

_VERSIONS = ("v1", "v1beta2", "v1beta1")
_IDENTITIES = ("uuid", "resource.kubernetes.io/pciBusID", "pciAddr")
_LEAST_SECONDS = 10.0


class ResourceSlices:
    """This reads the node's slices when a device is claimed that was not at the last look."""

    def __init__(self, access: ApiAccess, node: str) -> None:
        self._access, self._node = access, node
        self._names: dict[DraDevice, str] = {}
        self._read_at = -math.inf
        self._problem: str | None = None

    async def names_of(self, devices: set[DraDevice]) -> dict[DraDevice, str]:
        """Return the UUID or PCI address of each device that is listed. Raise GpustreamError."""
        # A MIG instance that is made again under its old name has a new UUID.
        self._names = {device: name for device, name in self._names.items() if device in devices}
        if devices - self._names.keys():
            if anyio.current_time() - self._read_at >= _LEAST_SECONDS:
                self._read_at = anyio.current_time()
                try:
                    self._names, self._problem = self._names | names_in(await self._slices()), None
                except GpustreamError as error:
                    self._problem = f"the GPUs that pods have through DRA are unknown: {error}"
                if not (self._problem or devices - self._names.keys()):
                    self._read_at = -math.inf
            if self._problem:
                raise GpustreamError(self._problem)
        return self._names

    async def _slices(self) -> list[dict[str, Any]]:
        query = urlencode({"fieldSelector": f"spec.nodeName={self._node}"})
        for version in _VERSIONS:
            try:
                path = f"/apis/resource.k8s.io/{version}/resourceslices?{query}"
                return list((await self._access.call("GET", path)).get("items") or ())
            except Refused as error:
                if error.status != 404:
                    raise
        raise GpustreamError("the API server has no ResourceSlices")


def names_in(slices: list[dict[str, Any]]) -> dict[DraDevice, str]:
    """Return the identity of each device. A pool's newer generation replaces its older ones."""
    names = {}
    specs = (each["spec"] for each in slices)
    for spec in sorted(specs, key=lambda spec: spec["pool"].get("generation", 0)):
        for device in spec.get("devices") or ():
            attributes = device.get("basic", device).get("attributes") or {}
            keys = (key for name in _IDENTITIES for key in (name, f"{spec['driver']}/{name}"))
            if name := next(
                (attributes[key].get("string") for key in keys if key in attributes), None
            ):
                names[DraDevice(spec["driver"], spec["pool"]["name"], device["name"])] = name
    return names
