"""Keeps what `top` shows: the agent's latest overview, and each GPU's recent values."""

from collections import deque
from typing import Any

import msgspec

from gpustream.records import Record, Series

TRENDS = ("gpu_util_percent", "memory_used_bytes", "power_watts", "temperature_celsius")
_LONGEST_TREND = 120


class Overview(msgspec.Struct):
    """This is the agent's answer to `/v1/overview`.

    `blind` lists the reasons why a fault could go unnoticed, and `left_out` is the number of GPUs
    that did not fit into the answer.
    """

    samples: list[Record] = []
    alerts: list[Record] = []
    jobs: list[Record] = []
    components: list[Record] = []
    blind: list[str] = []
    watches_processes: bool = False
    left_out: int = 0
    nodes: int | None = None
    """Only the cluster's server gives this, which is how many nodes it knows."""


class Scene:
    """This holds the latest overview, or the problem in fetching it, and the GPUs' trends."""

    def __init__(self) -> None:
        self.overview = Overview()
        self.problem: str | None = None
        self.gpus: list[Record] = []
        self.worst_ranks: dict[Series, int] = {}
        """This is the rank of the worst alert on each device that has any."""
        self._past: dict[Series, deque[tuple[int, list[float | None]]]] = {}

    def update(self, answer: Any) -> None:
        """Take a new overview, and add a point to the trends of each GPU that has a new sample."""
        self.overview = msgspec.convert(answer, Overview)
        self.problem = None
        alerts = sorted(self.overview.alerts, key=lambda alert: alert.rank)
        self.worst_ranks = {alert.series: alert.rank for alert in alerts}
        gpus = self.gpus = sorted(self.samples_of("gpu"), key=_display_order)
        self._past = {
            gpu.series: self._past.get(gpu.series, deque(maxlen=_LONGEST_TREND)) for gpu in gpus
        }
        for gpu in gpus:
            past = self._past[gpu.series]
            if not past or past[-1][0] != gpu.time_us:
                past.append((gpu.time_us, [number(gpu, name) for name in TRENDS]))

    def fail(self, problem: str) -> None:
        """Show a problem in place of the overview, so that old values are not taken for new."""
        self.overview, self.gpus, self.problem = Overview(), [], problem

    def samples_of(self, entity: str) -> list[Record]:
        """Return the latest sample of each entity of this kind."""
        return [sample for sample in self.overview.samples if sample.tags["entity"] == entity]

    def trend(self, gpu: Record, name: str) -> list[float | None]:
        """Return a GPU's recent values of one of `TRENDS`, oldest first, with None for a gap."""
        return [values[TRENDS.index(name)] for _, values in self._past[gpu.series]]


def number(record: Record, name: str) -> float | None:
    """Return a record's value, or None if it is absent or is text."""
    value = record.values.get(name)
    return None if value is None or isinstance(value, str) else value


def _display_order(gpu: Record) -> tuple[str, str, int, str]:
    index = gpu.tags.get("index", "")
    return gpu.tags["host"], gpu.tags.get("vendor", ""), len(index), index
