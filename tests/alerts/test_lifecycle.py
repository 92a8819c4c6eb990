"""Alerts in a running agent: the commands, and what outlives it."""

import json
import signal
import sqlite3
import stat
import subprocess
from contextlib import closing

import pytest

from gpustream import places
from tests.support.agent import GPUSTREAM, gpustream, json_lines
from tests.support.logs import append, xid
from tests.support.prerequisites import ROOT
from tests.support.servers import free_port
from tests.support.waiting import eventually

STDOUT = {"type": "stdout", "records": ["event", "alert"]}


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "kern.log").touch()
    return path


@pytest.fixture
def monitor(start, log, tmp_path):
    """Starts an agent on two simulated GPUs and `log`, and waits until it sees."""

    def monitor(gpus=(), health=(), sinks=(STDOUT,), **more):
        agent = start(
            state_dir=tmp_path / "state",
            sources=[
                {"type": "simulated", "count": 2, "interval": "100ms", **dict(gpus)},
                {"type": "kernel_log", "path": log},
            ],
            transforms=[{"type": "health", **dict(health)}],
            sinks=list(sinks),
            **more,
        )
        agent.wait_for(lambda: '"blind":[]' in ask("--check", "--json").stdout or gpus)
        return agent

    return monitor


def ask(*arguments):
    return gpustream("alerts", *arguments)


def story(agent, count):
    agent.wait_for(lambda: len(agent.records("alert")) >= count)
    alerts = agent.records("alert")
    return [(a["tags"].get("code", a["tags"]["rule"]), a["values"].get("reason")) for a in alerts]


def set_state(tmp_path, statement, *parameters):
    with closing(sqlite3.connect(tmp_path / "state/state.db")) as database, database:
        database.execute(statement, parameters)


def test_listing_checking_following_and_clearing(monitor, log):
    agent = monitor()
    assert (ask().stdout, ask("--check").returncode) == ("No alert is firing.\n", 0)
    assert [ask("--check", "--gpu", gpu).returncode for gpu in "19"] == [0, 1]
    assert [ask("--check", "--rule", rule).returncode for rule in ("xid", "xdi")] == [0, 1]
    append(log, xid(92, "0000:2a:00"))
    story(agent, 1)
    assert [ask("--check", "--severity", s).returncode for s in ("warning", "critical")] == [3, 0]
    with subprocess.Popen(
        [GPUSTREAM, "alerts", "-f", "--json"], stdout=subprocess.PIPE
    ) as follower:
        followed = [json.loads(follower.stdout.readline())]
        append(log, *[xid(119, text="pid=1, name=\x1b[2J, Timeout")] * 3)
        agent.wait_for(lambda: len(agent.records("event")) == 4)

        check = ask("--check")
        assert check.returncode == 3
        assert check.stdout.endswith(
            "gpu 0: Xid 119: GSP firmware not answering (action: reset_gpu), and 1 more alert\n"
        )
        worst, _ = json_lines(ask("--json").stdout)
        assert (worst["tags"]["code"], worst["values"]["count"]) == ("119", 3)
        assert worst["values"]["alert_id"] in ask("--gpu", "0").stdout
        assert "119" not in ask("--gpu", "0000:2a:00.0").stdout.partition("0000:2a")[2]

        assert gpustream("clear", "7").returncode == 1
        [resolved] = json_lines(
            gpustream("clear", worst["values"]["alert_id"][:8], "--json").stdout
        )
        assert (resolved["values"]["reason"], resolved["values"]["count"]) == ("cleared", 3)
        assert story(agent, 3) == [("92", None), ("119", None), ("119", "cleared")]
        assert json_lines(ask("--history", "--json").stdout) == agent.records("alert")
        assert " cleared " in ask("--history").stdout
        followed += [json.loads(follower.stdout.readline()) for _ in range(2)]
        assert followed == agent.records("alert")
        assert agent.stop() == 0
        assert follower.wait(60) == 1


