"""Checks the commands that read the server's history."""

import csv
import io
import json
import subprocess

from gpustream import events
from gpustream.node import now_us
from tests.support.agent import GPUSTREAM, gpustream
from tests.support.cluster_server import DAY_US, HOUR_US, beat, ending, fault, job, node_tags


def test_the_history_is_chosen_by_time_and_host(serve):
    server, now = serve(), now_us()
    long, early, late = (fault(f"n{n}", time_us=now - n * HOUR_US) for n in (9, 8, 1))
    server.send(long, early, ending(early, time_us=now - 7 * HOUR_US))
    server.send(ending(long, time_us=now - 2 * HOUR_US), late)

    def listed(*flags):
        return [(r["tags"]["host"], r["values"]["state"]) for r in server.rows("alerts", *flags)]

    assert listed("--since", "3h") == [("n9", "resolved"), ("n1", "firing")]
    assert listed("--since", "10h", "--until", "450m") == [("n9", "firing"), ("n8", "firing")]
    assert listed("--history", "--host", "n[7-8]") == [("n8", "firing"), ("n8", "resolved")]
    assert listed("--history", "--gpu", "S-n1-0") == [("n1", "firing")]
    assert "raise --limit" in server.command("alerts", "--history", "--limit", "2").stderr


def test_follow_prints_what_is_firing_and_then_each_change(serve):
    server, alert = serve(), fault("n1")
    server.send(alert, fault("n2"))
    command = [GPUSTREAM, "alerts", "--follow", "--json", "--host", "n1", "--server", server.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as follower:
        assert json.loads(follower.stdout.readline())["values"]["state"] == "firing"
        server.send(ending(alert))
        assert json.loads(follower.stdout.readline())["values"]["state"] == "resolved"
        server.kill()
        assert follower.wait() == 1


def test_offenders_follow_a_gpu_from_slot_to_slot(serve):
    server, now, moved = serve(), now_us(), {"serial": "MOVED"}
    first = fault("n1", 0, time_us=now - 30 * DAY_US, tags=moved)
    second, third = fault("n2", 1, time_us=now - 9 * DAY_US), fault("n2", 1, time_us=now - DAY_US)
    boot = events.info_event(now - 5 * DAY_US, "boot", node_tags("n2"), "rebooted", {})
    server.send(first, ending(first, time_us=now - 29 * DAY_US), fault("n3", 1, tags=moved))
    server.send(second, ending(second, time_us=now - 8 * DAY_US), boot, third)
    server.send(fault("n4", tags={"entity": "component", "id": "kafka", "rule": "sink_down"}))
    by_serial = {row["serial"]: row for row in server.rows("offenders", "--by", "serial")}
    assert list(by_serial) == ["S-n2-1", "MOVED"]
    assert by_serial["MOVED"]["slots"] == ["n3 0000:11:00.0", "n1 0000:10:00.0"]
    assert (by_serial["MOVED"]["score"], by_serial["MOVED"]["kinds"]) == (4.5, {"xid 79": 2})
    assert [row["came_back"] for row in by_serial.values()] == [1, 1]
    assert [row["host"] for row in server.rows("offenders")] == ["n2", "n3", "n1"]
    assert [row["host"] for row in server.rows("offenders", "--until", "20d")] == ["n1"]


def test_a_fault_that_supersedes_its_duplicate_scores_in_full_for_the_host(serve):
    server, then = serve(), now_us() - HOUR_US
    first, second = (fault("n1", time_us=then + seconds * 10**6) for seconds in (0, 2))
    server.send(first, second, superseded := ending(first, "superseded"), superseded)
    assert [(row["faults"], round(row["score"])) for row in server.rows("offenders")] == [(1, 3)]


def test_one_cause_on_eight_gpus_scores_less_for_their_host_than_two_faults(serve):
    server, then = serve(), now_us() - HOUR_US
    server.send(*(fault("once", index, time_us=then - index * 10**6) for index in range(8)))
    server.send(fault("twice", 0, time_us=then - HOUR_US), fault("twice", 1, time_us=then))
    server.send(fault("unlike", 0, time_us=then), fault("unlike", 1, "48", time_us=then))
    ranking = [
        (row["host"], row["faults"], round(row["score"])) for row in server.rows("offenders")
    ]
    assert ranking == [("unlike", 2, 6), ("twice", 2, 6), ("once", 8, 5)]
    assert {round(row["score"]) for row in server.rows("offenders", "--by", "serial")} == {3}


def test_a_job_is_added_up_over_its_hosts_and_a_reused_id_is_another_job(serve):
    server, start_us, slurm = (
        serve(),
        now_us() - 3 * HOUR_US,
        {"account": "lab", "partition": "gpu"},
    )
    server.send(job("n1", "7", start_us - 100 * DAY_US, 60))
    server.send(
        job("n1", "7", start_us, 3600, tags=slurm), job("n2", "7", start_us + 9, 1800, gpus=4)
    )
    total, *hosts = server.rows("job", "show", "7")
    assert [each["tags"]["host"] for each in (total, *hosts)] == ["n[1-2]", "n1", "n2"]
    assert (total["values"]["gpus"], total["values"]["gpu_seconds"]) == (6, 14400)
    assert (total["tags"]["account"], total["tags"]["partition"]) == ("lab", "gpu")
    assert len(server.rows("job", "list")) == 2
    wanted = {"account": "lab", "gpu_hours": 4, "idle_gpu_hours": 0.4, "energy_kwh": 2, "jobs": 1}
    assert server.rows("usage", "--by", "account", "--since", "1d") == [wanted]
    assert server.command("job", "show", "8").stderr == "gpustream: the server knows no job '8'\n"


def test_names_stay_text_in_terminals_spreadsheets_and_host_lists(serve):
    server, name = serve(), "=cmd|x;$(reboot)\x1b[2J"
    server.send(beat(name, fault(name)), beat("n1", fault("n1")))
    server.send(job(name, name, now_us() - HOUR_US, 60, tags={"user": name}))
    for command in (["nodes"], ["alerts"], ["offenders"], ["usage"], ["job", "list"], ["top"]):
        done = server.command(*command)
        assert (done.returncode, "\x1b" in done.stdout, "reboot)" in done.stdout) == (
            0,
            False,
            True,
        )
    for text in (server.command("usage", "--csv").stdout, server.request("/usage.csv").text):
        assert next(csv.DictReader(io.StringIO(text)))["user"].startswith("'=cmd")
    assert server.command("nodes", "--needs-action", "--hostlist").stdout == "n1\n"


def test_an_applications_fault_is_no_reason_to_drain(serve):
    server = serve()
    server.send(beat("n1", fault("n1", tags={"severity": "warning"}, action="restart_app")))
    server.send(beat("n2", fault("n2", tags={"severity": "warning"}, action="reset_gpu")))
    assert [row["host"] for row in server.rows("nodes", "--needs-action")] == ["n2"]


def test_the_printed_pipeline_is_valid_and_holds_no_token(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSTREAM_TOKEN", "people-secret")
    monkeypatch.setenv("GPUSTREAM_AGENT_TOKEN", "agents-secret")
    flags = [
        "--listen",
        ":9410",
        "--brokers",
        "a:9092,b:9092",
        "--topic",
        "gpus",
        "--print-pipeline",
    ]
    (path := tmp_path / "server.yaml").write_text(text := gpustream("server", *flags).stdout)
    assert "${GPUSTREAM_TOKEN}" in text and "secret" not in text
    done = gpustream("validate", path)
    assert (done.returncode, done.stderr) == (0, "")
