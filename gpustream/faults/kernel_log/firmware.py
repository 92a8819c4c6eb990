"""Reads the fatal PCIe errors that a server's firmware reports to the kernel (ACPI's APEI).

The kernel panics after such a report, so it is found in a crash dump's log or on a serial console.
After a milder error the kernel tries to recover, and prints the lines that `pcie` reads.
"""

import re

from gpustream.faults.kernel_log.fault import ADDRESS, Fault, device_tags, pci
from gpustream.faults.kernel_log.prefix import Prefix

SENDER = r"\{\d{1,9}\}\[Hardware Error\]: "
_FIELD = re.compile(
    rf"{SENDER} *(?:Error \d+, type: (?P<type>\w+)|device_id: (?P<address>{ADDRESS})"
    r"|vendor_id: 0x(?P<vendor>\w{4})|class_code: (?P<class>\w{6}))",
    re.ASCII,
)
_VENDORS = {"10de": "nvidia", "1002": "amd"}
# These are the PCI classes of VGA, 3D and other display controllers, and of accelerators. Older
# kernels print the bytes backwards.
_GPU_CLASSES = ("030000", "030200", "038000", "120000", "000003", "000203", "008003", "000012")


class FirmwareReports:
    """This reads one host's reports. Each takes a dozen lines, and ends with the device's class."""

    def __init__(self) -> None:
        self._fields: dict[str, str] = {}

    def read(self, message: str, prefix: Prefix) -> Fault | None:
        """Collect a report's fields, and return a fault at its end if it is a GPU's fatal error."""
        if not (match := _FIELD.match(message)):
            return None
        found = {name: text for name, text in match.groupdict().items() if text}
        fields = self._fields = found if "type" in found else self._fields | found
        vendor, address = _VENDORS.get(fields.get("vendor", "")), fields.get("address")
        if not (vendor and address and found.get("class") in _GPU_CLASSES):
            return None
        if fields.get("type") != "fatal":
            return None
        tags, detail = device_tags(vendor, pci(address)), "the firmware reported a fatal error"
        return Fault("pcie_error", "fatal", tags, {"detail": detail}, prefix=prefix)
