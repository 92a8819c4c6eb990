"""What the samples of processes tell of jobs that share a device."""

from collections import defaultdict

from gpustream.records import Record, Value

_LEAST_LIFE_US = 2_000_000
_FIRST_LIFE_US = 10_000_000


class ProcessUsage:
    def __init__(self) -> None:
        self._latest: dict[str, tuple[Record, int]] = {}
        """Each one's last sample, and when that is too old to go by."""

    def note(self, sample: Record) -> None:
        if "job_id" in sample.tags and "parent" in sample.tags:
            now, known = sample.time_us, self._latest.get(sample.tags["id"])
            life_us = max(2 * (now - known[0].time_us), _LEAST_LIFE_US) if known else _FIRST_LIFE_US
            self._latest[sample.tags["id"]] = sample, now + life_us

    def tidy(self, time_us: int) -> None:
        """A process is remembered for a while, as a fault that names it may come after its end."""
        old_us = time_us - _FIRST_LIFE_US
        self._latest = {name: one for name, one in self._latest.items() if one[1] >= old_us}

    def owner(self, pid: Value | None) -> str | None:
        for sample, _ in self._latest.values() if pid else ():
            if sample.tags.get("process_id") == str(pid):
                return sample.tags["job_id"]
        return None

    def loads(self, time_us: int) -> dict[tuple[str, str], float]:
        """By job and device."""
        loads: dict[tuple[str, str], float] = defaultdict(float)
        for sample in self._current(time_us):
            if isinstance(load := sample.values.get("process_util_percent"), float):
                loads[sample.tags["job_id"], sample.tags["parent"]] += load
        return loads

    def memory(self, job_id: str, device: str, time_us: int) -> int | None:
        """In one poll, so that a process and its successor are not added up."""
        own = [
            (sample.time_us, held)
            for sample in self._current(time_us)
            if (sample.tags["job_id"], sample.tags["parent"]) == (job_id, device)
            if isinstance(held := sample.values.get("process_memory_bytes"), int)
        ]
        return sum(held for at, held in own if at == max(own)[0]) if own else None

    def _current(self, time_us: int) -> list[Record]:
        return [sample for sample, until_us in self._latest.values() if time_us <= until_us]
