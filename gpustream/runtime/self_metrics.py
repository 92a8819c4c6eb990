"""Makes the agent's samples about itself, for `gpustream status` and the `internal` source."""

import os
import time
from collections.abc import Iterator

from gpustream import node
from gpustream.node import now_us
from gpustream.records import Record, Value
from gpustream.runtime.downtime import Downtime
from gpustream.runtime.fleet.copy import FleetCopy
from gpustream.runtime.open_drivers import OpenDrivers
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.reload import Reloader
from gpustream.runtime.source_set import SourceSet
from gpustream.storage.queue import Counts, Queue
from gpustream.storage.store import Store
from gpustream.watch import costs

_Part = tuple[str, str, dict[str, Value | None]]
"""This is one part of the agent: its role, its name and its values."""


class SelfMetrics:
    """This reads the counters that the agent's parts keep anyway, so it costs nothing when idle."""

    def __init__(
        self,
        pipeline: Pipeline,
        store: Store,
        sources: SourceSet,
        drivers: OpenDrivers,
        reloader: Reloader,
        downtime: Downtime,
        fleet: FleetCopy,
    ) -> None:
        self._downtime, self._fleet = downtime, fleet
        self._drivers = drivers
        self._pipeline, self._store, self._sources, self._reloader = (
            pipeline,
            store,
            sources,
            reloader,
        )
        self._started = time.monotonic()

    def samples(self) -> list[Record]:
        """Return one sample for the agent, and one for each source, sink and group of fields."""
        now, host = now_us(), self._pipeline.config.host
        engines = self._drivers.engines()
        parts = [
            self._agent(),
            *self._source_parts(),
            *self._sink_parts(now),
            *costs.parts(engines),
        ]
        return [
            Record(
                "sample",
                now,
                # A sink's id is its name. Other parts could share that, so they add their role.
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
        """Return the agent's own values. Its CPU time and memory include the driver processes."""
        engines = self._drivers.engines()
        pids = [os.getpid(), *(pid for engine in engines for pid in engine.supervisor.pids())]
        usage = [node.usage(pid) for pid in pids]
        times, children = os.times(), sum(used.cpu_seconds for used in usage[1:])
        left_out = sum(errors.left_out for errors in self._pipeline.transform_errors())
        ended = times.children_user + times.children_system
        return "agent", self._pipeline.config.name, {
            "uptime_seconds": round(time.monotonic() - self._started, 3),
            "cpu_seconds": round(time.process_time() + ended + children, 3),
            "resident_bytes": sum(used.resident_bytes for used in usage) or None,
            "alerts_firing": len(self._pipeline.alert_log.firing()) + len(self._fleet.alerts()),
            "released": int(self._drivers.are_released),
            "reloads": self._reloader.count,
            "reload_error": self._reloader.error,
            "storage_error": self._store.problem or self._fleet.storage_problem(),
            "slow_saves": self._store.slow_saves,
            "unclean_stops": self._downtime.unclean_stops,
            "downtime_seconds": self._downtime.seconds,
            "records_skipped": left_out + self._fleet.left_out(),
        }  # fmt: skip

    def _source_parts(self) -> Iterator[_Part]:
        for running in self._sources.running:
            values: dict[str, Value | None] = {"records_in": running.records}
            values |= running.source.figures()
            yield "source", running.name, values | {"problem": running.blind_spot()}

    def _sink_parts(self, now: int) -> Iterator[_Part]:
        for sink in self._pipeline.sinks.running:
            problem = sink.problem()
            if not (delivery := sink.delivery):  # A view has no queue, and loses nothing.
                shown = Counts(received=sink.records_shown, written=sink.records_shown)
                values = _of_counts(shown) | {"queue_bytes": 0, "oldest_age_seconds": 0.0}
            elif delivery in self._pipeline.sinks.deliveries:
                values = _of_queue(delivery.queue, now)
                if last := delivery.health.last_error:
                    age = round(time.monotonic() - last[1], 3)
                    values |= {"last_error": last[0], "last_error_age_seconds": age}
            else:
                continue
            if problem and problem != values.get("last_error"):
                values |= {"last_error": problem, "last_error_age_seconds": 0.0}
            values["lag_records"] = self._fleet.lag_of(sink.name)
            yield "sink", sink.name, values | {"failing": int(sink.is_failing())}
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
