"""Reads what sysfs says about the devices on the PCI bus.

The kernel answers from its own memory, so these reads never wait for a GPU.
"""

from pathlib import Path
from typing import NamedTuple

from gpustream.node import sysfs

NVIDIA, AMD = 0x10DE, 0x1002
# These are the top two bytes of a PCI class: VGA, 3D, other display controller, and accelerator.
_GPU_CLASSES = (0x0300, 0x0302, 0x0380, 0x1200)
_NVSWITCH_CLASS = 0x0680
# This maps a link's speed in GT/s to its PCIe generation.
_GENERATIONS = {"2.5": 1, "5": 2, "8": 3, "16": 4, "32": 5, "64": 6}


class PciDevice(NamedTuple):
    """This describes one GPU on the PCI bus."""

    address: str
    vendor: int
    device_id: int
    driver: str | None
    """This is the kernel driver that is bound to the device, if any is."""
    is_reserved: bool
    """This is true if an administrator has reserved the device for another driver, like
    vfio-pci."""


def gpus() -> list[PciDevice]:
    """Return every NVIDIA and AMD GPU on the bus, whichever driver has it."""
    found = []
    for folder in _folders():
        vendor = _number(folder / "vendor")
        if vendor in (NVIDIA, AMD) and _number(folder / "class") >> 8 in _GPU_CLASSES:
            link = folder / "driver"
            driver = link.resolve().name if link.is_symlink() else None
            is_reserved = _text(folder / "driver_override") not in ("", "(null)", driver)
            found.append(
                PciDevice(folder.name, vendor, _number(folder / "device"), driver, is_reserved)
            )
    return found


def has_nvswitch() -> bool:
    """Return whether the bus has an NVSwitch."""
    return any(
        _number(folder / "vendor") == NVIDIA and _number(folder / "class") >> 8 == _NVSWITCH_CLASS
        for folder in _folders()
    )


def slot_width(address: str) -> int | None:
    """Return the most lanes that the port above this GPU offers, if sysfs shows such a port."""
    port = _upstream_port(address)
    width = _text(port / "max_link_width")
    return int(width) if width.isdecimal() and 0 < int(width) <= 32 else None


def slot_generation(address: str) -> int | None:
    """Return the newest PCIe generation that the port above this GPU offers."""
    rate = _text(_upstream_port(address) / "max_link_speed").partition(" ")[0]
    return _GENERATIONS.get(rate.removesuffix(".0"))


def is_suspended(address: str) -> bool:
    """Return whether runtime power management has put this device to sleep."""
    status = _text(sysfs() / "bus/pci/devices" / address / "power/runtime_status")
    return status in ("suspending", "suspended", "resuming")


def _upstream_port(address: str) -> Path:
    """Return the sysfs folder of the PCIe port that this GPU is plugged into."""
    port = (sysfs() / "bus/pci/devices" / address).resolve().parent
    # An AMD GPU sits behind a PCIe switch of its own, and the slot is the port above that.
    while _number(port / "vendor") == AMD:
        port = port.parent
    return port


def _folders() -> list[Path]:
    """Return the sysfs folder of every PCI device, in order of address."""
    return sorted((sysfs() / "bus/pci/devices").glob("*"))


def _text(path: Path) -> str:
    """Return the contents of a sysfs file, or an empty text if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _number(path: Path) -> int:
    """Return the hexadecimal number in a sysfs file, or 0 if it cannot be read."""
    return int(_text(path) or "0", 16)
