"""Gives the demo's made-up records to the server: first its past, and then its present."""

import math
import random
import time

import anyio
import anyio.lowlevel

from gpustream import __version__, events
from gpustream.alerts.record import resolution
from gpustream.formats import heartbeat, jsonl
from gpustream.node import now_us
from gpustream.records import SEVERITIES, Record, Value, is_fault_of_node
from gpustream.server import intake
from gpustream.server.cluster import DIRECT, Cluster
from gpustream.server.demo import faults
from gpustream.server.demo.faults import MINUTE_US, Fault
from gpustream.server.demo.nodes import Node, make_nodes
from gpustream.server.demo.workload import Job, make_jobs
from gpustream.server.job_watch.watch import COMPARE_SECONDS, STRAGGLER_SECONDS
from gpustream.server.readings import KEPT_SECONDS
from gpustream.server.store.database import Database

_DAYS = 30
_HEARTBEAT_SECONDS, _PAST_HEARTBEAT_SECONDS = 5.0, 30
_SECONDS_BETWEEN_FAULTS = 15.0, 45.0
# One node has been shut down, and another dies as the demo begins.
_STOPPED_NODE, _DYING_NODE = 63, 58
# One job has hung on a dead port, and another is held back by a slow node.
_STALLED_NODES, _NODE_OF_DEAD_PORT, _SLOW_NODE = slice(24, 32), 28, 11


