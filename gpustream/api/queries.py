"""Keeps the queries that clients of the REST API create.

Each query is a watch on the engines that the pipeline's sources have open, so it shares their polls
and opens no driver of its own.
"""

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
    """This watches some metrics on some GPUs for a client, and keeps their latest values."""

    feeds_pipeline = False

    def __init__(self, name: str, gpus: dict[int, str], metrics: dict[str, RdcField]) -> None:
        """`gpus` maps RDC's indexes to GPU ids. The keys of `metrics` are the names as the client
        spelt them.
        """
        self.name, self.gpus, self.metrics = name, gpus, metrics
        self.last_used = time.monotonic()
        self.has_samples = anyio.Event()
        """This is set once each of the query's GPUs has given a record."""
        self._engines: list[Engine] = []
        self._current = CurrentState(_STALE_SECONDS)
        self._messages: dict[tuple[str, str], Value] = {}
        """This holds the text of the latest event, by GPU and by the metric that stands for it."""
        self._awaited_gpus = set(gpus.values())

    def criteria(self) -> dict[str, Any]:
        """Return the query's GPUs, metrics and id, in the form that RDC gives them."""
        return {"gpu_index": list(self.gpus), "metrics": list(self.metrics), "query_id": self.name}

    def latest(self) -> list[dict[str, Value]]:
        """Return a row for each GPU, with each metric that has a value, in RDC's units."""
        samples, rows = self._current.samples(), []
        for index, gpu in self.gpus.items():
            row: dict[str, Value | None] = {"gpu_index": index}
            gpu_sample = next((sample for sample in samples if sample.tags["id"] == gpu), None)
            parts = [sample for sample in samples if sample.tags.get("parent") == gpu]
            for name, metric in self.metrics.items():
                value = metric.value(gpu_sample, parts) if gpu_sample else None
                row[name] = self._messages.get((gpu, name), value)
            rows.append({key: value for key, value in row.items() if value is not None})
        return rows

    def attach(self, engines: Sequence[Engine]) -> None:
        """Subscribe to these engines, and unsubscribe from any others."""
        metrics = self.metrics.values()
        fields = tuple(dict.fromkeys(metric.field.name for metric in metrics if metric.field))
        events = any(metric.event for metric in metrics)
        request = WatchRequest(
            tuple(self.gpus.values()), fields, INTERVAL_SECONDS, events, f"api/{self.name}"
        )
        for engine in set(self._engines).difference(engines):
            engine.subscribe(self, ())
        before, self._engines = self._engines, list(engines)
        for engine in set(engines).difference(before):
            engine.subscribe(self, [request])

    def deliver(self, records: list[Record], read_seconds: float) -> None:
        """Take the records of a poll from an engine."""
        self._current.update(records)
        for record in records:
            self._awaited_gpus.discard(record.tags["id"])
            if record.kind != "event":
                continue
            for name, metric in self.metrics.items():
                if metric.is_about(record):
                    text = record.values.get("detail") or record.values["message"]
                    self._messages[record.tags["id"], name] = text
        if not self._awaited_gpus:
            self.has_samples.set()

    def kept(self) -> int:
        """Return how many samples the query holds, for the engine's own figures."""
        return len(self.gpus)


class Queries:
    """This holds every query, and deletes those that go unread for `expire_after` seconds."""

    def __init__(self, engines: Callable[[], list[Engine]], expire_after: float) -> None:
        self.by_name: dict[str, Query] = {}
        self._engines, self._expire_after = engines, expire_after
        # In RDC the first query is G-2-F-2, because its own reader takes the groups numbered 1.
        self._numbers = itertools.count(2)

    def gpus(self) -> dict[int, Tags]:
        """Return the tags of each GPU, keyed by the index that RDC would give it."""
        found = {gpu["id"]: gpu for engine in self._engines() for gpu in engine.gpus}
        return {index: found[gpu] for (_, gpu), index in gpu_indexes(found.values()).items()}

    def create(self, gpus: dict[int, str], metrics: dict[str, RdcField]) -> Query:
        """Start a new query. Raise ValueError if there are too many queries or watches."""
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
        """Stop a query's polling, and forget the query."""
        query.attach([])
        self.by_name.pop(query.name, None)

    async def maintain(self) -> None:
        """Delete expired queries, and move the rest when a reload replaces an engine.

        This runs until it is cancelled.
        """
        while True:
            await anyio.sleep(INTERVAL_SECONDS)
            for query in list(self.by_name.values()):
                try:
                    query.attach(self._engines())
                except ValueError:  # After a reload, the pipeline's watches leave it no room.
                    self.delete(query)
                if time.monotonic() - query.last_used > self._expire_after:
                    self.delete(query)
