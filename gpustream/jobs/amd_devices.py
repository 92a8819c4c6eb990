"""Turns the names that Slurm, the kubelet and ROCm have for AMD devices into gpustream's.

They all count a partition as a GPU. The first partition goes by its GPU's PCI address, and the
others by platform devices called `amdgpu_xcp_N`, whose numbers say nothing of the GPU. The kernel's
KFD topology has one node for each, in order, with its render node and its GPU's address.
"""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gpustream import node


class ComputeDevice(NamedTuple):
    name: str
    """The GPU's PCI address, with `/NUMBER` after it for a partition."""
    kernel_name: str
    unique_id: int
    """What ROCm writes in hexadecimal after `GPU-`."""


class _Node(NamedTuple):
    address: str
    number: int
    kernel_name: str
    unique_id: int


def compute_devices() -> list[ComputeDevice]:
    """Return the GPUs and partitions that this process may use, in the order that ROCm counts."""
    folders = (node.sysfs() / "class/kfd/kfd/topology/nodes").glob("[0-9]*")
    nodes = list(filter(None, map(_read_node, sorted(folders, key=lambda one: int(one.name)))))
    devices = []
    for one in nodes:
        siblings = [other for other in nodes if other.address == one.address]
        name = one.address
        if one.kernel_name != one.address:
            name += f"/{one.number or siblings.index(one)}"
        elif _is_partitioned(one.address, len(siblings)):
            name += "/0"
        devices.append(ComputeDevice(name, one.kernel_name, one.unique_id))
    return devices


def resolve(kernel_names: Iterable[str]) -> list[str]:
    """Return gpustream's name for each. A name that is no AMD device's stays as it is."""
    names = {device.kernel_name: device.name for device in compute_devices()}
    return [names.get(name, name) for name in kernel_names]


def _is_partitioned(address: str, nodes: int) -> bool:
    """A job that has only the first partition sees one node, so the GPU's mode counts too."""
    with contextlib.suppress(OSError):
        mode = node.sysfs() / f"bus/pci/devices/{address}/current_compute_partition"
        return mode.read_text().strip() in ("DPX", "TPX", "QPX", "CPX")
    return nodes > 1


def _read_node(folder: Path) -> _Node | None:
    """Return None for a processor's node, and for a GPU that a device cgroup hides."""
    try:
        lines = (line.split() for line in (folder / "properties").read_text().splitlines())
        facts = {words[0]: int(words[1]) for words in lines if len(words) == 2}
        link = node.sysfs() / f"class/drm/renderD{facts['drm_render_minor']}/device"
        address = kernel_name = link.readlink().name
        location = facts["location_id"]
    except (OSError, KeyError, ValueError):
        return None
    if kernel_name.startswith("amdgpu_xcp"):
        bus, slot = location >> 8 & 0xFF, location >> 3 & 0x1F
        address = f"{facts.get('domain', 0):04x}:{bus:02x}:{slot:02x}.0"
    # A partition's number is in the top four bits or in place of the PCI function, by the kernel.
    return _Node(address, location >> 28 or location & 7, kernel_name, facts.get("unique_id", 0))
