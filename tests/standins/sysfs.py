"""Writes the part of /sys that describes a machine and its PCI devices, laid out as Linux does."""

import shutil

NVIDIA, AMD, INTEL = 0x10DE, 0x1002, 0x8086
VGA, CONTROLLER_3D, DISPLAY, ACCELERATOR = 0x030000, 0x030200, 0x038000, 0x120000
AUDIO, PCI_BRIDGE, NVSWITCH = 0x040300, 0x060400, 0x068000
GIGATRANSFERS = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}
"""The speed of a lane in each PCIe generation."""


def link_speed(generation):
    return f"{GIGATRANSFERS[generation]} GT/s PCIe"


class Sysfs:
    """One tree. Stand-ins that are given the same root share it."""

    def __init__(self, root):
        self.root = root
        self.devices = root / "bus/pci/devices"
        self.devices.mkdir(parents=True, exist_ok=True)
        if not (root / "class/dmi/id").exists():
            self.set_machine("4c4c4544-0000-1000-8000-000000000001")

    def set_machine(self, uuid, name="GPU Server"):
        """Say which machine this is. Only root may read the UUID, and None leaves it out."""
        folder = self.root / "class/dmi/id"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "product_name").write_text(f"{name}\n")
        (folder / "product_uuid").unlink(missing_ok=True)
        if uuid:
            (folder / "product_uuid").write_text(f"{uuid}\n")

    def add(self, address, vendor, device, kind, driver, width=16, generation=5, port=None):
        """Put a device on the bus, in place of any that has its address.

        The device sits below the bridge whose address is `port`, or else on a root bus.
        """
        self.remove(address)
        parent = (
            (self.devices / port).resolve() if port else self.root / f"devices/pci{address[:7]}"
        )
        (parent / address / "power").mkdir(parents=True)
        (self.devices / address).symlink_to(parent / address)
        files = {
            "vendor": f"{vendor:#06x}",
            "device": f"{device:#06x}",
            "class": f"{kind:#08x}",
            "max_link_width": width,
            "max_link_speed": link_speed(generation),
            "power/runtime_status": "active",
        }
        for name, value in files.items():
            self.write(address, name, value)
        self.set_link(address, width, generation)
        self.bind(address, driver)

    def remove(self, address):
        link = self.devices / address
        if link.is_symlink():
            shutil.rmtree(link.resolve(), ignore_errors=True)
            link.unlink()

    def bind(self, address, driver):
        """Bind a device to the kernel driver of that name, or to none."""
        link = self.devices / address / "driver"
        link.unlink(missing_ok=True)
        if driver:
            (folder := self.root / "bus/pci/drivers" / driver).mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder)

    def set_link(self, address, width, generation):
        self.write(address, "current_link_width", width)
        self.write(address, "current_link_speed", link_speed(generation))

    def write(self, address, name, value):
        """Replace a file in one step, since a reader never sees a real one half written."""
        draft = self.devices / address / ".draft"
        draft.write_text(f"{value}\n")
        draft.replace(self.devices / address / name)
