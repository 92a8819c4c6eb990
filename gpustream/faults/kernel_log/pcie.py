"""Reads the kernel's reports of PCIe errors, as far as they concern a GPU or an NvSwitch.

An incident begins with a port's report, goes on with a line for each device that it affects, and
ends with the result of the recovery. It gives one event for each GPU. Corrected errors give none,
since healthy links have them too, and the `pcie_replays` field counts them.

A line concerns a GPU if it begins with the name of the GPU's driver. A port's own line concerns the
GPUs below that port, which are known from the log's earlier lines or from the machine itself.
"""

import re
from dataclasses import dataclass, field

from gpustream.faults.kernel_log.fault import (
    ADDRESS,
    SAME_INCIDENT_SECONDS,
    Fault,
    device_tags,
    pci,
    remember,
)
from gpustream.faults.kernel_log.prefix import Prefix

_FLAGS = re.ASCII | re.DOTALL
_DEVICE = re.compile(
    rf"([\w-]+) ({ADDRESS})(?::pcie\d+)?: +(?:(?:AER|DPC|pciehp|amdgpu): +)?", _FLAGS
)
_VENDORS = {"nvidia": "nvidia", "amdgpu": "amd"}
_BRIDGE = re.compile(r"PCI bridge to \[bus ([0-9a-f]{2})(?:-([0-9a-f]{2}))?\]", _FLAGS)
# Linux 6.8 renamed "Uncorrected" to "Uncorrectable".
_SEVERITY = r"Uncorrect\w+ \((Non-)?Fatal\)"
_BEGINS = re.compile(rf"(?:Multiple )?{_SEVERITY} error|containment event", _FLAGS)
_BUS_ERROR = re.compile(rf"PCIe Bus Error: severity={_SEVERITY}", _FLAGS)
_STATUS = re.compile(
    r"(?:device \[\w+:\w+\] error status/mask=|aer_status: 0x)([0-9a-f]{8})"
    r"(?:/|, aer_mask: 0x)([0-9a-f]{8})",
    _FLAGS,
)
_UNSUPPORTED_REQUEST = 1 << 20
_CANNOT_RECOVER = re.compile(r"can't recover|device has no AER-aware driver", _FLAGS)
_RECOVERY = re.compile(r"[Dd]evice recovery (failed|successful)", _FLAGS)
_INACCESSIBLE = re.compile(
    r"(?:Unable to|can't) change power state from \w+ to \w+(?:, device| \(config space) inacc"
    r"|not ready \d+ms after [\w ]+; giving up",
    _FLAGS,
)
_SLOT = re.compile(r"[Ss]lot\([^()]{1,40}\): (.*)", _FLAGS)
_SLOT_LOST = ("Link Down", "Link Down event", "Card not present", "Power fault")
_SLOT_RELEASED = re.compile(r"Button press: will power off|Powering off due to button", _FLAGS)
# amdgpu logs this when the kernel has frozen its link (2), or has given up on it (3).
_FROZEN = re.compile(
    r"(?:\[drm\] )?(?:PCI error: detected callback, |pci_channel_io_\w+: )state\([23]\)", _FLAGS
)


class Machine:
    """This gives what is known of a host besides its log. The base class knows nothing, as for a
    saved log.
    """

    is_known = False

    def gpus(self) -> dict[str, str]:
        """Return the vendor of each GPU, keyed by its PCI address."""
        return {}

    def buses_below(self, port: str) -> tuple[int, int] | None:
        """Return the first and last bus number below a port, or None if they are not known."""
        return None


@dataclass
class _Incident:
    """This holds what has been logged so far about one PCIe error and its recovery."""

    prefix: Prefix
    port: str = ""
    is_fatal: bool | None = None
    status: int = 0
    """These are the status bits of the errors that were last reported and are not masked."""
    reported: dict[tuple[str, str], Fault] = field(default_factory=dict)
    """This holds the incident's faults so far, keyed by address and severity."""


