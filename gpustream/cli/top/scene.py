"""What `top` knows: the agent's latest overview, and each GPU's recent past."""

from collections import deque
from typing import Any

import msgspec

from gpustream.records import Record, Series

TRENDS = ("gpu_util_percent", "memory_used_bytes", "power_watts", "temperature_celsius")
_LONGEST_TREND = 120


class Overview(msgspec.Struct):
    samples: list[Record] = []
    alerts: list[Record] = []
    jobs: list[Record] = []
    components: list[Record] = []
    blind: list[str] = []
    watches_processes: bool = False
    left_out: int = 0


class Scene:
    def __init__(self) -> None:
        self.overview = Overview()
        self.problem: str | None = None
        self.gpus: list[Record] = []
        self._past: dict[Series, deque[tuple[int, list[float | None]]]] = {}

    def update(self, answer: Any) -> None:
        self.overview, self.problem = msgspec.convert(answer, Overview), None
        gpus = self.gpus = sorted(self.of("gpu"), key=_place)
        self._past = {
            g.series: self._past.get(g.series, deque(maxlen=_LONGEST_TREND)) for g in gpus
        }
        for gpu in gpus:
            past = self._past[gpu.series]
            if not past or past[-1][0] != gpu.time_us:
                past.append((gpu.time_us, [number(gpu, name) for name in TRENDS]))

    def fail(self, problem: str) -> None:
        """Old values must not pass for present ones."""
        self.overview, self.gpus, self.problem = Overview(), [], problem

    def of(self, entity: str) -> list[Record]:
        return [one for one in self.overview.samples if one.tags["entity"] == entity]

    def trend(self, gpu: Record, name: str) -> list[float | None]:
        return [values[TRENDS.index(name)] for _, values in self._past[gpu.series]]


def number(record: Record, name: str) -> float | None:
    value = record.values.get(name)
    return None if value is None or isinstance(value, str) else value


def _place(gpu: Record) -> tuple[str, str, int, str]:
    index = gpu.tags.get("index", "")
    return gpu.tags["host"], gpu.tags.get("vendor", ""), len(index), index