def test_a_gpu_off_the_bus_is_one_page_and_cannot_be_cleared(monitor):
    gpus = {"faults": [{"at": "1s", "gpu": 1, "xid": 79}]}
    agent = monitor(gpus, sinks=[{"type": "stdout"}])
    agent.wait_for(lambda: sum(not r["values"]["up"] for r in agent.records("sample")) > 30)
    refused = gpustream("clear")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "still holds: the GPU is lost" in refused.stderr
    assert story(agent, 1) == [("79", None)]
    assert {"pci", "serial"} <= agent.records("alert")[0]["tags"].keys()
    assert agent.records("event")[-1]["tags"]["event"] == "xid"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_fires_nothing_again(monitor, log, number):
    agent = monitor()
    append(log, xid(119))
    story(agent, 1)
    [firing] = agent.records("alert")
    agent.stop(number)
    assert ask("--check").returncode == 1

    append(log, xid(119), xid(92))
    agent = monitor()
    agent.wait_for(lambda: ("92", None) in story(agent, 1))
    # A kill may come before the sink's success is noted, and the same bytes then go again.
    assert [alert for alert in agent.records("alert") if alert != firing] == agent.records("alert")[
        -1:
    ]
    assert [a["values"]["count"] for a in json_lines(ask("--json").stdout)] == [2, 1]


def test_a_counter_that_rose_while_the_agent_was_down_pages(monitor):
    for errors in (0, 0, 1):
        agent = monitor(
            {"values": {"ecc_uncorrectable_errors": errors}}, sinks=[{"type": "stdout"}]
        )
        agent.wait_for_samples(6)
        agent.stop()
        assert len(agent.records("alert")) == 2 * errors


def test_an_alert_that_a_dead_sink_has_not_taken_outlives_a_kill(monitor, log, receiver):
    dead = {"type": "webhook", "url": f"http://127.0.0.1:{free_port()}"}
    agent = monitor(sinks=[STDOUT, dead])
    append(log, xid(48))
    story(agent, 1)
    shown = agent.records("alert")
    agent.stop(signal.SIGKILL)
    monitor(sinks=[dead | {"url": receiver.url}]).wait_for(lambda: receiver.bodies)
    assert receiver.bodies == shown


def test_an_alert_whose_rule_has_gone_is_resolved(monitor, log):
    own = STDOUT | {"name": "own", "transforms": [
        {"type": "threshold", "rules": [{"name": "mine", "event": "xid"}]}
    ]}  # fmt: skip
    agent = monitor(sinks=[own])
    append(log, xid(48))
    story(agent, 2)
    assert len(json_lines(ask("--json").stdout)) == 2
    agent.stop()
    agent = monitor(health={"xids": {"48": "off"}}, sinks=[STDOUT | {"name": "own"}])
    assert story(agent, 2) == [("48", "removed")] * 2
    assert ask("--check").returncode == 0


def test_a_failed_source_is_a_warning_and_makes_the_check_blind(monitor, log):
    log.unlink()
    for expected in ([("source_down", None)], []):
        agent = monitor({"seed": 1})
        agent.wait_for_log("kern.log: No such file")
        agent.wait_for(lambda: ask("--check").returncode == 3)
        assert story(agent, len(expected)) == expected
        if expected:
            agent.stop()
    # The check names only the first blind spot, which is the GPUs' until they have been polled.
    agent.wait_for(lambda: "simulated:" not in ask("--check", "--severity", "critical").stdout)
    check = ask("--check", "--severity", "critical")
    assert (check.returncode, check.stdout[:20]) == (1, "UNKNOWN: kernel_log:")
    assert gpustream("clear").returncode == 1
    append(log, xid(48))
    assert story(agent, 2) == [("48", None), ("source_down", "recovered")]


def test_a_required_source_ends_the_run(start, tmp_path):
    sources = [{"type": "simulated"}, {"type": "kernel_log", "path": "absent", "required": True}]
    agent = start(sources=sources, sinks=[STDOUT])
    assert agent.finish() == 1
    assert "absent: No such file" in agent.log


def test_the_check_is_never_ok_for_an_agent_without_rules_or_one_that_stands_still(start):
    agent = start(sources=[{"type": "simulated"}], sinks=[{"type": "stdout"}])
    agent.wait_for_samples(8)
    assert "has no rules" in ask("--check").stdout
    agent.process.send_signal(signal.SIGSTOP)
    check = ask("--check")
    assert (check.returncode, check.stdout.count("\n")) == (1, 1)
    assert "does not answer" in check.stdout


