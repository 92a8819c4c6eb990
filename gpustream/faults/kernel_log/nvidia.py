"""Reads the Xids and SXids that NVIDIA's drivers log, and reports of GPUs that fall off the bus."""

import re

from gpustream.faults.catalog import FaultInfo, apply_fatal_flag, fault_info
from gpustream.faults.kernel_log.fault import ADDRESS, Fault, device_tags, pci, remember
from gpustream.faults.kernel_log.nvidia_driver import DriverFailures
from gpustream.faults.kernel_log.prefix import Prefix
from gpustream.faults.recovery import recovery_meaning
from gpustream.records import Value

_FLAGS = re.ASCII | re.DOTALL
_XID = re.compile(
    rf"NVRM: Xid \((?:PCI:)?({ADDRESS})(?: GPU-I:(\d{{1,5}}))?(?: GPU-CI:(\d{{1,5}}))?\): "
    r"(\d{1,6})(?:, *| +)(?:pid=(?:(\d{1,10})|'?<unknown>'?)(?:, |$)(name=)?)?(.*)",
    _FLAGS,
)
_SXID = re.compile(
    rf"(?:nvidia-nvswitch(\d{{1,4}}): )?SXid \(PCI:({ADDRESS})\): (\d{{1,6}}), *(.*)", _FLAGS
)
_SXID_FOLLOW_UP = re.compile(r"Severity \d|Data \{", _FLAGS)
_UUID = re.compile(rf"NVRM: GPU at (?:PCI:)?({ADDRESS}): (GPU-[0-9a-fA-F-]{{36}})$", _FLAGS)
_SERIAL = re.compile(r"NVRM: GPU Board Serial Number:(?: (?!0+$)(\w{1,64})$)?", _FLAGS)
_OFF_THE_BUS = re.compile(
    rf"NVRM: GPU (?:at )?(?:PCI:)?({ADDRESS})(?:: GPU)? has fallen off the bus", _FLAGS
)
_PROBE = re.compile(rf"NVRM: The NVIDIA GPU ({ADDRESS})", _FLAGS)
_PROBE_ENDS = "fallen off the bus"
_LINK = re.compile(r"\b[Ll]ink (\d{1,3})\b", _FLAGS)
# These two texts end the line and are too long for a process's name, so a process cannot fake them.
_NVLINK5 = re.compile(
    r"\b(Fatal|Nonfatal) +XC\d +i\d+ +Link +(-?\d{1,3})(?: +\([0-9a-fA-Fx ]*\)?)?$", _FLAGS
)
_RECOVERY = re.compile(r"changed from 0x\w+ \([^()]*\) to 0x([0-9a-f]+) \(([^()]{1,60})\)$", _FLAGS)
_CAUSE = re.compile(r"caused by previous Xid (\d{1,6})$", _FLAGS)
# A process's name may hold commas. The driver's text after it begins with a capital, or with
# "channel".
_NAME = re.compile(r"(.{0,15}?), (?=[A-Z]|channel )|(.*?)(?:, |$)", _FLAGS)
# The lines of one report are written within moments of each other.
_ONE_REPORT_SECONDS = 5


