"""`gpustream job`, against a running agent and without one."""

import csv
import json
import os
import re
import signal
import subprocess
import sys

import pytest
from pytest import approx

from gpustream.formats import jsonl
from tests.standins.nvml import uuid
from tests.support.agent import GPUSTREAM, gpustream, json_lines
from tests.support.jobs import billed, ended, finals, job, run, start_agent
from tests.support.records import transform
from tests.support.scraping import Endpoint
from tests.support.servers import unique_name

ODD_IDS = ["123[4].server", "../../etc/x", "a \"b\" 'c',d=e\\n", "=1+1\x1b[2J", "é" * 1024]


def test_a_job_from_start_to_stop(start):
    agent = start_agent(start)
    said = gpustream("job", "start", "a", "--gpus", "1,3", "--user", "ann").stdout
    assert said == "Started a on GPU 1, 3.\n"
    assert gpustream("job", "start", "a").stdout.startswith("Already running")
    agent.wait_for_samples(40)
    assert [one["values"]["state"] for one in job("list")] == ["running"]
    [final] = job("stop", "a")
    values = final["values"]
    assert values["energy_joules"] == approx(800 * values["duration_seconds"], rel=0.01)
    assert (values["gpu_util_avg_percent"], values["memory_peak_bytes"]) == (75, 20 << 30)
    assert job("stop", "a") == [final] == job("list") == agent.wait_for(lambda: finals(agent))
    assert [row["tags"].get("index") for row in job("show", "a")] == [None, "1", "3"]
    heading, _, *rows = gpustream("job", "show", "a").stdout.splitlines()
    assert heading.startswith("job a (ann, simulated): started")
    watts = {row.split()[0]: int(re.search(r"(\d+) W\b", row)[1]) for row in rows}
    assert watts == approx({"1": 400, "3": 400, "all": 800}, rel=0.01)
    assert [one["tags"]["event"] for one in agent.records("event")] == ["job_start", "job_stop"]


def test_mistakes_are_named(start):
    agent = start(sources=[{"type": "simulated"}], sinks=[{"type": "stdout"}])
    agent.wait_for_samples(1)
    assert "add `- type: jobs`" in gpustream("job", "start", "a").stderr
    agent.stop()
    start_agent(start)
    for arguments, status, message in [
        (["start", "a", "--gpus", "0,9"], 1, "there is no GPU '9'; this node has 0, 1, 2, 3"),
        (["start", "a", "--gpus", ""], 2, "names no GPU"),
        (["start", "x" * 1025], 2, "at most 1024 characters"),
        (["show", "a"], 1, "knows no job 'a'"),
        (["stop", "a"], 0, "nothing to stop"),
    ]:
        done = gpustream("job", *arguments)
        assert (done.returncode, done.stdout) == (status, "")
        assert message in done.stderr


def test_odd_ids_stay_data(start, tmp_path, influxd):
    database, end = unique_name(), Endpoint()
    sinks = [{"type": "influxdb", "url": influxd.url, "database": database}]
    agent = start_agent(start, sinks=[*sinks, {"type": "prometheus", "listen": end.address}])
    for name in ODD_IDS:
        job("start", name, "--gpus", "2")
    held = end.series("gpustream_job_info")
    assert {(labels["job_id"], labels["index"]) for labels, _ in held} == {
        (n.replace("\x1b", "\\x1b"), "2") for n in ODD_IDS
    }
    assert "\x1b" not in gpustream("job", "list").stdout
    assert [job("stop", name)[0]["tags"]["job_id"] for name in ODD_IDS] == ODD_IDS
    assert end.series("gpustream_job_info") == []
    assert end.values("gpustream_events_total") == [len(ODD_IDS)] * 2
    query = "SELECT * FROM gpu_job WHERE state = 'ended'"
    agent.wait_for(lambda: len(influxd.query(query, database)) == len(ODD_IDS))
    kept = {path.name for path in (tmp_path / "state").iterdir()}
    databases = {"state.db", "state.db-wal", "backup.db", "backup.db-wal"}
    assert kept <= {"inbox", "lock", "owner.json", "spool", *databases}


def test_a_kill_loses_no_energy_and_no_job(start, nvml):
    counter = nvml.gpus[0].field(83)
    agent = start_agent(start, {"type": "nvml"})
    job("start", "done", "--gpus", "1")
    job("stop", "done")
    job("start", "a", "--gpus", "0")
    agent.wait_for_samples(6)
    counter.value += 5_000_000
    agent.wait_for(lambda: job("show", "a")[0]["values"]["duration_seconds"] > 5)
    seen = job("show", "a")[0]["values"]["duration_seconds"]
    agent.stop(signal.SIGKILL)
    counter.value += 7_000_000
    agent = start_agent(start, {"type": "nvml"})
    [final] = job("stop", "a")
    values = final["values"]
    assert values["energy_joules"] == approx(12_000)
    assert seen - 1.5 < values["duration_seconds"] * values["coverage_percent"] / 100
    assert values["coverage_percent"] < 100
    assert [one["tags"]["id"] for one in job("list")] == ["done", "a"]
    assert agent.wait_for(lambda: finals(agent)) == [final]


def test_a_replay_does_not_bridge_a_restart_either(start):
    agent = start_agent(start)
    job("start", "a")
    agent.wait_for_samples(len(agent.records("sample")) + 8)
    agent.stop()
    recording = agent.records()
    agent = start_agent(start)
    [live] = job("stop", "a")
    agent.stop()
    records = [jsonl.decode(json.dumps(one).encode()) for one in (*recording, *agent.records())]
    jobs = transform("{type: jobs}")
    replayed = ended(run(records, jobs, is_sorted=True) + jobs.finish())["a"]
    assert replayed["coverage_percent"] == approx(live["values"]["coverage_percent"], abs=1)
    assert replayed["coverage_percent"] < 99


