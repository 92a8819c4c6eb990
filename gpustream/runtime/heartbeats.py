"""Makes a live agent's heartbeats: at its start, at each `heartbeat_interval`, and at its stop.

Each sink gets a heartbeat of its own, which lists only the alerts and samples that its filters let
through. Heartbeats do not pass the transforms, so they change no alert and no plugin sees them.
"""

from collections import defaultdict
from collections.abc import Callable

import anyio

from gpustream import __version__
from gpustream.alerts.log import LoggedAlert
from gpustream.formats import heartbeat
from gpustream.node import now_us
from gpustream.records import Record, Value
from gpustream.runtime.alert_lists import list_alerts, status_of
from gpustream.runtime.open_drivers import OpenDrivers
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.sink_route import SinkRoute
from gpustream.storage.store import Store
from gpustream.units import microseconds
from gpustream.wording import shorten

# The first heartbeat waits this long for the first samples, so that it need not say `unknown`.
_FIRST_WAIT_SECONDS = 2.0
_POLL_SECONDS = 0.1
_DAY_SECONDS = 86_400.0
# This allows for a sample that a window holds back.
_SAMPLE_MARGIN_SECONDS = 10.0


class Heartbeats:
    """This makes the heartbeats about the agent's own node, and about other hosts' alerts.

    An agent raises alerts about other hosts if it reads their samples or logs, and a fleet's copy
    raises some about itself. A heartbeat that lists those has the entity `component`, since it does
    not show that a node is alive.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        store: Store,
        drivers: OpenDrivers,
        blind_spots: Callable[[], list[str]],
    ) -> None:
        self._pipeline, self._store, self._drivers = pipeline, store, drivers
        self._blind_spots = blind_spots
        self._gpus = 0
        """This is how many GPUs the drivers last listed. They are closed by the last heartbeat."""
        self._other_hosts: dict[str, float] = {}
        """These hosts had an alert at these times, whose resolution a consumer may have missed."""

    async def run(self) -> None:
        """Send heartbeats until cancelled."""
        with anyio.move_on_after(min(_FIRST_WAIT_SECONDS, self._interval())):
            while self._blind_spots():  # noqa: ASYNC110 - No single event ends every blind spot.
                await anyio.sleep(_POLL_SECONDS)
        due = anyio.current_time()
        while True:
            self.send()
            due = max(due + self._interval(), anyio.current_time())
            await anyio.sleep_until(due)

    def send(self, is_last: bool = False) -> None:
        """Queue the heartbeats for every sink that takes them."""
        pipeline, config = self._pipeline, self._pipeline.config
        routes = [sink.route for sink in pipeline.sinks.running if "heartbeat" in sink.route.kinds]
        if not routes or not config.has_live_or_kafka_source:
            return
        by_host: dict[str, list[LoggedAlert]] = defaultdict(list)
        for entry in pipeline.logged_alerts():
            by_host[entry.alert.tags["host"]].append(entry)
        now = anyio.current_time()
        simulated = config.simulated_hosts
        others = by_host.keys() - ({config.host, *simulated} if config.is_live_agent else set())
        known = self._other_hosts | dict.fromkeys(others, now)
        self._other_hosts = {host: at for host, at in known.items() if now - at < _DAY_SECONDS}
        if not is_last:
            self._gpus = max(len(self._drivers.gpus()) - sum(simulated.values()), 0)
        selected = {}
        for route in routes:
            beats = [
                self._about_other_host(route, each, by_host[each]) for each in self._other_hosts
            ]
            if config.is_live_agent:
                samples = defaultdict(list)
                for sample in self._samples(route):
                    samples[sample.tags["host"]].append(sample)
                beats += (
                    self._about_node(route, host, gpus, by_host[host], samples[host], is_last)
                    for host, gpus in ({config.host: self._gpus} | simulated).items()
                )
            selected[route.name] = [beat for beat in beats if route.filter(beat)]
        pipeline.sinks.deliver(selected)

    def _interval(self) -> float:
        return self._pipeline.config.heartbeat_interval

    def _about_node(
        self,
        route: SinkRoute,
        host: str,
        gpus: int,
        entries: list[LoggedAlert],
        samples: list[Record],
        is_last: bool,
    ) -> Record:
        config, blind = self._pipeline.config, self._blind_spots()
        values: dict[str, Value] = {"status": "stopped" if is_last else status_of(entries)}
        if blind and not is_last:
            values["blind"] = shorten("; ".join(blind), 400)
            if values["status"] == "ok":
                values["status"] = "unknown"
        values |= {"alerts_complete": int(not self._store.is_unread)}
        values |= {"interval_seconds": self._interval()}
        values |= {"gpus": gpus, "version": __version__}
        if config.pages:
            values["pages"] = 1
        tags = config.node_tags | {
            "host": host,
            "id": host,
            "origin": self._pipeline.alert_log.origin,
        }
        silences = self._pipeline.alert_log.silences.of_node(host)
        return heartbeat.build(
            now_us(),
            tags | config.tags,
            values,
            [entry.alert for entry in entries if route.is_meant_for_sink(entry)],
            samples,
            min(heartbeat.LARGEST_BYTES, route.sink.largest_record_bytes),
            [silence.event() for silence in silences if silence.origin == tags["origin"]],
        )

    def _about_other_host(self, route: SinkRoute, host: str, entries: list[LoggedAlert]) -> Record:
        origin, is_complete = self._pipeline.alert_log.origin, not self._store.is_unread
        return list_alerts(route, self._pipeline.config, host, origin, entries, is_complete)

    def _samples(self, route: SinkRoute) -> list[Record]:
        """Return a sample for each GPU, with the tags of its job."""
        assert route.heartbeat_samples
        interval = self._pipeline.config.intervals(route.chain.transforms).get("up", 0.0)
        oldest_us = now_us() - microseconds(2 * interval + _SAMPLE_MARGIN_SECONDS)
        samples = route.heartbeat_samples.take(oldest_us)
        for jobs in self._pipeline.jobs_transforms():
            if jobs in route.chain.with_upstream():
                samples = list(map(jobs.with_job_tags, samples))
        return [kept for sample in samples if (kept := route.filter(sample))]
