"""The agent's samples of itself, for `gpustream status` and the `internal` source."""

import os
import time
from collections.abc import Iterator

from gpustream import node
from gpustream.node import now_us
from gpustream.records import Record, Value
from gpustream.runtime.downtime import Downtime
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.reload import Reloader
from gpustream.runtime.source_set import SourceSet
from gpustream.storage.queue import Counts, Queue
from gpustream.storage.store import Store
from gpustream.watch import costs
from gpustream.watch.pool import EnginePool

_Part = tuple[str, str, dict[str, Value | None]]
"""Its role, its name and its values."""


class SelfMetrics:
    def __init__(
        self,
        flow: Pipeline,
        store: Store,
        inlets: SourceSet,
        reloader: Reloader,
        downtime: Downtime,
    ) -> None:
        self._downtime = downtime
        self.engines: EnginePool | None = None
        self._flow, self._store, self._inlets, self._reloader = flow, store, inlets, reloader
        self._started = time.monotonic()

    def samples(self) -> list[Record]:
        now, host = now_us(), self._flow.pipeline.host
        engines = self.engines.engines() if self.engines else []
        parts = [self._agent(), *self._sources(), *self._sinks(now), *costs.parts(engines)]
        return [
            Record(
                "sample",
                now,
                # A sink goes by its name. The rest could have the same one.
                {
                    "host": host,
                    "entity": "component",
                    "id": name if role == "sink" else f"{role}/{name}",
                }
                | {"role": role},
                {key: value for key, value in values.items() if value is not None},
            )
            for role, name, values in parts
        ]

    def _agent(self) -> _Part:
        engines = self.engines.engines() if self.engines else []
        pids = [os.getpid(), *(pid for engine in engines for pid in engine.supervisor.pids())]
        usage = [node.usage(pid) for pid in pids]
        times, children = os.times(), sum(one.cpu_seconds for one in usage[1:])
        ended = times.children_user + times.children_system
        return "agent", self._flow.pipeline.name, {
            "uptime_seconds": round(time.monotonic() - self._started, 3),
            "cpu_seconds": round(time.process_time() + ended + children, 3),
            "resident_bytes": sum(one.resident_bytes for one in usage) or None,
            "alerts_firing": len(self._flow.ledger.active()),
            "released": int(bool(self.engines and self.engines.is_released)),
            "reloads": self._reloader.count,
            "reload_error": self._reloader.error,
            "storage_error": self._store.problem,
            "slow_saves": self._store.slow_saves,
            "unclean_stops": self._downtime.unclean_stops,
            "downtime_seconds": self._downtime.seconds,
            "records_skipped": sum(one.left_out for one in self._flow.transform_errors()),
        }  # fmt: skip

    def _sources(self) -> Iterator[_Part]:
        for intake in self._inlets.intakes:
            values: dict[str, Value | None] = {"records_in": intake.records}
            values |= intake.source.figures()
            yield "source", intake.name, values | {"problem": intake.blind_spot()}

    def _sinks(self, now: int) -> Iterator[_Part]:
        for route in self._flow.outlets.routes:
            problem = route.problem()
            if not (delivery := route.delivery):  # a view has no queue, and loses nothing
                shown = Counts(received=route.records_shown, written=route.records_shown)
                values = _of_counts(shown) | {"queue_bytes": 0, "oldest_age_seconds": 0.0}
            elif delivery in self._flow.outlets.deliveries:
                values = _of_queue(delivery.queue, now)
                if last := delivery.health.last_error:
                    age = round(time.monotonic() - last[1], 3)
                    values |= {"last_error": last[0], "last_error_age_seconds": age}
            else:
                continue
            if problem and problem != values.get("last_error"):
                values |= {"last_error": problem, "last_error_age_seconds": 0.0}
            yield "sink", route.name, values | {"failing": int(route.is_failing())}
        for name, queue in self._store.queues.orphans().items():
            yield "sink", name, _of_queue(queue, now) | {"problem": "not in the pipeline any more"}


def _of_queue(queue: Queue, now: int) -> dict[str, Value | None]:
    oldest_us = queue.oldest_time_us()
    return _of_counts(queue.counts) | {
        "queue_bytes": queue.size,
        "oldest_age_seconds": 0.0 if oldest_us is None else max(0.0, (now - oldest_us) / 1e6),
    }


def _of_counts(counts: Counts) -> dict[str, Value | None]:
    return {
        "records_in": counts.received,
        "records_written": counts.written,
        "records_queued": counts.queued,
        "records_dropped": counts.dropped,
        "records_rejected": counts.rejected,
        "records_damaged": counts.damaged,
        "dead_letters_deleted": counts.deleted,
    }