class PcieMessages:
    """This reads one host's PCIe messages, and learns from them which GPU is below which port."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._gpus: dict[str, str | None] = {}
        """This maps each GPU's address to its vendor, or to None once the GPU has been passed to a
        virtual machine or removed on purpose.
        """
        self._buses: dict[str, tuple[int, int]] = {}
        self._removed: dict[str, Prefix] = {}
        self._incident: _Incident | None = None

    def note_gpu(self, address: str, vendor: str) -> None:
        """Remember that the device at this address is a GPU."""
        remember(self._gpus, address, vendor)

    def read(self, message: str, prefix: Prefix) -> list[Fault]:
        """Return the faults that a message reports, one for each GPU that it concerns."""
        if not (sender := _DEVICE.match(message)):
            return self._frozen(None, message, prefix) if _FROZEN.match(message) else []
        driver, address, text = sender[1], pci(sender[2]), message[sender.end() :]
        if driver in _VENDORS:
            self.note_gpu(address, _VENDORS[driver])
        elif driver == "vfio-pci":  # The device belongs to a virtual machine now.
            remember(self._gpus, address, None)
        if bridge := _BRIDGE.match(text):
            remember(self._buses, address, (int(bridge[1], 16), int(bridge[2] or bridge[1], 16)))
        elif begins := _BEGINS.match(text):
            self._incident = _Incident(prefix, address, is_fatal=not begins[1])
        elif status := _STATUS.match(text):
            self._current_incident(prefix).status = int(status[1], 16) & ~int(status[2], 16)
        elif recovery := _RECOVERY.match(text):
            return self._recovery_ended(address, recovery[1] == "failed", text, prefix)
        elif slot := _SLOT.match(text):
            return self._slot_changed(address, slot[1], text, prefix)
        else:
            return self._device_error(driver, address, text, prefix)
        return []

    def _device_error(self, driver: str, address: str, text: str, prefix: Prefix) -> list[Fault]:
        """Return the fault in a device's own line, if the device is a GPU or an NvSwitch."""
        if error := _BUS_ERROR.match(text):
            incident = self._current_incident(prefix)
            incident.is_fatal = bool(incident.is_fatal) or not error[1]
            code = "non_fatal" if error[1] else "fatal"
        elif _CANNOT_RECOVER.match(text) or text.startswith("PCIe error recovery failed"):
            code = self._code_of_a_failed_recovery(prefix)
        elif _FROZEN.match(text):
            return self._frozen(address, text, prefix)
        elif _INACCESSIBLE.match(text) and (tags := self._tags(driver, address)):
            return [Fault("gpu_unavailable", "bus", tags, {"detail": text}, prefix=prefix)]
        else:
            return []
        tags = self._tags(driver, address)
        return self._report(code, tags, text, prefix) if tags else []

    def _tags(self, driver: str, address: str) -> dict[str, str] | None:
        """Return a device's tags, or None if it is neither a GPU nor an NvSwitch."""
        if driver == "nvidia-nvswitch":
            return {"entity": "nvswitch", "vendor": "nvidia", "pci": address}
        # A device that has no driver at the moment is logged under the name "pci".
        vendor = self._known_gpus().get(address) if driver == "pci" else _VENDORS.get(driver)
        return device_tags(vendor, address) if vendor else None

    def _known_gpus(self) -> dict[str, str]:
        gpus = {**self._machine.gpus(), **self._gpus}
        return {address: vendor for address, vendor in gpus.items() if vendor}

    def _gpus_below(self, port: str) -> list[dict[str, str]]:
        """Return the tags of each GPU that is connected through this port."""
        if not (buses := self._machine.buses_below(port) or self._buses.get(port)):
            return []
        return [
            device_tags(vendor, address)
            for address, vendor in self._known_gpus().items()
            if address.split(":")[0] == port.split(":")[0]
            if buses[0] <= int(address.split(":")[1], 16) <= buses[1]
        ]

    def _current_incident(self, prefix: Prefix) -> _Incident:
        """Return the incident that a line belongs to. Begin a new one if the last is too old."""
        if not (self._incident and self._incident.prefix.is_within(SAME_INCIDENT_SECONDS, prefix)):
            self._incident = _Incident(prefix)
        return self._incident

    def _code_of_a_failed_recovery(self, prefix: Prefix) -> str:
        """Return the `pcie_error` code for the present incident, now that recovery has failed."""
        incident = self._current_incident(prefix)
        if incident.is_fatal:
            return "fatal"
        # Recovery always fails for a device whose driver has no error handler, and NVIDIA's has
        # none. But an unsupported request loses no data, so the GPU goes on working.
        return "non_fatal" if incident.status == _UNSUPPORTED_REQUEST else "unrecovered"

    def _report(self, code: str, tags: dict[str, str], text: str, prefix: Prefix) -> list[Fault]:
        """Return a device's fault, unless this incident has already given one that is as severe."""
        reported, address = self._current_incident(prefix).reported, tags.get("pci", "")
        key = address, "warning" if code == "non_fatal" else "critical"
        if key in reported or (address, "critical") in reported:
            return []
        # The report of the error itself is replaced by that of the failed recovery.
        for earlier in (reported.get((address, "warning")), reported.get(("", "critical"))):
            if earlier and earlier.is_open and code != "non_fatal":
                earlier.is_withdrawn = True
        fault = reported[key] = Fault("pcie_error", code, tags, {"detail": text}, prefix=prefix)
        fault.is_open = code == "non_fatal" or not address
        return [fault]

    def _frozen(self, address: str | None, text: str, prefix: Prefix) -> list[Fault]:
        """Return the fatal errors for amdgpu's report of a frozen link, which may name no GPU."""
        incident = self._current_incident(prefix)
        incident.is_fatal = True
        gpus = [device_tags("amd", address)] if address else self._gpus_below(incident.port)
        if not gpus and not incident.reported:
            gpus = [{"entity": "node"}]
        return [fault for tags in gpus for fault in self._report("fatal", tags, text, prefix)]

    def _recovery_ended(self, port: str, failed: bool, text: str, prefix: Prefix) -> list[Fault]:
        """End the incident, and return the errors or the resets of the GPUs that it affected."""
        if failed:
            code, gpus = self._code_of_a_failed_recovery(prefix), self._gpus_below(port)
            faults = [fault for tags in gpus for fault in self._report(code, tags, text, prefix)]
        else:  # After a fatal error, the kernel and the driver have reset the GPU.
            faults = [
                Fault("gpu_reset", "succeeded", error.tags, {"detail": text}, prefix=prefix)
                for error in self._current_incident(prefix).reported.values()
                if error.code == "fatal" and not error.is_withdrawn
            ]
        self._incident = None
        return faults

    def _slot_changed(self, port: str, change: str, text: str, prefix: Prefix) -> list[Fault]:
        """Return a `link_down` fault for each GPU in a hot-plug slot that has lost its card."""
        if _SLOT_RELEASED.match(change):  # An operator or a hypervisor is removing the card.
            for tags in self._gpus_below(port):
                remember(self._gpus, tags["pci"], None)
        if change not in _SLOT_LOST:
            return []
        # "Card not present" follows "Link Down" at once.
        if (earlier := self._removed.get(port)) and earlier.is_within(5, prefix):
            return []
        remember(self._removed, port, prefix)
        return [
            Fault("pcie_error", "link_down", tags, {"detail": text}, prefix=prefix)
            for tags in self._gpus_below(port)
        ]
