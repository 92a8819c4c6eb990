"""Checks how the server explains a job that has stalled or is slow."""

import time

import pytest

from benchmarks import job_faults
from benchmarks.made_up_jobs import HANGS, STRAGGLERS
from gpustream.formats import jsonl
from gpustream.node import now_us
from gpustream.records import Record
from gpustream.server import intake
from gpustream.server.cluster import Cluster, SavedCluster
from gpustream.server.job_watch import watch
from tests.support.cluster_server import HOUR_US, beat, ending, fault, job, reading

OF_JOB = {"job_id": "7", "user": "ada"}


@pytest.mark.parametrize("kind", [*HANGS, *STRAGGLERS])
def test_each_kind_of_fault_is_one_alert_with_the_right_suspect(kind):
    outcome = job_faults.outcome_of(job_faults.TUNING_SEEDS + 2, kind)
    assert outcome == (kind, True, True, 0)


def test_a_straggler_that_writes_the_checkpoints_is_still_one_alert():
    assert job_faults.outcome_of(1_000_118, "power_limit") == ("power_limit", True, True, 0)


def test_a_large_cluster_is_compared_a_few_jobs_at_a_time(monkeypatch):
    monkeypatch.setattr(watch, "_HOSTS_PER_REVIEW", 8)
    cluster = Cluster(job_faults.NoDatabase(), 100, SavedCluster({}, [], []))
    for number in range(24):
        host, tags = f"n{number}", {"job_id": str(number // 4)}
        values = {"gpu_util_percent": 99.0, "sm_clock_mhz": 1980 if number % 4 else 1100}
        samples = [reading(host, index, tags, **values) for index in range(2)]
        cluster.take(intake.decode(jsonl.encode(beat(host, samples=samples, interval=600))))
    began, firing = time.monotonic(), []
    for seconds in range(0, 331, 30):
        for step in (0, 0.5, 1):
            cluster.jobs.review(began + seconds * 1.001 + step)
            firing.append(len(cluster.alerts.firing))
    assert list(dict.fromkeys(firing)) == [0, 2, 4, 6]
    assert {host for host, _ in cluster.alerts.firing} == {f"n{n}" for n in range(0, 24, 4)}


def test_healthy_jobs_that_look_odd_raise_nothing():
    seeds = range(job_faults.TUNING_SEEDS, job_faults.TUNING_SEEDS + 15)
    assert [job_faults.outcome_of(seed, "").false_alerts for seed in seeds] == [0] * 15


def stalled(host):
    tags = {"host": host, "entity": "job", "id": "7", "rule": "job_stalled", "severity": "warning"}
    values = fault(host, action=None, since_us=now_us() - HOUR_US // 6).values
    return Record("alert", now_us(), tags | OF_JOB, values)


def waiting(host, *alerts, idle=None):
    utils = [0.0 if index == idle else 100.0 for index in range(2)]
    samples = [
        reading(host, n, OF_JOB, gpu_util_percent=util, memory_util_percent=0.0)
        for n, util in enumerate(utils)
    ]
    return beat(host, *alerts, samples=samples, status="ok")


def test_a_hung_job_pages_once_outlives_a_kill_and_ends_with_its_last_node(serve, receiver):
    server = serve({"type": "webhook", "url": receiver.url}, group_wait=0)
    alerts = {host: stalled(host) for host in ("n1", "n2", "n3")}
    server.send(waiting("n1"), waiting("n2", idle=1), waiting("n3"), *alerts.values())
    server.send(job("n1", "7", now_us() - HOUR_US, 3600, "running", stalled_seconds=1800.0))
    [alert] = server.firing()
    assert (alert["tags"]["host"], alert["values"]["suspect"]) == ("n[1-3]", "GPU-n2-1")
    assert "n2 GPU 1 is idle, while the others wait" in server.request("/job?id=7").text
    assert set(server.statuses().values()) == {"ok"}
    assert server.rows("usage")[0]["idle_gpu_hours"] == 1.2
    server.wait_for(lambda: receiver.bodies)
    server.kill()
    server.start()
    server.send(ending(alerts["n1"]), waiting("n1"), waiting("n2"), waiting("n3", alerts["n3"]))
    assert len(server.firing()) == 1
    server.send(ending(alerts["n3"]), alerts["n3"])
    assert server.firing() == []
    server.wait_for(lambda: "resolved" in str(receiver.bodies))
    assert len(server.history()) == 2


def working(host, **values):
    return beat(host, samples=[reading(host, n, OF_JOB, **values) for n in range(2)], status="ok")


def test_a_node_that_waits_pages_only_once_most_of_its_job_does(serve):
    server, alert = serve(), stalled("n1")
    server.send(working("n2"), working("n3"), waiting("n1", alert), alert)
    assert server.firing() == []
    server.send(waiting("n2"), waiting("n1", alert))
    [firing] = server.firing()
    assert firing["values"]["suspect_reason"] == "n3 goes on working, while the others wait"
    # A restart of the agent must not end the alert and page again.
    server.send(beat("n1", alert, status="stopped"))
    time.sleep(2.5)
    assert server.firing()[0]["values"]["alert_id"] == firing["values"]["alert_id"]


@pytest.mark.parametrize("severity", ["warning", "critical"])
def test_a_fault_on_another_jobs_gpu_does_not_outweigh_an_idle_rank(serve, severity):
    server, alert = serve(), stalled("n1")
    other = fault("n1", index=5, tags={"severity": severity}, since_us=alert.values["since_us"])
    beside = beat(
        "n1",
        other,
        samples=[
            reading("n1", n, OF_JOB, gpu_util_percent=100.0, memory_util_percent=0.0)
            for n in range(2)
        ]
        + [reading("n1", 5)],
    )
    server.send(beside, waiting("n2", idle=1), alert)
    [stall] = [each for each in server.firing() if each["tags"]["rule"] == "job_stalled"]
    assert stall["values"]["suspect"] == "GPU-n2-1"


def test_the_demo_shows_a_stall_its_suspect_a_straggler_and_the_ports(serve):
    server = serve(demo=True)
    by_rule = {alert["tags"]["rule"]: alert["values"] for alert in server.firing()}
    assert by_rule["job_stalled"]["suspect_host"] == "sim29"
    assert "7 of 8 active" in server.request("/node?host=sim29").text
    stragglers = server.rows("alerts", "--rule", "job_straggler")
    assert "sim12" in {alert["values"]["suspect"] for alert in stragglers}


def test_each_simulated_host_is_a_node_of_its_own(serve, start):
    server, faults = serve(), [{"host": 2, "gpu": 1, "xid": 79}]
    start(
        host="h",
        heartbeat_interval="500ms",
        sources=[{"type": "simulated", "hosts": 3, "count": 2, "faults": faults}],
        transforms=[{"type": "health"}],
        sinks=[{"type": "server", "url": server.url}],
    )
    server.wait_for(lambda: server.statuses() == {"h": "ok", "h-02": "ok", "h-03": "critical"})
    assert [row["gpus"] for row in server.rows("nodes")] == [2, 2, 2]
