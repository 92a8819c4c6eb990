"""The watches that clients of the REST API have made, on the engines that the pipeline uses."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import anyio

from gpustream.drivers.protocol import Tags
from gpustream.fields.rdc import RdcField, gpu_indexes
from gpustream.records import Record, Value
from gpustream.sinks.current import CurrentState
from gpustream.watch.engine import Engine, WatchRequest

MOST_QUERIES = 64
INTERVAL_SECONDS = 1.0
_STALE_SECONDS = 10.0


class Query:
    feeds_pipeline = False

    def __init__(self, name: str, gpus: dict[int, str], metrics: dict[str, RdcField]) -> None:
        """`gpus` has the id at each of RDC's indexes, and `metrics` is by the client's spelling."""
        self.name, self.gpus, self.metrics = name, gpus, metrics
        self.used = time.monotonic()
        self.answered = anyio.Event()
        self._engines: list[Engine] = []
        self._current = CurrentState(_STALE_SECONDS)
        self._messages: dict[tuple[str, str], Value] = {}
        self._unheard = set(gpus.values())

    def criteria(self) -> dict[str, Any]:
        return {"gpu_index": list(self.gpus), "metrics": list(self.metrics), "query_id": self.name}

    def latest(self) -> list[dict[str, Value]]:
        samples, rows = self._current.samples(), []
        for index, gpu in self.gpus.items():
            row: dict[str, Value | None] = {"gpu_index": index}
            own = next((sample for sample in samples if sample.tags["id"] == gpu), None)
            parts = [sample for sample in samples if sample.tags.get("parent") == gpu]
            for name, metric in self.metrics.items():
                value = metric.value(own, parts) if own else None
                row[name] = self._messages.get((gpu, name), value)
            rows.append({key: value for key, value in row.items() if value is not None})
        return rows

    def attach(self, engines: Sequence[Engine]) -> None:
        """To these and no others."""
        metrics = self.metrics.values()
        fields = tuple(dict.fromkeys(metric.field.name for metric in metrics if metric.field))
        events = any(metric.event for metric in metrics)
        want = WatchRequest(
            tuple(self.gpus.values()), fields, INTERVAL_SECONDS, events, f"api/{self.name}"
        )
        for engine in set(self._engines).difference(engines):
            engine.subscribe(self, ())
        before, self._engines = self._engines, list(engines)
        for engine in set(engines).difference(before):
            engine.subscribe(self, [want])

    def deliver(self, records: list[Record], read_seconds: float) -> None:
        self._current.update(records)
        for record in records:
            self._unheard.discard(record.tags["id"])
            for name, metric in self.metrics.items() if record.kind == "event" else ():
                if metric.is_about(record):
                    said = record.values.get("detail") or record.values["message"]
                    self._messages[record.tags["id"], name] = said
        if not self._unheard:
            self.answered.set()

    def kept(self) -> int:
        return len(self.gpus)


class Queries:
    def __init__(self, engines: Callable[[], list[Engine]], expire_after: float) -> None:
        self.by_name: dict[str, Query] = {}
        self._engines, self._expire_after = engines, expire_after
        # RDC's own reader has the first of each kind of group.
        self._numbers = itertools.count(2)

    def gpus(self) -> dict[int, Tags]:
        """By RDC's index."""
        found = {gpu["id"]: gpu for engine in self._engines() for gpu in engine.gpus}
        return {index: found[gpu] for (_, gpu), index in gpu_indexes(found.values()).items()}

    def create(self, gpus: dict[int, str], metrics: dict[str, RdcField]) -> Query:
        """ValueError if there is no room."""
        if len(self.by_name) >= MOST_QUERIES:
            raise ValueError(f"There can be at most {MOST_QUERIES} queries; delete one first")
        number = next(self._numbers)
        query = Query(f"G-{number}-F-{number}", gpus, metrics)
        try:
            query.attach(self._engines())
        except ValueError:
            query.attach([])
            raise
        self.by_name[query.name] = query
        return query

    def delete(self, query: Query) -> None:
        query.attach([])
        self.by_name.pop(query.name, None)

    async def tend(self) -> None:
        """Ends the queries that nobody reads, and moves the rest when a reload changes engines."""
        while True:
            await anyio.sleep(INTERVAL_SECONDS)
            for query in list(self.by_name.values()):
                try:
                    query.attach(self._engines())
                except ValueError:  # a reload's own watches have taken its place
                    self.delete(query)
                if time.monotonic() - query.used > self._expire_after:
                    self.delete(query)
