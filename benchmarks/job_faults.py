"""Scores `job_stalled` and `job_straggler` on made-up jobs, through the product's own code."""

import random
import time
from typing import NamedTuple
from unittest import mock

from benchmarks.figure import Figure
from benchmarks.made_up_jobs import HANGS, STRAGGLERS, MadeUpJob
from gpustream.faults.catalog import fault_event
from gpustream.formats import heartbeat, jsonl
from gpustream.jobs.job_events import job_start, job_tags
from gpustream.records import JOB_STALLED, JOB_STRAGGLER, Record
from gpustream.runtime.heartbeat_samples import HeartbeatSamples
from gpustream.server import intake
from gpustream.server.cluster import DIRECT, Cluster, SavedCluster
from gpustream.server.liveness import Liveness
from tests.support.records import EPOCH_US, transform

TUNING_SEEDS, FINAL_SEEDS = 0, 2_000_000
"""The rules were tuned on seeds below the second number. The figures come from those above it."""
_POLL_SECONDS, _HEARTBEAT_SECONDS = 15, 30


class Outcome(NamedTuple):
    fault: str
    is_found: bool
    is_suspect_right: bool
    false_alerts: int


class NoDatabase:
    """The score needs no history, so this takes every change and knows of none."""

    requested = committed = 0

    def write(self, *arguments):
        pass

    def read_now(self, *arguments):
        return None


class _Node:
    """This runs one node's `jobs` and `health` transforms, and makes its heartbeats."""

    def __init__(self, job, number):
        self.job, self.number, self.name = job, number, f"n{number}"
        self.jobs, self.health = transform("{type: jobs}"), transform("{type: health}")
        self.samples = HeartbeatSamples(self.name)
        self.gpus = [
            {"host": self.name, "entity": "gpu", "id": f"GPU-{number}-{index}", "index": str(index)}
            | {"vendor": job.model.vendor, "model": job.model_name}
            for index in range(job.on_a_node)
        ]
        self.jobs.process(
            [job_start(EPOCH_US, job_tags(self.name, "7", {}), "command", ["all"], None)]
        )

    def poll(self, second):
        """Return the alerts of one poll."""
        job, time_us = self.job, EPOCH_US + round(second * 1e6)
        port = {"host": self.name, "entity": "port", "id": "mlx5_0/1"}
        faults = [Record("sample", time_us, port, job.port_values(self.number, second))]
        xids = [(*job.decoy, "94")] if job.decoy else []
        xids += [(job.culprit[0], job.began - 1, "119")] if job.fault == "xid" else []
        for node, at, code in xids:
            if node == self.number and second - _POLL_SECONDS < at <= second:
                faults.append(
                    fault_event(
                        EPOCH_US + round(at * 1e6), self.gpus[job.culprit[1]], "xid", code, {}
                    )
                )
        samples = [
            Record("sample", time_us, tags, job.values((self.number, index), second))
            for index, tags in enumerate(self.gpus)
        ]
        self.samples.add(samples + faults)
        output = self.health.process(faults) + self.jobs.process(samples)
        return [_with_origin(record) for record in output if record.kind == "alert"]

    def heartbeat(self, second):
        tags = {"host": self.name, "entity": "node", "id": self.name, "origin": "agent"}
        values = {
            "status": "ok",
            "alerts_complete": 1,
            "interval_seconds": float(_HEARTBEAT_SECONDS),
        }
        alerts = list(map(_with_origin, self.health.alerts() + self.jobs.alerts()))
        samples = list(map(self.jobs.with_job_tags, self.samples.take(0)))
        return heartbeat.build(EPOCH_US + round(second * 1e6), tags, values, alerts, samples)


def _with_origin(alert):
    return alert.with_values(alert.values | {"origin": "agent"})


def alerts_of(job):
    """Run a job past its nodes and a server, in simulated time. Return the server's job alerts."""
    nodes, clock, raised = [_Node(job, number) for number in range(job.nodes)], [0.0], {}
    with (
        mock.patch.object(time, "monotonic", lambda: clock[0]),
        mock.patch.object(time, "time_ns", lambda: (EPOCH_US + round(clock[0] * 1e6)) * 1000),
    ):
        cluster = Cluster(NoDatabase(), 100, SavedCluster({}, [], []))
        liveness = Liveness(cluster, NoDatabase())
        liveness.channels[DIRECT].since = -1.0
        for second in range(0, round(job.seconds), _POLL_SECONDS):
            clock[0] = liveness.channels[DIRECT].until = second
            for node in (node for node in nodes if not job.is_silent(node.number, second)):
                records = node.poll(second)
                if second % _HEARTBEAT_SECONDS == _POLL_SECONDS * (node.number % 2):
                    records.append(node.heartbeat(second))
                for record in records:
                    cluster.take(intake.decode(jsonl.encode(record)))
            liveness.review(second)
            cluster.jobs.review(second)
            raised |= {key: firing.alert for key, firing in cluster.alerts.firing.items()}
    return [
        alert for alert in raised.values() if alert.tags["rule"] in (JOB_STALLED, JOB_STRAGGLER)
    ]


def outcome_of(seed, fault):
    """Return how the rules did on one made-up job of an hour."""
    job = MadeUpJob(random.Random(seed), fault)
    alerts, culprit = alerts_of(job), f"n{job.culprit[0]}"
    rule = JOB_STALLED if fault in HANGS else JOB_STRAGGLER
    found = [
        a
        for a in alerts
        if fault and a.tags["rule"] == rule and a.time_us > EPOCH_US + job.began * 1e6
    ][:1]
    values = found[0].values if found else {}
    is_right = values.get("suspect_host") == (None if fault == "no_trace" else culprit)
    if fault in ("idle_rank", "xid", "slow_gpu", "hot_gpu", "power_limit"):
        is_right &= values.get("suspect") == "GPU-{}-{}".format(*job.culprit)
    return Outcome(fault, bool(found), bool(found) and is_right, len(alerts) - len(found))


def measure(first_seed=FINAL_SEEDS, of_each_fault=30, healthy=1700):
    """Run made-up jobs of an hour each, on up to four nodes with four GPUs, polled every 15 s.

    A false alert is any alert on a healthy job, and any on a faulty one besides the right one. A
    suspect is right if it is the node, and for a fault of one GPU, also that GPU.
    """
    faults = [*(HANGS + STRAGGLERS) * of_each_fault, *[""] * healthy]
    outcomes = [outcome_of(first_seed + number, fault) for number, fault in enumerate(faults)]
    for name, kinds in (("Hangs", HANGS), ("Stragglers", STRAGGLERS)):
        found = [each.is_found for each in outcomes if each.fault in kinds]
        yield _share(f"{name} found, in simulation", found, 0.95)
    with_suspect = [each for each in outcomes if each.fault not in ("", "no_trace")]
    yield _share(
        "The right suspect, where there is one",
        [each.is_suspect_right for each in with_suspect],
        0.9,
    )
    false = sum(each.false_alerts for each in outcomes)
    value = f"{false} in {len(outcomes):,} job-hours"
    yield Figure("False alerts", value, "Under 1 in 1,000", false < len(outcomes) / 1000)


def _share(measures, results, target):
    value = f"{sum(results)} of {len(results)}"
    return Figure(measures, value, f"At least {target:.0%}", sum(results) >= target * len(results))