def test_an_alert_resolves_under_the_job_that_it_fired_under(start, nvml):
    nvml.healthy()
    agent = start_agent(start, {"type": "nvml"})
    job("start", "a", "--gpus", "0")
    nvml.gpus[0].field(144).value = 1
    agent.wait_for(lambda: agent.records("alert"))
    assert "(job a)" in gpustream("alerts").stdout
    job("stop", "a")
    job("start", "b", "--gpus", "0")
    nvml.gpus[0].field(144).value = 0
    firing, resolved = agent.wait_for(lambda: len(a := agent.records("alert")) == 2 and a)
    assert firing["tags"] == resolved["tags"]
    assert firing["tags"]["job_id"] == "a"


def test_a_reload_keeps_jobs_unless_it_removes_the_transform(start, tmp_path):
    agent = start_agent(start)
    job("start", "a")
    pipeline = json.loads((path := tmp_path / "pipeline.yaml").read_text())
    path.write_text(json.dumps(pipeline | {"transforms": [{"type": "jobs", "every": "5s"}]}))
    assert gpustream("reload").returncode == 0
    assert [one["values"]["state"] for one in job("list")] == ["running"]
    path.write_text(json.dumps(pipeline | {"transforms": []}))
    assert gpustream("reload").returncode == 0
    [final] = agent.wait_for(lambda: finals(agent))
    assert final["values"]["reason"] == "removed"


def test_run_prints_the_bill_and_passes_on_the_status(nvml, tmp_path):
    script = "import sys, time; print(sys.stdin.read(), sys.argv[1]); time.sleep(0.7); sys.exit(7)"
    flags = ["--gpus", "1", "--csv", tmp_path / "samples.csv"]
    done = gpustream("job", "run", *flags, "--", sys.executable, "-c", script, "--gpus", input="in")
    assert (done.returncode, done.stdout) == (7, "in --gpus\n")
    _, _, _, row, caveat = done.stderr.splitlines()
    assert (row.split()[0], "93%" in row, "10GiB" in row) == ("1", True, True)
    assert "whole GPU" in caveat
    with (tmp_path / "samples.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["field"] == "power_watts"]
    assert {(row["index"], row["value"]) for row in rows} == {("1", "612.437")}


@pytest.mark.parametrize(
    ("visible", "rows"),
    [("2,0", [None, "0", "2"]), ("1,9,2", [None, "1"]), ("-1", []), ("GPU-5b4e", [])],
)
def test_run_counts_the_gpus_that_the_command_can_see(nvml, visible, rows):
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": visible}
    done = gpustream("job", "run", "--json", "true", env=variables)
    bill = "".join(line for line in done.stderr.splitlines(True) if line.startswith("{"))
    assert (done.returncode, [one["tags"].get("index") for one in json_lines(bill)]) == (0, rows)


def test_run_on_nvidia_gpus_goes_by_cudas_list_and_takes_an_old_mig_name(nvml):
    nvml.gpus[1].with_mig().add_instance(0, 3, "3g.40gb", 40)
    nvml.gpus[1].add_instance(1, 9, "1g.10gb", 10)
    [row] = billed(CUDA_VISIBLE_DEVICES=f"MIG-{uuid(1)}/9/0", ROCR_VISIBLE_DEVICES="2")
    assert (row["parent"], row["gpu_instance_id"]) == (uuid(1), "9")


def test_run_takes_the_start_of_a_uuid_and_a_bare_script_and_waits_for_no_interval(tmp_path):
    third = json_lines(gpustream("devices", "--driver", "simulated", "--json").stdout)[2]
    (script := tmp_path / "script").write_text('exit "$1"')
    script.chmod(0o755)
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": third["tags"]["id"][:12]}
    flags = "--driver", "simulated", "--interval", "10s", "--json"
    done = gpustream("job", "run", *flags, script, 5, env=variables)
    total, row = json_lines(done.stderr)
    assert (done.returncode, row["tags"]["index"]) == (5, "2")
    assert total["values"]["coverage_percent"] == approx(100)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--driver", "simulated", "no-such-command"], 127, "No such file"),
        (["--driver", "simulated", "--gpus", "8", "true"], 2, "there is no GPU '8'"),
        (["--csv", "/nowhere/x.csv", "true"], 2, "No such file"),
        (["--driver", "amdsmi", "sh", "-c", "exit 4"], 4, "there will be no bill"),
    ],
)
def test_run_in_trouble(arguments, status, message, amd):
    done = gpustream("job", "run", *arguments)
    assert done.returncode == status
    assert message in done.stderr
    assert "ENERGY" not in done.stderr


def test_run_passes_a_signal_on_and_still_prints_the_bill():
    # The signal comes in the command's very first moment.
    done = gpustream("job", "run", "--driver", "simulated", "sh", "-c", "kill $PPID; exec sleep 60")
    assert (done.returncode, "ENERGY" in done.stderr) == (128 + signal.SIGTERM, True)


def test_run_leaves_a_signal_ignored_that_nohup_has_ignored():
    command = [
        "nohup",
        GPUSTREAM,
        "job",
        "run",
        "--driver",
        "simulated",
        "sh",
        "-c",
        "kill -HUP $$",
    ]
    assert subprocess.run(command, capture_output=True).returncode == 0
