"""Turns the lines of a log into faults.

Each line is split into its prefix (time, host and sender) and the kernel's message. The message
then goes to the readers for its host, which know NVIDIA's, AMD's and PCIe's reports. Each host has
its own readers, since a central syslog mixes many hosts, and a boot starts them afresh.

One report can take several lines, so a fault may be *open*: a later line can still add to it, or
withdraw it in favour of a better report. A fault closes once 200 more marked lines have been read,
or when the caller closes it to make its event.

A line that holds a fault's text but gives no fault is counted in one of two ways:

- It is *refused* if the kernel did not report it: a program wrote it, or it only quotes a fault.
- It is *unread* if it may be the kernel's report but cannot be parsed. A fault may have been
  missed then, so the caller must tell the user.
"""

import re
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

from gpustream.events import BOOT
from gpustream.faults.catalog import FaultInfo
from gpustream.faults.kernel_log import amd, firmware, journal, nic, prefix
from gpustream.faults.kernel_log.display_adapters import DisplayAdapters
from gpustream.faults.kernel_log.fault import ADDRESS, Fault, pci, remember
from gpustream.faults.kernel_log.lines import LONGEST_LINE
from gpustream.faults.kernel_log.nvidia import NvidiaMessages
from gpustream.faults.kernel_log.pcie import Machine, PcieMessages
from gpustream.wording import shorten

# Each marker costs a pass over the log, and a long one is found faster than a short one.
FAULT_MARKERS = (
    *(b"NVRM", b"SXid", b"nvidia", b"amdgpu", b"vfio-pci", b"pcieport", b"PCIe Bus Error"),
    *(b"can't recover", b"error status/mask", b"PCI bridge to", b"PCI error: detected"),
    *(b" preemption", b"[Hardware Error]: ", b"B blob data]", b"mlx5_core"),
)
"""Every line that says anything about a fault holds one of these."""
MARKERS = (*FAULT_MARKERS, b"Linux version ")
WHY_REFUSED = "a program wrote, or that only quote a fault, such as"
"""This completes "lines that ...", in a message that goes on to quote the first refused line."""

# Without --all, journalctl prints this in place of a message that has an unprintable character.
_HIDDEN = r"\[[\d.]+K?B blob data\]$"
_MESSAGE = re.compile(
    r"NVRM(?::| \w+:) |(?:nvidia-nvswitch\d+: )?SXid \(|amdgpu[ :]|\[drm:[\w.]+ \[amdgpu"
    r"|nvidia: probe of |nvidia-nvswitch: Version|kfd kfd: |\[drm\] (?:Initialized|PCI error)"
    rf"|Linux version \d|nvidia-modeset: ERROR|{firmware.SENDER}|{_HIDDEN}"
    rf"|{amd.WITHOUT_DRIVER_NAME}|(?<![\w-])[a-z][\w-]{{1,31}}+ {ADDRESS}(?::pcie\d+)?: ",
    re.ASCII,
)
# Some of the kernel's lines begin with a process's name. This much of the boot banner is too long
# for such a name, so a process cannot fake a boot.
_BANNER = re.compile(r"Linux version \d+\.\d+\S* \(\S+@\S+\)")
_NVIDIA_GPU = re.compile(
    rf"(?:NVRM: GPU at PCI:|\[drm\] Initialized nvidia-drm [\d. ]+ for )({ADDRESS})", re.ASCII
)
_FROM_THE_KERNEL = re.compile(r'"_TRANSPORT" ?: ?"kernel"')
_BOOT_MEANING = FaultInfo("the node has booted", "info", "info", "none")
_OPEN_FOR_LINES = 200
_MOST_HOSTS = 10_000
_MOST_HOSTS_SAVED = 100

Names = dict[str, dict[str, dict[str, str]]]


