"""The processes on one GPU, or on its MIG instances."""

from collections import defaultdict
from statistics import fmean
from time import monotonic
from typing import Any

from gpustream.drivers.nvml.device import NOT_FOUND, Device, classify
from gpustream.drivers.owners import MOST_PROCESSES, process_tags
from gpustream.drivers.protocol import Parts, Status
from gpustream.drivers.table import attempt, gather, percent

_UTILISATIONS = {"process_util_percent": "smUtil", "process_memory_util_percent": "memUtil"}
FIELDS = ("process_memory_bytes", *_UTILISATIONS)
# The driver takes a sample at least each second, so no news for longer than this means idle.
_IDLE_SECONDS = 1.5


class Processes:
    def __init__(self, gpu: Device) -> None:
        self._gpu = gpu
        self._cursor = 0
        self._asked = self._heard = float("-inf")
        self._listed: set[int] = set()

    def read(self, instances: list[Device] | None, fields: tuple[str, ...]) -> Parts:
        holders = {"": self._gpu} if instances is None else {i.tags["id"]: i for i in instances}
        lists = {parent: _memory_by_pid(device) for parent, device in holders.items()}
        refusals = [one for one in lists.values() if isinstance(one, Status)]
        if refusals and len(refusals) == len(lists):
            return Parts([], dict.fromkeys(fields, refusals[0]))
        found = [
            (parent, pid, held)
            for parent, own in lists.items()
            if not isinstance(own, Status)
            for pid, held in own.items()
        ]
        use: Any = Status.UNSUPPORTED
        if instances is None and (wanted := _UTILISATIONS.keys() & fields):
            use = attempt(lambda: self._samples(wanted, {pid for _, pid, _ in found}), classify)
        parts = gather(
            (process_tags(parent, pid), {name: _value(name, held, use, pid) for name in fields})
            for parent, pid, held in found[:MOST_PROCESSES]
        )
        # With no process there is nothing to fail.
        idle = {n: use if n in _UTILISATIONS and type(use) is Status else None for n in fields}
        return parts if found else Parts([], idle)

    def _samples(self, fields: set[str], pids: set[int]) -> dict[int, list[Any]] | Status:
        """Those since the last poll, by process. One that has none was idle."""
        gpu, now = self._gpu, monotonic()
        try:
            samples = gpu.nvml.nvmlDeviceGetProcessUtilization(gpu.handle, self._cursor)
        except gpu.nvml.NVMLError as error:
            if error.value not in (0, NOT_FOUND):  # the binding raises 0 for an empty list
                raise
            samples = []
        by_pid = defaultdict(list)
        for sample in samples:
            if sample.pid and sample.timeStamp > self._cursor:
                by_pid[sample.pid].append(sample)
        self._cursor = max(
            (s.timeStamp for own in by_pid.values() for s in own), default=self._cursor
        )
        is_first = not any(gpu.is_recent(name, self._asked) for name in fields)
        known, self._listed, self._asked = pids | self._listed, pids, now
        if by_pid or is_first:
            self._heard = now
        # The first answer is of unknown age. And in a container the two calls can number
        # processes differently, when "none" would not mean idle.
        if is_first or (by_pid and known.isdisjoint(by_pid)):
            return Status.WAITING
        return by_pid if by_pid or now - self._heard > _IDLE_SECONDS else Status.WAITING


def _memory_by_pid(device: Device) -> dict[int, int | None] | Status:
    compute, graphics = _listed(device, "Compute"), _listed(device, "Graphics")
    if isinstance(compute, Status):
        return compute
    # One that is on both lists has all its memory on each.
    both = [*(() if isinstance(graphics, Status) else graphics), *compute]
    return {process.pid: process.usedGpuMemory for process in both if process.pid}


def _listed(device: Device, kind: str) -> Any:
    # The unversioned call raises something other than an NVMLError where the driver is older.
    for version in (3, 2):
        name = f"nvmlDeviceGet{kind}RunningProcesses_v{version}"
        answer = attempt(lambda: getattr(device.nvml, name)(device.handle), classify)  # noqa: B023
        if answer is not Status.UNSUPPORTED:
            break
    return answer


def _value(name: str, held: int | None, use: dict[int, list[Any]] | Status, pid: int) -> Any:
    if name not in _UTILISATIONS:
        return Status.UNSUPPORTED if held is None else held
    if isinstance(use, Status):
        return use
    return percent(fmean([getattr(one, _UTILISATIONS[name]) for one in use.get(pid, ())] or [0]))
