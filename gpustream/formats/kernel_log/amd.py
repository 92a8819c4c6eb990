"""The messages of amdgpu. They have no codes, so each is known by how its text begins."""

import re

from gpustream.formats.kernel_log.fault import ADDRESS, Fault, pci
from gpustream.formats.kernel_log.prefix import Prefix

_FLAGS = re.ASCII | re.DOTALL
_SENDER = re.compile(
    rf"(?:amdgpu ({ADDRESS}): +|(?=amdgpu: |\[drm:[\w.]+ \[amdgpu\]\]))"
    r"(?:(?:amdgpu:|\[drm(?::[\w.]+(?: \[amdgpu\])?)?\]|\*ERROR\*|\{\d+\}|ERROR:|WARN:) *)*",
    _FLAGS,
)
_RAS_COUNT = re.compile(
    r"(?:socket: \d+, die: \d+,? +)?(\d{1,18}) (new )?(correctable|uncorrectable|deferred) "
    r"hardware errors detected in (?!total)",
    _FLAGS,
)
_PROCESS = re.compile(
    r"(?:Process information: +process|(?:for|in) process|Process) (.*?) pid (\d{1,10}) thread ",
    _FLAGS,
)
_ALSO_FAILED = r"GPU Recovery Failed|GPU reset end with ret = -[1-9]"
_TEXTS = tuple(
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
        (r"\[\w+\] (?:(?:no-)?retry )?page fault \(src_id", "page_fault", "memory"),
        (r"uncorrectable hardware error ?\(ERREVENT_ATHUB", "ras", "uncorrectable"),
        (r"Poison is created", "ras", "poison_created"),
        (r"poison is consumed by|GPU reset for \S+ RAS poison consum", "ras", "poison_consumed"),
        (r"RAS records:\d+ exceeds 90%", "bad_pages", "near_limit"),
        (r"Saved bad pages \d+ reaches|RAS records:\d+ exceed thr", "bad_pages", "over_limit"),
        (r"(?:The cp might be [a-z ]+)?unsuccessful queues preemption", "compute_hang", "queues"),
        (r"MES might be in unrecoverable|MES failed to respon", "compute_hang", "scheduler"),
        (r"GPU thermal throttling temperature reached|GPU is throttled", "throttle", "thermal"),
        (r"GPU over temperature range|GPU HW Critical Temperature Fault", "overheat", "shutdown"),
    )
)


class AmdMessages:
    """Those of one host. The process behind a fault comes on a later line, so it remembers."""

    def __init__(self) -> None:
        self._blameless: Fault | None = None
        self._reset_has_failed = False

    def read(self, message: str, prefix: Prefix) -> Fault | None:
        if not (sender := _SENDER.match(message)):
            return None
        text, address = message[sender.end() :], sender[1] and pci(sender[1])
        # Some kernels name no device, and a guess could blame the wrong one.
        tags = {"entity": "gpu", "vendor": "amd", "pci": address} if address else {"entity": "node"}
        fault = None
        if ras := _RAS_COUNT.match(text):
            if int(ras[1]):  # without "new", the number is a running total
                count = int(ras[1]) if ras[2] else 1
                fault = Fault("ras", ras[3], tags, {"count": count, "detail": text}, prefix=prefix)
        elif found := next((entry for entry in _TEXTS if entry[0].match(text)), None):
            if found[1] == "gpu_reset":
                had_failed, self._reset_has_failed = self._reset_has_failed, found[2] == "failed"
                if had_failed and re.match(_ALSO_FAILED, text):  # one failure, told again
                    return None
            fault = Fault(found[1], found[2], tags, {"detail": text}, prefix=prefix)
            self._blameless = fault if fault.event in ("page_fault", "ring_timeout") else None
            self._blame(_PROCESS.search(text), address)
        else:
            self._blame(_PROCESS.match(text), address)
        return fault

    def _blame(self, process: re.Match[str] | None, address: str | None) -> None:
        fault = self._blameless
        if process and fault and address in (None, fault.tags.get("pci")):
            self._blameless = None
            if int(process[2]):
                fault.values.update(pid=int(process[2]), process=process[1])