class Demo:
    """Call `make_history`, and then `run`."""

    def __init__(self, cluster: Cluster, db: Database) -> None:
        self._cluster, self._db, self._rng = cluster, db, random.Random(7)
        self._began_us = now_us()
        self._nodes = make_nodes(self._began_us, self._rng)
        self._jobs = [
            job
            for job in make_jobs(self._nodes, self._began_us, _DAYS, self._rng)
            if job.end_us < self._began_us or job.nodes != [self._nodes[_STOPPED_NODE]]
        ]
        self._reported_us = 0
        """The jobs have been reported up to this time."""
        self._firing: list[tuple[Fault, Record]] = []

    async def make_history(self) -> None:
        """Store a month of jobs and faults, and an hour of readings."""
        now = self._began_us
        for node in self._nodes:  # The server sees each GPU arrive in its slot.
            self._send_heartbeat(node, now - _DAYS * 1440 * MINUTE_US)
        self._report_jobs(now)
        for fault in faults.make_faults(self._nodes, now, _DAYS, self._rng):
            self._begin(fault)
        self._end_faults(now)
        stalled, broken = self._nodes[_STALLED_NODES], self._nodes[_NODE_OF_DEAD_PORT]
        broken.port_down_us, self._nodes[_SLOW_NODE].is_slow = now - 19 * MINUTE_US, True
        broken.alerts.append(faults.port_down(broken, self._rng))
        for node in stalled:
            node.stalled_us = broken.port_down_us + 2_000_000
        for seconds in range(KEPT_SECONDS - 5, 0, -_PAST_HEARTBEAT_SECONDS):
            self._assign_jobs(time_us := now - seconds * 1_000_000)
            for node in self._nodes[:_STOPPED_NODE]:
                gpus = self._cluster.hosts.by_name[node.name].gpus
                for sample in node.samples(time_us, self._rng):
                    gpus[sample.tags["id"]].readings.add(time_us // 1_000_000, sample.values)
            await anyio.lowlevel.checkpoint()
        self._assign_jobs(now)
        for place, node in enumerate(self._nodes):
            self._send_heartbeat(node, now_us(), is_last=place == _STOPPED_NODE)
        for node in (node for node in stalled if node.job_tags):
            node.alerts.append(faults.job_stalled(node, self._rng))
            self._cluster.take(node.alerts[-1])
        self._reported_us = now - 1
        self._report_jobs(now + 1)
        # The server compares the jobs' nodes as it would have in the last minutes.
        for seconds_ago in range(round(2 * STRAGGLER_SECONDS), 0, -round(COMPARE_SECONDS)):
            self._cluster.jobs.review(time.monotonic() - seconds_ago)
        await self._db.commit()

    async def run(self) -> None:
        """Send heartbeats, jobs and new faults until cancelled."""
        gone = self._nodes[_STOPPED_NODE], self._nodes[_DYING_NODE]
        alive, rng, next_fault_us = [node for node in self._nodes if node not in gone], self._rng, 0
        while True:
            await anyio.sleep(_HEARTBEAT_SECONDS)
            self._assign_jobs(now := now_us())
            if now - self._reported_us >= MINUTE_US:
                self._report_jobs(now, without=gone[1])
            if now >= next_fault_us and (busy := [node for node in alive if node.load]):
                kind, length_us = (
                    rng.choice(faults.PASSING_XIDS),
                    rng.randrange(MINUTE_US // 2, MINUTE_US),
                )
                self._begin(Fault(rng.choice(busy), rng.randrange(8), kind, now, length_us))
                next_fault_us = now + round(rng.uniform(*_SECONDS_BETWEEN_FAULTS) * 1e6)
            self._end_faults(now)
            for node in alive:
                self._send_heartbeat(node, now)

    def _jobs_at(self, time_us: int) -> list[Job]:
        return [job for job in self._jobs if job.start_us <= time_us < job.end_us]

    def _assign_jobs(self, time_us: int) -> None:
        by_node = {node: job for job in self._jobs_at(time_us) for node in job.nodes}
        for node in self._nodes:
            job = by_node.get(node)
            if (
                node.job_tags
                and node.stalled_us < time_us
                and not (job and job.tags == node.job_tags)
            ):
                node.stalled_us = math.inf  # The hung job has reached its time limit.
                node.alerts = [alert for alert in node.alerts if alert.tags["entity"] != "job"]
            node.job_tags, node.load = (job.tags, job.owner.load) if job else ({}, 0.0)

    def _report_jobs(self, time_us: int, without: Node | None = None) -> None:
        for job in self._jobs:
            if (
                job.start_us <= time_us
                and job.end_us > self._reported_us
                and job.nodes != [without]
            ):
                for record in job.records(time_us):
                    self._cluster.take(record)
        self._reported_us = time_us

    def _begin(self, fault: Fault) -> None:
        job = next((job for job in self._jobs_at(fault.start_us) if fault.node in job.nodes), None)
        for record in (records := fault.records(job.tags if job else {}, self._rng)):
            self._cluster.take(record)
        fault.node.alerts.append(records[-1])
        self._firing.append((fault, records[-1]))

    def _end_faults(self, time_us: int) -> None:
        for fault, alert in list(self._firing):
            if (end_us := fault.start_us + fault.length_us) <= time_us:
                self._firing.remove((fault, alert))
                fault.node.alerts.remove(alert)
                reason, how = fault.ending()
                if reason == "reset":
                    boot = events.info_event(end_us, events.BOOT, fault.node.tags, how, {})
                    self._cluster.take(boot)
                self._cluster.take(resolution(alert, end_us, reason, how))

    def _send_heartbeat(self, node: Node, time_us: int, is_last: bool = False) -> None:
        rank = max((alert.rank for alert in node.alerts if is_fault_of_node(alert)), default=0)
        status = "stopped" if is_last else SEVERITIES[rank] if rank else "ok"
        values: dict[str, Value] = {"status": status, "alerts_complete": 1, "gpus": len(node.gpus)}
        values |= {"interval_seconds": _HEARTBEAT_SECONDS, "version": __version__}
        tags = node.tags | {"origin": faults.ORIGIN, "rack": node.rack}
        beat = heartbeat.build(
            time_us,
            tags,
            values,
            node.alerts,
            node.samples(time_us, self._rng) + node.port_samples(time_us),
        )
        age = max(0.0, (now_us() - time_us) / 1e6)
        self._cluster.take(intake.decode(jsonl.encode(beat)), DIRECT, age)
