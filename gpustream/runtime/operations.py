"""Offers everything that a command or an HTTP client may ask of a running agent.

The control socket and the HTTP API reach the agent only through this class, so the rest of the
runtime can change without them.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import anyio
import anyio.to_thread
from anyio.streams.memory import MemoryObjectReceiveStream

from gpustream import events
from gpustream.alerts.defaults import MISSING
from gpustream.alerts.engine import RuleEngine
from gpustream.alerts.silences import Silence, SilenceRequest, Silences, marked
from gpustream.config.model import PipelineConfig
from gpustream.config.registry import is_built_in
from gpustream.errors import GpustreamError
from gpustream.node import now_us
from gpustream.records import AGENT_RULES, RECORDS_LOST, SINK_DOWN, Record
from gpustream.runtime.fleet.copy import FleetCopy
from gpustream.runtime.gpu_presence import GpuPresence
from gpustream.runtime.gpu_release import GpuRelease
from gpustream.runtime.job_inbox import JobRequest
from gpustream.runtime.job_requests import JobRequests
from gpustream.runtime.node_silences import NodeSilences
from gpustream.runtime.open_drivers import OpenDrivers
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.reload import Reloader
from gpustream.runtime.self_metrics import SelfMetrics
from gpustream.runtime.source_set import SourceSet
from gpustream.sinks.current import CurrentState
from gpustream.storage.store import Store
from gpustream.transforms.filter import Filter
from gpustream.watch.engine import Engine

if TYPE_CHECKING:  # A pipeline that counts no jobs saves the memory of these modules.
    from gpustream.jobs.accounting import JobReport

_ALERT_TAGS = ("rule", "severity", "code")
_BLIND_AFTER_FAILURE_SECONDS = 60.0
_MOST_SAMPLES_IN_OVERVIEW = 2048


class ClearResult(NamedTuple):
    """This says what `clear` did with one alert."""

    alert: Record
    """This is the alert's resolution, or its firing record if clearing it was refused."""
    refused: str | None


