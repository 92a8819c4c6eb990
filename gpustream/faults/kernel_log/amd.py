"""Reads the faults that amdgpu and amdkfd log. They have no codes, so each is known by its text.

Older kernels report a hang without naming the GPU. Such a fault is assigned to the GPU that the
driver resets next, or else to the only GPU that is hung already. Otherwise it stays a fault of the
node, because a guess could blame the wrong GPU.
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

_FLAGS = re.ASCII | re.DOTALL
# Up to Linux 5.6, amdkfd did not put its name before its messages.
WITHOUT_DRIVER_NAME = r"The cp might be in an unrec|cp queue preemption time|qcm fence wait loop"
_SENDER = re.compile(
    rf"(?:amdgpu ({ADDRESS}): +|kfd kfd: "
    rf"|(?=amdgpu: |\[drm:[\w.]+ \[amdgpu\]\]|{WITHOUT_DRIVER_NAME}))"
    r"(?:(?:amdgpu:|\[drm(?::[\w.]+(?: \[amdgpu\])?)?\]|\[powerplay\]|\*ERROR\*|\{\d+\}|ERROR:"
    r"|WARN:) *)*",
    _FLAGS,
)
_STARTED = re.compile(
    rf"(?:amdgpu \S+ )?\[drm\] Initialized amdgpu [\d. ]+ for ({ADDRESS})", _FLAGS
)
_PROBE_FAILED = re.compile(
    rf"probe (?:of ({ADDRESS})|with driver amdgpu) failed with error", _FLAGS
)
# The driver declines a GPU that it does not support with ENOTSUPP.
_DECLINED = "with error -524"
_RAS_COUNT = re.compile(
    r"(?:socket: \d+, die: \d+,? +)?(\d{1,18}) (new )?(correctable|uncorrectable|deferred) "
    r"hardware errors detected in (?!total)",
    _FLAGS,
)
_PROCESS = re.compile(
    r"(?:Process information: +process|(?:for|in) process|Process) (.*?) pid (\d{1,10}) thread ",
    _FLAGS,
)
# A healthy APU has no compute device if its IOMMU is off. It logs one of these lines first.
_NO_IOMMU = re.compile(r"Error initializing iommuv2|Failed to resume IOMMU", _FLAGS)
# These two patterns match lines that usually repeat the report before them.
_ALSO_FAILED = r"GPU Recovery Failed|GPU reset end with ret = -[1-9]"
_ALSO_NOT_PREEMPTED = r"(?:The cp might be [a-z ]+)?unsuccessful queues preemption"
_NOT_PREEMPTED = (
    r"qcm fence wait loop timeout|(?:XCC \d+: )?Queue preemption failed"
    r"|HIQ MQD's queue_doorbell_id0 is not 0|cp queue (?:pipe \d+ queue \d+ )?preemption"
)
_MES_HUNG = (
    r"MES(?:\([\d, ]+\))? (?:might be in unrecoverable|failed to respon|ring buffer is full)"
)
_SMU_SILENT = (
    r"SMU: (?:I'm not done with your previous command|No response)|No response from smu"
    r"|Msg issuing pre-check failed|message: .{1,80} is timeout \(no response\)"
    r"|failed send message: .{1,80} response 0xffffffc2"
    r"|Failed to send message 0x\w+, response 0x0\b"
)
# Each entry gives the start of a message, its event and its code. The first match counts.
_FAULT_PATTERNS = tuple(
    (re.compile(pattern, _FLAGS), event, code)
    for pattern, event, code in (
        (r"ring \S+ timeout, but soft recovered", "ring_timeout", "recovered"),
        (r"ring \S+ timeout", "ring_timeout", "hung"),
        (r"Ring \S+ reset succeeded", "ring_reset", "succeeded"),
        (r"Ring \S+ reset fail", "ring_reset", "failed"),
        (r"GPU reset begin!", "gpu_reset", "begun"),
        (r"GPU reset ?\(\d+\) succeeded", "gpu_reset", "succeeded"),
        (r"GPU reset ?\(\d+\) failed|" + _ALSO_FAILED, "gpu_reset", "failed"),
        (r"device lost from bus", "gpu_unavailable", "bus"),
        (r"device wedged, needs recovery", "gpu_unavailable", "driver"),
        (r"Fatal error during GPU init", "init_failed", "probe"),
        (r"amdgpu_device_ip_resume failed", "init_failed", "resume"),
        (r"device \w+:\w+ NOT added due to errors", "init_failed", "compute"),
        (r"\[\w+\] (?:(?:no-)?retry |VMC )?page fault \(src_id", "page_fault", "memory"),
        (r"GPU fault detected: \d+ 0x", "page_fault", "memory"),
        (r"uncorrectable hardware error ?\(ERREVENT_ATHUB", "ras", "uncorrectable"),
        (r"Poison is created", "ras", "poison_created"),
        (r"poison is consumed by|GPU reset for \S+ RAS poison consum", "ras", "poison_consumed"),
        (r"RAS records:\d+ exceeds 90%", "bad_pages", "near_limit"),
        (r"Saved bad pages \d+ reaches|RAS records:\d+ exceed thr", "bad_pages", "over_limit"),
        (f"{_NOT_PREEMPTED}|{_ALSO_NOT_PREEMPTED}", "compute_hang", "queues"),
        (_MES_HUNG, "compute_hang", "scheduler"),
        (_SMU_SILENT, "smu_hang", "no_response"),
        (r"SMU is in hanged state|SMU: response:0xFFFFFFFF", "smu_hang", "dead"),
        (r"GPU thermal throttling temperature reached|GPU is throttled", "throttle", "thermal"),
        (r"GPU over temperature range|GPU HW Critical Temperature Fault", "overheat", "shutdown"),
    )
)
_HANGS = ("ring_timeout", "ring_reset", "compute_hang", "smu_hang", "gpu_reset")
_NO_DEVICE = ""


class AmdMessages:
    """This reads one host's AMD messages, and remembers the faults that later lines may add to."""

    def __init__(self) -> None:
        self._without_process: dict[str, Fault] = {}
        self._without_device: list[Fault] = []
        self._hung: dict[str, Fault] = {}
        """This maps a GPU's address to its last hang, until a reset of the GPU succeeds."""
        self._resets: dict[str, Fault] = {}
        """This maps a GPU's address to the last report about a reset of it."""
        self._last_begun: Fault | None = None
        self._unstarted: dict[str, Fault] = {}
        """This maps a GPU's address to its last failure to initialise."""
        self._fence_timeouts: dict[str, Prefix] = {}
        self._has_no_iommu = False

    def read(self, message: str, prefix: Prefix) -> Fault | None:
        """Return the fault that a message reports, or None. The message may add to an earlier
        fault.
        """
        if started := _STARTED.match(message):
            return self._started(pci(started[1]), prefix)
        if not (sender := _SENDER.match(message)):
            return None
        text = message[sender.end() :]
        address = pci(sender[1]) if sender[1] else _NO_DEVICE
        tags = device_tags("amd", address)
        if ras := _RAS_COUNT.match(text):
            if not int(ras[1]):
                return None
            count = int(ras[1]) if ras[2] else 1  # Without "new", the number is a running total.
            return Fault("ras", ras[3], tags, {"count": count, "detail": text}, prefix=prefix)
        if probe := _PROBE_FAILED.match(text):
            return self._probe_failed(pci(probe[1]) if probe[1] else address, text, prefix)
        if not (found := next((entry for entry in _FAULT_PATTERNS if entry[0].match(text)), None)):
            self._has_no_iommu |= bool(_NO_IOMMU.match(text))
            self._add_process(_PROCESS.match(text), address)
            return None
        fault = Fault(found[1], found[2], tags, {"detail": text}, prefix=prefix)
        if self._should_ignore(fault, address, text):
            return None
        if fault.event in _HANGS:
            self._note_hang(fault, address)
        elif fault.event == "init_failed" and address:
            self._note_init_failure(fault, address)
        if fault.event in ("page_fault", "ring_timeout"):
            fault.is_open = True
            remember(self._without_process, address, fault)
            self._add_process(_PROCESS.search(text), address)
        return fault

    def _should_ignore(self, fault: Fault, address: str, text: str) -> bool:
        """Return whether a line only repeats an earlier report, or is one that a healthy APU
        prints.
        """
        if re.match(_ALSO_FAILED, text):
            last = self._resets.get(address or next(reversed(self._resets), _NO_DEVICE))
            return last is not None and last.code == "failed"
        if text.startswith("qcm fence"):
            remember(self._fence_timeouts, address, fault.prefix)
        elif re.match(_ALSO_NOT_PREEMPTED, text):
            timeout = self._fence_timeouts.pop(address, None)
            return timeout is not None and timeout.is_within(2, fault.prefix)
        elif fault.code == "compute":
            had_no_iommu, self._has_no_iommu = self._has_no_iommu, False
            return had_no_iommu
        return False

    def _note_hang(self, fault: Fault, address: str) -> None:
        """Track a hang or a reset, and correct the fault in place.

        A hang whose line names no GPU gets the tags of the GPU that the lines around it name. An
        SMU that does not answer during a reset is expected, so that fault is made milder.
        """
        if fault.code == "recovered":
            return
        if not address:
            hung = [at for at, last in self._hung.items() if _is_same_incident(last, fault)]
            if len(hung) == 1:
                fault.tags = device_tags("amd", hung[0])
            fault.is_open = True
            self._without_device = [*(hang for hang in self._without_device if hang.is_open), fault]
        elif fault.code == "begun":
            for earlier in self._without_device:
                if earlier.is_open and _is_same_incident(earlier, fault):
                    earlier.tags = fault.tags
            self._without_device = []
        reset = self._resets.get(address)
        is_resetting = reset and reset.code == "begun" and _is_same_incident(reset, fault)
        if fault.event == "gpu_reset":
            self._note_hive_reset(fault, address, has_begun_here=bool(is_resetting))
            remember(self._resets, address, fault)
        elif fault.code == "no_response" and is_resetting:
            # The reset's own result will say whether anything needs doing.
            usual = fault_info(fault.event, fault.code)
            fault.meaning = usual._replace(severity="info", action="none")
        if fault.code == "succeeded":
            self._hung.pop(address, None)
        elif address:
            remember(self._hung, address, fault)

    def _note_hive_reset(self, fault: Fault, address: str, has_begun_here: bool) -> None:
        """Lower a reset's severity to `info` if the GPU was only reset along with a faulty one.

        GPUs that are linked by XGMI form a hive, and are reset together. Only the faulty GPU logs
        that a reset begins, but all of them log its success.
        """
        if fault.code == "begun":
            self._last_begun = fault
        elif fault.code == "succeeded" and not has_begun_here and address not in self._hung:
            cause = self._last_begun
            if cause and cause.tags != fault.tags and _is_same_incident(cause, fault):
                summary = "the driver has reset the GPU along with another of its XGMI hive"
                usual = fault_info(fault.event, fault.code)
                fault.meaning = usual._replace(summary=summary, severity="info")

    def _add_process(self, process: re.Match[str] | None, address: str) -> None:
        """Add a process's name and pid to the page fault or timeout that is waiting for them."""
        if process is None:
            return
        waiting = self._without_process
        fault = waiting.pop(address, None)
        if fault is None and waiting and not address:
            fault = waiting.popitem()[1]
        if fault and fault.is_open and int(process[2]):
            fault.values.update(pid=int(process[2]), process=process[1])

    def _note_init_failure(self, fault: Fault, address: str) -> None:
        """Remember that a GPU failed to initialise, so that a later start can resolve it."""
        # The fault stays open because the kernel's next line adds the error's number.
        fault.is_open = fault.code == "probe"
        remember(self._unstarted, address, fault)

    def _probe_failed(self, address: str, text: str, prefix: Prefix) -> Fault | None:
        """Return the fault for a failed probe, unless it is reported already or is harmless."""
        fault = Fault("init_failed", "probe", device_tags("amd", address), {"detail": text})
        fault.prefix = prefix
        earlier = self._unstarted.get(address)
        remember(self._unstarted, address, fault)
        if earlier and str(earlier.values["detail"]).startswith("Fatal error"):
            if earlier.is_open:
                earlier.values["detail"] = f"{earlier.values['detail']}; {text}"
            return None
        if text.endswith(_DECLINED):
            del self._unstarted[address]
            return None
        return fault

    def _started(self, address: str, prefix: Prefix) -> Fault | None:
        """Return a `started` event if this GPU failed to initialise earlier."""
        if (failure := self._unstarted.pop(address, None)) is None:
            return None
        if failure.is_open and str(failure.values["detail"]).endswith("GPU init"):
            failure.is_withdrawn = True  # The driver has retried by itself, as it does in a VM.
            return None
        return Fault("started", "gpu", device_tags("amd", address), prefix=prefix)


def _is_same_incident(first: Fault, second: Fault) -> bool:
    """Return whether two faults were logged close enough in time to have one cause."""
    return first.prefix.is_within(SAME_INCIDENT_SECONDS, second.prefix)
