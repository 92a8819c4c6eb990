"""Checks that the server's table of hosts and alerts stays true."""

import json
import signal
import sqlite3
import time

import pytest

from gpustream.formats import jsonl
from gpustream.node import now_us
from gpustream.records import Record
from tests.support.agent import gpustream
from tests.support.cluster_server import HOUR_US, beat, ending, fault, gpu_tags, job


def test_a_real_agents_fault_reaches_the_server_and_its_stop_is_no_alert(serve, start):
    server = serve()
    agent = start(
        host="n1",
        heartbeat_interval="1s",
        sources=[{"type": "simulated", "faults": [{"gpu": 1, "xid": 48}]}],
        transforms=[{"type": "health"}],
        sinks=[{"type": "server", "url": server.url}],
    )
    agent.wait_for(lambda: server.statuses() == {"n1": "critical"})
    agent.wait_for(lambda: server.ask("/v1/overview")["samples"])
    [row] = server.rows("nodes", "--needs-action")
    assert (row["action"], row["alerts"], row["gpus"]) == ("reset_gpu", 1, 8)
    assert server.command("alerts", "--check").returncode == 3
    # The server's own socket must not stand in the way of the node's commands.
    assert gpustream("clear").returncode == 0
    agent.wait_for(lambda: server.statuses() == {"n1": "ok"})
    assert server.command("alerts", "--check").stdout.startswith("OK")
    assert agent.stop() == 0
    assert server.statuses() == {"n1": "stopped"}
    assert [each["values"]["state"] for each in server.history()] == ["firing", "resolved"]
    assert gpustream("alerts", "--check").stdout.startswith("UNKNOWN: no running agent")
    assert "server" in gpustream("status").stdout


def test_it_says_unknown_where_it_has_not_heard(serve):
    server = serve()

    def check(*flags):
        done = server.command("alerts", "--check", *flags)
        return done.returncode, done.stdout.strip()

    assert check() == (1, "UNKNOWN: the server knows no node")
    server.send(beat("n1"), beat("n2", status="unknown", blind="the kernel log is unreadable"))
    assert check() == (1, "UNKNOWN: n2: the kernel log is unreadable")
    assert check("--host", "n1")[0] == 0
    assert check("--host", "n[1,3]") == (1, "UNKNOWN: the server has never heard of n3")
    server.send(beat("n2", status="stopped"))
    assert (check()[0], check("--host", "n2")[0]) == (0, 1)
    server.kill()
    assert check()[0] == 1
    server.start()
    assert check() == (1, "UNKNOWN: n1: no heartbeat has come since the server started")


def test_a_check_of_one_gpu_ignores_the_faults_of_other_hosts(serve):
    server = serve()
    server.send(beat("n1"), beat("n2", fault("n2", tags={"entity": "node", "id": "n2"})))
    assert server.command("alerts", "--check", "--gpu", "S-n1-0").returncode == 0
    assert server.command("alerts", "--check", "--gpu", "S-n2-0").returncode == 3
    assert server.command("alerts", "--check", "--gpu", "S-n9-0").returncode == 1


def test_a_gpu_that_is_missing_is_found_by_the_names_that_it_had(serve):
    server, on_node = serve(), {"host": "n1", "entity": "node", "id": "n1", "rule": "gpu_missing"}
    missing = Record("alert", now_us(), on_node | {"severity": "critical"}, fault("n1").values)
    missing = missing.with_values(missing.values | {"devices": "GPU-n1-1"})
    server.send(beat("n1"), beat("n1", missing, gpus=1))
    assert server.command("alerts", "--check", "--gpu", "S-n1-1").returncode == 3
    assert server.command("alerts", "--check", "--gpu", "S-n1-0").returncode == 0
    assert server.command("alerts", "--check", "--rule", "gpu_mising").returncode == 1
    done = server.command("silence", "--gpu", "S-n1-1", "--for", "1h", "--reason", "pulled")
    assert "covers 1 firing alert" in done.stdout


def test_extreme_values_stop_neither_the_server_nor_its_next_start(serve):
    server, last = serve(), fault("n1", time_us=jsonl.LAST_TIME_US)
    tiny = job("n1", "7", now_us(), 0, duration_seconds=1e-320, idle_seconds=1e18)
    server.send(last, tiny, beat("n1"))
    server.kill()
    server.start()
    assert (len(server.history()), server.request("/").status) == (2, 200)


def test_a_pipeline_that_has_died_beside_a_running_one_can_be_forgotten(serve):
    server, old = serve(), beat("n1", interval=0.2)
    server.send(
        Record("heartbeat", old.time_us, old.tags | {"origin": "old"}, old.values, old.extra)
    )
    server.send(beat("n1"))
    server.wait_for(server.firing)
    assert server.command("nodes", "--forget", "n1").returncode == 0
    assert (server.firing(), server.statuses()) == ([], {"n1": "ok"})


def test_heartbeats_add_what_was_missed_and_end_what_is_no_longer_listed(serve):
    server, missed, stale = serve(), fault("n1", 0), fault("n1", 1)
    of_old_agent, of_other_pipeline = fault("n1", origin=None), fault("n1", origin="other")
    server.send(stale, of_old_agent, of_other_pipeline, beat("n1", missed, alerts_complete=0))
    assert len(server.firing()) == 4
    server.send(beat("n1", missed))
    [lost] = [each for each in server.history() if each["values"]["state"] == "resolved"]
    assert (lost["values"]["alert_id"], lost["values"]["reason"]) == (
        stale.values["alert_id"],
        "lost",
    )
    assert len(server.firing()) == 3


