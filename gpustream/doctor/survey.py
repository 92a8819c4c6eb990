"""Reads a driver's GPUs in the same way as an agent does, and measures what that costs."""

import ctypes
import time
from collections import Counter, defaultdict
from collections.abc import Callable

import anyio

from gpustream.doctor.report import PollCost
from gpustream.drivers.poller import HUNG_SECONDS
from gpustream.drivers.protocol import Tags
from gpustream.fields.catalog import LEAST_PROFILING_INTERVAL, SETS
from gpustream.records import Record, Value
from gpustream.watch.engine import Engine, WatchRequest

Key = tuple[str | None, str]
"""A key is a part of a GPU, such as `link 3` or None for the GPU itself, and a field's name."""

ALL_FIELDS = tuple(dict.fromkeys((*SETS["all"], *SETS["links"], *SETS["default"])))
# By this time a GPU has either answered or been reported as hung.
_ANSWER_SECONDS = HUNG_SECONDS + 2
# Some fields are worked out from two readings, and one field takes a second to read.
_SETTLING_SECONDS = 1.8


class Survey:
    """This subscribes to a driver's engine, and keeps every value that the polls give."""

    feeds_pipeline = True

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.readings: dict[str, dict[Key, list[Value]]] = defaultdict(lambda: defaultdict(list))
        """This maps each GPU's id, and then each key, to every value that has been read."""
        self._problems: dict[str, str] = {}
        """For each GPU that has been down at any time, this says why."""
        self._has_crashed = False
        self._polls: Counter[str] = Counter()
        self._read_seconds: list[float] = []

    def deliver(self, records: list[Record], read_seconds: float) -> None:
        """Store the values of one poll, and note any GPU that is down. The engine calls this."""
        for record in records:
            tags = record.tags
            self._has_crashed |= tags.get("event") == "driver_crash"
            if record.kind != "sample":
                continue
            if tags["entity"] == "gpu":
                self._polls[tags["id"]] += 1
            of_gpu = self.readings[tags.get("parent", tags["id"])]
            for name, value in record.values.items():
                of_gpu[_part(tags), name].append(value)
        self._read_seconds.append(read_seconds)
        self._problems |= self.engine.status_log.problems

    def kept(self) -> int:
        """Return 0, because a survey has no records waiting to be taken."""
        return 0

    def gpus_up(self) -> list[Tags]:
        """Return the GPUs that have answered a poll and are not down now."""
        return [gpu for gpu in self.engine.gpus if self.is_up(gpu)]

    def gpus_to_ask_about(self) -> list[Tags] | None:
        """Return the GPUs that the vendor's tool may be asked about, or None for all of them.

        The tool hangs or fails on a GPU that is down.
        """
        return up if len(up := self.gpus_up()) < len(self.engine.gpus) else None

    def is_up(self, gpu: Tags) -> bool:
        """Return whether the GPU has answered a poll and is not down now."""
        return self._polls[gpu["id"]] > 0 and gpu["id"] not in self.engine.status_log.problems

    def problem_of(self, gpu: Tags) -> str | None:
        """Return why the GPU is down or was down, or None if it has been up throughout."""
        problem = self._problems.get(gpu["id"])
        if self.is_up(gpu):
            return problem and f"it was down for a while: {problem}"
        return self.engine.status_log.problems.get(gpu["id"], "it never answered")

    def latest(self, gpu: Tags, field: str) -> Value | None:
        """Return the latest reading of one of the GPU's fields, or None if there is none."""
        values = self.readings[gpu["id"]].get((None, field))
        return values[-1] if values else None

    async def measure_cost(self, polls: int) -> PollCost | None:
        """Time this many polls of the default fields. Return None if no GPU answers.

        The polls run at an agent's pace, because some fields are not read at every poll.
        """
        self.engine.subscribe(self, [WatchRequest(None, SETS["default"], 1.0, events=True)])
        # Two polls are not timed. The first also reads the constant fields, and the second may
        # follow it closely.
        await self.wait_for_polls(2)
        if not (gpus := self.gpus_up()):
            return None
        pids, began = self.engine.supervisor.pids(), time.monotonic()
        cpu_before, polls_before = _cpu_seconds(pids), self._polls[gpus[0]["id"]]
        self._read_seconds.clear()
        await self.wait_for_polls(polls, polls)
        if not (done := self._polls[gpus[0]["id"]] - polls_before):
            return None
        cpu_after, cpu = _cpu_seconds(pids), None
        if cpu_before is not None and cpu_after is not None and not self._has_crashed:
            cpu = (cpu_after - cpu_before) / max(done, time.monotonic() - began)
        return PollCost(done, sum(self._read_seconds) / done, max(self._read_seconds), cpu)

    async def watch_everything(self) -> None:
        """Start fast polls of every field, and return once each has given a value or an error."""
        self.readings.clear()
        watch = WatchRequest(None, ALL_FIELDS, LEAST_PROFILING_INTERVAL, events=True)
        self.engine.subscribe(self, [watch])
        await self.wait_for_polls(2)
        statuses, wanted = self.engine.status_log.statuses, {*ALL_FIELDS, "events"} - {"up"}
        await _until(
            lambda: all(wanted <= statuses[gpu["id"]].keys() for gpu in self.gpus_up()),
            _SETTLING_SECONDS,
        )

    async def wait_for_polls(self, count: int, expected_seconds: float = 1.0) -> None:
        """Wait until every GPU has been polled `count` more times, or until that is overdue."""
        before = self._polls.copy()

        def is_done() -> bool:
            ids = (gpu["id"] for gpu in self.engine.gpus)
            return all(self._polls[gpu_id] >= before[gpu_id] + count for gpu_id in ids)

        await _until(is_done, expected_seconds + _ANSWER_SECONDS)

    def stop(self) -> None:
        """End the polls."""
        self._problems |= self.engine.status_log.problems
        self.engine.subscribe(self, [])


def _part(tags: Tags) -> str | None:
    """Return the name of the part that a sample is about, or None if it is about a whole GPU."""
    if tags["entity"] == "mig":
        return f"MIG {tags['gpu_instance_id']}.{tags.get('compute_instance_id', 0)}"
    entity = tags["entity"]
    return None if entity == "gpu" else f"{entity} {tags.get(f'{entity}_id', tags['id'])}"


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    """Wait until the condition holds, but no longer than `seconds`."""
    with anyio.move_on_after(seconds):
        while not condition():  # noqa: ASYNC110 - the engine signals no change of a status
            await anyio.sleep(0.02)


def _cpu_seconds(pids: list[int]) -> float | None:
    """Return the CPU time that the processes have used, or None if any of them has gone.

    This reads their CPU clocks, since /proc counts in ticks that are longer than a poll.
    """
    total, clock = 0.0, ctypes.c_int()
    for pid in pids:
        if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
            return None
        try:
            total += time.clock_gettime(clock.value)
        except OSError:
            return None
    return total if pids else None
