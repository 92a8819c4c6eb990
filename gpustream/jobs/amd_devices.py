"""Translates the names that Slurm, the kubelet and ROCm have for AMD devices into gpustream's.

All three count a partition as a GPU. They name the first partition by its GPU's PCI address, and
the others by platform devices called `amdgpu_xcp_N`, whose numbers do not identify the GPU. The
kernel's KFD topology links the two: it has a node for each partition, in order, which gives the
partition's render node and its GPU's address.
"""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gpustream import node


class ComputeDevice(NamedTuple):
    """This is an AMD GPU or partition, with each of the names that it goes by."""

    name: str
    """This is gpustream's name: the GPU's PCI address, followed by `/NUMBER` for a partition."""
    kernel_name: str
    """This is the name that Slurm and the kubelet use: a PCI address, or `amdgpu_xcp_N`."""
    unique_id: int
    """This is the number that ROCm writes in hexadecimal after `GPU-`."""


class _KfdNode(NamedTuple):
    """This is a node of the KFD topology. `number` is its partition's number, or 0 if that is
    unknown.
    """

    address: str
    number: int
    kernel_name: str
    unique_id: int


def compute_devices() -> list[ComputeDevice]:
    """Return the GPUs and partitions that this process may use, in the order that ROCm counts."""
    folders = (node.sysfs() / "class/kfd/kfd/topology/nodes").glob("[0-9]*")
    in_order = sorted(folders, key=lambda folder: int(folder.name))
    nodes = list(filter(None, map(_read_node, in_order)))
    devices = []
    for kfd_node in nodes:
        siblings = [other for other in nodes if other.address == kfd_node.address]
        name = kfd_node.address
        if kfd_node.kernel_name != kfd_node.address:
            name += f"/{kfd_node.number or siblings.index(kfd_node)}"
        elif _is_partitioned(kfd_node.address, len(siblings)):
            name += "/0"
        devices.append(ComputeDevice(name, kfd_node.kernel_name, kfd_node.unique_id))
    return devices


def resolve(kernel_names: Iterable[str]) -> list[str]:
    """Return gpustream's name for each kernel name. A name of no AMD device is returned
    unchanged."""
    names = {device.kernel_name: device.name for device in compute_devices()}
    return [names.get(name, name) for name in kernel_names]


def _is_partitioned(address: str, nodes: int) -> bool:
    """Return whether the GPU at this address is split into partitions.

    The GPU's mode is asked first, because a job that has only the first partition sees one node.
    """
    with contextlib.suppress(OSError):
        mode = node.sysfs() / f"bus/pci/devices/{address}/current_compute_partition"
        return mode.read_text().strip() in ("DPX", "TPX", "QPX", "CPX")
    return nodes > 1


def _read_node(folder: Path) -> _KfdNode | None:
    """Read a node of the topology. Return None for a CPU, or a GPU that a device cgroup hides."""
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
    # Some kernels put a partition's number in the top four bits, and others in the PCI function.
    return _KfdNode(address, location >> 28 or location & 7, kernel_name, facts.get("unique_id", 0))
