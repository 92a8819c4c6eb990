"""Reads each GPU's versions and lifetime counters now and then, for alerts and reports."""

import math
import re
import time

from gpustream.fields.catalog import CATALOG, SETS
from gpustream.records import Record
from gpustream.watch.engine import Engine, WatchRequest

VERSIONS = ("driver_version", "vbios_version")
_OF_MEMORY = re.compile(r"ecc_(dram_)?(un)?correctable_lifetime_errors|ecc_sram_.*|remap_.*")
_FIELDS = (
    *(*VERSIONS, "board_part_number", "inforom_image_version"),
    *(name for name in CATALOG if _OF_MEMORY.fullmatch(name) and name not in SETS["default"]),
)
_REFRESH_SECONDS, _WAIT_SECONDS = 3600.0, 5.0


class GpuFacts:
    """This subscribes for one poll at a time, since a lasting watch would make polling dearer."""

    feeds_pipeline = False

    def __init__(self) -> None:
        self.by_gpu: dict[str, Record] = {}
        self._read_at = -math.inf
        self._gpu_ids: list[str] = []
        self._awaited: set[str] = set()
        self._subscribed: list[Engine] = []

    def refresh_soon(self) -> None:
        """Have the next `review` read the facts again."""
        self._read_at = -math.inf

    def review(self, engines: list[Engine]) -> None:
        """Start a poll if one is due or the GPUs have changed, and end one that is over."""
        now = time.monotonic()
        if self._subscribed and (not self._awaited or now - self._read_at > _WAIT_SECONDS):
            for engine in self._subscribed:
                engine.subscribe(self, [])
            self._subscribed = []
        # A watch through DCGM would change what its host engine polls for everyone.
        engines = [engine for engine in engines if engine.driver != "dcgm"]
        gpu_ids = [gpu["id"] for each in engines for gpu in each.gpus if each.watches(gpu["id"])]
        if self._subscribed or (
            gpu_ids == self._gpu_ids and now - self._read_at < _REFRESH_SECONDS
        ):
            return
        self._read_at, self._gpu_ids, self._awaited = now, gpu_ids, set(gpu_ids)
        for engine in engines:
            watched = {name for _, request in engine.wants() for name in request.fields}
            engine.status_log.unlogged = set(_FIELDS) - watched
            request = WatchRequest(
                tuple(gpu_ids), _FIELDS, _REFRESH_SECONDS, False, "flight recorder"
            )
            engine.subscribe(self, [request])
            self._subscribed.append(engine)

    def deliver(self, records: list[Record], read_seconds: float) -> None:
        for record in records:
            self._awaited.discard(gpu_id := record.tags["id"])
            # A GPU that is lost keeps the facts that it had.
            if (
                record.kind == "sample"
                and record.tags["entity"] == "gpu"
                and record.values.get("up")
            ):
                self.by_gpu[gpu_id] = record

    def kept(self) -> int:
        return 0
