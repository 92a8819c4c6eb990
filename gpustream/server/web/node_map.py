"""Works out the overview's map of the nodes, and the cluster's totals.

The map gives as much detail as fits on one screen: cards that name each node, or small tiles with a
cell for each GPU, or one square for each node.
"""

import math
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import anyio.lowlevel

from gpustream.records import is_fault_of_node
from gpustream.server.hosts import STATUS_OF_RANK, Gpu, Host, Status
from gpustream.server.readings import Reading

Colouring = Literal["health", "utilisation", "power", "temperature"]
Detail = Literal["cards", "tiles", "squares"]
MOST_CARDS, MOST_TILES = 200, 2500
STEPS = 6
"""A figure is shown in one of this many shades."""
SCALES: dict[Colouring, tuple[float, float, str]] = {
    "utilisation": (0, 100, "%"),
    "power": (0, 100, "% of the limit"),
    "temperature": (30, 90, " °C"),
}
_HOSTS_BETWEEN_PAUSES = 200


class Cell(NamedTuple):
    """This is how one GPU, or one whole node, is drawn."""

    style: str
    """This is a status, or `step0` and up for a figure, or `none` for a figure that is unknown."""
    figure: float = math.nan
    gpu: Gpu | None = None


class Tile(NamedTuple):
    """This is one node on the map."""

    name: str
    status: Status
    reason: str
    cells: list[Cell]


@dataclass
class Totals:
    """This sums up the nodes that have not stopped. Only current readings count."""

    statuses: Counter[Status] = field(default_factory=Counter)
    needing_action: int = 0
    gpus: int = 0
    faulty_gpus: int = 0
    gpus_in_jobs: int = 0
    util_sum: float = 0.0
    util_count: int = 0
    watts: float = math.nan
    hottest: tuple[float, dict[str, str]] | None = None

    @property
    def utilisation(self) -> float:
        return self.util_sum / self.util_count if self.util_count else math.nan

    def add(self, gpu: Gpu, reading: Reading) -> None:
        """Count one GPU's reading. A comparison with NaN is false, so the unknown is left out."""
        self.gpus_in_jobs += "job_id" in gpu.tags or "job_ids" in gpu.tags
        if reading.util_percent >= 0:
            self.util_sum += reading.util_percent
            self.util_count += 1
        if reading.watts >= 0:
            self.watts = reading.watts + (self.watts if self.watts >= 0 else 0)
        if reading.celsius > (self.hottest[0] if self.hottest else -math.inf):
            self.hottest = reading.celsius, gpu.tags


class NodeMap(NamedTuple):
    """This is the map of some nodes."""

    detail: Detail
    tiles: list[Tile]
    totals: Totals


async def draw(hosts: list[Host], colouring: Colouring, only: Status | None) -> NodeMap:
    """Return the totals of these hosts, and the map of those that have the status `only`."""
    now, totals, tiles = time.monotonic(), Totals(), []
    statuses = [host.status(now) for host in hosts]
    totals.statuses.update(statuses)
    count = statuses.count(only) if only else len(hosts)
    detail: Detail = (
        "cards" if count <= MOST_CARDS else "tiles" if count <= MOST_TILES else "squares"
    )
    for position, (host, status) in enumerate(zip(hosts, statuses, strict=True)):
        readings = host.readings(now)
        _count(totals, host, status, readings, now)
        if only in (None, status):
            reason = "" if status == "ok" else host.reason(now)
            cells = _cells(host, status, readings, colouring, detail, now)
            tiles.append(Tile(host.name, status, reason, cells))
        if position % _HOSTS_BETWEEN_PAUSES == 0:
            await anyio.lowlevel.checkpoint()
    return NodeMap(detail, tiles, totals)


def gpus_in_order(host: Host) -> list[Gpu]:
    """Return a host's GPUs in the order of their indexes."""

    def order(gpu: Gpu) -> tuple[str, int, str]:
        index = gpu.tags.get("index") or gpu.tags["id"]
        return gpu.tags.get("vendor", ""), len(index), index

    return sorted(host.gpus.values(), key=order)


def status_of_gpu(host: Host, gpu: Gpu, now: float) -> Status:
    """Return a GPU's status. It is `ok` only if the GPU has just been read, and has no alert."""
    if rank := _rank_of(host, gpu):
        return STATUS_OF_RANK[rank]
    if (status := host.status(now)) in ("silent", "stopped"):
        return status
    return _status_by_reading(host.reading_of(gpu, now), status == "unknown")


def _status_by_reading(reading: Reading | None, is_host_blind: bool) -> Status:
    return "ok" if reading and reading.up != 0 and not is_host_blind else "unknown"


def _rank_of(host: Host, gpu: Gpu) -> int:
    alerts = (each.alert for each in host.alerts.values())
    return max(
        (each.rank for each in alerts if gpu.has(each) and is_fault_of_node(each)), default=0
    )


def _count(
    totals: Totals, host: Host, status: Status, readings: dict[str, Reading | None], now: float
) -> None:
    if status != "ok":
        totals.needing_action += host.needs_action(now)
    if status != "stopped":
        totals.gpus += host.gpu_count()
        for gpu_id, gpu in host.gpus.items():
            totals.faulty_gpus += bool(host.alerts and _rank_of(host, gpu))
            if reading := readings[gpu_id]:
                totals.add(gpu, reading)


def _cells(
    host: Host,
    status: Status,
    readings: dict[str, Reading | None],
    colouring: Colouring,
    detail: Detail,
    now: float,
) -> list[Cell]:
    if detail == "squares":
        if colouring == "health":
            return [Cell(status)]
        figures = [_figure(gpu, readings[gpu_id], colouring) for gpu_id, gpu in host.gpus.items()]
        known = [figure for figure in figures if not math.isnan(figure)] or [math.nan]
        return [
            _shade(max(known) if colouring == "temperature" else sum(known) / len(known), colouring)
        ]
    cells = []
    for gpu in gpus_in_order(host):
        reading = readings[gpu.tags["id"]]
        if colouring != "health":
            cells.append(_shade(_figure(gpu, reading, colouring), colouring)._replace(gpu=gpu))
        elif status == "ok":
            cells.append(Cell(_status_by_reading(reading, is_host_blind=False), gpu=gpu))
        else:
            cells.append(Cell(status_of_gpu(host, gpu, now), gpu=gpu))
    # Heartbeats may count GPUs of which a filter has dropped the samples.
    unseen = "none" if colouring != "health" else "unknown" if host.alerts else status
    return cells + [Cell(unseen)] * (host.gpu_count() - len(cells))


def _figure(gpu: Gpu, reading: Reading | None, colouring: Colouring) -> float:
    if not reading:
        return math.nan
    if colouring == "power":
        return 100 * reading.watts / (gpu.power_limit_watts or math.nan)
    return reading.celsius if colouring == "temperature" else reading.util_percent


def _shade(figure: float, colouring: Colouring) -> Cell:
    if math.isnan(figure):
        return Cell("none")
    low, high, _ = SCALES[colouring]
    step = int((figure - low) / (high - low) * STEPS)
    return Cell(f"step{min(max(step, 0), STEPS - 1)}", figure)
