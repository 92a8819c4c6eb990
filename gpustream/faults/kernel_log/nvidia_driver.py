"""Reads the failures that NVIDIA's driver logs without an Xid.

A GPU that fails to initialise is named by its address. The driver's other errors name no device.
They usually follow a critical Xid, and then they belong to that Xid's GPU. With no such Xid they
are faults of the node.
"""

import re

from gpustream.faults.catalog import fault_info
from gpustream.faults.kernel_log.fault import (
    ADDRESS,
    SAME_INCIDENT_SECONDS,
    Fault,
    device_tags,
    pci,
    remember,
)
from gpustream.faults.kernel_log.prefix import Prefix
from gpustream.records import Action

_FLAGS = re.ASCII | re.DOTALL
# Drivers before 430 do not name the GPU here.
_ADAPTER = re.compile(
    rf"NVRM: (?:GPU ({ADDRESS}): )?(?:(RmInitAdapter failed!)|(rm_init_adapter(?:\(\d+\))? failed)"
    r"|No interrupts of any type are available|request_irq\(\) failed)",
    _FLAGS,
)
_NO_POWER = re.compile(rf"NVRM: GPU ({ADDRESS}): GPU does not have the necessary power", _FLAGS)
_PROBE_FAILED = re.compile(
    rf"nvidia(?:: probe of ({ADDRESS})| ({ADDRESS}): probe with driver nvidia) failed with error",
    _FLAGS,
)
# The probe also fails after each of these lines, but is then no new fault. The first line begins
# the report of a GPU that has fallen off the bus, which is an event of its own. The others are
# about GPUs that the driver deliberately leaves alone.
_PROBE_EXPLAINED = re.compile(
    r"NVRM: (?:The NVIDIA v?GPU|ignoring the legacy GPU|(?:Ignoring|Aborting) probe for VF) "
    rf"({ADDRESS})",
    _FLAGS,
)
# A fault needs both of the next two lines. nouveau alone may only drive a display, and no probed
# device may mean that vfio is meant to have every GPU.
_TAKEN_BY_NOUVEAU = re.compile(rf"NVRM: GPU {ADDRESS} is already bound to nouveau", _FLAGS)
_NOTHING_PROBED = ("NVRM: No NVIDIA devices probed", "NVRM: No NVIDIA graphics adapter probed")
_MISMATCH = re.compile(
    r"NVRM: API mismatch: (?:the client '(.{0,100}?)' \(pid (\d{1,10})\))?", _FLAGS
)
_MISMATCH_GOES_ON = re.compile(r"NVRM: (?:this kernel module has|has the version|the version) ")
_LINE_BREAK = re.compile(r"(?:#012|\n|\\n) *(?:NVRM: )?")
# The first open drivers put no colon after NVRM. The newest add their own number for the GPU, which
# is not NVML's index and so is not used.
_FUNCTION = r"(?:NVRM:? (?:GPU\d+ )?\w+|nvidia-modeset): "
_ERRORS = tuple(
    (re.compile(_FUNCTION + pattern, _FLAGS), code)
    for pattern, code in (
        (r"Failed to update Rx Detect Link mask", "nvlink_discovery"),
        (r"Getting peer\d+(?:'s)? postRxDetLinkMask failed", "nvlink_discovery"),
        (r"[^\[]*\[NV_ERR_RESET_REQUIRED\]", "reset_required"),
        (r"(?:Assertion failed: )?(?:GPU|Gpu) marked for reset", "reset_required"),
        (r"[^\[]*\[NV_ERR_GPU_IS_LOST\]", "gpu_lost"),
        (r"rpcSendMessage failed with status 0x0000000f", "gpu_lost"),
        (r"uvm encountered global fatal error", "uvm_fatal"),
    )
)
_NO_DEVICE = ""


