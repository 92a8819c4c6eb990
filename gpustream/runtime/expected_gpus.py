"""Works out which GPUs a machine should have, and which of them its driver does not list.

There are two reasons to expect a GPU: the machine had it before, or it is on the PCI bus. Both can
mislead in ordinary cases, so each has limits:

- The remembered GPUs are forgotten if the machine has changed, as when a cloud machine is resized,
  or if the pipeline or its container now asks for other GPUs.
- A container sees its host's whole bus, so the bus counts only where the agent is meant to see
  every GPU. Even then it counts only for models that the driver also lists, which leaves out a
  display adapter.
- A GPU that has been handed to another driver, such as vfio-pci, is not expected.
"""

import os
from collections.abc import Collection
from typing import NamedTuple

from gpustream import node
from gpustream.drivers import pci
from gpustream.drivers.inventory import has_uuid
from gpustream.drivers.protocol import Tags

# This maps each of gpustream's drivers to the vendor's PCI id, kernel driver and `vendor` tag.
VENDORS = {"nvml": (pci.NVIDIA, "nvidia", "nvidia"), "amdsmi": (pci.AMD, "amdgpu", "amd")}

_VISIBILITY_VARIABLES = (
    *("NVIDIA_VISIBLE_DEVICES", "AMD_VISIBLE_DEVICES"),
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
)


class Difference(NamedTuple):
    """This lists the expected GPUs that a driver no longer lists."""

    missing: list[Tags]
    """These GPUs should still be there, so their absence is a fault."""
    forgotten: list[Tags]
    """These GPUs are no longer expected, because they were replaced or handed to another driver."""


def visible_devices() -> dict[str, str]:
    """Return the environment variables through which a container or a job was given its GPUs."""
    return {name: os.environ[name] for name in _VISIBILITY_VARIABLES if name in os.environ}


def compare(driver: str, expected: list[Tags], listed: list[Tags]) -> Difference:
    """Compare the GPUs that a driver lists with those that it listed before."""
    listed_ids, expected_ids = {gpu["id"] for gpu in listed}, {gpu["id"] for gpu in expected}
    absent = [gpu for gpu in expected if gpu["id"] not in listed_ids]
    if not absent:
        return Difference([], [])
    newcomers = [gpu for gpu in listed if gpu["id"] not in expected_ids]
    # A cloud machine that was stopped comes back on other hardware, perhaps with fewer GPUs.
    if listed and len(newcomers) == len(listed) and all(map(has_uuid, listed)):
        return Difference([], absent)
    handed_over = {
        device.address for device in _on_the_bus(driver) if _is_handed_over(driver, device)
    }
    new_places = {gpu.get("pci") for gpu in newcomers}
    candidates = [gpu for gpu in absent if gpu.get("pci") not in handed_over]
    # Each new GPU replaces one absent GPU, by preference the one that had the same address.
    candidates.sort(key=lambda gpu: gpu.get("pci", "") not in new_places)
    missing = candidates[len(newcomers) :]
    return Difference(missing, [gpu for gpu in absent if gpu not in missing])


def unlisted_on_the_bus(driver: str, listed: list[Tags], known: Collection[str]) -> list[Tags]:
    """Return the GPUs on the bus that the driver should list but does not.

    GPUs whose addresses are in `known` are left out.
    """
    if not _sees_every_gpu(driver) or any("pci" not in gpu for gpu in listed):
        return []
    # A partition or an audio device is another function at the same address.
    places = {gpu["pci"][:-1] for gpu in listed}
    on_the_bus = _on_the_bus(driver)
    models = {device.device_id for device in on_the_bus if device.address[:-1] in places}
    return [
        {"entity": "gpu", "id": device.address, "vendor": VENDORS[driver][2], "pci": device.address}
        for device in on_the_bus
        if device.device_id in models and not _is_handed_over(driver, device)
        if device.address[:-1] not in places and device.address not in known
    ]


def addresses_on_the_bus(driver: str) -> set[str]:
    """Return the PCI addresses of the GPUs that this driver ought to list."""
    return {device.address for device in _on_the_bus(driver) if not _is_handed_over(driver, device)}


def are_all_handed_over(driver: str) -> bool:
    """Return whether the vendor's GPUs are on the bus, but all belong to virtual machines."""
    return bool(_on_the_bus(driver)) and not addresses_on_the_bus(driver)


def _on_the_bus(driver: str) -> list[pci.PciDevice]:
    """Return the GPUs on the PCI bus that are of this driver's vendor."""
    if driver not in VENDORS:
        return []
    return [device for device in pci.gpus() if device.vendor == VENDORS[driver][0]]


def _is_handed_over(driver: str, device: pci.PciDevice) -> bool:
    """Return whether a GPU is bound to another kernel driver, or is reserved for one.

    A GPU that has no driver and is not reserved has failed its probe, so it is still expected.
    """
    return device.is_reserved or device.driver not in (None, VENDORS[driver][1])


def _sees_every_gpu(driver: str) -> bool:
    """Return whether the agent is meant to see all of the machine's GPUs of this vendor."""
    given = os.environ.get("NVIDIA_VISIBLE_DEVICES" if driver == "nvml" else "AMD_VISIBLE_DEVICES")
    if given is not None:
        return given == "all"
    return not node.is_confined()