class _Host:
    """This passes one host's messages to each of the readers."""

    def __init__(self, machine: Machine) -> None:
        self.nvidia = NvidiaMessages()
        self._amd = amd.AmdMessages()
        self._firmware = firmware.FirmwareReports()
        self._pcie = PcieMessages(machine)
        self._display_adapters = None if machine.is_known else DisplayAdapters()
        self._awaiting_uuid: dict[str, list[Fault]] = {}
        """This maps an address to the faults of an NVIDIA GPU whose UUID is not yet known."""

    def read(self, message: str, before: prefix.Prefix) -> list[Fault]:
        """Return the faults that a message reports. `before` is the prefix of its line."""
        faults = self._pcie.read(message, before)
        if reported := self._firmware.read(message, before) or nic.read(message, before):
            faults.append(reported)
        if gpu := _NVIDIA_GPU.match(message):
            self._pcie.note_gpu(pci(gpu[1]), "nvidia")
        for fault in faults:
            if fault.tags.get("vendor") == "nvidia" and fault.code != "non_fatal":
                self.nvidia.failures.note_critical(fault.tags["pci"], "reboot_node", before)
        reader = self.nvidia if message.startswith(("NVRM", "SXid", "nvidia")) else self._amd
        if from_driver := reader.read(message, before):
            faults.append(from_driver)
        if self._display_adapters:
            self._display_adapters.read(message, from_driver)
        for fault in faults:
            if (fault.tags["entity"], fault.tags.get("vendor")) == ("gpu", "nvidia"):
                self._add_uuid(fault)
        return faults

    def _add_uuid(self, fault: Fault) -> None:
        """Add the GPU's UUID and serial number to a fault. The driver prints them only before an
        Xid.

        A GPU must have the same id in all its events, or one fault would page once under each id.
        So a PCIe error or a failed start stays open for the UUID. If the UUID comes too late for
        such a fault, it is not used for later ones either.
        """
        address = fault.tags["pci"]
        known = self.nvidia.gpus.get(address, {})
        earlier = self._awaiting_uuid.pop(address, [])
        if known:
            if not all(waiting.is_open for waiting in earlier):
                known.pop("id", None)
            fault.tags = fault.tags | known
            for waiting in earlier:
                if waiting.is_open:
                    waiting.tags = waiting.tags | known
        elif earlier or (fault.event != "xid" and fault.code != "non_fatal"):
            fault.is_open = True
            is_too_late = bool(earlier) and not earlier[0].is_open
            remember(
                self._awaiting_uuid, address, earlier[:1] if is_too_late else [*earlier, fault]
            )


