"""Makes a sysfs tree in the kernel's layout, with RDMA ports and PCI devices."""

import shutil

COUNTERS = (
    *("port_xmit_data", "port_rcv_data", "link_downed", "link_error_recovery", "symbol_error"),
    *("port_rcv_errors", "port_xmit_discards", "local_link_integrity_errors"),
    "excessive_buffer_overrun_errors",
)


class SysfsTree:
    def __init__(self, root):
        self.root = root
        (root / "bus/pci/devices").mkdir(parents=True)
        (root / "class/infiniband").mkdir(parents=True)

    def write(self, path, text):
        """A reader never sees half a file, as in the real sysfs."""
        (path := self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (draft := self.root / "draft").write_text(f"{text}\n")
        draft.replace(path)

    def add_pci(self, *path):
        """Add the devices from a root port down, and return the last one's folder."""
        folder = self.root / "devices/pci0000:00"
        for address in path:
            if not (folder := folder / address).exists():
                folder.mkdir(parents=True)
                (self.root / "bus/pci/devices" / address).symlink_to(folder)
                for kind in ("correctable", "nonfatal", "fatal"):
                    self.set_aer(address, kind, 0)
        return folder

    def set_aer(self, address, kind, count):
        total = "COR" if kind == "correctable" else kind.upper()
        self.write(
            f"bus/pci/devices/{address}/aer_dev_{kind}", f"Bad TLP 9\nTOTAL_ERR_{total} {count}"
        )

    def add_port(self, device, *pci_path, is_up=True, is_virtual=False, rate=400):
        for name in COUNTERS:
            self.set_port(device, f"counters/{name}", 0)
        self.set_port(device, "link_layer", "InfiniBand")
        self.set_port(device, "rate", f"{rate} Gb/sec (4X NDR)")
        if pci_path:
            (self.root / "class/infiniband" / device / "device").symlink_to(
                folder := self.add_pci(*pci_path)
            )
            if is_virtual:
                (folder / "physfn").symlink_to("../0000:00:00.0")
        self.set_state(device, is_up)

    def set_port(self, device, name, text):
        self.write(f"class/infiniband/{device}/ports/1/{name}", text)

    def set_state(self, device, is_up):
        self.set_port(device, "phys_state", "5: LinkUp" if is_up else "2: Polling")
        self.set_port(device, "state", "4: ACTIVE" if is_up else "1: DOWN")

    def rename(self, device, name):
        (folder := self.root / "class/infiniband" / device).rename(folder.with_name(name))

    def remove(self, device):
        shutil.rmtree(self.root / "class/infiniband" / device)