def test_the_socket(monitor, tmp_path):
    path = tmp_path / ("deep" * 30) / "agent.sock"
    agent = monitor(socket=path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o660
    assert ask("--check", "--socket", path).returncode == 0
    second = gpustream("run", tmp_path / "pipeline.yaml")
    assert (second.returncode, "another agent keeps its state" in second.stderr) == (1, True)
    assert ask("--check").returncode == 0
    agent.stop()
    assert not path.exists()


def test_a_newer_format_is_refused_untouched(monitor, tmp_path):
    monitor().stop()
    set_state(tmp_path, "PRAGMA user_version = 99")
    before = (tmp_path / "state/state.db").read_bytes()
    done = gpustream("run", tmp_path / "pipeline.yaml")
    assert (done.returncode, "has format 99" in done.stderr) == (1, True)
    assert (tmp_path / "state/state.db").read_bytes() == before


@pytest.mark.parametrize("damage", ["the file", "one item"])
def test_damage_is_never_fatal(monitor, log, tmp_path, damage):
    agent = monitor()
    append(log, xid(48))
    story(agent, 1)
    agent.stop()
    if damage == "the file":
        (tmp_path / "state/state.db").write_bytes(b"junk" * 2000)
    else:
        set_state(tmp_path, "UPDATE state SET data = x'7b7d' WHERE key = 'transform/health'")
    agent = monitor()
    append(log, xid(119))
    agent.wait_for(lambda: ("119", None) in story(agent, 1))
    assert "damaged" in agent.log


def test_the_shipped_error_monitor(nvml, log, monkeypatch, tmp_path):
    nvml.healthy()
    monkeypatch.setenv("KERNEL_LOG", str(log))
    monkeypatch.setenv("EXPECT_GPUS", "3")
    command = [GPUSTREAM, "run", ROOT / "pipelines/errors.yaml"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as agent:
        try:
            eventually(lambda: ask("--check").returncode == 0)
            nvml.gpus[2].field(4).value += 1
            alert = json.loads(agent.stdout.readline())
        finally:
            agent.terminate()
    assert (alert["tags"]["rule"], alert["tags"]["index"]) == ("ecc_uncorrectable", "2")


def test_the_usual_runtime_folders_come_in_order(monkeypatch):
    monkeypatch.delenv("GPUSTREAM_RUNTIME_DIR")
    monkeypatch.setenv("RUNTIME_DIRECTORY", "/run/a:/run/b")
    monkeypatch.setenv("XDG_RUNTIME_DIR", "/run/c")
    first = list(map(str, places.runtime_folders()[:3]))
    assert first == ["/run/a", "/run/c/gpustream", "/run/gpustream"]


def test_the_check_names_the_strongest_action(monitor, log):
    agent = monitor()
    append(log, xid(48), xid(79))
    story(agent, 2)
    assert ask("--check").stdout.endswith("(action: reboot_node), and 1 more alert\n")
    append(log, xid(168, "0000:2a:00"))
    story(agent, 3)
    line = ask("--check").stdout
    assert line.startswith("CRITICAL")
    assert line.index("reboot_node") < line.index("contact_support")


def test_a_filter_that_can_match_nothing_is_an_error(monitor, log):
    agent = monitor()
    for mode in ([], ["--history"], ["--follow"]):
        wrong = ask(*mode, "--gpu", "9", "--rule", "xdi", "--code", "x79")
        assert (wrong.returncode, wrong.stdout) == (1, "")
        for said in ("no GPU '9'; its GPUs are 0,1", "did you mean 'xid'", "the code 'x79'"):
            assert said in wrong.stderr
    append(log, xid(48, "0000:2a:00"), xid(95, "0000:2a:00"))
    agent.wait_for(lambda: len(agent.records("event")) == 2)
    host = agent.records("alert")[0]["tags"]["host"]
    statuses = [
        ask("--check", "--gpu", name).returncode for name in ("n1", f"{host}:1", "n0", "a1")
    ]
    assert statuses == [3, 3, 0, 1]
    assert ask("--check", "--code", "95").returncode == 3, "Xid 48 speaks for it, but it happened"


def test_no_gpu_is_well_while_its_driver_is_not(monitor, log):
    agent = monitor()
    append(log, "NVRM: API mismatch: the client has the version 570.86.15, but")
    assert story(agent, 1) == [("library", None)]
    assert ask("--check", "--gpu", "1").returncode == 3