class Parser:
    """This parses the marked lines of one log, in order.

    `user_lines` accepts lines that programs wrote to the kernel's log. `machines` returns what is
    known of a host besides its log, given the name that the log has for it.
    """

    def __init__(
        self,
        user_lines: bool = False,
        machines: Callable[[str], Machine] = lambda host: Machine(),
    ) -> None:
        self._user_lines = user_lines
        self._machines = machines
        self._hosts: dict[str, _Host] = {}
        self._host = ""
        self._lines = 0
        self._open: deque[tuple[int, Fault]] = deque()
        self.refused = 0
        """This counts the lines that hold a fault's text, but are not the kernel's report."""
        self.first_refused = ""
        self.unread = 0
        """This counts the lines that may be the kernel's report of a fault, but cannot be read."""
        self.last_unread = ""
        """This describes the last unreadable line, as a phrase that completes "FILE has ..."."""

    def read(self, line: bytes) -> list[Fault]:
        """Return the faults that a line reports. One line can concern several GPUs."""
        self._lines += 1
        while self._open and self._open[0][0] < self._lines - _OPEN_FOR_LINES:
            self._open.popleft()[1].is_open = False
        text = prefix.plain(line)
        if not journal.is_entry(text):
            faults = self._read_text(text)
        elif len(line) <= LONGEST_LINE or _FROM_THE_KERNEL.search(text):
            faults = self._read_json(text)
        else:  # The line has been cut short, and only programs write such long entries.
            return []
        self._open += ((self._lines, fault) for fault in faults if fault.is_open)
        return faults

    def names(self) -> Names:
        """Return the UUIDs and serial numbers by host and address, for `restore`. A log has each
        only once in a boot.
        """
        return {
            name: {address: dict(tags) for address, tags in host.nvidia.gpus.items()}
            for name, host in self._recent_hosts()
            if host.nvidia.gpus
        }

    def driver_state(self) -> dict[str, Any]:
        """Return each host's earlier faults that later lines depend on, for `restore`."""
        failures = ((name, host.nvidia.failures) for name, host in self._recent_hosts())
        return {
            name: {"suspect": driver.suspect, "awaits_reload": driver.awaits_reload}
            for name, driver in failures
            if driver.suspect or driver.awaits_reload
        }

    def restore(self, names: Names, driver_state: dict[str, Any]) -> None:
        """Continue from what `names` and `driver_state` returned in an earlier run."""
        for name, gpus in names.items():
            self._readers(name).nvidia.gpus.update(gpus)
        for name, saved in driver_state.items():
            failures = self._readers(name).nvidia.failures
            failures.awaits_reload = saved["awaits_reload"]
            if suspect := saved["suspect"]:
                failures.suspect = suspect[0], suspect[1]

    def begin_again(self) -> None:
        """Forget the lines so far, because another copy of the log follows."""
        self._hosts, self._host = {}, ""
        while self._open:
            self._open.pop()[1].is_open = False

    def _read_text(self, text: str) -> list[Fault]:
        """Return the faults of a line of plain text."""
        if not (marker := _MESSAGE.search(text)):
            return []
        before, message = prefix.split(text, marker.start())
        if not _MESSAGE.match(message) or (before.from_user and not self._user_lines):
            lead, rest = text[: marker.start()], text[marker.start() :]
            if not before.from_user and prefix.may_be_the_kernels(lead) and _is_fault(rest):
                self._note_unread(f"a fault after a prefix of unknown form: {shorten(text, 200)}")
            else:
                self._refuse(text, rest)
            return []
        # A line that is indented and has no prefix continues the one before it.
        if not text[0].isspace() or before != prefix.Prefix():
            self._host = before.file + (before.host or "")
        return self._read_message(message, before)

    def _read_json(self, text: str) -> list[Fault]:
        """Return the faults of a line of JSON."""
        if (entry := journal.decode(text)) is None:
            if _MESSAGE.search(text) or '"MESSAGE"' in text:
                self._note_unread("a line of damaged or unknown JSON that may hold a fault")
            return []
        if not (marker := _MESSAGE.search(entry.message)):
            return []
        is_trusted = entry.is_from_kmsg and (self._user_lines or not entry.prefix.from_user)
        if marker.start() or not is_trusted:
            self._refuse(entry.message, entry.message[marker.start() :])
            return []
        self._host = entry.prefix.host or ""
        return self._read_message(entry.message, entry.prefix)

    def _read_message(self, message: str, before: prefix.Prefix) -> list[Fault]:
        """Return the faults of a message that is known to be the kernel's. A boot counts as one."""
        if re.match(_HIDDEN, message):
            self._note_unread(
                "a kernel message that journalctl hid as blob data; run it with --all"
            )
        if not message.startswith("Linux version"):
            return self._readers(self._host).read(message, before)
        if before.uptime_us or not _BANNER.match(message):
            return []
        self._hosts.pop(self._host, None)
        return [Fault(BOOT, "", {"entity": "node"}, meaning=_BOOT_MEANING, prefix=before)]

    def _refuse(self, line: str, message: str) -> None:
        """Count a line that is not the kernel's own report, if it holds the text of a fault."""
        if "Xid (" in message or _is_fault(message):
            self.refused += 1
            self.first_refused = self.first_refused or shorten(line, 200)

    def _note_unread(self, what: str) -> None:
        self.unread += 1
        self.last_unread = what

    def _recent_hosts(self) -> list[tuple[str, _Host]]:
        return list(islice(reversed(self._hosts.items()), _MOST_HOSTS_SAVED))

    def _readers(self, name: str) -> _Host:
        """Return a host's readers. If there are too many hosts, forget the first that was seen."""
        if name not in self._hosts:
            if len(self._hosts) >= _MOST_HOSTS:
                del self._hosts[next(iter(self._hosts))]
            self._hosts[name] = _Host(self._machines(name))
        return self._hosts[name]


def _is_fault(message: str) -> bool:
    """Return whether a message would be a fault if the kernel had logged it by itself."""
    return bool(_Host(Machine()).read(message, prefix.Prefix()))