def test_a_kill_loses_nothing_and_repeats_change_nothing(serve):
    server, over, firing = serve(), fault("n1", 0), fault("n1", 1)
    event = Record("event", now_us(), gpu_tags("n1", event="xid", code="79"), {"message": "gone"})
    start_us = now_us() - 2 * HOUR_US
    records = [event, over, ending(over), firing, job("n1", "7", start_us, 60, "running")]
    records.append(job("n1", "7", start_us, 3600))

    def everything():
        page = server.request("/history?kind=everything").text
        return server.history(), server.firing(), server.ask("/v1/usage"), page.count("<tr id=")

    server.send(*records)
    server.kill()
    server.start()
    before = everything()
    assert (len(before[0]), len(before[1]), before[2]["usage"][0]["gpu_hours"]) == (3, 1, 2)
    server.send(*records, *reversed(records))
    assert everything() == before


def test_nothing_is_acknowledged_while_the_database_cannot_be_written(serve):
    server, alert = serve(), fault("n1")
    with sqlite3.connect(server.folder / "state/cluster.db", isolation_level=None) as other:
        other.execute("BEGIN IMMEDIATE")
        assert server.request("/v1/records", jsonl.encode_lines([alert])).status == 503
        assert server.request("/health").status == 503
        server.wait_for(lambda: "storage_down" in json.dumps(server.agent.records()))
    other.close()
    server.wait_for(lambda: server.request("/health").status == 200)
    server.send(alert)
    assert len(server.history("rule=xid")) == 1


def test_a_silent_host_fires_once_and_its_job_counts_up_to_its_last_record(serve):
    server = serve()
    # The job goes first, because a host's silence ends only the jobs that are known by then.
    server.send(job("n1", "7", now_us() - HOUR_US, 1800, "running"))
    server.send(beat("n1", interval=0.2), beat("n2", interval=0.2, status="stopped"))
    [alert] = server.wait_for(server.firing)
    assert (alert["tags"]["rule"], alert["tags"]["host"]) == ("host_silent", "n1")
    server.wait_for(lambda: server.ask("/v1/jobs")["records"][0]["values"].get("reason") == "lost")
    assert server.rows("usage")[0]["gpu_hours"] == 1
    server.send(beat("n1"))
    assert (server.firing(), server.statuses()) == ([], {"n1": "ok", "n2": "stopped"})


def test_many_hosts_that_fall_silent_together_are_one_alert(serve):
    server, hosts = serve(), [f"n{number:02}" for number in range(1, 21)]
    server.send(*(beat(host, interval=0.3) for host in hosts))
    [alert] = server.wait_for(server.firing)
    assert alert["tags"]["host"] == "n[01-20]"
    server.send(*(beat(host) for host in hosts[:17]))
    assert server.command("nodes", "--needs-action", "--hostlist").stdout == "n[18-20]\n"
    assert server.command("nodes", "--forget", "n[17-20]").returncode == 1
    assert server.command("nodes", "--forget", "n[18-20]").returncode == 0
    assert (server.firing(), list(server.statuses())) == ([], hosts[:17])


@pytest.mark.parametrize("outage", ["freeze", "restart"])
def test_an_outage_of_the_server_is_not_the_hosts_silence(serve, outage):
    server = serve()
    server.send(beat("n1", interval=0.6))
    if outage == "freeze":
        server.agent.process.send_signal(signal.SIGSTOP)
        time.sleep(4)
        server.agent.process.send_signal(signal.SIGCONT)
    else:
        server.wait_for(lambda: server.send(job("n1", "7", 1, 1)) is None)
        server.kill()
        time.sleep(3)
        server.start()
    time.sleep(2)
    assert (server.firing(), server.statuses()) == ([], {"n1": "unknown"})
    assert server.wait_for(server.firing)[0]["tags"]["rule"] == "host_silent"


def test_the_server_clears_only_what_no_agent_can_judge(serve):
    server, of_running, of_stopped = serve(), fault("n1"), fault("n2")
    server.send(beat("n1", of_running), beat("n2", of_stopped, status="stopped"))
    done = server.command("clear")
    assert (done.returncode, "run `gpustream clear` on n1" in done.stderr) == (1, True)
    assert [alert["tags"]["host"] for alert in server.firing()] == ["n1"]
    server.send(beat("n2", of_stopped))
    assert len(server.firing()) == 2


def test_bad_records_are_refused_one_by_one_and_hosts_past_the_limit(serve):
    server = serve(max_hosts=2)
    lines = [jsonl.encode(fault("n1")), b"not json", b'{"v":1,"kind":"alert"}']
    lines += [jsonl.encode(each) for each in (fault("n1", alert_id=None), beat("n2"), beat("n3"))]
    receipt = json.loads(server.request("/v1/records", b"\n".join(lines)).text)
    assert (receipt["accepted"], receipt["rejected"]) == (2, [1, 2, 3, 5])
    assert "limit of 2 hosts" in " ".join(server.ask("/v1/alerts")["blind"])
    assert server.request("/v1/records", b"", headers={"Content-Length": 9 << 20}).status == 413


def test_a_database_of_a_later_format_is_refused_and_left_alone(serve):
    server = serve()
    assert server.agent.stop() == 0
    with sqlite3.connect(server.folder / "state/cluster.db") as db:
        db.execute("PRAGMA user_version = 99")
    db.close()
    done = gpustream("run", server.pipeline)
    assert (done.returncode, "has format 99" in done.stderr) == (1, True)