class Operations:
    """A method that cannot do what was asked raises GpustreamError, with a message for the user."""

    def __init__(
        self,
        pipeline: Pipeline,
        store: Store,
        sources: SourceSet,
        drivers: OpenDrivers,
        presence: GpuPresence,
        metrics: SelfMetrics,
        reloader: Reloader,
        gpu_release: GpuRelease,
        jobs: JobRequests,
        silences: NodeSilences,
        fleet: FleetCopy,
        stopping: anyio.Event,
    ) -> None:
        self._pipeline, self._store, self._sources = pipeline, store, sources
        self._drivers, self._presence, self._metrics = drivers, presence, metrics
        self._reloader, self._gpu_release, self._jobs = reloader, gpu_release, jobs
        self._silences, self._fleet, self._stopping = silences, fleet, stopping

    @property
    def config(self) -> PipelineConfig:
        """This is the pipeline that is running now."""
        return self._pipeline.config

    def engines(self) -> list[Engine]:
        """Return the engine of each open GPU driver."""
        return self._drivers.engines()

    def current_state(self) -> CurrentState:
        """Return the latest values of the pipeline's output."""
        return self._pipeline.sinks.current_state()

    def status_report(self) -> dict[str, object]:
        """Return what `gpustream status` shows."""
        return {"samples": self._metrics.samples()}

    def alerts_report(self) -> dict[str, object]:
        """Return what `gpustream alerts` needs in order to say whether the node is healthy."""
        engines = self._rule_engines()
        rules = [*AGENT_RULES, *(rule.name for engine in engines for rule in engine.rules)]
        return {
            "alerts": self._marked_alerts(),
            "suppressed": [
                alert
                for engine in engines + self._fleet.rule_engines()
                for alert in engine.suppressed()
            ],
            "blind": self.blind_spots(),
            "gpus": self._drivers.gpus(),
            "failing": [sink.name for sink in self._pipeline.sinks.running if sink.is_failing()],
            # A plugin may raise alerts under any name, so with one the list is unknown.
            "rules": rules if all(map(is_built_in, self._pipeline.transforms())) else None,
        }

    def overview_report(self) -> dict[str, object]:
        """Return what `gpustream top` shows."""
        current = self.current_state()
        samples = [
            each
            for each in current.samples()
            if each.tags["entity"] not in ("link", "component", "port", "pcie", "node")
        ]
        samples.sort(key=lambda sample: (sample.tags["entity"] != "gpu", sample.tags["host"]))
        left_out = samples[_MOST_SAMPLES_IN_OVERVIEW:]
        # The transform's totals are up to date, while its last records can be a minute old.
        counters = self._pipeline.jobs_transforms()
        watched = (source.fields() for source in self.config.sources)
        return {
            "samples": samples[:_MOST_SAMPLES_IN_OVERVIEW],
            "left_out": sum(sample.tags["entity"] == "gpu" for sample in left_out),
            "alerts": self._marked_alerts(),
            "jobs": counters[-1].running(now_us()) if counters else current.jobs(),
            "components": self._metrics.samples(),
            "blind": self.blind_spots(),
            "watches_processes": any(
                fields is None or "process_memory_bytes" in fields for fields in watched
            ),
        }

    def firing_alerts(self) -> list[Record]:
        """Return every firing alert, with its present count and value."""
        return self._pipeline.alerts() + self._fleet.alerts()

    def alert_history(self) -> list[Record]:
        """Return the recent firings and resolutions, oldest first."""
        history = self._pipeline.alert_log.history
        records = (history.records() if history else []) + self._fleet.history()
        return sorted(records, key=lambda record: record.time_us)

    def follow_alerts(self) -> AbstractContextManager[MemoryObjectReceiveStream[Record]]:
        """Stream each firing and resolution from now on."""
        return self._pipeline.alert_log.followers.follow()

    def blind_spots(self) -> list[str]:
        """Return the reasons why a fault could be going unnoticed.

        While there is any, the node is reported as unknown, and never as healthy.
        """
        spots = [
            f"{source.name}: {spot}"
            for source in self._sources.running
            if (spot := source.blind_spot())
        ]
        if self._stopping.is_set():
            spots = ["the agent is stopping"]
        spots += self._blind_spots_of_rules() + self._presence.blind_spots()
        if self._store.is_unread:
            spots.append(f"what was firing before the start is unknown, as {self._store.problem}")
        return [" ".join(spot.split()) for spot in spots]

    async def clear(self, alert_ids: set[str], user: str) -> list[ClearResult]:
        """Resolve these alerts at an operator's request, unless their faults are still there.

        There is one result for each of them that was firing. It is saved before this returns.
        """
        engines = self._rule_engines()
        owners = {
            alert.values["alert_id"]: engine for engine in engines for alert in engine.firing()
        }
        results, time_us = [], 0
        for alert in self.firing_alerts():
            if (alert_id := alert.values["alert_id"]) not in alert_ids:
                continue
            time_us = max(now_us(), time_us + 1)
            if alert_id in owners:
                refused = self._clear_alert_of_rule(alert, owners[alert_id], user, time_us)
            elif self._fleet.holds(alert):
                refused = self._fleet.clear(alert, _clear_event(alert, user, time_us))
            else:
                refused = self._clear_other_alert(alert, user)
            results.append(ClearResult(alert, refused))
        latest = {record.values["alert_id"]: record for record in self.alert_history()}
        await self._store.flush()
        return [
            ClearResult(alert if refused else latest.get(alert.values["alert_id"], alert), refused)
            for alert, refused in results
        ]

    def silences(self) -> list[Silence]:
        """Return the silences that are in force."""
        return self._silences.in_force() + self._fleet.silences()

    async def begin_silence(self, request: SilenceRequest, user: str) -> Silence:
        """Silence some of this node's alerts. The silence is saved before this returns."""
        self._require_running()
        return await self._silences.begin(request, user)

    async def end_silence(self, name: str, user: str) -> Silence:
        """End the silence whose id begins with `name`, and return it."""
        self._require_running()
        return await self._silences.end(name, user)

    async def evidence(self, name: str) -> object:
        """Return all that is known about the GPU or the alert with this name."""
        from gpustream.recorder import evidence
        from gpustream.recorder.folder import Summary

        if not (recorder := self._pipeline.recorder):
            raise GpustreamError("this pipeline watches no node; run this on the GPU's own node")
        facts, lines = list(recorder.facts.by_gpu.values()), recorder.recent_kernel_lines()
        summary = Summary("", [], facts, self._pipeline.running_jobs(), lines)
        present = evidence.Present(
            self._drivers.gpus(), self.alert_history(), recorder.members(), summary
        )
        return await anyio.to_thread.run_sync(evidence.gather, name, present, recorder.folder)

    def request_reload(self) -> None:
        """Start a reload of the pipeline file, without waiting for its result."""
        self._reloader.request()

    async def reload(self) -> dict[str, object]:
        """Reload the pipeline file. Return why that was refused, or which sources did not open."""
        self._require_running()
        error = await self._reloader.reload()
        return {"error": error, "problems": [] if error else self._reloader.problems}

    async def release_gpus(self, seconds: float, user: str) -> None:
        """Close the drivers for at most this long, so that a GPU can be reset."""
        self._require_running()
        await self._gpu_release.release(seconds, user)

    async def resume_gpus(self, user: str) -> bool:
        """Take the GPUs back, and return whether their drivers are open yet."""
        self._require_running()
        return await self._gpu_release.resume(user)

    def job_reports(self) -> list[JobReport]:
        """Return the totals of the ended jobs, oldest first, and then of the open ones."""
        return self._jobs.reports()

    def job_report(self, job_id: str) -> JobReport | None:
        """Return the totals of the latest job with this id."""
        return self._jobs.latest(job_id)

    async def start_job(
        self, request: JobRequest, has_hung_up: Callable[[], bool]
    ) -> tuple[JobReport | None, bool]:
        """Start counting a job. Return its totals, and whether it was not being counted before."""
        self._require_running()
        return await self._jobs.start(request, has_hung_up)

    async def stop_job(
        self, request: JobRequest, has_hung_up: Callable[[], bool]
    ) -> tuple[JobReport | None, bool]:
        """Stop counting a job. Return its totals, and whether this request stopped it."""
        self._require_running()
        return await self._jobs.stop(request, has_hung_up)

    def _require_running(self) -> None:
        if self._stopping.is_set():
            raise GpustreamError("the agent is stopping")

    def _marked_alerts(self) -> list[Record]:
        """Return every firing alert, with a mark on those that are silenced."""
        silences = Silences()
        for silence in self.silences():
            silences.add(silence)
        return [marked(alert, silences.covering(alert)) for alert in self.firing_alerts()]

    def _rule_engines(self) -> list[RuleEngine]:
        return [transform.rule_engine for transform in self._pipeline.rule_transforms()]

    def _blind_spots_of_rules(self) -> list[str]:
        """Return the reasons why the rules' silence does not show that the node is healthy."""
        pipeline, config = self._pipeline, self.config
        watching = [each for each in pipeline.rule_transforms() if each.watches_health]
        has_plugins = not all(map(is_built_in, pipeline.transforms()))
        if not watching and not has_plugins and config.policy.watches_this_node:
            return ["the pipeline has no rules; add `health` to its transforms"]
        spots = [spot for transform in watching for spot in transform.blind_spots()]
        for errors in pipeline.transform_errors():
            is_recent = time.monotonic() - errors.failed_at < _BLIND_AFTER_FAILURE_SECONDS
            if is_recent and errors.transform in watching:
                spots.append(
                    f"{errors.key} has just failed on some records, so its rules have not seen them"
                )
        # After a reload, the configuration's own instances are not the ones that run.
        shared = pipeline.shared_transforms()
        if any(transform in watching for transform in shared):
            for transform in takewhile(lambda each: each not in watching, shared):
                if isinstance(transform, Filter) and transform.hides_every_gpu:
                    name = transform.options.name
                    spots.append(f"the filter {name!r} lets no GPU's samples through to the rules")
        return spots

    def _clear_alert_of_rule(
        self, alert: Record, engine: RuleEngine, user: str, time_us: int
    ) -> str | None:
        """Send a `clear` event, so that a replay clears the alert too. Return why that failed."""
        if fault := engine.why_not_clearable(alert, time_us):
            return f"this still holds: {fault}"
        alert_id = alert.values["alert_id"]
        self._pipeline.inject([_clear_event(alert, user, time_us)])
        if any(other.values["alert_id"] == alert_id for other in self.firing_alerts()):
            return "a transform kept the `clear` event from its rule"
        if alert.tags["rule"] == MISSING.name:
            self._presence.accept(self._sources.running)
        return None

    def _clear_other_alert(self, alert: Record, user: str) -> str | None:
        """Clear one of the agent's own alerts if it is over. Return why it cannot be cleared."""
        agent_alerts = self._pipeline.agent_alerts
        rule, component = alert.tags.get("rule", ""), alert.tags["id"]
        firing = agent_alerts.firing(rule, component)
        is_own = firing and firing.values["alert_id"] == alert.values["alert_id"]
        sinks = self._pipeline.sinks.running
        working = (sink.name for sink in sinks if sink.has_worked() and not sink.problem())
        if is_own and (rule == RECORDS_LOST or (rule == SINK_DOWN and component in working)):
            agent_alerts.resolve(rule, component, "cleared", f"cleared by {user}")
            return None
        return "it ends by itself, once its cause has gone"


def _clear_event(alert: Record, user: str, time_us: int) -> Record:
    """Return the event that asks an alert's rule to resolve it."""
    tags = {tag: text for tag, text in alert.tags.items() if tag not in _ALERT_TAGS}
    alert_id = alert.values["alert_id"]
    return events.info_event(
        time_us, events.CLEAR, tags, f"cleared by {user}", {"alert_id": alert_id}
    )