class DriverFailures:
    """This reads one host's failures, and remembers the faults that explain later lines."""

    def __init__(self) -> None:
        self.suspect: tuple[str, Action] | None = None
        """This is the address of the last GPU with a critical fault, and that fault's action."""
        self.awaits_reload = False
        """This is true after a fault that loading the driver again would resolve."""
        self._suspect_seen: Prefix | None = None
        self._critical: dict[str, tuple[Action, Prefix]] = {}
        self._init_actions: dict[str, Action] = {}
        self._reported: dict[str, bool] = {}
        """For these GPUs, the next `rm_init_adapter failed` only repeats the line before it."""
        self._unpowered: dict[str, bool] = {}
        self._explained: dict[str, bool] = {}
        self._has_explained_a_failure = self._has_seen_nouveau = False
        self._mismatch: Fault | None = None
        self._errors: list[Fault] = []
        self._mask_failed: Prefix | None = None

    def read(self, message: str, prefix: Prefix) -> Fault | None:
        """Return the fault that a message reports, or None."""
        fault = self._read(message, prefix)
        if fault and fault.event != "started":
            fault.values.setdefault("detail", message.removeprefix("NVRM: "))
            self.awaits_reload |= fault.tags["entity"] == "node"
        return fault

    def note_critical(self, address: str, action: Action, prefix: Prefix) -> None:
        """Note a GPU's critical fault, which explains the driver's errors around that time."""
        self.suspect, self._suspect_seen = (address, action), prefix
        remember(self._critical, address, (action, prefix))
        for error in self._errors:
            is_near = error.prefix.is_within(SAME_INCIDENT_SECONDS, prefix)
            if error.is_open and is_near and _also_fixes(action, error.code):
                error.is_withdrawn = True
        self._errors = [error for error in self._errors if error.is_open and not error.is_withdrawn]

    def note_recovery(self, address: str) -> None:
        """Stop blaming a GPU for the driver's errors, since it needs no recovery any more."""
        if self.suspect and self.suspect[0] == address:
            self.suspect = None

    def _read(self, message: str, prefix: Prefix) -> Fault | None:
        if match := _ADAPTER.match(message):
            return self._adapter_failed(match, prefix)
        if match := _PROBE_FAILED.match(message):
            return self._probe_failed(pci(match[1] or match[2]), prefix)
        if match := _MISMATCH.match(message):
            return self._mismatched(match, prefix)
        if message.startswith("nvidia-nvswitch: Version mismatch"):
            return Fault("driver_mismatch", "fabric_manager", {"entity": "node"}, prefix=prefix)
        if code := next((code for pattern, code in _ERRORS if pattern.match(message)), None):
            return self._error(code, message, prefix)
        if message.startswith("NVRM: None of the NVIDIA devices were initialized"):
            has_failed, self._has_explained_a_failure = self._has_explained_a_failure, False
            if has_failed and not self.suspect:
                return Fault("init_failed", "unsupported", {"entity": "node"}, prefix=prefix)
        elif _TAKEN_BY_NOUVEAU.match(message):
            self._has_seen_nouveau = True
        elif message.startswith(_NOTHING_PROBED) and self._has_seen_nouveau:
            self._has_seen_nouveau = False
            return Fault("init_failed", "nouveau", {"entity": "node"}, prefix=prefix)
        elif message.startswith("NVRM: loading NVIDIA"):
            return self._loaded(prefix)
        elif match := _NO_POWER.match(message):
            remember(self._unpowered, pci(match[1]), True)
        elif match := _PROBE_EXPLAINED.match(message):
            remember(self._explained, pci(match[1]), True)
        elif self._mismatch and self._mismatch.is_open and _MISMATCH_GOES_ON.match(message):
            values = self._mismatch.values
            values["detail"] = _versions(f"{values['detail']}\n{message}")
        return None

    def _adapter_failed(self, match: re.Match[str], prefix: Prefix) -> Fault | None:
        """Return the fault of a GPU that failed to initialise, unless the line is a repeat."""
        address = pci(match[1]) if match[1] else _NO_DEVICE
        if match[3] and self._reported.pop(address, False):
            return None
        if match[2]:
            remember(self._reported, address, True)
        code = "power" if self._unpowered.pop(address, False) else "adapter"
        detail = match.string[match.end(1) + 2 :] if address else match.string[len("NVRM: ") :]
        fault = Fault("init_failed", code, device_tags("nvidia", address), {"detail": detail})
        fault.prefix = prefix
        # A failure that an Xid has just explained takes NVIDIA's advice for that Xid.
        xid = self._critical.get(address)
        if xid and xid[1].is_within(SAME_INCIDENT_SECONDS, prefix):
            remember(self._init_actions, address, xid[0])
        usual = fault_info(fault.event, code)
        if code == "adapter" and address in self._init_actions:
            fault.meaning = usual._replace(action=self._init_actions[address])
        if address:
            self.note_critical(address, (fault.meaning or usual).action, prefix)
        return fault

    def _probe_failed(self, address: str, prefix: Prefix) -> Fault | None:
        """Return the fault for a failed probe, unless an earlier line has explained the failure."""
        if self._explained.pop(address, False):
            self._has_explained_a_failure = True
            return None
        self._has_explained_a_failure = False
        return Fault("init_failed", "probe", device_tags("nvidia", address), prefix=prefix)

    def _mismatched(self, match: re.Match[str], prefix: Prefix) -> Fault:
        """Return the fault for an API mismatch. It stays open if more of its text is to come."""
        fault = Fault("driver_mismatch", "library", {"entity": "node"}, prefix=prefix)
        fault.values["detail"] = _versions(match.string.removeprefix("NVRM: "))
        if match[2]:
            fault.values.update(pid=int(match[2]), process=match[1])
        # The message ends with advice that begins "Please".
        fault.is_open = "Please" not in match.string
        self._mismatch = fault
        return fault

    def _error(self, code: str, message: str, prefix: Prefix) -> Fault | None:
        """Return the fault for an error that names no device, unless another fault covers it."""
        if "Rx Detect" in message:
            self._mask_failed = prefix
        elif code == "nvlink_discovery":
            mask_failed, self._mask_failed = self._mask_failed, None
            if mask_failed and mask_failed.is_within(2, prefix):
                return None  # This is the failed function's caller, which reports the same failure.
        fault = Fault("driver_error", code, {"entity": "node"}, prefix=prefix)
        if not (self.suspect and _also_fixes(self.suspect[1], code)):
            fault.is_open = True
            self._errors = [*(error for error in self._errors if error.is_open), fault]
            return fault
        if self._suspect_seen and self._suspect_seen.is_within(SAME_INCIDENT_SECONDS, prefix):
            return None
        # On the suspect GPU, this event is suppressed while that GPU's own alert is firing.
        address, action = self.suspect
        usual = fault_info(fault.event, code)
        summary = f"{usual.summary}; the line names no GPU, and this one had the last fault"
        fault.tags = device_tags("nvidia", address)
        fault.meaning = usual._replace(summary=summary, action=action)
        return fault

    def _loaded(self, prefix: Prefix) -> Fault | None:
        """Forget the old driver's faults, and return `started` if the reload resolves one."""
        was_awaited, self.awaits_reload = self.awaits_reload, False
        self.suspect, self._critical, self._init_actions = None, {}, {}
        self._has_explained_a_failure = False
        if not was_awaited:
            return None
        return Fault("started", "driver", {"entity": "node"}, prefix=prefix)


def _also_fixes(action: Action, code: str) -> bool:
    """Return whether the action for a GPU's own fault would also fix the driver error `code`."""
    return action != "reset_gpu" or code not in ("uvm_fatal", "gpu_lost")


def _versions(message: str) -> str:
    """Return the message about a mismatch on one line, without the advice that ends it."""
    return _LINE_BREAK.sub(" ", message).partition("  Please")[0].partition(" Please")[0]
