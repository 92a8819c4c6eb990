"""The messages of NVIDIA's drivers: Xids, GPUs that fall off the bus, and NvSwitches' SXids."""

import re

from gpustream.formats.kernel_log.fault import ADDRESS, Fault, pci
from gpustream.formats.kernel_log.prefix import Prefix
from gpustream.health.meanings import Meaning, as_stated, meaning
from gpustream.records import Action, Severity, Value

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
_SERIAL = re.compile(r"NVRM: GPU Board Serial Number: (?!0+$)(\w{1,64})$", _FLAGS)
_OFF_THE_BUS = re.compile(
    rf"NVRM: GPU (?:at )?(?:PCI:)?({ADDRESS})(?:: GPU)? has fallen off the bus", _FLAGS
)
_PROBE = re.compile(rf"NVRM: The NVIDIA GPU ({ADDRESS})", _FLAGS)
_PROBE_GOES_ON = re.compile(r"NVRM: \(PCI ID", _FLAGS)
_PROBE_ENDS = "fallen off the bus"
_LINK = re.compile(r"\b[Ll]ink (\d{1,3})\b", _FLAGS)
# Each of these two is longer than a process's name can be, and ends the line.
_NVLINK5 = re.compile(
    r"\b(Fatal|Nonfatal) +XC\d +i\d+ +Link +(-?\d{1,3})(?: +\([0-9a-fA-Fx ]*\)?)?$", _FLAGS
)
_RECOVERY = re.compile(r"changed from 0x\w+ \([^()]*\) to 0x([0-9a-f]+) \(([^()]{1,60})\)$", _FLAGS)
_RECOVERIES: dict[int, tuple[Severity, Action]] = {
    0: ("info", "none"),
    1: ("critical", "reset_gpu"),
    2: ("critical", "reboot_node"),
    4: ("critical", "reset_gpu"),
}
# A name may hold commas too. The driver's own text begins with a capital, or with "channel".
_NAME = re.compile(r"(.{0,15}?), (?=[A-Z]|channel )|(.*?)(?:, |$)", _FLAGS)
_MOST_GPUS = 4096


class NvidiaMessages:
    """Those of one host. Several take more than one line, so it remembers."""

    def __init__(self) -> None:
        self.gpus: dict[str, dict[str, str]] = {}
        """By address: the `id` and `serial` that the driver prints before a GPU's first Xid."""
        self._introduced: str | None = None
        self._probed: tuple[str, Prefix] | None = None
        self._off_the_bus: set[str] = set()

    def read(self, message: str, prefix: Prefix) -> Fault | None:
        introduced, self._introduced = self._introduced, None
        probed, self._probed = self._probed, None
        if match := _XID.match(message):
            return self._xid(match, prefix)
        if match := _SXID.match(message):
            return _sxid(match, prefix)
        if match := _OFF_THE_BUS.match(message):
            if (address := pci(match[1])) not in self._off_the_bus:
                return self._fallen(address, prefix)
            self._off_the_bus.remove(address)  # this line follows its Xid 79
        elif match := _UUID.match(message):
            if len(self.gpus) >= _MOST_GPUS:
                del self.gpus[next(iter(self.gpus))]
            self._introduced = pci(match[1])
            self.gpus[self._introduced] = {"id": match[2]}
            self._off_the_bus.discard(self._introduced)
        elif introduced and (match := _SERIAL.match(message)):
            self.gpus[introduced]["serial"] = match[1]
        elif match := _PROBE.match(message):
            if _PROBE_ENDS in message:
                return self._fallen(pci(match[1]), prefix)
            self._probed = pci(match[1]), prefix
        elif probed and _PROBE_GOES_ON.match(message):
            self._probed = probed
        elif probed and message.startswith(f"NVRM: {_PROBE_ENDS}"):
            return self._fallen(*probed)
        return None

    def _tags(self, address: str) -> dict[str, str]:
        return {"entity": "gpu", "vendor": "nvidia", "pci": address} | self.gpus.get(address, {})

    def _fallen(self, address: str, prefix: Prefix) -> Fault:
        values: dict[str, Value] = {"detail": "GPU has fallen off the bus."}
        return Fault("xid", "79", self._tags(address), values, prefix=prefix)

    def _xid(self, match: re.Match[str], prefix: Prefix) -> Fault:
        address, gpu_instance, compute_instance, number, pid, has_name, text = match.groups()
        address, code = pci(address), str(int(number))
        fault = Fault("xid", code, self._tags(address), prefix=prefix)
        values = fault.values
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
        if code == "79" and len(self._off_the_bus) < _MOST_GPUS:
            self._off_the_bus.add(address)
        elif 144 <= int(code) <= 150 and (link := _NVLINK5.search(text)):
            fault.meaning = as_stated(meaning("xid", code), link[1])
            if int(link[2]) >= 0:
                values["link"] = int(link[2])
        elif code == "154" and (recovery := _RECOVERY.search(text)):
            severity, action = _RECOVERIES.get(int(recovery[1], 16), ("warning", "none"))
            summary = f"the driver's recovery action is now {recovery[2]}"
            fault.meaning = Meaning(summary, "driver", severity, action)
        return fault


def _sxid(match: re.Match[str], prefix: Prefix) -> Fault | None:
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
        fault.meaning = as_stated(meaning("sxid", fault.code), "Fatal")
    return fault
