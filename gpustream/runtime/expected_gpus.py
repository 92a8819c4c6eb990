"""Works out which GPUs a machine should have, and which of them its driver does not list.

Two things say that a GPU should be there: the machine had it before, or it is on the PCI bus. Both
mislead in ordinary cases, so each has limits:

- What is remembered is dropped when the machine is another one, such as a resized cloud machine,
  and when the pipeline or its container asks for other GPUs.
- A container sees its host's whole bus, so the bus counts only where the agent is meant to see
  every GPU. It counts only for GPUs of a model that the driver lists too, which leaves out a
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

# By gpustream's driver: the vendor's PCI id, its kernel driver, and its tag.
VENDORS = {"nvml": (pci.NVIDIA, "nvidia", "nvidia"), "amdsmi": (pci.AMD, "amdgpu", "amd")}

_VISIBILITY_VARIABLES = (
    *("NVIDIA_VISIBLE_DEVICES", "AMD_VISIBLE_DEVICES"),
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
)


class Difference(NamedTuple):
    missing: list[Tags]
    forgotten: list[Tags]
    """Those that were expected and are not any more, as others have taken their places."""


def machine_identity() -> dict[str, str]:
    """Return what can be read of the facts that tell this machine, and its size, from others."""
    identity = {}
    for name in ("product_uuid", "product_name"):  # a cloud puts the instance type in the name
        try:
            identity[name] = (
                (node.sysfs() / "class/dmi/id" / name).read_text(errors="replace").strip()
            )
        except OSError:
            continue
    return identity


def visible_devices() -> dict[str, str]:
    """Return the variables by which a container or a job was given its GPUs."""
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
    handed_over = {one.address for one in _on_the_bus(driver) if _is_handed_over(driver, one)}
    new_places = {gpu.get("pci") for gpu in newcomers}
    candidates = [gpu for gpu in absent if gpu.get("pci") not in handed_over]
    # Each newcomer replaces one GPU: that at its own address, if there was one.
    candidates.sort(key=lambda gpu: gpu.get("pci", "") not in new_places)
    missing = candidates[len(newcomers) :]
    return Difference(missing, [gpu for gpu in absent if gpu not in missing])


def unlisted_on_the_bus(driver: str, listed: list[Tags], known: Collection[str]) -> list[Tags]:
    """Return the GPUs on the bus that the driver should list and does not, but for `known` ones."""
    if not _sees_every_gpu(driver) or any("pci" not in gpu for gpu in listed):
        return []
    # A partition or an audio device is another function at the same address.
    places = {gpu["pci"][:-1] for gpu in listed}
    on_the_bus = _on_the_bus(driver)
    models = {one.device_id for one in on_the_bus if one.address[:-1] in places}
    return [
        {"entity": "gpu", "id": one.address, "vendor": VENDORS[driver][2], "pci": one.address}
        for one in on_the_bus
        if one.device_id in models and not _is_handed_over(driver, one)
        if one.address[:-1] not in places and one.address not in known
    ]


def addresses_on_the_bus(driver: str) -> set[str]:
    """Return the addresses of the GPUs that are this driver's to list."""
    return {one.address for one in _on_the_bus(driver) if not _is_handed_over(driver, one)}


def are_all_handed_over(driver: str) -> bool:
    """Return whether the vendor's GPUs are on the bus, but all belong to virtual machines."""
    return bool(_on_the_bus(driver)) and not addresses_on_the_bus(driver)


def _on_the_bus(driver: str) -> list[pci.PciDevice]:
    return (
        [one for one in pci.gpus() if one.vendor == VENDORS[driver][0]] if driver in VENDORS else []
    )


def _is_handed_over(driver: str, device: pci.PciDevice) -> bool:
    """A GPU with no driver at all has failed its probe, unless someone has set it aside."""
    return device.is_reserved or device.driver not in (None, VENDORS[driver][1])


def _sees_every_gpu(driver: str) -> bool:
    given = os.environ.get("NVIDIA_VISIBLE_DEVICES" if driver == "nvml" else "AMD_VISIBLE_DEVICES")
    if given is not None:
        return given == "all"
    return not node.is_confined()