class NvidiaMessages:
    """This reads one host's NVIDIA messages. One report can take several scattered lines."""

    def __init__(self) -> None:
        self.gpus: dict[str, dict[str, str]] = {}
        """This maps a GPU's address to the `id` and `serial` that precede its first Xid."""
        self.failures = DriverFailures()
        self._awaiting_serial: dict[str, Prefix] = {}
        """These are the GPUs whose UUID has been printed, and whose serial number may come next."""
        self._probed: tuple[str, Prefix] | None = None
        """This is the GPU of an unfinished report that may go on to say it fell off the bus."""
        self._off_the_bus: dict[str, bool] = {}
        """These GPUs have logged Xid 79, so their next "fallen off the bus" is a repeat."""
        self._xids: dict[str, bool] = {}
        """This holds the Xids that have been seen, each as its GPU's address and its code."""

    def read(self, message: str, prefix: Prefix) -> Fault | None:
        """Return the fault that a message reports, or None."""
        fault = self._read(message, prefix)
        if fault and fault.event == "xid":
            address, stated = fault.tags["pci"], fault.meaning or fault_info("xid", fault.code)
            if stated.severity == "critical":
                self.failures.note_critical(address, stated.action, prefix)
            elif fault.code == "154" and stated.severity == "info":
                self.failures.note_recovery(address)
        return fault

    def _read(self, message: str, prefix: Prefix) -> Fault | None:
        if match := _XID.match(message):
            return self._xid(match, prefix)
        if match := _SXID.match(message):
            return _sxid(match, prefix)
        if match := _OFF_THE_BUS.match(message):
            follows_its_xid = self._off_the_bus.pop(pci(match[1]), False)
            return None if follows_its_xid else self._fallen_off_the_bus(pci(match[1]), prefix)
        failure = self.failures.read(message, prefix)
        if match := _UUID.match(message):
            address = pci(match[1])
            remember(self.gpus, address, {"id": match[2]})
            remember(self._awaiting_serial, address, prefix)
            self._off_the_bus.pop(address, None)
        elif match := _SERIAL.match(message):
            self._note_serial(match[1], prefix)
        elif match := _PROBE.match(message):
            if _PROBE_ENDS in message:
                return self._fallen_off_the_bus(pci(match[1]), prefix)
            self._probed = pci(match[1]), prefix
        elif self._probed and message.startswith(f"NVRM: {_PROBE_ENDS}"):
            probed, self._probed = self._probed, None
            return self._fallen_off_the_bus(*probed)
        return failure

    def _note_serial(self, serial: str | None, prefix: Prefix) -> None:
        """Give a serial number to the GPU whose UUID was just printed.

        The serial number's line names no GPU. If two GPUs are waiting for one, neither gets it,
        because a wrong guess could have a good GPU replaced.
        """
        waiting = [
            address
            for address, printed in self._awaiting_serial.items()
            if printed.is_within(_ONE_REPORT_SECONDS, prefix)
        ]
        self._awaiting_serial = {}
        if serial and len(waiting) == 1 and waiting[0] in self.gpus:
            self.gpus[waiting[0]]["serial"] = serial

    def _fallen_off_the_bus(self, address: str, prefix: Prefix) -> Fault:
        """Return an Xid 79 for a GPU that has fallen off the bus without logging that Xid."""
        values: dict[str, Value] = {"detail": "GPU has fallen off the bus."}
        return Fault("xid", "79", device_tags("nvidia", address), values, prefix=prefix)

    def _xid(self, match: re.Match[str], prefix: Prefix) -> Fault:
        """Return the fault of an Xid line, with its process, MIG instance and link."""
        address, gpu_instance, compute_instance, number, pid, has_name, text = match.groups()
        address, code = pci(address), str(int(number))
        fault = Fault("xid", code, device_tags("nvidia", address), prefix=prefix)
        values = fault.values
        self._awaiting_serial.pop(address, None)
        remember(self._xids, f"{address} {code}", True)
        if pid and int(pid):
            values["pid"] = int(pid)
        if has_name and (name := _NAME.match(text)):
            text, process = text[name.end() :], name[1] or name[2]
            if process and process != "<unknown>":
                values["process"] = process
        if gpu_instance:
            values["gpu_instance"] = int(gpu_instance)
        if compute_instance:
            values["compute_instance"] = int(compute_instance)
        if text:
            values["detail"] = text
        if code == "79":
            remember(self._off_the_bus, address, True)
        elif code == "45" and (cause := _CAUSE.search(text)):
            cause_code = str(int(cause[1]))
            fault.meaning = _meaning_of_xid_45(cause_code, f"{address} {cause_code}" in self._xids)
        elif 144 <= int(code) <= 150 and (link := _NVLINK5.search(text)):
            fault.meaning = apply_fatal_flag(fault_info("xid", code), link[1])
            if int(link[2]) >= 0:
                values["link"] = int(link[2])
        elif code == "154" and (recovery := _RECOVERY.search(text)):
            asked = recovery_meaning(int(recovery[1], 16))
            summary = f"the driver's recovery action is now {recovery[2]}"
            fault.meaning = FaultInfo(summary, "driver", asked.severity, asked.action)
        return fault


def _meaning_of_xid_45(code: str, is_in_the_log: bool) -> FaultInfo:
    """Return the meaning of an Xid 45 that was caused by the Xid `code`.

    It takes the severity and action of its cause only if the cause's own line is not in the log.
    """
    cause = fault_info("xid", code)
    summary = f"channel torn down, caused by Xid {code} ({cause.summary})"
    if is_in_the_log or cause.cause in ("app", "info"):
        return fault_info("xid", "45")._replace(summary=summary)
    action = "restart_app" if cause.action == "none" else cause.action
    return cause._replace(summary=summary, action=action)


def _sxid(match: re.Match[str], prefix: Prefix) -> Fault | None:
    """Return the fault of an SXid line, or None if the line only continues an earlier one."""
    index, address, number, text = match.groups()
    if _SXID_FOLLOW_UP.match(text):
        return None
    tags = {"entity": "nvswitch", "vendor": "nvidia", "pci": pci(address)}
    if index:
        tags["index"] = index
    fault = Fault("sxid", str(int(number)), tags, {"detail": text}, prefix=prefix)
    if link := _LINK.search(text):
        fault.values["link"] = int(link[1])
    if text.startswith("Fatal,"):
        fault.meaning = apply_fatal_flag(fault_info("sxid", fault.code), "Fatal")
    return fault
