"""Works out each job's use of a shared device from the samples of the job's processes."""

from collections import defaultdict

from gpustream.records import Record, Value

# A process's sample stays valid for twice the time since its previous one, and at least this long.
_LEAST_LIFE_US = 2_000_000
# A process's first sample stays valid for this long.
_FIRST_LIFE_US = 10_000_000


class ProcessUsage:
    """This holds the latest sample of each process that belongs to a job."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[Record, int]] = {}
        """This maps each process to its latest sample, and to the time at which that goes stale."""

    def note(self, sample: Record) -> None:
        """Remember a process's sample, if it names a job and a device."""
        if "job_id" in sample.tags and "parent" in sample.tags:
            now, known = sample.time_us, self._latest.get(sample.tags["id"])
            life_us = max(2 * (now - known[0].time_us), _LEAST_LIFE_US) if known else _FIRST_LIFE_US
            self._latest[sample.tags["id"]] = sample, now + life_us

    def forget_stale(self, time_us: int) -> None:
        """Forget the processes whose last samples went stale more than ten seconds ago.

        They are kept that long because a fault that names a process can be logged after its exit.
        """
        old_us = time_us - _FIRST_LIFE_US
        self._latest = {name: entry for name, entry in self._latest.items() if entry[1] >= old_us}

    def owner(self, pid: Value | None) -> str | None:
        """Return the id of the job that a process belongs to, or None if that is unknown."""
        if not pid:
            return None
        for sample, _ in self._latest.values():
            if sample.tags.get("process_id") == str(pid):
                return sample.tags["job_id"]
        return None

    def loads(self, time_us: int) -> dict[tuple[str, str], float]:
        """Return the summed utilisation of the processes of each pair of job id and device."""
        loads: dict[tuple[str, str], float] = defaultdict(float)
        for sample in self._current(time_us):
            if isinstance(load := sample.values.get("process_util_percent"), float):
                loads[sample.tags["job_id"], sample.tags["parent"]] += load
        return loads

    def memory(self, job_id: str, device: str, time_us: int) -> int | None:
        """Return the memory that a job's processes hold on a device, or None if that is unknown.

        Only the latest poll counts, so that a process and the one that replaced it are not added
        up.
        """
        readings = [
            (sample.time_us, held)
            for sample in self._current(time_us)
            if (sample.tags["job_id"], sample.tags["parent"]) == (job_id, device)
            if isinstance(held := sample.values.get("process_memory_bytes"), int)
        ]
        return sum(held for at, held in readings if at == max(readings)[0]) if readings else None

    def _current(self, time_us: int) -> list[Record]:
        """Return the samples that are not stale at this time."""
        return [sample for sample, until_us in self._latest.values() if time_us <= until_us]
