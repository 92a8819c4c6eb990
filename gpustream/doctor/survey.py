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
"""A part of a GPU, such as `link 3`, or None for the GPU itself; and the name of a field."""

ALL_FIELDS = tuple(dict.fromkeys((*SETS["all"], *SETS["links"], *SETS["default"])))
# By this time a GPU has either answered or been reported as hung.
_ANSWER_SECONDS = HUNG_SECONDS + 2
# Some fields are worked out from two readings, and one takes a second to read.
_SETTLING_SECONDS = 1.8


class Survey:
    """Subscribes to an engine, and keeps every value that it is given."""

    feeds_pipeline = True

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.readings: dict[str, dict[Key, list[Value]]] = defaultdict(lambda: defaultdict(list))
        """For each GPU's id, every value that has been read of each of its fields."""
        self._problems: dict[str, str] = {}
        """Why each GPU that has been down at any time was down."""
        self._has_crashed = False
        self._polls: Counter[str] = Counter()
        self._read_seconds: list[float] = []

    def deliver(self, records: list[Record], read_seconds: float) -> None:
        for record in records:
            tags = record.tags
            self._has_crashed |= tags.get("event") == "driver_crash"
            if record.kind != "sample":
                continue
            if tags["entity"] == "gpu":
                self._polls[tags["id"]] += 1
            own = self.readings[tags.get("parent", tags["id"])]
            for name, value in record.values.items():
                own[_part(tags), name].append(value)
        self._read_seconds.append(read_seconds)
        self._problems |= self.engine.notices.problems

    def kept(self) -> int:
        return 0

    def gpus_up(self) -> list[Tags]:
        return [gpu for gpu in self.engine.gpus if self.is_up(gpu)]

    def gpus_to_ask_about(self) -> list[Tags] | None:
        """None stands for all. A vendor's tool hangs or fails on a GPU that is down."""
        return up if len(up := self.gpus_up()) < len(self.engine.gpus) else None

    def is_up(self, gpu: Tags) -> bool:
        return self._polls[gpu["id"]] > 0 and gpu["id"] not in self.engine.notices.problems

    def problem_of(self, gpu: Tags) -> str | None:
        problem = self._problems.get(gpu["id"])
        if self.is_up(gpu):
            return problem and f"it was down for a while: {problem}"
        return self.engine.notices.problems.get(gpu["id"], "it never answered")

    def latest(self, gpu: Tags, field: str) -> Value | None:
        values = self.readings[gpu["id"]].get((None, field))
        return values[-1] if values else None

    async def measure_cost(self, polls: int) -> PollCost | None:
        """Time real polls, because some fields are not read at every poll."""
        self.engine.subscribe(self, [WatchRequest(None, SETS["default"], 1.0, events=True)])
        # The first poll reads facts once and for all, and the second may follow it closely.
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
        """Start quick polls of every field, and return when each has a value or a refusal."""
        self.readings.clear()
        want = WatchRequest(None, ALL_FIELDS, LEAST_PROFILING_INTERVAL, events=True)
        self.engine.subscribe(self, [want])
        await self.wait_for_polls(2)
        statuses, wanted = self.engine.notices.statuses, {*ALL_FIELDS, "events"} - {"up"}
        await _until(
            lambda: all(wanted <= statuses[gpu["id"]].keys() for gpu in self.gpus_up()),
            _SETTLING_SECONDS,
        )

    async def wait_for_polls(self, count: int, expected_seconds: float = 1.0) -> None:
        before = self._polls.copy()

        def is_done() -> bool:
            ids = (gpu["id"] for gpu in self.engine.gpus)
            return all(self._polls[one] >= before[one] + count for one in ids)

        await _until(is_done, expected_seconds + _ANSWER_SECONDS)

    def stop(self) -> None:
        self._problems |= self.engine.notices.problems
        self.engine.subscribe(self, [])


def _part(tags: Tags) -> str | None:
    if tags["entity"] == "mig":
        return f"MIG {tags['gpu_instance_id']}.{tags.get('compute_instance_id', 0)}"
    entity = tags["entity"]
    return None if entity == "gpu" else f"{entity} {tags.get(f'{entity}_id', tags['id'])}"


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    with anyio.move_on_after(seconds):
        while not condition():  # noqa: ASYNC110 - the engine signals no change of a status
            await anyio.sleep(0.02)


def _cpu_seconds(pids: list[int]) -> float | None:
    """Use the processes' CPU clocks, since /proc counts in ticks that are longer than a poll."""
    total, clock = 0.0, ctypes.c_int()
    for pid in pids:
        if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
            return None
        try:
            total += time.clock_gettime(clock.value)
        except OSError:
            return None
    return total if pids else None
