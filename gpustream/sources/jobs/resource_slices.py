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
_RETRY_SECONDS, _LONGEST_WAIT_SECONDS = 10.0, 3.0


class ResourceSlices:
    """This reads the node's slices when a device is claimed that was not at the last look."""

    def __init__(self, access: ApiAccess, node: str) -> None:
        self._access, self._node = access, node
        self._names: dict[DraDevice, str] = {}
        self._next_read_at = -math.inf
        self.problem: str | None = None
        """This says why some of the devices that were last asked for have no name."""

    async def names_of(self, devices: set[DraDevice]) -> dict[DraDevice, str]:
        """Return the UUID or PCI address of each device that is listed."""
        # A MIG instance that is made again under its old name has a new UUID.
        self._names = {device: name for device, name in self._names.items() if device in devices}
        if devices - self._names.keys() and anyio.current_time() >= self._next_read_at:
            # Other jobs must still be found while the API server is slow.
            self.problem = "the API server does not answer"
            with anyio.move_on_after(_LONGEST_WAIT_SECONDS):
                try:
                    self._names |= names_in(await self.read())
                    self.problem = f"no ResourceSlice of the node {self._node} lists them"
                except GpustreamError as error:
                    self.problem = str(error)
            if devices - self._names.keys():
                self._next_read_at = anyio.current_time() + _RETRY_SECONDS
        if devices <= self._names.keys():
            self.problem = None
        return self._names

    async def read(self) -> list[dict[str, Any]]:
        """Return the node's slices, or raise GpustreamError."""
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
