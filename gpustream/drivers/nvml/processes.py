"""Reads the memory and the utilisation of the processes on a GPU, or on its MIG instances."""

from collections import defaultdict
from time import monotonic
from typing import Any

from gpustream.drivers.nvml.device import NOT_FOUND, Device, classify
from gpustream.drivers.owners import MOST_PROCESSES, process_tags
from gpustream.drivers.protocol import Parts, Status
from gpustream.drivers.table import attempt, collect_parts, percent

_UTILISATIONS = {"process_util_percent": "smUtil", "process_memory_util_percent": "memUtil"}
FIELDS = ("process_memory_bytes", *_UTILISATIONS)
# The driver takes a sample at least each second, so this long without one means that the GPU is
# idle.
_IDLE_SECONDS = 1.5


class Processes:
    """This lists one GPU's processes, and remembers which utilisation samples it has used."""

    def __init__(self, gpu: Device) -> None:
        self._gpu = gpu
        self._cursor = 0
        self._asked_at = self._last_sample_at = float("-inf")
        self._listed: set[int] = set()

    def read(self, instances: list[Device] | None, fields: tuple[str, ...]) -> Parts:
        """Return a sample of these fields for each process. `instances` is None without MIG."""
        holders = {"": self._gpu} if instances is None else {i.tags["id"]: i for i in instances}
        lists = {parent: _memory_by_pid(device) for parent, device in holders.items()}
        refusals = [listed for listed in lists.values() if isinstance(listed, Status)]
        if refusals and len(refusals) == len(lists):
            return Parts([], dict.fromkeys(fields, refusals[0]))
        found = [
            (parent, pid, held)
            for parent, listed in lists.items()
            if not isinstance(listed, Status)
            for pid, held in listed.items()
        ]
        utilisation: Any = Status.UNSUPPORTED
        if instances is None and (wanted := _UTILISATIONS.keys() & fields):
            utilisation = attempt(
                lambda: self._samples(wanted, {pid for _, pid, _ in found}), classify
            )
        parts = collect_parts(
            (
                process_tags(parent, pid),
                {name: _value(name, held, utilisation, pid) for name in fields},
            )
            for parent, pid, held in found[:MOST_PROCESSES]
        )
        # With no processes to read, a field counts as working unless its call was refused.
        idle = {
            n: utilisation if n in _UTILISATIONS and type(utilisation) is Status else None
            for n in fields
        }
        return parts if found else Parts([], idle)

    def _samples(self, fields: set[str], pids: set[int]) -> dict[int, list[Any]] | Status:
        """Return the driver's utilisation samples since the last poll, by pid.

        A process with no samples was idle. The result is WAITING if that cannot be concluded yet.
        """
        gpu, now = self._gpu, monotonic()
        try:
            samples = gpu.nvml.nvmlDeviceGetProcessUtilization(gpu.handle, self._cursor)
        except gpu.nvml.NVMLError as error:
            # The bindings raise an error with code 0 for an empty list.
            if error.value not in (0, NOT_FOUND):
                raise
            samples = []
        by_pid = defaultdict(list)
        for sample in samples:
            if sample.pid and sample.timeStamp > self._cursor:
                by_pid[sample.pid].append(sample)
        self._cursor = max(
            (sample.timeStamp for of_pid in by_pid.values() for sample in of_pid),
            default=self._cursor,
        )
        is_first = not any(gpu.is_recent(name, self._asked_at) for name in fields)
        known = pids | self._listed
        self._listed = pids
        self._asked_at = now
        if by_pid or is_first:
            self._last_sample_at = now
        # The first answer is of unknown age. Also, in a container the two calls can use different
        # pids, and a process with no samples would then wrongly seem idle.
        if is_first or (by_pid and known.isdisjoint(by_pid)):
            return Status.WAITING
        return by_pid if by_pid or now - self._last_sample_at > _IDLE_SECONDS else Status.WAITING


def _memory_by_pid(device: Device) -> dict[int, int | None] | Status:
    """Return the bytes that each compute or graphics process holds, with None for unknown."""
    compute, graphics = _listed(device, "Compute"), _listed(device, "Graphics")
    if isinstance(compute, Status):
        return compute
    # A process that is on both lists shows all its memory on each, so the two are not added.
    both = [*(() if isinstance(graphics, Status) else graphics), *compute]
    return {process.pid: process.usedGpuMemory for process in both if process.pid}


def _listed(device: Device, kind: str) -> Any:
    """Return NVML's list of the device's "Compute" or "Graphics" processes, or a Status."""
    # The unversioned call is avoided, since on an older driver its error is not an NVMLError.
    for version in (3, 2):
        name = f"nvmlDeviceGet{kind}RunningProcesses_v{version}"
        answer = attempt(lambda: getattr(device.nvml, name)(device.handle), classify)  # noqa: B023
        if answer is not Status.UNSUPPORTED:
            break
    return answer


def _value(
    name: str, held: int | None, utilisation: dict[int, list[Any]] | Status, pid: int
) -> Any:
    """Return one field of a process: the memory that it holds, or the mean of its samples."""
    if name not in _UTILISATIONS:
        return Status.UNSUPPORTED if held is None else held
    if isinstance(utilisation, Status):
        return utilisation
    # Importing `statistics` for this would add nearly 1 MiB to the driver's process.
    figures = [getattr(sample, _UTILISATIONS[name]) for sample in utilisation.get(pid, ())] or [0]
    return percent(sum(figures) / len(figures))
